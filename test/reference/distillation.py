"""Distillation and log_softmax."""

import torch

from .class_losses import Labels, Softmax, row_sum, transform
from .exact import ROUNDINGS, Exact, product, reduce, wide
from .heads import Linear

FLOAT64_EPSILON = torch.finfo(torch.float64).eps


def finite(values):
    return values.nan_to_num(0, 0, 0)


class Side:
    """The student or the teacher. `slack` is the error that its logits have already."""

    def __init__(self, logits, slack, scale, softcap, temperature, narrow):
        self.z, self.blur, self.chain, self.chain_roundings = transform(
            logits, scale, softcap, temperature, narrow
        )
        self.blur = self.blur + slack * abs(scale / temperature)
        self.softmax = Softmax(self.z, self.blur, False)
        self.p, self.log_p = self.softmax.p.value, -self.softmax.surprise.value
        self.relative_slack = finite(self.softmax.p.slack / self.p)

    def backward(self, gradient):
        slack = gradient.slack + finite(gradient.value.abs() * self.chain_roundings)
        return Exact(gradient.value, slack).times(self.chain)


def relative_entropy(log_a, log_b):
    return row_sum(torch.where(log_a.exp() == 0, 0, log_a.exp() * (log_a - log_b)))


def divergence_of(student, teacher, beta, scaled_alike, epsilon):
    """The divergence, and its gradient for the student's z, from the textbook formulas.

    The slack shrinks with the distance between the two, so nearly equal logits are judged
    relatively too, if they are `scaled_alike` and their difference can therefore be exact.
    """
    q, log_q, p, log_p = student.p, student.log_p, teacher.p, teacher.log_p
    if beta == 0:
        value, slope = relative_entropy(log_p, log_q), q - p
    else:
        log_m, weight = log_p, 1
        if beta < 1:
            shares = torch.tensor([beta, 1 - beta], dtype=torch.float64).log().tolist()
            log_m, weight = torch.logaddexp(log_p + shares[0], log_q + shares[1]), 1 - beta
        slope = weight * torch.where(q == 0, 0, q * (log_q - log_m))
        value = row_sum(slope) + (beta * relative_entropy(log_p, log_m) if beta < 1 else 0)
    slopes = row_sum(slope)

    # The error of log q - log p. This reference has the plain one, in its own precision.
    distance = (log_q - log_p).abs().nan_to_num(0, 1)
    relative = student.relative_slack + teacher.relative_slack
    plain = finite(student.softmax.surprise.slack) + finite(teacher.softmax.surprise.slack)
    error = plain
    if scaled_alike:
        apart = finite(student.z - teacher.z).abs()
        careful = ROUNDINGS * (apart + apart.amax(-1, keepdim=True))
        error = torch.minimum(plain, careful + (8 * distance).clamp(max=1) * relative)
    own_error = (plain + ROUNDINGS) * (FLOAT64_EPSILON / epsilon)
    larger = torch.maximum(p, q)
    slope_slack = slope.abs() * relative + larger * (error + own_error)
    value_slack = row_sum(
        (slope.abs() + larger * distance.clamp(max=1)) * error + larger * own_error
    )
    gradient_slack = slope_slack + q * row_sum(slope_slack) + student.softmax.p.slack * slopes.abs()
    return (
        Exact(value, value_slack + ROUNDINGS * value.abs()),
        Exact(slope - q * slopes, gradient_slack),
    )


def distillation_loss(
    input,
    teacher,
    upstream,
    *,
    beta=0.0,
    temperature=1.0,
    dim=-1,
    mask=None,
    reduction="mean",
    logit_scale=1.0,
    softcap=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
    target=None,
    target_weight=0.0,
    ignore_index=-100,
    sample_weight=None,
    normalizer=None,
    return_stats=False,
    dtypes=None,
    slacks=None,
):
    """For a head, `dtypes` are those of the hidden states and `slacks` the errors of the logits."""
    dtypes = dtypes or (input.dtype, teacher.dtype)
    epsilon = torch.finfo(torch.promote_types(torch.promote_types(*dtypes), torch.float32)).eps
    x, y = (wide(each).movedim(dim, -1) for each in (input, teacher))
    if target is None:
        target, ignore_index = x.new_zeros(x.shape[:-1], dtype=torch.long), -100
    if mask is not None:
        target = target.long().masked_fill(~mask, ignore_index)
    labels = Labels(target, ignore_index, x.new_ones(x.shape[-1]))
    x, y = torch.where(labels.kept, x, 0), torch.where(labels.kept, y, 0)

    narrow, temperature, logit_scale = (
        dtypes[0].itemsize == 2,
        float(temperature),
        float(logit_scale),
    )
    student_slack, teacher_slack = slacks or (0, 0)
    student = Side(x, student_slack, logit_scale, softcap, temperature, narrow)
    other = Side(y, teacher_slack, teacher_logit_scale, teacher_softcap, temperature, narrow)
    hard = Side(x, student_slack, logit_scale, softcap, 1.0, narrow)
    alike = logit_scale == teacher_logit_scale and not (softcap or teacher_softcap or slacks)
    divergence, slope = divergence_of(student, other, beta, alike, epsilon)
    entropy = student.softmax.times_p(student.softmax.surprise).map(row_sum)

    def per_sample(exact):
        return exact.map(lambda values: torch.where(labels.kept, values, 0).squeeze(-1))

    def column(values):
        return (torch.zeros_like(x[..., 0]) + wide(values, 0)).unsqueeze(-1)

    weight = column(wide(sample_weight, 1))
    losses = divergence
    if target_weight:
        losses = losses + hard.softmax.surprise.map(labels.pick).times(target_weight)
    divisor = wide(normalizer, labels.weight.sum())
    loss, factor = reduce(per_sample(losses.times(weight)), reduction, divisor, upstream)
    factor = factor.unsqueeze(-1) * weight

    gradient = slope.times(factor)
    if "divergence" in upstream:
        gradient = gradient + slope.times(column(upstream["divergence"]))
    if "entropy" in upstream:
        surprise = student.softmax.surprise
        centered = Exact(surprise.value - entropy.value, surprise.slack + entropy.slack)
        gradient = gradient + student.softmax.times_p(centered).times(column(upstream["entropy"]))
    gradient = student.backward(gradient)
    if target_weight:
        of_label = hard.softmax.label_gradient(labels).times(factor * target_weight)
        gradient = gradient + hard.backward(of_label)
    gradient = gradient.map(lambda values: torch.where(labels.kept, values, 0).movedim(-1, dim))
    return {
        "loss": loss,
        "divergence": per_sample(divergence),
        "entropy": per_sample(entropy),
        "grad_input": gradient,
        "kept": labels.kept,
    }


def linear_distillation_loss(
    input,
    linear_weight,
    teacher_input,
    teacher_weight,
    upstream,
    *,
    linear_bias=None,
    teacher_bias=None,
    chunk_size=None,
    logits_dtype=None,
    **options,
):
    student = Linear(input, linear_weight, linear_bias, logits_dtype)
    teacher = Linear(teacher_input, teacher_weight, teacher_bias, logits_dtype)
    options |= {
        "dtypes": (input.dtype, teacher_input.dtype),
        "slacks": (finite(student.slack), finite(teacher.slack)),
    }
    result = distillation_loss(student.logits, teacher.logits, upstream, **options)
    return result | student.gradients(result["grad_input"], result["kept"])


def log_softmax(input, dim):
    x = wide(input).movedim(dim, -1)
    surprise = Softmax(x, torch.zeros_like(x), False).surprise
    return surprise.times(-1).map(lambda values: values.movedim(-1, dim))


def log_softmax_backward(upstream, output, dim):
    upstream, output = wide(upstream), wide(output)
    p, total = output.exp(), upstream.sum(dim, keepdim=True)
    roundings = ROUNDINGS + product((p != 0).double(), 2 * output.abs())
    slack = upstream.abs() + p * upstream.abs().sum(dim, keepdim=True) * roundings
    return Exact(upstream - p * total, slack)
