"""Reads what one operation does to logits whose last dimension holds the classes.

Nothing here computes with a tensor, so the rules serve a running model and the example values of a
traced graph alike. A step that has a tensor of its own calls it `operand`.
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

    operand: Tensor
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

    operand: Tensor


class Bias(NamedTuple):
    """Adds one value for each class. `operand` may have a wider type, and dimensions of size 1."""

    operand: Tensor
    sum_dtype: torch.dtype


class ClassesSecond(NamedTuple):
    """Moves the classes to dimension 1, where `F.cross_entropy` wants them."""


Step = Scale | LearnedScale | Tanh | Cast | Reshape | Slice | Select | Bias | ClassesSecond

# torch's functions also take NumPy's names for their arguments.
NUMPY_KEYWORDS = dict(a="input", x="input", x1="input", axis="dim", keepdims="keepdim")


def read_step(
    operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], logits: Tensor
) -> Step | None:
    """What `operation(*arguments, **keywords)` does to `logits`, or None if it does not fold.

    Args:
        operation: A function of `torch`, `Tensor`, `F` or `operator`, or its name.
        logits: The very object that is among the arguments. Its values are not read.
    """
    name = _NAMES.get(operation)
    if name is None:
        return None
    counts, parameters, rule = _RULES[name]
    named = {NUMPY_KEYWORDS.get(key, key): value for key, value in keywords.items()}
    later = [named[key] for key in ("input", *parameters)[len(arguments) :] if key in named]
    values = [*arguments, *later]
    if len(later) != len(named) or not values:
        return None
    if name in ("mul", "add") and values[-1] is logits:
        values.reverse()
    fits = values[0] is logits and (counts is None or len(values) - 1 in counts)
    return rule(*values) if fits else None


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
    return Bias(values, torch.promote_types(logits.dtype, values.dtype)) if fits else None


def _to(logits: Tensor, *goals: Any) -> Step | None:
    dtype = logits.dtype
    for goal in goals:
        if isinstance(goal, torch.dtype):
            dtype = goal
        elif not (isinstance(goal, torch.device) and goal == logits.device):
            return None
    widens = dtype in (torch.float32, torch.float64) and dtype.itemsize > logits.dtype.itemsize
    return Cast(dtype) if widens or dtype == logits.dtype else None


def _unpacked(numbers: Sequence[Any]) -> Sequence[Any]:
    return numbers[0] if len(numbers) == 1 and isinstance(numbers[0], (tuple, list)) else numbers


def _dims(logits: Tensor, *dims: Any) -> list[int] | None:
    """The dimensions counted from the front, if all are valid."""
    are_valid = all(type(dim) is int and -logits.ndim <= dim < logits.ndim for dim in dims)
    return [dim % logits.ndim for dim in dims] if are_valid else None


def _permute(logits: Tensor, *order: Any) -> Step | None:
    last = logits.ndim - 1
    fits = last > 1 and _dims(logits, *_unpacked(order)) == [0, last, *range(1, last)]
    return ClassesSecond() if fits else None


def _transpose(logits: Tensor, *pair: Any) -> Step | None:
    return (
        ClassesSecond() if logits.ndim == 3 and _dims(logits, *pair) in ([1, 2], [2, 1]) else None
    )


def _movedim(logits: Tensor, *pair: Any) -> Step | None:
    if logits.ndim > 3 and _dims(logits, *pair) == [logits.ndim - 1, 1]:
        return ClassesSecond()
    return _transpose(logits, *pair)


def _reshape(logits: Tensor, *shape: Any) -> Step | None:
    sizes = _unpacked(shape)
    if len(sizes) < 2 or not all(isinstance(size, (int, torch.SymInt)) for size in sizes):
        return None
    tokens, classes = tuple(sizes[:-1]), sizes[-1]
    if classes == -1:
        keeps_rows = math.prod(tokens) == math.prod(logits.shape[:-1])
    else:
        keeps_rows = classes == logits.shape[-1]
    return Reshape(tokens) if keeps_rows else None


def _flatten(logits: Tensor, *bounds: Any) -> Step | None:
    first, last = _dims(logits, *bounds) or (1, 0)
    if not first <= last < logits.ndim - 1:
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


# For each operation: how many arguments may follow the logits (None for any number), their
# keywords, and its rule.
_RULES: dict[str, tuple[tuple[int, ...] | None, tuple[str, ...], Callable[..., Step | None]]] = {
    "mul": ((1,), ("other",), _multiply),
    "div": ((1,), ("other",), _divide),
    "add": ((1,), ("other",), _add),
    "tanh": ((0,), (), lambda logits: Tanh()),
    "to": ((1, 2), ("device", "dtype"), _to),
    "float": ((0,), (), lambda logits: _to(logits, torch.float32)),
    "contiguous": ((0,), (), _to),
    "view": (None, ("size",), _reshape),
    "reshape": (None, ("shape",), _reshape),
    "flatten": ((2,), ("start_dim", "end_dim"), _flatten),
    "getitem": ((1,), (), _index),
    "permute": (None, ("dims",), _permute),
    "transpose": ((2,), ("dim0", "dim1"), _transpose),
    "movedim": ((2,), ("source", "destination"), _movedim),
    "mT": ((0,), (), lambda logits: _transpose(logits, -2, -1)),
}
_SYNONYMS = {
    "mul": ("__mul__", "__rmul__", "multiply"),
    "div": ("__truediv__", "truediv", "divide", "true_divide"),
    "add": ("__add__", "__radd__"),
    "getitem": ("__getitem__",),
}


def _spellings(name: str) -> list[Any]:
    words = [name, *_SYNONYMS.get(name, ())]
    homes = (torch, Tensor, F, operator)
    found = [getattr(home, word, None) for home in homes for word in words]
    return [*words, *filter(callable, found)]


_NAMES: dict[Any, str] = {spelling: name for name in _RULES for spelling in _spellings(name)}
_NAMES[Tensor.mT.__get__] = "mT"  # type: ignore[attr-defined]
