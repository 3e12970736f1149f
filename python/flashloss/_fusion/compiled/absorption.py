"""Walks back from a loss towards the head, taking over what the loss's options can express."""

from typing import Any

import torch
from torch.fx import Node

from ..._torch.compiler import is_plain
from ..rules.steps import (
    Bias,
    Cast,
    LearnedScale,
    Reshape,
    Scale,
    Scaling,
    Slice,
    Step,
    Tanh,
    is_whole,
    read_step,
)
from .loss import Head, Loss
from .nodes import (
    are_same_sizes,
    arguments_of,
    count_elements,
    input_of,
    name_of,
    readers_of,
    value_of,
)
from .timeline import Timeline


def absorb(loss: Loss, timeline: Timeline) -> None:
    arithmetic: list[Scale | Tanh] = []
    while True:
        node = loss.logits
        if loss.class_dim == 1 and _moves_last_dim_to_classes(node):
            source = input_of(node)
            if not can_move(node, [source], loss, timeline):
                break
            loss.class_dim = -1
        else:
            source, step = _read_node(node)
            if step is None or not can_move(node, [source], loss, timeline):
                break
            if isinstance(step, (Scale, Tanh)):
                scaling = _fold([step, *arithmetic])
                # A view or a cast can stay for its other users, but arithmetic would be done twice.
                if scaling is None or outside_readers(loss):
                    break
                if isinstance(step, Tanh) and loss.learned_scale is not None:
                    break
                arithmetic.insert(0, step)
                loss.scaling = scaling
            elif isinstance(step, LearnedScale):
                factor = _other_operand(node, source)
                if loss.learned_scale is not None or outside_readers(loss):
                    break
                is_near = step.value.device == value_of(source).device
                if not (is_near and can_move(node, [factor], loss, timeline)):
                    break
                loss.learned_scale, loss.learned_scale_divides = factor, step.divides
            elif not _absorb_layout(step, source, loss):
                break
        loss.absorbed.append(node)
        loss.logits = source
    if loss.class_dim == -1 and not outside_readers(loss):
        loss.head = _read_head(loss, timeline)


def outside_readers(loss: Loss) -> list[Node]:
    """What else reads the logits, in any of their forms."""
    own = {loss.root, loss.logits, *loss.absorbed}
    return [user for node in own - {loss.root} for user in readers_of(node) if user not in own]


def can_move(node: Node, operands: list[Node], loss: Loss, timeline: Timeline) -> bool:
    """Whether the work of `node` can be done where the loss stands."""
    root = loss.root
    return timeline.modes[node].grad_enabled == timeline.modes[root].grad_enabled and all(
        is_plain(value_of(tensor)) and timeline.holds(tensor, node, root)
        for tensor in (node, *operands)
    )


def _other_operand(node: Node, logits: Node) -> Node:
    return next(operand for operand in node.all_input_nodes if operand is not logits)


def _fold(arithmetic: list[Scale | Tanh]) -> Scaling | None:
    scaling: Scaling | None = Scaling()
    for step in arithmetic:
        scaling = scaling and scaling.then(step)
    return scaling


def _absorb_layout(step: Step, source: Node, loss: Loss) -> bool:
    if isinstance(step, Cast):
        return step.dtype in (value_of(source).dtype, torch.float32)
    if loss.class_dim != -1 or loss.token_slices:  # The slices describe one shape of the tokens.
        return False
    if isinstance(step, Slice) and is_whole(step.classes) and all(map(_is_fixed, step.tokens)):
        loss.token_slices = step.tokens
        return True
    return isinstance(step, Reshape)


def _is_fixed(part: slice) -> bool:
    return part.step is None and all(
        bound is None or type(bound) is int for bound in (part.start, part.stop)
    )


def _read_node(node: Node) -> tuple[Any, Step | None]:
    """The logits that `node` works on, and what it does to them."""
    if not name_of(node):
        return None, None
    shapes = [value.shape for value in value_of(node.all_input_nodes) if hasattr(value, "shape")]
    if None in map(count_elements, shapes):  # The rules could not compare such sizes.
        return None, None
    # A symbolic factor matches no rule. Taking its value would compile anew for each other one.
    arguments, keywords = value_of((node.args, node.kwargs))
    if name_of(node) == "to" and keywords.keys() <= {"dtype", "device"}:
        arguments, keywords = (*arguments, *keywords.values()), {}
    for source in node.all_input_nodes:
        logits = value_of(source)
        if isinstance(logits, torch.Tensor) and logits.is_floating_point() and logits.ndim > 1:
            if (step := read_step(node.target, arguments, keywords, logits)) is not None:
                return source, step
    return None, None


def _moves_last_dim_to_classes(node: Node) -> bool:
    if name_of(node) not in ("transpose", "permute", "movedim", "mT"):
        return False

    def moved(numbers: Any) -> tuple[Any, ...]:
        return numbers[0], numbers[-1], *numbers[1:-1]

    source, result = value_of(input_of(node)), value_of(node)
    return are_same_sizes(moved(source.shape), result.shape) and are_same_sizes(
        moved(source.stride()), result.stride()
    )


def _read_head(loss: Loss, timeline: Timeline) -> Head | None:
    node, absorbed = loss.logits, []
    classes = added_bias = None
    source, step = _read_node(node)
    if isinstance(step, Bias):
        added_bias = _other_operand(node, source)
    elif isinstance(step, Slice) and all(map(is_whole, step.tokens)) and _is_prefix(step.classes):
        classes = step.classes.stop
    if added_bias is not None or classes is not None:
        if not can_move(node, node.all_input_nodes, loss, timeline) or len(readers_of(source)) > 1:
            return None
        absorbed, node = [node], source

    if name_of(node) == "linear":
        hidden, weight, bias = arguments_of(node, input=None, weight=None, bias=None).values()
    elif name_of(node) in ("matmul", "mm") and len(node.args) == 2 and not node.kwargs:
        transposed: Any = node.args[1]
        if name_of(transposed) not in ("t", "T", "mT"):
            return None
        hidden, weight, bias = node.args[0], input_of(transposed), None
        if not can_move(transposed, [weight], loss, timeline):
            return None
        absorbed.append(transposed)
    else:
        return None
    operands = [operand for operand in (hidden, weight, bias) if operand is not None]
    dtype = value_of(node).dtype
    is_wide = added_bias is not None and value_of(added_bias).dtype != dtype
    autocasts = value_of(weight).dtype != dtype
    fits = (
        value_of(weight).ndim == 2
        and (bias is None or (added_bias is None and _has_one_for_each_row(bias, weight)))
        and (not is_wide or (autocasts and value_of(added_bias).dtype == torch.float32))
        and can_move(node, operands, loss, timeline)
    )
    head = Head(hidden, weight, bias or added_bias, classes, dtype, [*absorbed, node], is_wide)
    return head if fits else None


def _is_prefix(part: slice) -> bool:
    return _is_fixed(part) and not part.start and part.stop is not None


def _has_one_for_each_row(bias: Node, weight: Node) -> bool:
    return are_same_sizes(value_of(bias).shape, value_of(weight).shape[:1])
