"""Turns TORCH_CUDA_ARCH_LIST into nvcc's names: sm_90 is machine code, and compute_90 is PTX.

An architecture's number is ten times its compute capability.
"""

import re
from collections.abc import Callable

from .settings import CPU_ONLY_HINT

OLDEST = 80
CLUSTERS = 90

# Blackwell gets machine code, because a driver refuses the PTX of an nvcc newer than itself.
_PORTABLE = "8.0 9.0+PTX 10.0 12.0"
_NATIVE = ("native", "Auto")
_NAMED = {
    "Kepler": "3.5",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0",
    "Volta": "7.0",
    "Volta+Tegra": "7.2",
    "Turing": "7.5",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0+PTX 12.1",
    "Blackwell+Tegra": "10.1 11.0",  # One GPU, which CUDA 13 renumbered.
    "Common": _PORTABLE,
    "All": _PORTABLE,
}


def choose_architectures(
    arch_list: str, known: set[int], find_present: Callable[[], set[int]]
) -> list[str]:
    """What to compile for, given the architectures that nvcc knows and those of this machine.

    Architectures that are too old are dropped, because container images preset long lists.
    """
    names = []
    for entry in re.findall(r"[^;,\s]+", arch_list) or ["native"]:
        if entry in _NATIVE:
            names += _for_present(find_present(), known)
        elif (family := entry.removesuffix("+PTX")) in _NAMED:
            names += _members(_NAMED[family], known, entry.removeprefix(family))
        else:
            names += _spelled_out(entry)
    names = [name for name in dict.fromkeys(names) if _number(name) >= OLDEST]
    if not names:
        raise SystemExit(
            "flashloss needs CUDA architecture 8.0 or newer, and one that this nvcc knows, not "
            f"{repr(arch_list) if arch_list else 'that of this GPU'}: "
            f"set TORCH_CUDA_ARCH_LIST; {CPU_ONLY_HINT}"
        )
    if unknown := [name for name in names if _number(name) not in known]:
        raise SystemExit(
            f"this nvcc cannot compile for {', '.join(unknown)}: set CUDACXX to a newer one, "
            "or change TORCH_CUDA_ARCH_LIST"
        )
    return names


def nvcc_flags(names: list[str]) -> list[str]:
    """Machine code is made from the nearest listed PTX, since making PTX is half of the work.

    That PTX must have the same paths: the kernels use clusters from 9.0 on.
    """

    def source_of(name: str) -> str:
        own, number = name.replace("sm_", "compute_"), _number(name)
        older = range(number, (CLUSTERS if number >= CLUSTERS else OLDEST) - 1, -1)
        listed = [ptx for n in older if (ptx := f"compute_{n}") in names]
        return listed[0] if listed and name[-1].isdigit() else own

    return [f"-gencode=arch={source_of(name)},code={name}" for name in names]


def _number(name: str) -> int:
    return int(name.partition("_")[2].rstrip("af"))


def _spelled_out(entry: str) -> list[str]:
    if re.fullmatch(r"(sm|compute)_\d+[af]?", entry):
        return [entry]
    if match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry):
        kinds = ["sm", "compute"] if match[3] else ["sm"]
        return [f"{kind}_{match[1]}{match[2]}" for kind in kinds]
    raise SystemExit(
        f"TORCH_CUDA_ARCH_LIST has {entry!r}: write 9.0 for machine code, 9.0+PTX to add PTX, "
        "compute_90 for PTX alone, a name such as Hopper, or native"
    )


def _members(family: str, known: set[int], suffix: str = "") -> list[str]:
    """Those of a family's architectures that nvcc knows."""
    entries = [entry if "+" in entry else entry + suffix for entry in family.split()]
    return [name for entry in entries for name in _spelled_out(entry) if _number(name) in known]


def _for_present(present: set[int], known: set[int]) -> list[str]:
    if not present:
        return _members(_PORTABLE, known)
    # A GPU that nvcc does not know runs the PTX of the nearest older one.
    nearest = sorted({max((n for n in known if n <= gpu), default=gpu) for gpu in present})
    return [*(f"sm_{number}" for number in nearest), f"compute_{nearest[-1]}"]
