"""What is known about one head, and about one of its calls."""

import weakref
from typing import Any

import torch

from ..._runtime.settings import read_setting
from ..._runtime.stats import count_for_head
from ..._torch.eager import outside_dynamo
from .reasons import CAPTURE, READ_AT_EVERY_STEP, Reason
from .token_metrics import TokenMetrics

# A read wastes about as much time as three calls without one save. Three reads in a row end it.
_COST_OF_A_READ, _LARGEST_DEBT = 3, 7
# For this many calls after a statistic was taken, a loss computes the statistics too.
_CALLS_THAT_EXPECT_STATISTICS = 8


class HeadHistory:
    """What a program has done with one head's logits."""

    def __init__(self, name: str, is_automatic: bool = False) -> None:
        self.name = name
        self.is_automatic = is_automatic
        """The switch chose this head, so it must never be slower than stock, and does not warn."""
        self.lasting_obstacles: dict[bool, Reason] = {}
        """By whether gradients are on, since evaluation often reads what training does not."""
        self._debts = {False: 0, True: 0}
        self._calls_with_statistics = 1
        self._calls: list[weakref.ref[Any]] = []

    def count_fused(self) -> None:
        count_for_head(self.name)

    def count_unfused(self, reason: Reason) -> None:
        count_for_head(self.name, reason.cause, reason.cure, not self.is_automatic)

    def note_call(self, grad_mode: bool) -> bool:
        """Returns whether statistics are likely to follow this call's loss."""
        self._debts[grad_mode] = max(self._debts[grad_mode] - 1, 0)
        self._calls_with_statistics -= 1
        # The last bits may depend on the answer, and a resumed run has no history.
        return self._calls_with_statistics >= 0 or torch.are_deterministic_algorithms_enabled()

    def take_turn(self, call: Any) -> None:
        """Adds an eager call, after the earlier ones have let go of what they need not hold."""
        waiting = self._waiting_calls()
        for earlier in waiting:
            earlier.shrink()
        self._calls = [weakref.ref(each) for each in (*waiting, call)]

    def secure(self) -> None:
        """Makes all logits independent of the head's parameter."""
        for call in self._waiting_calls():
            call.secure()

    @outside_dynamo
    def end_capture(self) -> None:
        """A CUDA graph must itself compute the logits that outlive it."""
        for call in self._waiting_calls():
            if is_capturing(call.operands[0].hidden.device):
                call.use(CAPTURE)

    def _waiting_calls(self) -> list[Any]:
        calls = [reference() for reference in self._calls]
        return [call for call in calls if call is not None and call.depends_on_operands()]

    def note_statistic(self) -> None:
        self._calls_with_statistics = _CALLS_THAT_EXPECT_STATISTICS

    def note_read(self, grad_mode: bool) -> None:
        self._debts[grad_mode] += _COST_OF_A_READ + 1
        if self.is_automatic and self._debts[grad_mode] > _LARGEST_DEBT:
            self.lasting_obstacles[grad_mode] = READ_AT_EVERY_STEP


class HeadCall:
    """What has become of one call's logits, and of all that were folded from them."""

    def __init__(self, history: HeadHistory, wants_metrics: bool) -> None:
        self.history = history
        self.wants_metrics = wants_metrics
        self.metrics: TokenMetrics | None = None
        self.grad_mode = torch.is_grad_enabled()
        self.expects_statistics = False
        self.gave_result = False
        self.is_used = False
        """Whether anything has needed the values. Nothing folds from then on."""

    def use(self, reason: Reason) -> None:
        if not self.is_used:
            self.is_used = True
            self.history.count_unfused(reason)

    def note_statistic(self) -> None:
        """A compiled graph cannot adapt."""

    def note_piece(self, form: Any, logits: torch.Tensor) -> None:
        """The head is about to give a loss or log-probabilities for a piece of its tokens."""

    def shares_backward(self) -> bool:
        """Whether pieces of the tokens can have one backward, which takes waits for the device."""
        return False

    def keywords_for_tokens(self, formula: Any) -> dict[str, Any]:
        """More keywords for a call that gives each token an upstream gradient of its own."""
        return {}


def may_wait_for(device: torch.device) -> bool:
    return read_setting("skip_ignored_tokens") and not is_capturing(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
