"""The build's choices: architectures, compiler, and the torch to compile against."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

from tools.build_support import cuda, requirements
from tools.build_support.architectures import choose_architectures, for_cmake

ROOT = Path(__file__).parents[2]
CUDA_12_4 = {75, 80, 86, 87, 89, 90}
CUDA_12_8 = CUDA_12_4 | {100, 101, 120}
CUDA_13 = CUDA_12_4 | {100, 103, 110, 120, 121}


@pytest.mark.parametrize(
    ("arch_list", "known", "present", "expected"),
    [
        ("9.0", CUDA_13, {80}, "90-real"),
        ("8.0;9.0a", CUDA_13, set(), "80-real 90a-real"),
        ("7.5 8.6 12.0+PTX", CUDA_13, set(), "86-real 120-real 120-virtual"),
        ("compute_80", CUDA_13, set(), "80-virtual"),
        ("9.0 sm_90", CUDA_13, set(), "90-real"),
        ("10.0f", CUDA_13, set(), "100f-real"),
        ("Turing;Hopper", CUDA_13, set(), "90-real 90-virtual"),
        ("Ampere+Tegra+PTX", CUDA_13, set(), "87-real 87-virtual"),
        ("Blackwell", CUDA_12_8, set(), "100-real 120-real 120-virtual"),
        ("Blackwell+Tegra", CUDA_13, set(), "110-real"),
        ("", CUDA_13, set(), "80-real 90-real 90-virtual 100-real 120-real"),
        ("", CUDA_12_4, set(), "80-real 90-real 90-virtual"),
        ("native", CUDA_13, {86, 120}, "86-real 120-real 120-virtual"),
        ("", CUDA_13, {75, 90}, "90-real 90-virtual"),
        ("", CUDA_12_4, {120}, "90-real 90-virtual"),
    ],
)
def test_architectures(arch_list, known, present, expected):
    names = choose_architectures(arch_list, known, lambda: present)
    assert " ".join(map(for_cmake, names)) == expected


@pytest.mark.parametrize(
    ("arch_list", "cause"),
    [
        ("9.0 Hoper", "'Hoper'"),
        ("7.5", "or newer"),
        ("", "that of this GPU"),
        ("9.0 12.0", "cannot compile for sm_120"),
    ],
)
def test_bad_architectures_are_named(arch_list, cause):
    with pytest.raises(SystemExit, match=cause):
        choose_architectures(arch_list, CUDA_12_4, lambda: {75})


def fake_nvcc(toolkit, release):
    nvcc = toolkit / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.0'\n")
    nvcc.chmod(0o755)
    return nvcc


def test_nvcc_must_have_torchs_major_version(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACXX", str(fake_nvcc(tmp_path / "older", "98.0")))
    matching = fake_nvcc(tmp_path / "matching", "99.1")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "matching"))
    assert cuda.find_nvcc("99.0") == matching
    assert cuda.find_nvcc("97.0") is None


@pytest.fixture
def pretend_torch(monkeypatch):
    def pretend(version, cuda_version):
        monkeypatch.setattr(requirements.user_torch, "expose", lambda: True)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        monkeypatch.setattr(torch.version, "cuda", cuda_version)

    return pretend


@pytest.mark.parametrize(
    ("cuda_version", "setting", "needs"),
    [("99.2", "", [f"{requirements.PIP_NVCC}==99.2.*"]), ("99.2", "0", []), (None, "", [])],
)
def test_nvcc_comes_from_pip_only_if_needed(
    pretend_torch, monkeypatch, cuda_version, setting, needs
):
    pretend_torch("2.12.1", cuda_version)
    monkeypatch.setenv("FLASHLOSS_CUDA", setting)
    assert requirements.get_requires_for_dynamic_metadata({}) == needs


def test_wheel_is_pinned_to_the_installed_torch(pretend_torch):
    pretend_torch("2.12.1+cpu", None)
    assert requirements.dynamic_metadata({}, {}) == {"dependencies": ["torch==2.12.1"]}


def test_old_torch_is_refused_rather_than_replaced(pretend_torch):
    pretend_torch("2.9.1+cu128", "12.8")
    with pytest.raises(SystemExit, match=re.escape("2.11 or newer, and 2.9.1+cu128 is installed")):
        requirements.get_requires_for_dynamic_metadata({})


@pytest.mark.skipif(shutil.which("cmake") is None, reason="needs cmake on PATH")
def test_generator_error_stops_the_build_and_is_shown(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    complaint = "entry 'nll_loss' has an unknown key, " + "and more to say, " * 8 + "on one line"
    (tmp_path / "tools/codegen/__main__.py").write_text(f"raise SystemExit({complaint!r})")
    command = [
        "cmake",
        "-B",
        "build",
        "-DFLASHLOSS_CUDA=0",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode != 0
    assert complaint in result.stderr


# ---- Isolated builds, by real installers, of a project that only reports which torch it sees

BACKEND = f"""
import sys
sys.path.append({str(ROOT)!r})
from tools.build_support import user_torch

def get_requires_for_build_wheel(settings=None):
    sys.exit(f"sees {{user_torch.expose() and __import__('torch').__version__}}")
"""


@pytest.fixture
def project(tmp_path):
    """The project, beside an environment "user" whose torch has the version "mine"."""
    (tmp_path / "backend.py").write_text(BACKEND)
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    for name in ("user", "empty"):
        venv.create(tmp_path / name, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "user"}))
    (packages / "torch.py").write_text("__version__ = 'mine'")
    (packages / "torch-2.11.0.dist-info").mkdir()
    (packages / "torch-2.11.0.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: torch\nVersion: 2.11.0\n"
    )
    return tmp_path


def errors_of(command, folder, **variables):
    inherited = {name: os.environ[name] for name in ("PATH", "HOME")}
    result = subprocess.run(
        command, cwd=folder, env=inherited | variables, capture_output=True, text=True
    )
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "active", "seen"),
    [
        ([], "user", "mine"),
        (["--python", "user/bin/python"], "empty", "mine"),
        ([], "empty", False),
    ],
)
def test_uv_builds_against_the_torch_of_its_target(project, flags, active, seen):
    uv = pytest.importorskip("uv").find_uv_bin()
    command = [uv, "pip", "install", "--offline", "--no-cache", *flags, "."]
    assert f"sees {seen}" in errors_of(command, project, VIRTUAL_ENV=str(project / active))


# Importing pip here would turn off setuptools' distutils, which Inductor needs in later tests.
@pytest.mark.skipif(not any(distributions(name="pip")), reason="needs pip")
def test_pip_builds_against_the_torch_of_its_target(project):
    command = [
        sys.executable,
        "-m",
        "pip",
        "--python=user/bin/python",
        "install",
        "--no-index",
        ".",
    ]
    assert "sees mine" in errors_of(command, project)


@pytest.mark.parametrize(
    ("variables", "outcome"),
    [({"PIP_BUILD_TRACKER": "."}, "sees mine"), ({}, "turn build isolation off")],
    ids=["pip", "unknown installer"],
)
def test_build_in_a_virtual_environment_of_its_own(project, variables, outcome):
    hook = ["empty/bin/python", "-c", "import backend; backend.get_requires_for_build_wheel()"]
    installer = ["user/bin/python", "-c", f"import subprocess; subprocess.run({hook!r})"]
    assert outcome in errors_of(installer, project, **variables)


@pytest.mark.parametrize(
    ("message", "status", "expected"),
    [
        ("ptxas info : Used 168 registers", 0, 0),
        ("error: expected a semicolon", 2, 2),
        ("ptxas info : (C7515) wgmma.mma_async instructions are serialized due to", 0, 1),
    ],
)
def test_serial_products_fail_the_build(message, status, expected):
    compiler = ["sh", "-c", f'echo "$0" >&2; exit {status}', message]
    script = ROOT / "tools/build_support/forbid_serial_products.sh"
    result = subprocess.run(["sh", script, *compiler], capture_output=True, text=True)
    assert result.returncode == expected
    assert message in result.stderr
