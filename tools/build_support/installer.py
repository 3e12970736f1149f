"""Asks the installer that runs this build where the user's packages are.

An isolated build runs in an environment of its own, and no standard tells it which environment it
is building for. The installer is this process's parent, so the question is put again with its
program, its variables and its working folder.
"""

import argparse
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Installer:
    program: Path
    arguments: list[str]
    """Its whole command line."""
    variables: dict[str, str]
    folder: Path

    @classmethod
    def of_this_build(cls) -> "Installer":
        process = Path(f"/proc/{os.getppid()}")

        def strings(name: str) -> list[str]:
            return os.fsdecode((process / name).read_bytes()).split("\0")[:-1]

        variables = dict(entry.split("=", 1) for entry in strings("environ") if "=" in entry)
        program, folder = (process / "exe").resolve(), (process / "cwd").resolve()
        return cls(program, strings("cmdline"), variables, folder)

    def package_folders(self) -> list[str]:
        """Where the user's torch is, if there is one."""
        if self.program.name == "uv":
            return self._ask_uv()
        words = {Path(argument).name for argument in self.arguments}
        if "PIP_BUILD_TRACKER" in os.environ or words & {"build", "pyproject-build"}:
            return self._ask_python()
        # Guessing that there is none would pin the newest torch, and so replace the user's.
        raise SystemExit(
            "flashloss is compiled against the torch that you have installed, and this build "
            f"cannot see it under `{' '.join(self.arguments[:2])}`: install with pip or uv, or "
            "turn build isolation off"
        )

    def _ask_python(self) -> list[str]:
        """pip and build run on the interpreter that they work for."""
        answer = self._run(self.arguments[0], "-c", "import json, sys; print(json.dumps(sys.path))")
        answer.check_returncode()
        return [folder for folder in json.loads(answer.stdout.splitlines()[-1]) if folder]

    def _ask_uv(self) -> list[str]:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--python", "-p")
        parser.add_argument("--system", action="store_true")
        # The arguments of `uv run` may be those of the user's script.
        given, _ = parser.parse_known_args([] if "run" in self.arguments else self.arguments[1:])
        choice = ["--python", given.python] if given.python else []
        choice += ["--system"] if given.system else []
        answer = self._run(str(self.program), "pip", "show", "--color=never", *choice, "torch")
        if answer.returncode > 1:  # 1 means that there is no torch.
            raise SystemExit(
                f"uv could not tell which torch is installed ({answer.stderr.strip()}): "
                "pass --no-build-isolation"
            )
        return re.findall(r"^Location: (.+)$", answer.stdout, re.MULTILINE)

    def _run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command, env=self.variables, cwd=self.folder, capture_output=True, text=True
        )
