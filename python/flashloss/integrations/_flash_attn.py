"""Takes deferred logits from flash-attn's cross entropy, which verl and OpenRLHF call.

Its Triton kernel would need their values. Every other call goes to that kernel.
"""

import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from .._fusion.eager.deferred_logits import DeferredLogits
from ._patch import HasMoved, Patch

_SERVED = ("logits", "labels", "ignore_index", "inplace_backward")


def _divert(module: ModuleType) -> Callable[[], None]:
    original: Any = getattr(module, "CrossEntropyLoss", None)
    signature = inspect.signature(getattr(original, "forward", lambda: None))
    if not set(_SERVED) <= set(signature.parameters):
        raise HasMoved("its CrossEntropyLoss takes other arguments")

    def apply(*arguments: Any) -> Any:
        given = signature.bind(None, *arguments)
        given.apply_defaults()
        logits, labels, ignore_index, _ = map(given.arguments.pop, _SERVED)
        options = [
            (value, signature.parameters[name].default) for name, value in given.arguments.items()
        ]
        is_plain = all(
            isinstance(value, float | None) and value == default for value, default in options[1:]
        )
        if not (is_plain and isinstance(logits, DeferredLogits)):
            return original.apply(*arguments)
        losses = F.cross_entropy(
            logits.float(), labels.long(), ignore_index=ignore_index, reduction="none"
        )
        return losses, torch.zeros_like(losses)

    module.CrossEntropyLoss = SimpleNamespace(apply=apply)  # type: ignore[attr-defined]
    return lambda: setattr(module, "CrossEntropyLoss", original)


PATCH = Patch("flash_attn", "flash_attn.ops.triton.cross_entropy", _divert, "the cross entropy")
