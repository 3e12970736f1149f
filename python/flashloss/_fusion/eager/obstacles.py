"""Why a head must compute its logits."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.devices import device_obstacle
from ..._runtime.stats import count_fallback
from ..._torch import eager
from ..._torch.compiler import knows_dynamo
from .deferred_logits import count_unfused


def head_obstacle(head: nn.Linear, around: list[nn.Module], own_hook: Any) -> str | None:
    """`around` are the modules that return between the head and the loss."""
    if eager.moved or (torch.compiler.is_compiling() and not knows_dynamo()):
        return eager.HAS_MOVED
    if eager.has_other_hooks(head) or not all(map(_is_from_fsdp, eager.forward_hooks(head))):
        return "a hook waits for the head's output or its gradient"
    if any(hook is not own_hook for module in around for hook in eager.forward_hooks(module)):
        return "a module around the head has a hook, which may free the head's weight"
    return None


def _is_from_fsdp(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def can_defer(input: Tensor, weight: Tensor) -> bool:
    obstacle = device_obstacle(input.device)
    # A subclass, such as a DTensor or a quantised weight, has a linear of its own.
    if type(input) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
        count_unfused("the head's input or weight is a tensor subclass")
        return False
    if obstacle is not None:
        count_fallback("fuse_head", obstacle, f"fuse_head computes the whole logits: {obstacle}")
    return obstacle is None
