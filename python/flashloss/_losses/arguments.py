"""Turns the functions' arguments into the operators', whose schemas take fewer types."""

from typing import Any

import torch
from torch import Tensor


def index_to_ignore(ignore_index: int | None) -> int:
    return -100 if ignore_index is None else ignore_index


def constant_number(name: str, value: Any) -> Any:
    # The operator would take the tensor's value, and silently drop its gradient.
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"flashloss: {name} gets no gradient, but is a tensor that requires one; detach it. "
            "Only logit_scale and temperature can be learned"
        )
    return value


def constants(**options: Any) -> dict[str, Any]:
    for name, value in options.items():
        if isinstance(value, Tensor):
            constant_number(name, value)
    return options


def _learned(name: str, value: Tensor, input: Tensor) -> Tensor:
    if value.numel() != 1:
        raise ValueError(
            f"flashloss: {name} must be a number or 0-dim, but has shape {tuple(value.shape)}"
        )
    value = value.reshape(()) if value.dim() else value
    return value if value.device.type == "cpu" else value.to(input.device)


def scaling_options(
    input: Tensor, logit_scale: Tensor | float, softcap: float | None, temperature: Tensor | float
) -> dict[str, Any]:
    options = {"softcap": constant_number("softcap", softcap)}
    if isinstance(logit_scale, Tensor):
        options["learned_scale"] = _learned("logit_scale", logit_scale, input)
    else:
        options["logit_scale"] = logit_scale
    if isinstance(temperature, Tensor):
        options["learned_temperature"] = _learned("temperature", temperature, input)
    else:
        options["temperature"] = temperature
    return options


def sample_options(
    input: Tensor,
    ignore_index: int | None,
    reduction: str,
    sample_weight: Tensor | None,
    normalizer: Tensor | float | None,
) -> dict[str, Any]:
    """The keywords that say how much each sample counts."""
    if normalizer is not None and not isinstance(normalizer, Tensor):
        # Unlike torch.tensor, this copies nothing from the host, so a CUDA graph can capture it.
        normalizer = torch.full((), normalizer, dtype=torch.float64, device=input.device)
    return {
        "ignore_index": index_to_ignore(ignore_index),
        "reduction": reduction,
        "sample_weight": sample_weight,
        "normalizer": normalizer,
    }
