"""Importing this module loads the native libraries, which register `torch.ops.flashloss`."""

import json
from dataclasses import dataclass
from importlib.resources import files

import torch

_FOLDER = files("flashloss") / "lib"
_CURE = "run `pip install --force-reinstall --no-deps --no-cache-dir .` in flashloss's source"


@dataclass(frozen=True)
class BuildInfo:
    """What the native libraries were compiled for."""

    version: str
    torch_version: str
    cuda_version: str | None
    """None for a build without the CUDA library."""
    cuda_architectures: tuple[str, ...]
    """In nvcc's words: "sm_90" is machine code and "compute_90" is PTX."""
    cpu_capabilities: tuple[str, ...]
    """In the words of `torch.backends.cpu.get_cpu_capability()`."""


def _load() -> BuildInfo:
    record = _FOLDER / "build_info.json"
    if not record.is_file():
        raise ImportError(f"flashloss has no compiled libraries in {_FOLDER}: {_CURE}")
    fields = json.loads(record.read_text())
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    info = BuildInfo(**fields)
    # Checked first: under another torch, loading can crash instead of failing.
    if info.torch_version != str(torch.__version__):
        raise ImportError(
            f"flashloss was built for torch {info.torch_version}, "
            f"but torch {torch.__version__} is installed: {_CURE}"
        )
    torch.ops.load_library(str(_FOLDER / "libflashloss_cpu.so"))
    if info.cuda_version is not None:
        torch.ops.load_library(str(_FOLDER / "libflashloss_cuda.so"))
    return info


_BUILD_INFO = _load()


def build_info() -> BuildInfo:
    """Returns what this installation of flashloss was compiled for."""
    return _BUILD_INFO
