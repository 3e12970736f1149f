"""Reads what one operation does to logits whose last dimension holds the classes.

Nothing here computes with a tensor, so the rules serve a running model and the example values of a
traced graph alike.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .calls import bind, class_dim_of, dims_of, names_by_spelling, unpacked
from .steps import (
    Bias,
    Cast,
    ClassesSecond,
    Cut,
    Detach,
    Exp,
    LearnedScale,
    Move,
    Negate,
    Normalize,
    Reorder,
    Reshape,
    Round,
    Scale,
    Select,
    Slice,
    Step,
    Tanh,
    TokenScale,
    is_whole,
)


def read_step(
    operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], logits: Tensor
) -> Step | Cut | None:
    """What `operation(*arguments, **keywords)` does to `logits`, or None if it does not fold.

    Args:
        operation: A function of `torch`, `Tensor`, `F` or `operator`, or its name.
        logits: The very object that is among the arguments. Its values are not read.
    """
    name = _NAMES.get(operation)
    if name is None:
        return None
    parameters, rule = _RULES[name.rstrip("_")]
    if isinstance(parameters, str):  # any number of arguments, or one sequence of this name
        arguments = [*arguments[:1], unpacked(arguments[1:])] if arguments[1:] else arguments
        parameters = {parameters: ()}
    values = bind(arguments, keywords, parameters)
    if values is not None and name in ("mul", "add") and values[-1] is logits:
        values.reverse()
    return rule(*values) if values is not None and values[0] is logits else None


def is_in_place(operation: Any) -> bool:
    return _NAMES.get(operation, "").endswith("_")


def read_factor(logits: Tensor, factor: Any, divides: bool = False) -> Step | None:
    if isinstance(factor, (int, float)):
        return Scale(1 / factor if divides else factor) if 0 < factor < math.inf else None
    if not isinstance(factor, Tensor) or not factor.is_floating_point():
        return None
    if factor.ndim == 0:
        return LearnedScale(factor, divides)
    sizes = zip(reversed(factor.shape), (1, *reversed(logits.shape[:-1])), strict=False)
    fits = factor.ndim <= logits.ndim and all(own == 1 or own == size for own, size in sizes)
    return TokenScale(factor, divides) if fits and factor.device == logits.device else None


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


def _cast(logits: Tensor, dtype: Any) -> Step | None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        return None
    widens = dtype in (torch.float32, torch.float64) and dtype.itemsize > logits.dtype.itemsize
    return Cast(dtype) if widens or dtype == logits.dtype else Round(dtype)


def _to(logits: Tensor, *goals: Any) -> Step | None:
    dtype, device = logits.dtype, logits.device
    for goal in goals:
        if isinstance(goal, Tensor):
            dtype, device = goal.dtype, goal.device
        elif isinstance(goal, torch.dtype):
            dtype = goal
        elif isinstance(goal, (torch.device, str)) or type(goal) is int:
            device = torch.device(goal)
    if device == logits.device:
        return _cast(logits, dtype)
    return Move() if device.type == logits.device.type and dtype == logits.dtype else None


def _normalize(kind: str, logits: Tensor, dim: Any, dtype: Any) -> Step | None:
    class_dim = class_dim_of(logits, dim)
    keeps_values = dtype is None or isinstance(_cast(logits, dtype), Cast)
    return Normalize(kind, class_dim) if class_dim is not None and keeps_values else None


def _permute(logits: Tensor, order: Any) -> Step | None:
    last, dims = logits.ndim - 1, dims_of(logits, *order) or []
    if last > 1 and dims == [0, last, *range(1, last)]:
        return ClassesSecond()
    return Reorder(tuple(dims[:-1])) if dims[last:] == [last] else None


def _transpose(logits: Tensor, *pair: Any) -> Step | None:
    order, dims = list(range(logits.ndim)), dims_of(logits, *pair)
    if dims is not None:
        order[dims[0]], order[dims[1]] = dims[1], dims[0]
    return dims and _permute(logits, order)  # type: ignore[return-value]


def _movedim(logits: Tensor, *pair: Any) -> Step | None:
    order, dims = list(range(logits.ndim)), dims_of(logits, *pair)
    if dims is not None:
        order.insert(dims[1], order.pop(dims[0]))
    return dims and _permute(logits, order)  # type: ignore[return-value]


def _reshape(logits: Tensor, sizes: Any) -> Step | None:
    if len(sizes) < 2 or not all(isinstance(size, (int, torch.SymInt)) for size in sizes):
        return None
    tokens, classes = tuple(sizes[:-1]), sizes[-1]
    if classes == -1:
        keeps_rows = math.prod(tokens) == math.prod(logits.shape[:-1])
    else:
        keeps_rows = classes == logits.shape[-1]
    return Reshape(tokens) if keeps_rows else None


def _flatten(logits: Tensor, *bounds: Any) -> Step | None:
    first, last = dims_of(logits, *bounds) or (1, 0)
    if not first <= last < logits.ndim - 1:
        return None
    shape = logits.shape
    return Reshape((*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 : -1]))


def _token_dim(logits: Tensor, dim: Any) -> int | None:
    (found,) = dims_of(logits, dim) or [logits.ndim - 1]
    return found if found < logits.ndim - 1 else None


def _squeeze(logits: Tensor, dim: Any) -> Step | None:
    own, shape = _token_dim(logits, dim), logits.shape
    if own is None:
        return None
    return _reshape(logits, shape[:own] + shape[own + 1 :] if shape[own] == 1 else shape)


def _unsqueeze(logits: Tensor, dim: Any) -> Step | None:
    if type(dim) is not int or not (0 <= dim < logits.ndim or -logits.ndim - 1 <= dim < -1):
        return None
    own = dim % (logits.ndim + 1)
    return Reshape((*logits.shape[:own], 1, *logits.shape[own:-1]))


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
    own = [part for part in parts if _is_range(part) or type(part) is int]
    if len(own) != len(parts) - 1 or len(own) > logits.ndim:
        return None
    gap = [part is ... for part in parts].index(True)
    *tokens, classes = own[:gap] + [slice(None)] * (logits.ndim - len(own)) + own[gap:]
    # A single token is no work for a GEMM.
    fits = isinstance(classes, slice) and any(isinstance(part, slice) for part in tokens)
    if fits and not is_whole(classes) and type(logits.shape[-1]) is int:
        bounds = (classes.start, classes.stop, classes.step)
        is_fixed = all(each is None or type(each) is int for each in bounds)
        fits = not is_fixed or bool(range(logits.shape[-1])[classes])
    return Slice(tuple(tokens), classes) if fits else None


def _is_range(part: Any) -> bool:
    bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else ["none"]
    return all(each is None or isinstance(each, (int, torch.SymInt)) for each in bounds)


def _along(logits: Tensor, dim: Any, part: Any) -> Step | None:
    dims = dims_of(logits, dim)
    return dims and _index(logits, (*[slice(None)] * dims[0], part))  # type: ignore[return-value]


def _narrow(logits: Tensor, dim: Any, start: Any, length: Any) -> Step | None:
    fits = _is_range(slice(start, length)) and start >= 0
    return _along(logits, dim, slice(start, start + length)) if fits else None


def _cut(logits: Tensor, dim: Any) -> Cut | None:
    own = _token_dim(logits, dim)
    return None if own is None else Cut(own)


def _cast_to(dtype: torch.dtype | None) -> tuple[dict[str, Any], Callable[..., Step | None]]:
    return {"memory_format": None}, lambda logits, _: _cast(logits, dtype or logits.dtype)


# For each operation: its parameters after the logits, with their defaults, and its rule.
_RULES: dict[str, tuple[dict[str, Any] | str, Callable[..., Step | Cut | None]]] = {
    "mul": ({"other": None}, read_factor),
    "div": ({"other": None}, lambda logits, divisor: read_factor(logits, divisor, divides=True)),
    "add": ({"other": None}, _add),
    "tanh": ({}, lambda logits: Tanh()),
    "exp": ({}, lambda logits: Exp()),
    "neg": ({}, lambda logits: Negate()),
    "detach": ({}, lambda logits: Detach()),
    "softmax": ({"dim": None, "dtype": None}, lambda *call: _normalize("softmax", *call)),
    "log_softmax": ({"dim": None, "dtype": None}, lambda *call: _normalize("log_softmax", *call)),
    "to": (dict.fromkeys(("device", "dtype", "non_blocking", "copy", "memory_format")), _to),
    "type_as": ({"other": None}, _to),
    "type": ({"dtype": None, "non_blocking": None}, lambda logits, dtype, _: _cast(logits, dtype)),
    "float": _cast_to(torch.float32),
    "double": _cast_to(torch.float64),
    "half": _cast_to(torch.float16),
    "bfloat16": _cast_to(torch.bfloat16),
    "contiguous": _cast_to(None),
    "clone": _cast_to(None),
    "view_as": ({"other": None}, lambda logits, other: _reshape(logits, other.shape)),
    "view": ("size", _reshape),
    "reshape": ("shape", _reshape),
    "flatten": ({"start_dim": 0, "end_dim": -1}, _flatten),
    "squeeze": ({"dim": None}, _squeeze),
    "unsqueeze": ({"dim": None}, _unsqueeze),
    "getitem": ({"index": None}, _index),
    "select": ({"dim": None, "index": None}, _along),
    "narrow": ({"dim": None, "start": None, "length": None}, _narrow),
    "permute": ("dims", _permute),
    "transpose": ({"dim0": None, "dim1": None}, _transpose),
    "movedim": ({"source": None, "destination": None}, _movedim),
    "mT": ({}, lambda logits: _transpose(logits, -2, -1)),
    "unbind": ({"dim": 0}, lambda logits, dim: _cut(logits, dim) if logits.ndim > 2 else None),
    "chunk": ({"chunks": None, "dim": 0}, lambda logits, _, dim: _cut(logits, dim)),
    "split": ({"split_size": None, "dim": 0}, lambda logits, _, dim: _cut(logits, dim)),
    "tensor_split": (
        {"sections": None, "dim": 0},
        lambda logits, sections, dim: _cut(logits, dim) if type(sections) is int else None,
    ),
}
_NAMES = names_by_spelling([*_RULES, "mul_", "div_", "add_", "tanh_"])
_NAMES[Tensor.mT.__get__] = "mT"  # type: ignore[attr-defined]
