"""The pointwise losses. Each entry also says how the tests draw its arguments."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import NamedTuple

import torch

from .exact import ROUNDINGS, product, reduce, rounded, wide


class Pointwise(NamedTuple):
    """How the tests draw a pointwise loss's arguments, and what they may ask of it."""

    input: Callable  # of uniform numbers between 0 and 1
    target: Callable  # likewise
    hard_inputs: tuple
    labels: tuple
    weights: tuple = ()
    options: tuple = ()  # dicts of scalar options, one for each way through the functor
    overridden: bool = False
    # Input and target broadcast each other. A weight has the input's shape, and aten's lacks it.
    symmetric: bool = False
    mean_divides_by_weight: bool = False
    default_reduction: str = "mean"

    def problem(self, shape, dtype, device):
        first, second = (torch.rand(shape, dtype=torch.float64, device=device) for _ in range(2))
        return self.input(first).to(dtype), self.target(second).to(dtype)

    def weight_of(self, values, input):
        """A weight that the loss takes, from values that broadcast to the input."""
        return values.expand(input.shape) if self.symmetric else values


def target_for(options, target):
    """A drawn target in the form that the options ask for."""
    return target.log() if options.get("log_target") else target


POINTWISE_LOSSES = {}


def pointwise(**draws):
    """Enters a loss in `POINTWISE_LOSSES`, and makes a whole reference of its formulas.

    They give each element's loss, and its derivatives for the input and for the target.
    """

    def enter(formulas):
        entry = POINTWISE_LOSSES[formulas.__name__] = Pointwise(**draws)

        def whole(input, target, upstream, weight=None, reduction=None, **options):
            x, y = torch.broadcast_tensors(wide(input), wide(target))
            losses, grad_input, grad_target = formulas(x, y, **options)
            reduction, divisor = reduction or entry.default_reduction, x.numel()
            if reduction == "batchmean":
                reduction, divisor = "mean", len(input) if input.dim() else 1
            elif entry.mean_divides_by_weight and weight is not None:
                divisor = wide(weight).contiguous().sum()  # a view's sum is less exact
            weight = wide(weight, 1)
            loss, factor = reduce(losses.times(weight), reduction, divisor, upstream)

            def summed(gradient, like):
                return gradient.times(factor * weight).map(lambda t: t.sum_to_size(like.shape))

            return {
                "loss": loss,
                "grad_input": summed(grad_input, input),
                "grad_target": summed(grad_target, target),
            }

        return whole

    return enter


def tail_roundings(x):
    return ROUNDINGS + 2 * (-x).clamp(min=0).nan_to_num(posinf=0)


def softplus(x):
    return rounded(x.clamp(min=0) + (-x.abs()).exp().log1p(), tail_roundings(x))


def sigmoid(x):
    return rounded(x.clamp(max=0).exp() / (1 + (-x.abs()).exp()), tail_roundings(x))


HARD_LOGITS = (0, 1e-4, -1e-4, 9, -9, 20, -20, 80, -80, 200, -200, 6e4, -6e4, inf, -inf, nan)


@pointwise(
    input=lambda u: u,
    target=lambda u: u,
    hard_inputs=(0, 1e-30, 1e-13, 1e-7, 1e-3, 0.499, 0.5, 0.501, 1 - 2**-8, 1 - 2**-24, 1),
    labels=(0, 1),
    weights=("weight",),
    overridden=True,
)
def binary_cross_entropy(x, y):
    # Both floors are stock's, which holds the second in a float32.
    positive, negative = (rounded(-log.clamp(min=-100)) for log in (x.log(), (-x).log1p()))
    variance = (x * (1 - x)).clamp(min=torch.tensor(1e-12, dtype=torch.float32).item())
    losses = positive.times(y) + negative.times(1 - y)
    return losses, rounded((x - y) / variance), positive + negative.times(-1)


@pointwise(
    input=lambda u: 24 * u - 12,
    target=lambda u: u,
    hard_inputs=HARD_LOGITS,
    labels=(0, 1),
    weights=("weight", "pos_weight"),
    overridden=True,
)
def binary_cross_entropy_with_logits(x, y, pos_weight=None):
    pos_weight = wide(pos_weight, 1)
    losses = softplus(x).times(1 - y) + softplus(-x).times(pos_weight * y)
    grad_input = sigmoid(x).times(1 - y) + sigmoid(-x).times(-pos_weight * y)
    grad_target = softplus(-x).times(pos_weight) + softplus(x).times(-1)
    return losses, grad_input, grad_target


@pointwise(
    input=lambda u: 24 * u - 12,
    target=lambda u: 3 * u - 1.5,
    hard_inputs=HARD_LOGITS,
    labels=(-1, 1),
    overridden=True,
)
def soft_margin_loss(x, y):
    slope = sigmoid(-x * y)
    return softplus(-x * y), slope.times(-y), slope.times(-x)


regression = partial(
    pointwise,
    input=lambda u: 8 * u - 4,
    target=lambda u: 2 * u - 1,
    hard_inputs=(0, 1e-4, -1e-4, 0.3, 0.999, 1, -1, 1.001, 2, 300, -6e4, inf, -inf, nan),
    labels=(0, 1),
    overridden=True,
    symmetric=True,
)


def of_difference(losses, slope):
    return rounded(losses), rounded(slope), rounded(-slope)


@regression(weights=("weight",), mean_divides_by_weight=True)
def mse_loss(x, y):
    return of_difference((x - y) ** 2, 2 * (x - y))


@regression(weights=("weight",), mean_divides_by_weight=True)
def l1_loss(x, y):
    return of_difference((x - y).abs(), (x - y).sign())


@regression(options=({"beta": 0.3}, {"beta": 0.0}, {"beta": 1e-6}, {"beta": 50.0}))
def smooth_l1_loss(x, y, beta=1.0):
    d = x - y
    losses = torch.where(d.abs() < beta, d * d / (2 * beta), d.abs() - beta / 2)
    return of_difference(losses, (d / beta).clamp(-1, 1) if beta else d.sign())


@regression(weights=("weight",), options=({"delta": 0.3}, {"delta": 50.0}))
def huber_loss(x, y, delta=1.0):
    d = x - y
    losses = torch.where(d.abs() < delta, d * d / 2, delta * (d.abs() - delta / 2))
    return of_difference(losses, d.clamp(-delta, delta))


@pointwise(
    input=lambda u: -8 * u,
    target=lambda u: u,
    hard_inputs=(0, -1e-4, -0.01, -1.386, -20, -200, -6e4, -inf, nan),
    labels=(0, 1),
    options=({"log_target": True},),
    overridden=True,
    symmetric=True,
)
def kl_div(x, y, log_target=False):
    p, log_p = (y.exp(), y) if log_target else (y, y.log())
    log_p = log_p.masked_fill(p == 0, 0)
    roundings = tail_roundings(log_p) if log_target else ROUNDINGS
    gap = rounded(log_p, roundings) + rounded(-x, roundings)
    by_probability = (gap + rounded(torch.ones_like(x), roundings)).times((p != 0).double())
    return gap.times(p), rounded(-p, roundings), by_probability.times(p if log_target else 1)


@pointwise(
    input=lambda u: 24 * u - 12,
    target=lambda u: u,
    hard_inputs=HARD_LOGITS,
    labels=(0, 1),
    options=({"alpha": -1.0, "gamma": 0.5}, {"alpha": 0.9, "gamma": 0.0}, {"gamma": 3.0}),
    default_reduction="none",
)
def sigmoid_focal_loss(x, y, alpha=0.25, gamma=2.0):
    p, q = sigmoid(x).value, sigmoid(-x).value
    bce = product(1 - y, softplus(x).value) + product(y, softplus(-x).value)
    miss = (1 - y) * p + y * q
    low, high = (1, 1) if alpha < 0 else (1 - alpha, alpha)
    balance, focus = low * (1 - y) + high * y, miss**gamma
    # The power multiplies the error of its base, whose logarithm is rounded too.
    roundings = (2 + gamma) * tail_roundings(miss.log())

    def total(*terms):
        first, *others = (rounded(product(focus, term), roundings) for term in terms)
        return sum(others, first)

    def through_focus(miss_slope):
        return product(balance * gamma * miss_slope / miss.masked_fill(miss == 0, 1), bce)

    return (
        total(balance * bce),
        total(balance * (1 - y) * p, -balance * y * q, through_focus((1 - 2 * y) * p * q)),
        total(high * bce, -low * bce, -balance * x, through_focus(q), through_focus(-p)),
    )
