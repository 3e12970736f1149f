"""The build's choices, the checks at import, and FLASHLOSS_ENABLE."""

import dataclasses
import importlib.metadata
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch

import _flashloss_autoload
from flashloss import _library
from tools.build_support import cuda, requirements

ROOT = Path(__file__).parent.parent


def test_build_info_describes_this_installation():
    info = _library.build_info()
    assert info.version == importlib.metadata.version("flashloss")
    assert info.torch_version == torch.__version__
    assert info.cpu_capabilities[0] == "DEFAULT"
    assert info.cuda_version in (None, torch.version.cuda)
    has_cuda = any(path.endswith("libflashloss_cuda.so") for path in torch.ops.loaded_libraries)
    assert has_cuda == bool(info.cuda_version) == bool(info.cuda_architectures)


def test_package_is_marked_as_typed():
    assert (files("flashloss") / "py.typed").is_file()


def import_error_with_package_at(folder, monkeypatch):
    monkeypatch.setattr("importlib.resources.files", lambda package: folder)
    with pytest.raises(ImportError) as error:
        runpy.run_path(_library.__file__)
    message = str(error.value)
    assert "pip install" in message and "\n" not in message
    return message


def test_missing_build_is_one_line_with_the_cure(tmp_path, monkeypatch):
    assert "no compiled libraries" in import_error_with_package_at(tmp_path, monkeypatch)


def test_other_torch_is_one_line_with_the_cure(tmp_path, monkeypatch):
    stale = dataclasses.replace(_library.build_info(), torch_version="2.10.0+cu128")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/build_info.json").write_text(json.dumps(dataclasses.asdict(stale)))
    message = import_error_with_package_at(tmp_path, monkeypatch)
    assert f"built for torch 2.10.0+cu128, but torch {torch.__version__} is installed" in message


def run_python(script, setting):
    env = os.environ | {"FLASHLOSS_ENABLE": setting}
    return subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()


@pytest.mark.parametrize(
    ("first_import", "setting", "devices"),
    [
        ("torch", "1", {"cuda"}),
        ("torch", "cpu", {"cpu"}),
        ("flashloss", "cuda", {"cuda"}),
        ("flashloss", "cuda,cpu", {"cuda", "cpu"}),
    ],
)
def test_environment_variable_enables_the_override(first_import, setting, devices):
    script = f"""
import {first_import}
import torch
torch.nn.functional.cross_entropy(torch.randn(2, 3), torch.tensor([0, 2]))
import flashloss
print(flashloss.stats().get("cross_entropy_loss", {{}}).get("fused", 0))
print(*filter(flashloss.is_enabled, ["cuda", "cpu"]))
"""
    fused, *enabled = run_python(script, setting)
    assert set(enabled) == devices
    assert int(fused) == ("cpu" in devices)


@pytest.mark.parametrize("setting", ["", "0"])
def test_torch_leaves_flashloss_alone_unless_asked(setting):
    script = "import sys, torch; print(*(name for name in sys.modules if 'flashloss' in name))"
    assert run_python(script, setting) == ["_flashloss_autoload"]


def test_unknown_environment_setting_is_named(monkeypatch):
    monkeypatch.setenv("FLASHLOSS_ENABLE", "cpu,gpu")
    with pytest.raises(ValueError, match="FLASHLOSS_ENABLE is 'cpu,gpu'"):
        _flashloss_autoload.enable_from_environment()


@pytest.mark.parametrize(
    ("arch_list", "for_cmake"),
    [
        ("9.0", ["90-real"]),
        ("8.0;9.0a", ["80-real", "90a-real"]),
        ("7.5 8.6 12.0+PTX", ["86-real", "120-real", "120-virtual"]),
        ("compute_80", ["80-virtual"]),
        ("9.0 sm_90", ["90-real"]),
    ],
)
def test_architectures(arch_list, for_cmake):
    names = cuda.parse_architectures(arch_list)
    assert [cuda.cmake_architecture(name) for name in names] == for_cmake


@pytest.mark.parametrize(("arch_list", "cause"), [("9.0 Hoper", "'Hoper'"), ("7.5", "or newer")])
def test_bad_architectures_are_named(arch_list, cause):
    with pytest.raises(SystemExit, match=cause):
        cuda.parse_architectures(arch_list)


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
