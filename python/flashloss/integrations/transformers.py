"""Losses for Hugging Face transformers' causal language models."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._fusion.eager.deferred_logits import DeferredLogits
from .._losses.class_losses import cross_entropy_like_stock
from .._losses.errors import check_type
from .._runtime.devices import device_obstacle
from .._runtime.stats import count_fallback, count_fused
from .._torch.compiler import is_exporting
from . import _flash_attn
from ._automatic_head import fuse_calls_of
from ._fused_head import Options, install
from ._patch import HasMoved, Patch

__all__ = ["causal_lm_loss", "disable", "enable", "fuse_head"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **model_keywords: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, without its float32 copy of the logits.

    Use it as `model.loss_function = causal_lm_loss`, or call `enable`. Logits that we cannot serve
    go to `ForCausalLMLoss`, and `stats()["transformers"]` gives the reason.

    Args:
        logits: Shape (*tokens, vocab_size).
        labels: The tokens themselves: position i is scored on label i + 1.
        vocab_size: The number of classes.
        num_items_in_batch: Divides the summed loss, in place of the number of kept labels.
        ignore_index: The label of tokens that do not count.
        shift_labels: Labels that are shifted already. They take the place of `labels`.
        model_keywords: Models pass on every keyword that they were called with. Unused.
    """
    if shift_labels is None:
        if labels is None:
            raise ValueError("causal_lm_loss needs labels or shift_labels")
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    obstacle = _obstacle(logits)
    if obstacle is not None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        count_fallback("transformers", obstacle)
        count: Any = num_items_in_batch  # It takes a number too, despite its annotation.
        return ForCausalLMLoss(
            logits, None, vocab_size, count, ignore_index, shift_labels.contiguous()
        )
    count_fused("transformers")
    if logits.shape[-1] != vocab_size:
        logits = logits.view(-1, vocab_size)
    tokens = logits.shape[:-1]
    if shift_labels.numel() != tokens.numel():
        raise ValueError(
            f"labels of shape {tuple(shift_labels.shape)} do not match logits of shape "
            f"{tuple(logits.shape)}"
        )
    target = shift_labels.to(logits.device).reshape(tokens)
    divisor = num_items_in_batch
    if isinstance(divisor, Tensor):
        divisor = divisor.to(logits.device).reshape(())  # DataParallel makes it 1-D
    return cross_entropy_like_stock(logits, target, ignore_index=ignore_index, normalizer=divisor)


def _obstacle(logits: Tensor) -> str | None:
    if not isinstance(logits, DeferredLogits) and hasattr(logits, "placements"):
        return "DTensor"
    return device_obstacle(logits.device)


def enable() -> None:
    """Makes `causal_lm_loss` the loss of every model that would use `ForCausalLMLoss`.

    It also fuses each head that gains by it, unless the setting `fuse_heads` is off. That includes
    the models that exist already. It does not import transformers.
    """
    _PATCH.enable()
    _PEFT_PATCH.enable()
    _flash_attn.PATCH.enable()


def disable() -> None:
    """Undoes `enable`. A model that was given `causal_lm_loss` or `fuse_head` keeps it."""
    _PATCH.disable()
    _PEFT_PATCH.disable()
    _flash_attn.PATCH.disable()


def _patch_models(modeling: ModuleType) -> Callable[[], None]:
    # LOSS_MAPPING must stay as it is: Trainer looks there to decide how it counts the labels.
    model_type: Any = getattr(modeling, "PreTrainedModel", None)
    original: Any = getattr(model_type, "loss_function", None)
    default = getattr(modeling, "LOSS_MAPPING", {}).get("ForCausalLM")
    if not isinstance(original, property) or default is None:
        raise HasMoved("its models do not find their loss_function in LOSS_MAPPING")
    get_original: Any = original.fget

    def loss_function(model: Any) -> Any:
        function = get_original(model)
        is_default = function is default and not hasattr(model, "_loss_function")
        return causal_lm_loss if is_default and not is_exporting() else function

    model_type.loss_function = original.getter(loss_function)
    undo = ExitStack()
    undo.callback(setattr, model_type, "loss_function", original)
    undo.callback(fuse_calls_of(model_type))
    return undo.close


def _fuse_under_adapters(tuners: ModuleType) -> Callable[[], None]:
    """Before 0.21, peft calls its model's `forward` directly."""
    if not hasattr(tuners, "BaseTuner"):
        raise HasMoved("it has no BaseTuner")
    return fuse_calls_of(tuners.BaseTuner)


_PATCH = Patch("transformers", "transformers.modeling_utils", _patch_models)
_PEFT_PATCH = Patch("transformers", "peft.tuners.tuners_utils", _fuse_under_adapters, "peft")


def fuse_head(
    model: _Model, *, fuse_evaluation: bool = False, token_metrics: bool = False
) -> _Model:
    """Makes a language model train through `linear_cross_entropy`, and returns it.

    A call with `labels=`, in training mode and with gradients on, then returns `logits=None`, and
    one without labels returns deferred logits. If the model's loss function is transformers'
    default, it becomes `causal_lm_loss`. `flashloss.fuse_head` never returns None for the logits.

    Args:
        model: A transformers model, or a wrapper that holds one, such as a `PeftModel`.
        fuse_evaluation: Fuses calls with `labels=` in evaluation mode and under `no_grad`, too.
        token_metrics: Adds `token_accuracy` and `entropy` to the output of a fused call. Both are
            means over the tokens that count.
    """
    check_type("model", model, torch.nn.Module)
    if not fuse_models(model, Options(fuse_evaluation, token_metrics)):
        raise ValueError(
            "fuse_head needs a transformers model whose get_output_embeddings() gives its head, "
            f"and {type(model).__name__} holds none. flashloss.fuse_head also takes an nn.Linear"
        )
    return model


def fuse_models(holder: torch.nn.Module, options: Options) -> bool:
    """Fuses the head of each transformers model in `holder`, and tells whether there is one."""
    from transformers import PreTrainedModel
    from transformers.loss.loss_utils import ForCausalLMLoss

    owners = [
        module
        for module in holder.modules()
        if isinstance(module, PreTrainedModel)
        and module.get_output_embeddings() in module.modules()
    ]
    for owner in owners:
        if owner.loss_function in (ForCausalLMLoss, causal_lm_loss):
            owner.loss_function = causal_lm_loss
        install(owner, options)
    return bool(owners)
