"""The log-probabilities of chosen classes, from a head whose classes are split between ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._losses.errors import explain_failure, require_tensors
from . import _shards
from ._head import linear_cross_entropy
from ._local_head import local_head
from ._several_picks import several_picks


def linear_log_probs(
    input: Tensor,
    weight_shard: Tensor,
    index: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
    total_classes: int | None = None,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
    max_saved_bytes: int | None = None,
    low_memory: bool | None = None,
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    temperature: Tensor | float = 1.0,
    sum_input_gradient: bool = True,
) -> Tensor:
    """`flashloss.linear_log_probs` of a weight whose rows are split between ranks.

    Every rank passes the same hidden states, indices and options, and gets the same result as a
    plain tensor. Arguments not listed are as in `distributed.linear_cross_entropy`.

    Args:
        index: One class of the whole vocabulary for each token, or K of them along a last
            dimension, which is slower. A negative one gives 0 and no gradient.
    """
    require_tensors(input=input, weight_shard=weight_shard, index=index)
    try:
        hidden, rows, bias, place = local_head(
            input, weight_shard, linear_bias, group, vocab_start, total_classes, sum_input_gradient
        )
        picks = _shards.replicated("index", index)
        if picks.is_floating_point() or picks.dtype == torch.bool:
            raise RuntimeError(f"flashloss: index must hold integers, but is {picks.dtype}")
        tokens = hidden.shape[:-1]
        if picks.shape != tokens and picks.shape[:-1] != tokens:
            raise ValueError(
                f"flashloss: index must have the tokens' shape {tuple(tokens)}, or one more "
                f"dimension, but has {tuple(picks.shape)}"
            )
        picks = picks.long().clamp(min=-1)
        options: dict[str, Any] = {
            "chunk_size": chunk_size,
            "logits_dtype": logits_dtype,
            "logit_scale": logit_scale,
            "softcap": softcap,
            "temperature": temperature,
        }
        if picks.shape != tokens:
            return several_picks(hidden, rows, bias, picks, place, **options)
        return 0 - linear_cross_entropy(
            hidden,
            rows,
            picks,
            group=place.group,
            vocab_start=place.start,
            total_classes=place.total,
            linear_bias=bias,
            max_saved_bytes=max_saved_bytes,
            low_memory=low_memory,
            ignore_index=-1,
            reduction="none",
            sum_input_gradient=False,
            **options,
        )
    except Exception:
        explain_failure(linear_log_probs, locals(), takes_dtensors=True)
        raise
