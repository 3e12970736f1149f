"""A plugin for axolotl: `plugins: [flashloss.integrations.axolotl.FlashlossPlugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from .._override.switch import enable
from . import transformers, trl

__all__ = ["FlashlossPlugin"]

_OTHER_LOSSES = (
    "chunked_cross_entropy",
    "cut_cross_entropy",
    "liger_cross_entropy",
    "liger_fused_linear_cross_entropy",
)


class FlashlossPlugin(BasePlugin):
    """Turns on all that `FLASHLOSS_ENABLE=all` does, in each process that loads a model."""

    def pre_model_load(self, cfg: Any) -> None:
        if others := [name for name in _OTHER_LOSSES if cfg.get(name)]:
            raise ValueError(
                f"flashloss: {' and '.join(others)} would take the place of our loss. "
                "Remove that from the configuration, or remove FlashlossPlugin"
            )
        enable()
        transformers.enable()
        trl.enable()
