"""Tells whether an operation may run later than it was written.

Dynamo's graph is not functional. Its nodes write to tensors, and switch autograd and autocast on
and off, all in the order of the program.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..._torch import graphs
from ..._torch.eager import is_plain
from .nodes import (
    ARITHMETIC,
    IN_PLACE_ARITHMETIC,
    VIEWS,
    input_of,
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
    | {*"matmul mm mT t T".split()}
)
# These change what a tensor is, so its example value no longer describes its earlier uses.
_REDEFINITIONS = frozenset(
    "as_strided_ detach_ requires_grad_ resize_ set_ squeeze_ t_ transpose_ unsqueeze_".split()
)
# These leave the version of their running statistics as it was.
_WRITERS_OF_STATISTICS = ("batch_norm", "instance_norm")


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
        self._sees_writes = not any(map(graphs.hides_writes, self.nodes))
        self._redefined = {
            id(value_of(input_of(node))) for node in self.nodes if name_of(node) in _REDEFINITIONS
        }
        self.modes: dict[Node, Mode] = {}
        self.first_mode = mode = Mode(torch.is_grad_enabled(), ())
        for node in self.nodes:
            self.modes[node] = mode = _mode_after(node, mode)

    def holds(self, operand: Node, first: Node, last: Node) -> bool:
        """Whether an operation on `operand` gives the same at `last` as it would at `first`."""
        between = self._between(first, last)
        return not any(map(_changes_state, between)) and not self.may_change(operand, first, last)

    def may_change(self, operand: Node, first: Node, last: Node) -> bool:
        """Whether something between `first` and `last` may write to `operand`."""
        tensors = tensors_of(operand)
        if any(id(tensor) in self._redefined for tensor in tensors):
            return True
        # A version tells that there was a write, but not when.
        return any(
            _changes_state(node)
            or not self._sees_writes
            or graphs.was_written(alias)
            or name_of(node).endswith(_WRITERS_OF_STATISTICS)
            for node in self._between(first, last)
            for alias in _writable_by(node)
            if any(_may_overlap(alias, tensor) for tensor in tensors)
        )

    def _between(self, first: Node, last: Node) -> list[Node]:
        return self.nodes[self._positions[first] + 1 : self._positions[last]]


def _mode_after(node: Node, mode: Mode) -> Mode:
    if graphs.sets_grad_mode(node):
        return mode._replace(grad_enabled=bool(node.args[0]))
    if graphs.enters_autocast(node):
        return mode._replace(autocasts=(*mode.autocasts, node.args))
    if graphs.leaves_autocast(node):
        return mode._replace(autocasts=mode.autocasts[:-1])
    return mode


def _changes_state(node: Node) -> bool:
    return name_of(node) in _REDEFINITIONS or graphs.has_unseen_effects(node)


def _writable_by(node: Node) -> list[torch.Tensor]:
    if _is_read_only(node):
        return []
    if name_of(node) in IN_PLACE_ARITHMETIC:
        return tensors_of(node)
    return [tensor for operand in node.all_input_nodes for tensor in tensors_of(operand)]


def _may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    are_plain = is_plain(first) and is_plain(second)
    return not are_plain or first.untyped_storage() is second.untyped_storage()


def _is_read_only(node: Node) -> bool:
    return (
        name_of(node) in _READ_ONLY
        or node.op in ("placeholder", "get_attr")
        or qualified_name(node).startswith("flashloss")
        or is_size_query(node)
        or isinstance(value_of(node), (torch.SymInt, torch.SymFloat))
        or graphs.switches_mode(node)
    )
