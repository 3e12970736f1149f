"""Each token's log-probability and entropy from a head, as in RL and preference training."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import flashloss

from .base import Contender, Expected, Function, Step, stock_and_compiled
from .head import BARE_GEMMS, Head, trl_log_probs
from .tensors import IGNORE_INDEX, capped, normal, seeded

Outputs = tuple[Tensor, Tensor | None]  # the log-probabilities, and the entropies if wanted

_TRAINED = ("under no_grad", "frozen head", "trained head")  # by the number of gradients


@dataclass(frozen=True)
class LinearLogProbs(Head):
    gradients: Literal[0, 1, 2] = 2  # none, that of the hidden states, or the weight's too
    same_upstream: bool = False  # for all tokens, as from a mean taken afterwards
    entropy: bool = True  # for logging: it gets no upstream gradient
    max_saved_bytes: int | None = None
    as_objective: bool = False  # whether flashloss is given the upstream in linear_token_loss

    def describe(self) -> str:
        notes = [f"Log-probabilities {super().describe()}", _TRAINED[self.gradients]]
        if self.same_upstream:
            notes.append("one upstream")
        if self.max_saved_bytes is not None:
            notes.append(f"may save {self.max_saved_bytes / 2**30:g} GiB")
        if self.as_objective:
            notes.append("as an objective")
        return ", ".join(notes)

    def contenders(self) -> list[Contender]:
        # quack has no head that gives the entropy, or a loss for each token in chunks.
        return [
            Contender(BARE_GEMMS, lambda: self.bare_gemms, checked=False),
            *stock_and_compiled(self._stock),
            Contender("liger", self._liger),
            Contender("trl", lambda: self._trl),
            Contender("flashloss", lambda: self._ours),
        ]

    def step(self, function: Function, device: torch.device) -> Step:
        if function == self.bare_gemms:
            return self.bare_gemms(1 + self.gradients, device)
        hidden, weight, target = self._inputs(device)
        leaves = [tensor.requires_grad_() for tensor in (hidden, weight)[: self.gradients]]
        upstream = self._upstream(device)

        def forward_and_backward() -> tuple[Tensor, ...]:
            with torch.set_grad_enabled(bool(leaves)):
                log_probs, entropy = function(hidden, weight, target)
            gradients = torch.autograd.grad(log_probs, leaves, upstream) if leaves else ()
            return log_probs, *gradients, *([entropy] if self.entropy else [])

        def through_objective() -> tuple[Tensor, ...]:
            stats = flashloss.linear_token_loss(
                hidden,
                weight,
                target,
                lambda x, _, each: x * each,
                upstream,
                return_stats=True,
                **self._options(),
            )
            gradients = torch.autograd.grad(stats.loss, leaves)
            return stats.logprob, *gradients, *([stats.entropy] if self.entropy else [])

        is_ours = function == self._ours
        return through_objective if self.as_objective and is_ours else forward_and_backward

    def expected(self, device: torch.device) -> list[Expected]:
        exact, softmax = self.exact(device)
        gradients = exact.sampled_gradients(self._upstream(device).double())[: self.gradients]
        entropy = [Expected(softmax.entropy)] if self.entropy else []
        return [Expected(exact.values()), *gradients, *entropy]

    def _upstream(self, device: torch.device) -> Tensor:
        if self.same_upstream:
            return torch.full((self.tokens,), -1 / self.tokens, device=device)
        return normal((self.tokens,), 1 / self.tokens, torch.float32, seeded(device))

    def _stock(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Outputs:
        logits = capped(F.linear(hidden, weight).float(), self.softcap)
        log_probs = logits.log_softmax(1)
        with torch.no_grad():
            entropy = -(log_probs.exp() * log_probs).sum(1) if self.entropy else None
        return log_probs.gather(1, target[:, None]).squeeze(1), entropy

    def _liger(self) -> Function:
        from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Fused

        def log_probs(hidden: Tensor, weight: Tensor, target: Tensor) -> Outputs:
            losses, entropy = Fused.apply(
                hidden, weight, target, ignore_index=IGNORE_INDEX, return_entropy=True
            )
            return -losses, entropy

        return log_probs

    def _trl(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Outputs:
        return trl_log_probs(hidden, weight, target, self.softcap, self.entropy)

    def _ours(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Outputs:
        stats = flashloss.linear_cross_entropy(
            hidden, weight, target, reduction="none", return_stats=True, **self._options()
        )
        return stats.logprob, stats.entropy

    def _options(self) -> dict[str, Any]:
        names = "softcap", "logits_dtype", "max_saved_bytes", "low_memory"
        return {name: getattr(self, name) for name in names}
