"""This rank's part of a head, from plain tensors or from DTensors."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from . import _shards
from ._shards import Group


class Place(NamedTuple):
    """Where this rank's classes lie in the vocabulary, and who holds the others."""

    start: int
    end: int
    total: int
    group: Group


def local_head(
    input: Tensor,
    weight_shard: Tensor,
    linear_bias: Tensor | None,
    group: Group,
    vocab_start: int | None,
    total_classes: int | None,
    sum_input_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Place]:
    """The hidden states, and this rank's weight and bias without their padding."""
    if weight_shard.ndim != 2:
        shape = tuple(weight_shard.shape)
        raise ValueError(f"weight_shard must have shape (classes, hidden), but has {shape}")
    if _shards.is_dtensor(input) and not sum_input_gradient:
        raise ValueError(
            "a DTensor as input needs its whole gradient: leave out sum_input_gradient"
        )
    if _shards.is_dtensor(weight_shard):
        if not (group is None and vocab_start is None):
            raise ValueError("a DTensor sets group and vocab_start: leave them out")
        input, group, vocab_start, total_classes = _from_mesh(input, weight_shard, total_classes)
    bias = _shards.sharded("linear_bias", linear_bias, "weight_shard", weight_shard)
    rows = _shards.sharded("weight_shard", weight_shard, "weight_shard", weight_shard)

    rank, world_size = _shards.rank_and_size(group)
    width = rows.shape[0]
    if total_classes is None:
        total_classes = width * world_size
    if vocab_start is None:
        vocab_start = rank * max(width, _shards.chunk_width(total_classes, world_size))
    start, end = min(vocab_start, total_classes), min(vocab_start + width, total_classes)
    if end - start < width:
        rows, bias = _without_padding(rows, bias, end - start)
    hidden = _shards.shared("input", input, group) if sum_input_gradient else input
    return hidden, rows, bias, Place(start, end, total_classes, group)


def _from_mesh(
    input: Any, weight: Any, total_classes: int | None
) -> tuple[Tensor, dist.ProcessGroup, int, int]:
    """The hidden states of all the vocabulary's ranks, their group, and this rank's bounds."""
    from torch.distributed.tensor import Replicate

    mesh, axis, rows = (
        weight.device_mesh,
        _shards.class_axis("weight_shard", weight, 0),
        len(weight),
    )
    if _shards.is_dtensor(input) and input.device_mesh == mesh:
        placements = [Replicate() if i == axis else p for i, p in enumerate(input.placements)]
        input = input.redistribute(placements=placements)
    start = mesh.get_local_rank(axis) * _shards.chunk_width(rows, mesh.size(axis))
    return input, mesh.get_group(axis), start, rows if total_classes is None else total_classes


def _without_padding(rows: Tensor, bias: Tensor | None, classes: int) -> tuple[Tensor, Any]:
    if bias is not None and bias.shape != rows.shape[:1]:
        shape = tuple(bias.shape)
        raise ValueError(f"linear_bias must have shape ({len(rows)},), but has {shape}")
    return rows[:classes], None if bias is None else bias[:classes]
