"""Which operations between a head and its cross entropy the loss can do itself.

`read_step` says what one operation does to logits whose last dimension holds the classes, and
`Scaling` gathers the arithmetic steps into the loss's options. Nothing here computes with a tensor,
so the rules serve a running model and the example values of a traced graph alike.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Scale(NamedTuple):
    """Multiplies by a positive number."""

    factor: float


class LearnedScale(NamedTuple):
    """Multiplies by a 0-dim tensor of any sign, or divides by it."""

    value: Tensor
    divides: bool


class Tanh(NamedTuple):
    """Applies tanh, which with a `Scale` on each side is a softcap."""


class Cast(NamedTuple):
    """Keeps every value exactly, in this type. `contiguous` is one, too."""

    dtype: torch.dtype


class Reshape(NamedTuple):
    """Gives the tokens a new shape, which may hold a -1. Each row stays whole."""

    tokens: tuple[int, ...]


class Slice(NamedTuple):
    """Takes a slice in every dimension."""

    tokens: tuple[slice, ...]
    classes: slice


class Select(NamedTuple):
    """Takes the rows at which a bool mask over the leading dimensions is true."""

    mask: Tensor


class Bias(NamedTuple):
    """Adds one value for each class. `values` may have a wider type, and dimensions of size 1."""

    values: Tensor


Step = Scale | LearnedScale | Tanh | Cast | Reshape | Slice | Select | Bias


class Scaling(NamedTuple):
    """`scale * logits`, or with a cap `cap * tanh(scale * logits)`."""

    scale: float = 1.0
    cap: float | None = None

    def then(self, step: Scale | Tanh) -> "Scaling | None":
        """This followed by `step`, or None if the loss's options cannot express that."""
        if isinstance(step, Tanh):
            result = Scaling(self.scale, 1.0) if self.cap is None else None
        elif self.cap is None:
            result = Scaling(self.scale * step.factor, None)
        else:
            result = Scaling(self.scale, self.cap * step.factor)
        return result if result is not None and result._fits_float32() else None

    def options(self) -> dict[str, Any]:
        """The keywords that make `cross_entropy` or `linear_cross_entropy` apply this."""
        if self.cap is None:
            return {"logit_scale": self.scale, "softcap": None}
        return {"logit_scale": self.scale * self.cap, "softcap": self.cap}

    def _fits_float32(self) -> bool:
        cap = 1.0 if self.cap is None else self.cap
        return all(1e-30 < number < 1e30 for number in (self.scale, cap, self.scale * cap))


def read_step(
    operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], logits: Tensor
) -> Step | None:
    """What `operation(*arguments, **keywords)` does to `logits`, or None if it does not fold.

    Args:
        operation: A function of `torch`, `Tensor`, `F` or `operator`, or a Tensor method's name.
        logits: The very object that is among `arguments`. Only its shape, type and device are read.
    """
    name = _NAMES.get(operation)
    if name is None or keywords or not arguments:
        return None
    if arguments[0] is logits:
        others = arguments[1:]
    elif name in ("mul", "add") and len(arguments) == 2 and arguments[1] is logits:
        others = arguments[:1]
    else:
        return None
    counts, rule = _RULES[name]
    return rule(logits, *others) if counts is None or len(others) in counts else None


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _is_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()


def _multiply(logits: Tensor, factor: Any) -> Step | None:
    if _is_scalar_tensor(factor):
        return LearnedScale(factor, divides=False)
    return Scale(factor) if _is_positive_number(factor) else None


def _divide(logits: Tensor, divisor: Any) -> Step | None:
    if _is_scalar_tensor(divisor):
        return LearnedScale(divisor, divides=True)
    return Scale(1 / divisor) if _is_positive_number(divisor) else None


def _add(logits: Tensor, values: Any) -> Step | None:
    fits = (
        isinstance(values, Tensor)
        and values is not logits
        and 1 <= values.ndim <= logits.ndim
        and values.numel() == values.shape[-1] == logits.shape[-1]
        and values.is_floating_point()
        and values.device == logits.device
    )
    return Bias(values) if fits else None


def _to(logits: Tensor, *goals: Any) -> Step | None:
    dtype = logits.dtype
    for goal in goals:
        if isinstance(goal, torch.dtype):
            dtype = goal
        elif not (isinstance(goal, torch.device) and goal == logits.device):
            return None
    widens = dtype in (torch.float32, torch.float64) and dtype.itemsize > logits.dtype.itemsize
    return Cast(dtype) if widens or dtype == logits.dtype else None


def _reshape(logits: Tensor, *shape: Any) -> Step | None:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
    if len(sizes) < 2 or not all(isinstance(size, (int, torch.SymInt)) for size in sizes):
        return None
    tokens, classes = tuple(sizes[:-1]), sizes[-1]
    if classes == -1:
        keeps_rows = math.prod(tokens) == math.prod(logits.shape[:-1])
    else:
        keeps_rows = classes == logits.shape[-1]
    return Reshape(tokens) if keeps_rows else None


def _flatten(logits: Tensor, first: Any, last: Any) -> Step | None:
    if not (isinstance(first, int) and isinstance(last, int)):
        return None
    first, last = (dim + logits.ndim if dim < 0 else dim for dim in (first, last))
    if not 0 <= first <= last < logits.ndim - 1:
        return None
    shape = logits.shape
    return Reshape((*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 : -1]))


def _index(logits: Tensor, index: Any) -> Step | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if parts and isinstance(parts[0], Tensor):
        mask, rest = parts[0], parts[1:]
        selects = (
            mask.dtype == torch.bool
            and 1 <= mask.ndim < logits.ndim
            and mask.shape == logits.shape[: mask.ndim]
            and all(part is ... or is_whole(part) for part in rest)
        )
        return Select(mask) if selects else None
    if not any(part is ... for part in parts):
        parts.append(...)
    slices = [part for part in parts if isinstance(part, slice)]
    if len(slices) != len(parts) - 1 or len(slices) > logits.ndim:
        return None
    gap = [part is ... for part in parts].index(True)
    slices = slices[:gap] + [slice(None)] * (logits.ndim - len(slices)) + slices[gap:]
    return Slice(tuple(slices[:-1]), slices[-1])


def is_whole(index: Any) -> bool:
    """Whether this is the slice `:`."""
    return isinstance(index, slice) and all(
        part is None for part in (index.start, index.stop, index.step)
    )


# For each operation: how many arguments may follow the logits (None for any number), and its rule.
_RULES: dict[str, tuple[tuple[int, ...] | None, Callable[..., Step | None]]] = {
    "mul": ((1,), _multiply),
    "div": ((1,), _divide),
    "add": ((1,), _add),
    "tanh": ((0,), lambda logits: Tanh()),
    "to": ((1, 2), _to),
    "float": ((0,), lambda logits: _to(logits, torch.float32)),
    "contiguous": ((0,), _to),
    "view": (None, _reshape),
    "reshape": (None, _reshape),
    "flatten": ((2,), _flatten),
    "__getitem__": ((1,), _index),
}
_SYNONYMS = {
    "mul": ("__mul__", "__rmul__", "multiply"),
    "div": ("__truediv__", "truediv", "divide", "true_divide"),
    "add": ("__add__", "__radd__"),
}


def _spellings(name: str) -> list[Any]:
    words = [name, *_SYNONYMS.get(name, ())]
    homes = (torch, Tensor, F, operator)
    found = [getattr(home, word, None) for home in homes for word in words]
    return [*words, *filter(callable, found)]


_NAMES: dict[Any, str] = {spelling: name for name in _RULES for spelling in _spellings(name)}
