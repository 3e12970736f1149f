"""Torch's private names for reading the nodes of Dynamo's graph, and their example values."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .compiler import warn_once

# Parts of the names of nodes that change a state which `Timeline` does not follow.
_UNSEEN_EFFECTS = (
    "autocast event _foreach_ _fused_ hook inference_mode _set_ storage stream triton_kernel"
).split()
_CHUNKED_HEAD = "torch_nn._linear_cross_entropy_batch_chunked"
_CHUNKED_HEAD_ARGUMENTS = [
    ("input", "linear_weight", "target", "linear_bias", "weight", *rest.split())
    for rest in (
        "ignore_index batch_chunk_size acc_policy acc_dtype",
        "reduction ignore_index label_smoothing batch_chunk_size acc_policy acc_dtype "
        "allow_retain_graph compute_input_grad compute_linear_weight_grad compute_linear_bias_grad",
    )
]
_TRANSFORMS = ("_increment_nesting", "_enter_dual_level")


def was_written(tensor: torch.Tensor) -> bool:
    """Whether an operation may have written to it, through any view, while Dynamo traced."""
    return tensor.is_inference() or tensor._version > 0


def hint(number: Any) -> Any:
    """The value that a number has in the call being compiled, or None. This adds no guard."""
    if isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number.node.hint
    return number if isinstance(number, (int, float)) else None


def _target_name(node: Node) -> str:
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")


def subgraph_of(node: Any) -> GraphModule | None:
    """The body of a higher-order operator, if that is what `node` stands for."""
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    value = getattr(node.graph.owning_module, str(node.target), None)
    return value if isinstance(value, GraphModule) else None


def sets_grad_mode(node: Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def enters_autocast(node: Node) -> bool:
    return node.target is torch.amp._enter_autocast


def leaves_autocast(node: Node) -> bool:
    return node.target is torch.amp._exit_autocast


def switches_mode(node: Node) -> bool:
    return sets_grad_mode(node) or enters_autocast(node) or leaves_autocast(node)


def has_unseen_effects(node: Node) -> bool:
    if subgraph := subgraph_of(node):
        return any(has_unseen_effects(n) or hides_writes(n) for n in subgraph.graph.nodes)
    schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
    is_named = any(word in _target_name(node) for word in _UNSEEN_EFFECTS)
    return (is_named and not switches_mode(node)) or (schema is not None and schema.is_mutable)


def hides_writes(node: Node) -> bool:
    """Whether a write may leave a tensor's version as it was: through `.data`, or by a reset."""
    return _target_name(node) == "_get_data_attr" or "version" in _target_name(node)


def starts_transform(node: Node) -> bool:
    return "autocast" not in _target_name(node) and _target_name(node).endswith(_TRANSFORMS)


def chunked_head_call(node: Node) -> tuple[Node, dict[str, Any]] | None:
    """If `node` is the loss of `F.linear_cross_entropy`'s chunked path: its call and arguments."""
    is_first_result = node.target is operator.getitem and node.args[1:] == (0,)
    call: Any = node.args[0] if is_first_result else node
    if not str(getattr(call, "target", "")).startswith(_CHUNKED_HEAD):
        return None
    if is_first_result == isinstance(call.meta.get("example_value"), torch.Tensor):
        return None
    names = [argument.name for argument in call.target._schema.arguments]
    if tuple(names) not in _CHUNKED_HEAD_ARGUMENTS:
        warn_once()
        return None
    return call, dict(zip(names, call.args, strict=False)) | dict(call.kwargs)


def is_checkpoint(node: Node) -> bool:
    return _target_name(node) == "tag_activation_checkpoint"
