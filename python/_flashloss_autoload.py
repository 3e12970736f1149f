"""Acts on FLASHLOSS_ENABLE. Every `import torch` runs this, so it stays outside the package."""

import os
import warnings

_DEVICES = {"": (), "0": (), "1": ("cuda",), "cuda": ("cuda",), "cpu": ("cpu",)}


def enable_from_environment() -> None:
    setting = os.environ.get("FLASHLOSS_ENABLE", "")
    try:
        devices = [device for word in setting.split(",") for device in _DEVICES[word.strip()]]
    except KeyError:
        raise ValueError(
            f"FLASHLOSS_ENABLE is {setting!r}, but must be 0, 1, cuda, cpu or cuda,cpu"
        ) from None
    if not devices:
        return

    try:
        import flashloss
    except ImportError as error:
        # torch must still import, and not least for the tools that would rebuild flashloss.
        warnings.warn(f"FLASHLOSS_ENABLE has no effect, because {error}", stacklevel=1)
        return

    # If it is flashloss that is importing torch, the package is still empty here. It calls this
    # function again as its last step.
    if hasattr(flashloss, "enable"):
        for device in devices:
            flashloss.enable(device)
