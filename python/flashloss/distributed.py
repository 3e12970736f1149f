"""Cross entropy over a vocabulary that is split between the ranks of a process group."""

from typing import Any, Literal, overload

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from ._arguments import operator_options, require_tensors
from ._functional import CrossEntropyStats, LossOptions

__all__ = ["cross_entropy"]


class _ShardOptions(LossOptions, total=False):
    group: dist.ProcessGroup | None
    vocab_start: int | None
    total_classes: int | None
    weight: Tensor | None
    dim: int | None
    inplace_backward: bool


@overload
def cross_entropy(
    shard: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = ...,
    **options: Unpack[_ShardOptions],
) -> Tensor: ...
@overload
def cross_entropy(
    shard: Tensor, target: Tensor, *, return_stats: Literal[True], **options: Unpack[_ShardOptions]
) -> CrossEntropyStats: ...
@overload
def cross_entropy(
    shard: Tensor, target: Tensor, *, return_stats: bool, **options: Unpack[_ShardOptions]
) -> Tensor | CrossEntropyStats: ...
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
    from torch.distributed.tensor import DTensor  # takes a second, so not at `import flashloss`

    require_tensors(shard=shard, target=target)
    class_dim = _class_dim(shard, dim)
    if isinstance(shard, DTensor):
        if not (group is None and vocab_start is None and total_classes is None):
            raise ValueError("a DTensor sets group, vocab_start and total_classes: leave them out")
        group, total_classes = _class_group(shard, class_dim), shard.shape[class_dim]

    def local(name: str, value: Any, sharded: bool = False) -> Any:
        if not isinstance(value, DTensor):
            return value
        if sharded and not (isinstance(shard, DTensor) and _same_layout(value, shard)):
            raise ValueError(f"{name} must have the mesh and placements of the logits")
        if not sharded and not all(placement.is_replicate() for placement in value.placements):
            raise ValueError(f"{name} must be replicated, but has placements {value.placements}")
        return value.to_local()

    input = local("shard", shard, sharded=True)
    width = input.shape[class_dim]
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not a member of group")
    if total_classes is None:
        total_classes = width * world_size
    if vocab_start is None:
        chunk = (total_classes + world_size - 1) // world_size
        vocab_start = min(rank * chunk, total_classes)

    tensors = input, local("target", target, target.is_floating_point()), local("weight", weight)
    options = operator_options(
        input,
        ignore_index,
        reduction,
        label_smoothing,
        _shared(local("logit_scale", logit_scale), group),
        softcap,
        _shared(local("temperature", temperature), group),
        z_loss,
        local("sample_weight", sample_weight),
        local("normalizer", normalizer),
    ) | {
        "dim": dim,
        "first_class": vocab_start,
        "total_classes": total_classes,
        "stats": return_stats,
    }
    summary = torch.ops.flashloss._summarize_shard.default(*tensors, **options)
    summaries = _gather(summary, vocab_start, vocab_start + width, total_classes, group)
    results = torch.ops.flashloss._sharded_cross_entropy.default(
        *tensors, **options, summaries=summaries, inplace_backward=inplace_backward
    )
    return CrossEntropyStats(*results) if return_stats else results[0]


class _SumGradientOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        context.group = group
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total, None


def _shared(value: Any, group: dist.ProcessGroup | None) -> Any:
    """A value that every rank holds, whose gradient has a part from each rank's classes."""
    is_learned = isinstance(value, Tensor) and value.requires_grad
    return _SumGradientOverRanks.apply(value, group) if is_learned else value


def _class_dim(shard: Tensor, dim: int | None) -> int:
    if dim is None:
        dim = 1 if shard.ndim > 1 else 0
    if not -shard.ndim <= dim < shard.ndim:
        raise IndexError(f"dim {dim} is out of range for a shard of {shard.ndim} dimensions")
    return dim % shard.ndim


def _same_layout(first: Any, second: Any) -> bool:
    return first.device_mesh == second.device_mesh and first.placements == second.placements


def _class_group(logits: Any, class_dim: int) -> dist.ProcessGroup:
    """The ranks along the one mesh dimension that splits the classes of a DTensor."""
    from torch.distributed.tensor import Shard

    split = [i for i, placement in enumerate(logits.placements) if not placement.is_replicate()]
    if [logits.placements[i] for i in split] != [Shard(class_dim)]:
        raise ValueError(
            f"the logits must be Shard({class_dim}) along one mesh dimension and replicated along "
            f"the others, but have placements {logits.placements}; if the samples are sharded too, "
            "pass to_local() with group and total_classes"
        )
    return logits.device_mesh.get_group(split[0])


def _gather(
    summary: Tensor, start: int, end: int, total: int, group: dist.ProcessGroup | None
) -> Tensor:
    """Stacks all ranks' summaries. The shards' bounds travel along, for a check on the device."""
    bounds = [summary.new_full((1,), bound) for bound in (start, end, total)]
    message = torch.cat([summary.flatten(), *bounds])
    world_size = dist.get_world_size(group)
    messages = message.new_empty(world_size, message.numel())
    # The same collective under its newer and older names.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    all_gather(messages.view(-1), message, group=group)

    # Shards in any order tile the vocabulary if each ends where another starts, or at the total.
    starts, ends, totals = messages[:, -len(bounds) :].unbind(1)
    joined = F.pad(starts, (0, 1), value=total).sort().values == F.pad(ends, (0, 1)).sort().values
    torch._assert_async(
        joined.all() & (totals == total).all(),
        "flashloss.distributed.cross_entropy: the shards do not tile the vocabulary; "
        "give each rank its vocab_start and the same total_classes",
    )
    return messages[:, : -len(bounds)].contiguous().view(world_size, *summary.shape)
