"""Puts TRL's SFT, DPO, GRPO, KTO, RLOO, distillation and GKD trainers on our losses."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._losses.class_losses import linear_cross_entropy
from .._losses.log_probs import linear_log_probs
from . import _trl_internals as internals
from ._patch import Patch
from ._trl_distillation import serve_divergence, serve_gkd_loss
from ._trl_internals import Reply, Request
from ._trl_operands import cast_obstacle, obstacle_in

__all__ = ["disable", "enable"]


def enable() -> None:
    """Makes TRL's trainers use our head, those that exist already too. It does not import TRL.

    A request that we cannot serve goes to TRL's own code, and `stats()["trl"]` gives the reason.
    """
    for patch in _PATCHES:
        patch.enable()


def disable() -> None:
    """Gives TRL's trainers their own head back."""
    for patch in _PATCHES:
        patch.disable()


def _serve(request: Request) -> Reply | str:
    if request.support_ids is not None:
        return "support_ids"
    if not set(request.outputs) <= set(Reply._fields):
        return "an unknown output"
    scaling = [request.logit_scale, request.temperature, request.final_logit_softcapping]
    head = request.hidden, request.weight, request.bias
    return obstacle_in([*head], scaling) or cast_obstacle(*head) or _reply(request)


def _chunk_size(request: Request) -> int | None:
    """Chunks with which switching on takes no more memory than TRL's own head.

    A frozen head gets the size of TRL's tile. A trained one adds to its weight's gradient once for
    each chunk, so it gets half of our largest. A batch that fits one whole chunk is then left so,
    since it needs no float32 sum and saves a GEMM.
    """
    classes, tokens = len(request.weight), request.targets.numel()
    if not request.weight.requires_grad:
        rows = min(tokens, internals.TILE_TOKENS) * min(request.chunk_size, classes) // classes
        return rows // 128 * 128 or max(rows, 1)
    fitting = 2**30 // (classes * request.hidden.element_size())
    return None if tokens <= fitting else max(fitting // 512, 1) * 256


def _head_options(request: Request) -> dict[str, Any]:
    return {
        "chunk_size": _chunk_size(request),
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
    if wanted & {"entropy", "is_top1", "log_sum_sq_probs"}:
        stats = _head(request, return_stats=True)
        loss = stats.loss
    else:
        loss = _head(request)
    results["log_probs"] = -loss.float()
    if "entropy" in wanted:
        results["entropy"] = stats.entropy.float()
    if request.score_ids is not None:
        results["score_log_probs"] = linear_log_probs(
            request.hidden, request.weight, request.score_ids, **_head_options(request)
        ).float()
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


_PATCHES = (
    Patch("trl", internals.MODULE, partial(internals.replace_head, serve=_serve)),
    Patch(
        "trl",
        internals.DISTILLATION_MODULE,
        partial(internals.replace_divergence, serve=serve_divergence),
        "the distillation trainer",
    ),
    Patch(
        "trl",
        internals.GKD_MODULE,
        partial(internals.replace_gkd_loss, serve=serve_gkd_loss),
        "the GKD trainer",
    ),
)
