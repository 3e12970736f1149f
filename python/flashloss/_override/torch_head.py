"""The override of `F.linear_cross_entropy`, in the releases of torch that have it.

That function is written in Python, with no aten operator beneath it to override.
"""

import dataclasses
import functools
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor

from .._losses.class_losses import linear_cross_entropy
from .._runtime.devices import device_obstacle
from .._runtime.stats import count_fallback, count_fused
from .._torch.eager import is_plain, is_watched

_NAME: Final = "linear_cross_entropy"
_KEYWORDS = {"linear_bias", "weight", "reduction", "ignore_index", "label_smoothing", "options"}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@functools.cache
def override_torch_head() -> None:
    stock = getattr(F, _NAME, None)
    if stock is None:
        return

    @functools.wraps(stock)
    def overridden(input: Any, linear_weight: Any, target: Any, **keywords: Any) -> Tensor:
        if torch.compiler.is_compiling():  # The rewrite finds it in the graph.
            return stock(input, linear_weight, target, **_without_graph_break(keywords))
        device = input.device.type if isinstance(input, Tensor) else None
        if device in ("cuda", "cpu") and torch.ops.flashloss._is_enabled(device):
            reason = _refuse(input, linear_weight, target, keywords)
            if reason is None:
                count_fused(_NAME)
                keywords["options"] = _options_in_force(keywords)
                return _serve(input, linear_weight, target, **keywords)
            count_fallback(_NAME, reason)
        return stock(input, linear_weight, target, **keywords)

    setattr(F, _NAME, overridden)


def _without_graph_break(keywords: dict[str, Any]) -> dict[str, Any]:
    """Stock sets this option in compiled code too, but with a warning that ends the graph."""
    options = keywords.get("options")
    if options is None or options.allow_retain_graph:
        return keywords
    return keywords | {"options": dataclasses.replace(options, allow_retain_graph=True)}


def _options_in_force(keywords: dict[str, Any]) -> Any:
    """Stock's chunked path has no label smoothing, so with that it ignores the options."""
    return keywords.get("options") if keywords.get("label_smoothing", 0.0) == 0 else None


def _refuse(input: Tensor, linear_weight: Any, target: Any, keywords: dict[str, Any]) -> str | None:
    """The reason to leave a call to stock, which includes all that stock would reject."""
    bias, weight = map(keywords.get, ("linear_bias", "weight"))
    options = _options_in_force(keywords)
    given = [tensor for tensor in (bias, weight) if tensor is not None]
    tensors = [input, linear_weight, target, *given]
    if is_watched():
        return "tracing"
    if not all(map(is_plain, tensors)):
        return "tensor subclass"
    if any(tensor.device != input.device for tensor in tensors):
        return "mixed devices"
    if target.is_floating_point():
        return "probability targets"
    if not (
        input.ndim in (1, 2)
        and linear_weight.ndim == 2
        and linear_weight.numel() > 0
        and linear_weight.shape[1] == input.shape[-1]
        and target.shape == input.shape[:-1]
        and all(tensor.shape == linear_weight.shape[:1] for tensor in given)
    ):
        return "shape"
    dtypes = {tensor.dtype for tensor in (input, linear_weight, *given)}
    may_differ = _autocasts(input, options) and torch.float64 not in dtypes
    if target.dtype != torch.int64 or dtypes - set(_FLOATS) or (len(dtypes) > 1 and not may_differ):
        return "dtype"
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        return "weight requires grad"
    smoothing = keywords.get("label_smoothing", 0.0)
    if not (
        keywords.keys() <= _KEYWORDS
        and keywords.get("reduction", "mean") in ("none", "mean", "sum")
        and isinstance(keywords.get("ignore_index"), int | None)
        and isinstance(smoothing, int | float)
        and 0 <= smoothing <= 1
    ):
        return "invalid option"
    if options is not None and options.acc_policy == "accurate" and input.element_size() < 4:
        return "acc_policy"
    return device_obstacle(input.device)


def _autocasts(input: Tensor, options: Any) -> bool:
    """Stock's chunked path computes in the types that it is given."""
    is_eligible = options is None and input.dtype != torch.float64
    return is_eligible and torch.is_autocast_enabled(input.device.type)


def _serve(
    input: Tensor, linear_weight: Tensor, target: Tensor, options: Any, **keywords: Any
) -> Tensor:
    autocasts, chunk_size = _autocasts(input, options), options and options.batch_chunk_size
    with torch.autocast(input.device.type, enabled=autocasts):
        loss = linear_cross_entropy(input, linear_weight, target, chunk_size=chunk_size, **keywords)
    return loss if autocasts else loss.to(input.dtype)
