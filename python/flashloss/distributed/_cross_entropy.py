"""Cross entropy of logits whose classes are split between ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._losses.arguments import constants, sample_options, scaling_options
from .._losses.errors import explain_failure, require_tensors
from .._losses.results import CrossEntropyStats, may_return_stats
from . import _shards
from ._shards import replicated, shared


@may_return_stats
def cross_entropy(
    shard: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
    total_classes: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    temperature: Tensor | float = 1.0,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
) -> Tensor | CrossEntropyStats:
    """`flashloss.cross_entropy` of logits whose classes are split between ranks.

    Every rank passes the same samples and options, and gets the same result as a plain tensor. The
    forward makes one all-gather, and the backward only an all-reduce for each learned scale or
    temperature. Weights get no gradients, and there are no second ones.
    Arguments not listed are as in `flashloss.cross_entropy`.

    Args:
        shard: This rank's consecutive classes of the logits, however many or few. Or a DTensor
            sharded on the classes, which takes the place of the next three arguments.
        target: Indices into the whole vocabulary, or probabilities sharded like the logits.
        group: The ranks that share the vocabulary. None means all.
        vocab_start: This rank's first class. None means where `torch.chunk` would put it.
        total_classes: The size of the vocabulary. None means that all shards are equally wide.
        weight: Class weights for the whole vocabulary.
    """
    require_tensors(shard=shard, target=target)
    try:
        class_dim = _class_dim(shard, dim)
        if _shards.is_dtensor(shard):
            if not (group is None and vocab_start is None and total_classes is None):
                raise ValueError(
                    "a DTensor sets group, vocab_start and total_classes: leave them out"
                )
            group, total_classes = _class_group(shard, class_dim), shard.shape[class_dim]

        input = _shards.sharded("shard", shard, "the logits", shard)
        width = input.shape[class_dim]
        rank, world_size = _shards.rank_and_size(group)
        if total_classes is None:
            total_classes = width * world_size
        if vocab_start is None:
            vocab_start = min(rank * _shards.chunk_width(total_classes, world_size), total_classes)

        if target.is_floating_point():
            target = _shards.sharded("target", target, "the logits", shard)
        tensors = input, replicated("target", target), replicated("weight", weight)
        logit_scale = shared("logit_scale", logit_scale, group)
        temperature = shared("temperature", temperature, group)
        sample_weight = replicated("sample_weight", sample_weight)
        normalizer = replicated("normalizer", normalizer)
        options = constants(label_smoothing=label_smoothing, z_loss=z_loss)
        options |= sample_options(input, ignore_index, reduction, sample_weight, normalizer)
        options |= scaling_options(input, logit_scale, softcap, temperature)
        options |= {
            "dim": dim,
            "first_class": vocab_start,
            "total_classes": total_classes,
            "stats": return_stats,
        }
        summary = torch.ops.flashloss._summarize_shard.default(*tensors, **options)
        summaries = _shards.gather(summary, vocab_start, vocab_start + width, total_classes, group)
        results = torch.ops.flashloss._sharded_cross_entropy.default(
            *tensors, **options, summaries=summaries, inplace_backward=inplace_backward
        )
        return CrossEntropyStats(*results) if return_stats else results[0]
    except Exception:
        explain_failure(cross_entropy, locals(), takes_dtensors=True)
        raise


def _class_dim(shard: Tensor, dim: int | None) -> int:
    if dim is None:
        dim = 1 if shard.ndim > 1 else 0
    if not -shard.ndim <= dim < shard.ndim:
        raise IndexError(f"dim {dim} is out of range for a shard of {shard.ndim} dimensions")
    return dim % shard.ndim


def _class_group(logits: Any, class_dim: int) -> dist.ProcessGroup:
    advice = "; if the samples are sharded too, pass to_local() with group and total_classes"
    return logits.device_mesh.get_group(_shards.class_axis("the logits", logits, class_dim, advice))
