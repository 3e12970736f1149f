"""Logits described by the operands and options from which `linear_cross_entropy` makes them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._losses.class_losses import linear_cross_entropy
from ..rules.steps import (
    Bias,
    Cast,
    LearnedScale,
    Reshape,
    Scale,
    Scaling,
    Select,
    Slice,
    Step,
    Tanh,
    is_whole,
)


def _alias(operand: Tensor) -> Tensor:
    """An alias that gets a gradient if the operand does now, whatever is done to that later."""
    return operand[...] if operand.requires_grad and torch.is_grad_enabled() else operand.detach()


def _as_of_now(operand: Tensor) -> Tensor:
    """Compiled code cannot check for a later write, so it takes a copy, which Inductor may drop."""
    return operand.clone() if torch.compiler.is_compiling() else _alias(operand)


class Formula(NamedTuple):
    """`scaling` of `F.linear(hidden, weight, bias)`, after a multiplication by `learned_scale`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    autocast_dtype: torch.dtype | None
    """The type in which autocast ran the head, if it did."""
    scaling: Scaling = Scaling()
    learned_scale: Tensor | None = None
    is_unrounded: bool = False
    """Whether the model adds a bias in a wider type than the head's, which must not round it."""

    @staticmethod
    def of_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "Formula":
        device_type = hidden.device.type
        casts = torch.is_autocast_enabled(device_type) and hidden.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device_type) if casts else None
        # Stock's backward reads autocast's copies and no bias, so no later write reaches those.
        if dtype is not None:
            hidden, weight = hidden.to(dtype), weight.to(dtype)
        return Formula(
            _as_of_now(hidden), _alias(weight), None if bias is None else bias.clone(), dtype
        )

    def then(self, step: Step, dtype: torch.dtype) -> "Formula | None":
        """The formula of these logits, which now have `dtype`, after `step`, if they have one."""
        hidden, weight, bias, autocast_dtype, scaling, learned_scale, is_unrounded = self
        if isinstance(step, (Scale, Tanh)):
            folded = scaling.then(step)
            if folded is None:
                return None
            scaling = folded
        elif isinstance(step, LearnedScale):
            if scaling.cap is not None:
                return None
            value = _as_of_now(step.value).double()
            value = value.reciprocal() if step.divides else value
            learned_scale = value if learned_scale is None else learned_scale * value
        elif isinstance(step, Reshape):
            hidden = hidden.reshape(*step.tokens, hidden.shape[-1])
        elif isinstance(step, Select):
            hidden = hidden[step.mask]
        elif isinstance(step, Slice):
            hidden = hidden[step.tokens]
            if not is_whole(step.classes):
                weight, bias = weight[step.classes], None if bias is None else bias[step.classes]
        elif isinstance(step, Bias):
            is_unscaled = scaling.scale == 1 and scaling.cap is None and learned_scale is None
            if not is_unscaled:
                return None
            values = _as_of_now(step.values).reshape(-1)
            head_dtype = autocast_dtype or hidden.dtype
            # The head takes a float32 bias only under autocast.
            widest = torch.float32 if autocast_dtype else head_dtype
            if values.dtype not in (head_dtype, widest):
                return None
            if head_dtype.itemsize == 2 and (dtype != head_dtype or values.dtype != head_dtype):
                if bias is not None and widest == head_dtype:
                    return None  # The sum of the two biases would be rounded.
                is_unrounded = True
            bias = values if bias is None else bias.to(widest) + values
        else:
            assert isinstance(step, Cast)
        return Formula(hidden, weight, bias, autocast_dtype, scaling, learned_scale, is_unrounded)

    def _autocast(self) -> torch.autocast:
        """Autocast as the head saw it."""
        dtype = self.autocast_dtype
        return torch.autocast(self.hidden.device.type, dtype, enabled=dtype is not None)

    def cross_entropy(self, target: Tensor, **options: Any) -> Any:
        options |= self.scaling.options()
        if self.learned_scale is not None:
            options["logit_scale"] = self.learned_scale * options["logit_scale"]
        if self.is_unrounded:
            options["logits_dtype"] = torch.float32
        with self._autocast():
            return linear_cross_entropy(
                self.hidden, self.weight, target, linear_bias=self.bias, **options
            )

    def logits(self, dtype: torch.dtype) -> Tensor:
        with self._autocast():
            scaled = F.linear(self.hidden, self.weight, None if self.is_unrounded else self.bias)
        scaled = scaled.to(dtype)
        if self.is_unrounded and self.bias is not None:
            scaled = scaled + self.bias
        if self.scaling.scale != 1:
            scaled = scaled * self.scaling.scale
        if self.learned_scale is not None:
            scaled = scaled * self.learned_scale
        return scaled if self.scaling.cap is None else scaled.tanh() * self.scaling.cap
