"""A language model's head and mean loss together, from hidden states to both gradients."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import flashloss

from .base import Contender, Expected, Function, Step, loss_and_gradients, stock_and_compiled
from .head import BARE_GEMMS, Head, trl_log_probs
from .tensors import IGNORE_INDEX, capped

# Not its default of 4096: its own GEMMs raise when a chunk of hidden states is square.
_QUACK_CHUNK_SIZE = 8192


def _liger_hopper() -> Function:
    from liger_kernel.ops.cutedsl.ops import fused_linear_cross_entropy_sm90 as module

    return module.LigerFusedLinearCrossEntropySM90Function.apply


@dataclass(frozen=True)
class LinearCrossEntropy(Head):
    beside_unfused: bool = False  # `F.linear` and then flashloss's `cross_entropy`

    def describe(self) -> str:
        return f"Linear + CE {super().describe()}"

    def contenders(self) -> list[Contender]:
        options = {"softcap": self.softcap, "logits_dtype": self.logits_dtype}
        one_chunk = math.ceil(self.vocabulary / self.hidden)
        contenders = [
            Contender(BARE_GEMMS, lambda: self.bare_gemms, checked=False),
            *stock_and_compiled(self._stock),
            Contender("liger", partial(self._liger, 1)),
            Contender("liger one chunk", partial(self._liger, one_chunk)),
            Contender("trl", lambda: self._trl),
            Contender("flashloss", lambda: partial(flashloss.linear_cross_entropy, **options)),
        ]
        if self.softcap is None:
            contenders.append(Contender("quack", partial(self._quack, scaled_exp=None)))
            contenders.append(Contender("quack row pass", partial(self._quack, scaled_exp=False)))
            if self.tokens % 128 == 0 and self.vocabulary % 256 == 0:  # its tiles
                contenders.append(Contender("liger sm90", _liger_hopper))
        if self.beside_unfused:
            contenders.append(Contender("flashloss unfused", lambda: self._unfused))
        return contenders

    def step(self, function: Function, device: torch.device) -> Step:
        if function == self.bare_gemms:
            return self.bare_gemms(3, device)
        inputs = self._inputs(device)
        return loss_and_gradients(partial(function, *inputs), inputs[:2])

    def expected(self, device: torch.device) -> list[Expected]:
        exact, _ = self.exact(device)
        upstream = exact.mean_loss_upstream()
        return [Expected(exact.values() @ upstream), *exact.sampled_gradients(upstream)]

    def _stock(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(capped(F.linear(hidden, weight).float(), self.softcap), target)

    def _unfused(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return flashloss.cross_entropy(F.linear(hidden, weight), target, softcap=self.softcap)

    def _trl(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        kept = target != IGNORE_INDEX  # its trainers leave the others out too
        log_probs, _ = trl_log_probs(hidden[kept], weight, target[kept], self.softcap, False)
        return -log_probs.mean()

    def _liger(self, chunk_mem_const: int) -> Function:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return partial(
            liger_fused_linear_cross_entropy, softcap=self.softcap, chunk_mem_const=chunk_mem_const
        )

    def _quack(self, scaled_exp: bool | None) -> Function:
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        return partial(
            chunked_linear_cross_entropy,
            chunk_size=min(_QUACK_CHUNK_SIZE, self.tokens),
            tuned=False,  # tuning compiles every candidate GEMM
            use_scaled_exp=scaled_exp,
        )
