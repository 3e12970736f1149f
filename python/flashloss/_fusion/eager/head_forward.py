"""The `forward` of a fused head, which returns deferred logits while it is told to."""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..._runtime.devices import device_obstacle
from ..._torch import eager
from ..._torch.compiler import forbids_graph_breaks, is_exporting, knows_dynamo
from ..._torch.eager import next_node_number, outside_dynamo, running_node_number, stock_linear
from . import reasons
from .deferred_logits import PLAIN_TYPES, DeferredLogits
from .head_call import HeadHistory, is_capturing
from .lazy_call import LazyCall
from .lazy_logits import LazyLogits
from .linear_layers import Linear, run_with, widest_linear
from .model_forward import REPLICA
from .reasons import Reason
from .traced_logits import TracedCall, TracedLogits

Mode = Literal["idle", "eager", "traced"]
ALWAYS = "_fuse_head_always"
"""A head with this attribute defers in every call, and needs no model to tell it."""

# With fewer logits, a step is bound by the host, where the head's many launches cost more than the
# passes that it saves.
FEWEST_AUTOMATIC_LOGITS = 2**28


class HeadForward:
    """A head's `forward`, which can be told to defer.

    `fuse_head` leaves one object on the head for good: torch.compile misses a `forward` that
    appears within a graph, and compiles again for each new one.
    """

    def __init__(
        self, head: nn.Module, patched: Callable[..., Any] | None, history: HeadHistory
    ) -> None:
        self.head = weakref.ref(head)  # A cycle would keep the weight until a garbage collection.
        self.patched, self.history = patched, history
        self.mode: Mode = "idle"
        self.wants_metrics = False
        self.drops_logits = False
        """The model returns None for them, so they do not outlive a CUDA graph's capture."""
        self.is_awaited = False
        # For recent fused calls, the range of the sequence numbers of their autograd nodes.
        self.fused_nodes: deque[range] = deque(maxlen=1024)
        self.first_node = 0

    def __getstate__(self) -> dict[str, Any]:
        return {"head": self.head(), "patched": self.patched, "name": self.history.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        history = HeadHistory(state.get("name", "the head"))
        HeadForward.__init__(self, state["head"], state.get("patched"), history)

    def start(self, mode: Mode, wants_metrics: bool = False, drops_logits: bool = False) -> None:
        self.mode, self.wants_metrics, self.drops_logits = mode, wants_metrics, drops_logits
        self.is_awaited = mode == "eager"
        if mode == "eager":
            self._note_first_node()

    def stop(self) -> None:
        if self.mode == "eager":
            self._remember_nodes()
        self.mode, self.is_awaited = "idle", False

    @outside_dynamo
    def _note_first_node(self) -> None:
        self.first_node = next_node_number()

    @outside_dynamo
    def _remember_nodes(self) -> None:
        self.fused_nodes.append(range(self.first_node, next_node_number()))

    def _recomputes_a_fused_call(self) -> bool:
        """Whether a checkpoint is running the head again, which must then do as it did before."""
        if torch.compiler.is_compiling() or not self.fused_nodes:
            return False
        number = running_node_number()
        return number is not None and any(number in nodes for nodes in self.fused_nodes)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        head: Any = keywords.pop(REPLICA) if REPLICA in keywords else self.head()
        is_always = ALWAYS in head.__dict__
        wants_to = self.mode != "idle" or is_always or self._recomputes_a_fused_call()
        if wants_to and not is_exporting():
            if not torch.compiler.is_dynamo_compiling():
                return self._defer_eagerly(head, arguments, keywords)
            if self.history.is_automatic or not knows_dynamo():
                self.is_awaited = False  # The rewrite of compiled code decides.
            elif self.mode == "traced" or (is_always and forbids_graph_breaks()):
                call = TracedCall(self.history, self.wants_metrics)
                linear = functools.partial(_linear, TracedLogits, call)
                return self._run_with(linear, head, arguments, keywords)
            elif not forbids_graph_breaks():  # Logits that left a graph would have to be computed.
                return self._defer_eagerly(head, arguments, keywords)
            else:
                self.is_awaited = False
                self.history.count_unfused(reasons.FULLGRAPH)
        return self._run(head, arguments, keywords)

    def _run(self, head: nn.Module, arguments: Any, keywords: Any) -> Any:
        if self.patched is None:
            return type(head).forward(head, *arguments, **keywords)
        return self.patched(*arguments, **keywords)

    def _run_with(self, linear: Linear, head: Any, arguments: Any, keywords: Any) -> Any:
        is_plain = self.patched is None and type(head).forward is nn.Linear.forward
        if is_plain and len(arguments) == 1 and not keywords:
            return linear(arguments[0], head.weight, head.bias)
        layer = widest_linear(head)
        forward = functools.partial(self._run, head, arguments, keywords)
        return forward() if layer is None else run_with(linear, layer.out_features, forward)

    @outside_dynamo
    def _defer_eagerly(self, head: nn.Module, arguments: Any, keywords: Any) -> Any:
        self.is_awaited = False
        input = next(iter((*arguments, *keywords.values())), None)
        if not isinstance(input, Tensor) or eager.is_traced(input):
            return self._run(head, arguments, keywords)
        obstacle = self._obstacle(head, input)
        if obstacle is not None:
            self.history.count_unfused(obstacle)
            return self._run(head, arguments, keywords)
        # FSDP frees a weight through an alias, as soon as its module returns.
        call = LazyCall(self.history, self.wants_metrics, not eager.belongs_to_fsdp(head))
        self.history.take_turn(call)
        linear = functools.partial(_linear, LazyLogits, call)
        output = self._run_with(linear, head, arguments, keywords)
        if not isinstance(output, DeferredLogits):
            call.use(reasons.NOT_LINEAR)
        return output

    def _obstacle(self, head: nn.Module, input: Tensor) -> Reason | None:
        if eager.moved:
            return Reason(eager.HAS_MOVED, "Install a release of flashloss that knows this torch.")
        if self.history.is_automatic:
            layer, tokens = widest_linear(head), input.shape[:-1].numel()
            if layer is None:
                return reasons.NOT_LINEAR
            if tokens < layer.in_features or tokens * layer.out_features < FEWEST_AUTOMATIC_LOGITS:
                return reasons.SMALL
            if eager.is_checkpointed():  # Its recomputation would find the head as it was.
                return reasons.CHECKPOINT
        if eager.is_transformed():
            return reasons.TRANSFORM
        if is_capturing(input.device) and not self.drops_logits:
            return reasons.CAPTURE
        return self.history.lasting_obstacles.get(torch.is_grad_enabled())


def _linear(kind: Any, call: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, as deferred logits of this kind if it can be."""
    dtype = _dtype_of_head(call, input, weight, bias)
    if dtype is None:
        return stock_linear(input, weight, bias)
    return kind.of_linear(call, input, weight, bias, dtype)


def _dtype_of_head(call: Any, input: Tensor, weight: Tensor, bias: Any) -> torch.dtype | None:
    """The dtype of the product, or None if `F.linear` has to run."""
    device, dtypes, is_valid = input.device, [], True
    for each in (input, weight) if bias is None else (input, weight, bias):
        # A subclass, such as a DTensor or a quantised weight, has a linear of its own.
        if type(each) not in PLAIN_TYPES or each.layout != torch.strided:
            call.use(reasons.SUBCLASS)
        dtypes.append(each.dtype)
        is_valid = is_valid and each.device == device
    if not call.is_used and (obstacle := device_obstacle(device)):
        call.use(reasons.of_device(obstacle))
    if torch.is_autocast_enabled(device.type) and torch.float64 not in dtypes:
        narrow = torch.get_autocast_dtype(device.type)
        dtypes = [narrow if each.is_floating_point else each for each in dtypes]
    # Stock has its own errors for the rest.
    is_valid = is_valid and not call.is_used and not input.is_nested and input.ndim > 1
    is_valid = is_valid and input.numel() > 0 and input.shape[-1] == weight.shape[-1]
    return dtypes[0] if is_valid and dtypes[0] in _FLOATS and len(set(dtypes)) == 1 else None


_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def forward_of(head: nn.Module, name: str) -> HeadForward:
    """The `HeadForward` of a head, which gets one if it has none."""
    forward = head.__dict__.get("forward")
    if isinstance(forward, HeadForward):
        if forward.head() is head:
            return forward
        name, forward = forward.history.name, forward.patched  # as DataParallel copied it
    head.forward = HeadForward(head, forward, HeadHistory(name))
    return head.forward


def remove_forward(head: nn.Module) -> None:
    forward = head.__dict__.get("forward")
    if isinstance(forward, HeadForward):
        del head.forward
        if forward.patched is not None:
            head.forward = forward.patched
