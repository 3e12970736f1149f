"""Fuses the head of any transformers model for the length of one call, and leaves no trace."""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from .._fusion.eager import reasons
from .._fusion.eager.head_call import HeadHistory
from .._fusion.eager.head_forward import HeadForward, remove_forward
from .._runtime.settings import read_setting
from .._torch.compiler import only_inlined
from .._torch.eager import frame_callback, is_replica
from ._fused_head import is_generating, name_of_head
from ._trl_internals import came_through_switch

# One object for each head, since a compiled `forward` of the model is guarded on it.
_forwards: weakref.WeakKeyDictionary[nn.Module, HeadForward] = weakref.WeakKeyDictionary()


def fuse_calls_of(model_type: Any) -> Callable[[], None]:
    """Patches a class of modules that have `get_output_embeddings`. Returns what undoes that."""
    own = model_type.__dict__.get("__call__")

    @only_inlined
    def call(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # Compiled code is for the rewrite, which sees the head together with its loss.
        is_compiled = torch.compiler.is_compiling() or frame_callback()
        forward = None if is_compiled else _start(model, keywords)
        stock = super(model_type, model).__call__ if own is None else functools.partial(own, model)
        if forward is None:
            return stock(*arguments, **keywords)
        try:
            output = stock(*arguments, **keywords)
        finally:
            missed_the_head = _stop(forward)
        if missed_the_head and not came_through_switch(output):
            forward.history.count_unfused(reasons.NEVER_CALLED)
        forward.history.secure()  # An unseen program may change the weight in any way.
        return output

    model_type.__call__ = call
    return lambda: setattr(model_type, "__call__", own) if own else delattr(model_type, "__call__")


def _start(model: Any, keywords: dict[str, Any]) -> HeadForward | None:
    head = None
    with suppress(AttributeError, NotImplementedError):
        head = model.get_output_embeddings()
    if not isinstance(head, nn.Module) or is_generating(keywords) or is_replica(head):
        return None
    patched = head.__dict__.get("forward")
    # Otherwise `fuse_head` has seen to it, or the call of a model around this one.
    if isinstance(patched, HeadForward) or not read_setting("fuse_heads"):
        return None
    if head not in _forwards:
        history = HeadHistory(name_of_head(model), is_automatic=True)
        _forwards[head] = HeadForward(head, None, history)
    forward = _forwards[head]
    if patched is not None:  # It holds its head, which would then never be freed.
        forward = HeadForward(head, patched, forward.history)
    head.forward = forward
    forward.start("eager")
    return forward


def _stop(forward: HeadForward) -> bool:
    head: Any = forward.head()
    missed_the_head, forward.mode = forward.is_awaited, "idle"
    if head is not None and head.__dict__.get("forward") is forward:
        remove_forward(head)
    return missed_the_head
