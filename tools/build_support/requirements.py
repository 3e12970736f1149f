"""The dynamic-metadata provider: builds against the user's torch and pins the wheel to it."""

import os
from collections.abc import Mapping
from typing import Any

from . import cuda, user_torch

OLDEST_TORCH = "2.11"
PIP_NVCC = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]"


def _torch_versions() -> tuple[str, str | None]:
    """The release of the user's torch, without a suffix such as +cu130, and its CUDA version."""
    import torch

    if torch.__version__ < f"{OLDEST_TORCH}.dev0":
        raise SystemExit(
            f"flashloss needs torch {OLDEST_TORCH} or newer, and {torch.__version__} is installed: "
            "run `pip install --upgrade torch` first"
        )
    return torch.__version__.partition("+")[0], torch.version.cuda


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    wants_cuda = cuda.is_wanted(os.environ.get("FLASHLOSS_CUDA", ""))
    if not user_torch.expose():
        # torch pins cuda-toolkit, so asking for both together gives the matching compiler. The
        # `==` makes pip settle torch first; otherwise it may trade torch down to suit a newer nvcc.
        return [f"torch>={OLDEST_TORCH},==2.*", *([PIP_NVCC] if wants_cuda else [])]
    _, torch_cuda = _torch_versions()
    if wants_cuda and torch_cuda and cuda.find_nvcc(torch_cuda) is None:
        return [f"{PIP_NVCC}=={torch_cuda}.*"]
    return []


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    # torch's C++ interface changes with each release.
    requirement = f"=={_torch_versions()[0]}" if user_torch.expose() else f">={OLDEST_TORCH}"
    return {"dependencies": [f"torch{requirement}"]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """Tells installers not to trust the pin in a source distribution."""
    return {"dependencies": True}
