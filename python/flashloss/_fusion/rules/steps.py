"""What one operation may do to logits on their way to a loss.

A step that has a tensor of its own calls it `operand`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Scale(NamedTuple):
    """Multiplies by a positive number."""

    factor: float


class LearnedScale(NamedTuple):
    """Multiplies by a 0-dim tensor of any sign, or divides by it."""

    operand: Tensor
    divides: bool


class TokenScale(NamedTuple):
    """Multiplies each token's row by a value of its own, or divides by it."""

    operand: Tensor
    divides: bool


class Tanh(NamedTuple):
    """Applies tanh, which with a `Scale` on each side is a softcap."""


class Bias(NamedTuple):
    """Adds one value for each class. `operand` may have a wider type, and dimensions of size 1."""

    operand: Tensor
    sum_dtype: torch.dtype


class Cast(NamedTuple):
    """Keeps every value exactly, in this type. `contiguous` and `clone` are casts, too."""

    dtype: torch.dtype


class Round(NamedTuple):
    """Casts to a narrower type."""

    dtype: torch.dtype


class Move(NamedTuple):
    """Copies to another GPU, as a `device_map` does."""


class Detach(NamedTuple):
    """Leaves the gradient behind."""


class Normalize(NamedTuple):
    """Takes the softmax or its logarithm, as `kind` says, over dimension -1 or 1."""

    kind: str
    dim: int


class Exp(NamedTuple):
    """Applies exp, which makes probabilities of their logarithms."""


class Negate(NamedTuple):
    """Changes the sign."""


class ClassesSecond(NamedTuple):
    """Moves the classes to dimension 1, where `F.cross_entropy` wants them."""


class Reshape(NamedTuple):
    """Gives the tokens a new shape, which may hold a -1. Each row stays whole."""

    tokens: tuple[int, ...]


class Reorder(NamedTuple):
    """Permutes the dimensions of the tokens."""

    order: tuple[int, ...]


class Slice(NamedTuple):
    """Takes a slice or one position in each dimension of the tokens, and a slice of classes."""

    tokens: tuple[slice | int, ...]
    classes: slice


class Select(NamedTuple):
    """Takes the rows at which a bool mask over the leading dimensions is true."""

    operand: Any
    """The mask, or its `nonzero(as_tuple=True)`."""


class Cut(NamedTuple):
    """Cuts one dimension of the tokens into consecutive parts, each of which is a `Slice`."""

    dim: int


Layout = Reshape | Reorder | Slice | Select
Arithmetic = Scale | LearnedScale | TokenScale | Tanh | Bias
Step = Arithmetic | Layout | ClassesSecond | Cast | Round | Move | Detach | Normalize | Exp | Negate


def is_whole(index: Any) -> bool:
    """Whether this is the slice `:`."""
    return isinstance(index, slice) and all(
        part is None for part in (index.start, index.stop, index.step)
    )


def lay_out(tensor: Tensor, *steps: Any) -> Tensor:
    """Does to a tensor of shape (*tokens, any) what `steps` do to the logits' tokens."""
    for step in steps:
        if isinstance(step, Reshape):
            tensor = tensor.reshape(*step.tokens, tensor.shape[-1])
        elif isinstance(step, Reorder):
            tensor = tensor.permute(*step.order, -1)
        else:
            tensor = tensor[step.tokens if isinstance(step, Slice) else step.operand]
    return tensor


def are_same(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    """Whether two series of steps are known to do the same, without reading a tensor."""
    return len(first) == len(second) and all(map(_is_same, first, second))


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, slice):
        return (one.start, one.stop, one.step) == (other.start, other.stop, other.step)
    if hasattr(one, "operand"):
        return one is other
    return are_same(one, other) if isinstance(one, tuple) else one == other


def with_copy(step: Any) -> Any:
    """The step with a copy of its operand, which the program may go on to change."""
    if isinstance(step, Bias):
        return Bias(step.operand.clone(), step.sum_dtype)
    if isinstance(step, LearnedScale):
        return LearnedScale(step.operand.clone(), step.divides)
    return TokenScale(step.operand.clone(), step.divides) if isinstance(step, TokenScale) else step
