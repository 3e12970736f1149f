"""The state of what has been folded: which step may follow which, and the call that results."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._losses.class_losses import linear_cross_entropy
from .steps import (
    Bias,
    Cast,
    ClassesSecond,
    LearnedScale,
    Reshape,
    Scale,
    Select,
    Slice,
    Step,
    Tanh,
    is_whole,
)


class Folded(NamedTuple):
    """What the steps so far add up to. It holds no tensor, so a graph's plan can use it too.

    The logits are multiplied by `scale`, and with a cap they are `cap * tanh(scale * logits)`.
    """

    head_dtype: torch.dtype | None = None
    """The type of the head's product. None if the logits exist, and only the loss is ours."""
    autocasts: bool = False
    has_bias: bool = False
    is_unrounded: bool = False
    """A bias is added in a wider type than the head's, which must not round the sum."""
    has_learned_scale: bool = False
    scale: float = 1.0
    cap: float | None = None
    class_dim: int = -1

    def then(self, step: Step) -> "Folded | None":
        """This followed by `step`, or None if the loss's arguments cannot express that."""
        if isinstance(step, Cast):
            return self
        if isinstance(step, Scale) and self.cap is None:
            return self._replace(scale=self.scale * step.factor)._within_float32()
        if isinstance(step, Scale) and self.cap is not None:
            return self._replace(cap=self.cap * step.factor)._within_float32()
        if isinstance(step, Tanh):
            return self._replace(cap=1.0) if self.cap is None else None
        if isinstance(step, LearnedScale):
            return self._replace(has_learned_scale=True) if self.cap is None else None
        # The other steps take the last dimension for the classes, and act on the head's operands.
        if self.class_dim != -1 or self.head_dtype is None:
            return None
        if isinstance(step, Bias):
            return self._then_bias(step, self.head_dtype)
        return self._replace(class_dim=1) if isinstance(step, ClassesSecond) else self

    def _then_bias(self, step: Bias, head_dtype: torch.dtype) -> "Folded | None":
        is_scaled = self.scale != 1 or self.cap is not None or self.has_learned_scale
        if is_scaled or step.operand.dtype not in (head_dtype, self.bias_dtype()):
            return None
        is_wide = head_dtype.itemsize == 2 and step.sum_dtype != head_dtype
        if is_wide and self.has_bias and not self.autocasts:
            return None  # The sum of the two biases would be rounded.
        return self._replace(has_bias=True, is_unrounded=self.is_unrounded or is_wide)

    def bias_dtype(self) -> Any:
        """The widest bias that the head takes."""
        return torch.float32 if self.autocasts else self.head_dtype

    def _within_float32(self) -> "Folded | None":
        cap = 1.0 if self.cap is None else self.cap
        fits = all(1e-30 < number < 1e30 for number in (self.scale, cap, self.scale * cap))
        return self if fits else None


class Formula(NamedTuple):
    """`F.linear(input, weight, bias) * learned_scale`, then `folded`.

    Without a head, `input` is the logits.
    """

    folded: Folded
    input: Tensor
    weight: Any = None
    bias: Tensor | None = None
    learned_scale: Tensor | None = None

    def then(self, step: Step) -> "Formula | None":
        """This followed by `step`, if that folds."""
        _, input, weight, bias, learned_scale = self
        folded = self.folded.then(step)
        if folded is None:
            return None
        if isinstance(step, LearnedScale):
            value = step.operand.double().reciprocal() if step.divides else step.operand.double()
            learned_scale = value if learned_scale is None else learned_scale * value
        elif isinstance(step, Bias):
            values = step.operand.reshape(-1)
            bias = values if bias is None else bias.to(folded.bias_dtype()) + values
        elif isinstance(step, Reshape):
            input = input.reshape(*step.tokens, input.shape[-1])
        elif isinstance(step, Select):
            input = input[step.operand]
        elif isinstance(step, Slice):
            input = input[step.tokens]
            if not is_whole(step.classes):
                weight, bias = weight[step.classes], None if bias is None else bias[step.classes]
        return Formula(folded, input, weight, bias, learned_scale)

    def scaling(self) -> dict[str, Any]:
        """The keywords with which a loss applies the scales and the cap."""
        scale, cap = self.folded.scale, self.folded.cap
        number = scale if cap is None else scale * cap
        factor = number if self.learned_scale is None else self.learned_scale * number
        return {"logit_scale": factor, "softcap": cap}

    def head_loss(self, target: Tensor, **options: Any) -> Any:
        options |= self.scaling()
        if self.folded.is_unrounded:
            options["logits_dtype"] = torch.float32
        with self._autocast():
            return linear_cross_entropy(
                self.input, self.weight, target, linear_bias=self.bias, **options
            )

    def logits(self, dtype: torch.dtype) -> Tensor:
        folded = self.folded
        with self._autocast():
            logits = F.linear(self.input, self.weight, None if folded.is_unrounded else self.bias)
        logits = logits.to(dtype)
        if folded.is_unrounded and self.bias is not None:
            logits = logits + self.bias
        if folded.scale != 1:
            logits = logits * folded.scale
        if self.learned_scale is not None:
            logits = logits * self.learned_scale
        if folded.cap is not None:
            logits = logits.tanh() * folded.cap
        return logits.movedim(-1, folded.class_dim)

    def _autocast(self) -> torch.autocast:
        """Autocast as the head saw it."""
        dtype = self.folded.head_dtype if self.folded.autocasts else None
        return torch.autocast(self.input.device.type, dtype, enabled=dtype is not None)
