"""Any objective of each token's log-probability and entropy, as in RL and weighted fine-tuning."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.library import ops
from .._torch import eager
from .arguments import index_to_ignore, scaling_options
from .errors import explain_failure, require_tensors
from .objective import Objective, flattened
from .results import CrossEntropyStats, may_return_stats
from .token_parts import OPERANDS, InParts, TokenLoss, head_needs


@may_return_stats
def linear_token_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    objective: Callable[..., Tensor],
    *per_token: Tensor,
    linear_bias: Tensor | None = None,
    chunk_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
    max_saved_bytes: int | None = None,
    low_memory: bool | None = None,
    ignore_index: int | None = -100,
    logit_scale: Tensor | float = 1.0,
    softcap: float | None = None,
    temperature: Tensor | float = 1.0,
    return_stats: bool = False,
) -> Tensor | CrossEntropyStats:
    """The sum over the kept tokens of `objective(logprob, entropy, *per_token)`.

    It takes three GEMMs and holds one chunk of the logits, as a mean cross entropy does. Arguments
    not listed are as in `linear_cross_entropy`.

    Args:
        objective: Differentiable Python that treats each token by itself, and returns one value for
            each. It is called on flat parts of the batch. It must not close over a tensor that
            requires grad.
        per_token: Tensors whose shapes start with the target's, or have 1 in place of any of its
            sizes, or are empty. The objective gets the matching part of each, and they get their
            gradients.
        return_stats: Returns `CrossEntropyStats`, in which only the loss is differentiable.
    """
    require_tensors(input=input, linear_weight=linear_weight, target=target)
    if not callable(objective):
        raise TypeError(f"flashloss: objective must be callable, not {type(objective).__name__}")
    try:
        options = scaling_options(input, logit_scale, softcap, temperature)
        options |= {"input": input, "linear_weight": linear_weight, "linear_bias": linear_bias}
        options |= {"chunk_size": chunk_size, "logits_dtype": logits_dtype}
        options |= {"max_saved_bytes": max_saved_bytes, "low_memory": low_memory}
        options["ignore_index"] = index_to_ignore(ignore_index)
        results = _run(objective, target, per_token, options, return_stats)
        return CrossEntropyStats(*results) if return_stats else results[0]
    except Exception:
        checked = {
            name: x for name, x in locals().items() if name not in ("objective", "per_token")
        }
        explain_failure(linear_token_loss, checked)
        raise


def _run(
    function: Callable[..., Tensor],
    target: Tensor,
    per_token: tuple[Tensor, ...],
    options: dict[str, Any],
    wants_stats: bool,
) -> tuple[Tensor, ...]:
    operands: list[Any] = [options.get(name) for name in OPERANDS]
    is_eager = _is_eager([*operands, target, *per_token])
    needed = head_needs(operands) if is_eager and torch.is_grad_enabled() else [False] * 4
    ignore_index, kept, size, has_own_gemm = options["ignore_index"], None, 0, False
    if is_eager:
        operands[0], selection, size, has_own_gemm = ops._plan_token_loss.default(
            needed, target=target, **options
        )
        if selection is None or selection.dtype != torch.bool:
            ignore_index, kept = None, selection
    elif operands[0].shape[:-1] != target.shape:
        ops.linear_cross_entropy.default(target=target, **options)  # which says what is wrong

    tokens = target.shape
    by_token = flattened([operands[0], target], tokens) + flattened(per_token, tokens)
    input, target, *rest = by_token if kept is None else (x.index_select(0, kept) for x in by_token)
    constants = {name: value for name, value in options.items() if name not in OPERANDS}
    call = TokenLoss(Objective(function, ignore_index, is_eager), target, constants)
    tensors = [input, *operands[1:], *rest]
    # Hooks mean that memory is short, and they could not reach the sums.
    # Parts are differentiated before a loss scale arrives, which float16 values depend on.
    needs_scale = any(each.dtype == torch.float16 for each in rest if isinstance(each, Tensor))
    if size and not needs_scale and not eager.hooks_saved_tensors():
        loss, *stats = InParts.apply(call, size, has_own_gemm, *tensors)
    else:
        loss, *stats = call.at_once(tensors)
    if not wants_stats:
        return (loss,)
    if kept is not None:
        stats = [
            each.new_full((tokens.numel(),), absent).index_copy_(0, kept, each)
            for each, absent in zip(stats, (0, 0, 0, -1), strict=True)
        ]
    return loss, *(each.view(tokens) for each in stats)


def _is_eager(tensors: list[Any]) -> bool:
    """Whether no tracer, transform or subclass has to see the operators."""
    if torch.compiler.is_compiling() or eager.moved or eager.is_watched() or eager.is_transformed():
        return False
    return not any(eager.is_batched_or_subclass(x) for x in tensors if isinstance(x, Tensor))
