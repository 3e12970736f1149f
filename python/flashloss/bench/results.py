"""What a run found, and its form as JSON."""

import json
import platform
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import torch

from .case import OURS, library_of

_DISTRIBUTIONS = (
    "flashloss",
    "liger-kernel",
    "quack-kernels",
    "transformers",
    "trl",
    "unsloth-zoo",
)
_RETIRED_FIELDS = ("target", "target_bytes")  # of a case, in the files of flashloss 0.1.0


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
        try:
            # Given bytes, json finds their encoding itself, whatever the locale.
            return _read(cls, json.loads(path.read_bytes()), "")
        except ValueError as error:
            raise ValueError(
                f"{path} does not hold benchmark results: {error}. Correct it, or write it again "
                "with --json"
            ) from error

    def save(self, path: Path) -> None:
        # Written aside and renamed, so that a kill leaves the last whole file.
        unfinished = path.with_name(path.name + ".tmp")
        unfinished.write_text(json.dumps(asdict(self), indent=1) + "\n")
        unfinished.replace(path)


_NAMES = {float: "a number", int: "an integer", str: "a string", type(None): "null"}


def _read(kind: Any, value: Any, place: str) -> Any:
    """Makes a value of the annotation `kind` from the JSON at `place`."""
    origin, parts = get_origin(kind), get_args(kind)
    if is_dataclass(kind) and isinstance(value, dict):
        value = {name: each for name, each in value.items() if name not in _RETIRED_FIELDS}
        known = {each.name: each for each in fields(kind)}
        for name in value.keys() - known.keys():
            raise ValueError(f"{place}/{name} is not one of {', '.join(known)}")
        for name, each in known.items():
            if name not in value and each.default is each.default_factory is MISSING:
                raise ValueError(f"{place}/{name} is missing")
        make: Any = kind
        return make(**{n: _read(known[n].type, v, f"{place}/{n}") for n, v in value.items()})
    if origin is dict and isinstance(value, dict):
        return {name: _read(parts[1], each, f"{place}/{name}") for name, each in value.items()}
    if origin is list and isinstance(value, list):
        return [_read(parts[0], each, f"{place}/{i}") for i, each in enumerate(value)]

    if is_dataclass(kind) or origin in (dict, list):
        fits, expected = False, "a list" if origin is list else "an object"
    elif origin is Literal:
        fits, expected = value in parts, " or ".join(map(json.dumps, parts))
    else:
        types = parts or (kind,)
        if int in types and isinstance(value, float) and value.is_integer():
            value = int(value)  # JSON has one type of number.
        fits = type(value) in types or (type(value) is int and float in types)
        expected = " or ".join(_NAMES[each] for each in types)
    if not fits:
        raise ValueError(f"{place or 'it'} must be {expected}, not {json.dumps(value):.60}")
    return value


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
