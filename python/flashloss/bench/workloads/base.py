"""What the runner needs of a workload, and the helpers that all workloads share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

Function = Callable[..., Any]
Step = Callable[[], tuple[Tensor, ...]]  # returns the loss, then the gradients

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


def compile_anew(function: Function) -> Function:
    # Launch shapes are tuned anew: cached ones may have been chosen on a busy GPU.
    options: dict[str, Any] = {"autotune_local_cache": False}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def stock_and_compiled(function: Function) -> list[Contender]:
    def load() -> Function:
        torch.compiler.reset()  # earlier shapes must not count towards the recompile limit
        return compile_anew(lambda *inputs: function(*inputs))

    return [Contender("stock", lambda: function), Contender("compile", load)]


def loss_and_gradients(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Step:
    for leaf in leaves:
        leaf.requires_grad_()

    def step() -> tuple[Tensor, ...]:
        loss = forward()
        return loss, *torch.autograd.grad(loss, leaves)

    return step
