"""The token accuracy and entropy that `fuse_head` adds to a model's output on request."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._losses.results import CrossEntropyStats
from ..._torch.compiler import runs_while_tracing


class TokenMetrics(NamedTuple):
    """Means over the tokens that count, without gradient. They are 0 if no token counts."""

    token_accuracy: Tensor | None = None
    entropy: Tensor | None = None

    @staticmethod
    def of(stats: CrossEntropyStats, target: Tensor) -> "TokenMetrics":
        with torch.no_grad():
            is_kept = stats.argmax >= 0
            count = is_kept.sum().clamp(min=1)
            hits = (is_kept & (stats.argmax == target)).sum()
            return TokenMetrics(hits / count, stats.entropy.sum() / count)


# DDP and FSDP rebuild an output from its dataclass's fields, so new keys alone would not do.
_types_with_metrics: dict[type, type] = {}


@runs_while_tracing
def _define_type_with_metrics(base: type) -> None:
    if base not in _types_with_metrics:
        fields = [(name, Any, None) for name in TokenMetrics._fields]
        _types_with_metrics[base] = dataclasses.make_dataclass(base.__name__, fields, bases=(base,))


def with_metrics(output: Any, metrics: TokenMetrics) -> Any:
    """A model's output, with the metrics as its last two items."""
    if isinstance(output, (tuple, list)):
        return type(output)([*output, *metrics])
    if not isinstance(output, dict):
        return output
    items = {**output, "token_accuracy": metrics.token_accuracy, "entropy": metrics.entropy}
    if type(output) is dict:
        return items
    if hasattr(output, "token_accuracy"):  # A model inside this one has added them.
        return output
    _define_type_with_metrics(type(output))
    return _types_with_metrics[type(output)](**items)
