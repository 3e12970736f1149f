"""What the runner needs of a workload, and the helpers that all workloads share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Function = Callable[..., Any]
Step = Callable[[], tuple[Tensor, ...]]  # returns the loss, then the gradients

IGNORE_INDEX = -100
DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Contender:
    """One way to compute a workload. The first word of its name is its library."""

    name: str
    load: Callable[[], Function]  # imports the library, so a missing one fails only here
    overridden_op: str | None = None  # run with the override on, which must serve this aten op
    checked: bool = True  # false for a floor, which computes no loss
    may_fall_back: bool = False  # whether the override may leave the call to stock


@dataclass(frozen=True)
class Expected:
    """The float64 value of one output of a step, or of the part of it that `select` takes."""

    value: Tensor
    select: Callable[[Tensor], Tensor] = lambda output: output


class Workload(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    def describe(self) -> str: ...

    def contenders(self) -> list[Contender]: ...

    def step(self, function: Function, device: torch.device) -> Step:
        """Bind a contender's function to new inputs, which hold the same values every time."""

    def expected(self, device: torch.device) -> list[Expected]:
        """The outputs of a step's first call."""

    def floor_bytes(self) -> int | None:
        """The memory traffic that no implementation can avoid, where that is the limit."""


def compiled(function: Function) -> Contender:
    def load() -> Function:
        torch.compiler.reset()  # earlier shapes must not count towards the recompile limit
        # Launch shapes are tuned anew: cached ones may have been chosen on a busy GPU.
        options: dict[str, Any] = {"autotune_local_cache": False}
        return torch.compile(
            lambda *inputs: function(*inputs), fullgraph=True, dynamic=False, options=options
        )

    return Contender("compile", load)


def seeded(device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(0)


def normal(
    shape: tuple[int, ...], deviation: float, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    values = torch.empty(shape, dtype=dtype, device=generator.device)
    return values.normal_(std=deviation, generator=generator)


def class_indices(
    shape: tuple[int, ...], classes: int, generator: torch.Generator, ignored: int = 0
) -> Tensor:
    """Uniform targets, of which exactly `ignored`, at random places, are ignored."""
    device = generator.device
    target = torch.randint(classes, shape, device=device, generator=generator)
    if ignored:
        places = torch.randperm(target.numel(), device=device, generator=generator)
        target.view(-1)[places[:ignored]] = IGNORE_INDEX
    return target


def spread(total: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` evenly spaced indices below `total`, with the first and the last."""
    count = min(count, total)
    return torch.arange(count, device=device) * (total - 1) // max(count - 1, 1)
