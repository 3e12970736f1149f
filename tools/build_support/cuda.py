"""Chooses the CUDA compiler and the architectures to compile for."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST_ARCHITECTURE = 80
PORTABLE_ARCHITECTURES = "8.0 9.0+PTX"
CPU_ONLY_HINT = "FLASHLOSS_CUDA=0 builds for the CPU alone"


def is_wanted(setting: str) -> bool:
    """Reads a value of FLASHLOSS_CUDA."""
    return setting.lower() not in ("0", "off", "false", "no")


def find_nvcc(torch_cuda: str) -> Path | None:
    """The first nvcc whose major version is that of torch's CUDA runtime."""
    major = torch_cuda.partition(".")[0]
    candidates = [
        os.environ.get("CUDACXX"),
        *(f"{folder}/nvidia/cu{major}/bin/nvcc" for folder in sys.path),
        os.path.expandvars("$CUDA_HOME/bin/nvcc"),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]
    for nvcc in filter(None, map(shutil.which, filter(None, candidates))):
        if f"release {major}." in subprocess.check_output([nvcc, "--version"], text=True):
            return Path(nvcc)
    return None


def parse_architectures(arch_list: str) -> list[str]:
    """Turns a TORCH_CUDA_ARCH_LIST into nvcc's names: sm_90 is machine code, compute_90 is PTX.

    Architectures that are too old are dropped, because container images preset long lists.
    """
    names = []
    for entry in re.findall(r"[^;,\s]+", arch_list):
        if match := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry):
            number, suffix = match[1] + match[2], match[3]
            kinds = ["sm", "compute"] if match[4] else ["sm"]
        elif match := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", entry):
            number, suffix, kinds = match[2], match[3], [match[1]]
        else:
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}: write 9.0 for machine code, "
                "9.0+PTX to add PTX, or compute_90 for PTX alone"
            )
        if int(number) >= OLDEST_ARCHITECTURE:
            names += [f"{kind}_{number}{suffix}" for kind in kinds]
    if not names:
        raise SystemExit(
            f"flashloss needs CUDA architecture 8.0 or newer, not {arch_list!r}; {CPU_ONLY_HINT}"
        )
    return list(dict.fromkeys(names))


def cmake_architecture(name: str) -> str:
    kind, _, number = name.partition("_")
    return f"{number}-real" if kind == "sm" else f"{number}-virtual"
