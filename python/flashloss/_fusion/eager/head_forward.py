"""The `forward` of a fused `nn.Linear`, which returns deferred logits while it is told to."""

import functools
import weakref
from collections import deque
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._torch.compiler import forbids_graph_breaks
from ..._torch.eager import (
    after_backward,
    forward_hooks,
    is_transformed,
    next_node_number,
    outside_dynamo,
    running_node_number,
)
from .deferred_logits import FULLGRAPH, HeadCall, count_unfused
from .lazy_logits import LazyLogits, end_call
from .obstacles import can_defer
from .traced_logits import TracedLogits

Mode = Literal["idle", "eager", "traced", "blocked"]


class HeadForward:
    """A linear head's `forward`, which can be told to defer.

    One object stays on the head for good: torch.compile misses a `forward` that appears within a
    graph, and compiles again for each new one.
    """

    def __init__(self, head: nn.Linear) -> None:
        self.head = weakref.ref(head)  # A cycle would keep the weight until a garbage collection.
        self.mode: Mode = "idle"
        self.wants_metrics = False
        self.is_awaited = False
        self.lasting_obstacle: str | None = None
        self.lazy_calls: list[HeadCall] = []
        self.hook_after_fsdp: RemovableHandle | None = None
        # For recent fused calls, the range of the sequence numbers of their autograd nodes.
        self.fused_nodes: deque[range] = deque(maxlen=1024)
        self.first_node = 0

    def __getstate__(self) -> dict[str, Any]:
        return {"head": self.head()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        HeadForward.__init__(self, state["head"])

    def start(self, mode: Mode, wants_metrics: bool) -> None:
        self.mode, self.wants_metrics = mode, wants_metrics
        self.is_awaited = mode == "eager"
        if mode == "eager":
            self.first_node = next_node_number()

    def stop(self) -> None:
        if self.mode == "eager":
            self._remember_nodes()
        self.mode, self.is_awaited = "idle", False

    @outside_dynamo
    def _remember_nodes(self) -> None:
        self.fused_nodes.append(range(self.first_node, next_node_number()))
        self._remove_hook()

    def _new_call(self) -> HeadCall:
        return HeadCall(self.wants_metrics, self._stop_deferring)

    def _stop_deferring(self, reason: str) -> None:
        """For what would cost time in each call, as a `fullgraph` function's compilation does."""
        self.lasting_obstacle = reason

    def _lazy_logits(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        call = self._new_call()
        if self.mode == "idle":  # A checkpoint's recomputation, which no call of the model ends.
            after_backward(functools.partial(end_call, call))
        else:
            self.lazy_calls.append(call)
        return LazyLogits.of_linear(call, input, weight, bias)

    @outside_dynamo
    def end_lazy_calls(self, has_failed: bool) -> None:
        calls, self.lazy_calls = self.lazy_calls, []
        if not has_failed:  # A traceback holds the logits, but will not read them.
            for call in calls:
                end_call(call)

    def _recomputes_a_fused_call(self) -> bool:
        """Whether a checkpoint is running the head again, which must then do as it did before."""
        if torch.compiler.is_compiling() or not self.fused_nodes:
            return False
        number = running_node_number()
        return number is not None and any(number in nodes for nodes in self.fused_nodes)

    def __call__(self, input: Tensor) -> Tensor:
        head: Any = self.head()
        if self.mode == "eager" and torch.compiler.is_dynamo_compiling() and forbids_graph_breaks():
            self.is_awaited = False
            count_unfused(FULLGRAPH)
        elif self.mode == "eager" or self._recomputes_a_fused_call():
            return self._defer_eagerly(head, input)
        if self.mode == "traced" and torch.compiler.is_dynamo_compiling():
            if can_defer(input, head.weight):
                return TracedLogits.of_linear(self._new_call(), input, head.weight, head.bias)
        elif self.mode == "traced":
            return self._defer_eagerly(head, input)
        logits = type(head).forward(head, input)
        if self.mode == "idle" and head.training and logits.requires_grad:
            if not torch.compiler.is_compiling() and head.forward is self:
                logits.register_hook(_count_training_without_labels)
        return logits

    # Where the model is not one graph, logits that left a graph would have to be computed.
    @outside_dynamo
    def _defer_eagerly(self, head: nn.Linear, input: Tensor) -> Tensor:
        self.is_awaited = False
        weight, bias = head.weight, head.bias
        if not can_defer(input, weight):
            return F.linear(input, weight, bias)
        if is_transformed():
            count_unfused("a torch.func transform or forward-mode differentiation is active")
            return F.linear(input, weight, bias)
        if not forward_hooks(head):  # any but FSDP's would have been an obstacle
            return self._lazy_logits(input, weight, bias)
        # When this head returns, FSDP may free its parameters, and prepares the backward by hooking
        # the tensors returned. So we keep copies, and show it the hidden states as the output.
        copies = input.dtype, weight.clone(), None if bias is None else bias.clone()
        hook = functools.partial(self._defer_after_fsdp, *copies)
        self.hook_after_fsdp = head.register_forward_hook(hook)
        return input.clone()

    @outside_dynamo
    def _defer_after_fsdp(
        self, dtype: torch.dtype, weight: Tensor, bias: Tensor | None, *call: Any
    ) -> Tensor:
        self._remove_hook()
        _, _, output = call
        logits = self._lazy_logits(output.to(dtype), weight, bias)
        return logits if output.dtype == dtype else logits.to(output.dtype)  # FSDP's output_dtype

    def _remove_hook(self) -> None:
        if self.hook_after_fsdp is not None:
            self.hook_after_fsdp.remove()
            self.hook_after_fsdp = None


def forward_of(head: Any) -> HeadForward | None:
    """The `HeadForward` of a head that runs `nn.Linear.forward`, which gets one if it has none."""
    forward = head.__dict__.get("forward")
    if isinstance(forward, HeadForward) and forward.head() is head:
        return forward
    # A DataParallel replica starts with the original's.
    is_patched = forward is not None and not isinstance(forward, HeadForward)
    if is_patched or type(head).forward is not nn.Linear.forward:
        return None
    head.forward = HeadForward(head)
    return head.forward


def _count_training_without_labels(gradient: Tensor) -> None:
    count_unfused("the head is trained outside a call of the model with the keyword labels")
