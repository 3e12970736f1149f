"""Cross entropy on logits that exist: through autograd, and as one loss-with-gradient call."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import flashloss

from .base import Contender, Expected, Function, Step, loss_and_gradients, stock_and_compiled
from .samplewise import SamplewiseLoss
from .tensors import IGNORE_INDEX, LOGIT_DEVIATION, capped, class_indices, normal, seeded


def exact_cross_entropy(
    logits: Tensor, target: Tensor, smoothing: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    """Each sample's loss, from the definition, with the classes along dimension 1."""
    lse = logits.logsumexp(1)
    if target.is_floating_point():
        return ((lse.unsqueeze(1) - logits) * target).sum(1)
    chosen = logits.gather(1, target.clamp(min=0).unsqueeze(1)).squeeze(1)
    losses = lse - (1 - smoothing) * chosen - smoothing * logits.mean(1) + z_loss * lse**2
    return losses * (target != IGNORE_INDEX)


@dataclass(frozen=True)
class CrossEntropy(SamplewiseLoss):
    ignored_share: float = 0.0
    smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0
    probabilities: bool = False
    channels_last: bool = False
    direct: bool = False  # even where the override could serve
    seed: int = 0

    title = "CE"

    @property
    def _target_shape(self) -> tuple[int, ...]:
        return self.shape[:1] + self.shape[2:]

    @property
    def _ignored(self) -> int:
        return int(math.prod(self._target_shape) * self.ignored_share)

    def remarks(self) -> list[str]:
        remarks = {
            f"{self.ignored_share:.0%} ignored": self.ignored_share,
            f"softcap {self.softcap}": self.softcap,
            f"z-loss {self.z_loss}": self.z_loss,
            f"smoothing {self.smoothing}": self.smoothing,
            "probability targets": self.probabilities,
            "channels_last": self.channels_last,
            "direct call": self.direct,
        }
        return [remark for remark, applies in remarks.items() if applies]

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        generator.manual_seed(self.seed)
        logits = normal(self.shape, LOGIT_DEVIATION, self.dtype, generator)
        if self.channels_last:
            logits = logits.contiguous(memory_format=torch.channels_last)
        if self.probabilities:
            return logits, normal(self.shape, 1.0, self.dtype, generator).softmax(1)
        return logits, class_indices(self._target_shape, self.shape[1], generator, self._ignored)

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return exact_cross_entropy(capped(input, self.softcap), target, self.smoothing, self.z_loss)

    def divisor(self) -> int:
        return math.prod(self._target_shape) - self._ignored

    def floor_bytes(self) -> int:
        samples = math.prod(self._target_shape)
        logits_read = self.input_bytes * self.divisor() // samples
        target_read = self.input_bytes if self.probabilities else samples * torch.int64.itemsize
        return logits_read + target_read + self.input_bytes * self.backward

    def contenders(self) -> list[Contender]:
        options = {"reduction": self.reduction, "label_smoothing": self.smoothing}
        beyond_stock = bool(self.softcap or self.z_loss)
        stock: Function = self._composed if beyond_stock else partial(F.cross_entropy, **options)  # type: ignore[arg-type]
        if beyond_stock or self.direct:
            ours = Contender("flashloss", self._direct)
        else:
            ours = Contender("flashloss", lambda: stock, "cross_entropy_loss")
        peers = []
        if len(self.shape) == 2 and not self.probabilities:
            peers.append(Contender("liger", self._liger))
            if not (beyond_stock or self.smoothing):
                peers.append(Contender("quack", self._quack))
        return [*stock_and_compiled(stock), *peers, ours]

    def _composed(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = capped(logits.float(), self.softcap)
        loss = F.cross_entropy(logits, target, label_smoothing=self.smoothing)
        return loss + self.z_loss * logits.logsumexp(1).square().mean()

    def _direct(self) -> Function:
        return partial(
            flashloss.cross_entropy,
            reduction=self.reduction,
            label_smoothing=self.smoothing,
            softcap=self.softcap,
            z_loss=self.z_loss,
        )

    def _liger(self) -> Function:
        from liger_kernel.transformers.functional import liger_cross_entropy

        return partial(
            liger_cross_entropy,
            reduction=self.reduction,
            label_smoothing=self.smoothing,
            softcap=self.softcap,
            lse_square_scale=self.z_loss,
            in_place=True,
        )

    def _quack(self) -> Function:
        from quack import cross_entropy

        return partial(cross_entropy, reduction=self.reduction)


@dataclass(frozen=True)
class TwoLosses:
    """A main loss and an auxiliary one of the same shape, whose upstream gradients differ."""

    main: CrossEntropy
    auxiliary_weight: float

    @property
    def dtype(self) -> torch.dtype:
        return self.main.dtype

    @property
    def _auxiliary(self) -> CrossEntropy:
        return replace(self.main, seed=self.main.seed + 1)

    def describe(self) -> str:
        return f"{self.main.describe()}, plus {self.auxiliary_weight:g} times another"

    def contenders(self) -> list[Contender]:
        return self.main.contenders()

    def floor_bytes(self) -> int:
        return 2 * self.main.floor_bytes()

    def step(self, function: Function, device: torch.device) -> Step:
        main, auxiliary = (loss.inputs(seeded(device)) for loss in (self.main, self._auxiliary))
        return loss_and_gradients(
            lambda: function(*main) + self.auxiliary_weight * function(*auxiliary),
            [main[0], auxiliary[0]],
        )

    def expected(self, device: torch.device) -> list[Expected]:
        main_loss, main_gradient = self.main.expected(device)
        auxiliary_loss, auxiliary_gradient = (
            replace(output, value=self.auxiliary_weight * output.value)
            for output in self._auxiliary.expected(device)
        )
        return [Expected(main_loss.value + auxiliary_loss.value), main_gradient, auxiliary_gradient]


@dataclass(frozen=True)
class LossWithGradient(CrossEntropy):
    """The summed loss and its gradient from one call, without autograd."""

    in_place: bool = False

    def remarks(self) -> list[str]:
        return ["in place"] if self.in_place else []

    def contenders(self) -> list[Contender]:
        return [Contender("quack", self._quack), Contender("flashloss", self._direct)]

    def step(self, function: Function, device: torch.device) -> Step:
        return partial(function, *self.inputs(seeded(device)))

    def expected(self, device: torch.device) -> list[Expected]:
        # quack returns a loss for each row. Summing it here keeps that out of its time.
        loss, gradient = super().expected(device)
        return [replace(loss, select=torch.sum), gradient]

    def _direct(self) -> Function:
        if not self.in_place:
            return partial(torch.ops.flashloss.cross_entropy_with_gradient, reduction="sum")
        overwrite = torch.ops.flashloss.cross_entropy_with_gradient_
        return lambda logits, target: (overwrite(logits, target, reduction="sum"), logits)

    def _quack(self) -> Function:
        from quack.cross_entropy import cross_entropy_fwd

        return partial(cross_entropy_fwd, return_dx=True, inplace_backward=self.in_place)
