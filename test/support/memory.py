"""Peak memory on either device."""

import itertools
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from comparison import peak_bytes, requested_bytes


class Footprint(NamedTuple):
    """Bytes in tensors, beyond what was held before a call."""

    peak: int
    held: int  # after the call, while its result lives


@torch.enable_grad()
def settled_gpu_bytes():
    """Waits for autograd's thread, which may hold a backward's results after it has returned."""
    empty = torch.empty(0, device="cuda", requires_grad=True)
    torch.autograd.grad(empty.neg(), empty, empty.detach())
    return requested_bytes()


def footprint_on(device, function):
    results = []
    if device == "cuda":
        before = settled_gpu_bytes()
        peak = peak_bytes(lambda: results.append(function()))
        return Footprint(peak, settled_gpu_bytes() - before)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        results.append(function())
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    totals = [*itertools.accumulate((event.nbytes() for event in events), initial=0)]
    return Footprint(max(totals), totals[-1])


def peak_bytes_on(device, function):
    """The most memory in tensors that a warm call holds, beyond what was held before it."""
    function()
    return footprint_on(device, function).peak
