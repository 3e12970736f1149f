"""One name for each of the ways to spell an operation, and its arguments by name."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# torch's functions also take NumPy's names for their arguments.
NUMPY_KEYWORDS = dict(a="input", x="input", x1="input", axis="dim", keepdims="keepdim")

_SYNONYMS = {
    "mul": ("__mul__", "__rmul__", "multiply"),
    "div": ("__truediv__", "truediv", "divide", "true_divide"),
    "add": ("__add__", "__radd__"),
    "sub": ("__sub__", "subtract"),
    "neg": ("__neg__", "negative"),
    "mul_": ("__imul__", "imul", "multiply_"),
    "div_": ("__itruediv__", "__idiv__", "itruediv", "divide_", "true_divide_"),
    "add_": ("__iadd__", "iadd"),
    "getitem": ("__getitem__",),
}


def names_by_spelling(names: Iterable[str]) -> dict[Any, str]:
    """Maps the functions of `torch`, `Tensor`, `F` and `operator`, and their names, to `names`."""
    found: dict[Any, str] = {}
    for name in names:
        for word in (name, *_SYNONYMS.get(name, ())):
            homes = (torch, Tensor, F, operator, torch.special)
            functions = filter(callable, (getattr(home, word, None) for home in homes))
            found |= dict.fromkeys((word, *functions), name)
    return found


def bind(
    arguments: Sequence[Any], keywords: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[Any] | None:
    """The input and a value for each of `defaults`, or None if the call passes anything else."""
    names = ["input", *defaults]
    later = names[len(arguments) :]
    values = [*arguments, *[defaults.get(key) for key in later]]
    for key, value in keywords.items():
        name = NUMPY_KEYWORDS.get(key, key)
        if name in later:
            values[names.index(name)] = value
        elif name != "_stacklevel":  # F's functions pass it on
            return None
    return values if len(values) == len(names) else None


def dims_of(tensor: Tensor, *dims: Any) -> list[int] | None:
    """The dimensions counted from the front, if all are valid."""
    are_valid = all(type(dim) is int and -tensor.ndim <= dim < tensor.ndim for dim in dims)
    return [dim % tensor.ndim for dim in dims] if are_valid else None


def class_dim_of(tensor: Tensor, dim: Any) -> int | None:
    """-1 for the last dimension, and 1 for the second. The classes can be nowhere else."""
    dims = dims_of(tensor, *unpacked([dim]))
    return -1 if dims == [tensor.ndim - 1] else 1 if dims == [1] else None


def unpacked(numbers: Sequence[Any]) -> Sequence[Any]:
    return numbers[0] if len(numbers) == 1 and isinstance(numbers[0], (tuple, list)) else numbers
