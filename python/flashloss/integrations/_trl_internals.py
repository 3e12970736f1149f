"""All that we know of TRL's private names, which are those of TRL 1.20.

TRL's trainers never call the model's head. They pass its operands to one autograd Function, which
`trl.trainer.utils` looks up by name at each call.
"""

import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from ._patch import HasMoved

MODULE = "trl.trainer.utils"
_FUNCTION = "_ChunkedLogProbFunction"


class Request(NamedTuple):
    """The Function's arguments. The logits are softcapped after the scale, then tempered."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    """The fields of `Reply` that are wanted besides `log_probs`."""
    support_ids: Tensor | None
    """For each token, the classes over which to normalise, in place of all."""
    score_ids: Tensor | None
    """For each token, more classes whose log-probabilities are wanted. -1 is padding."""


class Reply(NamedTuple):
    """The Function's results, for each token. The first two and the last are differentiable."""

    log_probs: Tensor
    entropy: Tensor | None
    log_sum_sq_probs: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    score_log_probs: Tensor | None


def replace_head(
    module: ModuleType, serve: Callable[[Request], Reply | None]
) -> Callable[[], None]:
    """Sends TRL's requests to `serve`, and to its own code if that gives None. Returns the undo."""
    original: Any = getattr(module, _FUNCTION, None)
    if not hasattr(original, "forward"):
        raise HasMoved(f"{MODULE} has no Function {_FUNCTION}")
    signature = inspect.signature(original.forward)
    if tuple(signature.parameters)[1:] != Request._fields:
        raise HasMoved(f"{_FUNCTION} takes other arguments")
    fields = getattr(getattr(module, "FusedCausalLMOutput", None), "__annotations__", ())
    if tuple(fields) != ("loss", *Reply._fields, "label_mask", "aux_loss"):
        raise HasMoved(f"{_FUNCTION} gives other results")
    defaults = [parameter.default for parameter in signature.parameters.values()][1:]

    def apply(*arguments: Any) -> Any:
        reply = serve(Request(*arguments, *defaults[len(arguments) :]))
        return original.apply(*arguments) if reply is None else reply

    setattr(module, _FUNCTION, SimpleNamespace(apply=apply, forward=original.forward))
    return lambda: setattr(module, _FUNCTION, original)
