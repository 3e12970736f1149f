"""The logits of a fused head: a tensor that costs nothing unless something reads it.

It is a real tensor in a real autograd graph, so whatever a model does with it is right. Beside that
it follows the operations that `linear_cross_entropy` can express, and cross entropy takes this
shortcut for as long as nothing else has used the logits.

Eager code gets a `LazyTensor`. Compiled code gets the result of `F.linear`, which the compiler
drops if it is unused.
"""

import inspect
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._losses.class_losses import cross_entropy, cross_entropy_like_stock
from ..._runtime.stats import count_fallback, count_fused
from ..._torch.compiler import (
    forbids_graph_breaks,
    graph_being_traced,
    last_traced_node,
    trace_again,
    writes_traced_to,
)
from ..._torch.eager import (
    active_saved_tensor_hooks,
    keeps_graph,
    outside_dynamo,
    tree_map_only,
    without_subclass_functions,
)
from ..rules.steps import Select, Step, read_step
from .formula import Formula
from .lazy_tensor import LazyTensor, as_plain, become_plain, lazy_linear
from .token_metrics import TokenMetrics

_OTHER_USE = "the model does more with the logits than scale, softcap and cross entropy"
FULLGRAPH = "a function with fullgraph=True holds only a part of the fused model"
_NO_LOSS = "the model returns the logits without taking their cross entropy"
_KEPT = (
    "the model keeps its logits, or returns them in something other than a dict, a list or a "
    "plain tuple"
)

_PROPERTIES = """shape ndim dtype device layout requires_grad retains_grad is_leaf _version _base
    is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mkldnn"""
_QUERIES = """size dim numel stride storage_offset __len__ element_size get_device
    is_contiguous is_floating_point is_complex is_inference _is_view"""
_READS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _QUERIES.split()),
    torch.is_floating_point,
    torch.is_complex,
}
# Dynamo presents a method that is written in Python by its getter, which it then cannot call.
_METHOD_GETTERS = {
    each.__get__: name for name, each in vars(Tensor).items() if inspect.isfunction(each)
}
_WATCHES_GRADIENT = ("register_hook", "retain_grad")
# These are properties or work in place, yet concern only the memory.
_NEEDS_MEMORY = (Tensor.data.__get__, Tensor.share_memory_)  # type: ignore[attr-defined]


def count_unfused(reason: str) -> None:
    count_fallback("fuse_head", reason, f"fuse_head computes the whole logits, because {reason}")


class HeadCall:
    """What has become of one call's logits, and of all that were folded from them."""

    def __init__(self, wants_metrics: bool, stop_deferring: Callable[[str], None]) -> None:
        self.wants_metrics = wants_metrics
        self.metrics: TokenMetrics | None = None
        self.grad_mode = torch.is_grad_enabled()
        self.gave_loss = False
        self.is_used = False
        """Whether anything has used the logits but a fused loss."""
        self.on_use: list[Callable[[], None]] = []
        self.stop_deferring = stop_deferring
        """Gives the model's later calls real logits, for this reason."""
        self.lazy: list[weakref.ref[Any]] = []

    def use(self, reason: str) -> None:
        if not self.is_used:
            self.is_used = True
            while self.on_use:
                self.on_use.pop()()
            count_unfused(reason)

    def end(self) -> None:
        """Makes plain tensors of the lazy logits that something still holds.

        Later would be too late: a fused optimizer changes the weight without leaving a trace.
        """
        for reference in self.lazy:
            logits = reference()
            # One that retains its gradient is computed already, and autograd refuses to swap it.
            if isinstance(logits, LazyLogits) and not logits.retains_grad:
                if not self.is_used:  # A fused loss is wasted on logits that are computed anyway.
                    self.stop_deferring(_KEPT)
                logits._become_plain(_KEPT)


class DeferredLogits(Tensor):
    """What the eager and the compiled form share."""

    call: HeadCall
    formula: Formula

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        with without_subclass_functions():
            return _apply(function, arguments, keywords or {})

    def _is_as_made(self) -> bool:
        """Whether `formula` still gives this tensor's history, as well as its values."""
        raise NotImplementedError

    def _fold(self, step: Step, formula: Formula, function: Any, arguments: Any) -> Tensor:
        """`function(*arguments)` as new deferred logits, of which `formula` is true."""
        raise NotImplementedError

    def _use_in(self, function: Any) -> Tensor:
        """Notes a use in a function that does not fold, and returns the tensor to give to it."""
        raise NotImplementedError

    def _fused_loss(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        if not self.call.wants_metrics:
            return self.formula.cross_entropy(target, **options)
        stats = self.formula.cross_entropy(target, return_stats=True, **options)
        if self.call.metrics is None:
            self.call.metrics = TokenMetrics.of(stats, target)
        return stats.loss

    def _as_plain(self) -> Tensor:
        raise NotImplementedError


def _can_fold(logits: DeferredLogits) -> bool:
    call = logits.call
    return not call.is_used and call.grad_mode == torch.is_grad_enabled() and logits._is_as_made()


def _apply(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if function in _READS_NO_VALUES:
        return function(*arguments, **keywords)
    deferred = [each for each in arguments if isinstance(each, DeferredLogits)]
    if len(deferred) == 1 and _can_fold(deferred[0]):
        (logits,) = deferred
        if function is F.cross_entropy and arguments[0] is logits:
            loss = _stock_cross_entropy(*arguments, **keywords)
            if loss is not None:
                return loss
        step = read_step(function, arguments, keywords, logits)
        if step is not None and _has_plain_operands(step):
            formula = logits.formula.then(step, logits.dtype)
            if formula is not None:
                return logits._fold(step, formula, function, arguments)

    arguments, keywords = tree_map_only(
        DeferredLogits, lambda logits: logits._use_in(function), (arguments, keywords)
    )
    if function in _METHOD_GETTERS:
        return getattr(arguments[0], _METHOD_GETTERS[function])
    return function(*arguments, **keywords)


def _has_plain_operands(step: Step) -> bool:
    tensors = [operand for operand in step if isinstance(operand, Tensor)]
    return all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)


def _stock_cross_entropy(
    logits: DeferredLogits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """`F.cross_entropy`, or None for a form that needs the logits."""
    legacy = size_average is not None or reduce is not None
    if legacy or logits.ndim != 2 or target.is_floating_point():
        return None
    loss = deferred_cross_entropy(
        logits,
        target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    widened = torch.is_autocast_enabled(logits.device.type) and logits.dtype.itemsize == 2
    return loss if widened else loss.to(logits.dtype)


def deferred_cross_entropy(logits: DeferredLogits, target: Tensor, **options: Any) -> Tensor:
    """`flashloss.cross_entropy` over the last dimension, without the logits if it can."""
    with without_subclass_functions():
        if not _can_fold(logits):
            return cross_entropy_like_stock(logits._use_in(cross_entropy), target, **options)
        loss = logits._fused_loss(target, options)
        logits.call.gave_loss = True
    count_fused("fuse_head")
    return loss


def settle(logits: DeferredLogits) -> Tensor | None:
    """What a model returns for these logits: None if its loss did without them, else a tensor."""
    with without_subclass_functions():
        if logits.call.gave_loss and not logits.call.is_used:
            return None
        logits.call.use(_NO_LOSS)
        return logits._as_plain()


class LazyLogits(LazyTensor, DeferredLogits):
    """The eager form."""

    made_by: Any
    saved_by: Any

    @staticmethod
    def of_linear(
        call: HeadCall, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> "LazyLogits":
        formula = Formula.of_linear(hidden, weight, bias)
        lazy = lazy_linear(*formula[:3], formula.autocast_dtype or hidden.dtype)
        return LazyLogits._adopt(lazy, call, formula)

    @staticmethod
    def _adopt(lazy: Any, call: HeadCall, formula: Formula) -> "LazyLogits":
        lazy.call, lazy.formula, lazy.made_by = call, formula, lazy.grad_fn
        lazy.saved_by = active_saved_tensor_hooks()
        lazy.__class__ = LazyLogits
        call.lazy.append(weakref.ref(lazy))
        return lazy

    @classmethod
    @outside_dynamo
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if _needs_plain_type(function):
            for each in arguments:
                if isinstance(each, LazyLogits):
                    each._become_plain(_OTHER_USE)
        return DeferredLogits.__torch_function__(function, types, arguments, keywords)

    def __tensor_flatten__(self) -> NoReturn:
        """Dynamo calls this as the logits enter a graph. If it may not break, they turn real."""
        if not forbids_graph_breaks():
            LazyTensor.__tensor_flatten__(self)
        self.call.stop_deferring(FULLGRAPH)
        self._become_plain(FULLGRAPH)
        trace_again()

    def _become_plain(self, reason: str) -> None:
        self.call.use(reason)
        with without_subclass_functions(), torch.set_grad_enabled(self.call.grad_mode):
            become_plain(self)

    @outside_dynamo
    def _is_as_made(self) -> bool:
        # A checkpoint that starts after the head must not find other logits when it runs again.
        if active_saved_tensor_hooks() not in (None, self.saved_by):
            return False
        # A custom Function gives a new history to a tensor that it returns or marks as dirty.
        return self.grad_fn is self.made_by and (self.is_inference() or self._version == 0)

    def _fold(self, step: Step, formula: Formula, function: Any, arguments: Any) -> Tensor:
        if isinstance(step, Select):  # A mask's result has no shape until the mask is read.
            arguments = self, step.mask.nonzero(as_tuple=True)
        with self.tape.recording():
            lazy = function(*arguments)
        return LazyLogits._adopt(lazy, self.call, formula)

    def _use_in(self, function: Any) -> Tensor:
        self.call.use(_OTHER_USE)
        self.tape.play()
        name = getattr(function, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        is_about_this_tensor = is_in_place or name in (
            *_WATCHES_GRADIENT,
            "grad",
            "backward",
            "__get__",
            "__set__",
        )
        # Others get a plain view, whose memory a kernel or NumPy can reach.
        if is_about_this_tensor and function not in _NEEDS_MEMORY:
            return self
        return self.view_as(self)

    @outside_dynamo
    def _fused_loss(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        self.tape.check_operands()
        loss = DeferredLogits._fused_loss(self, target, options)
        if not self.requires_grad:
            return loss
        self.tape.watch(target)
        gradient = partial(_logits_gradient, self.tape, self.formula, self.dtype, target, options)
        detour: list[Callable[[Tensor], Tensor]] = []
        self.call.on_use.append(partial(detour.append, gradient))
        return _Shortcut.apply(loss, self, detour)

    @outside_dynamo
    def _as_plain(self) -> Tensor:
        return self if self.retains_grad else as_plain(self)


def _needs_plain_type(function: Any) -> bool:
    """`x.data = y` needs two tensors of one type, and so does `nn.Parameter` of `x.detach()`."""
    if function is not Tensor.detach:
        return function == Tensor.data.__set__  # type: ignore[attr-defined]
    code = torch.nn.Parameter.__new__.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(inspect.currentframe()))


class _Shortcut(torch.autograd.Function):
    """A fused loss. If its logits are used after all, its gradient takes the detour through them.

    A hook that is put on the logits after the loss then sees that gradient, as it would in stock.
    """

    @staticmethod
    def forward(context: Any, loss: Tensor, logits: Tensor, detour: list[Any]) -> Tensor:
        context.detour = detour
        return loss.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not context.detour:
            return upstream, None, None
        # Autograd frees what a node has saved, but a loss that is kept would keep the detour.
        gradient = context.detour[0] if keeps_graph() else context.detour.pop()
        return None, gradient(upstream), None


def _logits_gradient(
    tape: Any,
    formula: Formula,
    dtype: torch.dtype,
    target: Tensor,
    options: dict[str, Any],
    upstream: Tensor,
) -> Tensor:
    """Computes the logits anew, since the model may have overwritten its own."""
    tape.check_operands()
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        logits = formula.logits(dtype)
        loss = cross_entropy(logits, target, dim=-1, **options)
    return torch.autograd.grad(loss, logits, upstream, create_graph=create_graph)[0]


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
        formula = Formula.of_linear(hidden, weight, bias)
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

    def _fold(self, step: Step, formula: Formula, function: Any, arguments: Any) -> Tensor:
        operands = [self.plain if each is self else each for each in arguments]
        return TracedLogits._adopt(function(*operands), self.call, formula, self.head)

    def _use_in(self, function: Any) -> Tensor:
        name = _METHOD_GETTERS.get(function) or getattr(function, "__name__", "")
        if self.call.gave_loss and name in _WATCHES_GRADIENT:
            raise RuntimeError(
                "fuse_head cannot compile a model that watches the logits' gradient after taking "
                "their loss. Register the hook before the loss"
            )
        # Dynamo itself looks into the logits that one graph hands to the next after their loss.
        if torch.compiler.is_dynamo_compiling() or not self.call.gave_loss:
            self.call.use(_OTHER_USE)
        return self.plain

    def _as_plain(self) -> Tensor:
        return self.plain
