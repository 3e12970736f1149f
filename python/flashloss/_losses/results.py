"""What `return_stats=True` returns, and how a type checker learns that."""

# mypy: disable-error-code="overload-overlap"
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, ParamSpec, Protocol, TypeVar, cast, overload

from torch import Tensor

_Parameters = ParamSpec("_Parameters")
_Stats = TypeVar("_Stats", covariant=True)


class CrossEntropyStats(NamedTuple):
    """The loss, and four values for each sample. All but `argmax` are differentiable.

    The four describe the logits after scale, softcap and temperature, and no weight or smoothing
    changes them. For an ignored sample they are 0, and `argmax` is -1.
    """

    loss: Tensor
    logprob: Tensor
    """The log-probability of the target."""
    lse: Tensor
    """The log-sum-exp of the logits."""
    entropy: Tensor
    argmax: Tensor


class DistillationStats(NamedTuple):
    """The loss, and two differentiable values for each sample, which are 0 where it is masked."""

    loss: Tensor
    divergence: Tensor
    """Without the sample's weight, and without the hard-label term."""
    entropy: Tensor
    """The student's, after scale, softcap and temperature."""


class LossFunction(Protocol[_Parameters, _Stats]):
    """A function whose result follows `return_stats`.

    Python's types cannot add a keyword to `_Parameters`, so a call that passes this one has its
    other arguments checked only when it runs.
    """

    @overload
    def __call__(self, *arguments: Any, return_stats: Literal[True], **options: Any) -> _Stats: ...
    @overload
    def __call__(self, *arguments: Any, return_stats: Literal[False], **options: Any) -> Tensor: ...
    @overload
    def __call__(self, *arguments: Any, return_stats: bool, **options: Any) -> Tensor | _Stats: ...
    @overload
    def __call__(self, *arguments: _Parameters.args, **options: _Parameters.kwargs) -> Tensor: ...


def may_return_stats(
    function: Callable[_Parameters, Tensor | _Stats],
) -> LossFunction[_Parameters, _Stats]:
    """Changes only the function's type, so it costs a call nothing."""
    return cast(Any, function)
