"""Puts one node of ours in the place of a loss and of all that it absorbed."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..._losses.class_losses import cross_entropy, linear_cross_entropy
from ..._runtime.settings import read_setting
from ..._torch.compiler import is_tracing
from . import policy
from .loss import Loss
from .nodes import value_of
from .waiting import is_gradient_waiting, note_waiting_gradient


def run_loss(
    input: Tensor,
    target: Tensor,
    head_weight: Tensor | None,
    head_bias: Tensor | None,
    head_classes: int | None,
    head_dtype: torch.dtype | None,
    has_wide_bias: bool,
    uses_override: bool,
    may_hold_logits: bool,
    class_dim: int,
    token_bounds: list[int],
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    logit_scale: float,
    learned_scale: Tensor | None,
    learned_scale_divides: bool,
    softcap: float | None,
    negated: bool,
    result_dims: int,
    result_dtype: torch.dtype,
) -> Tensor:
    """`input` is the logits, or with a head the hidden states. `Loss` and `policy` say more."""
    device, samples = input.device.type, list(input.shape)
    del samples[class_dim]
    part = tuple(map(slice, token_bounds[::2], token_bounds[1::2]))
    if part:  # Ignore the other tokens, since a slice of the logits costs a copy of their gradient.
        labels = target.new_full(samples, ignore_index)
        labels[part] = target.reshape(labels[part].shape)
    else:
        labels = target.reshape(samples)
    scale: Tensor | float = logit_scale
    if learned_scale is not None:
        factor = learned_scale.double()
        scale = logit_scale / factor if learned_scale_divides else logit_scale * factor
    options: dict = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "logit_scale": scale,
        "softcap": softcap,
    }
    if head_weight is not None:
        assert head_dtype is not None
        # These copies are what stock's backward reads, so a program may write to the originals.
        hidden, matrix = input.to(head_dtype), head_weight.to(head_dtype)
        if head_bias is not None:
            head_bias = head_bias.flatten().to(torch.float32 if has_wide_bias else head_dtype)
            head_bias = head_bias[:head_classes].clone()
        if head_classes is not None:
            matrix = matrix[:head_classes]
        # Only under autocast does the head take a bias of another type.
        with torch.autocast(device, head_dtype if has_wide_bias else None, enabled=has_wide_bias):
            loss = linear_cross_entropy(
                hidden,
                matrix,
                labels,
                linear_bias=head_bias,
                logits_dtype=torch.float32 if has_wide_bias else None,
                max_saved_bytes=_bytes_to_keep(hidden, matrix, reduction),
                weight=weight,
                **options,
            )
    elif uses_override and not (may_hold_logits and is_gradient_waiting()):
        rows = (input.flatten(0, -2), labels.flatten()) if class_dim == -1 else (input, labels)
        # CUDA's autocast asks the override for a float32 loss, and makes no copy of the logits.
        with torch.autocast(device, enabled=result_dtype != input.dtype):
            loss = F.cross_entropy(
                *rows,
                None if weight is None else weight.to(result_dtype),
                ignore_index=ignore_index,
                reduction=reduction,
                label_smoothing=label_smoothing,
            )
        note_waiting_gradient(loss)
        loss = loss.view(samples) if reduction == "none" else loss
    else:
        loss = cross_entropy(input, labels, weight, dim=class_dim, inplace_backward=True, **options)
    if reduction == "none":
        loss = (loss[part] if part else loss).reshape(target.shape[:result_dims]).contiguous()
    return (-loss if negated else loss).to(result_dtype)


def _bytes_to_keep(hidden: Tensor, weight: Tensor, reduction: str) -> int | None:
    """Has a head keep its logits where they are smaller than its float32 sum for the weight."""
    # A traced head always keeps the sum.
    if reduction == "none" or is_tracing() or read_setting("max_saved_bytes") is not None:
        return None
    tokens = hidden.shape[:-1].numel()
    return 4 * weight.numel() if tokens * hidden.element_size() <= 4 * weight.shape[1] else None


# As an operator it can be part of a cached graph. AOTAutograd traces through it.
_library = torch.library.Library("flashloss_compile", "DEF")
_library.define(torch.library.infer_schema(run_loss, mutates_args=(), op_name="loss"))
_library.impl("loss", run_loss, "CompositeImplicitAutograd")
LOSS_OPERATOR = torch.ops.flashloss_compile.loss.default


def replace(loss: Loss, is_lifted: bool) -> Node:
    """Returns the new node. The absorbed nodes stay, in case that others use them."""
    root, head, result = loss.root, loss.head, value_of(loss.root)
    bounds = [
        bound
        for part in loss.token_slices
        for bound in (part.start or 0, sys.maxsize if part.stop is None else part.stop)
    ]
    options = loss.scaling.options()
    arguments = (
        head.hidden if head else loss.logits,
        loss.target,
        *((head.weight, head.bias, head.classes, head.dtype) if head else [None] * 4),
        head is not None and head.has_wide_bias,
        policy.uses_override(loss, is_lifted),
        policy.may_hold_logits(loss),
        loss.class_dim,
        bounds,
        loss.weight,
        # These guard the frame on a symbolic value, as stock's operator does.
        int(value_of(loss.ignore_index)),
        loss.reduction,
        float(value_of(loss.label_smoothing)),
        options["logit_scale"],
        loss.learned_scale,
        loss.learned_scale_divides,
        options["softcap"],
        loss.negated,
        result.ndim,
        result.dtype,
    )
    with root.graph.inserting_before(root):
        node = root.graph.call_function(LOSS_OPERATOR, arguments)
    node.meta = dict(root.meta)
    root.replace_all_uses_with(node)
    return node
