"""Every loss and its gradients in float64, from closed formulas that share no code with flashloss.

Stock float64 will not do: it loses a confident token, and makes NaN of zero times infinity.

Each function takes its namesake's arguments and `upstream`, the gradients of its outputs by name.
It returns the outputs and the gradients ("grad_<argument>") by name, each as an `Exact`.
"""

from collections.abc import Callable
from functools import partial
from math import inf, nan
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


class Labels:
    """Index targets, with a last dimension for the classes."""

    def __init__(self, target, ignore_index, class_weight):
        self.kept = (target.long() != ignore_index).unsqueeze(-1)
        index = torch.where(self.kept, target.long().unsqueeze(-1), 0)
        self.one_hot = (torch.arange(len(class_weight), device=target.device) == index) & self.kept
        self.weight = torch.where(self.kept, class_weight[index], 0)

    def pick(self, values):
        return torch.where(self.one_hot, values, 0).sum(-1, keepdim=True)


class Softmax:
    """The softmax of z over the last dimension.

    `blur` is the error that z has already, and `given_lse` says that its logsumexp was rounded.
    """

    def __init__(self, z, blur, given_lse):
        top, index = z.max(-1, keepdim=True)
        self.is_top = torch.arange(z.shape[-1], device=z.device) == index
        gap = z - top
        rest = self.sum_of_others(gap.exp())
        log_sum = rest.log1p()
        p = gap.exp() / (1 + rest)

        top_blur = blur.gather(-1, index)
        gap_slack = torch.where(self.is_top, 0, 2 * (blur + top_blur - gap)).nan_to_num(posinf=0)
        sum_slack = self.sum_of_others(p * (ROUNDINGS + gap_slack)) + 2 * log_sum
        lse_rounding = 2 * (top.abs() + top_blur + log_sum) if given_lse else 0
        sum_slack = sum_slack + lse_rounding

        self.p = Exact(p, p * (ROUNDINGS + gap_slack + sum_slack))
        others = self.p.map(self.sum_of_others)
        self.complement = Exact(
            torch.where(self.is_top, others.value, 1 - p),
            torch.where(self.is_top, others.slack + lse_rounding, ROUNDINGS + self.p.slack),
        )
        self.gap = Exact(gap, gap_slack)
        self.surprise = Exact(log_sum - gap, ROUNDINGS * (log_sum - gap) + gap_slack + sum_slack)
        self.lse = Exact(top + log_sum, 4 * (top.abs() + log_sum) + 2 * top_blur + sum_slack)

    def sum_of_others(self, values):
        return torch.where(self.is_top, 0, values).sum(-1, keepdim=True)

    def times_p(self, other):
        slack = product(self.p.slack, other.value.abs()) + product(self.p.value, other.slack)
        return Exact(product(self.p.value, other.value), slack)

    def spread_gradient(self, q):
        """The gradient of sum(q * surprise)."""
        p, mass = self.p.value, q.sum(-1, keepdim=True)
        at_top = self.sum_of_others(q) * p - q * self.complement.value
        value = torch.where(self.is_top, at_top, mass * p - q)
        return Exact(value, mass * self.p.slack + ROUNDINGS * q)

    def label_gradient(self, labels):
        """The gradient of the target's surprise."""
        return Exact(
            torch.where(labels.one_hot, -self.complement.value, self.p.value),
            torch.where(labels.one_hot, self.complement.slack, self.p.slack),
        )


def row_sum(values):
    return values.sum(-1, keepdim=True)


def transform(x, logit_scale, softcap, temperature, narrow):
    """z, the error that computing it costs, dz/dx, and the roundings of that."""
    if softcap is None:
        slope = logit_scale / temperature
        z = x * slope
        blur = torch.zeros_like(z) if slope == 1 else z.abs().nan_to_num(posinf=0)
        return z, blur, slope, 0
    angle = x * (logit_scale / softcap)
    z = angle.tanh() * (softcap / temperature)
    # For 16-bit logits, a tanh that is good to an epsilon in absolute terms is good enough.
    blur = 2 * z.abs() + (2 * softcap / temperature if narrow else 0)
    slope = (logit_scale / temperature) / angle.cosh().square()
    return z, blur, slope, 8 + 6 * angle.abs().nan_to_num(posinf=0)


def cross_entropy(
    input,
    target,
    upstream,
    weight=None,
    *,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    dim=None,
    logit_scale=1.0,
    softcap=None,
    temperature=1.0,
    z_loss=0.0,
    sample_weight=None,
    normalizer=None,
    partial_lse=None,
    return_stats=False,
    input_slack=None,
    input_dtype=None,
):
    dim = min(1, input.dim() - 1) if dim is None else dim
    x = wide(input).movedim(dim, -1)
    classes = x.shape[-1]
    weight = x.new_ones(classes) if weight is None else wide(weight)
    if target.is_floating_point():
        labels, divisor = None, x.numel() // classes
        kept = torch.ones_like(x[..., :1], dtype=torch.bool)
        q = wide(target).movedim(dim, -1) * (1 - label_smoothing) + label_smoothing / classes
    else:
        labels = Labels(target, ignore_index, weight)
        divisor, kept = labels.weight.sum(), labels.kept
        q = torch.full_like(x, label_smoothing / classes) if label_smoothing else None
    x = torch.where(kept, x, 0)
    is_learned = any(getattr(each, "requires_grad", False) for each in (logit_scale, temperature))
    logit_scale, temperature = (
        each.item() if torch.is_tensor(each) else each for each in (logit_scale, temperature)
    )
    z, blur, slope, slope_roundings = transform(
        x, logit_scale, softcap, temperature, (input_dtype or input.dtype).itemsize == 2
    )
    input_slack = 0 if input_slack is None else torch.where(kept, input_slack, 0)
    blur = blur + input_slack * abs(slope)
    softmax = Softmax(z, blur, partial_lse is not None)

    def per_sample(exact):
        return exact.map(lambda values: torch.where(kept, values, 0).squeeze(-1))

    def per_class(exact):
        return exact.map(lambda values: torch.where(kept, values, 0).movedim(-1, dim))

    terms = []  # each a row's loss and its gradient for z
    if labels:
        hard = labels.weight * (1 - label_smoothing)
        surprise, label_gradient = softmax.surprise.map(labels.pick), softmax.label_gradient(labels)
        terms.append((surprise.times(hard), label_gradient.times(hard)))
    if q is not None:
        q = q * weight
        terms.append((softmax.surprise.times(q).map(row_sum), softmax.spread_gradient(q)))
    if z_loss:
        lse = softmax.lse
        square = Exact(lse.value.square(), 2 * lse.value.abs() * lse.slack)
        terms.append((square.times(z_loss), softmax.times_p(lse).times(2 * z_loss)))
    losses, gradient = (sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True))

    sample_weight = wide(sample_weight, 1)
    losses = per_sample(losses).times(sample_weight)
    loss, factor = reduce(losses, reduction, wide(normalizer, divisor), upstream)
    factor = (factor * sample_weight).unsqueeze(-1)
    gradient = gradient.times(factor)
    result = {"loss": loss}

    if return_stats:
        mean_gap = softmax.times_p(softmax.gap).map(row_sum)
        stats = {
            "logprob": (surprise.times(-1), label_gradient.times(-1)),
            "lse": (softmax.lse, softmax.p),
            "entropy": (
                softmax.times_p(softmax.surprise).map(row_sum),
                softmax.times_p(mean_gap + softmax.gap.times(-1)),
            ),
        }
        for name, (value, derivative) in stats.items():
            result[name] = per_sample(value)
            if name in upstream:
                each = torch.zeros_like(losses.value) + wide(upstream[name])
                gradient = gradient + derivative.times(each.unsqueeze(-1))
        argmax = torch.where(kept.squeeze(-1), (x * logit_scale).argmax(-1), -1)
        result["argmax"] = rounded(argmax.double(), 0)

    gradient = Exact(gradient.value, gradient.slack + gradient.value.abs() * slope_roundings)
    result["grad_input"] = per_class(gradient.times(slope))
    if is_learned:
        tanh_slope = 1 if softcap is None else (x * logit_scale / softcap).cosh() ** -2
        derivatives = {
            "logit_scale": (x * tanh_slope / temperature, input_slack / temperature),
            "temperature": (-z / temperature, blur / temperature),
        }
        for name, (derivative, its_blur) in derivatives.items():
            terms = gradient.times(derivative)
            slack = terms.slack + product(gradient.value.abs(), its_blur)
            result[f"grad_{name}"] = per_class(Exact(terms.value, slack)).map(torch.sum)
    if not labels:
        result["grad_target"] = per_class(
            softmax.surprise.times(factor * weight * (1 - label_smoothing))
        )
    return result


class Linear:
    """A head's logits, which may be rounded once to the type of `input` unless float32 is asked."""

    def __init__(self, input, linear_weight, linear_bias, logits_dtype):
        self.hidden, self.matrix = wide(input), wide(linear_weight)
        bias = wide(linear_bias, self.matrix.new_zeros(len(self.matrix)))
        self.logits = self.hidden @ self.matrix.T + bias

        self.narrow = torch.finfo(input.dtype)
        arithmetic = torch.promote_types(input.dtype, torch.float32)
        self.narrow_step = self.narrow.eps / torch.finfo(arithmetic).eps
        bias_size = bias.abs().nan_to_num(posinf=0)
        self.slack = 2 * (self.hidden.abs() @ self.matrix.abs().T + bias_size)
        if logits_dtype != torch.float32 or input.dtype == arithmetic:
            is_exact = self.logits.to(input.dtype) == self.logits
            rounding = torch.where(is_exact, 0, self.logits.abs() + bias_size)
            self.slack = self.slack + rounding * (self.narrow_step / 2)

    def gradients(self, of_logits, kept):
        """The logits' gradient may be rounded once to the type of `input`."""
        size, matrix = of_logits.value.abs(), self.matrix
        # In float16, what is tiny beside the largest gradient is subnormal however it is scaled.
        floor = 4 * self.narrow.tiny * size.max() * kept if size.numel() else 0
        rows = Exact(of_logits.value, of_logits.slack + (size + floor) * self.narrow_step)
        columns = rows.map(lambda values: values.reshape(-1, len(matrix)).T)
        hidden = torch.where(kept, self.hidden, 0).reshape(-1, matrix.shape[1])
        return {
            "grad_input": Exact(rows.value @ matrix, rows.slack @ matrix.abs()),
            "grad_linear_weight": Exact(columns.value @ hidden, columns.slack @ hidden.abs()),
            "grad_linear_bias": columns.map(lambda values: values.sum(1)),
        }


def linear_cross_entropy(
    input,
    linear_weight,
    target,
    upstream,
    linear_bias=None,
    *,
    chunk_size=None,
    max_saved_bytes=None,
    logits_dtype=None,
    exact_logits=False,
    **options,
):
    """With `exact_logits`, each is a single term, so the GEMM may make no error at all."""
    kept = (target.long() != options.get("ignore_index", -100)).unsqueeze(-1)
    linear = Linear(torch.where(kept, input, 0), linear_weight, linear_bias, logits_dtype)
    logits, slack = linear.logits, linear.slack
    if exact_logits:
        logits, slack = logits.to(input.dtype), None
    options |= {"dim": -1, "input_slack": slack, "input_dtype": input.dtype}
    result = cross_entropy(logits, target, upstream, **options)
    return result | linear.gradients(result["grad_input"], kept)


def of_picks(loss, index, samples, upstream):
    """Log-probabilities as a cross entropy for each of a sample's picks. They are named "loss"."""
    upstream = torch.zeros_like(index, dtype=torch.float64) + wide(upstream.get("loss"), 0)
    one_pick = index.dim() == samples
    picks = [(index, upstream)]
    if not one_pick:
        picks = zip(index.unbind(-1), upstream.unbind(-1), strict=True)
    results = [
        loss(target.long().clamp(min=-1), {"loss": -each}, ignore_index=-1, reduction="none")
        for target, each in picks
    ]
    losses = [result.pop("loss").times(-1) for result in results]
    total = {name: sum((r[name] for r in results[1:]), results[0][name]) for name in results[0]}
    stacked = Exact(*(torch.stack(parts, -1) for parts in zip(*losses, strict=True)))
    return total | {"loss": losses[0] if one_pick else stacked}


def log_probs(input, index, upstream, dim=-1, **options):
    loss = partial(cross_entropy, input, dim=dim, **options)
    return of_picks(loss, index, input.dim() - 1, upstream)


def linear_log_probs(input, linear_weight, index, upstream, **options):
    loss = partial(linear_cross_entropy, input, linear_weight, **options)
    return of_picks(loss, index, input.dim() - 1, upstream)


def nll_loss(input, target, upstream, weight=None, ignore_index=-100, reduction="mean"):
    dim = min(1, input.dim() - 1)
    x = wide(input).movedim(dim, -1)
    labels = Labels(target, ignore_index, wide(weight, x.new_ones(x.shape[-1])))
    losses = rounded(product(labels.weight, -labels.pick(x)).squeeze(-1))
    loss, factor = reduce(losses, reduction, labels.weight.sum(), upstream)
    gradient = torch.where(labels.one_hot, -labels.weight * factor.unsqueeze(-1), 0)
    return {"loss": loss, "grad_input": rounded(gradient.movedim(-1, dim))}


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
                divisor = wide(weight).sum()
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
