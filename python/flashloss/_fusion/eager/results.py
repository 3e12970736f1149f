"""Computes what an ending takes of deferred logits, without the logits."""

from typing import Any

import torch
from torch import Tensor

from ..rules.endings import CrossEntropy, Distillation, Ending, LogProbs, Picks, Reduction
from ..rules.formula import NO_IGNORE_INDEX
from ..rules.steps import with_copy
from . import passes
from .form import Form
from .head_call import HeadCall, is_capturing
from .token_metrics import TokenMetrics


def result_of(ending: Ending, call: HeadCall, form: Form, logits: Tensor, teacher: Any) -> Any:
    """None if the head cannot give it. `logits` tell only their shape, dtype and device."""
    form = _after(form, getattr(ending, "scaling", ()))
    if form is None or ending.class_dim not in (None, form.folded.class_dim):
        return None
    if isinstance(ending, Reduction):
        return _reduction(ending, call, form, logits)
    if form.is_piece and torch.compiler.is_compiling() and passes.trains_weight(form.whole()):
        return None  # A graph would hold a gradient of the weight for each piece.
    if form.is_piece:
        call.note_piece(form, logits)
    if isinstance(ending, Picks):
        classes = ending.classes % logits.shape[-1] if ending.wraps else ending.classes
        return _picks(classes.to(_device_of(form)), call, form, logits.dtype)
    if isinstance(ending, CrossEntropy) and (ending.is_nll or ending.is_stock):
        fits = form.folded.gives_softmax() and not (ending.is_nll and form.folded.kind == "logits")
    else:
        fits = form.folded.kind == "logits"
    if not fits:
        return None
    if isinstance(ending, CrossEntropy):
        return _cross_entropy(ending, call, form, logits)
    if isinstance(ending, LogProbs):
        return _widened(_log_probs(ending, call, form, logits), logits)
    return _widened(_widened(_distillation(ending, form, teacher), logits), ending.teacher)


def _after(form: Any, steps: tuple[Any, ...]) -> Any:
    for step in steps:
        form = form and form.then(with_copy(step))
    return form


def _device_of(form: Form) -> torch.device:
    """The logits may have moved to another GPU."""
    return form.operands.hidden.device


def moved_to(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def _beside(form: Form, options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: each.to(_device_of(form)) if isinstance(each, Tensor) and each.is_cuda else each
        for name, each in options.items()
    }


def _widened(result: Any, logits: Tensor) -> Any:
    """Our direct calls give float64 for logits that were cast to it."""
    if result is None or logits.dtype != torch.float64:
        return result
    if isinstance(result, Tensor):
        return result.double()
    return tuple(each.double() if each.is_floating_point() else each for each in result)


def _cross_entropy(ending: CrossEntropy, call: HeadCall, form: Form, logits: Tensor) -> Any:
    options, target = _beside(form, ending.options), moved_to(_device_of(form), ending.target)
    returns_stats = options.pop("return_stats", False)
    result = passes.cross_entropy(call, form, target, options, returns_stats or call.wants_metrics)
    if call.wants_metrics:
        if call.metrics is None:
            call.metrics = TokenMetrics.of(result, target)
        result = result if returns_stats else result.loss
    if not ending.is_stock:
        return tuple(_widened(result, logits)) if returns_stats else _widened(result, logits)
    is_widened = logits.dtype.itemsize == 2 and torch.is_autocast_enabled(logits.device.type)
    return result if is_widened or result.dtype == logits.dtype else result.to(logits.dtype)


def _picks(index: Tensor, call: HeadCall, form: Form, dtype: torch.dtype) -> Tensor | None:
    kind = form.folded.kind
    if kind not in ("logits", "log_softmax", "softmax"):
        return None
    if index.shape[-1] == 1:
        options = {"ignore_index": NO_IGNORE_INDEX, "reduction": "none"}
        result = passes.cross_entropy(call, form, index.squeeze(-1), options, kind == "logits")
        values = (result.logprob if kind == "logits" else -result).unsqueeze(-1)
    else:  # Where stock raises for a negative index, we must not take it for "none".
        values = passes.log_probs(call, form, index.where(index >= 0, 2**31))
    if kind == "logits":  # If the program subtracts the logsumexp again, their gradients cancel.
        values = values + passes.statistic(call, form, "lse").unsqueeze(-1)
    values = values.exp() if kind == "softmax" else values
    return (values if form.folded.sign > 0 else -values).to(dtype)


def _log_probs(ending: LogProbs, call: HeadCall, form: Form, logits: Tensor) -> Tensor:
    index = ending.classes.to(_device_of(form))
    if index.ndim == logits.ndim:
        return passes.log_probs(call, form, index)
    return passes.log_probs(call, form, index.unsqueeze(-1)).squeeze(-1)


def _distillation(ending: Distillation, form: Form, teacher: Any) -> Any:
    teacher = _after(teacher, ending.teacher_scaling)
    fits = (
        teacher is not None
        and teacher.folded.gives_softmax()
        and teacher.folded.class_dim == form.folded.class_dim
        and not teacher.folded.has_learned_scale
        and _device_of(teacher) == _device_of(form)
    )
    if not fits:
        return None
    with torch.no_grad():
        formula = teacher.formula()
    formula = formula._replace(input=formula.input.detach(), weight=formula.weight.detach())
    formula = formula._replace(bias=None if formula.bias is None else formula.bias.detach())
    result = form.formula().head_distillation(formula, **_beside(form, ending.options))
    return result if isinstance(result, Tensor) else tuple(result)


def _reduction(ending: Reduction, call: HeadCall, form: Form, logits: Tensor) -> Tensor | None:
    folded, dtype = form.folded, ending.dtype or logits.dtype
    if ending.name == "argmax":
        if folded.sign < 0 or "*" in folded.kind:
            return None
        values, dtype = passes.statistic(call, form, "argmax"), torch.int64
    elif ending.name == "logsumexp":
        if folded.kind != "logits":
            return None
        values = passes.statistic(call, form, "lse")
    else:
        classes = logits.shape[folded.class_dim]
        sums = _sums_of_rows(call, form, classes)
        if sums is None or (ending.name == "nansum" and _may_hide_nan(sums)):
            return None
        values = sums * (folded.sign / classes if ending.name == "mean" else folded.sign)
        if ending.class_dim is None:
            values = getattr(values, ending.name)()
    if ending.dtype is None and ending.name in ("sum", "logsumexp") and _autocast_widens(logits):
        dtype = torch.float32
    return (values.unsqueeze(folded.class_dim) if ending.keepdim else values).to(dtype, copy=True)


def _may_hide_nan(sums: Tensor) -> bool:
    """A row with a finite sum has no NaN. It takes the host to find out."""
    return torch.compiler.is_compiling() or is_capturing(sums.device) or not sums.isfinite().all()


def _autocast_widens(logits: Tensor) -> bool:
    return logits.is_cuda and torch.is_autocast_enabled("cuda") and logits.dtype.itemsize == 2


def _sums_of_rows(call: HeadCall, form: Form, classes: int) -> Tensor | None:
    kind = form.folded.kind
    if kind == "softmax * log_softmax":
        return -passes.statistic(call, form, "entropy")
    if kind == "softmax * logits":
        return passes.statistic(call, form, "lse") - passes.statistic(call, form, "entropy")
    if kind == "softmax":
        return None
    formula = form.formula()
    if form.folded.cap is None:
        sums = formula.sums_of_rows()
        return sums if kind == "logits" else sums - classes * passes.statistic(call, form, "lse")
    # With all of its target smoothed away, a cross entropy is the mean of the log-probabilities.
    target = formula.input.new_zeros(formula.input.shape[:-1], dtype=torch.int64)
    options = {"ignore_index": NO_IGNORE_INDEX, "reduction": "none", "label_smoothing": 1.0}
    stats = passes.cross_entropy(call, form, target, options, wants_stats=True)
    return classes * (stats.lse - stats.loss if kind == "logits" else -stats.loss)
