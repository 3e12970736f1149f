"""Reads the nodes of Dynamo's graph, which holds each call just as the program spelled it."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..._torch.graphs import hint
from ..rules.calls import NUMPY_KEYWORDS

# Operations whose result may be the memory of their first argument.
VIEWS = frozenset(
    "contiguous detach flatten float getitem permute reshape squeeze to transpose unsqueeze "
    "view".split()
)
ARITHMETIC = frozenset(
    "abs add clamp clone div eq exp ge gt le log logsigmoid lt masked_fill maximum mean minimum "
    "mul ne neg pow sigmoid square stack sub sum truediv where".split()
)
IN_PLACE_ARITHMETIC = frozenset("add_ div_ iadd imul isub itruediv mul_ sub_".split())
# Newer releases record these attributes as operators.
_TRANSPOSITIONS = {"aten.numpy_T": "T", "aten.mT": "mT"}


def value_of(argument: Any) -> Any:
    """`argument`, with the fake tensor or symbolic number of each node in place of the node."""
    return map_arg(argument, lambda node: node.meta.get("example_value"))


def name_of(node: Any) -> str:
    """One name for `x.f()`, `x.f`, `torch.f(x)`, `F.f(x)` and `operator.f(x)`, or else "".

    A call with `out=` has no name, because no rule here expects its write.
    """
    if not isinstance(node, Node) or "out" in node.kwargs:
        return ""
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr:
        return str(node.args[1])
    if transposition := _TRANSPOSITIONS.get(qualified_name(node)):
        return transposition
    name = getattr(node.target, "__name__", "")
    homes = (F, torch, torch.Tensor, operator)
    return name if any(getattr(home, name, None) is node.target for home in homes) else ""


def qualified_name(node: Node) -> str:
    """Such as "flashloss.cross_entropy" for an operator of `torch.ops`, or else ""."""
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(packet) if hasattr(packet, "overloads") else ""


def arguments_of(node: Node, **defaults: Any) -> dict[str, Any]:
    """A call's arguments by name, given the names and defaults in their order."""
    keywords = {NUMPY_KEYWORDS.get(name, name): value for name, value in node.kwargs.items()}
    return defaults | dict(zip(defaults, node.args, strict=False)) | keywords


def input_of(node: Node) -> Any:
    """A call's first argument, whether it was given by position or as `input`."""
    return arguments_of(node, input=None)["input"]


def is_size_query(node: Node) -> bool:
    return name_of(node) in ("size", "shape", "numel")


def readers_of(node: Node) -> list[Node]:
    """The users that need a tensor's elements."""
    return [user for user in node.users if not is_size_query(user)]


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = value_of(node)
    values = value if isinstance(value, (tuple, list)) else [value]
    return [tensor for tensor in values if isinstance(tensor, torch.Tensor)]


def needs_gradient(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_of(node))


def count_elements(shape: Sequence[Any]) -> int | None:
    """By the sizes of the call that is being compiled. None if they depend on a tensor's data."""
    sizes = [hint(size) for size in shape]
    return None if None in sizes else math.prod(sizes)


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Unlike the method, this puts no guard on symbolic sizes."""
    strides = [math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.ndim)]
    return are_same_sizes(tensor.stride(), strides)


def are_same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Unlike `==`, this puts no guard on symbolic sizes."""
    return statically_known_true(sym_eq(tuple(first), tuple(second)))
