"""Makes a model's head return `DeferredLogits` for the length of a training call.

The head is examined at each call, so it can be resized, wrapped, sharded or copied at any time.
A call is opened both by hooks and by a wrapper of `forward`, because callers skip each: peft before
0.21 calls `forward` directly, and TRL replaces it.

Pickled models name `Options`, `_HeadForward`, `_ModelForward` and the two hooks.
"""

import functools
import inspect
import weakref
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._fusion.eager.deferred_logits import (
    FULLGRAPH,
    DeferredLogits,
    HeadCall,
    LazyLogits,
    TracedLogits,
    count_unfused,
    settle,
)
from .._fusion.eager.token_metrics import TokenMetrics, with_metrics
from .._runtime.devices import device_obstacle
from .._runtime.stats import count_fallback
from .._torch.compiler import forbids_graph_breaks, knows_dynamo, only_inlined
from .._torch.eager import (
    HAS_MOVED,
    after_backward,
    current_autograd_node,
    is_transformed,
    moved,
    next_node_number,
    outside_dynamo,
)

_REPLICA = "_fuse_head_replica"
"""The keyword that tells a `_ModelForward` to run a copy of its model."""

_Mode = Literal["idle", "eager", "traced", "blocked"]


class Options(NamedTuple):
    """The keywords of `fuse_head`."""

    fuse_evaluation: bool = False
    token_metrics: bool = False


def _options(model: Any) -> Options:
    return getattr(model, "_fuse_head_options", _DEFAULT_OPTIONS)


_DEFAULT_OPTIONS = Options()


def install(model: Any, options: Options) -> None:
    if _before_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        # First in line, so that other hooks, FSDP's among them, see only plain tensors.
        model.register_forward_hook(_after_forward, prepend=True, always_call=True)
    if "_fuse_head_options" not in model.__dict__ or "forward" not in model.__dict__:
        model.forward = _ModelForward(model, model.__dict__.get("forward"))
    head = model.get_output_embeddings()
    path = next(name for name, module in model.named_modules() if module is head)
    model._fuse_head_path = tuple(path.split(".")[:-1])
    model._fuse_head_options = options
    model._fuse_head_is_open = False
    _head_forward(_linear_of(model))


class _HeadForward:
    """A linear head's `forward`, which can be told to defer.

    One object stays on the head for good: torch.compile misses a `forward` that appears within a
    graph, and compiles again for each new one.
    """

    def __init__(self, head: nn.Linear) -> None:
        self.head = weakref.ref(head)  # A cycle would keep the weight until a garbage collection.
        self.mode: _Mode = "idle"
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
        _HeadForward.__init__(self, state["head"])

    def start(self, mode: _Mode, wants_metrics: bool) -> None:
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
            after_backward(call.end)
        else:
            self.lazy_calls.append(call)
        return LazyLogits.of_linear(call, input, weight, bias)

    @outside_dynamo
    def end_lazy_calls(self, has_failed: bool) -> None:
        calls, self.lazy_calls = self.lazy_calls, []
        if not has_failed:  # A traceback holds the logits, but will not read them.
            for call in calls:
                call.end()

    def _recomputes_a_fused_call(self) -> bool:
        """Whether a checkpoint is running the head again, which must then do as it did before."""
        if torch.compiler.is_compiling() or not self.fused_nodes:
            return False
        node = current_autograd_node()
        return node is not None and any(node._sequence_nr() in nodes for nodes in self.fused_nodes)

    def __call__(self, input: Tensor) -> Tensor:
        head: Any = self.head()
        if self.mode == "eager" and torch.compiler.is_dynamo_compiling() and forbids_graph_breaks():
            self.is_awaited = False
            count_unfused(FULLGRAPH)
        elif self.mode == "eager" or self._recomputes_a_fused_call():
            return self._defer_eagerly(head, input)
        if self.mode == "traced" and torch.compiler.is_dynamo_compiling():
            if _can_defer(input, head.weight):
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
        if not _can_defer(input, weight):
            return F.linear(input, weight, bias)
        if is_transformed():
            count_unfused("a torch.func transform or forward-mode differentiation is active")
            return F.linear(input, weight, bias)
        if not head._forward_hooks:  # any but FSDP's would have been an obstacle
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


def _can_defer(input: Tensor, weight: Tensor) -> bool:
    obstacle = device_obstacle(input.device)
    # A subclass, such as a DTensor or a quantised weight, has a linear of its own.
    if type(input) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
        count_unfused("the head's input or weight is a tensor subclass")
        return False
    if obstacle is not None:
        count_fallback("fuse_head", obstacle, f"fuse_head computes the whole logits: {obstacle}")
    return obstacle is None


def _count_training_without_labels(gradient: Tensor) -> None:
    count_unfused("the head is trained outside a call of the model with the keyword labels")


def _linear_of(model: Any) -> Any:
    """The module that computes the logits. peft's `modules_to_save` trains a copy of the head."""
    head = model.get_output_embeddings()
    if "modules_to_save" not in head._modules:
        return head
    names = [] if head.disable_adapters else head.active_adapters
    if names and all(name in head.modules_to_save for name in names):
        return head.modules_to_save[names[0]]
    return head.original_module


def _head_forward(head: Any) -> _HeadForward | None:
    """The `_HeadForward` of a head that runs `nn.Linear.forward`, which gets one if it has none."""
    forward = head.__dict__.get("forward")
    if isinstance(forward, _HeadForward) and forward.head() is head:
        return forward
    # A DataParallel replica starts with the original's.
    is_patched = forward is not None and not isinstance(forward, _HeadForward)
    if is_patched or type(head).forward is not nn.Linear.forward:
        return None
    head.forward = _HeadForward(head)
    return head.forward


def _is_from_fsdp(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")


def _obstacle(model: Any, head: Any) -> str | None:
    """Why this linear head must really run, if it must."""
    if moved or (torch.compiler.is_compiling() and not knows_dynamo()):
        return HAS_MOVED
    everywhere = nn.modules.module
    if (
        not all(_is_from_fsdp(hook) for hook in head._forward_hooks.values())
        or head._backward_hooks
        or head._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    ):
        return "a hook waits for the head's output or its gradient"
    holders = [model]
    for name in model.__dict__.get("_fuse_head_path", ()):
        holders.append(getattr(holders[-1], name))
    if model.get_output_embeddings() is not head:
        holders.append(model.get_output_embeddings())
    for holder in holders[1:]:
        if any(hook is not _after_forward for hook in holder._forward_hooks.values()):
            return "a module around the head has a hook, which may free the head's weight"
    return None


def _open(model: Any, keywords: dict[str, Any]) -> None:
    """Starts a call of the model, or starts it anew closer to the model's own `forward`."""
    head = _linear_of(model)
    forward = _head_forward(head)
    options = _options(model)
    is_training = model.training and torch.is_grad_enabled()
    if keywords.get("labels") is None or not (is_training or options.fuse_evaluation):
        return
    obstacle: str | None
    if forward is None:
        obstacle = f"the head, a {type(head).__name__}, does not run torch.nn.Linear's forward"
    else:
        obstacle = forward.lasting_obstacle or _obstacle(model, head)
    is_counted = _is_open(model) and (forward is None or forward.mode == "blocked")
    if obstacle is not None and not is_counted:
        count_unfused(obstacle)
    model._fuse_head_is_open = True
    if forward is not None:
        mode: _Mode = "traced" if torch.compiler.is_compiling() else "eager"
        forward.start("blocked" if obstacle else mode, options.token_metrics)


def _is_open(model: Any) -> bool:
    return getattr(model, "_fuse_head_is_open", False)


def _close(model: Any, outputs: list[Any]) -> Any:
    """Ends the call, if one is open, and returns its output.

    That comes in a list, and is taken out, so that the caller does not count as holding its
    logits. The output of a call that failed is None.
    """
    output = outputs.pop()
    if not _is_open(model):
        return output
    model._fuse_head_is_open = False
    forward = _head_forward(_linear_of(model))
    if forward is not None:
        missed_the_head = forward.is_awaited and output is not None
        forward.stop()
        if missed_the_head:
            reason = "the model's forward never calls its head"
            cure = "for TRL's trainers, call flashloss.integrations.trl.enable() instead"
            count_fallback("fuse_head", reason, f"fuse_head does nothing, because {reason}; {cure}")
    metrics: list[TokenMetrics] = []
    output = _settle(output, metrics)
    if forward is not None and forward.lazy_calls:
        forward.end_lazy_calls(has_failed=output is None)
    if not _options(model).token_metrics:
        return output
    return with_metrics(output, metrics[0] if metrics else TokenMetrics())


def _settle(output: Any, metrics: list[TokenMetrics]) -> Any:
    """Settles the deferred logits in a model's output, and collects the metrics of their losses."""
    if isinstance(output, DeferredLogits):
        if output.call.metrics is not None:
            metrics.append(output.call.metrics)
        return settle(output)
    if type(output) in (tuple, list):
        return type(output)([_settle(item, metrics) for item in output])
    if isinstance(output, dict):
        for key, value in list(output.items()):
            if isinstance(value, (DeferredLogits, tuple, list, dict)):
                output[key] = _settle(value, metrics)
    return output


# For callers that Dynamo is not tracing, perhaps after a graph break. It must not trace these then.
_UNTRACED = outside_dynamo(_open), outside_dynamo(_close)
_untraced_install = outside_dynamo(install)


@only_inlined
def _before_forward(model: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    start, stop = (_open, _close) if torch.compiler.is_compiling() else _UNTRACED
    stop(model, [None])  # KeyboardInterrupt skips even a hook that is "always called"
    forward = model.__dict__.get("forward")
    if not torch.compiler.is_compiling() and "_fuse_head_options" not in model.__dict__:
        _untraced_install(model, _DEFAULT_OPTIONS)  # A pickle of flashloss 0.1.0 has only hooks.
    if not isinstance(forward, _ModelForward):
        start(model, keywords)
    elif forward.model() is not model:  # a DataParallel replica, or a shallow copy
        return arguments, keywords | {_REPLICA: model}
    return None


@only_inlined
def _after_forward(model: Any, arguments: Any, output: Any) -> Any:
    return (_close if torch.compiler.is_compiling() else _UNTRACED[1])(model, [output])


def _wrap(model_type: Any, patched: Callable[..., Any] | None) -> Callable[..., Any]:
    """The function behind a fused model's `forward`. `patched` is the one that it already had."""

    def forward(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        start, stop = (_open, _close) if torch.compiler.is_compiling() else _UNTRACED
        start(model, keywords)
        try:
            if patched is None:
                outputs = [type(model).forward(model, *arguments, **keywords)]
            else:
                outputs = [patched(*arguments, **keywords)]
        except BaseException:
            stop(model, [None])
            raise
        return stop(model, outputs)

    return functools.wraps(model_type.forward)(forward)


class _ModelForward:
    """A model's `forward`: a bound method, but for holding its model weakly and being picklable."""

    def __init__(self, model: Any, patched: Callable[..., Any] | None) -> None:
        self.model = weakref.ref(model)
        self.patched = patched
        self.__func__ = _wrap(type(model), patched)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.__self__, self.patched

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _ModelForward.__init__(self, *state)

    @property
    def __self__(self) -> Any:
        model = self.model()
        if model is None:
            raise ReferenceError("the fused model of this forward is gone; keep a reference to it")
        return model

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.patched or MethodType(self.__func__, self.__self__))

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__func__, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        model = keywords.pop(_REPLICA) if _REPLICA in keywords else self.__self__
        return self.__func__(model, *arguments, **keywords)
