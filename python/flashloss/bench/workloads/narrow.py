"""A narrow head with very many classes, as in a recommender, beside attention's kernels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .base import Contender, Expected, Function, Step
from .linear import LinearCrossEntropy

ATTENTION = "attention"
_IN_CHUNKS = ("liger", "trl", "unsloth", "flashloss")


@dataclass(frozen=True)
class NarrowHead(LinearCrossEntropy):
    def contenders(self) -> list[Contender]:
        """Without those that would hold all the logits."""
        others = [each for each in super().contenders() if each.name in _IN_CHUNKS]
        return [Contender(ATTENTION, lambda: _attend_both_ways, checked=False), *others]

    def step(self, function: Function, device: torch.device) -> Step:
        if function is not _attend_both_ways:
            return super().step(lambda *inputs: function(*inputs) * self._loss_scale(), device)
        hidden, weight, _ = self._inputs(device)
        return lambda: _attend_both_ways(hidden[None, None], weight[None, None])

    def expected(self, device: torch.device) -> list[Expected]:
        outputs = super().expected(device)
        return [Expected(each.value * self._loss_scale(), each.select) for each in outputs]

    def _loss_scale(self) -> float:
        """As in any float16 training; without it the weight's gradient underflows."""
        return 1024.0 if self.dtype == torch.float16 else 1.0


def _attend_both_ways(hidden: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """Two forwards, which make the same products and exponentials as a step of the head."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if hidden.is_cuda else SDPBackend.MATH):
        return tuple(
            F.scaled_dot_product_attention(queries, keys, keys, scale=1.0)
            for queries, keys in [(hidden, weight), (weight, hidden)]
        )
