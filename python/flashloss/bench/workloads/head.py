"""A language model's head: the inputs that its workloads share, and its results in float64."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .base import DTYPE_NAMES, Expected, Step
from .tensors import IGNORE_INDEX, capped, class_indices, normal, seeded, spread

BARE_GEMMS = "gemms"
ROWS_CHECKED = 256
_TOKENS_PER_CHUNK = 1024  # bounds the memory of the float64 logits
_TRL_CLASSES_PER_CHUNK = 32768  # what its trainers pass


class Softmax(NamedTuple):
    """What the float64 softmax of each token comes to."""

    lse: Tensor
    entropy: Tensor


def exact_softmax(hidden: Tensor, weight: Tensor, softcap: float | None = None) -> Softmax:
    """The one costly part of the expected results: a whole GEMM in float64."""
    lse, entropy, weight = [], [], weight.double()
    for chunk in hidden.split(_TOKENS_PER_CHUNK):
        logits = capped(chunk.double() @ weight.T, softcap)
        lse.append(logits.logsumexp(1))
        entropy.append(torch.special.entr(logits.sub_(lse[-1][:, None]).exp_()).sum(1))
    return Softmax(torch.cat(lse), torch.cat(entropy))


@dataclass(frozen=True)
class ExactLogProbs:
    """Each token's log-probability of its target, and parts of its gradients, in float64."""

    hidden: Tensor
    weight: Tensor
    target: Tensor
    lse: Tensor
    softcap: float | None = None
    smoothing: float = 0.0  # makes them those of the smoothed target; it takes no softcap

    def values(self) -> Tensor:
        rows = self.weight[self.target.clamp(min=0)].double()
        if self.smoothing:
            rows = rows.lerp(self.weight.mean(0, dtype=torch.float64), self.smoothing)
        logits = (self.hidden.double() * rows).sum(1)
        return (capped(logits, self.softcap) - self.lse) * (self.target != IGNORE_INDEX)

    def mean_loss_upstream(self) -> Tensor:
        """The factors that add the log-probabilities up to the mean cross entropy."""
        kept = (self.target != IGNORE_INDEX).double()
        return -kept / kept.sum()

    def hidden_gradient(self, upstream: Tensor, tokens: Tensor) -> Tensor:
        weight = self.weight.double()
        classes = torch.arange(len(weight), device=weight.device)
        chunks = tokens.split(_TOKENS_PER_CHUNK)
        return torch.cat([self._gradient(upstream, c, classes, weight) @ weight for c in chunks])

    def weight_gradient(self, upstream: Tensor, classes: Tensor) -> Tensor:
        tokens = torch.arange(len(self.hidden), device=classes.device)
        gradient = self._gradient(upstream, tokens, classes, self.weight[classes].double())
        return gradient.T @ self.hidden.double()

    def sampled_gradients(self, upstream: Tensor) -> list[Expected]:
        """The gradients of the hidden states and of the weight, on evenly spaced rows."""
        tokens = spread(len(self.hidden), ROWS_CHECKED, upstream.device)
        classes = spread(len(self.weight), ROWS_CHECKED, upstream.device)
        return [
            Expected(self.hidden_gradient(upstream, tokens), lambda gradient: gradient[tokens]),
            Expected(self.weight_gradient(upstream, classes), lambda gradient: gradient[classes]),
        ]

    def _gradient(self, upstream: Tensor, tokens: Tensor, classes: Tensor, rows: Tensor) -> Tensor:
        """The logits' gradient at these tokens and classes, whose weights are `rows`."""
        logits = capped(self.hidden[tokens].double() @ rows.T, self.softcap)
        is_target = self.target[tokens, None] == classes
        chances = (logits - self.lse[tokens, None]).exp()
        wanted = is_target.double() * (1 - self.smoothing) + self.smoothing / len(self.weight)
        gradient = (wanted - chances) * upstream[tokens, None]
        return gradient if self.softcap is None else gradient * (1 - (logits / self.softcap) ** 2)


@dataclass(frozen=True)
class Head:
    tokens: int
    hidden: int
    vocabulary: int
    dtype: torch.dtype = torch.bfloat16
    ignored_share: float = 0.0
    softcap: float | None = None
    # Makes the logits this wide, and draws the targets from their softmax, as in a trained model.
    deviation: float | None = None
    logits_dtype: torch.dtype | None = None  # for flashloss
    low_memory: bool = False  # likewise
    gemm_classes: int | None = None  # that the bare GEMMs take at once, if not all

    def describe(self) -> str:
        notes = {
            f"{self.ignored_share:.0%} ignored": self.ignored_share,
            f"softcap {self.softcap}": self.softcap,
            f"deviation {self.deviation}": self.deviation,
            "unrounded logits": self.logits_dtype == torch.float32,
            "low memory": self.low_memory,
            "GEMMs in slabs": self.gemm_classes,
        }
        shape = f"{self.tokens} x {self.hidden} x {self.vocabulary} {DTYPE_NAMES[self.dtype]}"
        return ", ".join([shape, *(note for note, applies in notes.items() if applies)])

    def floor_bytes(self) -> None:
        return None

    def _inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        generator = seeded(device)
        weight_deviation = (self.deviation or 1.0) * self.hidden**-0.5
        hidden = normal((self.tokens, self.hidden), 1.0, self.dtype, generator)
        weight = normal((self.vocabulary, self.hidden), weight_deviation, self.dtype, generator)
        ignored = int(self.tokens * self.ignored_share)
        target = class_indices((self.tokens,), self.vocabulary, generator, ignored)
        if self.deviation:
            chances = capped(hidden.float() @ weight.float().T, self.softcap).softmax(1)
            drawn = chances.multinomial(1, generator=generator).squeeze(1)
            target = torch.where(target == IGNORE_INDEX, target, drawn)
        return hidden, weight, target

    def exact(self, device: torch.device) -> tuple[ExactLogProbs, Softmax]:
        shape = self.tokens, self.hidden, self.vocabulary
        same_logits = Head(*shape, self.dtype, softcap=self.softcap, deviation=self.deviation)
        softmax = _softmax_of(same_logits, device)
        return ExactLogProbs(*self._inputs(device), softmax.lse, self.softcap), softmax

    def bare_gemms(self, count: int, device: torch.device) -> Step:
        """The first `count` of the GEMMs for logits, hidden gradient and weight gradient."""
        hidden, weight, target = self._inputs(device)
        hidden = hidden[target != IGNORE_INDEX]

        def multiply(slab: Tensor) -> tuple[Tensor, ...]:
            logits = hidden @ slab.T
            operands = [(logits, slab), (logits.T, hidden)][: count - 1]
            return tuple(left @ right for left, right in operands)

        def step() -> tuple[Tensor, ...]:
            for slab in weight.split(self.gemm_classes or self.vocabulary):
                results = multiply(slab)
            return results

        return step


@functools.cache
def _softmax_of(head: Head, device: torch.device) -> Softmax:
    """Computed once for all the cases that have the same logits."""
    hidden, weight, _ = head._inputs(device)
    return exact_softmax(hidden, weight, head.softcap)


def trl_log_probs(
    hidden: Tensor, weight: Tensor, target: Tensor, softcap: float | None, entropy: bool
) -> tuple[Tensor, Tensor]:
    """The log-probabilities and entropies of TRL's trainers."""
    # From where it is defined: flashloss.integrations.trl rebinds the name that the trainers use.
    from trl.kernels import ChunkedLogProbFunction

    outputs = ("entropy",) if entropy else ()
    return ChunkedLogProbFunction.apply(
        hidden, weight, None, target, 1.0, _TRL_CLASSES_PER_CHUNK, softcap, 1.0, outputs, None, None
    )[:2]
