"""Which of TRL's operands we can take."""

import torch
from torch import Tensor

from .._runtime.devices import device_obstacle


def obstacle_in(tensors: list[Tensor | None], scaling: list[float | None]) -> str | None:
    operands = [each for each in tensors if each is not None]
    if any(hasattr(operand, "ds_id") for operand in operands):
        return "DeepSpeed ZeRO-3 frees the head before the backward"
    if any(type(operand) not in (Tensor, torch.nn.Parameter) for operand in operands):
        return "tensor subclass"
    if not all(number is None or number > 0 for number in scaling):
        return "a scale, softcap or temperature that is not positive"
    return device_obstacle(operands[0].device)


def cast_obstacle(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Outside autocast, TRL casts the head a tile at a time. We would hold a copy of all of it."""
    if torch.is_autocast_enabled(hidden.device.type):
        return None
    fits = weight.dtype == hidden.dtype and (bias is None or bias.dtype == hidden.dtype)
    return None if fits else "a head of another dtype than the hidden states"
