"""A student's divergence from a teacher: between two tensors of logits, and between two heads."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import flashloss

from .base import (
    DTYPE_NAMES,
    Contender,
    Expected,
    Function,
    Step,
    loss_and_gradients,
    stock_and_compiled,
)
from .head import BARE_GEMMS, ROWS_CHECKED
from .samplewise import SamplewiseLoss
from .tensors import LOGIT_DEVIATION, normal, seeded, spread

_TOKENS_PER_CHUNK = 256  # bounds the memory of the float64 logits and their graph


def _name(beta: float) -> str:
    return "KL" if beta == 0 else f"JSD {beta}"


def divergences(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Each row's, as a user of stock writes it. `beta` is below 1."""
    log_q, log_p = student.log_softmax(1), teacher.log_softmax(1)
    kl = partial(F.kl_div, reduction="none", log_target=True)
    if beta == 0:
        return kl(log_q, log_p).sum(1)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return (beta * kl(log_m, log_p) + (1 - beta) * kl(log_m, log_q)).sum(1)


@dataclass(frozen=True)
class Distillation(SamplewiseLoss):
    beta: float = 0.0

    title = "Distillation"

    def remarks(self) -> list[str]:
        return [_name(self.beta)]

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        teacher = normal(self.shape, LOGIT_DEVIATION, self.dtype, generator)
        return normal(self.shape, 1.0, self.dtype, generator).add_(teacher), teacher

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return divergences(input, target.double(), self.beta)

    def divisor(self) -> int:
        return self.shape[0]

    def floor_bytes(self) -> int:
        return self.input_bytes * (2 + self.backward)

    def contenders(self) -> list[Contender]:
        return [
            *stock_and_compiled(self._stock),
            Contender("liger", self._liger),
            Contender("flashloss", lambda: partial(flashloss.distillation_loss, beta=self.beta)),
        ]

    def _stock(self, student: Tensor, teacher: Tensor) -> Tensor:
        return divergences(student.float(), teacher.float(), self.beta).mean()

    def _liger(self) -> Function:
        from liger_kernel.transformers import LigerJSD, LigerKLDIVLoss

        loss = LigerJSD(self.beta)
        if self.beta == 0:
            loss = LigerKLDIVLoss(reduction="batchmean", log_target=True)
        return lambda student, teacher: loss(student.log_softmax(1), teacher.log_softmax(1))


@dataclass(frozen=True)
class LinearDistillation:
    tokens: int
    hidden: int
    teacher_hidden: int
    vocabulary: int
    beta: float = 0.0
    logits_dtype: torch.dtype | None = None
    dtype: torch.dtype = torch.bfloat16

    def describe(self) -> str:
        shape = f"{self.tokens} x {self.hidden} and {self.teacher_hidden} x {self.vocabulary}"
        unrounded = ", unrounded logits" if self.logits_dtype else ""
        return f"{_name(self.beta)} heads {shape} {DTYPE_NAMES[self.dtype]}{unrounded}"

    def floor_bytes(self) -> None:
        return None

    def contenders(self) -> list[Contender]:
        peers = [Contender("trl", self._trl)]
        if self.logits_dtype is None:
            peers = [
                *stock_and_compiled(self._stock),
                Contender("liger", self._liger),
                Contender("liger chunked", self._liger_chunked),
            ]
        ours = partial(
            flashloss.linear_distillation_loss, beta=self.beta, logits_dtype=self.logits_dtype
        )
        gemms = Contender(BARE_GEMMS, lambda: self._bare_gemms, checked=False)
        return [gemms, *peers, Contender("flashloss", lambda: ours)]

    def step(self, function: Function, device: torch.device) -> Step:
        tensors = self._inputs(device)
        call = partial(function, *tensors)
        return call if function == self._bare_gemms else loss_and_gradients(call, tensors[:2])

    def expected(self, device: torch.device) -> list[Expected]:
        hidden, weight, teacher, teacher_weight = (each.double() for each in self._inputs(device))
        classes = spread(self.vocabulary, ROWS_CHECKED, device)
        losses, of_hidden, of_classes = [], [], []
        for first in range(0, self.tokens, _TOKENS_PER_CHUNK):
            chunk = slice(first, first + _TOKENS_PER_CHUNK)
            logits = (hidden[chunk] @ weight.T).requires_grad_()
            loss = divergences(logits, teacher[chunk] @ teacher_weight.T, self.beta).sum()
            (gradient,) = torch.autograd.grad(loss / self.tokens, logits)
            losses.append(loss.detach() / self.tokens)
            of_hidden.append(gradient @ weight)
            of_classes.append(gradient[:, classes])
        return [
            Expected(torch.stack(losses).sum()),
            Expected(torch.cat(of_hidden)),
            Expected(torch.cat(of_classes).T @ hidden, lambda gradient: gradient[classes]),
        ]

    def _inputs(self, device: torch.device) -> list[Tensor]:
        generator = seeded(device)
        return [
            normal((rows, size), deviation, self.dtype, generator)
            for size in (self.hidden, self.teacher_hidden)
            for rows, deviation in ((self.tokens, 1.0), (self.vocabulary, size**-0.5))
        ]

    def _bare_gemms(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        hidden, weight, teacher, teacher_weight = tensors
        logits = hidden @ weight.T
        return teacher @ teacher_weight.T, logits @ weight, logits.T @ hidden

    def _stock(self, *tensors: Tensor) -> Tensor:
        student, teacher = F.linear(*tensors[:2]), F.linear(*tensors[2:])
        return divergences(student.float(), teacher.float(), self.beta).mean()

    def _liger(self) -> Function:
        from liger_kernel.transformers import LigerFusedLinearJSD

        return partial(LigerFusedLinearJSD(self.beta), shift_labels=None)

    def _liger_chunked(self) -> Function:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        loss = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=self.beta)
        return lambda *tensors: loss(*tensors, tensors[0].new_zeros(self.tokens, dtype=torch.long))

    def _trl(self) -> Function:
        # From where it is defined, since our switch rebinds the name that the trainer uses.
        from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

        def loss(*tensors: Tensor) -> Tensor:
            arguments = *tensors[:2], None, *tensors[2:], None, self.beta, 1.0, 1.0, None, 1.0, None
            return ChunkedDivergenceFunction.apply(*arguments)[0].mean()

        return loss
