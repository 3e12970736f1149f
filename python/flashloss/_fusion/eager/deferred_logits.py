"""The logits of a fused head: a tensor that costs nothing unless something reads it.

It is a real tensor in a real autograd graph, so whatever a model does with it is right. Beside that
it follows the operations that `linear_cross_entropy` can express, and cross entropy takes this
shortcut for as long as nothing else has used the logits.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._losses.class_losses import cross_entropy, cross_entropy_like_stock
from ..._runtime.stats import count_fallback, count_fused
from ..._torch.eager import private_queries, tree_map_only, without_subclass_functions
from ..rules.formula import Folded, Formula
from ..rules.steps import Bias, LearnedScale, Step, read_step
from .token_metrics import TokenMetrics

OTHER_USE = "the model does more with the logits than scale, softcap and cross entropy"
FULLGRAPH = "a function with fullgraph=True holds only a part of the fused model"
_NO_LOSS = "the model returns the logits without taking their cross entropy"

_PROPERTIES = """shape ndim dtype device layout requires_grad retains_grad is_leaf
    is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mkldnn"""
_QUERIES = """size dim numel stride storage_offset __len__ element_size get_device
    is_contiguous is_floating_point is_complex is_inference"""
_READS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _QUERIES.split()),
    *private_queries,
    torch.is_floating_point,
    torch.is_complex,
}
# Dynamo presents a method that is written in Python by its getter, which it then cannot call.
METHOD_GETTERS = {
    each.__get__: name for name, each in vars(Tensor).items() if inspect.isfunction(each)
}
WATCHES_GRADIENT = ("register_hook", "retain_grad")


def count_unfused(reason: str) -> None:
    count_fallback("fuse_head", reason, f"fuse_head computes the whole logits, because {reason}")


class HeadCall:
    """What has become of one call's logits, and of all that were folded from them."""

    def __init__(self, wants_metrics: bool, stop_deferring: Callable[[str], None]) -> None:
        self.wants_metrics = wants_metrics
        self.metrics: TokenMetrics | None = None
        self.grad_mode = torch.is_grad_enabled()
        self.gave_loss = False
        self.met_dynamo = False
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


def _alias(operand: Tensor) -> Tensor:
    """An alias that gets a gradient if the operand does now, whatever is done to that later."""
    return operand[...] if operand.requires_grad and torch.is_grad_enabled() else operand.detach()


def _as_of_now(operand: Tensor) -> Tensor:
    """Compiled code cannot check for a later write, so it takes a copy, which Inductor may drop."""
    return operand.clone() if torch.compiler.is_compiling() else _alias(operand)


def formula_of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Formula:
    device_type = hidden.device.type
    autocasts = torch.is_autocast_enabled(device_type) and hidden.dtype != torch.float64
    # Stock's backward reads autocast's copies and no bias, so no later write reaches those.
    if autocasts:
        dtype = torch.get_autocast_dtype(device_type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    start = Folded(hidden.dtype, autocasts, has_bias=bias is not None)
    return Formula(
        start, _as_of_now(hidden), _alias(weight), None if bias is None else bias.clone()
    )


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

    def _fold(
        self, step: Step, formula: Formula, function: Any, arguments: Any, keywords: Any
    ) -> Tensor:
        """The function's result as new deferred logits, of which `formula` is true."""
        raise NotImplementedError

    def _use_in(self, function: Any) -> Tensor:
        """Notes a use in a function that does not fold, and returns the tensor to give to it."""
        raise NotImplementedError

    def _fused_loss(self, target: Tensor, options: dict[str, Any]) -> Tensor:
        if not self.call.wants_metrics:
            return self.formula.head_loss(target, **options)
        stats = self.formula.head_loss(target, return_stats=True, **options)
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
    deferred = [
        each for each in (*arguments, *keywords.values()) if isinstance(each, DeferredLogits)
    ]
    if len(deferred) == 1 and _can_fold(deferred[0]):
        (logits,) = deferred
        if function is F.cross_entropy and arguments[0] is logits:
            loss = _stock_cross_entropy(*arguments, **keywords)
            if loss is not None:
                return loss
        step = read_step(function, arguments, keywords, logits)
        if step is not None and (formula := _formula_after(logits.formula, step)) is not None:
            return logits._fold(step, formula, function, arguments, keywords)

    arguments, keywords = tree_map_only(
        DeferredLogits, lambda logits: logits._use_in(function), (arguments, keywords)
    )
    if function in METHOD_GETTERS:
        return getattr(arguments[0], METHOD_GETTERS[function])
    return function(*arguments, **keywords)


def _formula_after(formula: Formula, step: Step) -> Formula | None:
    if type(getattr(step, "operand", formula.input)) not in (Tensor, torch.nn.Parameter):
        return None
    if isinstance(step, (Bias, LearnedScale)):
        step = step._replace(operand=_as_of_now(step.operand))
    return formula.then(step)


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
    has_classes_second = logits.ndim == 2 or logits.formula.folded.class_dim == 1
    if legacy or not has_classes_second or target.is_floating_point():
        return None
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss = _counted_loss(logits, target, options | {"weight": weight, "reduction": reduction})
    widened = torch.is_autocast_enabled(logits.device.type) and logits.dtype.itemsize == 2
    return loss if widened else loss.to(logits.dtype)


def deferred_cross_entropy(logits: DeferredLogits, target: Tensor, **options: Any) -> Tensor:
    """`flashloss.cross_entropy` over the last dimension, without the logits if it can."""
    with without_subclass_functions():
        if _can_fold(logits) and logits.formula.folded.class_dim == -1:
            return _counted_loss(logits, target, options)
        return cross_entropy_like_stock(logits._use_in(cross_entropy), target, **options)


def _counted_loss(logits: DeferredLogits, target: Tensor, options: dict[str, Any]) -> Tensor:
    loss = logits._fused_loss(target, options)
    logits.call.gave_loss = True
    count_fused("fuse_head")
    return loss


def settle(output: Any, metrics: list[TokenMetrics]) -> Any:
    """A model's output, with None for logits that its loss did without, and the others plain.

    The metrics of their losses are added to `metrics`.
    """
    if isinstance(output, DeferredLogits):
        if output.call.metrics is not None:
            metrics.append(output.call.metrics)
        if output.call.gave_loss and not output.call.is_used:
            return None
        with without_subclass_functions():
            output.call.use(_NO_LOSS)
            return output._as_plain()
    if type(output) in (tuple, list):
        return type(output)([settle(item, metrics) for item in output])
    if isinstance(output, dict):
        for key, value in list(output.items()):
            if isinstance(value, (DeferredLogits, tuple, list, dict)):
                output[key] = settle(value, metrics)
    return output
