"""Reaches the torch that the user has installed, even from inside pip's isolated build.

`python -m tools.build_support.user_torch MODULE ARGS...` runs MODULE with that torch importable.
"""

import importlib.util
import json
import os
import runpy
import subprocess
import sys


def expose() -> bool:
    """Makes the user's torch importable, and says whether there is one."""
    # An earlier flashloss, built for another torch, must not load into the build.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if importlib.util.find_spec("torch") is None:
        # pip isolates a build through PYTHON* variables, which -E ignores.
        command = [sys.executable, "-E", "-c", "import json, sys; print(json.dumps(sys.path))"]
        sys.path.extend(json.loads(subprocess.check_output(command).splitlines()[-1]))
    return importlib.util.find_spec("torch") is not None


if __name__ == "__main__":
    if not expose():
        sys.exit(f"{sys.executable} has no torch: install it, or set Python_EXECUTABLE")
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
