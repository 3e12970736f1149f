"""One backward for many calls on pieces of a head's tokens, and so one gradient of its weight.

Each piece computes its values without a graph, and adds zeros to them from a table with a row for
every token. Autograd then sums the pieces' upstream gradients in that table's shape, and hands
them to one node.
"""

from typing import Any

import torch
from torch import Tensor

from ..._torch.eager import is_batched
from ..rules.formula import Formula

_NO_PICK = -1


class SharedBackward:
    """For cross entropies with the same `options`, or for log-probabilities of `picks` classes."""

    def __init__(self, whole: Formula, options: dict[str, Any], picks: int | None) -> None:
        self.options, self.picks = options, picks
        hidden = whole.input.flatten(0, -2)
        self.index = torch.full((len(hidden), picks or 1), _NO_PICK, device=hidden.device)
        self.is_taken = torch.zeros(len(hidden), dtype=torch.bool, device=hidden.device)
        self.zeros = _Backward.apply((whole.folded, options, picks, self.index), hidden, *whole[2:])

    def takes(self, options: dict[str, Any], picks: int | None, rows: Tensor | None) -> bool:
        """Whether it has room for such a call. `rows` are None for one that picks no class."""
        is_same = picks == self.picks and options.keys() == self.options.keys()
        is_same = is_same and all(_are_equal(options[name], self.options[name]) for name in options)
        return is_same and (rows is None or not self.is_taken[rows].any())

    def pick(self, rows: Tensor, index: Tensor) -> None:
        """A negative index picks nothing."""
        self.is_taken[rows] = True
        self.index[rows] = index.reshape(*rows.shape, self.index.shape[1]).long()


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return type(first) is type(second) and first == second


class _Backward(torch.autograd.Function):
    """Stands for the log-probabilities, or for a cross entropy and its three statistics."""

    @staticmethod
    def forward(context: Any, call: Any, *operands: Any) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.save_for_backward(*operands)
        context.call = folded, _, picks, index = call
        shapes = [index.shape] if picks else [index.shape[:1]] * 4
        return tuple(operands[0].new_zeros(shape, dtype=folded.bias_dtype()) for shape in shapes)

    @staticmethod
    def backward(context: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
        folded, options, picks, index = context.call
        given = [each for each in upstreams if each is not None]
        needs, create_graph = context.needs_input_grad[1:], torch.is_grad_enabled()
        if not given:
            return (None,) * (1 + len(needs))
        is_ordinary = not (create_graph or is_batched(given[0]))
        if is_ordinary:
            # A token without an upstream gradient needs no GEMM.
            counts = torch.column_stack(given).ne(0).any(1, keepdim=True)
            index = (index if picks else index.clamp(min=0)).where(counts, _NO_PICK)
        elif not picks:
            index = index.clamp(min=0)  # A statistic is the same for any target.
        with torch.enable_grad():
            # The nested backward must stop at these.
            operands: list[Any] = [
                None if each is None else each[...] for each in context.saved_tensors
            ]
            formula = Formula(folded, *operands)
            if picks:
                outputs = [formula.head_log_probs(index)]
            elif is_ordinary and not options and (upstreams[2] is None or not upstreams[2].any()):
                outputs, upstreams = [_weighted_sum(formula, index[:, 0], *upstreams)], (given[0],)
                given = [torch.ones_like(outputs[0])]
            else:
                options = options | {"ignore_index": _NO_PICK, "reduction": "none"}
                outputs = formula.head_loss(index[:, 0], return_stats=True, **options)[:4]
        outputs = [each for each, u in zip(outputs, upstreams, strict=True) if u is not None]
        inputs = [each for each, is_needed in zip(operands, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(outputs, inputs, given, create_graph=create_graph))
        return None, *(next(found) if is_needed else None for is_needed in needs)


def _weighted_sum(formula: Formula, target: Tensor, *upstreams: Any) -> Tensor:
    """Its gradient takes a GEMM less than that of each token's results."""
    of_loss, of_logprob, _, of_entropy = upstreams
    weights = torch.zeros_like(target, dtype=formula.folded.bias_dtype())
    weights = weights if of_logprob is None else weights + of_logprob
    weights = weights if of_loss is None else weights - of_loss

    def objective(logprob: Tensor, entropy: Tensor, first: Tensor, second: Any = None) -> Tensor:
        return logprob * first if second is None else logprob * first + entropy * second

    per_token = [weights] if of_entropy is None else [weights, of_entropy]
    return formula.head_token_loss(target, objective, *per_token, ignore_index=_NO_PICK)
