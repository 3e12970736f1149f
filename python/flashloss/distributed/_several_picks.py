"""Several log-probabilities a token from a sharded head, whose engine takes only one.

Aten's operators go through this rank's classes a slab at a time, and again in the backward. Two
calls of the engine would round the picks' gradient apart from the softmax's, which it may cancel.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._losses.log_probs import linear_log_probs
from .._torch.distributed import assert_on_device
from . import _shards
from ._local_head import Place

_SLAB_LOGITS = 2**25


def several_picks(
    hidden: Tensor, rows: Tensor, bias: Tensor | None, picks: Tensor, place: Place, **options: Any
) -> Tensor:
    """`options` are those of `linear_log_probs`."""
    for name in ("logit_scale", "temperature"):
        options[name] = _shards.shared(name, options[name], place.group)
    tokens = hidden.reshape(-1, hidden.shape[-1])
    index = picks.reshape(len(tokens), picks.shape[-1])
    with torch.no_grad():  # On no tokens, the engine only checks the arguments.
        one_row, one_bias = rows.new_empty(1, rows.shape[1]), _first(bias, len(rows))
        empty = linear_log_probs(tokens[:0], one_row, index[:0], linear_bias=one_bias, **options)
    assert_on_device((index < place.total).all(), "flashloss: an index is out of range")
    tokens = tokens.masked_fill((index < 0).all(-1, keepdim=True), 0)

    budget = (options["chunk_size"] or 0) * len(rows) or _SLAB_LOGITS
    width = max(budget // max(len(tokens), 1), 1)
    slabs, wide = rows.split(width), tokens.to(empty.dtype)  # in which the slabs' gradients add up
    biases = [None] * len(slabs) if bias is None else bias.split(width)
    summaries = []
    for n, (slab, slab_bias) in enumerate(zip(slabs, biases, strict=True)):
        operands = wide, tokens.dtype, slab, slab_bias, index - (place.start + n * width)
        summaries.append(checkpoint(_summarize, *operands, options, use_reentrant=False))
    own = _joined(summaries)

    # Every rank has the same upstream gradient, so its own part is all that it differentiates.
    parts = list(_shards.gather(own.detach(), *place))
    parts[dist.get_rank(place.group)] = own
    gaps, _, _, rest = _fields(_joined(parts))
    result = torch.where(index >= 0, gaps - rest.log1p(), 0)
    return result.to(empty.dtype).view(picks.shape)


def _fields(summary: Tensor) -> tuple[Tensor, ...]:
    """The summary of some classes, which keeps the digits of a class that is nearly certain.

    It has the picks' gaps below the top logit, a 1 for each pick that is among those classes, the
    top logit, and the sum of the other classes' `exp(gap)`.
    """
    picks = summary.shape[-1] // 2 - 1
    return summary.split([picks, picks, 1, 1], -1)


def _joined(summaries: list[Tensor]) -> Tensor:
    gaps, is_here, tops, rests = _fields(torch.stack(summaries))
    top, best = tops.max(0, keepdim=True)
    is_best = torch.zeros_like(tops, dtype=torch.bool).scatter(0, best, True)
    shifts = torch.where(is_best, 0, tops - top)
    gaps = torch.where(is_here > 0, gaps + shifts, 0)
    rests = torch.where(is_best, rests, shifts.exp() * (1 + rests))
    return torch.cat([gaps.sum(0), is_here.sum(0), top[0], rests.sum(0)], -1)


def _first(bias: Tensor | None, classes: int) -> Tensor | None:
    if bias is not None and bias.shape != (classes,):
        raise ValueError(f"linear_bias must have shape ({classes},), but has {tuple(bias.shape)}")
    return None if bias is None else bias.new_empty(1)


def _summarize(
    wide: Tensor,
    dtype: torch.dtype,
    slab: Tensor,
    bias: Tensor | None,
    index: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """The slab's `_fields`, side by side in float64."""
    if options["logits_dtype"] == torch.float32:
        with torch.autocast(wide.device.type, enabled=False):
            logits = F.linear(wide, slab.to(wide.dtype))
    else:
        logits = F.linear(wide.to(dtype), slab).to(wide.dtype)
    logits = _scaled(logits if bias is None else logits + bias, options["logit_scale"], bias)
    if (softcap := options["softcap"]) is not None:
        logits = softcap * (logits / softcap).tanh()
    if isinstance(temperature := options["temperature"], Tensor):
        temperature = temperature.to(wide.dtype)  # Its own dtype could round the reciprocal.
    logits = _scaled(logits, 1 / temperature, bias)
    # One more class, without probability, keeps an empty or masked slab's gradient finite.
    logits = F.pad(logits, (0, 1), value=torch.finfo(wide.dtype).min)
    is_here = (index >= 0) & (index < len(slab))
    top, best = logits.max(-1, keepdim=True)
    gaps = (logits - top).scatter(-1, best, 0)
    rest = gaps.scatter(-1, best, -torch.inf).exp().sum(-1, keepdim=True)
    return torch.cat([gaps.gather(-1, index * is_here), is_here, top, rest], -1).double()


def _scaled(logits: Tensor, factor: Tensor | float, bias: Tensor | None) -> Tensor:
    """A class that the bias masks with -inf adds nothing to a learned factor's gradient."""
    if bias is None or not isinstance(factor, Tensor):
        return logits * factor
    is_masked = logits.isneginf()
    return torch.where(
        is_masked, logits * factor.detach(), logits.masked_fill(is_masked, 0) * factor
    )
