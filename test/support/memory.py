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
def await_autograds_thread():
    """On CUDA, a backward may return while that thread still holds its results."""
    empty = torch.empty(0, device="cuda", requires_grad=True)
    torch.autograd.grad(empty.neg(), empty, empty.detach())


def footprint_on(device, function):
    results = []
    if device == "cuda":
        before = requested_bytes()
        peak = peak_bytes(lambda: results.append(function()))
        await_autograds_thread()
        return Footprint(peak, requested_bytes() - before)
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
