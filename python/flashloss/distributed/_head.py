"""A head whose classes are split between ranks, as in Megatron and torchtitan."""

import torch
import torch.distributed as dist
from torch import Tensor

from .._losses.arguments import constants, sample_options, scaling_options
from .._losses.errors import explain_failure, require_tensors
from .._losses.results import CrossEntropyStats, may_return_stats
from .._torch.distributed import name_of
from . import _shards
from ._local_head import local_head
from ._shards import replicated, shared


@may_return_stats
def linear_cross_entropy(
    input: Tensor,
    weight_shard: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
    total_classes: int | None = None,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    temperature: Tensor | float = 1.0,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    logits_dtype: torch.dtype | None = None,
    max_saved_bytes: int | None = None,
    low_memory: bool | None = None,
    sum_input_gradient: bool = True,
    return_stats: bool = False,
) -> Tensor | CrossEntropyStats:
    """`flashloss.linear_cross_entropy` of a weight whose rows are split between ranks.

    Every rank passes the same hidden states, targets and options, and gets the same result as a
    plain tensor. Class and sample weights get no gradients, and there are no second ones.
    Arguments not listed are as in `flashloss.linear_cross_entropy`.

    Args:
        input: Shape (*tokens, hidden). A DTensor that the vocabulary's ranks share by its tokens,
            as in sequence parallelism, is gathered.
        weight_shard: This rank's consecutive rows of the weight, however many or few. Or a DTensor
            that is `Shard(0)`, which takes the place of `group` and `vocab_start`.
        target: Indices into the whole vocabulary.
        group: The ranks that share the vocabulary. None means all.
        vocab_start: This rank's first class. None means where `torch.chunk` would put it, or for
            padded shards of one width, the rank times that width.
        total_classes: The size of the vocabulary. Rows beyond it are padding: they get no
            probability, and a gradient of zero. None means that there is no padding, and that
            plain shards are equally wide.
        linear_bias: Split like the weight.
        weight: Class weights for the whole vocabulary.
        sum_input_gradient: The backward sums the gradient of `input` over the ranks, so nothing
            else may. With False each rank gets its own classes' part, for the caller to sum.
    """
    require_tensors(input=input, weight_shard=weight_shard, target=target)
    try:
        hidden, rows, bias, place = local_head(
            input, weight_shard, linear_bias, group, vocab_start, total_classes, sum_input_gradient
        )
        group = place.group
        logit_scale = shared("logit_scale", logit_scale, group)
        temperature = shared("temperature", temperature, group)
        sample_weight = replicated("sample_weight", sample_weight)
        normalizer = replicated("normalizer", normalizer)
        options = constants(label_smoothing=label_smoothing, z_loss=z_loss)
        options |= sample_options(hidden, ignore_index, reduction, sample_weight, normalizer)
        options |= scaling_options(hidden, logit_scale, softcap, temperature)
        target, weight = replicated("target", target), replicated("weight", weight)
        # The operator gathers the summaries itself, in chunks whose size the ranks must agree on.
        _shards.gather(hidden.new_empty(0, dtype=torch.float64), *place)
        rank, world_size = _shards.rank_and_size(group)
        results = torch.ops.flashloss._sharded_linear_cross_entropy.default(
            hidden,
            rows,
            target,
            linear_bias=bias,
            chunk_size=chunk_size,
            weight=weight,
            **options,
            logits_dtype=logits_dtype,
            max_saved_bytes=max_saved_bytes,
            low_memory=low_memory,
            first_class=place.start,
            total_classes=place.total,
            rank=rank,
            world_size=world_size,
            group_name=name_of(group),
            stats=return_stats,
        )
        return CrossEntropyStats(*results) if return_stats else results[0]
    except Exception:
        explain_failure(linear_cross_entropy, locals(), takes_dtensors=True)
        raise
