"""Chooses the CUDA compiler."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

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


def known_architectures(nvcc: Path) -> set[int]:
    """What this nvcc can compile for, with 90 for compute capability 9.0."""
    listing = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    return set(map(int, re.findall(r"sm_(\d+)", listing)))
