"""A head that defers its logits in every call. Pickled modules name its hook."""

from typing import Any

from torch import nn

from ..._torch.eager import remove_hooks
from .head_forward import ALWAYS, HeadForward, forward_of, remove_forward
from .model_forward import REPLICA


def install(head: nn.Module, layer: nn.Linear) -> None:
    """`layer` is the head, or the linear layer that it wraps."""
    for module in head.modules():
        uninstall(module)
    forward_of(head, f"{type(head).__name__}({layer.in_features}, {layer.out_features})")
    head.__dict__[ALWAYS] = True
    head.register_forward_pre_hook(_name_the_module, with_kwargs=True)


def uninstall(head: nn.Module) -> None:
    head.__dict__.pop(ALWAYS, None)
    remove_hooks(head, _name_the_module)
    remove_forward(head)


def _name_the_module(head: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    """A DataParallel replica, or a shallow copy, has the original's `forward`."""
    forward = head.__dict__.get("forward")
    if isinstance(forward, HeadForward) and forward.head() is not head:
        return arguments, keywords | {REPLICA: head}
    return None
