"""The override of `F.cross_entropy` for a DTensor that is sharded by class."""

import functools
from typing import Any, Final

import torch
from torch import Tensor

from .._runtime.devices import device_obstacle
from .._runtime.stats import count_fallback, count_fused
from .._torch import eager
from .._torch.distributed import intercept_subclasses
from .._torch.imports import when_imported
from ..distributed import cross_entropy

_NAME: Final = "loss_parallel"
_REDUCTIONS = ("none", "mean", "sum")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def override_sharded_logits() -> None:
    when_imported("torch.distributed.tensor", _intercept)


@functools.cache
def _intercept() -> Any:
    return intercept_subclasses("cross_entropy_loss", _cross_entropy)


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor | None:
    from torch.distributed.tensor import DTensor, Replicate

    if type(input) is not DTensor or eager.is_watched():
        return None
    device = input.device.type
    if device not in ("cuda", "cpu") or not torch.ops.flashloss._is_enabled(device):
        return None
    if reason := _refuse(input, target, weight, label_smoothing):
        count_fallback(_NAME, reason)
        return None
    count_fused(_NAME)
    # Like stock, we hold one tensor of our own, so the program may write to its logits.
    is_held = input.requires_grad and torch.is_grad_enabled()
    loss = cross_entropy(
        input.clone() if is_held else input,
        target,
        weight=weight,
        reduction=_REDUCTIONS[reduction],
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        inplace_backward=is_held,
    )
    if not torch.is_autocast_enabled(device):
        loss = loss.to(input.dtype)
    mesh = input.device_mesh
    return DTensor.from_local(loss, mesh, [Replicate()] * mesh.ndim)


def _refuse(input: Any, target: Any, weight: Any, label_smoothing: float) -> str | None:
    """The reason to leave a call to stock. It must be the same on every rank."""
    from torch.distributed.tensor import Shard

    def is_whole(tensor: Any) -> bool:
        if type(tensor) is not type(input):
            return eager.is_plain(tensor)
        placements = tensor.placements
        return tensor.device_mesh == input.device_mesh and all(p.is_replicate() for p in placements)

    others = [tensor for tensor in (target, weight) if tensor is not None]
    split = [placement for placement in input.placements if not placement.is_replicate()]
    if input.ndim < 2 or split != [Shard(1)]:
        return "the logits are not sharded by class alone"
    if target.is_floating_point():
        return "probability targets"
    if not all(map(is_whole, others)):
        return "the target or the weight is not replicated"
    if any(tensor.device != input.device for tensor in others):
        return "mixed devices"
    if target.shape != input.shape[:1] + input.shape[2:] or input.numel() == 0:
        return "shape"
    if input.dtype not in _FLOATS or target.dtype != torch.int64:
        return "dtype"
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        return "weight requires grad"
    if not 0 <= label_smoothing <= 1:
        return "invalid option"
    if eager.is_transformed():
        return "forward-mode gradient"
    return device_obstacle(input.device)
