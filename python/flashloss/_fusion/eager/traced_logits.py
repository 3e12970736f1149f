"""Deferred logits under Dynamo: the result of `F.linear`, which the compiler drops if unused."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch.compiler import graph_being_traced, last_traced_node, writes_traced_to
from ..rules.formula import Formula
from ..rules.steps import Step
from .deferred_logits import (
    METHOD_GETTERS,
    OTHER_USE,
    WATCHES_GRADIENT,
    DeferredLogits,
    HeadCall,
    formula_of,
)


class _TracedHead:
    """Where Dynamo met a head. Its weight is too large to copy, so the trace watches for writes."""

    def __init__(self, weight: Tensor) -> None:
        self.graph = graph_being_traced()
        weight.detach()  # a node that shares the weight's count of writes
        self.weight_node = last_traced_node()
        self.writes = writes_traced_to(self.weight_node)

    def can_run_here(self) -> bool:
        return (
            torch.compiler.is_dynamo_compiling()
            and self.graph == graph_being_traced()
            and self.writes == writes_traced_to(self.weight_node)
        )


class TracedLogits(DeferredLogits):
    """The compiled form: an alias of `plain`."""

    plain: Tensor
    head: _TracedHead

    @staticmethod
    def of_linear(
        call: HeadCall, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> "TracedLogits":
        formula = formula_of(hidden, weight, bias)
        plain = F.linear(hidden, weight, bias)
        return TracedLogits._adopt(plain, call, formula, _TracedHead(weight))

    @staticmethod
    def _adopt(
        plain: Tensor, call: HeadCall, formula: Formula, head: _TracedHead
    ) -> "TracedLogits":
        logits = plain.as_subclass(TracedLogits)
        logits.plain, logits.call, logits.formula, logits.head = plain, call, formula, head
        return logits

    def _is_as_made(self) -> bool:
        return self.head.can_run_here()

    def _fold(
        self, step: Step, formula: Formula, function: Any, arguments: Any, keywords: Any
    ) -> Tensor:
        operands = [self.plain if each is self else each for each in arguments]
        named = {name: self.plain if each is self else each for name, each in keywords.items()}
        return TracedLogits._adopt(function(*operands, **named), self.call, formula, self.head)

    def _use_in(self, function: Any) -> Tensor:
        name = METHOD_GETTERS.get(function) or getattr(function, "__name__", "")
        if self.call.gave_loss and name in WATCHES_GRADIENT:
            raise RuntimeError(
                "fuse_head cannot compile a model that watches the logits' gradient after taking "
                "their loss. Register the hook before the loss"
            )
        # Dynamo itself looks into the logits that one graph hands to the next after their loss.
        if torch.compiler.is_dynamo_compiling() or not self.call.gave_loss:
            self.call.use(OTHER_USE)
        return self.plain

    def _as_plain(self) -> Tensor:
        return self.plain
