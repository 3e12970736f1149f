"""The dynamic-metadata provider: builds against the user's torch and pins the wheel to it."""

import os
from collections.abc import Mapping
from typing import Any

from . import cuda, user_torch
from .settings import is_on

OLDEST_TORCH = "2.11"
PIP_NVCC = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]"
# The major version of the newest torch's CUDA, and the first for which NVIDIA's wheels have nvcc.
PIP_CUDA = "13"


def _torch_versions() -> tuple[str, str | None]:
    """The release of the user's torch, without a suffix such as +cu130, and its CUDA version."""
    import torch

    if torch.__version__ < f"{OLDEST_TORCH}.dev0":
        raise SystemExit(
            f"flashloss needs torch {OLDEST_TORCH} or newer, and {torch.__version__} is installed: "
            "run `pip install --upgrade torch` first"
        )
    return torch.__version__.partition("+")[0], torch.version.cuda


def _lacks_nvcc(major: str) -> bool:
    if not is_on("FLASHLOSS_CUDA", os.environ.get("FLASHLOSS_CUDA", "")):
        return False
    try:
        return not cuda.find_nvcc(major)
    except cuda.NoNvcc:
        return True


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    if not user_torch.expose():
        # torch pins cuda-toolkit, so asking for both together gives the matching compiler. The
        # `==` makes pip settle torch first; otherwise it may trade torch down to suit a newer nvcc.
        return [f"torch>={OLDEST_TORCH},==2.*", *([PIP_NVCC] if _lacks_nvcc(PIP_CUDA) else [])]
    major = (_torch_versions()[1] or "0").partition(".")[0]
    # One release serves every torch of a major version, so that a new torch keeps the kernels.
    return (
        [f"{PIP_NVCC}=={major}.0.*"] if int(major) >= int(PIP_CUDA) and _lacks_nvcc(major) else []
    )


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    # torch's C++ interface changes with each release.
    requirement = f"=={_torch_versions()[0]}" if user_torch.expose() else f">={OLDEST_TORCH}"
    return {"dependencies": [f"torch{requirement}"]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """Tells installers not to trust the pin in a source distribution."""
    return {"dependencies": True}
