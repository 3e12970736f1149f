"""Importing this module loads the native libraries, which register the operators in `ops`."""

import functools
import hashlib
import json
import mmap
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import torch

NO_KERNELS = "not built for this GPU"

_FOLDER = files("flashloss") / "lib"
_CURE = (
    "in flashloss's source, run `pip install --force-reinstall --no-deps --no-cache-dir .` "
    "or `uv pip install .`"
)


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
    for half in ("cpu",) if info.cuda_version is None else ("cpu", "cuda"):
        try:
            torch.ops.load_library(str(_FOLDER / f"libflashloss_{half}.so"))
        except OSError as error:  # Two builds of torch can have one version.
            raise ImportError(
                f"flashloss's library does not load into this torch ({error.__cause__ or error}): "
                f"{_CURE}"
            ) from error
    return info


_BUILD_INFO = _load()
ops = torch.ops.flashloss

# Mapped now and read later, so that it is the loaded file even if a rebuild has replaced it since.
with (_FOLDER / "libflashloss_cpu.so").open("rb") as _file:
    _OPERATORS = mmap.mmap(_file.fileno(), 0, access=mmap.ACCESS_READ)


def build_info() -> BuildInfo:
    """Returns what this installation of flashloss was compiled for."""
    return _BUILD_INFO


@functools.cache
def build_identity() -> str:
    """A digest of all that decides which graph a call is traced to.

    The CPU library holds every operator's schema, body and derivative, for CUDA tensors too.
    """
    digest = hashlib.sha256(_OPERATORS)
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
