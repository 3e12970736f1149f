"""Installs other frameworks, each in a folder of its own, and runs our tests against them.

    python -m tools.frameworks [NAME ...] [-- PYTEST_ARGUMENT ...]

Their requirements conflict, so no one environment holds them. All use this environment's torch,
which is the one that flashloss was built for. Use Python 3.12, the only one that all of them take.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Framework(NamedTuple):
    tests: str
    packages: list[str]


FRAMEWORKS = {
    "axolotl": Framework("test_axolotl.py", ["axolotl==0.21.0"]),
    "deepspeed": Framework("test_trainer_zero3.py", ["deepspeed==0.20.4"]),
    "deepspeed-trl": Framework("test_trl_zero3.py", ["deepspeed==0.19.6"]),
    "litgpt": Framework("test_litgpt.py", ["litgpt==0.5.13", "transformers"]),
    "llamafactory": Framework(
        "test_llamafactory.py", ["llamafactory==0.9.5", "torchaudio==2.11.0", "kernels<0.13"]
    ),
    "megatron": Framework("test_megatron.py", ["megatron-core==0.21.0"]),
    "ms-swift": Framework("test_swift.py", ["ms-swift==4.6.0", "msgspec"]),
    "openrlhf": Framework("test_openrlhf.py", ["openrlhf==0.11.2", "numpy<2.4", "kernels<0.16"]),
    "sentence-transformers": Framework(
        "test_sentence_transformers.py", ["sentence-transformers==6.3.0"]
    ),
    "torchaudio": Framework("test_torchaudio.py", ["torchaudio==2.11.0"]),
    "torchtitan": Framework("test_torchtitan.py", ["torchtitan==0.4.0", "transformers"]),
    "trl-0.24": Framework(
        "test_trl_releases.py", ["trl==0.24.0", "transformers<5", "peft", "kernels<0.10"]
    ),
    "trl-1.14": Framework("test_trl_releases.py", ["trl==1.14.2"]),
    "trl-1.15": Framework("test_trl_releases.py", ["trl==1.15.0", "numpy<2.4"]),
    "verl": Framework(
        "test_verl.py", ["verl==0.9.1", "flash-attn==2.8.3", "numpy<2.4", "kernels<0.13"]
    ),
}

# These are torch, or are built for one release of it.
LEFT_OUT = ("torch", "triton", "torchvision", "xformers", "nvidia-cudnn-frontend")


# flash-attn then installs its Python code alone, and neither fetches nor compiles its attention.
INSTALLING = {"FLASH_ATTENTION_FORCE_BUILD": "TRUE", "FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
TESTING = {
    "FLASHLOSS_TEST_FRAMEWORK": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "AXOLOTL_DO_NOT_TRACK": "1",
}


def install(framework: Framework, folder: Path) -> None:
    stamp = folder / "installed.txt"
    if stamp.is_file() and stamp.read_text() == repr(framework):
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    left_out = folder / "left-out.txt"
    left_out.write_text("\n".join(LEFT_OUT))
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    place = ["--target", str(folder), "--excludes", str(left_out)]
    packages = ["--no-build-isolation-package", "flash-attn", *framework.packages]
    subprocess.run([*uv, *place, *packages], env=os.environ | INSTALLING, check=True)
    stamp.write_text(repr(framework))


def passes(framework: Framework, folder: Path, arguments: list[str]) -> bool:
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | TESTING | {"PYTHONPATH": path}
    command = [sys.executable, "-m", "pytest", "-rfEs", f"test/frameworks/{framework.tests}"]
    status = subprocess.run([*command, *arguments], cwd=ROOT, env=environment).returncode
    return status in (0, 5)  # The second means that the module has skipped itself, and said why.


def main() -> None:
    words = [*sys.argv[1:], "--"]
    ours, for_pytest = words[: words.index("--")], words[words.index("--") + 1 : -1]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FRAMEWORKS))
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "frameworks")
    options = parser.parse_args(ours)
    if unknown := set(options.names) - set(FRAMEWORKS):
        parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(FRAMEWORKS)}")

    failed = []
    for name in options.names or FRAMEWORKS:
        # Under another name, dill would take the libraries for scripts, and pickle their code.
        folder = options.folder.resolve() / name / "site-packages"
        install(FRAMEWORKS[name], folder)
        if not passes(FRAMEWORKS[name], folder, for_pytest):
            failed.append(name)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
