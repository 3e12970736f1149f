"""Reaches the torch that the user has installed, even from inside an isolated build.

`python -m tools.build_support.user_torch MODULE ARGS...` runs MODULE with that torch importable.
"""

import importlib.util
import os
import runpy
import site
import sys

from .installer import Installer

if sys.platform != "linux":
    raise SystemExit(f"flashloss builds only on Linux, and this system is {sys.platform}")

# Hands the installer's answer down to CMake's processes, which are not the installer's children.
_FOLDERS = "_FLASHLOSS_PACKAGE_FOLDERS"


def expose() -> bool:
    """Makes the user's torch importable, and says whether there is one."""
    if not _has_torch() and _FOLDERS not in os.environ:
        os.environ[_FOLDERS] = os.pathsep.join(Installer.of_this_build().package_folders())
    return _add_known_folders()


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _add_known_folders() -> bool:
    # An earlier flashloss, built for another torch, must not load into the build.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if not _has_torch():
        for folder in filter(None, os.environ.get(_FOLDERS, "").split(os.pathsep)):
            site.addsitedir(folder)  # Unlike sys.path.append, this finds an editable torch.
    return _has_torch()


if __name__ == "__main__":
    if not _add_known_folders():
        sys.exit(f"{sys.executable} has no torch: install it, or set Python_EXECUTABLE")
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
