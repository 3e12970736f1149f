"""Measuring a step: its error, its time on the device or on the wall, and its memory."""

import functools
import math
import time
from collections import defaultdict

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from .workloads.base import Step

_COPY_BYTES = 2**31
_TRACE_ATTEMPTS = 3
_TRACE_MARGIN_SECONDS = 0.002


def relative_error(actual: Tensor, exact: Tensor) -> float | None:
    """The worst row's summed error over its summed magnitude; None if that is not finite.

    Sums of magnitudes give the many tiny entries of a gradient their due beside the target's.
    A row smaller than the average, such as an ignored one, is measured against the average.
    """
    if actual.shape != exact.shape:
        raise ValueError(f"expected shape {tuple(exact.shape)}, got {tuple(actual.shape)}")
    rows = len(exact) if exact.dim() else 1
    errors = (actual.detach() - exact).abs().reshape(rows, -1).sum(1)
    magnitudes = exact.abs().reshape(rows, -1).sum(1)
    worst = (errors / magnitudes.maximum(magnitudes.mean())).max().item()
    return worst if math.isfinite(worst) else None


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def wall_seconds(step: Step, steps: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / steps


def kernel_seconds(step: Step, steps: int, device: torch.device) -> tuple[float, dict[str, float]]:
    """The time per step for which any kernel or copy ran, and each one's own time per step.

    On the CPU, operators stand in for kernels.
    """
    # The profiler sometimes loses events. In a whole trace, each step has the same ones.
    spans: list[tuple[float, float, str]] = []
    for _ in range(_TRACE_ATTEMPTS):
        spans = max(spans, _trace(step, steps, device), key=len)
        if spans and len(spans) % steps == 0:
            break
    if not spans:
        raise RuntimeError("the profiler recorded no kernel")

    busy, busy_until = 0.0, -math.inf
    by_name: dict[str, float] = defaultdict(float)
    for start, end, name in sorted(spans):
        busy += max(end - max(start, busy_until), 0.0)  # overlapping kernels count once
        busy_until = max(busy_until, end)
        by_name[name] += (end - start) / steps
    return busy / steps, dict(by_name)


def _trace(step: Step, steps: int, device: torch.device) -> list[tuple[float, float, str]]:
    kind = device.type.upper()
    synchronize(device)
    with profile(activities=[getattr(ProfilerActivity, kind)], acc_events=True) as profiler:
        # Events are dropped if the device's clock puts them just outside the host's window.
        time.sleep(_TRACE_MARGIN_SECONDS)
        wall_seconds(step, steps, device)
        time.sleep(_TRACE_MARGIN_SECONDS)
    return [
        (event.time_range.start * 1e-6, event.time_range.end * 1e-6, event.name)
        for event in profiler.events()
        if event.device_type == getattr(DeviceType, kind) and not event.is_user_annotation
    ]


@functools.cache
def copy_bytes_per_second(device: torch.device, shrink: int) -> float:
    """Bytes read plus bytes written in a second, by a copy far larger than any cache."""
    source = torch.randn(max(_COPY_BYTES // shrink // 4, 1), device=device)
    destination = source.clone()

    def copy() -> tuple[Tensor, ...]:
        return (destination.copy_(source),)

    wall_seconds(copy, 10, device)
    return 2 * source.nbytes / kernel_seconds(copy, 10, device)[0]


def peak_bytes(step: Step, device: torch.device) -> tuple[int, int] | tuple[None, None]:
    """A step's peak above what was allocated before it, and in all. Only CUDA keeps count."""
    if device.type != "cuda":
        return None, None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    peak = torch.cuda.max_memory_allocated()
    return peak - before, peak
