"""The state of what has been folded: which step may follow which, and the call that results."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._losses.class_losses import linear_cross_entropy
from ..._losses.distillation import linear_distillation_loss
from ..._losses.log_probs import linear_log_probs
from ..._losses.token_loss import linear_token_loss
from .steps import (
    Bias,
    Cast,
    ClassesSecond,
    Detach,
    Exp,
    Layout,
    LearnedScale,
    Move,
    Negate,
    Normalize,
    Round,
    Scale,
    Slice,
    Step,
    Tanh,
    TokenScale,
    is_whole,
    lay_out,
)

NO_IGNORE_INDEX = -(2**31)
"""With this `ignore_index` every token counts."""


class Folded(NamedTuple):
    """What the steps so far add up to. It holds no tensor, so a graph's plan can use it too.

    The logits are multiplied by `scale`, and with a cap they are `cap * tanh(scale * logits)`.
    """

    head_dtype: torch.dtype | None = None
    """The type of the head's product. None if the logits exist, and only the loss is ours."""
    has_bias: bool = False
    is_unrounded: bool = False
    """A bias is added in a wider type than the head's, which must not round the sum."""
    has_learned_scale: bool = False
    scale: float = 1.0
    cap: float | None = None
    class_dim: int = -1
    kind: str = "logits"
    """Or "log_softmax" or "softmax" of them, or the product of the softmax with one of the two."""
    sign: int = 1

    def but(self, **changes: Any) -> "Folded":
        """Dynamo cannot carry the result of `_replace` out of a graph."""
        return Folded(**(self._asdict() | changes))

    def then(self, step: Step) -> "Folded | None":
        """This followed by `step`, or None if the loss's arguments cannot express that."""
        if isinstance(step, Cast):
            return self
        if isinstance(step, (Scale, Tanh, LearnedScale)):
            return self._then_scaling(step) if self.kind == "logits" else None
        if self.head_dtype is None:
            return None
        if isinstance(step, Round):  # The head rounds to its own type, or is more exact.
            is_own = step.dtype == self.head_dtype and self.kind == "logits"
            return self if is_own or step.dtype == self.bias_dtype() else None
        if isinstance(step, (Move, Detach)):
            return self
        if isinstance(step, Normalize):
            fits = self.gives_softmax() and step.dim == self.class_dim
            return self.but(kind=step.kind) if fits else None
        if isinstance(step, Exp):
            fits = (self.kind, self.sign) == ("log_softmax", 1)
            return self.but(kind="softmax") if fits else None
        if isinstance(step, Negate):
            return None if self.kind == "logits" else self.but(sign=-self.sign)
        # The other steps take the last dimension for the classes, and act on the head's operands.
        if self.class_dim != -1:
            return None
        if isinstance(step, Bias):
            return self._then_bias(step, self.head_dtype) if self.is_linear() else None
        if isinstance(step, TokenScale):  # It goes into the hidden states, where float16 is tight.
            fits = self.kind == "logits" and self.cap is None and not self.has_bias
            return self if fits and self.head_dtype != torch.float16 else None
        if isinstance(step, Slice) and not is_whole(step.classes) and self.kind != "logits":
            return None
        return self.but(class_dim=1) if isinstance(step, ClassesSecond) else self

    def times(self, other: "Folded") -> "Folded | None":
        """The product of two kinds of the same logits, whose sum tells their entropy."""
        first, second = sorted((self.kind, other.kind))
        if first not in ("log_softmax", "logits") or second != "softmax":
            return None
        product = self.but(kind=f"softmax * {first}", sign=self.sign * other.sign)
        return product if self.class_dim == other.class_dim else None

    def plus(self, other: "Folded") -> "Folded | None":
        """The sum with a second head for the same tokens, as LoRA makes it."""
        fits = self.is_linear() and other.kind == "logits" and other.cap is None
        fits = fits and self.class_dim == other.class_dim == -1 and not other.is_unrounded
        return self.but(has_bias=self.has_bias or other.has_bias) if fits else None

    def gives_softmax(self) -> bool:
        """Whether the softmax of these values is that of the logits."""
        return self.kind in ("logits", "log_softmax") and self.sign == 1

    def is_linear(self) -> bool:
        is_scaled = self.scale != 1 or self.cap is not None or self.has_learned_scale
        return self.kind == "logits" and not is_scaled

    def _then_scaling(self, step: Scale | Tanh | LearnedScale) -> "Folded | None":
        if isinstance(step, Scale) and self.cap is None:
            return self.but(scale=self.scale * step.factor)._within_float32()
        if isinstance(step, Scale) and self.cap is not None:
            return self.but(cap=self.cap * step.factor)._within_float32()
        if self.cap is not None:
            return None
        return self.but(cap=1.0) if isinstance(step, Tanh) else self.but(has_learned_scale=True)

    def _then_bias(self, step: Bias, head_dtype: torch.dtype) -> "Folded | None":
        if step.operand.dtype not in (head_dtype, self.bias_dtype()):
            return None
        is_wide = head_dtype.itemsize == 2 and step.sum_dtype != head_dtype
        return self.but(has_bias=True, is_unrounded=self.is_unrounded or is_wide)

    def bias_dtype(self) -> Any:
        """The widest bias that the head takes."""
        return torch.float64 if self.head_dtype == torch.float64 else torch.float32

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
        elif isinstance(step, TokenScale):
            scaled = input / step.operand if step.divides else input * step.operand
            input = scaled.to(input.dtype)
        elif isinstance(step, Bias):
            bias = self._bias_plus(step.operand.reshape(-1))
        elif isinstance(step, Layout):
            input = lay_out(input, step)
        if isinstance(step, Slice) and not is_whole(step.classes):
            weight, bias = weight[step.classes], None if bias is None else bias[step.classes]
        return Formula(folded, input, weight, bias, learned_scale)

    def plus(self, other: "Formula") -> "Formula":
        """The sum of two heads is one head, on their operands side by side."""
        dtype, factor = self.input.dtype, other.scaling()["logit_scale"]
        gap = -other.input.shape[-1] % 8  # The GEMMs want rows of whole 16-byte words.
        with self._no_autocast():
            input = torch.cat([self.input, F.pad(other.input * factor, (0, gap)).to(dtype)], -1)
            weight = torch.cat([self.weight, F.pad(other.weight, (0, gap)).to(dtype)], -1)
        bias = self.bias
        if other.bias is not None:
            bias = self._bias_plus((other.bias * factor).to(self.folded.bias_dtype()))
        return Formula(self.folded.but(has_bias=bias is not None), input, weight, bias)

    def _bias_plus(self, values: Tensor) -> Tensor:
        return values if self.bias is None else self.bias.to(self.folded.bias_dtype()) + values

    def scaling(self) -> dict[str, Any]:
        """The keywords with which a loss applies the scales and the cap."""
        scale, cap = self.folded.scale, self.folded.cap
        number = scale if cap is None else scale * cap
        factor = number if self.learned_scale is None else self.learned_scale * number
        return {"logit_scale": factor, "softcap": cap}

    def head_loss(self, target: Tensor, **options: Any) -> Any:
        with self._no_autocast():
            return linear_cross_entropy(self.input, self.weight, target, **self._head(), **options)

    def head_log_probs(self, index: Tensor, **options: Any) -> Tensor:
        with self._no_autocast():
            return linear_log_probs(self.input, self.weight, index, **self._head(), **options)

    def head_token_loss(self, *arguments: Any, **options: Any) -> Any:
        with self._no_autocast():
            return linear_token_loss(self.input, self.weight, *arguments, **self._head(), **options)

    def head_distillation(self, teacher: "Formula", **options: Any) -> Any:
        options |= {f"teacher_{name}": value for name, value in teacher.scaling().items()}
        heads = self.input, self.weight, teacher.input, teacher.weight
        with self._no_autocast():
            return linear_distillation_loss(
                *heads, teacher_bias=teacher.bias, **self._head(), **options
            )

    def _head(self) -> dict[str, Any]:
        dtype = torch.float32 if self.folded.is_unrounded else None
        return {"linear_bias": self.bias, "logits_dtype": dtype, **self.scaling()}

    def sums_of_rows(self) -> Tensor:
        """Each token's sum over the classes, which without a cap is linear in the weight."""
        real = self.folded.bias_dtype()
        sums = (self.input * self.weight.sum(0, dtype=real)).sum(-1)
        if self.bias is not None:
            sums = sums + self.bias.sum(dtype=real)
        return sums * self.scaling()["logit_scale"]

    def values(self, dtype: torch.dtype) -> Tensor:
        """All that this stands for, computed."""
        folded = self.folded
        with self._no_autocast():
            logits = F.linear(self.input, self.weight).to(dtype)
        if self.bias is not None:
            logits = logits + self.bias
        logits = logits * self.scaling()["logit_scale"]
        if folded.cap is not None:
            logits = (logits / folded.cap).tanh() * folded.cap
        factors = [
            getattr(logits, name)(-1) if name != "logits" else logits
            for name in folded.kind.split(" * ")
        ]
        values = factors[0] * factors[1] if factors[1:] else factors[0]
        return (-values if folded.sign < 0 else values).to(dtype).movedim(-1, folded.class_dim)

    def _no_autocast(self) -> AbstractContextManager[Any]:
        """The operands are cast already, as the head saw them."""
        kind = self.input.device.type
        return (
            torch.autocast(kind, enabled=False)
            if torch.is_autocast_enabled(kind)
            else nullcontext()
        )
