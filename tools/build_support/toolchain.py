"""Describes the build twice: toolchain.cmake for CMake, and build_info.json for the package."""

import argparse
import json
import platform
import re
from pathlib import Path

import torch

from . import cuda
from .architectures import choose_architectures, for_cmake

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


def required_nvcc(torch_cuda: str) -> Path:
    nvcc = cuda.find_nvcc(torch_cuda)
    if nvcc is None:
        raise SystemExit(
            f"torch {torch.__version__} needs an nvcc of CUDA {torch_cuda.partition('.')[0]}, and "
            f"none was found: set CUDA_HOME to that toolkit; {cuda.CPU_ONLY_HINT}"
        )
    return nvcc


def cuda_variables(nvcc: Path, architectures: list[str]) -> dict[str, list[str]]:
    return {
        "NVCC": [str(nvcc)],
        "CUDA_ARCHITECTURES": [for_cmake(name) for name in architectures],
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
    torch_cuda = torch.version.cuda if cuda.is_wanted(args.cuda) else None
    architectures = []
    if torch_cuda:
        nvcc = required_nvcc(torch_cuda)
        architectures = choose_architectures(
            " ".join(args.architectures), cuda.known_architectures(nvcc), present_architectures
        )
        variables |= cuda_variables(nvcc, architectures)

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
