"""The two ways to run `linear_token_loss`: all tokens in one call of the head, or part by part."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.library import ops
from .._torch.eager import is_batched_or_subclass
from .objective import Objective

_KEEP_MATRIX = 1  # head::Work
# The tensors that may need a gradient begin with these, and go on with `per_token`.
OPERANDS = ("input", "linear_weight", "linear_bias", "learned_scale", "learned_temperature")


class TokenLoss(NamedTuple):
    """What a call holds besides the tensors that may need a gradient. Its tokens are flat."""

    objective: Objective
    target: Tensor
    options: dict[str, Any]  # for the operators

    def at_once(self, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        """The loss and the detached statistics, through ordinary autograd."""
        _, *stats = ops.linear_cross_entropy_with_stats.default(**self.head(tensors))
        loss = self.objective.total(stats[0], stats[2], self.target, tensors[len(OPERANDS) :])
        return loss, *(each.detach() for each in stats)

    def head(self, tensors: Sequence[Any]) -> dict[str, Any]:
        operands = dict(zip(OPERANDS, tensors, strict=False))
        return {**self.options, **operands, "target": self.target, "reduction": "none"}


class _Sums:
    """Gradients for an upstream value of 1, which are not rounded yet."""

    def __init__(self) -> None:
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        self.parts: list[tuple[Any, ...]] = []

    def add(self, head: dict[str, Any], memory: Any, upstream: Any, needed: list[bool]) -> None:
        logprob, entropy, *per_token = upstream
        rows, row_factors, self.weight, bias, scaling = ops._head_add_gradients.default(
            self.weight, None, logprob, None, entropy, None, memory, needed, **head
        )
        self.bias = bias if self.bias is None else self.bias.add_(bias)
        self.parts.append((rows, row_factors, scaling, *per_token))

    def finish(self, upstream: Tensor, dtypes: Sequence[Any]) -> list[Tensor | None]:
        """Uses up the sums."""
        rows, row_factors, scaling, *per_token = zip(*self.parts, strict=True)
        upstream = upstream.double()

        def scaled(total: Tensor | None, factor: Tensor, dtype: torch.dtype) -> Tensor | None:
            if total is None:
                return None
            result = total if total.dtype == dtype else torch.empty_like(total, dtype=dtype)
            ops._scale_into.default(result, total, factor)
            return result

        def joined(parts: tuple[Any, ...]) -> Any:
            return None if parts[0] is None else torch.cat(parts)

        factors = upstream if row_factors[0] is None else joined(row_factors) * upstream
        return [
            scaled(joined(rows), factors, dtypes[0]),
            scaled(self.weight, upstream, dtypes[1]),
            scaled(self.bias, upstream, dtypes[2]),
            *([None] * 2 if scaling[0] is None else sum(scaling) * upstream),
            *(None if each[0] is None else joined(each) * upstream for each in per_token),
        ]


class InParts(torch.autograd.Function):
    """Takes each part's gradients while its logits exist, so that none are computed again."""

    @staticmethod
    def forward(
        ctx: Any, call: TokenLoss, size: int, has_own_gemm: bool, *tensors: Any
    ) -> tuple[Tensor, ...]:
        input, weight = tensors[:2]
        needed = head_needs(tensors)
        head = call.head(tensors)
        head |= {"linear_weight": weight.to(input.dtype), "chunk_size": size}
        head |= {"stats": True, "has_own_gemm": has_own_gemm}
        sums, results = _Sums(), []
        for first in range(0, len(input), size):
            part = slice(first, first + size)
            head |= {"input": input[part], "target": call.target[part]}
            (_, *stats), memory = ops._head_forward.default(_KEEP_MATRIX, needed, **head)
            per_token = [
                each[part].detach().requires_grad_(each.requires_grad)
                for each in tensors[len(OPERANDS) :]
            ]
            loss, upstream = _differentiate(call.objective, stats, head["target"], per_token)
            sums.add(head, memory, upstream, needed)
            results.append((loss, *stats))
            del memory  # before the next part's is allocated

        losses, *parts = zip(*results, strict=True)
        stats = [torch.cat(each) for each in parts]
        ctx.mark_non_differentiable(*stats)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(call.target, *tensors)
        ctx.call, ctx.sums, ctx.dtypes = call, sums, [getattr(x, "dtype", None) for x in tensors]
        return torch.stack(losses).sum(), *stats

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        sums, ctx.sums, needs = ctx.sums, None, ctx.needs_input_grad[3:]
        if upstream is None:
            gradients: list[Tensor | None] = [None] * len(needs)
        elif sums is None or torch.is_grad_enabled() or is_batched_or_subclass(upstream):
            del sums
            gradients = _differentiate_again(ctx.call, ctx.saved_tensors[1:], needs, upstream)
        else:
            gradients = sums.finish(upstream, ctx.dtypes)
        wanted = (each if need else None for each, need in zip(gradients, needs, strict=True))
        return None, None, None, *wanted


def head_needs(tensors: Sequence[Any]) -> list[bool]:
    """head::Needs"""
    needs = [each is not None and each.requires_grad for each in tensors[: len(OPERANDS)]]
    return [*needs[:3], any(needs[3:])]


def _differentiate(
    objective: Objective, stats: list[Tensor], target: Tensor, per_token: list[Tensor]
) -> tuple[Tensor, list[Tensor | None]]:
    """A part's loss, and its gradients for the log-probability, the entropy and `per_token`."""
    leaves = [stats[0].detach().requires_grad_(), stats[2].detach().requires_grad_(), *per_token]
    with torch.enable_grad():
        loss = objective.total(leaves[0], leaves[1], target, per_token)
    gradients = _gradients(loss, leaves, [each.requires_grad for each in leaves], None, False)
    # Only the entropy's may stay absent, since it costs a pass over the logits.
    return loss.detach(), [
        torch.zeros_like(leaf) if found is None and leaf.requires_grad and place != 1 else found
        for place, (leaf, found) in enumerate(zip(leaves, gradients, strict=True))
    ]


def _differentiate_again(
    call: TokenLoss, saved: Sequence[Any], needs: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """For a second backward or a higher derivative."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through aliases, or the gradient of a tied weight would count the input's share too.
        tensors: list[Any] = [None if each is None else each.view_as(each) for each in saved]
        input, weight, bias, *others = tensors
        if bias is not None and bias.dtype != torch.float32:
            bias = bias.to(input.dtype)
        loss = call.at_once([input, weight.to(input.dtype), bias, *others])[0]
    return _gradients(loss, tensors, needs, upstream, creates_graph)


def _gradients(
    loss: Tensor, tensors: Sequence[Any], needs: Sequence[bool], upstream: Any, creates_graph: bool
) -> list[Tensor | None]:
    if not loss.requires_grad:
        return [None] * len(tensors)
    wanted = [each for each, need in zip(tensors, needs, strict=True) if need]
    found = iter(
        torch.autograd.grad(loss, wanted, upstream, create_graph=creates_graph, allow_unused=True)
    )
    return [next(found) if need else None for need in needs]
