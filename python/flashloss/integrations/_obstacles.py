"""Why a library's own code must keep a call that an integration has caught."""

from torch import Tensor

from .._library import build_info


def device_obstacle(tensor: Tensor) -> str | None:
    device_type = tensor.device.type
    if device_type == "cuda" and build_info().cuda_version is None:
        return "no code for this GPU"
    return None if device_type in ("cuda", "cpu", "meta") else f"device type {device_type}"
