"""NLL and the pointwise losses, which only stock, torch.compile and flashloss offer."""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Contender, class_indices, compiled, normal
from .cross_entropy import LOGIT_DEVIATION
from .samplewise import SamplewiseLoss

_SECTOR_BYTES = 32  # the least that a GPU reads from memory


def _softplus(x: Tensor) -> Tensor:
    return torch.logaddexp(x, torch.zeros_like(x))


class _OverriddenLoss(SamplewiseLoss):
    function_name: ClassVar[str]
    aten_op: ClassVar[str]

    def contenders(self) -> list[Contender]:
        stock = getattr(F, self.function_name)
        ours = Contender("flashloss", lambda: stock, self.aten_op)
        return [Contender("stock", lambda: stock), compiled(stock), ours]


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
        # Both passes read the input and the target, and the backward writes the gradient.
        return 5 * self.input_bytes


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
