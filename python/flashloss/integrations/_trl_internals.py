"""All that we know of TRL's private names, which are those of TRL 1.20.

TRL's trainers never call the model's head. They pass its operands to one autograd Function, which
`trl.trainer.utils` looks up by name at each call. The distillation trainer has a Function of its
own, and the GKD trainer takes a loss of whole logits.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime.stats import count_fallback, count_fused
from ._patch import HasMoved

MODULE = "trl.trainer.utils"
DISTILLATION_MODULE = "trl.trainer.distillation_trainer"
GKD_MODULE = "trl.experimental.gkd.gkd_trainer"
TILE_TOKENS = 4096
"""TRL's head holds the logits of this many tokens, and of a request's `chunk_size` classes."""
_FUNCTION = "_ChunkedLogProbFunction"

_Undo = Callable[[], None]


class Request(NamedTuple):
    """The Function's arguments. The logits are softcapped after the scale, then tempered."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    """The fields of `Reply` that are wanted besides `log_probs`."""
    support_ids: Tensor | None
    """For each token, the classes over which to normalise, in place of all."""
    score_ids: Tensor | None
    """For each token, more classes whose log-probabilities are wanted. -1 is padding."""


class Reply(NamedTuple):
    """The Function's results, for each token. The first two and the last are differentiable."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


class DivergenceRequest(NamedTuple):
    """The arguments of the distillation trainer's Function. Its logits are float32.

    It gives each token's divergence, and the student's entropy without a gradient.
    """

    student_hidden: Tensor
    student_weight: Tensor
    student_bias: Tensor | None
    teacher_hidden: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    beta: float
    temperature: float
    student_logit_scale: float
    student_final_logit_softcapping: float | None
    teacher_logit_scale: float
    teacher_final_logit_softcapping: float | None


class GkdRequest(NamedTuple):
    """The arguments of the GKD trainer's loss, a static method."""

    student_logits: Tensor
    teacher_logits: Tensor
    labels: Tensor | None
    """Only says which tokens count: those that are not -100."""
    beta: float
    temperature: float
    reduction: str
    """Its "batchmean" divides by the tokens that count, or without labels by the first size."""
    num_items_in_batch: Tensor | int | None
    """The divisor, whatever the reduction."""


# These send a request to `serve`, and to TRL's own code if that gives the reason for a fallback in
# place of a reply. Each returns its undo.


def replace_head(module: ModuleType, serve: Callable[[Request], Reply | str]) -> _Undo:
    fields = getattr(getattr(module, "FusedCausalLMOutput", None), "__annotations__", ())
    if tuple(fields) != ("loss", *Reply._fields, "label_mask", "aux_loss"):
        raise HasMoved(f"{_FUNCTION} gives other results")
    return _replace_function(module, _FUNCTION, Request, serve)


def replace_divergence(
    module: ModuleType, serve: Callable[[DivergenceRequest], tuple[Tensor, Tensor] | str]
) -> _Undo:
    return _replace_function(module, "ChunkedDivergenceFunction", DivergenceRequest, serve)


def replace_gkd_loss(module: ModuleType, serve: Callable[[GkdRequest], Tensor | str]) -> _Undo:
    trainer, name = getattr(module, "GKDTrainer", None), "generalized_jsd_loss"
    original = inspect.getattr_static(trainer, name, None)
    if not isinstance(original, staticmethod):
        raise HasMoved(f"GKDTrainer has no static method {name}")
    stock = original.__func__
    setattr(trainer, name, staticmethod(_diverted(name, stock, stock, GkdRequest, serve)))
    return lambda: setattr(trainer, name, original)


def _replace_function(module: ModuleType, name: str, request: Any, serve: Callable) -> _Undo:
    original: Any = getattr(module, name, None)
    if not hasattr(original, "forward"):
        raise HasMoved(f"{module.__name__} has no Function {name}")
    apply = _diverted(name, original.apply, partial(original.forward, None), request, serve)
    setattr(module, name, SimpleNamespace(apply=apply, forward=original.forward))
    return lambda: setattr(module, name, original)


def _diverted(
    name: str, stock: Callable, declared_as: Callable, request: Any, serve: Callable
) -> Callable:
    signature = inspect.signature(declared_as)
    if tuple(signature.parameters) != request._fields:
        raise HasMoved(f"{name} takes other arguments")

    def call(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        reply = serve(request(*bound.args))
        if isinstance(reply, str):
            count_fallback("trl", reply)
            return stock(*arguments, **keywords)
        count_fused("trl")
        return reply

    return call
