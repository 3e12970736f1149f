"""The token accuracy and entropy that `fuse_head` adds to a model's output on request."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._functional import CrossEntropyStats
from .._stats import runs_while_tracing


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


@functools.cache
def _extend(output_type: type) -> type:
    fields = [(name, Any, None) for name in TokenMetrics._fields]
    return dataclasses.make_dataclass(output_type.__name__, fields, bases=(output_type,))


@runs_while_tracing
def _type_with_metrics(output_type: type) -> type:
    """DDP and FSDP rebuild an output from its dataclass's fields, so a new key would not do."""
    return _extend(output_type)


def with_metrics(output: Any, metrics: TokenMetrics) -> Any:
    """A model's output, with the metrics as its last two items."""
    if isinstance(output, (tuple, list)):
        return type(output)([*output, *metrics])
    if not isinstance(output, dict):
        return output
    items = {**output, "token_accuracy": metrics.token_accuracy, "entropy": metrics.entropy}
    if type(output) is dict:
        return items
    has_fields = hasattr(output, "token_accuracy")  # A model inside this one has added them.
    return output if has_fields else _type_with_metrics(type(output))(**items)
