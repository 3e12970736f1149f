"""Whether our kernels run on a device, for the routes that must otherwise leave a call to stock."""

import functools

import torch

from .._torch.compiler import only_inlined, runs_while_tracing
from .._torch.eager import without_dispatch_modes
from .library import NO_KERNELS


@runs_while_tracing
@only_inlined
def device_obstacle(device: torch.device) -> str | None:
    """The reason that `stats` gives for a call on this device, or None if we can serve it."""
    if device.type == "cuda" and not torch.cuda.is_available():  # The tensor is a fake one.
        return None
    if device.type in ("cuda", "cpu"):
        return None if _has_kernels(device) else NO_KERNELS
    return None if device.type == "meta" else f"device type {device.type}"


@functools.cache
@only_inlined
def _has_kernels(device: torch.device) -> bool:
    with without_dispatch_modes():  # A tracer must not record the question.
        return not torch.ops.flashloss._why_unusable(device)
