"""A language model's head and mean loss together, from hidden states to both gradients."""

import math
from dataclasses import dataclass, replace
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
_LIGER_MOST_CHUNKS = 32


def _liger_hopper() -> Function:
    from liger_kernel.ops.cutedsl.ops import fused_linear_cross_entropy_sm90 as module

    return module.LigerFusedLinearCrossEntropySM90Function.apply


def _unsloth() -> Function:
    import unsloth  # noqa: F401  (its head refuses to load without it)
    from unsloth_zoo.fused_losses import unsloth_fused_ce_loss

    return lambda hidden, weight, target: unsloth_fused_ce_loss(
        None, hidden[None], weight, None, target[None], shift_labels=False
    )


@dataclass(frozen=True)
class LinearCrossEntropy(Head):
    beside_unfused: bool = False  # `F.linear` and then flashloss's `cross_entropy`
    smoothing: float = 0.0
    learns_scale: bool = False  # one of 1, which the other libraries get through the hidden states

    def describe(self) -> str:
        notes = {f"smoothing {self.smoothing}": self.smoothing, "learned scale": self.learns_scale}
        chosen = (note for note, applies in notes.items() if applies)
        return ", ".join([f"Linear + CE {super().describe()}", *chosen])

    def contenders(self) -> list[Contender]:
        one_chunk = math.ceil(self.vocabulary / self.hidden)
        # By default, Liger would take a million classes in thousands of chunks.
        liger_chunk = math.ceil(one_chunk / _LIGER_MOST_CHUNKS) if self.vocabulary >= 2**20 else 1
        contenders = [
            Contender(BARE_GEMMS, lambda: self.bare_gemms, checked=False),
            *stock_and_compiled(self._stock),
            Contender("liger", partial(self._liger, liger_chunk)),
            Contender("flashloss", lambda: self._ours),
        ]
        if self.gemm_classes is None:  # else the logits are too large
            contenders.append(Contender("liger one chunk", partial(self._liger, one_chunk)))
        if not self.smoothing:
            contenders.append(Contender("trl", lambda: self._trl))
        if self.softcap is None and not self.smoothing:
            contenders.append(Contender("quack", partial(self._quack, scaled_exp=None)))
            contenders.append(Contender("quack row pass", partial(self._quack, scaled_exp=False)))
            contenders.append(Contender("unsloth", _unsloth))
            if self.tokens % 128 == 0 and self.vocabulary % 256 == 0:  # its tiles
                contenders.append(Contender("liger sm90", _liger_hopper))
        if self.beside_unfused:
            contenders.append(Contender("flashloss unfused", lambda: self._unfused))
        return contenders

    def step(self, function: Function, device: torch.device) -> Step:
        if function == self.bare_gemms:
            return self.bare_gemms(3, device)
        hidden, weight, target = inputs = self._inputs(device)
        if not self.learns_scale:
            return loss_and_gradients(partial(function, *inputs), inputs[:2])
        scale = torch.ones((), device=device)

        def forward() -> Tensor:
            if function == self._ours:
                return function(*inputs, scale)
            return function(hidden * scale, weight, target)

        return loss_and_gradients(forward, [hidden, weight, scale])

    def expected(self, device: torch.device) -> list[Expected]:
        exact, softmax = self.exact(device)
        exact = replace(exact, smoothing=self.smoothing)
        upstream = exact.mean_loss_upstream()
        of_scale = [Expected((exact.values() + softmax.entropy) @ upstream)] * self.learns_scale
        return [Expected(exact.values() @ upstream), *exact.sampled_gradients(upstream), *of_scale]

    def _ours(
        self, hidden: Tensor, weight: Tensor, target: Tensor, scale: Tensor | float = 1.0
    ) -> Tensor:
        return flashloss.linear_cross_entropy(
            hidden,
            weight,
            target,
            label_smoothing=self.smoothing,
            logit_scale=scale,
            softcap=self.softcap,
            logits_dtype=self.logits_dtype,
            low_memory=self.low_memory,
        )

    def _stock(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        logits = capped(F.linear(hidden, weight).float(), self.softcap)
        return F.cross_entropy(logits, target, label_smoothing=self.smoothing)

    def _unfused(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return flashloss.cross_entropy(F.linear(hidden, weight), target, softcap=self.softcap)

    def _trl(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        kept = target != IGNORE_INDEX  # its trainers leave the others out too
        log_probs, _ = trl_log_probs(hidden[kept], weight, target[kept], self.softcap, False)
        return -log_probs.mean()

    def _liger(self, chunk_mem_const: int) -> Function:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return partial(
            liger_fused_linear_cross_entropy,
            label_smoothing=self.smoothing,
            softcap=self.softcap,
            chunk_mem_const=chunk_mem_const,
        )

    def _quack(self, scaled_exp: bool | None) -> Function:
        from quack.linear_cross_entropy import chunked_linear_cross_entropy

        return partial(
            chunked_linear_cross_entropy,
            chunk_size=min(_QUACK_CHUNK_SIZE, self.tokens),
            tuned=False,  # tuning compiles every candidate GEMM
            use_scaled_exp=scaled_exp,
        )
