"""Running one case: each contender is warmed up, checked, and only then timed."""

import contextlib
import functools
import gc
import random
import re
import statistics
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

import flashloss

from . import meters
from .case import FLOOR, OURS, Case, KernelTime, WallTime, library_of
from .results import CaseResult, Measurement
from .workloads.base import Contender, Expected, Step

_WARM_UP_STEPS = 3  # flashloss guesses the upstream gradient from the last steps
# Beyond these errors a result is wrong, not just roughly rounded. The same for every contender.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float32: 1e-4}


@dataclass
class _Entry:
    """A contender while its case runs. It has a step only for as long as it can be timed."""

    contender: Contender
    device: torch.device
    measurement: Measurement = field(default_factory=Measurement)
    step: Step | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Set the override as this contender needs it, and record a failure in its place."""
        overridden = self.contender.overridden_op is not None
        try:
            with flashloss.enabled(self.device.type) if overridden else contextlib.nullcontext():
                yield
            meters.synchronize(self.device)
        except Exception as error:
            self.step = None
            absent = isinstance(error, ModuleNotFoundError) and OURS not in (error.name or "")
            self.measurement.status = "missing" if absent else "failed"
            self.measurement.detail = _one_line(error)
            if not absent:
                traceback.print_exc(limit=-4)


def run_case(
    case: Case, contenders: Sequence[Contender], device: torch.device, shrink: int = 1
) -> CaseResult:
    device = torch.device(case.device or device)
    flashloss.disable()  # FLASHLOSS_ENABLE would make "stock" ours
    entries = [_Entry(contender, device) for contender in contenders]
    # Computed in a contender's turn, since it may need a library that is missing.
    expected = functools.cache(lambda: case.workload.expected(device))

    together = isinstance(case.clock, WallTime) and case.clock.interleaved
    for batch in [entries] if together else [[entry] for entry in entries]:
        for entry in batch:
            with entry.turn():
                _prepare(entry, case, expected)
        if isinstance(case.clock, KernelTime):
            _time_kernels(batch[0], case.clock)
        elif isinstance(case.clock, WallTime):
            _time_in_rounds(batch, case.clock)
        for entry in batch:
            entry.step = None
        _collect_garbage(case)

    result = CaseResult(
        case.group,
        case.workload.describe(),
        case.baseline,
        case.tokens,
        measurements={entry.contender.name: entry.measurement for entry in entries},
    )
    if isinstance(case.clock, KernelTime) and (floor_bytes := case.workload.floor_bytes()):
        result.floor_seconds = floor_bytes / meters.copy_bytes_per_second(device, shrink)
    seconds = {name: measurement.seconds for name, measurement in result.measurements.items()}
    seconds[FLOOR] = result.floor_seconds
    for measurement in result.measurements.values():
        measurement.baseline_seconds = seconds.get(case.baseline)
    torch.cuda.empty_cache()
    return result


def run_once(case: Case, contender: Contender, device: torch.device) -> Measurement:
    """One step, neither checked nor timed, which makes the contender compile its kernels."""
    entry = _Entry(contender, device)
    with entry.turn():
        case.workload.step(contender.load(), device)()
    torch.cuda.empty_cache()
    return entry.measurement


def choose_contenders(case: Case, libraries: Sequence[str]) -> list[Contender]:
    """The case's contenders from these libraries, and its baseline if there are any."""
    wanted = set(libraries) & set(case.libraries)
    contenders = case.workload.contenders()
    if not any(library_of(contender.name) in wanted for contender in contenders):
        return []
    return [c for c in contenders if library_of(c.name) in wanted or c.name == case.baseline]


def _prepare(entry: _Entry, case: Case, expected: Callable[[], list[Expected]]) -> None:
    function = entry.contender.load()
    exact_outputs = expected() if entry.contender.checked else None
    meters.wall_seconds(case.workload.step(function, entry.device), _WARM_UP_STEPS, entry.device)
    _collect_garbage(case)

    # The check sees the warm path that is timed, on new inputs: some contenders overwrite theirs.
    step = case.workload.step(function, entry.device)
    flashloss.reset_stats()
    if exact_outputs is not None:
        _check(entry.measurement, step, exact_outputs, _TOLERANCES[case.workload.dtype])
    stats = flashloss.stats()
    if entry.contender.may_fall_back:
        if not any(c["fused"] for c in stats.values()):
            entry.measurement.status = "ok"  # any error is stock's, whose own entry shows it
    elif op := entry.contender.overridden_op:
        if not stats[op]["fused"] or any(c["fallbacks"] for c in stats.values()):
            raise RuntimeError(f"the override did not serve {op}: {stats}")
    measurement = entry.measurement
    measurement.peak_bytes, measurement.total_bytes = meters.peak_bytes(step, entry.device)
    entry.step = step


def _check(measurement: Measurement, step: Step, exact: list[Expected], tolerance: float) -> None:
    measurement.errors = [
        meters.relative_error(expected.select(output), expected.value)
        for output, expected in zip(step(), exact, strict=True)
    ]
    if any(error is None or error > tolerance for error in measurement.errors):
        measurement.status = "wrong"
        errors = ", ".join("not finite" if e is None else f"{e:.1e}" for e in measurement.errors)
        measurement.detail = f"relative errors of loss and gradients: {errors}"


def _time_kernels(entry: _Entry, clock: KernelTime) -> None:
    if entry.step:
        with entry.turn():
            seconds, kernels = meters.kernel_seconds(entry.step, clock.steps, entry.device)
            entry.measurement.seconds = seconds
            if library_of(entry.contender.name) == OURS:
                entry.measurement.kernels = kernels


def _time_in_rounds(entries: list[_Entry], clock: WallTime) -> None:
    samples: dict[str, list[float]] = {entry.contender.name: [] for entry in entries}
    shuffled = random.Random(0).sample
    for _ in range(clock.rounds):
        # Whoever follows a contender that draws little power finds a cooler, faster card.
        for entry in shuffled(entries, len(entries)):
            if entry.step:
                with entry.turn():
                    seconds = meters.wall_seconds(entry.step, clock.steps, entry.device)
                    samples[entry.contender.name].append(seconds)
    for entry in entries:
        if entry.step:
            entry.measurement.seconds = statistics.median(samples[entry.contender.name])


def _one_line(error: Exception) -> str:
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", f"{type(error).__name__}: {error}")
    return " ".join(uncoloured.split())[:240]


def _collect_garbage(case: Case) -> None:
    # A patched model refers to itself, and would stay to count towards the next one's memory.
    if isinstance(case.clock, WallTime) and not case.clock.interleaved:
        gc.collect()
