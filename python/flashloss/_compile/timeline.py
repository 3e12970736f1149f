"""Tells whether an operation may run later than it was written.

Dynamo's graph is not functional. Its nodes write to tensors, and switch autograd and autocast on
and off, all in the order of the program.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from . import torch_internals
from .nodes import (
    ARITHMETIC,
    IN_PLACE_ARITHMETIC,
    VIEWS,
    is_size_query,
    name_of,
    qualified_name,
    tensors_of,
    value_of,
)

_READ_ONLY = (
    VIEWS
    | ARITHMETIC
    | {*"argmax cross_entropy gather linear log_softmax logsumexp nll_loss pad tanh".split()}
)
# These change what a tensor is, so its example value no longer describes its earlier uses.
_REDEFINITIONS = frozenset(
    "as_strided_ detach_ requires_grad_ resize_ set_ squeeze_ t_ transpose_ unsqueeze_".split()
)


class Mode(NamedTuple):
    """The state that an operation runs under."""

    grad_enabled: bool
    autocasts: tuple[tuple[Any, ...], ...]
    """The arguments of each `torch.autocast` that the graph has entered and not yet left."""


class Timeline:
    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self.end = self.nodes[-1]
        self._positions = {node: position for position, node in enumerate(self.nodes)}
        self._sees_writes = not any(map(torch_internals.hides_writes, self.nodes))
        self._redefined = {
            id(value_of(node.args[0])) for node in self.nodes if name_of(node) in _REDEFINITIONS
        }
        self.modes: dict[Node, Mode] = {}
        mode = Mode(torch.is_grad_enabled(), ())
        for node in self.nodes:
            self.modes[node] = mode = _mode_after(node, mode)

    def holds(self, operand: Node, first: Node, last: Node) -> bool:
        """Whether an operation on `operand` gives the same at `last` as it would at `first`."""
        between = self.nodes[self._positions[first] + 1 : self._positions[last]]
        tensors = tensors_of(operand)
        if any(id(tensor) in self._redefined for tensor in tensors):
            return False
        if any(map(torch_internals.has_unseen_effects, between)):
            return False
        if self._sees_writes and not any(map(torch_internals.was_written, tensors)):
            return True
        # A version tells that there was a write, but not when.
        return all(_is_read_only(node) or _writes_elsewhere(node, tensors) for node in between)


def _mode_after(node: Node, mode: Mode) -> Mode:
    if torch_internals.sets_grad_mode(node):
        return mode._replace(grad_enabled=bool(node.args[0]))
    if torch_internals.enters_autocast(node):
        return mode._replace(autocasts=(*mode.autocasts, node.args))
    if torch_internals.leaves_autocast(node):
        return mode._replace(autocasts=mode.autocasts[:-1])
    return mode


def _writes_elsewhere(node: Node, tensors: list[torch.Tensor]) -> bool:
    return name_of(node) in IN_PLACE_ARITHMETIC and not any(
        written.untyped_storage() is tensor.untyped_storage()
        for written in tensors_of(node)
        for tensor in tensors
    )


def _is_read_only(node: Node) -> bool:
    return (
        name_of(node) in _READ_ONLY
        or node.op in ("placeholder", "get_attr")
        or qualified_name(node).startswith("flashloss")
        or is_size_query(node)
        or isinstance(value_of(node), (torch.SymInt, torch.SymFloat))
        or torch_internals.switches_mode(node)
    )
