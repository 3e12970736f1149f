"""Which of TRL's operands we can take, and in what form."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._fusion.eager.deferred_logits import DeferredLogits
from .._runtime.devices import device_obstacle


def obstacle_in(tensors: list[Tensor | None], scaling: list[float | None]) -> str | None:
    operands = [each for each in tensors if each is not None]
    if not all(isinstance(x, DeferredLogits) or type(x.detach()) is Tensor for x in operands):
        return "tensor subclass"
    if any(hasattr(operand, "ds_id") and operand.numel() == 0 for operand in operands):
        return "DeepSpeed ZeRO-3 has not gathered the head"
    if not all(number is None or number > 0 for number in scaling):
        return "a scale, softcap or temperature that is not positive"
    return device_obstacle(operands[0].device)


class Head(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def needs_cast(self) -> bool:
        fits = all(each is None or each.dtype == self.hidden.dtype for each in self)
        return not fits and not torch.is_autocast_enabled(self.hidden.device.type)

    def casting(self) -> AbstractContextManager[Any]:
        """TRL multiplies in autocast's dtype, or else in that of the hidden states."""
        if not self.needs_cast():
            return nullcontext()
        return torch.autocast(self.hidden.device.type, self.hidden.dtype, cache_enabled=False)


def _first_rows(parameter: Tensor, count: int | None) -> Tensor:
    """Always a view, which keeps the data for the backward after ZeRO-3 has taken it away."""
    # The backward of a slice copies the gradient, even if the slice leaves nothing out.
    is_whole = count is None or count >= len(parameter)
    return parameter.view_as(parameter) if is_whole else parameter[:count]


def head_of(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None = None
) -> Head | str:
    """The operands for a call within `casting`, or the reason to leave them to TRL."""
    weight, bias = (
        _first_rows(weight, classes),
        None if bias is None else _first_rows(bias, classes),
    )
    if hidden.element_size() == 2 or torch.is_autocast_enabled(hidden.device.type):
        return Head(hidden, weight, bias)
    if weight.dtype == hidden.dtype:
        return Head(hidden, weight, None if bias is None else bias.to(hidden.dtype))
    # `cast_lm_head_to_fp32` widens 16-bit states. Our logits of those are float32 already.
    if weight.element_size() == 2 and torch.equal(narrow := hidden.to(weight.dtype), hidden):
        return Head(narrow, weight, bias)
    return "hidden states with more digits than the head, which we would have to copy"
