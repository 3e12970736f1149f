"""All that we know of TRL's private names.

From 1.15 on, TRL's trainers never call the model's head. They pass its operands to one autograd
Function, which `trl.trainer.utils` looks up by name at each call. The distillation trainer has a
Function of its own, and the GKD trainer takes a loss of whole logits. Earlier trainers read the
model's logits, except that SFT has a chunked head in the later of those releases.
"""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime.stats import count_fallback, count_fused
from ._patch import HasMoved

RELEASES = "0.24 to 1.21"
MODULE = "trl.trainer.utils"
SFT_MODULE = "trl.trainer.sft_trainer"
DISTILLATION_MODULE = "trl.trainer.distillation_trainer"
GKD_MODULE = "trl.experimental.gkd.gkd_trainer"
TILE_TOKENS = 4096
"""TRL's head holds the logits of this many tokens, and of a request's `chunk_size` classes."""
_FUNCTION = "_ChunkedLogProbFunction"
_SFT_FUNCTION = "_chunked_cross_entropy_loss"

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
    support_ids: Tensor | None = None
    """For each token, the classes over which to normalise, in place of all. It came with 1.17."""
    score_ids: Tensor | None = None
    """For each token, more classes whose log-probabilities are wanted. -1 is padding."""
    vocab_size: int | None = None
    """The head's rows from this one on are padding. It came with 1.21."""


class Reply(NamedTuple):
    """The Function's results, for each token. The first two and the last are differentiable."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


class SftRequest(NamedTuple):
    """The arguments of SFT's chunked head before 1.15.

    It gives the loss, and the sums of the right predictions, of the entropies and of the tokens.
    """

    hidden_states: Tensor
    lm_head_weight: Tensor
    chunk_size: int
    """In tokens."""
    labels: Tensor | None
    shift_labels: Tensor | None
    num_items_in_batch: Tensor | int | None
    logit_scale: float
    final_logit_softcapping: float | None
    lm_head_bias: Tensor | None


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
    vocab_size: int | None = None
    """Both heads' rows from this one on are padding. It defaults to the student's count."""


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
    num_items_in_batch: Tensor | int | None = None
    """The divisor, whatever the reduction."""


def reads_logits() -> bool:
    """Whether the imported release is one whose trainers call the model's head."""
    version = getattr(sys.modules["trl"], "__version__", "")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if () < release < (0, 24):
        raise HasMoved("it is too old")
    return () < release < (1, 15)


def came_through_switch(output: Any) -> bool:
    """Whether a model's output is that of TRL's `forward`, and its chunked head is replaced."""
    home = sys.modules.get(type(output).__module__)
    heads = (
        getattr(home, _SFT_FUNCTION, None),
        getattr(getattr(home, _FUNCTION, None), "apply", None),
    )
    return any(getattr(each, "__module__", None) == __name__ for each in heads)


def keep_from_triton(module: ModuleType, is_deferred: Callable[[Tensor], bool]) -> _Undo:
    """TRL 1.14 hands CUDA logits to a kernel, which would compute deferred ones."""
    name = "_supports_trl_loss_kernel"
    original: Any = getattr(module, name, None)
    if original is None:
        return lambda: None

    def supports(logits: Tensor, *arguments: Any, **keywords: Any) -> bool:
        return not is_deferred(logits) and original(logits, *arguments, **keywords)

    setattr(module, name, supports)
    return lambda: setattr(module, name, original)


# These send a request to `serve`, and to TRL's own code if that gives the reason for a fallback in
# place of a reply. Each returns its undo.


def replace_head(module: ModuleType, serve: Callable[[Request], Reply | str]) -> _Undo:
    fields = getattr(getattr(module, "FusedCausalLMOutput", None), "__annotations__", ())
    count = len(Reply._fields) - ("score_log_probs" not in fields)
    if tuple(fields) != ("loss", *Reply._fields[:count], "label_mask", "aux_loss"):
        raise HasMoved(f"{_FUNCTION} gives other results")

    def serve_this_release(request: Request) -> tuple[Any, ...] | str:
        reply = serve(request)
        return reply if isinstance(reply, str) else reply[:count]

    return _replace_function(module, _FUNCTION, Request, serve_this_release)


def replace_sft_head(
    module: ModuleType, serve: Callable[[SftRequest], tuple[Tensor, ...] | str]
) -> _Undo:
    name = _SFT_FUNCTION
    original = getattr(module, name, None)
    if original is None:
        return lambda: None
    setattr(module, name, _diverted(name, original, original, SftRequest, serve))
    return lambda: setattr(module, name, original)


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
    # An earlier release lacks the fields that have defaults.
    count = max(len(signature.parameters), len(request._fields) - len(request._field_defaults))
    if tuple(signature.parameters) != request._fields[:count]:
        raise HasMoved(f"{name} takes other arguments")

    def call(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        with _gathered([each for each in bound.args if hasattr(each, "ds_id")]):
            reply = serve(request(*bound.args))
        if isinstance(reply, str):
            count_fallback("trl", reply)
            return stock(*arguments, **keywords)
        count_fused("trl")
        return reply

    return call


def _gathered(partitioned: list[Tensor]) -> AbstractContextManager[Any]:
    """Some of TRL's heads gather the parameters of DeepSpeed ZeRO-3 only within themselves."""
    gather = getattr(sys.modules[MODULE], "maybe_gather_lm_head_ctx", None)
    return gather(*partitioned) if partitioned and gather else nullcontext()
