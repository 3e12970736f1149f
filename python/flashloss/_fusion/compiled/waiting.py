"""Lets only one lifted loss at a time hold its gradient until the backward.

A caller that keeps its logits, as for the chunks of one batch, would otherwise hold them all twice.
"""

import weakref
from typing import ClassVar

from torch import Tensor

from ..._torch.compiler import is_tracing
from ..._torch.eager import hooks_saved_tensors


class _Wait:
    """A hook, which lives as long as the loss's backward can run."""

    last: ClassVar["weakref.ref[_Wait] | None"] = None
    is_over = False

    def __call__(self, gradients: object) -> None:
        self.is_over = True


def is_gradient_waiting() -> bool:
    wait = None if _Wait.last is None else _Wait.last()
    return wait is not None and not wait.is_over and not _is_exempt()


def note_waiting_gradient(loss: Tensor) -> None:
    if loss.grad_fn is not None and not _is_exempt():
        _Wait.last = weakref.ref(wait := _Wait())
        loss.grad_fn.register_prehook(wait)


def _is_exempt() -> bool:
    """Such a call holds nothing, and a checkpoint must take the same route when it runs again."""
    return is_tracing() or hooks_saved_tensors()
