"""Cross entropy, of logits or of a head, and the negative log-likelihood."""

import torch
from torch import Tensor

from .._runtime.library import ops
from .arguments import constants, index_to_ignore, sample_options, scaling_options
from .errors import explain_failure, require_tensors
from .results import CrossEntropyStats, may_return_stats


@may_return_stats
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    temperature: Tensor | float = 1.0,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    partial_lse: Tensor | None = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
) -> Tensor | CrossEntropyStats:
    """`F.cross_entropy` of `softcap * tanh(input * logit_scale / softcap) / temperature`.

    The result is float32 for 16-bit input. Arguments not listed are as in `F.cross_entropy`.

    Args:
        input: Logits, with any strides.
        target: Class indices (int64, int32 or uint8), or probabilities in the shape of `input`.
        dim: The class dimension. None means 1, or 0 for a single sample.
        ignore_index: The target of samples that do not count. None means -100.
        logit_scale: Multiplies the logits before the softcap. A 0-dim tensor gets its gradient.
        softcap: The bound of the scaled logits. None leaves them unbounded.
        temperature: Divides the logits after the softcap. It too may be a 0-dim tensor.
        z_loss: Adds `z_loss * logsumexp**2` to each kept sample's loss, without class weights.
        sample_weight: Multiplies each sample's loss, and leaves the divisor of "mean" alone. It
            broadcasts to the samples.
        normalizer: A number or 0-dim tensor that replaces the divisor of "mean".
        partial_lse: Shape (*samples, K): the log-sum-exps of K slices that make up each row, taken
            after scale, softcap and temperature. It spares the forward from reading the row.
        inplace_backward: Lets the gradient take the memory of `input` if nothing else holds it.
        return_stats: Returns `CrossEntropyStats` instead of the loss. Needs class indices.
    """
    require_tensors(input=input, target=target)
    try:
        operator = ops.cross_entropy_with_stats if return_stats else ops.cross_entropy
        result = operator.default(
            input,
            target,
            weight,
            **constants(label_smoothing=label_smoothing, z_loss=z_loss),
            **sample_options(input, ignore_index, reduction, sample_weight, normalizer),
            **scaling_options(input, logit_scale, softcap, temperature),
            dim=dim,
            partial_lse=partial_lse,
            inplace_backward=inplace_backward,
        )
        return CrossEntropyStats(*result) if return_stats else result
    except Exception:
        explain_failure(cross_entropy, locals())
        raise


@may_return_stats
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
    max_saved_bytes: int | None = None,
    low_memory: bool | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    temperature: Tensor | float = 1.0,
    z_loss: float = 0.0,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    return_stats: bool = False,
) -> Tensor | CrossEntropyStats:
    """`cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, a chunk at a time.

    Arguments not listed are as in `cross_entropy`.

    Args:
        input: Shape (*tokens, hidden).
        linear_weight: Shape (classes, hidden).
        target: Class indices of shape (*tokens).
        linear_bias: Shape (classes,). Beside 16-bit operands it may be float32, and is not rounded.
        chunk_size: How many tokens' logits exist at once. None chooses from the shapes.
        logits_dtype: None is whichever is fastest. With torch.float32 the logits are never rounded
            to 16 bits, and with the input's dtype they always are, as `F.linear` rounds them.
        max_saved_bytes: The most logits to keep for the backward, which saves it a GEMM. None asks
            the setting of that name.
        low_memory: Holds no float32 copy of the weight's gradient and fewer logits at once, for
            one more GEMM. None asks the setting of that name.
    """
    require_tensors(input=input, linear_weight=linear_weight, target=target)
    try:
        operator = ops.linear_cross_entropy_with_stats if return_stats else ops.linear_cross_entropy
        result = operator.default(
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            chunk_size=chunk_size,
            logits_dtype=logits_dtype,
            max_saved_bytes=max_saved_bytes,
            low_memory=low_memory,
            weight=weight,
            **constants(label_smoothing=label_smoothing, z_loss=z_loss),
            **sample_options(input, ignore_index, reduction, sample_weight, normalizer),
            **scaling_options(input, logit_scale, softcap, temperature),
        )
        return CrossEntropyStats(*result) if return_stats else result
    except Exception:
        explain_failure(linear_cross_entropy, locals())
        raise


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> Tensor:
    """`F.nll_loss`, in float32 for 16-bit input. Targets may be int64, int32 or uint8."""
    require_tensors(input=input, target=target)
    try:
        return ops.nll_loss.default(input, target, weight, index_to_ignore(ignore_index), reduction)
    except Exception:
        explain_failure(nll_loss, locals())
        raise


def cross_entropy_like_stock(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    normalizer: Tensor | float | None = None,
) -> Tensor:
    """`cross_entropy` over the last dimension, for a switch: it holds no more than stock does."""
    options = sample_options(logits, ignore_index, reduction, None, normalizer)
    return ops._cross_entropy_holding_gradient.default(
        logits, target, weight, dim=-1, label_smoothing=label_smoothing, **options
    )
