"""Runs a head's own `forward`, with another function in the place of its last linear layers.

That serves a head which is more than an `nn.Linear`, such as one with an adapter, a cast or a
`device_map` hook, without knowing its library.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._torch.eager import stock_linear
from ..rules.calls import bind

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def widest_linear(head: nn.Module) -> nn.Linear | None:
    """The layer whose outputs are the classes."""
    if isinstance(head, nn.Linear):
        return head
    widest = None
    for each in head.modules():
        if isinstance(each, nn.Linear) and (
            widest is None or each.out_features > widest.out_features
        ):
            widest = each
    return widest


class _Replacing(TorchFunctionMode):
    def __init__(self, classes: int, linear: Linear) -> None:
        super().__init__()
        self.classes, self.linear = classes, linear

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is stock_linear:
            operands = bind(arguments, keywords, {"weight": None, "bias": None})
            if operands and operands[1].ndim == 2 and operands[1].shape[0] == self.classes:
                return self.linear(*operands)
        return function(*arguments, **keywords)


def run_with(linear: Linear, classes: int, forward: Callable[[], Any]) -> Any:
    # DeepSpeed puts a custom Function in the place of `F.linear`, which no mode would see.
    replaced = F.linear
    if replaced is not stock_linear and not torch.compiler.is_compiling():
        F.linear = stock_linear
        try:
            return run_with(linear, classes, forward)
        finally:
            F.linear = replaced
    with _Replacing(classes, linear):
        return forward()
