"""Filling the peers' compile caches from several processes side by side."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

_CASES_PER_PROCESS = 4  # starting a process takes about as long as compiling a case


def warm(cases_by_library: dict[str, list[str]], options: Sequence[str], jobs: int) -> None:
    """Run each case once with each library. A crash takes only its own process's cases."""
    commands = []
    for library, names in cases_by_library.items():
        # Neighbours share kernels, and the largest cases would not fit on a GPU all at once.
        for first in range(0, len(names), _CASES_PER_PROCESS):
            commands.append([*names[first : first + _CASES_PER_PROCESS], "--contenders", library])

    def run(arguments: list[str]) -> None:
        command = [sys.executable, "-m", "flashloss.bench", "warm", *arguments, *options]
        environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        if status := subprocess.run([*command, "--jobs", "1"], env=environment).returncode:
            print(f"exit status {status} from warming {' '.join(arguments)}", flush=True)

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, commands))
