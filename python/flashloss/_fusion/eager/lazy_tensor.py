"""A linear layer's output that is computed when it is first read.

It is lazy below autograd, which therefore sees an ordinary tensor with an ordinary history. Custom
Functions, hooks, views and writes all work on it as they would on the computed one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..._torch.compiler import break_graph
from ..._torch.eager import (
    current_autograd_node,
    forbid_data_pointer,
    make_wrapper_subclass,
    no_torch_function,
    outside_dynamo,
    swap_contents,
    tree_map_only,
    version_of,
    without_dispatch_modes,
    without_python_dispatch,
)


class _Value:
    """The memory of one lazy tensor. It refers to no autograd node, so a node may save it."""

    tensor: Tensor


def _state(tensor: Tensor) -> tuple[int, int]:
    """What a write to the tensor changes, and what FSDP changes when it frees one."""
    return version_of(tensor), tensor.untyped_storage().nbytes()


class Tape:
    """The operations that a family of lazy tensors has put off."""

    def __init__(self) -> None:
        self._steps: list[tuple[_Value, Callable[..., Tensor], Any, Any]] = []
        self._watched: list[tuple[Tensor, tuple[int, int]]] = []
        self._is_inference = torch.is_inference_mode_enabled()
        self.is_recording = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Puts off the operations on this tape's tensors, instead of running them."""
        self.is_recording = True
        try:
            # Offloading would compute a saved tensor, and checkpointing would ask for it again.
            with saved_tensors_hooks(_pack, _unpack):
                yield
        finally:
            self.is_recording = False

    def record(self, operation: Callable[..., Tensor], arguments: Any, keywords: Any) -> _Value:
        def keep(tensor: Tensor) -> Tensor | _Value:
            return tensor.value if isinstance(tensor, LazyTensor) else self.watch(tensor)

        value = _Value()
        arguments, keywords = tree_map_only(Tensor, keep, (arguments, keywords))
        self._steps.append((value, operation, arguments, keywords))
        return value

    def watch(self, tensor: Tensor) -> Tensor:
        """Makes `check_operands` answer for this tensor, and returns it without its history."""
        self._watched.append((tensor, _state(tensor)))
        return tensor.data

    def check_operands(self) -> None:
        if any(_state(tensor) != state for tensor, state in self._watched):
            raise RuntimeError(
                "fuse_head cannot serve this model: it changes or frees the head's input or "
                "parameters in place between the head and the loss. Change a copy, or use "
                "causal_lm_loss without fuse_head"
            )

    def play(self) -> None:
        """Computes every value at once, so that a later write to one reaches only its views."""
        if not self._steps:
            return
        self.check_operands()
        # Selective checkpointing must not see these operations: its recomputation would lack them.
        with without_dispatch_modes(), torch.inference_mode(self._is_inference), torch.no_grad():
            while self._steps:  # A value that nothing else holds is freed after its last use.
                value, operation, *operands = self._steps[0]
                arguments, keywords = tree_map_only(_Value, lambda each: each.tensor, operands)
                value.tensor = operation(*arguments, **keywords)
                del self._steps[0]


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if version_of(tensor) != version:  # Autograd leaves this check to whoever installs hooks.
        raise RuntimeError(
            "a tensor that the gradient of fuse_head's logits needs has been modified by an "
            "inplace operation; change a copy of it instead"
        )
    return tensor


class LazyTensor(Tensor):
    """A tensor whose memory is `value`, once `tape` has been played."""

    tape: Tape
    value: _Value

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, tape: Tape, value: _Value, like: Tensor, device: torch.device) -> "LazyTensor":
        self = make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        # A C++ extension that asks for the memory then gets an error, not a null pointer.
        forbid_data_pointer(self)
        self.tape, self.value = tape, value
        return self

    def __tensor_flatten__(self) -> NoReturn:
        """Breaks Dynamo's graph. It would otherwise take this for an object without a gradient."""
        break_graph(
            "the logits of fuse_head cannot enter a compiled graph: compile the whole model, or "
            "leave the code after its head uncompiled"
        )

    __tensor_unflatten__ = __tensor_flatten__

    @classmethod
    @outside_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        first = arguments[0]
        if operation is torch.ops.aten.detach.default:
            # Autograd does this to what it saves and unpacks. Others mean to read the result.
            if not first.tape.is_recording and current_autograd_node() is None:
                first.tape.play()
            return LazyTensor(first.tape, first.value, first, first.device)
        lazy = next((each for each in arguments if isinstance(each, LazyTensor)), None)
        if lazy is not None and lazy.tape.is_recording:
            on_meta = {name: each for name, each in keywords.items() if name != "device"}
            like = operation(*tree_map_only(Tensor, _on_meta, arguments), **on_meta)
            value = lazy.tape.record(operation, arguments, keywords)
            return LazyTensor(lazy.tape, value, like, lazy.device)
        computed, keywords = tree_map_only(LazyTensor, _computed, (arguments, keywords))
        result = operation(*computed, **keywords)
        if torch.Tag.inplace_view in operation.tags and isinstance(first, LazyTensor):
            # unsqueeze_ and the like change the wrapper's shape, too.
            with without_python_dispatch():
                first.as_strided_(result.shape, result.stride(), result.storage_offset())
        return result


def _computed(lazy: LazyTensor) -> Tensor:
    lazy.tape.play()
    return lazy.value.tensor


def _on_meta(tensor: Tensor) -> Tensor:
    memory = torch.empty(0, dtype=tensor.dtype, device="meta")
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return memory.set_(memory.untyped_storage(), *layout)


def _linear(dtype: torch.dtype, *operands: Any) -> Tensor:
    with torch.autocast(operands[0].device.type, enabled=False):
        return F.linear(*tree_map_only(Tensor, lambda operand: operand.to(dtype), operands))


class _LazyLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        tape: Tape,
        dtype: torch.dtype,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        context.set_materialize_grads(False)
        _, _, input_needs_gradient, weight_needs_gradient, _ = context.needs_input_grad
        context.save_for_backward(
            input if weight_needs_gradient else None, weight if input_needs_gradient else None
        )
        like = torch.empty(*input.shape[:-1], len(weight), dtype=dtype, device="meta")
        value = tape.record(_linear, (dtype, input, weight, bias), {})
        return LazyTensor(tape, value, like, input.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        input, weight = context.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            None,
            None,
            None if weight is None else gradient @ weight.to(rows.dtype),
            None if input is None else rows.T @ input.reshape(-1, input.shape[-1]).to(rows.dtype),
            rows.sum(0) if context.needs_input_grad[4] else None,
        )


def lazy_linear(input: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any) -> Any:
    """`F.linear` of the operands in `dtype`, as a `LazyTensor` with a new tape."""
    tape = Tape()
    with tape.recording():
        return _LazyLinear.apply(tape, dtype, input, weight, bias)


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        context.save_for_backward(tensor)
        return torch.empty(0)


def become_plain(lazy: LazyTensor) -> None:
    """Turns this very object into `as_plain(lazy)`, for all who hold it."""
    plain = as_plain(lazy)
    # `torch.utils.swap_tensors` would refuse a tensor that Dynamo refers to weakly.
    lazy.__class__, plain.__class__ = plain.__class__, lazy.__class__  # type: ignore[assignment]
    lazy.__dict__, plain.__dict__ = plain.__dict__, lazy.__dict__
    swap_contents(lazy, plain)


def as_plain(lazy: LazyTensor) -> Tensor:
    """A plain tensor with the memory of `lazy`, and with its very place in the autograd graph.

    A view would be a node further on, whose hooks would miss the gradient of earlier uses.
    """
    view = lazy.view_as(lazy)
    if lazy.grad_fn is None or not torch.is_grad_enabled():
        return view
    # Autograd gives an unpacked tensor the place of the one that was saved.
    with saved_tensors_hooks(lambda _: None, lambda _: view.detach()):
        saver = _Save.apply(lazy)
    return saver.grad_fn.saved_tensors[0]
