"""Recognises the ways in which programs write a cross entropy or a log-probability."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..._torch.graphs import chunked_head_call
from .loss import Head, Loss, Refusal
from .nodes import are_same_sizes, arguments_of, input_of, name_of, readers_of, value_of

_POINTWISE = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "soft_margin_loss",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "kl_div",
)


def read_loss(node: Node) -> Loss | None:
    """The loss whose value is `node`, or None if `node` is no loss."""
    name = name_of(node)
    if not isinstance(value_of(node), torch.Tensor):
        return None
    if name in _POINTWISE:
        raise Refusal("pointwise loss")
    if call := chunked_head_call(node):
        return _read_chunked_head(node, *call)
    if node.target in (F.cross_entropy, F.nll_loss):
        loss: Loss | None = _read_cross_entropy(node)
    elif name == "sub":
        loss = _read_difference(node)
    else:
        loss = _read_log_probability(node)
    if loss and any(len(readers_of(inner)) > 1 for inner in loss.absorbed):
        raise Refusal("log-probabilities are used elsewhere")
    return loss


def _read_cross_entropy(node: Node) -> Loss:
    call = arguments_of(
        node,
        input=None,
        target=None,
        weight=None,
        size_average=None,
        ignore_index=-100,
        reduce=None,
        reduction="mean",
        label_smoothing=0.0,
    )
    is_modern = call["size_average"] is None and call["reduce"] is None
    if not is_modern or call["reduction"] not in ("none", "mean", "sum"):
        raise Refusal("deprecated argument")
    options = ("weight", "ignore_index", "reduction", "label_smoothing")
    loss = Loss(node, call["input"], call["target"], **{name: call[name] for name in options})
    loss.class_dim = 1 if value_of(loss.logits).ndim > 2 else -1
    if node.target is F.nll_loss and not _absorb_log_softmax(loss):
        raise Refusal("nll_loss without log_softmax")
    return loss


def _read_chunked_head(node: Node, operator: Node, call: dict[str, Any]) -> Loss:
    dtype = value_of(call["input"]).dtype
    if call["acc_policy"] == "accurate" and dtype.itemsize < 4:
        raise Refusal("acc_policy")
    head = Head(call["input"], call["linear_weight"], call["linear_bias"], dtype, [], [operator])
    return Loss(
        node,
        head.hidden,
        call["target"],
        weight=call["weight"],
        ignore_index=call["ignore_index"],
        reduction=call.get("reduction", "none"),
        label_smoothing=call.get("label_smoothing", 0.0),
        head=head,
        is_chunked_head=True,
    )


def _read_log_probability(node: Node) -> Loss | None:
    """`logits.log_softmax(-1).gather(-1, index)`"""
    gathered = _read_gather(node)
    loss = gathered and Loss(node, *gathered, negated=True, gathered=gathered[0])
    return loss if loss and _absorb_log_softmax(loss) else None


def _read_difference(node: Node) -> Loss | None:
    """`logits.gather(-1, index) - logits.logsumexp(-1)`, or the other way round."""
    if len(node.args) != 2 or node.kwargs:
        return None
    negated = name_of(node.args[1]) == "logsumexp"
    picked: Any = node.args[0 if negated else 1]
    total: Any = node.args[1 if negated else 0]
    if name_of(total) != "logsumexp":
        return None
    absorbed = [picked, total]
    if name_of(picked) == "squeeze":
        absorbed.append(input_of(picked))
    gathered = _read_gather(absorbed[2] if len(absorbed) > 2 else picked)
    call = arguments_of(total, input=None, dim=None, keepdim=False)
    fits = (
        gathered
        and call["input"] is gathered[0]
        and _is_dim(call["dim"], -1, call["input"])
        and are_same_sizes(value_of(picked).shape, value_of(total).shape)
    )
    if not (gathered and fits):
        return None
    return Loss(node, *gathered, absorbed, negated=negated, gathered=gathered[0])


def _read_gather(node: Any) -> tuple[Node, Node] | None:
    """The rows and the index, if `node` takes one class from each of some rows."""
    if name_of(node) != "gather":
        return None
    call = arguments_of(node, input=None, dim=None, index=None, sparse_grad=False)
    rows, index = call["input"], call["index"]
    fits = (
        not call["sparse_grad"]
        and _is_dim(call["dim"], -1, rows)
        and are_same_sizes(value_of(index).shape[-1:], (1,))
    )
    return (rows, index) if fits else None


def _absorb_log_softmax(loss: Loss) -> bool:
    node: Any = loss.logits
    while name_of(node) in ("view", "reshape", "flatten") and loss.class_dim == -1:
        source = input_of(node)
        if not _has_same_rows(value_of(source), value_of(node)):
            return False
        loss.absorbed.append(node)
        node = source
    if name_of(node) != "log_softmax":
        return False
    call = arguments_of(node, input=None, dim=None)
    logits = call["input"]
    keeps_values = value_of(node).dtype in (value_of(logits).dtype, torch.float32)
    if not keeps_values or not _is_dim(call["dim"], loss.class_dim, logits):
        return False
    loss.absorbed.append(node)
    loss.logits = logits
    return True


def _has_same_rows(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and are_same_sizes(first.shape[-1:], second.shape[-1:])


def _is_dim(given: Any, dim: int, node: Node) -> bool:
    ndim = value_of(node).ndim
    return type(given) is int and ndim > 0 and given % ndim == dim % ndim
