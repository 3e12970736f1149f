"""What a run found, and its form as JSON."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch

from .case import OURS, library_of

_DISTRIBUTIONS = ("flashloss", "liger-kernel", "quack-kernels", "transformers", "trl")


@dataclass
class Measurement:
    status: Literal["ok", "wrong", "failed", "missing"] = "ok"
    detail: str = ""
    errors: list[float | None] = field(default_factory=list)  # of the loss, then each gradient
    seconds: float | None = None
    # Kept with each measurement, so that a merged one still has the baseline of its own run.
    baseline_seconds: float | None = None
    peak_bytes: int | None = None  # above the inputs
    total_bytes: int | None = None
    kernels: dict[str, float] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        if self.seconds is None or self.baseline_seconds is None:
            return None
        return self.seconds / self.baseline_seconds


@dataclass
class CaseResult:
    group: str
    description: str
    baseline: str
    target: float | str | None = None
    target_bytes: int | str | None = None
    tokens: int | None = None
    floor_seconds: float | None = None
    measurements: dict[str, Measurement] = field(default_factory=dict)

    def ours(self) -> dict[str, Measurement]:
        return {name: m for name, m in self.measurements.items() if library_of(name) == OURS}

    def faulty(self) -> bool:
        """Whether flashloss itself failed or was wrong."""
        return any(m.status in ("wrong", "failed") for m in self.ours().values())


@dataclass
class Results:
    device: str
    shrink: int
    versions: dict[str, str]
    cases: dict[str, CaseResult] = field(default_factory=dict)

    @classmethod
    def start(cls, device: torch.device, shrink: int) -> "Results":
        versions = {"torch": str(torch.__version__)}
        for name in _DISTRIBUTIONS:
            for distribution in metadata.distributions(name=name):
                versions.setdefault(name, distribution.version)
        return cls(device_name(device), shrink, versions)

    @classmethod
    def load(cls, path: Path) -> "Results":
        def case(fields: dict[str, Any]) -> CaseResult:
            measurements = {n: Measurement(**m) for n, m in fields.pop("measurements").items()}
            return CaseResult(**fields, measurements=measurements)

        try:
            fields = json.loads(path.read_text())
            cases = {name: case(c) for name, c in fields.pop("cases").items()}
            return cls(**fields, cases=cases)
        except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
            raise ValueError(f"{path} does not hold benchmark results: {error!r}") from error

    def save(self, path: Path) -> None:
        # Written aside and renamed, so that a kill leaves the last whole file.
        unfinished = path.with_name(path.name + ".tmp")
        unfinished.write_text(json.dumps(asdict(self), indent=1) + "\n")
        unfinished.replace(path)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def merge(runs: Sequence[Results]) -> Results:
    """Later measurements replace earlier ones of the same case and contender."""
    merged = Results(runs[0].device, runs[0].shrink, {})
    for run in runs:
        if (run.device, run.shrink) != (merged.device, merged.shrink):
            raise ValueError(
                f"cannot merge results of {run.device} at shrink {run.shrink} "
                f"with those of {merged.device} at shrink {merged.shrink}"
            )
        merged.versions |= run.versions
        for name, case in run.cases.items():
            earlier = merged.cases.get(name)
            if earlier and earlier.description == case.description:
                case = replace(case, measurements=earlier.measurements | case.measurements)
            merged.cases[name] = case
    return merged
