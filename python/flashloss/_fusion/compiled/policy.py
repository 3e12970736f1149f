"""Decides which losses we serve, and how, so that none is slower or larger than under Inductor.

The unit of time here is a trip: one read or write of the logits. A cross entropy and its gradient
take Inductor about 4 trips in 16 bits and 3 in float32. They take our kernels 3, or 2 with the
one-pass gradient, which needs the loss to be lifted out of the graph.

Inductor holds the logits until the backward, and writes the gradient over them if it may.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch.fx import Node

from ..._runtime.settings import read_setting
from ..._torch.eager import is_plain
from ..._torch.graphs import hint, was_written
from ..rules.formula import Folded
from .absorption import can_move, outside_readers
from .loss import Head, Loss, Refusal
from .nodes import (
    are_same_sizes,
    count_elements,
    input_of,
    is_contiguous,
    name_of,
    needs_gradient,
    qualified_name,
    value_of,
)
from .timeline import Timeline

# With fewer logits, the trips that we save take less time than our launches.
FEWEST_LOGITS = 2**25
# The head launches many kernels, and waits for the GPU once.
FEWEST_HEAD_LOGITS = 2**27
# The most that the head's chunk of logits takes.
CHUNK_BYTES = 2**30

_PRODUCTS = frozenset("addmm bmm conv1d conv2d conv3d einsum linear matmul mm".split())
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Place(NamedTuple):
    """Where a graph runs."""

    uses_cuda_graphs: bool
    is_checkpointed: bool


def check_operands(loss: Loss) -> None:
    """Refuses what no rewriting could help. This puts no guard on the compiled frame."""
    logits, target, weight = value_of((loss.logits, loss.target, loss.weight))
    if not all(is_plain(value_of(operand)) for operand in loss.operands()):
        raise Refusal("tensor subclass")
    if (count := loss.count_logits()) is None:
        raise Refusal("size depends on data")
    if (count < FEWEST_LOGITS and not loss.is_chunked_head) or logits.ndim < 2:
        raise Refusal("small loss")
    if loss.gathered and not are_same_sizes(target.shape[:-1], value_of(loss.gathered).shape[:-1]):
        raise Refusal("gather may leave rows out")
    if target.is_floating_point():
        raise Refusal("probability targets")
    if logits.dtype not in _FLOATS or target.dtype != torch.int64:
        raise Refusal("dtype")
    if weight is not None and weight.requires_grad:
        raise Refusal("weight requires grad")
    ignore_index, smoothing = value_of((loss.ignore_index, loss.label_smoothing))
    if hint(ignore_index) is None or hint(smoothing) is None or not 0 <= hint(smoothing) <= 1:
        raise Refusal("invalid option")


def check_order(loss: Loss, timeline: Timeline) -> None:
    """Refuses a pattern whose parts cannot be done at one time."""
    parts = [loss.root, *loss.absorbed]
    if not all(can_move(part, loss.operands(), loss, timeline) for part in parts):
        raise Refusal("operands change on the way")


def check_later_writes(loss: Loss, timeline: Timeline) -> None:
    """Our backward reads operands of which stock's may read only a result."""

    def is_at_risk() -> bool:
        head = loss.head
        cast = [n for n in head[:2] if value_of(n).dtype != head.dtype] if head else []
        return needs_gradient(loss.root) and any(
            timeline.may_change(operand, loss.root, timeline.end)
            for operand in loss.operands()
            if operand not in cast
        )

    if is_at_risk() and not loss.is_chunked_head:
        loss.head = None
    if is_at_risk():
        raise Refusal("operands change before the backward")


def check_readers(loss: Loss) -> None:
    """Inductor adds a second gradient of the logits within its kernel, and we could not."""
    readers = outside_readers(loss)
    loss.is_returned = any(reader.op == "output" for reader in readers)
    if needs_gradient(loss.root) and any(map(needs_gradient, readers)):
        raise Refusal("logits have another gradient")


def uses_head(loss: Loss, place: Place, is_lifted: bool) -> bool:
    logits = value_of(loss.logits)
    count = loss.count_logits() or 0
    if loss.is_chunked_head:
        return True
    # Checkpointing would repeat all three GEMMs of the head's forward.
    if loss.head is None or count < FEWEST_HEAD_LOGITS or place.is_checkpointed:
        return False
    if not _head_is_smaller(loss, loss.head, is_lifted):
        return False
    if loss.reduction != "none" or not needs_gradient(loss.root):
        return True
    if not any(map(needs_gradient, filter(None, (*loss.head[1:3], *loss.step_operands())))):
        return True
    # Otherwise the backward needs the logits again, which costs a GEMM unless they were kept.
    fits = count * logits.element_size() <= (read_setting("max_saved_bytes") or 0)
    return is_lifted and fits


def _head_is_smaller(loss: Loss, head: Head, is_lifted: bool) -> bool:
    """Whether it holds no more than Inductor does, both until the backward and at its peak."""
    hidden, weight = value_of((head.hidden, head.weight))
    size = head.dtype.itemsize
    logits = size * (loss.count_logits() or 0)
    hidden_bytes, weight_bytes = (size * (count_elements(t.shape) or 0) for t in (hidden, weight))
    trains = needs_gradient(loss.root)
    held = hidden_bytes if trains and hidden.requires_grad else 0
    is_wide = size < 4 and _works_in_float32(loss, head)
    # Inductor casts a weight once for all its heads, while each lifted one holds its own cast.
    repeats_cast = trains and is_lifted and loss.shares_head and weight.dtype != head.dtype
    if is_lifted and not is_wide and not repeats_cast:
        return held <= logits  # It keeps the smaller of its logits and the sum below.
    gradient = weight_bytes if trains and weight.requires_grad else 0
    float32_sum = gradient * 4 // size
    own = float32_sum + (weight_bytes if repeats_cast else 0)
    chunk = min(logits, CHUNK_BYTES) * (3 if is_wide else 1)
    return held + own <= logits and own + chunk <= logits + gradient


def _works_in_float32(loss: Loss, head: Head) -> bool:
    """Whether a 16-bit head also needs its chunk in float32."""
    return (
        loss.folded().is_unrounded
        or loss.folded().has_learned_scale
        or (loss.reduction == "none" and loss.label_smoothing != 0)
        or not value_of(head.hidden).is_cuda
    )


def check_without_head(loss: Loss, is_lifted: bool) -> None:
    lets_go = not needs_gradient(loss.root) or uses_override(loss, is_lifted=True)
    if not (may_hold_logits(loss) or (loss.is_returned and lets_go)):
        raise Refusal("Inductor fuses the logits into the loss")
    if not needs_gradient(loss.root):
        return
    # AOTAutograd would add a gradient of zeros, for the returned logits, to ours.
    if loss.is_returned and not is_lifted:
        raise Refusal("logits are returned, and much follows the loss")
    if not (loss.is_returned or all(map(_is_shift, loss.token_slices))):
        raise Refusal("Inductor holds only a slice of the logits")
    if value_of(loss.logits).dtype == torch.float32 and not _has_one_pass(loss, is_lifted):
        raise Refusal("float32 logits without the one-pass gradient")
    # Our gradient would need memory of its own in the graph. Lifted, it would live until the end
    # of the body's backward. For a `gather` Inductor too fills a new tensor.
    if not (loss.is_returned or loss.gathered or _is_input(_base_of(loss.logits))):
        raise Refusal("Inductor writes the gradient over the logits")


def may_hold_logits(loss: Loss) -> bool:
    """Whether Inductor writes the logits and holds them. Others its backward computes again."""
    base = _base_of(loss.logits)
    return _is_input(base) or (name_of(base) in _PRODUCTS and not was_written(value_of(base)))


def uses_override(loss: Loss, is_lifted: bool) -> bool:
    """Whether the loss runs as `F.cross_entropy`, which holds its gradient and not the logits.

    Our direct call holds the logits. Once lifted, it writes the gradient over them if it may.
    """
    logits, result = value_of((loss.logits, loss.root))
    return (
        is_lifted
        and needs_gradient(loss.root)
        and loss.head is None
        # For a loss of each token, that takes a trip more.
        and (loss.reduction != "none" or not may_hold_logits(loss))
        and loss.folded() == Folded()
        and (result.dtype == logits.dtype or logits.is_cuda)
        and (loss.class_dim == 1 or logits.ndim == 2 or is_contiguous(logits))
    )


def gains_by_lifting(loss: Loss, place: Place) -> bool:
    if uses_head(loss, place, is_lifted=True):
        return True
    loss = dataclasses.replace(loss, head=None)
    try:
        check_without_head(loss, is_lifted=True)
    except Refusal:
        return False
    gains = _has_one_pass(loss, is_lifted=True) and not _gradient_is_copied(loss.logits, place)
    return needs_gradient(loss.root) and (gains or loss.is_returned)


def direct_call_gains_by_lifting(node: Node, place: Place) -> bool:
    """Outside a graph, a call of one of our public operators can guess its upstream gradient."""
    name = qualified_name(node)
    if not name.startswith("flashloss.") or name.startswith("flashloss._") or not node.args:
        return False
    logits = node.args[0]
    if not (isinstance(logits, Node) and needs_gradient(node) and is_plain(value_of(logits))):
        return False
    if count_direct_logits(node) < FEWEST_LOGITS:
        return False
    return calls_head(node) or not _gradient_is_copied(logits, place)


def count_direct_logits(node: Node) -> int:
    input, *others = value_of(node.args)
    shape = (
        (*input.shape[:-1], *others[0].shape[:1]) if calls_head(node) and others else input.shape
    )
    return count_elements(shape) or 0


def longest_tail(logits: int) -> int:
    """How many small operations may run uncompiled after a loss, for what lifting it saves."""
    return min(8 * logits // FEWEST_LOGITS, 64)


def _has_one_pass(loss: Loss, is_lifted: bool) -> bool:
    return loss.reduction != "none" and uses_override(loss, is_lifted)


def _is_shift(part: slice) -> bool:
    return part.start in (None, 0, 1) and part.stop in (None, -1)


def calls_head(node: Node) -> bool:
    return qualified_name(node).startswith(("flashloss.linear_", "flashloss._sharded_linear_"))


def _gradient_is_copied(logits: Node, place: Place) -> bool:
    """A CUDA graph copies each gradient that comes from outside, which costs two trips."""
    return place.uses_cuda_graphs and logits.op != "placeholder"


def _base_of(node: Node) -> Node:
    while name_of(node) in ("view", "reshape", "flatten", "transpose", "permute"):
        node = input_of(node)
    return node


def _is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")
