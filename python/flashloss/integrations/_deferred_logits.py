"""A stand-in for a linear head's output, which watches what a model does with it.

It follows the operations that `linear_cross_entropy` can express. At the first other one, it
computes the real logits and from then on passes everything to them.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from .._functional import cross_entropy, linear_cross_entropy


def warn_unfused(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"fuse_head computes the whole logits, because {reason}", stacklevel=1)


class _Formula(NamedTuple):
    """`scale * linear(hidden, weight, bias)`, or `cap * tanh` of that."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    def but(self, **changes: Any) -> "_Formula":
        """`_replace`, whose result torch.compile cannot return from a graph."""
        fields: dict[str, Any] = dict(zip(_Formula._fields, self, strict=True))
        return _Formula(**(fields | changes))


# Each rule takes a Tensor method's arguments, and gives the formula of its result, or None.


def _multiply(formula: _Formula, factor: Any) -> _Formula | None:
    if not (isinstance(factor, (int, float)) and 0 < factor < math.inf):
        return None
    if formula.cap is None:
        return formula.but(scale=formula.scale * factor)
    return formula.but(cap=formula.cap * factor)


def _divide(formula: _Formula, divisor: Any) -> _Formula | None:
    known = isinstance(divisor, (int, float)) and divisor > 0
    return _multiply(formula, 1 / divisor) if known else None


def _tanh(formula: _Formula) -> _Formula | None:
    return formula.but(cap=1.0) if formula.cap is None else None


def _to(formula: _Formula, *arguments: Any) -> _Formula | None:
    if len(arguments) != 1:
        return None
    (goal,) = arguments
    if isinstance(goal, torch.device):
        return formula if goal == formula.hidden.device else None
    exact = goal == formula.dtype or (
        goal in (torch.float32, torch.float64) and goal.itemsize > formula.dtype.itemsize
    )
    return formula.but(dtype=goal) if exact else None


def _reshape(formula: _Formula, *shape: Any) -> _Formula | None:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
    classes, features = formula.weight.shape
    if len(sizes) < 2 or sizes[-1] != classes:
        return None
    return formula.but(hidden=formula.hidden.reshape(*sizes[:-1], features))


def _slice(formula: _Formula, index: Any) -> _Formula | None:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not any(part is ... for part in parts):
        parts.append(...)
    slices = [part for part in parts if isinstance(part, slice)]
    if len(slices) != len(parts) - 1 or len(slices) > formula.hidden.ndim:
        return None
    gap = [part is ... for part in parts].index(True)
    *tokens, classes = (
        slices[:gap] + [slice(None)] * (formula.hidden.ndim - len(slices)) + slices[gap:]
    )
    formula = formula.but(hidden=formula.hidden[tuple(tokens)])
    if classes == slice(None):
        return formula
    bias = None if formula.bias is None else formula.bias[classes]
    return formula.but(weight=formula.weight[classes], bias=bias)


_RULES: dict[str, Callable[..., _Formula | None]] = {
    "__mul__": _multiply,
    "__rmul__": _multiply,
    "mul": _multiply,
    "__truediv__": _divide,
    "div": _divide,
    "tanh": _tanh,
    "to": _to,
    "float": lambda formula: _to(formula, torch.float32),
    "contiguous": lambda formula: formula,
    "view": _reshape,
    "reshape": _reshape,
    "__getitem__": _slice,
}
_FUNCTIONS = {torch.mul: "mul", torch.div: "div", torch.tanh: "tanh"}


class _Tape:
    """One call of the head, and the Tensor methods called since on its result and on theirs."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.operands = hidden, weight, bias
        self.device_type = hidden.device.type
        self.autocast_enabled = torch.is_autocast_enabled(self.device_type)
        self.autocast_dtype = torch.get_autocast_dtype(self.device_type)
        self.versions = self._versions()
        self.steps: list[tuple[int, str, tuple[Any, ...]]] = []
        self.values: list[Tensor] = []
        self.gave_loss = False

    def _versions(self) -> list[int]:
        if torch.compiler.is_compiling():
            return []
        return [operand._version for operand in self.operands if operand is not None]

    def as_at_the_call(self) -> torch.autocast:
        """The context in which to make up for the head's arithmetic."""
        if not torch.compiler.is_compiling() and self.versions not in ([], self._versions()):
            raise RuntimeError(
                "fuse_head cannot serve this model: it changes the head's input or parameters in "
                "place between the head and the loss"
            )
        return torch.autocast(self.device_type, self.autocast_dtype, self.autocast_enabled)

    def replay(self) -> None:
        """Computes every value at once, so that a later write to one reaches only its views."""
        if self.values:
            return
        warn_unfused("the model does more with them than scale, softcap and cross entropy")
        with self.as_at_the_call():
            self.values.append(F.linear(*self.operands))
        for source, method, arguments in self.steps:
            self.values.append(getattr(self.values[source], method)(*arguments))


class DeferredLogits:
    """Behaves as `F.linear(hidden, weight, bias)`, which it computes only if it must."""

    __slots__ = ("_tape", "_position", "_formula")  # so that `logits.data = ...` fails loudly

    def __init__(self, tape: _Tape, position: int, formula: _Formula) -> None:
        self._tape = tape
        self._position = position
        self._formula = formula

    @staticmethod
    def of_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "DeferredLogits":
        tape = _Tape(hidden, weight, bias)
        autocast = tape.autocast_enabled and hidden.dtype != torch.float64
        dtype = tape.autocast_dtype if autocast else hidden.dtype
        return DeferredLogits(tape, 0, _Formula(hidden, weight, bias, dtype))

    @property
    def is_computed(self) -> bool:
        return len(self._tape.values) > 0

    @property
    def gave_loss(self) -> bool:
        """Whether a loss came from this call of the head without its logits."""
        return self._tape.gave_loss

    def compute(self) -> Tensor:
        # Autograd does not see this object as an input of a custom Function, whose forward runs
        # with gradients off. Going on would drop that Function's gradient.
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "fuse_head cannot serve this model: it uses the logits under no_grad or in a "
                "custom autograd.Function; set model.loss_function = causal_lm_loss instead"
            )
        self._tape.replay()
        return self._tape.values[self._position]

    def _is_deferrable(self) -> bool:
        return torch.is_grad_enabled() and not self.is_computed

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        """`flashloss.cross_entropy` over the last dimension."""
        if not self._is_deferrable():
            return cross_entropy(self.compute(), target, dim=-1, **options)
        hidden, weight, bias, _, scale, cap = self._formula
        self._tape.gave_loss = True
        with self._tape.as_at_the_call():
            return linear_cross_entropy(
                hidden,
                weight,
                target,
                linear_bias=bias,
                logit_scale=scale if cap is None else scale * cap,
                softcap=cap,
                **options,
            )

    def _stock_cross_entropy(
        self,
        target: Any,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """`F.cross_entropy`, or None for a form that needs the logits."""
        legacy = size_average is not None or reduce is not None
        if legacy or self.ndim != 2 or target.is_floating_point():
            return None
        loss = self.cross_entropy(
            target,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        widened = torch.is_autocast_enabled(self.device.type) and self.dtype.itemsize == 2
        return loss if widened else loss.to(self.dtype)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        if method in _RULES and not keywords and self._is_deferrable():
            formula = _RULES[method](self._formula, *arguments)
            if formula is not None:
                self._tape.steps.append((self._position, method, arguments))
                return DeferredLogits(self._tape, len(self._tape.steps), formula)
        arguments, keywords = _computed((arguments, keywords))
        return getattr(self.compute(), method)(*arguments, **keywords)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if arguments and isinstance(arguments[0], DeferredLogits):
            logits, *others = arguments
            if function in _FUNCTIONS:
                return logits._call(_FUNCTIONS[function], *others, **keywords)
            if function is F.cross_entropy:
                loss = logits._stock_cross_entropy(*others, **keywords)
                if loss is not None:
                    return loss
        arguments, keywords = _computed((arguments, keywords))
        return function(*arguments, **keywords)

    @property
    def shape(self) -> torch.Size:
        if self.is_computed:  # unsqueeze_ and the like may have changed it
            return self._tape.values[self._position].shape
        return torch.Size([*self._formula.hidden.shape[:-1], self._formula.weight.shape[0]])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._formula.dtype

    @property
    def device(self) -> torch.device:
        return self._formula.hidden.device

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        # Libraries probe their arguments with hasattr, which must not compute anything.
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.compute(), name)

    __hash__ = object.__hash__


def _computed(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf.compute() if isinstance(leaf, DeferredLogits) else leaf, tree)


def _method(name: str) -> Callable[..., Any]:
    def method(self: DeferredLogits, *arguments: Any, **keywords: Any) -> Any:
        return self._call(name, *arguments, **keywords)

    return method


# Python looks operators up on the class, never through __getattr__.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OPERATORS = [
    *(f"__{form}{name}__" for name in _ARITHMETIC for form in ("", "r", "i")),
    *(f"__{name}__" for name in "matmul rmatmul neg pos abs eq ne lt le gt ge".split()),
    *(f"__{name}__" for name in "setitem iter contains bool float".split()),
]
for _name in [*_RULES, *_OPERATORS]:
    setattr(DeferredLogits, _name, _method(_name))
