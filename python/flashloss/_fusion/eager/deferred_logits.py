"""The logits of a fused head: a tensor that costs nothing unless something reads it.

It is a real tensor in a real autograd graph, so whatever a program does with it is right. Beside
that it follows the operations that the rules know. A loss or a statistic takes this shortcut for as
long as nothing else has used the logits.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ..._torch.eager import tree_map_only, without_subclass_functions
from ..rules.calls import names_by_spelling
from ..rules.endings import Distillation, read_ending
from ..rules.reading import is_in_place, read_step
from ..rules.steps import Cut, Detach, Select, Slice, Step, with_copy
from .form import ALL, Form
from .head_call import HeadCall
from .held_weight import READS_NO_VALUES, WatchedParameter
from .results import result_of

# Dynamo presents a method that is written in Python by its getter, which it then cannot call.
METHOD_GETTERS = {
    each.__get__: name for name, each in vars(Tensor).items() if inspect.isfunction(each)
}
WATCHES_GRADIENT = ("register_hook", "retain_grad")
PLAIN_TYPES = (Tensor, torch.nn.Parameter, WatchedParameter)

_OF_TWO = names_by_spelling(["add", "mul"])
# These take only the dtype and the device of the argument at this position.
_IMITATES = {
    **{getattr(Tensor, f"new_{name}"): 0 for name in "empty full ones tensor zeros".split()},
    Tensor.to: 1,
    Tensor.type_as: 1,
}


class DeferredLogits(Tensor):
    """What the eager and the compiled form share."""

    call: HeadCall
    form: Form

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        with without_subclass_functions():
            return _apply(function, arguments, keywords or {})

    def _is_as_made(self) -> bool:
        """Whether `form` still gives this tensor's history, as well as its values."""
        raise NotImplementedError

    def _put_off(self, function: Any, arguments: Any, keywords: Any, writes: bool) -> Any:
        """Calls a function that folds, so that it costs nothing."""
        raise NotImplementedError

    def _adopt(self, result: Tensor, form: Form, step: Any) -> Tensor:
        """Makes deferred logits of what `_put_off` gave."""
        raise NotImplementedError

    def _selection(self, step: Select) -> Any:
        """What to index with in place of the mask, which the program may go on to change."""
        raise NotImplementedError

    def _finish(self, result: Any, function: Any, arguments: Any, keywords: Any) -> Any:
        """What the program gets for a result of the head."""
        return result

    def _use_in(self, function: Any) -> Tensor:
        """Notes a use in a function that does not fold, and returns the tensor to give to it."""
        raise NotImplementedError

    def _as_output(self) -> Tensor:
        """What a model returns for these."""
        raise NotImplementedError


def name_of(function: Any) -> str:
    name = METHOD_GETTERS.get(function) or getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def _apply(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if function in READS_NO_VALUES:
        return function(*arguments, **keywords)
    if METHOD_GETTERS.get(function) == "split":
        return functools.partial(_split, arguments[0])
    if function is Tensor.__iter__:  # Only Dynamo asks.
        return iter(_apply(torch.unbind, arguments, {}))
    if function in _IMITATES and len(arguments) > _IMITATES[function]:
        arguments, model = list(arguments), arguments[_IMITATES[function]]
        if isinstance(model, DeferredLogits):
            arguments[_IMITATES[function]] = torch.empty(0, dtype=model.dtype, device=model.device)
    deferred, others, are_fresh = [], [], True
    for each in (*arguments, *keywords.values()):
        if isinstance(each, DeferredLogits):
            deferred.append(each)
            are_fresh = are_fresh and not each.call.is_used and each._is_as_made()
        elif isinstance(each, Tensor):
            others.append(each)
    if deferred and are_fresh and _can_take(deferred[0], others):
        for fold in (_end, _step, _combine):
            result = fold(deferred, function, arguments, keywords)
            if result is not None:
                return result

    arguments, keywords = tree_map_only(
        DeferredLogits, lambda logits: logits._use_in(function), (arguments, keywords)
    )
    if function in METHOD_GETTERS:
        return getattr(arguments[0], METHOD_GETTERS[function])
    return function(*arguments, **keywords)


def _split(logits: DeferredLogits, split_size: Any, dim: int = 0) -> Any:
    return torch.split(logits, split_size, dim)


def _can_take(logits: DeferredLogits, others: list[Tensor]) -> bool:
    """Detached logits are served without a graph, so no other tensor may need a gradient."""
    forbids_gradient = logits.form.is_detached and torch.is_grad_enabled()
    for each in others:
        if type(each) not in PLAIN_TYPES or (forbids_gradient and each.requires_grad):
            return False
    return True


def _end(deferred: list[DeferredLogits], function: Any, arguments: Any, keywords: Any) -> Any:
    logits = deferred[0]
    ending = read_ending(function, arguments, keywords, logits)
    if ending is None:
        return None
    teacher = None
    if isinstance(ending, Distillation):
        if len(deferred) != 2 or deferred[1] is not ending.teacher or deferred[1].requires_grad:
            return None
        teacher = deferred[1].form
    elif len(deferred) > 1:
        return None
    values = (*arguments, *keywords.values())
    learns = logits.requires_grad or any(getattr(each, "requires_grad", False) for each in values)
    with torch.set_grad_enabled(torch.is_grad_enabled() and learns and not logits.form.is_detached):
        result = result_of(ending, logits.call, logits.form, logits, teacher)
    if result is None:
        return None
    for each in deferred:
        each.call.gave_result = True
        each.call.history.count_fused()
    return logits._finish(result, function, arguments, keywords)


def _step(deferred: list[DeferredLogits], function: Any, arguments: Any, keywords: Any) -> Any:
    logits, writes = deferred[0], is_in_place(function)
    step: Any = read_step(function, arguments, keywords, logits)
    if step is None:
        return None
    detaches = logits.requires_grad and (isinstance(step, Detach) or not torch.is_grad_enabled())
    is_alone = len(deferred) == 1 or (deferred[1] is logits and not hasattr(step, "operand"))
    if not is_alone or (detaches and writes):
        return None
    if isinstance(step, Select):
        step = Select(logits._selection(step))
        arguments = logits, step.operand
    step = with_copy(step)
    start = logits.form.but(is_detached=True) if detaches else logits.form
    form = start.then(Slice((), ALL) if isinstance(step, Cut) else step)
    if form is None:
        return None
    result = logits._put_off(function, arguments, keywords, writes)
    if isinstance(step, Cut):
        return _adopt_parts(logits, result, start.but(is_piece=True), step.dim)
    if result is logits and not writes:
        return logits
    if isinstance(step, Slice) and 2 * result.shape[:-1].numel() <= logits.shape[:-1].numel():
        form = form.but(is_piece=True)
    return logits._adopt(result, form, step)


def _adopt_parts(logits: DeferredLogits, parts: Any, start: Form, dim: int) -> tuple[Tensor, ...]:
    adopted, first = [], 0
    for part in parts:
        keeps_dim = part.ndim == logits.ndim
        end = first + (part.shape[dim] if keeps_dim else 1)
        step: Step = Slice((*[ALL] * dim, slice(first, end) if keeps_dim else first), ALL)
        adopted.append(logits._adopt(part, start.then(step), step))  # type: ignore[arg-type]
        first = end
    return tuple(adopted)


def _combine(deferred: list[DeferredLogits], function: Any, arguments: Any, keywords: Any) -> Any:
    if function not in _OF_TWO or keywords or len(deferred) != 2:
        return None
    # The wider head decides the dtype of a sum.
    first, second = deferred
    if first.form.operands.hidden.shape[-1] < second.form.operands.hidden.shape[-1]:
        first, second = second, first
    if first.call is not second.call or first.shape != second.shape:
        return None
    form = (Form.plus if _OF_TWO[function] == "add" else Form.times)(first.form, second.form)
    if form is None:
        return None
    if not torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
        form = form.but(is_detached=True)
    return first._adopt(first._put_off(function, arguments, keywords, False), form, None)


def settle(output: Any, drops_logits: bool, metrics: list[Any]) -> Any:
    """A model's output, with None for logits that its loss did without, if it `drops_logits`.

    The metrics of their losses are added to `metrics`.
    """
    if isinstance(output, DeferredLogits):
        if output.call.metrics is not None:
            metrics.append(output.call.metrics)
        if drops_logits and output.call.gave_result and not output.call.is_used:
            return None
        with without_subclass_functions():
            return output._as_output()
    if type(output) in (tuple, list):
        return type(output)([settle(item, drops_logits, metrics) for item in output])
    if isinstance(output, dict):
        for key, value in list(output.items()):
            if isinstance(value, (DeferredLogits, tuple, list, dict)):
                output[key] = settle(value, drops_logits, metrics)
    return output
