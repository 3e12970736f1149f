"""One eager call of a head: the work that it has put off, and what that keeps in memory."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._runtime.settings import read_setting
from ..._torch.eager import hooks_saved_tensors
from .form import Form, Operands
from .head_call import HeadCall, HeadHistory, may_wait_for
from .lazy_tensor import Tape
from .passes import trains_weight
from .reasons import KEPT_IN_PART, READ_BY_A_KERNEL, WIDE_PIECES, Reason

# With longer hidden states, a fourth GEMM takes more time than stock's passes over the logits.
_LONGEST_RECOMPUTED_BYTES = 2048


class LazyCall(HeadCall, Tape):
    def __init__(self, history: HeadHistory, wants_metrics: bool, may_watch_weight: bool) -> None:
        HeadCall.__init__(self, history, wants_metrics)
        Tape.__init__(self)
        self.may_watch_weight = may_watch_weight
        # A checkpoint's recomputation must do just what its forward did.
        self.expects_statistics = history.note_call(self.grad_mode) and not hooks_saved_tensors()
        self.tokens_in_pieces = 0
        self.operands: list[Operands] = []
        self.logits: list[weakref.ref[Any]] = []
        self.watchers: list[Callable[..., Any] | None] = []
        """Hooks that may change the logits' gradient, and None for whatever needs to see it."""
        self.detours: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """What each result that awaits its backward needs, should the logits be watched."""

    def use(self, reason: Reason) -> None:
        if not self.is_used:
            self.history.note_read(self.grad_mode)
        super().use(reason)
        self.play()

    def read(self) -> None:
        self.use(READ_BY_A_KERNEL)

    def play(self) -> None:
        super().play()
        self.operands.clear()
        for reference in self.logits:  # Their forms would keep the operands in memory.
            if (logits := reference()) is not None:
                logits.form = logits.copy_of = None
        self.logits.clear()

    def watch(self, hook: Callable[..., Any] | None = None) -> None:
        self.watchers.append(hook)
        while self.detours:
            detour, stock = self.detours.popitem()
            detour.stock = stock

    def note_statistic(self) -> None:
        self.history.note_statistic()

    def note_piece(self, form: Form, logits: Tensor) -> None:
        """Four GEMMs on over three quarters of the tokens are more than stock's three on all."""
        hidden = form.operands.hidden
        # In a loop, stock's passes move about 8 times the logits, in the dtype of the loss.
        is_long = hidden.shape[-1] * hidden.itemsize > _LONGEST_RECOMPUTED_BYTES * logits.itemsize
        if self.history.is_automatic and is_long and trains_weight(form.whole()):
            self.tokens_in_pieces += logits.numel() // logits.shape[form.folded.class_dim]
            if 4 * self.tokens_in_pieces > 3 * hidden.shape[:-1].numel():
                self.history.lasting_obstacles[self.grad_mode] = WIDE_PIECES

    def shares_backward(self) -> bool:
        return may_wait_for(self.operands[0].hidden.device)

    def keywords_for_tokens(self, formula: Any) -> dict[str, Any]:
        is_long = formula.input.shape[-1] * formula.input.itemsize > _LONGEST_RECOMPUTED_BYTES
        keeps = self.history.is_automatic and is_long and trains_weight(formula)
        return (
            {"max_saved_bytes": 2**62} if keeps and read_setting("max_saved_bytes") is None else {}
        )

    def depends_on_operands(self) -> bool:
        return not self.is_played and bool(self.memories())

    def bytes_of_stock(self) -> int:
        return sum(memory.nbytes for memory in self.memories())

    def secure(self) -> None:
        for operands in list(self.operands):
            operands.held_weight.secure()

    def shrink(self) -> None:
        """Computes logits that the program keeps, if they are smaller than what they wait with."""
        alive = [each for reference in self.logits if (each := reference()) is not None]
        if not any(each.requires_grad for each in alive):  # They must not hold the model's graph.
            for operands in self.operands:
                operands.hidden = operands.hidden.detach()
            for each in alive:
                each.copy_of = None
                each.form.head.forget_graphs()
        held = 0
        for operands in self.operands:
            weight = operands.held_weight
            share = weight.nbytes // len(weight.readers) if weight.is_own else 0
            held = max(held, share, operands.hidden.nbytes)
        if self.depends_on_operands() and self.bytes_of_stock() < held:
            if self.gave_result and not self.history.is_automatic:
                self.play()
            else:
                self.use(KEPT_IN_PART)
