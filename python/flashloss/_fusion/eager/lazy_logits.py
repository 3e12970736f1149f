"""Deferred logits in eager code: a `LazyTensor`, which computes them when they are first read."""

import inspect
import itertools
import traceback
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._torch.compiler import forbids_graph_breaks, trace_again
from ..._torch.eager import (
    active_saved_tensor_hooks,
    function_of,
    is_transformed,
    outside_dynamo,
    without_subclass_functions,
)
from ..rules.steps import Cast, Detach, Reshape, Select
from .deferred_logits import WATCHES_GRADIENT, DeferredLogits, name_of
from .form import Form, Operands
from .held_weight import HeldWeight
from .lazy_call import LazyCall
from .lazy_tensor import LazyTensor, as_plain, become_plain, lazy_linear
from .reasons import FULLGRAPH, Reason, needed_by
from .results import moved_to
from .shortcut import with_shortcut

_NEEDS_GRADIENT = (*WATCHES_GRADIENT, "grad", "backward")
# These are properties or work in place, yet concern only the memory.
_NEEDS_MEMORY = (Tensor.data.__get__, Tensor.share_memory_)  # type: ignore[attr-defined]
# These libraries hook a model's outputs, or pass them through a Function, to learn when the
# backward gets there. They do not mind a missing gradient.
_TORCH_WRAPPERS = ("torch.distributed.fsdp", "torch.nn.parallel.distributed")
_DEEPSPEED = "deepspeed.runtime"
_IDENTITIES = ("_DDPSink", "PreBackwardFunctionForModule")


class LazyLogits(LazyTensor, DeferredLogits):
    """The eager form."""

    call: LazyCall
    made_by: Any
    writes: int
    saved_by: Any
    copy_of: tuple[Form, Any] | None
    """The form and the autograd node of the logits that these only copy."""

    @staticmethod
    def of_linear(
        call: LazyCall, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> "LazyLogits":
        held = HeldWeight.of(weight, dtype, call.may_watch_weight)
        operands = Operands(hidden, held, bias)
        call.operands.append(operands)
        held.readers.add(call)
        lazy = lazy_linear(call, operands.get, hidden)
        return _as_logits(lazy, call, Form.of(operands), None)

    @classmethod
    @outside_dynamo
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is Tensor.register_hook and len(arguments) == 2:
            logits, hook = arguments
            home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if home.startswith((*_TORCH_WRAPPERS, _DEEPSPEED)):
                if home.startswith(_DEEPSPEED):  # It may divide by the steps of an accumulation.
                    logits.call.watch(hook)
                with without_subclass_functions():
                    return function(logits, hook)
        if _needs_plain_type(function):
            for each in arguments:
                if isinstance(each, LazyLogits):
                    each._become_plain(needed_by(name_of(function)))
        return DeferredLogits.__torch_function__(function, types, arguments, keywords)

    def __tensor_flatten__(self) -> NoReturn:
        """Dynamo calls this as the logits enter a graph. If it may not break, they turn real."""
        if not forbids_graph_breaks():
            LazyTensor.__tensor_flatten__(self)
        self.call.history.lasting_obstacles[self.call.grad_mode] = FULLGRAPH
        self._become_plain(FULLGRAPH)
        trace_again()

    def _become_plain(self, reason: Reason) -> None:
        self.call.use(reason)
        self.call.watch()
        with without_subclass_functions(), torch.set_grad_enabled(self.call.grad_mode):
            become_plain(self)

    def _is_as_made(self) -> bool:
        call = self.call
        if call.is_played or call.is_inference != torch.is_inference_mode_enabled():
            return False
        # A checkpoint that starts after the head must not find other logits when it runs again.
        if active_saved_tensor_hooks() not in (None, self.saved_by):
            return False
        if self.writes != self.memory.writes or is_transformed():
            return False
        # A custom Function gives a new history to a tensor that it returns or marks as dirty.
        return self.grad_fn is self.made_by or self._takes_history_of_identity()

    def _takes_history_of_identity(self) -> bool:
        node: Any = self.grad_fn
        function = function_of(node)
        if function is None or self.copy_of is None or function.__name__ not in _IDENTITIES:
            return False
        form, source = self.copy_of
        is_known = function.__module__.startswith((*_TORCH_WRAPPERS, _DEEPSPEED))
        if not is_known or not any(each is source for each, _ in node.next_functions):
            return False
        node.set_materialize_grads(False)
        self.form, self.made_by = form, node
        return True

    def _put_off(self, function: Any, arguments: Any, keywords: Any, writes: bool) -> Any:
        return self.call.put_off(function, *arguments, **keywords)

    def _adopt(self, result: Tensor, form: Form, step: Any) -> Tensor:
        is_copy = isinstance(step, (Cast, Detach, Reshape)) and result.shape == self.shape
        return _as_logits(result, self.call, form, (self.form, self.grad_fn) if is_copy else None)

    def _selection(self, step: Select) -> Any:
        return step.operand.nonzero(as_tuple=True)  # A mask's result has no shape until it is read.

    def _finish(self, result: Any, function: Any, arguments: Any, keywords: Any) -> Any:
        if isinstance(result, Tensor):
            return self._finish((result,), function, arguments, keywords)[0]
        results = tuple(moved_to(self.device, each) for each in result)
        if self.requires_grad and torch.is_grad_enabled() and results[0].is_floating_point():
            return with_shortcut(results, self, function, arguments, keywords)
        return tuple(each.clone() for each in results)  # The head may remember its own.

    def _use_in(self, function: Any) -> Tensor:
        name = name_of(function)
        self.call.use(needed_by(name))
        is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
        if name in _NEEDS_GRADIENT and not is_property:
            self.call.watch()
        is_in_place = name.endswith("_") and not name.endswith("__")
        # Others get a plain view, whose memory a kernel or NumPy can reach.
        if (
            is_in_place or is_property or name in _NEEDS_GRADIENT
        ) and function not in _NEEDS_MEMORY:
            return self
        # Even under `no_grad`, a function such as `contiguous` returns its input with its history.
        has_history = torch.is_grad_enabled() or self.made_by is not None
        with torch.set_grad_enabled(has_history and name not in ("data", "detach")):
            return self.view_as(self)

    @outside_dynamo
    def _as_output(self) -> Tensor:
        if not self.call.is_used or self.retains_grad:
            return self
        self.call.watch()
        return as_plain(self)


def _as_logits(lazy: Any, call: LazyCall, form: Form, copy_of: Any) -> LazyLogits:
    lazy.call, lazy.form, lazy.copy_of = call, form, copy_of
    lazy.made_by, lazy.writes = lazy.grad_fn, lazy.memory.writes
    lazy.saved_by = active_saved_tensor_hooks()
    lazy.__class__ = LazyLogits
    call.logits.append(weakref.ref(lazy))
    return lazy


def _needs_plain_type(function: Any) -> bool:
    """`x.data = y` needs two tensors of one type, and so does `nn.Parameter` of `x.detach()`."""
    if function is not Tensor.detach:
        return function == Tensor.data.__set__  # type: ignore[attr-defined]
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 8)
    return any(frame.f_code is torch.nn.Parameter.__new__.__code__ for frame, _ in callers)
