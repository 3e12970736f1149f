"""A hook for Megatron-Core: `model(..., labels=labels, output_processor=output_processor)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import distributed
from .._losses.log_probs import linear_log_probs
from .._runtime.devices import device_obstacle
from .._runtime.stats import count_fallback, count_fused
from ._loss_in_head import forward_replaced, hook_obstacle, is_unpatched, is_written_in

__all__ = ["output_processor"]

# Those that Megatron's configuration selects. A backend may give another, with smoothing, say.
_PLAIN_CROSS_ENTROPIES = (
    "fused_vocab_parallel_cross_entropy",
    "liger_cross_entropy",
    "te_cross_entropy",
    "unfused_cross_entropy",
)


def output_processor(
    *,
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    labels: Tensor | None,
    runtime_gather_output: bool | None,
    compute_language_model_loss: Callable[..., Tensor],
    scale_logits: Callable[[Tensor], Tensor],
    config: Any,
    **unused: Any,
) -> Tensor:
    """Each token's loss in shape (batch, sequence), as the model gives it, but without the logits.

    Unless the model has a loss of its own, a negative label has loss 0, and costs no GEMM work. A
    head that we cannot serve runs as in Megatron, and `stats()["megatron"]` gives the reason.
    """
    if labels is None:
        raise ValueError(
            "flashloss: output_processor computes a loss, so it needs labels. "
            "To get the logits, call the model without it"
        )
    weight = output_layer.weight if output_weight is None else output_weight
    call_head = partial(
        output_layer,
        hidden_states,
        weight=output_weight,
        runtime_gather_output=runtime_gather_output,
    )
    reason = _loss_obstacle(compute_language_model_loss, scale_logits)
    if reason := reason or _head_obstacle(output_layer, weight, config):
        count_fallback("megatron", reason, f"output_processor computes the logits: {reason}")
        logits, _ = call_head()
        losses = compute_language_model_loss(labels, scale_logits(logits))
        # Megatron gives a negative label the log-sum-exp. A model's own loss may have any form.
        is_per_token = _is_stock(compute_language_model_loss)
        return losses.masked_fill(labels < 0, 0) if is_per_token else losses

    count_fused("megatron")
    if config.gradient_accumulation_fusion:
        # Otherwise DDP drops our gradient once another use of the head, such as multi-token
        # prediction, has added its own straight to main_grad.
        weight.zero_out_wgrad = True  # type: ignore[union-attr]
    scale = config.mup_output_mult if config.use_mup else 1.0
    # DDP waits for the weight's all-gather in a hook before the layer's forward.
    with forward_replaced(output_layer, partial(_losses, output_layer, labels.T, scale)):
        return call_head().T.contiguous()


def _is_stock(method: Any) -> bool:
    """Whether it is `LanguageModule`'s, which neither a subclass nor a patch has replaced."""
    return is_written_in("megatron.core.models.common.language_module.language_module", method)


def _loss_obstacle(loss: Any, scale_logits: Any) -> str | None:
    if not _is_stock(scale_logits):
        return "the model scales its logits in a way of its own"
    if not _is_stock(loss):
        return "the model has a loss of its own"
    kernel = loss.__self__.vocab_parallel_cross_entropy
    kernel = kernel.func if isinstance(kernel, partial) else kernel
    if not is_written_in("megatron", kernel) or kernel.__name__ not in _PLAIN_CROSS_ENTROPIES:
        return "the model has a cross entropy of its own"
    return None


def _head_obstacle(layer: Any, weight: Tensor, config: Any) -> str | None:
    from megatron.core.tensor_parallel import ColumnParallelLinear

    kind = type(layer)
    if kind is not ColumnParallelLinear or not is_unpatched(
        layer, kind, layer.forward, layer._forward_impl
    ):
        return f"the head is a {kind.__name__} with a forward of its own"
    if config.defer_embedding_wgrad_compute:
        return "defer_embedding_wgrad_compute needs the logits' gradient"
    if config.batch_invariant_mode:
        return "batch_invariant_mode is on"
    # It keeps only what the other head has added to main_grad, and ignores zero_out_wgrad.
    is_shared_and_fused = config.mtp_num_layers and config.gradient_accumulation_fusion
    if is_shared_and_fused and hasattr(weight, "__fsdp_param__"):
        return "Megatron-FSDP would drop our gradient beside that of multi-token prediction"
    is_whole = weight.shape == (layer.output_size_per_partition, layer.input_size)
    if type(weight) is not torch.nn.Parameter or not is_whole:
        return "the weight is quantised, or sharded beyond tensor parallelism"
    return hook_obstacle(layer) or device_obstacle(weight.device)


def _losses(
    layer: Any,
    labels: Tensor,
    scale: float,
    input_: Tensor,
    weight: Tensor | None = None,
    *,
    output_dtype: torch.dtype | None = None,
    **unused: Any,
) -> Tensor:
    """Stands for the layer's forward, and takes its arguments, which a hook may have changed."""
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    hidden, weight = input_, layer.weight if weight is None else weight
    output_dtype = output_dtype or layer.output_dtype
    options: dict[str, Any] = {
        "linear_bias": None if layer.skip_bias_add else layer.bias,
        "logit_scale": scale,
        "logits_dtype": torch.float32 if output_dtype == torch.float32 else None,
    }
    if len(weight) == layer.output_size:
        return 0 - linear_log_probs(hidden, weight, labels, **options)
    if layer.sequence_parallel:  # The gather's backward then sums the gradient over the ranks.
        hidden = gather_from_sequence_parallel_region(hidden, group=layer.tp_group)
    options |= {"group": layer.tp_group, "sum_input_gradient": layer.allreduce_dgrad}
    return 0 - distributed.linear_log_probs(hidden, weight, labels, **options)
