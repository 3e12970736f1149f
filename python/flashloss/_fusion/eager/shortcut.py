"""Ties a fused result to its logits' place in the graph.

The backward passes through that place with no gradient, which keeps the hooks of FSDP and DeepSpeed
in their order. If something turns out to need the logits' gradient, it takes the detour through
them instead. A hook that is put on the logits after their loss then sees what it would in stock.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..._torch.eager import hooks_saved_tensors, keeps_graph, version_of
from .form import Form
from .lazy_call import LazyCall
from .lazy_tensor import place_of
from .reasons import SCALED_BY_A_HOOK


def with_shortcut(results: Any, logits: Any, function: Any, arguments: Any, keywords: Any) -> Any:
    """`results` are what the head gave for `function(*arguments, **keywords)`."""
    values = [*arguments, *keywords.values()]
    others = [each for each in values if isinstance(each, Tensor) and each is not logits]
    call: LazyCall = logits.call
    stock = _StockCall(logits, function, len(arguments), list(keywords), values)
    detour = _Detour(call, stock)
    return _Shortcut.apply(detour, len(results), *results, logits, *others)


class _StockCall:
    """The program's own call, to be made on logits that are computed anew."""

    def __init__(
        self, logits: Any, function: Any, positions: int, names: list[str], values: list[Any]
    ) -> None:
        self.form: Form = logits.form
        self.place_logits = place_of(logits)
        self.history = logits.call.history
        self.dtype, self.device = logits.dtype, logits.device
        kind = logits.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.function, self.positions, self.names = function, positions, names
        self.place = next(place for place, each in enumerate(values) if each is logits)
        self.values = [None if each is logits else each for each in values]
        self.versions = self._versions()

    def _versions(self) -> list[int]:
        return [version_of(each) for each in self.values if isinstance(each, Tensor)]

    def gradients(self, upstreams: tuple[Any, ...]) -> list[Tensor | None]:
        """Of the logits, and then of each other tensor."""
        if self._versions() != self.versions:
            raise RuntimeError(
                "a tensor that the gradient of fuse_head's logits needs has been modified by an "
                "inplace operation; change a copy of it instead"
            )
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            values = [each[...] if isinstance(each, Tensor) else each for each in self.values]
            tensors = [each for each in values if isinstance(each, Tensor)]
            with torch.no_grad():
                computed = self.form.formula().values(self.dtype).to(self.device)
            # A second derivative passes through the logits' place, and this backward stops short.
            logits = values[self.place] = self.place_logits(computed)[...]
            if not logits.requires_grad:  # `vmap` forbids the call, even where it changes nothing.
                logits.requires_grad_()
            with torch.autocast(*self.autocast):
                named = dict(zip(self.names, values[self.positions :], strict=True))
                result = self.function(*values[: self.positions], **named)
        results = [result] if isinstance(result, Tensor) else result
        pairs = [pair for pair in zip(results, upstreams, strict=True) if pair[1] is not None]
        outputs, given = zip(*pairs, strict=True)
        inputs = [each for each in (logits, *tensors) if each.requires_grad]
        found = iter(
            torch.autograd.grad(
                outputs, inputs, given, create_graph=create_graph, allow_unused=True
            )
        )
        return [next(found) if each.requires_grad else None for each in (logits, *tensors)]


class _Detour:
    """Holds the stock call only once the logits are watched. Until then, they hold it."""

    def __init__(self, call: LazyCall, stock: _StockCall) -> None:
        self.call, self.watchers = weakref.ref(call), call.watchers
        self.stock = stock if call.watchers else None
        if self.stock is None:
            call.detours[self] = stock
        self.head = weakref.ref(stock.form.head)
        operands = stock.form.operands
        self.weight = None
        if hooks_saved_tensors() or not operands.hidden.requires_grad:
            self.weight = operands.held_weight
            self.weight.awaited_by.add(self)

    def take(self) -> _StockCall | None:
        """The stock call, if the backward has to go through it."""
        stock, call = self.stock, self.call()
        if not keeps_graph():  # Autograd frees what a node has saved, but not this.
            if self.weight is not None:
                self.weight.awaited_by.discard(self)
            if (head := self.head()) is not None:
                head.forget_graphs()
            self.stock = self.weight = None
            if call is not None:
                call.detours.pop(self, None)
        if stock is None or None in self.watchers:
            return stock
        if not any(map(_changes_gradient, self.watchers)):
            return None
        stock.history.count_unfused(SCALED_BY_A_HOOK)
        return stock


def _changes_gradient(hook: Any) -> bool:
    """Such a hook is on every output of the model, so it does not mind one more call."""
    result = hook(torch.ones(()))
    return result is not None and result.item() != 1


class _Shortcut(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, detour: _Detour, count: int, *tensors: Tensor) -> Any:
        context.set_materialize_grads(False)
        context.detour, context.inputs = detour, len(tensors) - count
        return tuple(each.clone() for each in tensors[:count])

    @staticmethod
    def backward(context: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
        stock = context.detour.take()
        if stock is None or all(each is None for each in upstreams):
            return None, None, *upstreams, *[None] * context.inputs
        return None, None, *[None] * len(upstreams), *stock.gradients(upstreams)
