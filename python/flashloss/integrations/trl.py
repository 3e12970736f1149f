"""Puts TRL's SFT, DPO, GRPO, KTO, RLOO, distillation and GKD trainers on our losses."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import ModuleType

from .._fusion.eager.deferred_logits import DeferredLogits
from . import _trl_internals as internals
from . import transformers
from ._patch import Patch
from ._trl_distillation import serve_divergence, serve_gkd_loss
from ._trl_head import serve_head, serve_sft_head

__all__ = ["disable", "enable"]


def enable() -> None:
    """Makes TRL's trainers use our head, those that exist already too. It does not import TRL.

    Before TRL 1.15 the trainers read the model's logits, so the transformers switch goes on too.
    A request that we cannot serve goes to TRL's own code, and `stats()["trl"]` gives the reason.
    """
    for patch in _PATCHES:
        patch.enable()


def disable() -> None:
    """Gives TRL's trainers their own head back."""
    for patch in _PATCHES:
        patch.disable()


def _serve_trainers(utils: ModuleType) -> Callable[[], None]:
    if not internals.reads_logits():
        return internals.replace_head(utils, serve_head)
    undo = ExitStack()
    undo.callback(
        internals.keep_from_triton(utils, lambda logits: isinstance(logits, DeferredLogits))
    )
    if not transformers._PATCH.is_enabled:
        transformers.enable()
        undo.callback(transformers.disable)
    _SFT_PATCH.enable()
    undo.callback(_SFT_PATCH.disable)
    return undo.close


_patch = partial(Patch, "trl", releases=internals.RELEASES)
_SFT_PATCH = _patch(
    internals.SFT_MODULE,
    partial(internals.replace_sft_head, serve=serve_sft_head),
    "the SFT trainer",
)
_PATCHES = (
    _patch(internals.MODULE, _serve_trainers),
    _patch(
        internals.DISTILLATION_MODULE,
        partial(internals.replace_divergence, serve=serve_divergence),
        "the distillation trainer",
        releases="1.16 to 1.21",
    ),
    _patch(
        internals.GKD_MODULE,
        partial(internals.replace_gkd_loss, serve=serve_gkd_loss),
        "the GKD trainer",
    ),
)
