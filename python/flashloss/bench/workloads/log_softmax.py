"""`log_softmax` by itself, with or without its backward."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .base import DTYPE_NAMES, Contender, Expected, Function, Step, stock_and_compiled
from .tensors import LOGIT_DEVIATION, normal, seeded, spread

_LINES_CHECKED = 64


@dataclass(frozen=True)
class LogSoftmax:
    """Of a matrix, along `dim`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    backward: bool = True
    dim: int = 1

    def describe(self) -> str:
        shape = " x ".join(map(str, self.shape))
        notes = [f"log_softmax {shape} {DTYPE_NAMES[self.dtype]}"]
        notes += ["dim 0"] * (self.dim == 0) + ["forward only"] * (not self.backward)
        return ", ".join(notes)

    def floor_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize * (5 if self.backward else 2)

    def contenders(self) -> list[Contender]:
        stock = partial(torch.log_softmax, dim=self.dim)
        return [
            *stock_and_compiled(stock),
            Contender("flashloss", lambda: stock, "_log_softmax", may_fall_back=True),
            # It shows whether the override leaves the right shapes to stock.
            Contender("flashloss everywhere", lambda: self._everywhere, "_log_softmax"),
        ]

    def step(self, function: Function, device: torch.device) -> Step:
        input, upstream = self._inputs(device)
        if function == self._everywhere:
            return partial(function, input, upstream)
        return partial(self._run, function, input, upstream)

    def expected(self, device: torch.device) -> list[Expected]:
        across = 1 - self.dim
        lines = spread(self.shape[across], _LINES_CHECKED, device)
        select = partial(torch.index_select, dim=across, index=lines)
        input, upstream = (select(each).double() for each in self._inputs(device))
        output = input - input.logsumexp(self.dim, keepdim=True)
        # The backward starts from the rounded output, in any library.
        chances = output.to(self.dtype).double().exp()
        gradient = upstream - chances * upstream.sum(self.dim, keepdim=True)
        return [Expected(output, select), Expected(gradient, select)][: 1 + self.backward]

    def _inputs(self, device: torch.device) -> tuple[Tensor, Tensor]:
        generator = seeded(device)
        input = normal(self.shape, LOGIT_DEVIATION, self.dtype, generator)
        return input, normal(self.shape, 1.0, self.dtype, generator)

    def _run(self, function: Function, input: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
        output = function(input.requires_grad_(self.backward))
        return output, *(torch.autograd.grad(output, input, upstream) if self.backward else ())

    def _everywhere(self, input: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
        torch.ops.flashloss._set_setting("every_log_softmax", 1)
        try:
            return self._run(partial(torch.log_softmax, dim=self.dim), input, upstream)
        finally:
            torch.ops.flashloss._set_setting("every_log_softmax", 0)
