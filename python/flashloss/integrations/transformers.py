"""Losses for Hugging Face transformers' causal language models."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._functional import cross_entropy
from ._deferred_logits import DeferredLogits, deferred_cross_entropy
from ._fused_head import install

__all__ = ["causal_lm_loss", "fuse_head"]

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

    Use it as `model.loss_function = causal_lm_loss`.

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
    if isinstance(logits, DeferredLogits):
        return deferred_cross_entropy(logits, target, ignore_index=ignore_index, normalizer=divisor)
    return cross_entropy(logits, target, dim=-1, ignore_index=ignore_index, normalizer=divisor)


def fuse_head(model: _Model) -> _Model:
    """Makes a causal language model train through `linear_cross_entropy`, and returns it.

    A call with `labels=`, in training mode and with gradients on, then returns `logits=None`. Other
    calls get their logits. So does one whose head or loss cannot be fused, with a warning. If the
    model's loss function is transformers' default, it becomes `causal_lm_loss`.

    Args:
        model: A transformers model, or a wrapper that holds one, such as a `PeftModel`.
    """
    from transformers import PreTrainedModel
    from transformers.loss.loss_utils import ForCausalLMLoss

    owners = [
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel)
        and module.get_output_embeddings() in module.modules()
    ]
    if not owners:
        raise ValueError(
            "fuse_head needs a transformers model whose get_output_embeddings() gives its head, "
            f"and {type(model).__name__} holds none"
        )
    for owner in owners:
        if owner.loss_function is ForCausalLMLoss:
            owner.loss_function = causal_lm_loss
        install(owner)
    return model
