"""Computes a loss within the call of a framework's head, whose hooks gather its weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .._torch import eager


@contextmanager
def forward_replaced(head: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(head).get("forward")
    head.forward = forward
    try:
        yield
    finally:
        if own is None:
            del head.forward
        else:
            head.forward = own


def hook_obstacle(head: nn.Module) -> str | None:
    """FSDP's hooks take any output. Another might take the loss for the logits."""
    modules = [getattr(hook, "__module__", "") for hook in eager.forward_hooks(head)]
    if eager.has_other_hooks(head) or not all(
        m.startswith("torch.distributed.fsdp") for m in modules
    ):
        return "a hook waits for the head's output or its gradient"
    return None
