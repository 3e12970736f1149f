"""The log-probabilities of chosen classes, for RL, preference training and top-K distillation."""

import torch
from torch import Tensor

from .._runtime.library import ops
from .arguments import scaling_options
from .errors import explain_failure, require_tensors


def log_probs(
    input: Tensor,
    index: Tensor,
    *,
    dim: int = -1,
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    temperature: Tensor | float = 1.0,
) -> Tensor:
    """`log_softmax(input, dim)` at `index`, without the log-softmax of the other classes.

    The result has the shape of `index`, and is float32 for 16-bit input. Arguments not listed are
    as in `cross_entropy`.

    Args:
        input: Logits, with any strides.
        index: One class for each sample, or K of them along a last dimension. A negative one gives
            0 and no gradient. Repeated ones add their gradients.
        dim: The class dimension of `input`.
    """
    require_tensors(input=input, index=index)
    try:
        scaling = scaling_options(input, logit_scale, softcap, temperature)
        return ops.log_probs.default(input, index, dim=dim, **scaling)
    except Exception:
        explain_failure(log_probs, locals())
        raise


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
    max_saved_bytes: int | None = None,
    low_memory: bool | None = None,
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    temperature: Tensor | float = 1.0,
) -> Tensor:
    """`log_probs` of `F.linear(input, linear_weight, linear_bias)`, a chunk at a time.

    A token whose indices are all negative costs no GEMM work. The arguments are those of
    `log_probs` and `linear_cross_entropy`.
    """
    require_tensors(input=input, linear_weight=linear_weight, index=index)
    try:
        return ops.linear_log_probs.default(
            input,
            linear_weight,
            index,
            linear_bias=linear_bias,
            chunk_size=chunk_size,
            logits_dtype=logits_dtype,
            max_saved_bytes=max_saved_bytes,
            low_memory=low_memory,
            **scaling_options(input, logit_scale, softcap, temperature),
        )
    except Exception:
        explain_failure(linear_log_probs, locals())
        raise
