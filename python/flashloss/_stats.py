"""The counters that tell what flashloss served, and why it left the rest."""

import json
from typing import TypedDict

import torch

from . import _library  # noqa: F401  (registers the operators)


class OperatorStats(TypedDict):
    fused: int
    fallbacks: dict[str, int]


def stats() -> dict[str, OperatorStats]:
    """Counts, for each overridden aten operator, the calls made while the override was on.

    For example `{"cross_entropy_loss": {"fused": 3, "fallbacks": {"tensor subclass": 1}}, ...}`.
    """
    return json.loads(torch.ops.flashloss._stats())


def reset_stats() -> None:
    """Sets every counter of `stats` to zero."""
    torch.ops.flashloss._reset_stats()
