"""Puts one node of ours in the place of a loss and of all that it absorbed."""

from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..._losses.class_losses import cross_entropy
from ..._runtime.settings import read_setting
from ..._torch.compiler import is_tracing
from ..rules.formula import Folded, Formula
from . import policy
from .loss import Loss
from .nodes import value_of
from .waiting import is_gradient_waiting, note_waiting_gradient


class _Recipe(NamedTuple):
    """All of a loss but its tensors. `Loss` and `policy` say more."""

    start: Folded
    steps: list[Any]
    """Each `operand` is a position among the call's operands."""
    class_dim: int
    token_slices: tuple[slice, ...]
    options: dict[str, Any]
    uses_override: bool
    may_hold_logits: bool
    negated: bool
    result_dims: int
    result_dtype: torch.dtype


# By their `repr`, which an operator can take, and which puts them into the keys of caches.
_recipes: dict[str, _Recipe] = {}


def run_loss(
    input: Tensor,
    head_weight: Tensor | None,
    head_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    operands: list[Tensor],
    recipe_name: str,
) -> Tensor:
    """`input` is the logits, or with a head the hidden states."""
    recipe = _recipes[recipe_name]
    options, part, reduction = recipe.options, recipe.token_slices, recipe.options["reduction"]
    formula = _replay(recipe, input, head_weight, head_bias, operands)
    samples = list(formula.input.shape)
    del samples[recipe.class_dim]
    if part:  # Ignore the other tokens, since a slice of the logits costs a copy of their gradient.
        labels = target.new_full(samples, options["ignore_index"])
        labels[part] = target.reshape(labels[part].shape)
    else:
        labels = target.reshape(samples)
    if head_weight is not None:
        saved_bytes = _bytes_to_keep(formula.input, formula.weight, reduction)
        loss = formula.head_loss(labels, weight=weight, max_saved_bytes=saved_bytes, **options)
    elif recipe.uses_override and not (recipe.may_hold_logits and is_gradient_waiting()):
        is_last = recipe.class_dim == -1
        rows = (input.flatten(0, -2), labels.flatten()) if is_last else (input, labels)
        weight = None if weight is None else weight.to(recipe.result_dtype)
        # CUDA's autocast asks the override for a float32 loss, and makes no copy of the logits.
        with torch.autocast(input.device.type, enabled=recipe.result_dtype != input.dtype):
            loss = F.cross_entropy(*rows, weight, **options)
        note_waiting_gradient(loss)
        loss = loss.view(samples) if reduction == "none" else loss
    else:
        options = options | formula.scaling() | {"dim": recipe.class_dim}
        loss = cross_entropy(input, labels, weight, inplace_backward=True, **options)
    if reduction == "none":
        loss = (loss[part] if part else loss).reshape(target.shape[: recipe.result_dims])
    return (-loss if recipe.negated else loss).contiguous().to(recipe.result_dtype)


def _replay(recipe: _Recipe, input: Any, weight: Any, bias: Any, operands: list[Tensor]) -> Formula:
    dtype = recipe.start.head_dtype
    formula: Any = Formula(recipe.start, input)
    if dtype is not None:
        # These copies are what stock's backward reads, so a program may write to the originals.
        bias = None if bias is None else bias.to(dtype, copy=True)
        formula = Formula(recipe.start, input.to(dtype), weight.to(dtype), bias)
    for step in recipe.steps:
        if hasattr(step, "operand"):
            step = step._replace(operand=operands[step.operand].clone())
        formula = formula.then(step)
    return formula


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
    operands = loss.step_operands()
    steps = [
        step if operand is None else cast(Any, step)._replace(operand=operands.index(operand))
        for _, step, operand in loss.all_links()
    ]
    options = {
        # These guard the frame on a symbolic value, as stock's operator does.
        "ignore_index": int(value_of(loss.ignore_index)),
        "label_smoothing": float(value_of(loss.label_smoothing)),
        "reduction": loss.reduction,
    }
    recipe = _Recipe(
        head.start() if head else Folded(),
        steps,
        loss.class_dim,
        loss.token_slices,
        options,
        policy.uses_override(loss, is_lifted),
        policy.may_hold_logits(loss),
        loss.negated,
        result.ndim,
        result.dtype,
    )
    _recipes[repr(recipe)] = recipe
    logits = head[:3] if head else (loss.logits, None, None)
    arguments = *logits, loss.target, loss.weight, operands, repr(recipe)
    with root.graph.inserting_before(root):
        node = root.graph.call_function(LOSS_OPERATOR, arguments)
    node.meta = dict(root.meta)
    root.replace_all_uses_with(node)
    return node
