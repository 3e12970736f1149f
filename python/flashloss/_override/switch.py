"""The switch that sends PyTorch's own losses to our kernels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from _flashloss_autoload import DEVICES

from .._runtime.library import ops
from .._torch.compiler import uncompiled
from .sharded_logits import override_sharded_logits
from .torch_head import override_torch_head


def _device_type(device: str | torch.device) -> str:
    device_type = str(device).partition(":")[0]
    if device_type not in DEVICES:
        raise ValueError(f"device must be 'cuda' or 'cpu', not {device!r}")
    return device_type


@uncompiled
def enable(device: str | torch.device = "cuda") -> None:
    """Serves PyTorch's own losses with our kernels, in every thread and on all devices of a type.

    A call that we cannot serve goes to PyTorch's kernel, and `stats` gives the reason.
    """
    if torch.version.hip and _device_type(device) == "cuda":
        warnings.warn("this torch is for ROCm, so flashloss serves only the CPU", stacklevel=2)
    ops._set_enabled(_device_type(device), True)
    override_torch_head()
    override_sharded_logits()


@uncompiled
def disable(device: str | torch.device | None = None) -> None:
    """Turns the override off for one type of device, or for all."""
    for device_type in DEVICES if device is None else [_device_type(device)]:
        ops._set_enabled(device_type, False)


@uncompiled
def is_enabled(device: str | torch.device = "cuda") -> bool:
    """Tells whether the override is on for this type of device."""
    return ops._is_enabled(_device_type(device))


@contextmanager
def enabled(device: str | torch.device = "cuda") -> Iterator[None]:
    """Turns the override on for the whole process, and puts the switch back on leaving."""
    was_enabled = is_enabled(device)
    enable(device)
    try:
        yield
    finally:
        (enable if was_enabled else disable)(device)
