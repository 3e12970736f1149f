"""A user's objective of each token's log-probability and entropy, and the checks on it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


class Objective(NamedTuple):
    function: Callable[..., Tensor]
    ignore_index: int | None  # None if the tokens are known to be kept
    checks_closure: bool

    def total(
        self, logprob: Tensor, entropy: Tensor, target: Tensor, per_token: Sequence[Tensor]
    ) -> Tensor:
        """The sum over the kept ones of some tokens, which lie along the first dimension."""
        ignored = None if self.ignore_index is None else target.long() == self.ignore_index
        if ignored is not None:
            per_token = [_without_gradient_at(ignored, each) for each in per_token]
        # The copies let it work in place.
        values = self.function(logprob.clone(), entropy.clone(), *per_token)
        _check_result(values, logprob)
        if self.checks_closure and values.requires_grad:
            _check_closure(values, [logprob, entropy, *per_token])
        if ignored is not None:
            values = values.masked_fill(ignored, 0)
        return values.sum(dtype=logprob.dtype)


def flattened(per_token: Sequence[Tensor], tokens: torch.Size) -> list[Tensor]:
    """Each tensor with one first dimension in place of the tokens'."""
    dims, results = len(tokens), []
    for place, tensor in enumerate(per_token):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"flashloss: per_token[{place}] must be a tensor, not {type(tensor).__name__}; "
                "the objective may close over other values"
            )
        # Broadcasting from the right would silently spread a sequence's value along the wrong side.
        fits = tensor.dim() == 0 or (
            tensor.dim() >= dims
            and all(tensor.shape[i] == tokens[i] or tensor.shape[i] == 1 for i in range(dims))
        )
        if not fits:
            raise ValueError(
                f"flashloss: per_token[{place}] must be 0-dim or start with the target's shape, "
                f"{tuple(tokens)}, or with 1 for any of its sizes, but has {tuple(tensor.shape)}"
            )
        rest = tensor.shape[dims:]
        results.append(tensor.expand((*tokens, *rest)).reshape((tokens.numel(), *rest)))
    return results


def _without_gradient_at(ignored: Tensor, tensor: Tensor) -> Tensor:
    """Garbage at an ignored token would reach its gradient as 0 * NaN."""
    if not tensor.requires_grad:
        return tensor
    return torch.where(ignored.view(-1, *[1] * (tensor.dim() - 1)), tensor.detach(), tensor)


def _check_result(values: Any, logprob: Tensor) -> None:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        given = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"flashloss: objective must return a floating-point tensor, not {given}")
    if values.shape != logprob.shape:
        raise ValueError(
            "flashloss: objective must return one value for each token, in the shape of logprob, "
            f"{tuple(logprob.shape)}, but returned {tuple(values.shape)}. It sees a flat part of "
            "the batch, so it must not reduce, and tensors with a value for each token belong in "
            "per_token"
        )


def _check_closure(values: Tensor, arguments: Sequence[Tensor]) -> None:
    """Raises if the graph of `values` ends anywhere but at `arguments`."""
    seen = {get_gradient_edge(each).node for each in arguments if each.requires_grad}
    waiting: list[Any] = [get_gradient_edge(values).node]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if not node.next_functions:
            raise ValueError(
                "flashloss: objective closes over a tensor that requires grad, which would get no "
                "gradient. Detach it, or pass it in per_token, where a 0-dim tensor is allowed too"
            )
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
