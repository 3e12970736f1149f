"""Deferred logits under Dynamo: the result of `F.linear`, which the compiler drops if unused."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.stats import count_for_head
from ..._torch.compiler import (
    current_trace,
    graph_being_traced,
    last_traced_node,
    runs_while_tracing,
    writes_traced_to,
)
from ..._torch.eager import stock_linear, tree_map_only, without_subclass_functions
from ..rules.steps import Select
from .deferred_logits import METHOD_GETTERS, WATCHES_GRADIENT, DeferredLogits, name_of
from .form import Form, Operands
from .head_call import HeadCall, HeadHistory
from .held_weight import READS_NO_VALUES
from .reasons import ITERATED, RETURNED, needed_by


class _TracedWeight:
    """It is too large to copy, so the trace watches for writes."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        weight.detach()  # a node that shares the weight's count of writes
        self.node = last_traced_node()
        self.writes = writes_traced_to(self.node)
        self.tensor = weight[...].to(dtype)

    def get(self) -> Tensor:
        return self.tensor


class TracedCall(HeadCall):
    def __init__(self, history: HeadHistory, wants_metrics: bool) -> None:
        super().__init__(history, wants_metrics)
        self.graph = graph_being_traced()
        self.weights: list[_TracedWeight] = []
        self.writes = 0
        """To any of the logits, since a trace cannot tell which are views of which."""
        self.expects_statistics = not self.grad_mode  # With a backward they would cost a GEMM.

    def can_run_here(self) -> bool:
        return (
            torch.compiler.is_dynamo_compiling()
            and self.graph == graph_being_traced()
            and not _has_strays()  # A write through one of them would go unseen.
            and all(each.writes == writes_traced_to(each.node) for each in self.weights)
        )


class TracedLogits(DeferredLogits):
    """The compiled form: an alias of `plain`."""

    call: TracedCall
    plain: Tensor
    writes: int

    @staticmethod
    def of_linear(
        call: TracedCall, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> "TracedLogits":
        call.weights.append(_TracedWeight(weight, dtype))
        form = Form.of(Operands(hidden, call.weights[-1], bias))
        return _as_logits(stock_linear(hidden, weight, bias), call, form)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        given: list[Tensor] = []
        tree_map_only(TracedLogits, lambda each: given.append(each), (arguments, keywords))
        if not all(hasattr(each, "call") for each in given):
            return _call_on_strays(function, arguments, keywords or {})
        if function in READS_NO_VALUES:  # Under a mode, Dynamo would send the call here again.
            return function(arguments[0].plain, *arguments[1:], **keywords or {})
        return DeferredLogits.__torch_function__(function, types, arguments, keywords)

    def _is_as_made(self) -> bool:
        return self.call.can_run_here() and self.writes == self.call.writes

    def _put_off(self, function: Any, arguments: Any, keywords: Any, writes: bool) -> Any:
        def plain(value: Any) -> Any:
            return value.plain if isinstance(value, TracedLogits) else value

        named = {name: plain(each) for name, each in keywords.items()}
        result = function(*map(plain, arguments), **named)
        self.call.writes += writes
        return self if writes else result

    def _adopt(self, result: Tensor, form: Form, step: Any) -> Tensor:
        if result is not self:
            return _as_logits(result, self.call, form)
        self.form, self.writes = form, self.call.writes
        return self

    def _selection(self, step: Select) -> Any:
        return step.operand.clone()

    def _use_in(self, function: Any) -> Tensor:
        name = name_of(function)
        if self.call.gave_result and name in WATCHES_GRADIENT:
            raise RuntimeError(
                "fuse_head cannot compile a model that watches the logits' gradient after taking "
                "their loss. Register the hook before the loss"
            )
        # Dynamo itself looks into the logits that one graph hands to the next after their loss.
        if torch.compiler.is_dynamo_compiling() or not self.call.gave_result:
            self.call.use(needed_by(name))
        return self.plain

    def _as_output(self) -> Tensor:
        self.call.use(RETURNED)
        return self.plain


def _call_on_strays(function: Any, arguments: Any, keywords: Any) -> Any:
    """Newer releases of Dynamo iterate over logits without asking, and copy only their class."""

    def plain(logits: TracedLogits) -> Tensor:
        return logits._use_in(function) if hasattr(logits, "call") else logits

    if torch.compiler.is_dynamo_compiling():
        _note_strays()
    with without_subclass_functions():
        arguments, keywords = tree_map_only(TracedLogits, plain, (arguments, keywords))
        if function in METHOD_GETTERS:
            return getattr(arguments[0], METHOD_GETTERS[function])
        return function(*arguments, **keywords)


@runs_while_tracing
def _note_strays() -> None:
    if not _has_strays():
        current_trace().has_stray_logits = True
        count_for_head("a compiled head", *ITERATED, warns=True)


@runs_while_tracing
def _has_strays() -> bool:
    return hasattr(current_trace(), "has_stray_logits")


def _as_logits(plain: Tensor, call: TracedCall, form: Form) -> TracedLogits:
    logits = plain.as_subclass(TracedLogits)
    logits.plain, logits.call, logits.form, logits.writes = plain, call, form, call.writes
    return logits
