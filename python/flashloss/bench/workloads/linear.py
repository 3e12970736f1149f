"""A language model's head and loss together, from hidden states to both gradients."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import flashloss

from .base import (
    DTYPE_NAMES,
    IGNORE_INDEX,
    Contender,
    Expected,
    Function,
    Step,
    class_indices,
    compiled,
    normal,
    seeded,
    spread,
)
from .cross_entropy import exact_cross_entropy

BARE_GEMMS = "gemms"
ROWS_CHECKED = 256
_TOKENS_PER_CHUNK = 1024  # bounds the memory of the float64 logits
_QUACK_CHUNK_SIZE = 4096  # its default


def exact_head(
    hidden: Tensor, weight: Tensor, target: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """In float64: the mean loss, the hidden states' gradient, and the weight's at `classes`."""
    hidden, weight = hidden.double(), weight.double()
    loss = hidden.new_zeros(())
    hidden_gradient, weight_gradient = torch.zeros_like(hidden), torch.zeros_like(weight[classes])
    kept = (target != IGNORE_INDEX).nonzero().squeeze(1)
    for tokens in kept.split(_TOKENS_PER_CHUNK):
        logits = (hidden[tokens] @ weight.T).requires_grad_()
        share = exact_cross_entropy(logits, target[tokens]).sum() / len(kept)
        (logits_gradient,) = torch.autograd.grad(share, logits)
        loss += share.detach()
        hidden_gradient[tokens] = logits_gradient @ weight
        weight_gradient += logits_gradient[:, classes].T @ hidden[tokens]
    return loss, hidden_gradient, weight_gradient


def _stock(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


def _bare_gemms(hidden: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    logits = hidden @ weight.T
    return logits @ weight, logits.T @ hidden


def _liger(accumulator: torch.dtype | None) -> Function:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return partial(liger_fused_linear_cross_entropy, accum_dtype=accumulator)


@dataclass(frozen=True)
class LinearCrossEntropy:
    tokens: int
    hidden: int
    vocabulary: int
    dtype: torch.dtype = torch.bfloat16
    ignored_share: float = 0.0

    def describe(self) -> str:
        shape = f"{self.tokens} x {self.hidden} x {self.vocabulary} {DTYPE_NAMES[self.dtype]}"
        ignored = f", {self.ignored_share:.0%} ignored" if self.ignored_share else ""
        return f"Linear + CE {shape}{ignored}"

    def contenders(self) -> list[Contender]:
        return [
            Contender(BARE_GEMMS, lambda: _bare_gemms, checked=False),
            Contender("stock", lambda: _stock),
            compiled(_stock),
            Contender("liger", partial(_liger, None)),
            Contender("liger fp32 sum", partial(_liger, torch.float32)),
            Contender("quack", self._quack),
            Contender("flashloss", lambda: flashloss.linear_cross_entropy),
        ]

    def step(self, function: Function, device: torch.device) -> Step:
        hidden, weight, target = self._inputs(device)
        if function is _bare_gemms:
            return partial(function, hidden[target != IGNORE_INDEX], weight)
        leaves = hidden.requires_grad_(), weight.requires_grad_()

        def forward_and_backward() -> tuple[Tensor, ...]:
            loss = function(hidden, weight, target)
            return loss, *torch.autograd.grad(loss, leaves)

        return forward_and_backward

    def expected(self, device: torch.device) -> list[Expected]:
        tokens = spread(self.tokens, ROWS_CHECKED, device)
        classes = spread(self.vocabulary, ROWS_CHECKED, device)
        loss, hidden_gradient, weight_gradient = exact_head(*self._inputs(device), classes)
        return [
            Expected(loss),
            Expected(hidden_gradient[tokens], lambda gradient: gradient[tokens]),
            Expected(weight_gradient, lambda gradient: gradient[classes]),
        ]

    def floor_bytes(self) -> None:
        return None

    def _inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        generator = seeded(device)
        ignored = int(self.tokens * self.ignored_share)
        return (
            normal((self.tokens, self.hidden), 1.0, self.dtype, generator),
            normal((self.vocabulary, self.hidden), self.hidden**-0.5, self.dtype, generator),
            class_indices((self.tokens,), self.vocabulary, generator, ignored),
        )

    def _quack(self) -> Function:
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        return partial(
            chunked_linear_cross_entropy,
            chunk_size=_QUACK_CHUNK_SIZE,
            tuned=False,  # tuning compiles every candidate GEMM
            # Its faster path raises when a chunk of hidden states is square.
            use_scaled_exp=False if self.hidden == _QUACK_CHUNK_SIZE else None,
        )
