"""A linear layer with its loss, and the log-probabilities of chosen classes."""

from functools import partial

import torch

from .class_losses import cross_entropy
from .exact import Exact, wide


class Linear:
    """A head's logits, which may be rounded to the type of `input` unless anything is float32."""

    def __init__(self, input, linear_weight, linear_bias, logits_dtype):
        self.hidden, self.matrix = wide(input), wide(linear_weight)
        bias = wide(linear_bias, self.matrix.new_zeros(len(self.matrix)))
        self.logits = self.hidden @ self.matrix.T + bias

        self.narrow = torch.finfo(input.dtype)
        arithmetic = torch.promote_types(input.dtype, torch.float32)
        self.narrow_step = self.narrow.eps / torch.finfo(arithmetic).eps
        bias_size = bias.abs().nan_to_num(posinf=0)
        self.slack = 2 * (self.hidden.abs() @ self.matrix.abs().T + bias_size)
        if logits_dtype is None and linear_bias is not None:
            logits_dtype = linear_bias.dtype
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
    low_memory=None,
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
