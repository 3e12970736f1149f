"""Where a rank's classes lie in the vocabulary, and how plain tensors and DTensors say so."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._torch.distributed import assert_on_device, name_of

Group = dist.ProcessGroup | None


def is_dtensor(value: object) -> bool:
    from torch.distributed.tensor import DTensor  # takes a second, so not at `import flashloss`

    return isinstance(value, DTensor)


def class_axis(name: str, dtensor: Any, class_dim: int, advice: str = "") -> int:
    """The one mesh dimension that splits the classes of a DTensor."""
    from torch.distributed.tensor import Shard

    split = [i for i, placement in enumerate(dtensor.placements) if not placement.is_replicate()]
    if [dtensor.placements[i] for i in split] != [Shard(class_dim)]:
        raise ValueError(
            f"{name} must be Shard({class_dim}) along one mesh dimension and replicated along "
            f"the others, but the placements are {dtensor.placements}{advice}"
        )
    return split[0]


def replicated(name: str, value: Any) -> Any:
    """An argument that every rank holds whole, as anything but a DTensor."""
    if not is_dtensor(value):
        return value
    if not all(placement.is_replicate() for placement in value.placements):
        raise ValueError(f"{name} must be replicated, but has placements {value.placements}")
    return value.to_local()


def sharded(name: str, value: Any, model_name: str, model: Any) -> Any:
    """This rank's part of an argument that is split as `model` is."""
    if not is_dtensor(value):
        return value
    layout = value.device_mesh, value.placements
    if not is_dtensor(model) or layout != (model.device_mesh, model.placements):
        raise ValueError(f"{name} must have the mesh and placements of {model_name}")
    return value.to_local()


def rank_and_size(group: Group) -> tuple[int, int]:
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("flashloss: this process is not a member of group")
    return rank, dist.get_world_size(group)


def chunk_width(classes: int, world_size: int) -> int:
    """How many classes `torch.chunk` gives to each shard but the last ones."""
    return (classes + world_size - 1) // world_size


class _SumGradientOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, group: Group) -> Tensor:
        context.group = group
        return value.view_as(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total, None


def shared(name: str, value: Any, group: Group) -> Any:
    """A replicated argument whose gradient has a part from each rank's classes."""
    value = replicated(name, value)
    is_learned = isinstance(value, Tensor) and value.requires_grad
    return _SumGradientOverRanks.apply(value, group) if is_learned else value


def gather(summary: Tensor, start: int, end: int, total: int, group: Group) -> Tensor:
    """Stacks all ranks' summaries. The shards' bounds travel along, for a check on the device."""
    bounds = [summary.new_full((1,), bound) for bound in (start, end, total)]
    message = torch.cat([summary.flatten(), *bounds])
    world_size = dist.get_world_size(group)
    messages: Tensor = torch.ops.flashloss._gather_over_ranks(message, world_size, name_of(group))

    # Shards in any order tile the vocabulary if each ends where another starts, or at the total.
    starts, ends, totals = messages[:, -len(bounds) :].unbind(1)
    joined = F.pad(starts, (0, 1), value=total).sort().values == F.pad(ends, (0, 1)).sort().values
    assert_on_device(
        joined.all() & (totals == total).all(),
        "flashloss.distributed: the shards do not tile the vocabulary; "
        "give each rank its vocab_start and the same total_classes",
    )
    return messages[:, : -len(bounds)].contiguous().view(world_size, *summary.shape)
