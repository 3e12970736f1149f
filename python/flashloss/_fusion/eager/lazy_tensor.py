"""A linear layer's output that is computed when it is first read.

It is lazy below autograd, which therefore sees an ordinary tensor with an ordinary history. Custom
Functions, hooks, views and writes all work on it as they would on the computed one.
"""

import functools
import math
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..._torch.compiler import break_graph
from ..._torch.eager import (
    UntransformedFunction,
    after_backward,
    before_assignment_to_data,
    forbid_data_pointer,
    make_wrapper_subclass,
    no_torch_function,
    outside_dynamo,
    stock_linear,
    swap_contents,
    version_of,
    without_autocast,
    without_dispatch_modes,
    without_python_dispatch,
    without_subclass_functions,
    without_transforms,
    writes_to_input,
)
from .held_weight import secure_all


class _Like(NamedTuple):
    """All that a tensor is, but for its values and its device."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Any
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "_Like":
        return _Like(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def on_meta(self) -> Tensor:
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(max(reach, 0) + self.offset + 1, dtype=self.dtype, device="meta")
        return memory.as_strided(self.shape, self.strides, self.offset)


def _map(kind: type, function: Callable[[Any], Any], values: Any) -> tuple[Any, ...]:
    """Replaces each `kind` among an operator's arguments, in a fraction of pytree's time."""
    mapped = []
    for each in values:
        if type(each) in (tuple, list):
            each = _map(kind, function, each)
        elif isinstance(each, kind):
            each = function(each)
        mapped.append(each)
    return tuple(mapped)


class _Value:
    """The contents of one lazy tensor, or how to compute them."""

    def __init__(self, *recipe: Any) -> None:
        self.recipe: Any = recipe
        self.tensor: Any = None


class Memory:
    """What a lazy tensor would occupy, together with its views."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.writes = nbytes, 0


class Tape:
    """The operations that a family of lazy tensors has put off."""

    def __init__(self) -> None:
        # A value that nothing holds is not computed. A write may matter to any view.
        self._values: deque[weakref.ref[_Value]] = deque()
        self._writes: list[_Value] = []
        self._memories: list[weakref.ref[Memory]] = []
        self.is_inference = torch.is_inference_mode_enabled()
        self.is_recording = False
        self.is_played = False

    def put_off(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls `function`, and records its operations on this tape's tensors."""
        self.is_recording = True
        try:
            # Offloading would compute a saved tensor, and checkpointing would ask for it again.
            with _OWN_HOOKS:
                return function(*arguments, **keywords)
        finally:
            self.is_recording = False

    def record(
        self, operation: Callable[..., Any], arguments: Any, named: Any = (), writes: bool = False
    ) -> _Value:
        """No operator that folds has a tensor among `named`, the items of its keywords."""
        value = _Value(operation, _map(Tensor, _kept, arguments), named)
        self._values.append(weakref.ref(value))
        if writes:
            self._writes.append(value)
        return value

    def new_memory(self, like: _Like) -> Memory:
        memory = Memory(math.prod(like.shape) * like.dtype.itemsize)
        self._memories.append(weakref.ref(memory))
        return memory

    def memories(self) -> list[Memory]:
        """Those that the program can still reach."""
        return [memory for each in self._memories if (memory := each()) is not None]

    def read(self) -> None:
        """An operator needs the values."""
        self.play()

    def play(self) -> None:
        """Computes every value at once, so that a later write to one reaches only its views."""
        self.is_played = True
        if not self._values:
            return
        # Selective checkpointing must not see these operations: its recomputation would lack them.
        with without_dispatch_modes(), without_autocast(), without_transforms():
            with torch.inference_mode(self.is_inference), torch.no_grad():
                while self._values:
                    _compute(self._values[0]())
                    self._values.popleft()
        self._writes.clear()


def _kept(tensor: Tensor) -> Tensor | _Value:
    if isinstance(tensor, LazyTensor):
        return tensor.value
    with without_dispatch_modes(), torch.no_grad():
        return tensor.clone()


def _compute(value: _Value | None) -> None:
    if value is not None:
        operation, operands, named = value.recipe
        arguments = _map(_Value, lambda each: each.tensor, operands)
        value.tensor, value.recipe = operation(*arguments, **dict(named)), None


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    alias = tensor.detach()
    if isinstance(alias, LazyTensor):
        alias.memory = Memory(0)  # The program cannot reach it.
    return alias, version_of(tensor)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    tensor, version = packed
    if version_of(tensor) != version:  # Autograd leaves this check to whoever installs hooks.
        raise RuntimeError(
            "a tensor that the gradient of fuse_head's logits needs has been modified by an "
            "inplace operation; change a copy of it instead"
        )
    return tensor


_OWN_HOOKS = saved_tensors_hooks(_pack, _unpack)


class LazyTensor(Tensor):
    """A tensor whose contents are `value`, once `tape` has been played."""

    tape: Tape
    value: _Value
    memory: Memory

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(
        cls, tape: Tape, value: _Value, memory: Memory, like: _Like, device: torch.device
    ) -> "LazyTensor":
        self = make_wrapper_subclass(
            cls, like.shape, like.strides, like.offset, dtype=like.dtype, device=device
        )
        # A C++ extension that asks for the memory then gets an error, not a null pointer.
        forbid_data_pointer(self)
        self.tape, self.value, self.memory = tape, value, memory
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
            return LazyTensor(first.tape, first.value, first.memory, _Like.of(first), first.device)
        lazy = next((each for each in arguments if isinstance(each, LazyTensor)), None)
        if lazy is not None and lazy.tape.is_recording:
            return _put_off(lazy, operation, arguments, keywords)
        computed, named = _map(LazyTensor, _computed, (arguments, [*keywords.items()]))
        result = operation(*computed, **dict(named))
        if torch.Tag.inplace_view in operation.tags and isinstance(first, LazyTensor):
            # unsqueeze_ and the like change the wrapper's shape, too.
            with without_python_dispatch():
                first.as_strided_(result.shape, result.stride(), result.storage_offset())
        return result


def _computed(lazy: LazyTensor) -> Tensor:
    lazy.tape.read()
    return lazy.value.tensor


def _give_memory(tensor: Tensor) -> None:
    """`x.data = tensor` takes its memory as it is, and a read of none would crash the process."""
    if isinstance(tensor, LazyTensor):
        with without_subclass_functions():
            computed = _computed(tensor)
            with without_python_dispatch():
                tensor.data = computed


_watching = threading.Lock()  # DataParallel's threads must not each register it.


@functools.cache
def _watch_assignments() -> object:
    return before_assignment_to_data(_give_memory)


def _put_off(lazy: LazyTensor, operation: Any, arguments: Any, keywords: Any) -> Any:
    tape = lazy.tape
    if tape.is_inference:  # Autograd has not taken the operation apart.
        result = operation.decompose(*arguments, **keywords)
        if result is not NotImplemented:
            return result
    named = tuple(keywords.items())
    if writes_to_input(operation):
        tape.record(operation, arguments, named, writes=True)
        lazy.memory.writes += 1
        return lazy
    likes = _result_like(operation, _map(Tensor, _Like.of, arguments), named)
    value, device = tape.record(operation, arguments, named), keywords.get("device", lazy.device)
    if isinstance(likes, _Like):
        memory = lazy.memory if operation.is_view else tape.new_memory(likes)
        return LazyTensor(tape, value, memory, likes, device)
    parts = (tape.record(operator.getitem, (value, place)) for place in range(len(likes)))
    return [
        LazyTensor(tape, part, lazy.memory, like, device)
        for part, like in zip(parts, likes, strict=True)
    ]


@functools.lru_cache(maxsize=4096)
def _result_like(operation: Any, arguments: Any, named: Any) -> Any:
    """Most meta kernels are written in Python, and take longer than all else in a step."""
    keywords = {name: "meta" if name == "device" else each for name, each in named}
    with without_dispatch_modes():
        result = operation(*_map(_Like, _Like.on_meta, arguments), **keywords)
    return _Like.of(result) if isinstance(result, Tensor) else tuple(map(_Like.of, result))


class _LazyLinear(UntransformedFunction):
    @staticmethod
    def forward(
        context: Any,
        tape: Tape,
        compute: Callable[[], Tensor],
        witness: Tensor | None,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        context.set_materialize_grads(False)
        _, _, _, input_needs_gradient, weight_needs_gradient, _ = context.needs_input_grad
        context.save_for_backward(
            input if weight_needs_gradient else None,
            weight if input_needs_gradient else None,
            witness if weight_needs_gradient else None,
        )
        shape = (*input.shape[:-1], weight.shape[0])
        like = _result_like(torch.empty, (shape,), (("dtype", input.dtype), ("device", "meta")))
        value = tape.record(compute, ())
        return LazyTensor(tape, value, tape.new_memory(like), like, input.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        after_backward(secure_all)
        if gradient is None:
            return (None,) * 6
        input, weight, _ = context.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            None,
            None,
            None,
            None if weight is None else gradient @ weight,
            None if input is None else rows.T @ input.reshape(-1, input.shape[-1]),
            rows.sum(0) if context.needs_input_grad[5] else None,
        )


def lazy_linear(tape: Tape, get_operands: Callable[[], Any], original: Tensor) -> Any:
    """`F.linear(*get_operands())` as a `LazyTensor`. It asks for them again when it is computed.

    The input is a copy of `original`. Where stock would have saved that, a write to it is an error.
    """
    with _watching:
        _watch_assignments()
    operands, witness = get_operands(), None
    if torch.is_grad_enabled() and original.dtype == operands[0].dtype:
        witness = original.detach()
        witness.data = original.new_empty(0)  # It keeps only the count of writes.
    return tape.put_off(
        _LazyLinear.apply, tape, lambda: stock_linear(*get_operands()), witness, *operands
    )


class _Save(UntransformedFunction):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        context.save_for_backward(tensor)
        return torch.empty(0)


def become_plain(lazy: LazyTensor) -> None:
    """Turns this very object into `as_plain(lazy)`, for all who hold it."""
    with without_transforms():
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
    return place_of(lazy)(view.detach())


def place_of(lazy: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that gives a plain tensor the place that `lazy` now has in the autograd graph."""
    given: list[Tensor] = []
    # Autograd gives an unpacked tensor the place of the one that was saved.
    with saved_tensors_hooks(lambda _: None, lambda _: given.pop()):
        saver = _Save.apply(lazy)

    def place(plain: Tensor) -> Tensor:
        given.append(plain)
        return saver.grad_fn.saved_tensors[0]

    return place
