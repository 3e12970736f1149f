"""Cross entropy and NLL, and the softmax on which the other losses over classes rest."""

import torch

from .exact import ROUNDINGS, Exact, product, reduce, rounded, wide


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


def nll_loss(input, target, upstream, weight=None, ignore_index=-100, reduction="mean"):
    dim = min(1, input.dim() - 1)
    x = wide(input).movedim(dim, -1)
    labels = Labels(target, ignore_index, wide(weight, x.new_ones(x.shape[-1])))
    losses = rounded(product(labels.weight, -labels.pick(x)).squeeze(-1))
    loss, factor = reduce(losses, reduction, labels.weight.sum(), upstream)
    gradient = torch.where(labels.one_hot, -labels.weight * factor.unsqueeze(-1), 0)
    return {"loss": loss, "grad_input": rounded(gradient.movedim(-1, dim))}
