"""What deferred logits stand for: a head's operands, and the steps since."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rules.formula import Folded, Formula
from ..rules.steps import Arithmetic, Layout, Slice, Step, TokenScale, are_same, is_whole, lay_out

ALL = slice(None)


class Operands:
    """A linear layer's operands in its dtype, with the values that they had at its call."""

    def __init__(self, hidden: Tensor, held_weight: Any, bias: Tensor | None) -> None:
        self.held_weight = held_weight
        dtype = held_weight.get().dtype
        self.hidden = hidden.to(dtype, copy=True)
        self.bias = None if bias is None else bias.to(dtype, copy=True)
        self.grad_mode = torch.is_grad_enabled()
        self.folded = Folded(dtype, has_bias=bias is not None)

    def get(self) -> tuple[Tensor, Tensor, Tensor | None]:
        weight = self.held_weight.get()
        return self.hidden, weight if self.grad_mode else weight.detach(), self.bias


class Head:
    """The operands after the steps that change the logits' values. All its tokens share this."""

    def __init__(self, steps: tuple[Any, ...]) -> None:
        self.steps = steps
        self.statistics: list[Any] = []
        self.statistics_passes = 0
        self.shared_backwards: list[Any] = []
        self.children: list[Head] = []
        self.joined: dict[bool, tuple[int, Formula]] = {}
        """The last sum of heads and how many steps it covers, by whether gradients are on."""

    def after(self, *more: Any) -> "Head":
        """Pieces that each take the same step meet in one head. Tensors are never the same."""
        steps = (*self.steps, *more)
        for child in self.children:
            if are_same(child.steps, steps):
                return child
        child = Head(steps)
        if not isinstance(more[-1], SecondHead):  # Each would keep a copy of the weight.
            child.joined = self.joined
        if not any(hasattr(step, "operand") for step in more):
            self.children.append(child)
        return child

    def forget_graphs(self) -> None:
        """A backward has freed them."""
        self.statistics = [each.detached() for each in self.statistics]
        self.statistics_passes, self.shared_backwards = 0, []
        self.joined.clear()
        for child in self.children:
            child.forget_graphs()


class SecondHead(NamedTuple):
    """A step that adds other logits."""

    operand: "Form"


class Form(NamedTuple):
    operands: Operands
    head: Head
    folded: Folded
    layout: tuple[Any, ...] = ()
    """The steps that lead from the head's tokens to these."""
    is_piece: bool = False
    """These are at most half of some tokens, so that other pieces may follow."""
    is_detached: bool = False

    @staticmethod
    def of(operands: Operands) -> "Form":
        return Form(operands, Head(()), operands.folded)

    def but(self, **changes: Any) -> "Form":
        return Form(**(self._asdict() | changes))

    def then(self, step: Step) -> "Form | None":
        folded = self.folded.then(step)
        if folded is None:
            return None
        form = self if folded is self.folded else self.but(folded=folded)
        if isinstance(step, Slice) and not is_whole(step.classes):
            form, step = form._with(Slice((), step.classes)), Slice(step.tokens, ALL)
        if isinstance(step, TokenScale):
            return form._starting_here(step)
        if isinstance(step, Arithmetic):
            return form._with(step)
        return form.but(layout=(*self.layout, step)) if isinstance(step, Layout) else form

    def plus(self, other: "Form") -> "Form | None":
        folded = self.folded.plus(other.folded)
        if folded is None or self.is_detached or other.is_detached:
            return None
        return self.but(folded=folded)._starting_here(SecondHead(other))

    def times(self, other: "Form") -> "Form | None":
        fits = self.has_rows_of(other) and self.is_detached == other.is_detached
        folded = self.folded.times(other.folded) if fits else None
        return None if folded is None else self.but(folded=folded)

    def has_rows_of(self, other: "Form") -> bool:
        return self.head is other.head and are_same(self.layout, other.layout)

    def _with(self, *steps: Any) -> "Form":
        return self.but(head=self.head.after(*steps))

    def _starting_here(self, step: Any) -> "Form":
        """For a step that refers to the tokens as they are now."""
        return self._with(*self.layout, step).but(layout=(), is_piece=False)

    def whole(self) -> Formula:
        """The logits of all the head's tokens."""
        formula: Any
        done, formula = self.head.joined.get(torch.is_grad_enabled(), (0, None))
        if formula is None:
            formula = Formula(self.operands.folded, *self.operands.get())
        for step in self.head.steps[done:]:
            done, is_sum = done + 1, isinstance(step, SecondHead)
            formula = formula.plus(step.operand.formula()) if is_sum else formula.then(step)
            # Only a copied weight is slow to make, and safe to keep while the parameter changes.
            if is_sum and self.is_piece and not torch.compiler.is_compiling():
                self.head.joined[torch.is_grad_enabled()] = done, formula
        return formula

    def formula(self, whole: Formula | None = None) -> Formula:
        whole = self.whole() if whole is None else whole
        return Formula(self.folded, lay_out(whole.input, *self.layout), *whole[2:])


def rows_of(layout: tuple[Any, ...], hidden: Tensor) -> Tensor:
    """For each token after `layout`, its position among the flattened tokens of `hidden`."""
    tokens = hidden.shape[:-1]
    positions = torch.arange(tokens.numel(), device=hidden.device).view(*tokens, 1)
    return lay_out(positions, *layout).squeeze(-1)
