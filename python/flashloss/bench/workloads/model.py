"""What the whole training steps share: a model with random weights and a tied head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Expected
from .head import ROWS_CHECKED, ExactLogProbs, exact_softmax

HEAD_SIZE = 64  # of attention


@dataclass(frozen=True)
class TiedModel:
    batch: int
    sequence: int
    layers: int
    hidden: int
    vocabulary: int
    dtype: torch.dtype = torch.bfloat16

    def describe(self) -> str:
        model = f"{self.layers} layers x {self.hidden}, vocabulary {self.vocabulary}"
        return f"{model}, {self.batch} x {self.sequence} tokens"

    def floor_bytes(self) -> None:
        return None

    def exact_head(
        self, hidden: Tensor, weight: Tensor, tokens: Tensor, target: Tensor
    ) -> tuple[Expected, Tensor, Expected]:
        """In float64: the mean loss, the hidden states' gradient, and rows of the weight's."""
        # The tied weight's gradient comes from the head alone in rows that embed no token.
        unused = (tokens.flatten().bincount(minlength=self.vocabulary) == 0).nonzero()
        classes = unused[:ROWS_CHECKED, 0]
        exact = ExactLogProbs(hidden, weight, target, exact_softmax(hidden, weight).lse)
        upstream = exact.mean_loss_upstream()
        return (
            Expected(exact.values() @ upstream),
            exact.hidden_gradient(upstream, torch.arange(len(hidden), device=hidden.device)),
            Expected(exact.weight_gradient(upstream, classes), lambda gradient: gradient[classes]),
        )
