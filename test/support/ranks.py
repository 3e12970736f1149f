"""Runs a function on several real processes that form a process group over loopback."""

import datetime
import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.tensor import DTensor


def loopback_environment(device):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # Where it sees a GPU, a device mesh adds NCCL, which cannot share one between ranks.
    return environment | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})


def run_on_ranks(function, world_size, backend, device, folder):
    """Calls `function(device)` on each rank, and raises what the first to fail raised."""
    arguments = function, world_size, backend, device, f"file://{folder}/rendezvous"
    with mock.patch.dict(os.environ, loopback_environment(device)):
        torch.multiprocessing.spawn(_rank_main, arguments, nprocs=world_size)


def _rank_main(rank, function, world_size, backend, device, rendezvous):
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(
        backend, rendezvous, datetime.timedelta(seconds=120), world_size=world_size, rank=rank
    )
    torch.manual_seed(0)  # so that all ranks draw the same tensors
    function(device)
    dist.barrier()
    dist.destroy_process_group()


def my_span(sizes):
    """This rank's first class and width, for shards in the order of the ranks."""
    return sum(sizes[: dist.get_rank()]), sizes[dist.get_rank()]


def chunk_sizes(classes, parts):
    sizes = [len(chunk) for chunk in torch.arange(classes).chunk(parts)]
    return sizes + [0] * (parts - len(sizes))


def sharded_as(whole, local, mesh, placements):
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
