"""A float64 value with the error that careful arithmetic may make, and what all formulas share."""

from typing import NamedTuple

import torch

# The roundings allowed to a well-conditioned result: 3e-6 in float32.
ROUNDINGS = 24


class Exact(NamedTuple):
    value: torch.Tensor
    # The error that a careful algorithm may make, in epsilons of its arithmetic. It follows the
    # terms that were added, not their sum, and grows with the argument of every exponential.
    slack: torch.Tensor

    def __add__(self, other):
        return Exact(self.value + other.value, self.slack + other.slack)

    def times(self, factor):
        return Exact(product(factor, self.value), product(abs(factor), self.slack))

    def map(self, function):
        return Exact(function(self.value), function(self.slack))


def rounded(value, roundings=ROUNDINGS):
    return Exact(value, product(value.abs(), roundings))


def product(weight, value):
    """weight * value, where a weight of zero cancels an infinity."""
    if not (torch.is_tensor(weight) and torch.is_tensor(value)):
        return weight * value
    return torch.where((weight == 0) & value.isinf(), 0, weight * value)


def wide(tensor, default=None):
    if tensor is None:
        return default
    return tensor.detach().double() if torch.is_tensor(tensor) else tensor


def reduce(losses, reduction, divisor, upstream):
    """The reduced loss, and the upstream gradient of each sample's loss."""
    upstream = torch.zeros_like(losses.value) + wide(upstream.get("loss"), 0)
    if reduction == "none":
        return losses, upstream
    divisor = divisor if reduction == "mean" else 1
    total = losses.map(torch.sum)
    return Exact(total.value / divisor, total.slack / abs(divisor)), upstream / divisor
