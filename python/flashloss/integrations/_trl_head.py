"""Answers the requests that TRL's trainers make of their chunked heads."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._losses.class_losses import linear_cross_entropy
from .._losses.log_probs import linear_log_probs
from ._trl_internals import TILE_TOKENS, Reply, Request, SftRequest
from ._trl_operands import Head, head_of, obstacle_in


def serve_head(request: Request) -> Reply | str:
    if not set(request.outputs) <= set(Reply._fields):
        return "an unknown output"
    scaling = [request.logit_scale, request.temperature, request.final_logit_softcapping]
    head = obstacle_in([*request[:3]], scaling) or head_of(*request[:3], request.vocab_size)
    if isinstance(head, str):
        return head
    with head.casting():
        return _reply(request._replace(**head._asdict()))


def serve_sft_head(request: SftRequest) -> tuple[Tensor, ...] | str:
    hidden, target = request.hidden_states, request.shift_labels
    if target is None:
        if request.labels is None:
            return "no labels"
        target = F.pad(request.labels[..., 1:], (0, 1), value=-100)
    operands = hidden, request.lm_head_weight, request.lm_head_bias
    scaling = [request.logit_scale, request.final_logit_softcapping]
    head = obstacle_in([*operands], scaling) or head_of(*operands)
    if isinstance(head, str):
        return head
    target = target.to(hidden.device).reshape(hidden.shape[:-1])
    is_kept, divisor = target != -100, request.num_items_in_batch
    count = is_kept.sum()
    if divisor is None:
        divisor = count.clamp(min=1)
    with head.casting():
        stats = linear_cross_entropy(
            head.hidden,
            head.weight,
            target,
            linear_bias=head.bias,
            # TRL holds four float32 tensors of its chunk's size.
            chunk_size=_chunk_size(head, target.numel(), 4 * request.chunk_size),
            logits_dtype=torch.float32,
            logit_scale=request.logit_scale,
            softcap=request.final_logit_softcapping,
            normalizer=torch.as_tensor(divisor, device=hidden.device).reshape(()),
            return_stats=True,
        )
    return (
        stats.loss.float(),
        (stats.argmax == target).sum().float(),
        stats.entropy.sum().float(),
        count,
    )


def _chunk_size(head: Head, tokens: int, rows_of_trl: int) -> int | None:
    """Chunks with which switching on takes no more memory than TRL's own head.

    A frozen head gets as many logits as TRL holds. A trained one adds to its weight's gradient once
    for each chunk, so it gets half of our largest. A batch that fits one whole chunk is then left
    so, since it needs no float32 sum and saves a GEMM.
    """
    if not head.weight.requires_grad:
        rows = max(rows_of_trl - 1, 1)  # which leaves room for our summaries of the tokens
        return rows // 128 * 128 or rows
    fitting = 2**30 // (len(head.weight) * head.hidden.element_size())
    return None if tokens <= fitting else max(fitting // 512, 1) * 256


def _head_options(request: Request) -> dict[str, Any]:
    classes, tokens = len(request.weight), request.targets.numel()
    rows_of_trl = min(tokens, TILE_TOKENS) * min(request.chunk_size, classes) // classes
    return {
        "chunk_size": _chunk_size(Head(*request[:3]), tokens, rows_of_trl),
        "linear_bias": request.bias,
        "logits_dtype": torch.float32,  # A ratio of probabilities would magnify their rounding.
        "logit_scale": request.logit_scale,
        "softcap": request.final_logit_softcapping,
        "temperature": request.temperature,
    }


def _head(request: Request, **options: Any) -> Any:
    options |= _head_options(request)
    return linear_cross_entropy(
        request.hidden, request.weight, request.targets, reduction="none", **options
    )


def _reply(request: Request) -> Reply:
    wanted = set(request.outputs)
    results: dict[str, Any] = dict.fromkeys(Reply._fields)
    has_stats = bool(wanted & {"entropy", "is_top1", "log_sum_sq_probs"})
    if has_stats:
        stats = _head(request, return_stats=True)
    if request.support_ids is not None:
        results |= _within_support(request, request.support_ids)
    else:
        results["log_probs"] = -(stats.loss if has_stats else _head(request)).float()
        if request.score_ids is not None:
            results["score_log_probs"] = _log_probs(request, request.score_ids)
    if "entropy" in wanted:
        results["entropy"] = stats.entropy.float()
    with torch.no_grad():
        if "is_top1" in wanted:
            results["is_top1"] = stats.argmax == request.targets
        if "log_sum_sq_probs" in wanted:
            # The squared probabilities are those of half the temperature, but for their sum.
            colder = _head(request._replace(temperature=request.temperature / 2), return_stats=True)
            results["log_sum_sq_probs"] = (colder.lse - 2 * stats.lse).float()
        if "mean_logits" in wanted:
            results["mean_logits"] = _mean_logits(request).float()
    return Reply(**results)


def _log_probs(request: Request, index: Tensor) -> Tensor:
    return linear_log_probs(request.hidden, request.weight, index, **_head_options(request)).float()


def _within_support(request: Request, support: Tensor) -> dict[str, Tensor]:
    """The log-probabilities among the target and the set of its support's classes."""
    targets, support = request.targets[:, None], support.sort().values
    is_rival = (support >= 0) & (support < len(request.weight)) & (support != targets)
    is_rival[:, 1:] &= support[:, 1:] != support[:, :-1]
    scored = support[:, :0] if request.score_ids is None else request.score_ids
    parts = targets, support.where(is_rival, -1), scored
    own, rivals, scores = _log_probs(request, torch.cat(parts, 1)).split(
        [p.shape[1] for p in parts], 1
    )
    # Unlike -inf, the least float leaves the gradient finite where a token has no rival.
    odds = (rivals - own).where(is_rival, torch.finfo(own.dtype).min).logsumexp(1, keepdim=True)
    log_probs = F.logsigmoid(-odds)
    results = {"log_probs": log_probs[:, 0]}
    if request.score_ids is not None:
        results["score_log_probs"] = (scores - own + log_probs).where(scored >= 0, 0)
    return results


def _mean_logits(request: Request) -> Tensor:
    if request.final_logit_softcapping is not None:
        # With all of the target smoothed away, the loss is the log-sum-exp minus the mean logit.
        smoothed = _head(request, label_smoothing=1.0, return_stats=True)
        return smoothed.lse - smoothed.loss
    # Without a softcap the logits are linear in the weight, so its mean row gives their mean.
    mean = partial(torch.mean, dim=0, dtype=torch.float32)
    logits = (request.hidden * mean(request.weight)).sum(-1)
    if request.bias is not None:
        logits += mean(request.bias)
    return logits * (request.logit_scale / request.temperature)
