"""The pointwise losses as functions. Each returns float32 for 16-bit input."""

import warnings

import torch
from torch import Tensor

from .._runtime.library import ops
from .arguments import constant_number
from .errors import explain_failure, require_tensors


def _check_regression(input: Tensor, target: Tensor) -> None:
    require_tensors(input=input, target=target)
    # A compiled graph cannot hold a warning, and a tracer's stand-ins have no shapes to compare.
    if torch.compiler.is_compiling() or not all(isinstance(t, Tensor) for t in (input, target)):
        return
    if input.shape != target.shape:
        warnings.warn(
            f"flashloss: input of shape {tuple(input.shape)} and target of shape "
            f"{tuple(target.shape)} are broadcast. If that is meant, expand them first",
            stacklevel=3,
        )


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, reduction: str = "mean"
) -> Tensor:
    """`F.binary_cross_entropy`, in float32 for 16-bit input. Labels may be integers or bools."""
    require_tensors(input=input, target=target)
    try:
        return ops.binary_cross_entropy.default(input, target, weight, reduction)
    except Exception:
        explain_failure(binary_cross_entropy, locals())
        raise


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`F.binary_cross_entropy_with_logits`, in float32 for 16-bit input.

    Labels may be integers or bools.
    """
    require_tensors(input=input, target=target)
    try:
        return ops.binary_cross_entropy_with_logits.default(
            input, target, weight, reduction, pos_weight
        )
    except Exception:
        explain_failure(binary_cross_entropy_with_logits, locals())
        raise


def soft_margin_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """`F.soft_margin_loss`, in float32 for 16-bit input. Labels may be integers."""
    require_tensors(input=input, target=target)
    try:
        return ops.soft_margin_loss.default(input, target, reduction)
    except Exception:
        explain_failure(soft_margin_loss, locals())
        raise


def mse_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """`F.mse_loss`, in float32 for 16-bit input. With a `weight`, "mean" divides by its sum."""
    _check_regression(input, target)
    try:
        return ops.mse_loss.default(input, target, reduction, weight)
    except Exception:
        explain_failure(mse_loss, locals())
        raise


def l1_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """`F.l1_loss`, in float32 for 16-bit input. With a `weight`, "mean" divides by its sum."""
    _check_regression(input, target)
    try:
        return ops.l1_loss.default(input, target, reduction, weight)
    except Exception:
        explain_failure(l1_loss, locals())
        raise


def smooth_l1_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`F.smooth_l1_loss`, in float32 for 16-bit input."""
    _check_regression(input, target)
    try:
        return ops.smooth_l1_loss.default(input, target, reduction, constant_number("beta", beta))
    except Exception:
        explain_failure(smooth_l1_loss, locals())
        raise


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """`F.huber_loss`, in float32 for 16-bit input. "mean" always divides by the count."""
    _check_regression(input, target)
    try:
        delta = constant_number("delta", delta)
        return ops.huber_loss.default(input, target, reduction, delta, weight)
    except Exception:
        explain_failure(huber_loss, locals())
        raise


def kl_div(
    input: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """`F.kl_div`, in float32 for 16-bit input. A target probability of 0 counts for nothing.

    Args:
        input: Log-probabilities.
        target: Probabilities, or with `log_target` their logarithms.
        reduction: "batchmean" divides the sum by the input's first size, which gives the mean
            divergence of a batch. "mean" divides by the number of elements.
    """
    require_tensors(input=input, target=target)
    try:
        return ops.kl_div.default(input, target, reduction, log_target)
    except Exception:
        explain_failure(kl_div, locals())
        raise


def sigmoid_focal_loss(
    input: Tensor, target: Tensor, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> Tensor:
    """The focal loss of logits, with torchvision's arguments, in float32 for 16-bit input.

    Args:
        target: Labels from 0 to 1 in the shape of `input`. They may be integers or bools.
        alpha: The weight of positive labels; negative ones get `1 - alpha`. -1 weighs both by 1.
        gamma: Each loss is multiplied by this power of the wrong label's probability.
    """
    require_tensors(input=input, target=target)
    try:
        alpha, gamma = constant_number("alpha", alpha), constant_number("gamma", gamma)
        return ops.sigmoid_focal_loss.default(input, target, alpha, gamma, reduction)
    except Exception:
        explain_failure(sigmoid_focal_loss, locals())
        raise
