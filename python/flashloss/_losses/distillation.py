"""The divergence of a student from a teacher, given as logits or as two heads."""

import torch
from torch import Tensor

from .._runtime.library import ops
from .arguments import constants, sample_options, scaling_options
from .errors import explain_failure, require_tensors
from .results import DistillationStats, may_return_stats


@may_return_stats
def distillation_loss(
    input: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: Tensor | float = 1.0,
    dim: int = -1,
    mask: Tensor | None = None,
    reduction: str = "mean",
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    target: Tensor | None = None,
    target_weight: float = 0.0,
    ignore_index: int | None = -100,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    return_stats: bool = False,
) -> Tensor | DistillationStats:
    """The divergence between the teacher's softmax p and the student's softmax q.

    The result is float64 if either tensor is, and otherwise float32. Arguments not listed are as in
    `cross_entropy`, and belong to the student.

    Args:
        input: The student's logits, with any strides.
        teacher: The teacher's, of the same shape, in any dtype. It must not require grad.
        beta: 0 gives KL(p||q) and 1 gives KL(q||p). Between them the loss is
            `beta * KL(p||m) + (1 - beta) * KL(q||m)`, with `m = beta * p + (1 - beta) * q`.
        temperature: Divides both, after each one's scale and softcap. The loss is not multiplied
            by its square.
        dim: The class dimension.
        mask: A bool for each sample. A false one is not read, and does not count in a mean.
        teacher_logit_scale: Multiplies the teacher's logits before its softcap.
        teacher_softcap: The bound of the teacher's scaled logits.
        target: Class indices. A sample whose target is `ignore_index` is masked.
        target_weight: Adds this much of the student's cross entropy with `target`, at
            temperature 1.
        return_stats: Returns `DistillationStats` instead of the loss.
    """
    require_tensors(input=input, teacher=teacher)
    try:
        operator = ops.distillation_loss_with_stats if return_stats else ops.distillation_loss
        result = operator.default(
            input,
            teacher,
            dim=dim,
            mask=mask,
            target=target,
            **constants(beta=beta, target_weight=target_weight),
            **constants(teacher_logit_scale=teacher_logit_scale, teacher_softcap=teacher_softcap),
            **scaling_options(input, logit_scale, softcap, temperature),
            **sample_options(input, ignore_index, reduction, sample_weight, normalizer),
        )
        return DistillationStats(*result) if return_stats else result
    except Exception:
        explain_failure(distillation_loss, locals())
        raise


@may_return_stats
def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    chunk_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
    beta: float = 0.0,
    temperature: Tensor | float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    target: Tensor | None = None,
    target_weight: float = 0.0,
    ignore_index: int | None = -100,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    return_stats: bool = False,
) -> Tensor | DistillationStats:
    """`distillation_loss` between two linear layers' logits, a chunk at a time.

    A masked token costs no GEMM work. Arguments not listed are as in `distillation_loss` and
    `linear_cross_entropy`.

    Args:
        teacher_input: The teacher's hidden states for the same tokens. Their size and dtype may
            differ from the student's.
        teacher_weight: Shape (classes, the teacher's hidden size).
        teacher_bias: Shape (classes,). None of the teacher's three tensors may require grad.
        logits_dtype: None rounds each head's logits to its own dtype, as `F.linear` does.
            `torch.float32` leaves them unrounded.
    """
    require_tensors(
        input=input,
        linear_weight=linear_weight,
        teacher_input=teacher_input,
        teacher_weight=teacher_weight,
    )
    try:
        operator = (
            ops.linear_distillation_loss_with_stats
            if return_stats
            else ops.linear_distillation_loss
        )
        result = operator.default(
            input,
            linear_weight,
            teacher_input,
            teacher_weight,
            linear_bias=linear_bias,
            teacher_bias=teacher_bias,
            chunk_size=chunk_size,
            logits_dtype=logits_dtype,
            mask=mask,
            target=target,
            **constants(beta=beta, target_weight=target_weight),
            **constants(teacher_logit_scale=teacher_logit_scale, teacher_softcap=teacher_softcap),
            **scaling_options(input, logit_scale, softcap, temperature),
            **sample_options(input, ignore_index, reduction, sample_weight, normalizer),
        )
        return DistillationStats(*result) if return_stats else result
    except Exception:
        explain_failure(linear_distillation_loss, locals())
        raise
