"""Decides which losses we serve, and how, so that none gets slower than Inductor would make it.

The unit here is a trip: one read or write of the logits. A cross entropy and its gradient take
Inductor about 4 trips in 16 bits and 3 in float32. They take our kernels 3, or 2 with the one-pass
gradient, which needs the loss to be lifted out of the graph.
"""

from typing import NamedTuple

import torch
from torch.fx import Node

from .._settings import read_setting
from .absorption import can_move, outside_readers
from .loss import Loss, Refusal
from .nodes import count_elements, name_of, needs_gradient, qualified_name, value_of
from .timeline import Timeline
from .torch_internals import hint, is_plain, was_written

# With fewer logits, the trips that we save take less time than our launches.
FEWEST_LOGITS = 2**25
# The head launches many kernels, and waits for the GPU once.
FEWEST_HEAD_LOGITS = 2**27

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
    if loss.reduction != "none" or not needs_gradient(loss.root):
        return True
    if not any(map(needs_gradient, filter(None, (*loss.head[1:3], loss.learned_scale)))):
        return True
    # Otherwise the backward needs the logits again, which costs a GEMM unless they were kept.
    fits = count * logits.element_size() <= (read_setting("max_saved_bytes") or 0)
    return is_lifted and fits


def check_without_head(loss: Loss, is_lifted: bool) -> None:
    if not (loss.is_returned or _is_in_memory(loss.logits)):
        raise Refusal("Inductor fuses the logits into the loss")
    if not needs_gradient(loss.root):
        return
    # AOTAutograd would add a gradient of zeros, for the returned logits, to ours.
    if loss.is_returned and not is_lifted:
        raise Refusal("logits are returned, and much follows the loss")
    if value_of(loss.logits).dtype == torch.float32 and not (is_lifted and _can_guess(loss)):
        raise Refusal("float32 logits without the one-pass gradient")


def gains_by_lifting(loss: Loss, place: Place) -> bool:
    if uses_head(loss, place, is_lifted=True):
        return True
    try:
        check_without_head(loss, is_lifted=True)
    except Refusal:
        return False
    gains = _can_guess(loss) and not _gradient_is_copied(loss.logits, place)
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
    return _is_head(node) or not _gradient_is_copied(logits, place)


def count_direct_logits(node: Node) -> int:
    input, *others = value_of(node.args)
    shape = (*input.shape[:-1], *others[0].shape[:1]) if _is_head(node) and others else input.shape
    return count_elements(shape) or 0


def longest_tail(logits: int) -> int:
    """How many small operations may run uncompiled after a loss, for what lifting it saves."""
    return min(8 * logits // FEWEST_LOGITS, 64)


def _can_guess(loss: Loss) -> bool:
    return loss.reduction != "none" and loss.learned_scale is None


def _is_head(node: Node) -> bool:
    return qualified_name(node).startswith("flashloss.linear_")


def _gradient_is_copied(logits: Node, place: Place) -> bool:
    """A CUDA graph copies each gradient that comes from outside, which costs two trips."""
    return place.uses_cuda_graphs and logits.op != "placeholder"


def _is_in_memory(logits: Node) -> bool:
    """Whether Inductor would have written the logits anyway."""
    while name_of(logits) in ("view", "reshape", "flatten", "transpose", "permute") and logits.args:
        logits = logits.args[0]  # type: ignore[assignment]
    is_product = name_of(logits) in _PRODUCTS and not was_written(value_of(logits))
    return is_product or logits.op in ("placeholder", "get_attr")
