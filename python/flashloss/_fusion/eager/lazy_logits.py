"""Deferred logits in eager code: a `LazyTensor`, which computes them when they are first read."""

import gc
import inspect
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._losses.class_losses import cross_entropy
from ..._torch.compiler import forbids_graph_breaks, trace_again
from ..._torch.eager import (
    active_saved_tensor_hooks,
    keeps_graph,
    outside_dynamo,
    version_of,
    without_subclass_functions,
)
from ..rules.formula import Formula
from ..rules.steps import Select, Step
from .deferred_logits import (
    FULLGRAPH,
    OTHER_USE,
    WATCHES_GRADIENT,
    DeferredLogits,
    HeadCall,
    formula_of,
)
from .lazy_tensor import LazyTensor, as_plain, become_plain, lazy_linear

_KEPT = (
    "the model keeps its logits, or returns them in something other than a dict, a list or a "
    "plain tuple"
)
_ABOUT_THIS_TENSOR = (*WATCHES_GRADIENT, "grad", "backward", "__get__", "__set__")
# These are properties or work in place, yet concern only the memory.
_NEEDS_MEMORY = (Tensor.data.__get__, Tensor.share_memory_)  # type: ignore[attr-defined]


class LazyLogits(LazyTensor, DeferredLogits):
    """The eager form."""

    made_by: Any
    saved_by: Any

    @staticmethod
    def of_linear(
        call: HeadCall, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> "LazyLogits":
        formula = formula_of(hidden, weight, bias)
        lazy = lazy_linear(formula.input, formula.weight, formula.bias, formula.folded.head_dtype)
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
                    each._become_plain(OTHER_USE)
        return DeferredLogits.__torch_function__(function, types, arguments, keywords)

    def __tensor_flatten__(self) -> NoReturn:
        """Dynamo calls this as the logits enter a graph. If it may not break, they turn real."""
        self.call.met_dynamo = True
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
        return self.grad_fn is self.made_by and version_of(self) == 0

    def _fold(
        self, step: Step, formula: Formula, function: Any, arguments: Any, keywords: Any
    ) -> Tensor:
        if isinstance(step, Select):  # A mask's result has no shape until the mask is read.
            arguments = self, step.operand.nonzero(as_tuple=True)
        with self.tape.recording():
            lazy = function(*arguments, **keywords)
        return LazyLogits._adopt(lazy, self.call, formula)

    def _use_in(self, function: Any) -> Tensor:
        self.call.use(OTHER_USE)
        self.tape.play()
        name = getattr(function, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        # Others get a plain view, whose memory a kernel or NumPy can reach.
        if (is_in_place or name in _ABOUT_THIS_TENSOR) and function not in _NEEDS_MEMORY:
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


def end_call(call: HeadCall) -> None:
    """Makes plain tensors of the lazy logits that something still holds.

    Later would be too late: a fused optimizer changes the weight without leaving a trace.
    """
    if call.met_dynamo:  # A trace that failed on the logits can leave them in a cycle of garbage.
        gc.collect()
    for reference in call.lazy:
        logits = reference()
        # One that retains its gradient is computed already, and autograd refuses to swap it.
        if isinstance(logits, LazyLogits) and not logits.retains_grad:
            if not call.is_used:  # A fused loss is wasted on logits that are computed anyway.
                call.stop_deferring(_KEPT)
            logits._become_plain(_KEPT)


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
        loss = cross_entropy(logits, target, dim=formula.folded.class_dim, **options)
    return torch.autograd.grad(loss, logits, upstream, create_graph=create_graph)[0]
