"""Peak memory on either device."""

import itertools

from torch.profiler import ProfilerActivity, profile

from comparison import peak_bytes


def peak_bytes_on(device, function):
    """The most memory in tensors that a warm call holds, beyond what was held before it."""
    function()
    if device == "cuda":
        return peak_bytes(function)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        function()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
