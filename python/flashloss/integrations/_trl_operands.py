"""Which of TRL's operands we can take, and in what dtype."""

import torch
from torch import Tensor

from .._devices import device_obstacle


def obstacle_in(tensors: list[Tensor | None], scaling: list[float | None]) -> str | None:
    operands = [each for each in tensors if each is not None]
    if any(hasattr(operand, "ds_id") for operand in operands):
        return "DeepSpeed ZeRO-3 frees the head before the backward"
    if any(type(operand) not in (Tensor, torch.nn.Parameter) for operand in operands):
        return "tensor subclass"
    if not all(number is None or number > 0 for number in scaling):
        return "a scale, softcap or temperature that is not positive"
    return device_obstacle(operands[0].device)


def head_for(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Outside autocast, TRL computes in the hidden states' dtype."""
    if torch.is_autocast_enabled(hidden.device.type):
        return weight, bias
    return weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
