"""Chooses the CUDA compiler."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent


class NoNvcc(Exception):
    """Says why each one that was found is of no use."""


def host_compiler() -> str:
    """The compiler that nvcc hands host code to. As in torch's extensions, CC can name it."""
    for name in ("CUDAHOSTCXX", "NVCC_CCBIN", "CC", "CXX"):
        # The value may have a wrapper before it and flags after it, and nvcc takes neither.
        if words := os.environ.get(name, "").split():
            if programs := list(filter(None, map(shutil.which, words))):
                return programs[-1]
            raise SystemExit(f"{name} is {os.environ[name]!r}, which names no program")
    return "gcc"


def find_nvcc(major: str) -> str:
    """The first nvcc of this major version that passes a test compilation."""
    candidates = [
        os.environ.get("CUDACXX", ""),
        *(f"{folder}/nvidia/cu{major}/bin/nvcc" for folder in sys.path),
        os.path.expandvars("$CUDA_HOME/bin/nvcc"),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]
    faults = []
    for nvcc in dict.fromkeys(filter(None, map(shutil.which, candidates))):
        if not (fault := _fault_of(nvcc, major)):
            return nvcc
        faults.append(f"{nvcc}: {fault}")
        print(f"-- flashloss: passing over {faults[-1]}")
    raise NoNvcc("\n".join(faults) or "none was found")


def known_architectures(nvcc: str) -> set[int]:
    """What this nvcc can compile for, with 90 for compute capability 9.0."""
    listing = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    return set(map(int, re.findall(r"sm_(\d+)", listing)))


def _fault_of(nvcc: str, major: str) -> str | None:
    command = [nvcc, f"-ccbin={host_compiler()}", f"-I{_HERE}/include", f"-DTORCH_CUDA={major}"]
    command += ["-std=c++20", "--expt-relaxed-constexpr", "-arch=sm_90", "-cubin"]
    try:
        result = subprocess.run(
            [*command, "-o", os.devnull, _HERE / "probe.cu"], capture_output=True, text=True
        )
    except OSError as error:
        return str(error)
    if result.returncode == 0:
        return None
    first_error = re.search(r"(error|fatal)\b.*", result.stderr)
    return first_error[0] if first_error else result.stderr or f"exit status {result.returncode}"
