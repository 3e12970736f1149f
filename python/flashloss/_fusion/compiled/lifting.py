"""Lifts losses out of a graph, to run them as eager calls after it.

What stays is the body, which Inductor compiles. The losses and all that depends on them are the
tail. There a loss has its one-pass gradient, and the head skips ignored tokens even if the body is
a CUDA graph.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ..._torch.compiler import without_torch_function
from ..._torch.eager import is_plain
from ..._torch.graphs import hint
from .nodes import (
    ARITHMETIC,
    IN_PLACE_ARITHMETIC,
    VIEWS,
    count_elements,
    input_of,
    name_of,
    needs_gradient,
    tensors_of,
    value_of,
)
from .replacement import LOSS_OPERATOR, run_loss
from .timeline import Mode, Timeline

_MOST_TAIL_ELEMENTS = 2**22


def can_lift(timeline: Timeline, losses: Mapping[Node, list[Node]], longest_tail: int) -> bool:
    """`losses` gives the operands of each."""
    tail = _with_dependents(timeline, losses)
    followers = [node for node in tail if node not in losses]
    return (
        # A body that needs no gradient would forget a change of mode that outlasts the graph.
        timeline.modes[timeline.end] == timeline.first_mode
        and all(_is_cheap(node, tail) for node in followers)
        and sum(name_of(node) not in VIEWS for node in followers) <= longest_tail
        and all(
            operand in tail or _can_pass(operand, node, timeline)
            for node in tail
            for operand in losses.get(node, node.all_input_nodes)
        )
    )


def _with_dependents(timeline: Timeline, losses: Collection[Node]) -> dict[Node, None]:
    found: dict[Node, None] = {}
    for node in timeline.nodes[:-1]:
        if node in losses or any(operand in found for operand in node.all_input_nodes):
            found[node] = None
    return found


def _is_cheap(node: Node, tail: Collection[Node]) -> bool:
    name = name_of(node)
    if name in VIEWS | IN_PLACE_ARITHMETIC:
        # The tail must write to none of the body's tensors, not even through a view.
        is_known = input_of(node) in tail
    else:
        is_known = name in ARITHMETIC
    counts = [count_elements(tensor.shape) for tensor in tensors_of(node)]
    return is_known and all(count is not None and count <= _MOST_TAIL_ELEMENTS for count in counts)


def _can_pass(operand: Node, user: Node, timeline: Timeline) -> bool:
    value = value_of(operand)
    if isinstance(value, torch.SymFloat):
        return _is_from_inputs(operand)
    if isinstance(value, torch.SymInt):
        return hint(value) is not None
    return is_plain(value) and timeline.holds(operand, user, timeline.end)


def _is_from_inputs(number: Node) -> bool:
    """A symbolic float cannot leave a compiled graph, but the tail can compute such a one."""
    return number.op == "placeholder" or (
        isinstance(value_of(number), (torch.SymFloat, torch.SymInt))
        and all(map(_is_from_inputs, number.all_input_nodes))
    )


class Tail:
    """Takes the losses and their dependents out of a graph, which leaves the body."""

    def __init__(
        self,
        graph: Graph,
        losses: Collection[Node],
        absorbed: Collection[Node],
        uses_cuda_graphs: bool,
    ) -> None:
        self._timeline = timeline = Timeline(graph)
        self._absorbed = absorbed
        self._graph = Graph()
        self._inputs = self._graph.placeholder("inputs")
        self._results = self._graph.placeholder("results")
        self._placeholders = graph.find_nodes(op="placeholder")
        self._body_results: list[Node] = []
        self._copies: dict[Node, Node] = {}

        moved = _with_dependents(timeline, losses)
        for node in moved:
            self._copies[node] = self._copy(node)
        self._graph.output(map_arg(timeline.end.args[0], self._get))
        self._run = GraphModule(torch.nn.Module(), self._graph).forward
        # A CUDA graph without a backward of its own reuses its results' memory at the next call,
        # while the backward of a loss on a frozen body may still be waiting to read them.
        self._clones_results = (
            uses_cuda_graphs
            and any(map(needs_gradient, losses))
            and not any(map(needs_gradient, self._body_results))
        )
        timeline.end.args = (tuple(self._body_results),)
        for node in reversed(moved):
            graph.erase_node(node)
        self.copied = list(self._copies)
        self._device = tensors_of(next(iter(losses)))[0].device
        # Dynamo passes a Python float that changes as a tensor, and reads it with `item`.
        self._floats = [
            input_of(node)
            for node in self.copied
            if name_of(node) == "item" and isinstance(value_of(node), torch.SymFloat)
        ]

    def use_floats_in_body(self) -> None:
        """Dynamo compiles anew for each value of a float that the body does not compute with."""
        end = self._timeline.end
        with end.graph.inserting_before(end):
            for number in self._floats:
                one = end.graph.call_function(torch.ones, ((),), {"device": self._device})
                item = end.graph.call_method("item", (number,))
                self._body_results.append(end.graph.call_function(operator.mul, (one, item)))
        end.args = (tuple(self._body_results),)

    def after(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """The function that stands for the whole graph."""
        tail, clones_results = self._run, self._clones_results

        def run(*inputs: Any) -> Any:
            results = body(*inputs)
            with without_torch_function():
                if clones_results:
                    results = [each.clone() if torch.is_tensor(each) else each for each in results]
                return tail(inputs, results)

        return run

    def _get(self, node: Node) -> Node:
        """The node of the tail that has the value of `node`."""
        if node not in self._copies:
            if node.op == "placeholder":
                self._copies[node] = self._item(self._inputs, self._placeholders.index(node))
            elif self._is_better_redone(node):
                self._copies[node] = self._copy(node)
            else:
                self._copies[node] = self._item(self._results, len(self._body_results))
                self._body_results.append(node)
        return self._copies[node]

    def _is_better_redone(self, node: Node) -> bool:
        """A view of an input needs no body. A returned cast of the logits must not come from it,
        or its backward would add a gradient of zeros to ours."""
        if isinstance(value_of(node), torch.SymFloat):
            return _is_from_inputs(node)
        timeline = self._timeline
        return (
            (node in self._absorbed or _is_view_of_input(node))
            and timeline.holds(node, node, timeline.end)
            and all(_can_pass(operand, node, timeline) for operand in node.all_input_nodes)
        )

    def _item(self, sequence: Node, index: int) -> Node:
        return self._graph.call_function(operator.getitem, (sequence, index))

    def _copy(self, node: Node) -> Node:
        arguments, keywords = map_arg((node.args, node.kwargs), self._get)
        target = run_loss if node.target is LOSS_OPERATOR else node.target
        mode, last_mode = self._timeline.modes[node], self._timeline.modes[self._timeline.end]
        if mode == last_mode:
            return self._graph.create_node(node.op, target, arguments, keywords)
        return self._graph.call_function(_under(mode, target), arguments, keywords)


def _is_view_of_input(node: Node) -> bool:
    source = input_of(node) if name_of(node) in ("view", "flatten", "unsqueeze") else None
    return isinstance(source, Node) and (source.op == "placeholder" or _is_view_of_input(source))


def _under(mode: Mode, target: Any) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        with torch.set_grad_enabled(mode.grad_enabled), contextlib.ExitStack() as regions:
            for autocast in mode.autocasts:
                regions.enter_context(torch.autocast(*autocast))
            if isinstance(target, str):
                return getattr(arguments[0], target)(*arguments[1:], **keywords)
            return target(*arguments, **keywords)

    return call
