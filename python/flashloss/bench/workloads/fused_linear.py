"""A hand-written loss on the logits of a fused `nn.Linear`, beside the call that it stands for."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flashloss

from .base import Contender, Expected, Function, Step, loss_and_gradients
from .head import Head

DIRECT_CALL = "flashloss direct"


@dataclass(frozen=True)
class FusedLinear(Head):
    gathers: bool = False
    """`log_softmax().gather`, with an upstream gradient for each token, and not a cross entropy."""

    def describe(self) -> str:
        return f"{'log_softmax().gather' if self.gathers else 'CE'} of {super().describe()}"

    def contenders(self) -> list[Contender]:
        """Here a contender's function takes the layer, and gives the loss's function.

        Stock takes no turn: its passes let the card cool, which favours whoever follows it.
        """
        return [
            Contender(DIRECT_CALL, lambda: self._direct),
            Contender("flashloss fuse_head", lambda: self._fused),
        ]

    def step(self, function: Function, device: torch.device) -> Step:
        hidden, weight, target = self._inputs(device)
        layer = nn.Linear(self.hidden, self.vocabulary, bias=False, device="meta")
        layer.weight = nn.Parameter(weight)
        of_tokens, upstream = (
            partial(function(layer), hidden, target),
            self._upstream(device).float(),
        )
        loss = (lambda: (of_tokens() * upstream).sum()) if self.gathers else of_tokens
        return loss_and_gradients(loss, [hidden, layer.weight])

    def expected(self, device: torch.device) -> list[Expected]:
        exact, _ = self.exact(device)
        upstream = self._upstream(device) if self.gathers else exact.mean_loss_upstream()
        return [Expected(exact.values() @ upstream), *exact.sampled_gradients(upstream)]

    def _upstream(self, device: torch.device) -> Tensor:
        return torch.linspace(-2, -1, self.tokens, dtype=torch.float64, device=device) / self.tokens

    def _by_hand(self, layer: nn.Linear) -> Function:
        def compute(hidden: Tensor, target: Tensor) -> Tensor:
            logits = layer(hidden).float()
            if self.gathers:
                return logits.log_softmax(-1).gather(-1, target[:, None])[:, 0]
            return F.cross_entropy(logits, target)

        return compute

    def _fused(self, layer: nn.Linear) -> Function:
        return self._by_hand(flashloss.fuse_head(layer))

    def _direct(self, layer: nn.Linear) -> Function:
        call: Function = (
            flashloss.linear_log_probs if self.gathers else flashloss.linear_cross_entropy
        )
        return lambda hidden, target: call(hidden, layer.weight, target)
