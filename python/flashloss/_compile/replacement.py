"""Puts one node of ours in the place of a loss and of all that it absorbed."""

import sys

import torch
from torch import Tensor
from torch.fx import Node

from .._functional import LossOptions, cross_entropy, linear_cross_entropy
from .loss import Loss
from .nodes import value_of


def run_loss(
    input: Tensor,
    target: Tensor,
    head_weight: Tensor | None,
    head_bias: Tensor | None,
    head_classes: int | None,
    head_dtype: torch.dtype | None,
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
    """`input` is the logits, or with a head the hidden states. `Loss` explains the rest."""
    samples = list(input.shape)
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
    options: LossOptions = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "logit_scale": scale,
        "softcap": softcap,
    }
    if head_weight is None:
        loss = cross_entropy(input, labels, weight, dim=class_dim, **options)
    else:
        head_bias = None if head_bias is None else head_bias.flatten()
        if head_classes is not None:
            head_weight = head_weight[:head_classes]
            head_bias = None if head_bias is None else head_bias[:head_classes]
        # The head was perhaps under autocast, whether or not the loss is.
        casts = any(
            t is not None and t.dtype != head_dtype for t in (input, head_weight, head_bias)
        )
        with torch.autocast(input.device.type, head_dtype if casts else None, enabled=casts):
            loss = linear_cross_entropy(
                input, head_weight, labels, linear_bias=head_bias, weight=weight, **options
            )
    if reduction == "none":
        loss = (loss[part] if part else loss).reshape(target.shape[:result_dims]).contiguous()
    return (-loss if negated else loss).to(result_dtype)


# As an operator it can be part of a cached graph. AOTAutograd traces through it.
_library = torch.library.Library("flashloss_compile", "DEF")
_library.define(torch.library.infer_schema(run_loss, mutates_args=(), op_name="loss"))
_library.impl("loss", run_loss, "CompositeImplicitAutograd")
LOSS_OPERATOR = torch.ops.flashloss_compile.loss.default


def replace(loss: Loss) -> Node:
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
