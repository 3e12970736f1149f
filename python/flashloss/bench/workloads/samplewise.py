"""The step and the exact result of any loss that is a sum over the first dimension."""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from .base import DTYPE_NAMES, Expected, Function, Step
from .tensors import seeded, spread

_ELEMENTS_PER_CHUNK = 2**26  # bounds the memory of the float64 loss
_GRADIENT_ELEMENTS_CHECKED = 2**23


@dataclass(frozen=True)
class SamplewiseLoss(ABC):
    shape: tuple[int, ...]
    dtype: torch.dtype
    backward: bool = True
    reduction: Literal["mean", "sum", "none"] = "mean"
    upstream: tuple[float, ...] = ()  # one value a step, in a cycle; else autograd's implicit 1

    title: ClassVar[str]

    @abstractmethod
    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The input and the target."""

    @abstractmethod
    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        """The unreduced loss of some rows, from a float64 input."""

    @abstractmethod
    def divisor(self) -> int:
        """What the mean divides by."""

    def remarks(self) -> list[str]:
        """What sets this workload apart, beyond its shape and dtype."""
        return []

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def describe(self) -> str:
        shape = " x ".join(map(str, self.shape))
        parts = [f"{self.title} {shape} {DTYPE_NAMES[self.dtype]}", *self.remarks()]
        if self.reduction != "mean":
            parts.append(f"reduction {self.reduction}")
        if len(self.upstream) == 1:
            parts.append(f"upstream {self.upstream[0]:g}")
        elif self.upstream:
            parts.append("changing upstream")
        if not self.backward:
            parts.append("forward only")
        return ", ".join(parts)

    def step(self, function: Function, device: torch.device) -> Step:
        input, target = self.inputs(seeded(device))
        if not self.backward:
            return lambda: (function(input, target),)
        input.requires_grad_()
        upstreams = itertools.cycle(self._upstreams(device) or [None])

        def forward_and_backward() -> tuple[Tensor, ...]:
            loss = function(input, target)
            return loss, *torch.autograd.grad(loss, input, next(upstreams))

        return forward_and_backward

    def expected(self, device: torch.device) -> list[Expected]:
        """The whole loss, and the gradient of some rows."""
        input, target = self.inputs(seeded(device))
        row_elements = input[0].numel()
        chunk = max(_ELEMENTS_PER_CHUNK // row_elements, 1)
        chunks = zip(input.split(chunk), target.split(chunk), strict=True)
        losses = torch.cat([self.exact(rows.double(), labels) for rows, labels in chunks])
        divisor = self.divisor() if self.reduction == "mean" else 1
        loss = Expected(losses if self.reduction == "none" else losses.sum() / divisor)
        if not self.backward:
            return [loss]

        picked = spread(len(input), max(_GRADIENT_ELEMENTS_CHECKED // row_elements, 2), device)
        upstream = next(iter(self._upstreams(device)), losses.new_ones(()))
        rows = input[picked].double().requires_grad_()
        weighted = self.exact(rows, target[picked]) * upstream.expand_as(losses)[picked]
        (gradient,) = torch.autograd.grad(weighted.sum() / divisor, rows)
        return [loss, Expected(gradient, lambda output: output[picked])]

    def _upstreams(self, device: torch.device) -> list[Tensor]:
        if self.reduction == "none":
            weights = torch.rand(self.shape[0], device=device, generator=seeded(device))
            return [weights.to(self.dtype)]
        return [torch.tensor(value, dtype=self.dtype, device=device) for value in self.upstream]
