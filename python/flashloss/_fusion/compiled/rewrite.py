"""Rewrites Dynamo's graph on its way to Inductor, before AOTAutograd and its cache see it."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ..._override.switch import is_enabled
from ..._runtime.devices import device_obstacle
from ..._runtime.settings import read_setting, traced_settings
from ..._runtime.stats import count_fallback, count_fused
from ..._torch import compiler, graphs
from . import policy
from .absorption import absorb
from .lifting import Tail, can_lift
from .loss import Loss, Refusal
from .nodes import is_size_query, name_of, tensors_of, value_of
from .patterns import read_loss
from .replacement import replace
from .timeline import Timeline

Compiled = Callable[..., Any]
# The type of each loss's device, and the reason why it stays with Inductor, or None.
Outcomes = list[tuple[str, str | None]]


class _Choices:
    @property
    def now(self) -> tuple[Any, ...]:
        """All that a rewrite depends on besides the graph. A frame is compiled for each value."""
        return (
            is_enabled("cuda"),
            is_enabled("cpu"),
            read_setting("compiled_code"),
            traced_settings(),
        )


choices = _Choices()


class _Plan(NamedTuple):
    """What to change in one graph."""

    module: GraphModule
    losses: list[Loss]
    lifted: list[Node]
    """The roots of some of the losses, and direct calls."""


def compile_graph(
    module: GraphModule, compile_with_inductor: Callable[[], Compiled], uses_cuda_graphs: bool
) -> Compiled:
    """Changes `module` in place, and returns the function that stands for it."""
    outcomes: Outcomes = []
    try:
        plans = list(_plan_graphs(module, uses_cuda_graphs, outcomes))
    except Exception:  # Planning changes nothing, so Inductor can have whatever it trips over.
        is_cuda = any(tensor.is_cuda for node in module.graph.nodes for tensor in tensors_of(node))
        plans, outcomes = [], [("cuda" if is_cuda else "cpu", "graph not understood")]

    tail = None
    for plan in plans:  # Only the last, which is for `module` itself, can have a tail.
        tail = _carry_out(plan, uses_cuda_graphs)
    if tail is None:
        compiled = compile_with_inductor()
    elif all(node.op in ("placeholder", "output") for node in module.graph.nodes):
        compiled = tail.after(lambda *inputs: ())
    else:
        tail.use_floats_in_body()
        module.recompile()
        compiled = tail.after(compile_with_inductor())
    return _counting(compiled, outcomes) if outcomes else compiled


def _plan_graphs(
    module: GraphModule, uses_cuda_graphs: bool, outcomes: Outcomes
) -> Iterator[_Plan]:
    place = policy.Place(uses_cuda_graphs, is_checkpointed=False)
    losses = _find_losses(module, outcomes)
    calls = [n for n in module.graph.nodes if policy.direct_call_gains_by_lifting(n, place)]
    if any(map(graphs.starts_transform, module.graph.nodes)):
        outcomes += [(_device_of(loss.root), "transform") for loss in losses]
        return
    if losses or calls or any(map(policy.calls_head, _all_nodes(module))):
        compiler.guard_frame_on(__name__, "choices", "now")
    if not read_setting("compiled_code"):
        outcomes += [(_device_of(loss.root), "compiled_code is off") for loss in losses]
        return
    losses = [loss for loss in losses if is_enabled(_device_of(loss.root))]

    for region in dict.fromkeys(_checkpointed_regions(module)):
        if own := [loss for loss in losses if loss.root.graph is region.graph]:
            yield _plan(region, own, [], place._replace(is_checkpointed=True), outcomes)
    own = [loss for loss in losses if loss.root.graph is module.graph]
    if own or calls:
        yield _plan(module, own, calls, place, outcomes)


def _all_nodes(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


def _device_of(node: Node) -> str:
    return value_of(node).device.type


def _checkpointed_regions(module: GraphModule) -> Iterator[GraphModule]:
    for node in filter(graphs.is_checkpoint, module.graph.nodes):
        if region := graphs.subgraph_of(node.args[0]):
            yield region
            yield from _checkpointed_regions(region)


def _find_losses(module: GraphModule, outcomes: Outcomes) -> list[Loss]:
    open_graphs = [part.graph for part in (module, *_checkpointed_regions(module))]
    losses = []
    for node in _all_nodes(module):
        try:
            if loss := read_loss(node):
                policy.check_operands(loss)
                if node.graph not in open_graphs:
                    raise Refusal("inside a higher-order operator")
                losses.append(loss)
        except Refusal as refusal:
            outcomes.append((_device_of(node), str(refusal)))
    return [loss for loss in losses if _device_of(loss.root) in ("cuda", "cpu")]


def _plan(
    module: GraphModule,
    found: list[Loss],
    direct_calls: list[Node],
    place: policy.Place,
    outcomes: Outcomes,
) -> _Plan:
    timeline = Timeline(module.graph)
    losses = []
    for loss in found:
        try:
            if obstacle := device_obstacle(value_of(loss.root).device):
                raise Refusal(obstacle)
            if not loss.is_chunked_head:
                policy.check_order(loss, timeline)
                absorb(loss, timeline)
                policy.check_readers(loss)
            policy.check_later_writes(loss, timeline)
            losses.append(loss)
        except Refusal as refusal:
            outcomes.append((_device_of(loss.root), str(refusal)))

    weights = [loss.head.weight for loss in losses if loss.head]
    for loss in losses:
        loss.shares_head = loss.head is not None and weights.count(loss.head.weight) > 1

    plan = _Plan(module, [], _choose_lifted(losses, direct_calls, place, timeline))
    for loss in losses:
        is_lifted = loss.root in plan.lifted
        try:
            if not policy.uses_head(loss, place, is_lifted):
                loss.head = None
                policy.check_without_head(loss, is_lifted)
            outcomes.append((_device_of(loss.root), None))
            plan.losses.append(loss)
        except Refusal as refusal:
            outcomes.append((_device_of(loss.root), str(refusal)))
    return plan


def _carry_out(plan: _Plan, uses_cuda_graphs: bool) -> Tail | None:
    module, losses, lifted = plan
    absorbed: set[Node] = set()
    # From the last, since a loss may be computed from an earlier one.
    for loss in reversed(losses):
        is_lifted = loss.root in lifted
        node = replace(loss, is_lifted)
        module.graph.erase_node(loss.root)
        absorbed.update(loss.absorbed, loss.head.absorbed if loss.head else [])
        if is_lifted:
            lifted[lifted.index(loss.root)] = node

    tail = Tail(module.graph, lifted, absorbed, uses_cuda_graphs) if lifted else None
    _erase_unused(module.graph, {*absorbed, *(tail.copied if tail else [])})
    module.recompile()
    return tail


def _choose_lifted(
    losses: list[Loss], direct_calls: list[Node], place: policy.Place, timeline: Timeline
) -> list[Node]:
    if place.is_checkpointed:
        return []
    operands = {call: call.all_input_nodes for call in direct_calls}
    sizes = list(map(policy.count_direct_logits, direct_calls))
    for loss in losses:
        if policy.gains_by_lifting(loss, place):
            operands[loss.root] = [loss.logits, *loss.operands()]
            sizes.append(loss.count_logits() or 0)
    longest_tail = sum(map(policy.longest_tail, sizes))
    return list(operands) if can_lift(timeline, operands, longest_tail) else []


def _erase_unused(graph: Graph, candidates: Collection[Node]) -> None:
    """`eliminate_dead_code` would also drop `x.add_(1)`, which has no users."""
    for node in reversed(graph.nodes):
        if node.users or node.op == "placeholder":
            continue
        value = value_of(node)
        is_symbol = isinstance(value, (torch.SymInt, torch.SymFloat))
        is_known_symbol = is_symbol and graphs.hint(value) is not None
        is_size = is_size_query(node) or (name_of(node) == "getitem" and isinstance(value, int))
        if node in candidates or is_known_symbol or is_size:
            graph.erase_node(node)


def _counting(compiled: Compiled, outcomes: Outcomes) -> Compiled:
    outcomes = [(device, reason) for device, reason in outcomes if device in ("cuda", "cpu")]

    def run(*inputs: Any) -> Any:
        if not compiler.is_tracing():  # DDP runs each compiled part on fake tensors.
            for device, reason in outcomes:
                if reason is None:
                    count_fused("torch.compile")
                elif is_enabled(device):
                    count_fallback("torch.compile", reason)
        return compiled(*inputs)

    return run
