"""The losses as modules. Each takes the arguments of the function that it is named after.

Options are plain attributes and class weights are buffers, as in `torch.nn`. Arguments that change
with the batch go to `forward`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ._losses import class_losses, distillation, log_probs, pointwise
from ._losses.errors import check_type
from ._losses.results import CrossEntropyStats, DistillationStats

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "DistillationLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "LinearCrossEntropyLoss",
    "LinearDistillationLoss",
    "LinearLogProbs",
    "LogProbs",
    "MSELoss",
    "NLLLoss",
    "SigmoidFocalLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
]


_BUFFERS = ("weight", "pos_weight")
_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


class _Loss(torch.nn.Module):
    """Keeps keyword arguments for a loss function as buffers and attributes."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self._buffer_names = tuple(name for name in options if name in _BUFFERS)
        self._option_names = tuple(name for name in options if name not in _BUFFERS)
        for name in self._buffer_names:
            check_type(name, options[name], Tensor | None)
            self.register_buffer(name, options[name])
        for name in self._option_names:
            setattr(self, name, options[name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Gives a module that an earlier release pickled the defaults of the options it lacks."""
        super().__setstate__(state)
        own = next(each for each in type(self).__mro__ if each.__module__ == __name__)
        default = own()
        for name in {*default._option_names} - {*self._option_names}:
            setattr(self, name, getattr(default, name))
        self._option_names = default._option_names

    def _keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._buffer_names + self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._option_names)


def _keeps_arguments(declared: _Constructor) -> _Constructor:
    """Gives a constructor its body, which keeps each argument under its name."""
    _, *parameters = inspect.signature(declared).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}

    @functools.wraps(declared)
    def construct(self: _Loss, *arguments: Any, **keywords: Any) -> None:
        declared(self, *arguments, **keywords)  # It raises for a call that does not fit.
        _Loss.__init__(self, defaults | dict(zip(defaults, arguments, strict=False)) | keywords)

    return cast(_Constructor, construct)


class CrossEntropyLoss(_Loss):
    """`flashloss.cross_entropy` as a module."""

    @_keeps_arguments
    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        dim: int | None = None,
        logit_scale: Tensor | float = 1.0,
        softcap: float | None = None,
        temperature: Tensor | float = 1.0,
        z_loss: float = 0.0,
        inplace_backward: bool = False,
        return_stats: bool = False,
    ) -> None: ...

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
        partial_lse: Tensor | None = None,
    ) -> Tensor | CrossEntropyStats:
        return class_losses.cross_entropy(
            input,
            target,
            sample_weight=sample_weight,
            normalizer=normalizer,
            partial_lse=partial_lse,
            **self._keywords(),
        )


class LinearCrossEntropyLoss(_Loss):
    """`flashloss.linear_cross_entropy` as a module.

    The head's parameters stay with the model, which may tie them, and are passed to `forward`.
    `weight` holds class weights.
    """

    @_keeps_arguments
    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        chunk_size: int | None = None,
        logits_dtype: torch.dtype | None = None,
        max_saved_bytes: int | None = None,
        low_memory: bool | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: Tensor | float = 1.0,
        softcap: float | None = None,
        temperature: Tensor | float = 1.0,
        z_loss: float = 0.0,
        return_stats: bool = False,
    ) -> None: ...

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor | CrossEntropyStats:
        return class_losses.linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            sample_weight=sample_weight,
            normalizer=normalizer,
            **self._keywords(),
        )


class LogProbs(_Loss):
    """`flashloss.log_probs` as a module."""

    @_keeps_arguments
    def __init__(
        self,
        *,
        dim: int = -1,
        logit_scale: Tensor | float = 1.0,
        softcap: float | None = None,
        temperature: Tensor | float = 1.0,
    ) -> None: ...

    def forward(self, input: Tensor, index: Tensor) -> Tensor:
        return log_probs.log_probs(input, index, **self._keywords())


class LinearLogProbs(_Loss):
    """`flashloss.linear_log_probs` as a module. The head's parameters are passed to `forward`."""

    @_keeps_arguments
    def __init__(
        self,
        *,
        chunk_size: int | None = None,
        logits_dtype: torch.dtype | None = None,
        max_saved_bytes: int | None = None,
        low_memory: bool | None = None,
        logit_scale: Tensor | float = 1.0,
        softcap: float | None = None,
        temperature: Tensor | float = 1.0,
    ) -> None: ...

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        index: Tensor,
        *,
        linear_bias: Tensor | None = None,
    ) -> Tensor:
        return log_probs.linear_log_probs(
            input, linear_weight, index, linear_bias=linear_bias, **self._keywords()
        )


class DistillationLoss(_Loss):
    """`flashloss.distillation_loss` as a module."""

    @_keeps_arguments
    def __init__(
        self,
        *,
        dim: int = -1,
        beta: float = 0.0,
        temperature: Tensor | float = 1.0,
        reduction: str = "mean",
        logit_scale: Tensor | float = 1.0,
        softcap: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_softcap: float | None = None,
        target_weight: float = 0.0,
        ignore_index: int | None = -100,
        return_stats: bool = False,
    ) -> None: ...

    def forward(
        self,
        input: Tensor,
        teacher: Tensor,
        *,
        mask: Tensor | None = None,
        target: Tensor | None = None,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor | DistillationStats:
        return distillation.distillation_loss(
            input,
            teacher,
            mask=mask,
            target=target,
            sample_weight=sample_weight,
            normalizer=normalizer,
            **self._keywords(),
        )


class LinearDistillationLoss(_Loss):
    """`flashloss.linear_distillation_loss` as a module. Both heads are passed to `forward`."""

    @_keeps_arguments
    def __init__(
        self,
        *,
        chunk_size: int | None = None,
        logits_dtype: torch.dtype | None = None,
        beta: float = 0.0,
        temperature: Tensor | float = 1.0,
        reduction: str = "mean",
        logit_scale: Tensor | float = 1.0,
        softcap: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_softcap: float | None = None,
        target_weight: float = 0.0,
        ignore_index: int | None = -100,
        return_stats: bool = False,
    ) -> None: ...

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        *,
        linear_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
        mask: Tensor | None = None,
        target: Tensor | None = None,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor | DistillationStats:
        return distillation.linear_distillation_loss(
            input,
            linear_weight,
            teacher_input,
            teacher_weight,
            linear_bias=linear_bias,
            teacher_bias=teacher_bias,
            mask=mask,
            target=target,
            sample_weight=sample_weight,
            normalizer=normalizer,
            **self._keywords(),
        )


class NLLLoss(_Loss):
    """`flashloss.nll_loss` as a module."""

    @_keeps_arguments
    def __init__(
        self, weight: Tensor | None = None, ignore_index: int | None = -100, reduction: str = "mean"
    ) -> None: ...

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return class_losses.nll_loss(input, target, **self._keywords())


class BCELoss(_Loss):
    """`flashloss.binary_cross_entropy` as a module."""

    @_keeps_arguments
    def __init__(self, weight: Tensor | None = None, reduction: str = "mean") -> None: ...

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pointwise.binary_cross_entropy(input, target, **self._keywords())


class BCEWithLogitsLoss(_Loss):
    """`flashloss.binary_cross_entropy_with_logits` as a module."""

    @_keeps_arguments
    def __init__(
        self,
        weight: Tensor | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None: ...

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pointwise.binary_cross_entropy_with_logits(input, target, **self._keywords())


class SoftMarginLoss(_Loss):
    """`flashloss.soft_margin_loss` as a module."""

    @_keeps_arguments
    def __init__(self, reduction: str = "mean") -> None: ...

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pointwise.soft_margin_loss(input, target, **self._keywords())


class MSELoss(_Loss):
    """`flashloss.mse_loss` as a module."""

    @_keeps_arguments
    def __init__(self, reduction: str = "mean") -> None: ...

    def forward(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return pointwise.mse_loss(input, target, weight=weight, **self._keywords())


class L1Loss(_Loss):
    """`flashloss.l1_loss` as a module."""

    @_keeps_arguments
    def __init__(self, reduction: str = "mean") -> None: ...

    def forward(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return pointwise.l1_loss(input, target, weight=weight, **self._keywords())


class SmoothL1Loss(_Loss):
    """`flashloss.smooth_l1_loss` as a module."""

    @_keeps_arguments
    def __init__(self, reduction: str = "mean", beta: float = 1.0) -> None: ...

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pointwise.smooth_l1_loss(input, target, **self._keywords())


class HuberLoss(_Loss):
    """`flashloss.huber_loss` as a module."""

    @_keeps_arguments
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None: ...

    def forward(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return pointwise.huber_loss(input, target, weight=weight, **self._keywords())


class KLDivLoss(_Loss):
    """`flashloss.kl_div` as a module."""

    @_keeps_arguments
    def __init__(self, reduction: str = "mean", log_target: bool = False) -> None: ...

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pointwise.kl_div(input, target, **self._keywords())


class SigmoidFocalLoss(_Loss):
    """`flashloss.sigmoid_focal_loss` as a module."""

    @_keeps_arguments
    def __init__(
        self, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
    ) -> None: ...

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pointwise.sigmoid_focal_loss(input, target, **self._keywords())
