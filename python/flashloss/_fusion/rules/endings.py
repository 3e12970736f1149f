"""Reads the operations that take logits, and give a few values for each token or one for all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.library import ops
from ..._torch.eager import arguments_of_operator
from .calls import bind, class_dim_of, names_by_spelling
from .reading import read_factor
from .steps import Scale, Tanh


class CrossEntropy(NamedTuple):
    """A cross entropy with class indices. `options` are keywords of `linear_cross_entropy`."""

    class_dim: int
    target: Tensor
    options: dict[str, Any]
    scaling: tuple[Any, ...] = ()
    """The steps that a direct call applies to the logits first."""
    is_stock: bool = False
    """The result has stock's dtype."""
    is_nll: bool = False
    """The input must hold log-probabilities already."""


class Picks(NamedTuple):
    """The values at `classes`, of shape (*tokens, K)."""

    class_dim: int
    classes: Tensor
    wraps: bool
    """A negative class counts from the end."""


class LogProbs(NamedTuple):
    """`flashloss.log_probs`."""

    class_dim: int
    classes: Tensor
    scaling: tuple[Any, ...]


class Reduction(NamedTuple):
    """The logsumexp, argmax, sum, nansum or mean of each row, or of all if `class_dim` is None."""

    class_dim: int | None
    name: str
    keepdim: bool
    dtype: torch.dtype | None = None


class Distillation(NamedTuple):
    """`flashloss.distillation_loss`. `options` are keywords of `linear_distillation_loss`."""

    class_dim: int
    teacher: Tensor
    options: dict[str, Any]
    scaling: tuple[Any, ...]
    teacher_scaling: tuple[Any, ...]


Ending = CrossEntropy | Picks | LogProbs | Reduction | Distillation


def read_ending(
    operation: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], logits: Tensor
) -> Ending | None:
    """What `operation(*arguments, **keywords)` takes of `logits`, as in `read_step`."""
    name = _NAMES.get(operation)
    if name is None:
        return None
    parameters, rule = _RULES[name]
    values = bind(arguments, keywords, parameters)
    if values is None or values[0] is not logits:
        return None
    ending = rule(logits, dict(zip(parameters, values[1:], strict=True)))
    return ending if ending is not None and None not in getattr(ending, "scaling", ()) else None


def _names_each_token(target: Any, logits: Tensor, class_dim: int | None) -> bool:
    if class_dim is None or not isinstance(target, Tensor) or target.is_floating_point():
        return False
    tokens = list(logits.shape)
    del tokens[class_dim]
    return list(target.shape) == tokens and target.device == logits.device


def _stock_loss(logits: Tensor, call: dict[str, Any]) -> Ending | None:
    class_dim, target, weight = -1 if logits.ndim == 2 else 1, call.pop("target"), call["weight"]
    fits = (
        call.pop("size_average") is None
        and call.pop("reduce") is None
        and call["reduction"] in ("none", "mean", "sum")
        and _names_each_token(target, logits, class_dim)
        and (weight is None or not weight.requires_grad)
    )
    is_nll = "label_smoothing" not in call
    return CrossEntropy(class_dim, target, call, is_stock=True, is_nll=is_nll) if fits else None


def _gather(logits: Tensor, call: dict[str, Any]) -> Ending | None:
    index = call.get("index", call.get("indices"))
    fits = (
        class_dim_of(logits, call["dim"]) == -1
        and not call.get("sparse_grad")
        and isinstance(index, Tensor)
        and index.dtype == torch.int64
        and index.device == logits.device
        and index.shape[:-1] == logits.shape[:-1]
        and index.shape[-1] > 0
    )
    return Picks(-1, index, wraps="indices" in call) if fits else None  # type: ignore[arg-type]


def _reduction(name: str, **more: Any) -> tuple[dict[str, Any], Callable[..., Ending | None]]:
    def read(logits: Tensor, call: dict[str, Any]) -> Ending | None:
        dtype, takes_all = call.get("dtype"), call["dim"] is None
        class_dim = None if takes_all else class_dim_of(logits, call["dim"])
        fits = "dtype" in call and not call["keepdim"] if takes_all else class_dim is not None
        keeps_values = dtype in (None, logits.dtype, torch.float32, torch.float64)
        return Reduction(class_dim, name, call["keepdim"], dtype) if fits and keeps_values else None

    return {"dim": None, "keepdim": False, **more}, read


def _scaling(logits: Tensor, call: dict[str, Any], prefix: str = "") -> tuple[Any, ...]:
    """Takes a direct call's scales and cap out of `call`, as steps. An invalid one gives None."""
    factors = [call.pop(prefix + "logit_scale"), call.pop(prefix + "learned_scale", None)]
    steps = [read_factor(logits, each) for each in factors if each is not None and not _is_1(each)]
    cap = call.pop(prefix + "softcap")
    if cap is not None:
        steps += [read_factor(logits, cap, divides=True), Tanh(), Scale(cap)]
    return tuple(steps)


def _tempered_scaling(logits: Tensor, call: dict[str, Any]) -> tuple[Any, ...]:
    divisors = [call.pop("temperature"), call.pop("learned_temperature")]
    steps = [read_factor(logits, d, True) for d in divisors if d is not None and not _is_1(d)]
    return (*_scaling(logits, call), *steps)


def _is_1(value: Any) -> bool:
    return not isinstance(value, Tensor) and value == 1


def _direct_loss(logits: Tensor, call: dict[str, Any], **more: Any) -> Ending | None:
    dim, target = call.pop("dim"), call.pop("target")
    class_dim = class_dim_of(logits, 1 if dim is None else dim)
    call.pop("inplace_backward", None)
    if call.pop("partial_lse") is not None or not _names_each_token(target, logits, class_dim):
        return None
    scaling = _tempered_scaling(logits, call)
    return CrossEntropy(class_dim, target, call | more, scaling)  # type: ignore[arg-type]


def _direct_nll(logits: Tensor, call: dict[str, Any]) -> Ending | None:
    ending = _stock_loss(logits, call | {"size_average": None, "reduce": None})
    return ending and ending._replace(is_stock=False)  # type: ignore[call-arg]


def _log_probs(logits: Tensor, call: dict[str, Any]) -> Ending | None:
    class_dim = class_dim_of(logits, call["dim"])
    return class_dim and LogProbs(class_dim, call["index"], _tempered_scaling(logits, call))  # type: ignore[return-value]


def _distillation(logits: Tensor, call: dict[str, Any], **more: Any) -> Ending | None:
    class_dim, teacher = class_dim_of(logits, call.pop("dim")), call.pop("teacher")
    scalings = _scaling(logits, call), _scaling(teacher, call, "teacher_")
    learned = call.pop("learned_temperature")
    options = call | more | ({} if learned is None else {"temperature": learned})
    fits = teacher.shape == logits.shape and None not in scalings[1]
    fits = fits and (learned is None or call["temperature"] == 1)
    return Distillation(class_dim, teacher, options, *scalings) if class_dim and fits else None


def _parameters_of(operator: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in arguments_of_operator(operator)[1:]}


_STOCK = dict(
    target=None, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean"
)
_OURS: dict[Any, Callable[..., Ending | None]] = {
    ops.cross_entropy: _direct_loss,
    ops._cross_entropy_holding_gradient: _direct_loss,
    ops.cross_entropy_with_stats: lambda *call: _direct_loss(*call, return_stats=True),
    ops.nll_loss: _direct_nll,
    ops.log_probs: _log_probs,
    ops.distillation_loss: _distillation,
    ops.distillation_loss_with_stats: lambda *call: _distillation(*call, return_stats=True),
}
# For each operation: its parameters after the logits, with their defaults, and its rule.
_RULES: dict[str, tuple[dict[str, Any], Callable[..., Ending | None]]] = {
    "cross_entropy": (_STOCK | {"label_smoothing": 0.0}, _stock_loss),
    "nll_loss": (_STOCK, _stock_loss),
    "gather": ({"dim": None, "index": None, "sparse_grad": False}, _gather),
    "take_along_dim": ({"indices": None, "dim": None}, _gather),
    "logsumexp": _reduction("logsumexp"),
    "argmax": _reduction("argmax"),
    "sum": _reduction("sum", dtype=None),
    "nansum": _reduction("nansum", dtype=None),
    "mean": _reduction("mean", dtype=None),
}
_NAMES = names_by_spelling(_RULES)
for _operator, _rule in _OURS.items():
    _RULES[str(_operator)] = _parameters_of(_operator.default), _rule
    _NAMES |= dict.fromkeys((_operator, _operator.default, str(_operator)), str(_operator))
