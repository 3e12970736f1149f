"""Describes the build twice: toolchain.cmake for CMake, and build_info.json for the package."""

import argparse
import json
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

from . import cache, cuda
from .architectures import choose_architectures, nvcc_flags
from .settings import CPU_ONLY_HINT, is_on

TORCH_ROOT = Path(torch.__file__).parent


def loaded_library(name_pattern: str) -> str:
    """The file that importing torch has loaded. Linking any other would bring in a second copy."""
    maps = Path("/proc/self/maps").read_text()
    match = re.search(rf" (/.*/lib{name_pattern}(-\w+)?\.so[.\d]*)$", maps, re.MULTILINE)
    if match is None:
        raise SystemExit(f"torch {torch.__version__} does not load lib{name_pattern}.so")
    return match[1]


def present_architectures() -> set[int]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return {10 * major + minor for major, minor in capabilities}


def required_nvcc(torch_cuda: str) -> str:
    major = torch_cuda.partition(".")[0]
    try:
        return cuda.find_nvcc(major)
    except cuda.NoNvcc as faults:
        raise SystemExit(
            f"torch {torch.__version__} needs a working nvcc of CUDA {major}:\n{faults}\n"
            f"Set CUDA_HOME to such a toolkit, or CC to a GCC that it accepts; {CPU_ONLY_HINT}"
        ) from None


def cache_variables(nvcc: str | None) -> dict[str, list[str]]:
    """Where objects are kept, and all that they depend on besides their sources and flags."""
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    if not is_on("FLASHLOSS_CACHE", os.environ.get("FLASHLOSS_CACHE", "")) or home[0] != "/":
        return {}
    hidden_flags = "CC CXX CPATH CPLUS_INCLUDE_PATH NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS".split()
    tools = [platform.machine(), *platform.libc_ver(), *(os.getenv(n, "") for n in hidden_flags)]
    for compiler in (nvcc, cuda.host_compiler()) if nvcc else ():
        tools.append(subprocess.check_output([compiler, "--version"], text=True))
    return {
        "CACHE_FOLDER": [f"{home}/flashloss/objects"],
        "TOOLS": tools,
        # Two builds can have one version, and conda keeps the headers elsewhere or links to them.
        "TORCH_DIGEST": [
            torch.__version__,
            torch.version.git_version,
            cache.digest(sorted(TORCH_ROOT.glob("include/*"))),
        ],
    }


def cuda_variables(nvcc: str, architectures: list[str]) -> dict[str, list[str]]:
    return {
        "NVCC": [nvcc],
        "NVCC_HOST_COMPILER": [cuda.host_compiler()],
        "ARCHITECTURE_FLAGS": nvcc_flags(architectures),
        # ATen includes cuBLAS and cuSPARSE, which a partial toolkit lacks and torch's wheels bring.
        "TORCH_CUDA_INCLUDE_DIRS": sorted(map(str, TORCH_ROOT.parent.glob("nvidia/*/include"))),
        "TORCH_CUDA_LIBRARIES": [loaded_library(n) for n in ("torch_cuda", "c10_cuda", "cudart")],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", required=True, help="flashloss's version")
    parser.add_argument("--cuda", default="", help="the value of FLASHLOSS_CUDA")
    parser.add_argument("--architectures", nargs="*", default=[], help="TORCH_CUDA_ARCH_LIST")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()

    capabilities = ["DEFAULT", "AVX2", "AVX512"] if platform.machine() == "x86_64" else ["DEFAULT"]
    include = TORCH_ROOT / "include"
    variables = {
        "CPU_CAPABILITIES": capabilities,
        "TORCH_INCLUDE_DIRS": [str(include), str(include / "torch/csrc/api/include")],
        "TORCH_CPU_LIBRARIES": [loaded_library(n) for n in ("torch_cpu", "c10", "[gi]?omp5?")],
    }
    torch_cuda = torch.version.cuda if is_on("FLASHLOSS_CUDA", args.cuda) else None
    nvcc = required_nvcc(torch_cuda) if torch_cuda else None
    architectures = []
    if nvcc:
        architectures = choose_architectures(
            " ".join(args.architectures), cuda.known_architectures(nvcc), present_architectures
        )
        variables |= cuda_variables(nvcc, architectures)
    variables |= cache_variables(nvcc)

    build_info = {
        "version": args.version,
        "torch_version": torch.__version__,
        "cuda_version": torch_cuda,
        "cuda_architectures": architectures,
        "cpu_capabilities": capabilities,
    }
    (args.output / "build_info.json").write_text(json.dumps(build_info, indent=2) + "\n")
    (args.output / "toolchain.cmake").write_text(
        "".join(f"set({name} [[{';'.join(values)}]])\n" for name, values in variables.items())
    )
    print(f"-- flashloss: {json.dumps(build_info)}")


if __name__ == "__main__":
    main()
