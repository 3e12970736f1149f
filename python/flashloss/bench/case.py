"""A case: a workload, and how it is timed."""

from dataclasses import dataclass

from .workloads.base import Workload

FLOOR = "floor"
OURS = "flashloss"
PEERS = ("compile", "liger", "trl", "quack", "unsloth")
LIBRARIES = ("stock", *PEERS, OURS)
# Importing it patches torch, transformers and TRL for the whole process.
ONLY_WHEN_NAMED = ("unsloth",)


def library_of(contender: str) -> str:
    return contender.split()[0]


@dataclass(frozen=True)
class KernelTime:
    """The time for which the device is busy, whatever the host does in between."""

    steps: int = 10


@dataclass(frozen=True)
class WallTime:
    """The median over rounds, each a run of steps between two synchronisations."""

    steps: int
    rounds: int
    interleaved: bool = True  # contenders take turns, so that drift in the clocks hits all alike


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    workload: Workload
    clock: KernelTime | WallTime | None = KernelTime()  # None: only check the result
    baseline: str = FLOOR  # times are divided by the memory floor, or by this contender's
    libraries: tuple[str, ...] = LIBRARIES
    device: str | None = None  # where it runs, if not on the device of the run
    tokens: int | None = None  # per step, where throughput is reported
