"""Computes a loss within the call of a framework's head, whose hooks gather its weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .._torch.distributed import hooks_on_output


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


def is_written_in(package: str, function: Any) -> bool:
    """Goes by the globals, because `functools.wraps` gives a patch the original's `__module__`."""
    module: str = getattr(function, "__globals__", {}).get("__name__", "")
    return f"{module}.".startswith(f"{package}.")


def is_unpatched(head: nn.Module, kind: type, *methods: Any) -> bool:
    """Whether the methods are those that the module of `kind` defines, and are bound to `head`."""
    return all(
        is_written_in(kind.__module__, method) and getattr(method, "__self__", None) is head
        for method in methods
    )


def hook_obstacle(head: nn.Module) -> str | None:
    """FSDP's hooks take any output. Another might take the loss for the logits."""
    for hook in hooks_on_output(head):
        if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
            return "a hook waits for the head's output or its gradient"
    return None
