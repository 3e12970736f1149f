"""The counters that tell what flashloss served, and why it left the rest.

The native library counts the overridden aten operators. The routes written in Python count here.
"""

import warnings
from collections import Counter, defaultdict
from typing import TypedDict

from _flashloss_autoload import INTEGRATIONS

from .._torch.compiler import runs_while_tracing, uncompiled
from .library import ops

_ROUTES = (
    "torch.compile",
    "fuse_head",
    *INTEGRATIONS,
    "megatron",
    "torchtitan",
    "linear_cross_entropy",
    "loss_parallel",
)

# The calls of each route, by the reason of their fallback. Fused calls have the reason None.
_calls: dict[str, Counter[str | None]] = {route: Counter() for route in _ROUTES}
# The same for each head, by its name. Beside a reason stands what the user could change.
_heads: defaultdict[str, Counter[tuple[str, str] | None]] = defaultdict(Counter)


class OperatorStats(TypedDict):
    fused: int
    fallbacks: dict[str, int]


@runs_while_tracing
def count_fused(route: str) -> None:
    """Counts a call that we served. Compiled code is counted when it is traced, not run."""
    _calls[route][None] += 1


@runs_while_tracing
def count_fallback(route: str, reason: str, warning: str | None = None) -> None:
    """Counts a call that we left to stock code. The first for each reason gives `warning`."""
    _calls[route][reason] += 1
    if _calls[route][reason] == 1 and warning is not None:
        warnings.warn(warning, stacklevel=2)


@runs_while_tracing
def count_for_head(
    head: str, reason: str | None = None, cure: str = "", warns: bool = False
) -> None:
    """Counts a result of a head that did without its logits, or why the logits were computed."""
    _heads[head][None if reason is None else (reason, cure)] += 1
    if reason is None:
        count_fused("fuse_head")
    else:
        warning = f"fuse_head computes the whole logits of {head}, because {reason}. {cure}"
        count_fallback("fuse_head", reason, warning if warns else None)


def describe_heads() -> list[str]:
    """The report's lines on which heads were fused, why another was not, and what to change."""
    lines = []
    for head, calls in _heads.items():
        reasons = {key: count for key, count in calls.items() if key is not None}
        verdict = "not fused" if not calls[None] else "partly fused" if reasons else "fused"
        lines.append(f"  {head}: {verdict}")
        lines += [f"    {count}: {reason}. {cure}" for (reason, cure), count in reasons.items()]
    return lines


@uncompiled
def stats() -> dict[str, OperatorStats]:
    """Counts the calls that flashloss served, and the reasons why it left the others.

    There is an entry for each overridden aten operator, and for "torch.compile", "fuse_head",
    each integration, and torch's own "linear_cross_entropy" and "loss_parallel". For example
    `{"cross_entropy_loss": {"fused": 3, "fallbacks": {"tensor subclass": 1}}, ...}`.
    """
    entries: dict[str, OperatorStats] = {}
    for name, reason, count in zip(*ops._stats(), strict=True):
        if reason:
            entries[name]["fallbacks"][reason] = count
        else:
            entries[name] = {"fused": count, "fallbacks": {}}
    for route, calls in _calls.items():
        fallbacks = {reason: count for reason, count in calls.copy().items() if reason is not None}
        entries[route] = {"fused": calls[None], "fallbacks": fallbacks}
    return entries


@uncompiled
def reset_stats() -> None:
    """Sets every counter of `stats` to zero."""
    ops._reset_stats()
    for calls in _calls.values():
        calls.clear()
    _heads.clear()
