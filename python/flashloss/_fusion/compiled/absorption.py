"""Walks back from a loss towards the head, taking over what the loss's options can express."""

from typing import Any

import torch
from torch.fx import Node

from ..._torch.eager import is_plain
from ..rules.formula import Folded
from ..rules.reading import is_in_place, read_step
from ..rules.steps import (
    Arithmetic,
    Cast,
    ClassesSecond,
    Reorder,
    Reshape,
    Round,
    Slice,
    TokenScale,
    is_whole,
)
from .loss import Head, Link, Loss, fold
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

_LINKS = Arithmetic | Cast | Round | Reshape | Reorder | Slice | ClassesSecond


def absorb(loss: Loss, timeline: Timeline) -> None:
    while (link := _read_link(loss.logits, loss, timeline)) and _absorb_link(link, loss):
        loss.absorbed.append(loss.logits)
        loss.logits = link.source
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


def _read_link(node: Node, loss: Loss, timeline: Timeline) -> Link | None:
    """The step that `node` is, if it is one that can move to the loss."""
    name = name_of(node)
    tensors = [each for each in node.all_input_nodes if isinstance(value_of(each), torch.Tensor)]
    # The rules could not compare sizes that depend on data.
    if not name or any(count_elements(value_of(each).shape) is None for each in tensors):
        return None
    # A symbolic factor matches no rule. Taking its value would compile anew for each other one.
    arguments = value_of(node.args[:1] if node.target is getattr else node.args)
    keywords = value_of(node.kwargs)
    for source in tensors:
        logits = value_of(source)
        step = read_step(name, arguments, keywords, logits) if logits.is_floating_point() else None
        if isinstance(step, _LINKS) and logits.ndim > 1 and not is_in_place(name):
            others = [each for each in tensors if each is not source and hasattr(step, "operand")]
            operand = others[0] if others else None
            is_near = all(value_of(each).device == logits.device for each in tensors)
            fits = is_near and can_move(node, tensors, loss, timeline)
            return Link(source, step, operand) if fits else None
    return None


def _absorb_link(link: Link, loss: Loss) -> bool:
    """Takes over a step that needs no head."""
    step = link.step
    if isinstance(step, ClassesSecond) and loss.class_dim == 1:
        loss.class_dim = -1
    elif isinstance(step, (Reshape, Slice)):
        # The slices describe one shape of the tokens.
        if loss.class_dim != -1 or loss.token_slices:
            return False
        if isinstance(step, Slice):
            if not (is_whole(step.classes) and all(map(_is_fixed_range, step.tokens))):
                return False
            loss.token_slices = step.tokens
    elif not isinstance(step, Cast):
        # A view or a cast can stay for its other users, but arithmetic would be done twice.
        if outside_readers(loss) or fold(Folded(), [link, *loss.links]) is None:
            return False
        loss.links.insert(0, link)
    return True


def _are_fixed(*numbers: Any) -> bool:
    return all(number is None or type(number) is int for number in numbers)


def _is_fixed(part: slice | int) -> bool:
    return isinstance(part, int) or _are_fixed(part.start, part.stop, part.step)


def _is_fixed_range(part: slice | int) -> bool:
    return isinstance(part, slice) and part.step is None and _is_fixed(part)


def _read_head(loss: Loss, timeline: Timeline) -> Head | None:
    """The linear layer that makes the logits, through steps that only its operands can take."""
    node, absorbed, needs_token_shape = loss.logits, [], bool(loss.token_slices)
    links: list[Link] = []
    while link := _read_link(node, loss, timeline):
        step = link.step
        if isinstance(step, ClassesSecond) or len(readers_of(link.source)) > 1:
            return None
        # The call that replaces these nodes has the steps as constants.
        if isinstance(step, Slice) and not all(map(_is_fixed, (*step.tokens, step.classes))):
            return None
        needs_token_shape = needs_token_shape or isinstance(step, (Slice, Reorder, TokenScale))
        if isinstance(step, Reshape) and needs_token_shape and not _are_fixed(*step.tokens):
            return None
        # Without a later slice, the labels can take whatever shape the tokens have.
        if needs_token_shape or not isinstance(step, Reshape):
            links.insert(0, link)
        absorbed.append(node)
        node = link.source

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
    head = Head(hidden, weight, bias, value_of(node).dtype, links, [*absorbed, node])
    fits = (
        value_of(weight).ndim == 2
        and (bias is None or are_same_sizes(value_of(bias).shape, value_of(weight).shape[:1]))
        and fold(head.start(), [*links, *loss.links]) is not None
        and can_move(node, operands, loss, timeline)
    )
    return head if fits else None
