"""Losses over a vocabulary that is split between the ranks of a process group."""

from ._cross_entropy import cross_entropy
from ._head import linear_cross_entropy
from ._log_probs import linear_log_probs

__all__ = ["cross_entropy", "linear_cross_entropy", "linear_log_probs"]
