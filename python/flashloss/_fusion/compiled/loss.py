"""What is known about one loss in a graph."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..rules.formula import NO_IGNORE_INDEX, Folded
from ..rules.steps import Step
from .nodes import count_elements, value_of


class Refusal(Exception):
    """The loss stays with Inductor. The message is the reason that `stats` gives."""


class Link(NamedTuple):
    """A node that is one step on the way to a loss."""

    source: Node
    step: Step
    operand: Node | None


def fold(start: Folded, links: list[Link]) -> Folded | None:
    folded: Folded | None = start
    for link in links:
        folded = folded and folded.then(link.step)
    return folded


class Head(NamedTuple):
    """The logits are `F.linear(hidden, weight, bias)`, followed by `links`."""

    hidden: Node
    weight: Node
    bias: Node | None
    dtype: torch.dtype
    """The type of the matrix product, which autocast may have chosen."""
    links: list[Link]
    absorbed: list[Node]

    def start(self) -> Folded:
        return Folded(self.dtype, self.bias is not None)


@dataclass(eq=False)
class Loss:
    root: Node
    """The node whose value is the loss."""
    logits: Node
    target: Node
    absorbed: list[Node] = field(default_factory=list)
    """The nodes between `logits` and `root`, whose work our kernel takes over."""
    class_dim: int = -1
    """-1 or 1."""
    weight: Node | None = None
    ignore_index: Any = NO_IGNORE_INDEX
    reduction: str = "none"
    label_smoothing: Any = 0.0
    negated: bool = False
    """The root is a log-probability."""
    gathered: Node | None = None
    """The rows from which the program picks the target, if it does so with `gather`."""
    links: list[Link] = field(default_factory=list)
    """The scales and the cap among the absorbed nodes."""
    token_slices: tuple[Any, ...] = ()
    """The part of the tokens of `logits` that `target` describes."""
    head: Head | None = None
    shares_head: bool = False
    """Another loss of the graph has a head with the same weight."""
    is_chunked_head: bool = False
    """The program called torch's own chunked head, so `logits` stands for its hidden states."""
    is_returned: bool = False
    """The graph returns the logits too."""

    def count_logits(self) -> int | None:
        shape = value_of(self.logits).shape
        if self.head and self.is_chunked_head:
            shape = (*shape[:-1], value_of(self.head.weight).shape[0])
        return count_elements(shape)

    def all_links(self) -> list[Link]:
        return [*self.head.links, *self.links] if self.head else self.links

    def folded(self) -> Folded:
        folded = fold(self.head.start() if self.head else Folded(), self.all_links())
        assert folded is not None
        return folded

    def step_operands(self) -> list[Node]:
        return [link.operand for link in self.all_links() if link.operand is not None]

    def operands(self) -> list[Node]:
        logits = self.head[:3] if self.head else [self.logits]
        operands = *logits, self.target, self.weight, *self.step_operands()
        return [node for node in operands if node is not None]
