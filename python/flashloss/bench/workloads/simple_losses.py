"""NLL and the pointwise losses, which only stock, torch.compile and flashloss offer."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import flashloss

from .base import Contender, Function, Step, stock_and_compiled
from .samplewise import SamplewiseLoss
from .tensors import LOGIT_DEVIATION, class_indices, normal, seeded

_SECTOR_BYTES = 32  # the least that a GPU reads from memory


def _softplus(x: Tensor) -> Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))


class _OverriddenLoss(SamplewiseLoss):
    function_name: ClassVar[str]
    aten_op: ClassVar[str]

    def contenders(self) -> list[Contender]:
        stock = getattr(F, self.function_name)
        return [*stock_and_compiled(stock), Contender("flashloss", lambda: stock, self.aten_op)]


class Nll(_OverriddenLoss):
    title = "NLL"
    function_name = "nll_loss"
    aten_op = "nll_loss_forward"

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        logprobs = normal(self.shape, LOGIT_DEVIATION, self.dtype, generator).log_softmax(1)
        return logprobs, class_indices(self.shape[:1], self.shape[1], generator)

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return -input.gather(1, target.unsqueeze(1)).squeeze(1)

    def divisor(self) -> int:
        return self.shape[0]

    def floor_bytes(self) -> int:
        # Both passes read the targets, and the forward reads one sector of each row.
        return self.shape[0] * (2 * torch.int64.itemsize + _SECTOR_BYTES) + self.input_bytes


class _PointwiseLoss(_OverriddenLoss):
    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        logits = normal(self.shape, LOGIT_DEVIATION, self.dtype, generator)
        return logits, torch.empty_like(logits).bernoulli_(generator=generator)

    def divisor(self) -> int:
        return math.prod(self.shape)

    def floor_bytes(self) -> int:
        # The input and the target are read once, and the gradient is written once.
        return (2 + self.backward) * self.input_bytes


class Bce(_PointwiseLoss):
    title = "BCE"
    function_name = aten_op = "binary_cross_entropy"

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        input, target = super().inputs(generator)
        return input.uniform_(0.01, 0.99, generator=generator), target

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return -torch.where(target == 1, input, 1 - input).log()


class BceWithLogits(_PointwiseLoss):
    title = "BCE with logits"
    function_name = aten_op = "binary_cross_entropy_with_logits"

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return _softplus(torch.where(target == 1, -input, input))


class SoftMargin(_PointwiseLoss):
    title = "Soft margin"
    function_name = aten_op = "soft_margin_loss"

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        input, target = super().inputs(generator)
        return input, 2 * target - 1

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return _softplus(-input * target)


@dataclass(frozen=True)
class BceWithOption(BceWithLogits):
    """A matrix of logits with one more operand, or with labels of another dtype."""

    option: Literal["weight", "pos_weight", "bool labels", "float32 labels"] = "weight"

    def remarks(self) -> list[str]:
        return [self.option]

    @property
    def _label_dtype(self) -> torch.dtype:
        dtypes = {"bool labels": torch.bool, "float32 labels": torch.float32}
        return dtypes.get(self.option, self.dtype)

    def _weights(self, target: Tensor) -> tuple[Tensor, ...]:
        """They follow from the target, so that any of its rows give their own."""
        if self.option == "weight":
            return (target + 0.5,)
        if self.option == "pos_weight":
            return (torch.linspace(0.5, 2, target.shape[1]).to(target),)
        return ()

    def contenders(self) -> list[Contender]:
        def stock(input: Tensor, target: Tensor, *weights: Tensor) -> Tensor:
            keywords = {self.option: weights[0]} if weights else {}
            labels = target if target.is_floating_point() else target.to(input.dtype)
            function: Function = F.binary_cross_entropy_with_logits
            return function(input, labels, **keywords)

        ours = Contender("flashloss", lambda: stock, self.aten_op)
        if self.option == "bool labels":  # which stock rejects, and so the override too
            ours = Contender("flashloss", lambda: flashloss.binary_cross_entropy_with_logits)
        return [*stock_and_compiled(stock), ours]

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        input, target = super().inputs(generator)
        return input, target.to(self._label_dtype)

    def step(self, function: Function, device: torch.device) -> Step:
        weights = self._weights(self.inputs(seeded(device))[1])
        return super().step(lambda input, target: function(input, target, *weights), device)

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        losses = super().exact(input, target)
        for weight in self._weights(target):
            losses = losses * (weight if self.option == "weight" else weight**target)
        return losses

    def floor_bytes(self) -> int:
        like_input = 1 + self.backward + (self.option == "weight")
        return like_input * self.input_bytes + self.divisor() * self._label_dtype.itemsize


class Mse(_PointwiseLoss):
    title = "MSE"
    function_name = aten_op = "mse_loss"

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return (input - target).square()


class MaskedMse(Mse):
    """A matrix of which a bool mask keeps every second column."""

    def remarks(self) -> list[str]:
        return ["bool mask"]

    def _mask_like(self, rows: Tensor) -> Tensor:
        return (torch.arange(rows.shape[1], device=rows.device) % 2 == 0).expand(rows.shape)

    def contenders(self) -> list[Contender]:
        def stock(input: Tensor, target: Tensor, mask: Tensor) -> Tensor:
            return F.mse_loss(input, target, weight=mask)  # type: ignore[call-arg]

        def ours(input: Tensor, target: Tensor, mask: Tensor) -> Tensor:
            return flashloss.mse_loss(input, target, weight=mask)

        return [*stock_and_compiled(stock), Contender("flashloss", lambda: ours)]

    def step(self, function: Function, device: torch.device) -> Step:
        mask = self._mask_like(self.inputs(seeded(device))[1]).contiguous()
        return super().step(lambda input, target: function(input, target, mask), device)

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return super().exact(input, target) * self._mask_like(input)

    def divisor(self) -> int:
        return self.shape[0] * ((self.shape[1] + 1) // 2)

    def floor_bytes(self) -> int:
        return super().floor_bytes() + math.prod(self.shape)


class SlicedMse(Mse):
    """All but the last column of a matrix, as a detector's boxes are."""

    def remarks(self) -> list[str]:
        return ["sliced input"]

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        input, target = super().inputs(generator)
        return F.pad(input, (0, 1))[:, :-1], target


class L1(_PointwiseLoss):
    title = "L1"
    function_name = aten_op = "l1_loss"

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return (input - target).abs()


class SmoothL1(_PointwiseLoss):
    title = "Smooth L1"
    function_name = aten_op = "smooth_l1_loss"

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        distance = (input - target).abs()
        return torch.where(distance < 1, distance.square() / 2, distance - 0.5)


class Huber(SmoothL1):
    """With the default options, the two are one function."""

    title = "Huber"
    function_name = aten_op = "huber_loss"


class KlDiv(_PointwiseLoss):
    title = "KL divergence"
    function_name = aten_op = "kl_div"

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        input, target = super().inputs(generator)
        return -input.abs(), target.uniform_(0.01, 0.99, generator=generator)

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return target * (target.double().log() - input)


def _stock_focal_loss(input: Tensor, target: Tensor) -> Tensor:
    """The definition in aten operators, with an alpha of 0.25 and a gamma of 2."""
    positive = input.sigmoid()
    miss = positive * (1 - target) + (1 - positive) * target
    bce = F.binary_cross_entropy_with_logits(input, target, reduction="none")
    return ((0.25 * target + 0.75 * (1 - target)) * miss**2 * bce).mean()


class Focal(_PointwiseLoss):
    title = "Focal loss"

    def contenders(self) -> list[Contender]:
        ours = partial(flashloss.sigmoid_focal_loss, reduction="mean")
        return [*stock_and_compiled(_stock_focal_loss), Contender("flashloss", lambda: ours)]

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        wrong = torch.where(target == 1, -input, input)
        return torch.where(target == 1, 0.25, 0.75) * wrong.sigmoid().square() * _softplus(wrong)
