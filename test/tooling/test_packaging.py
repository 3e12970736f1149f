"""The checks at import, and FLASHLOSS_ENABLE."""

import dataclasses
import importlib.metadata
import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib.resources import files

import pytest
import torch

import _flashloss_autoload
from flashloss._runtime import library as _library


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


def test_library_of_another_build_of_torch_is_one_line_with_the_cure(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    shutil.copy(files("flashloss") / "lib/build_info.json", tmp_path / "lib")
    (tmp_path / "lib/libflashloss_cpu.so").write_text("no library")
    assert "does not load into this torch" in import_error_with_package_at(tmp_path, monkeypatch)


def test_stale_build_leaves_torch_working_with_one_warning(tmp_path):
    shutil.copytree(files("flashloss"), tmp_path / "flashloss", ignore=lambda *_: ["lib"])
    stale = dataclasses.replace(_library.build_info(), torch_version="2.10.0")
    (tmp_path / "flashloss/lib").mkdir()
    (tmp_path / "flashloss/lib/build_info.json").write_text(json.dumps(dataclasses.asdict(stale)))
    result = subprocess.run(
        [sys.executable, "-c", "import torch; print(torch.ones(2).sum().item())"],
        cwd=tmp_path,
        env=os.environ | {"FLASHLOSS_ENABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.stdout == "2.0\n", result.stderr
    assert result.stderr.count("built for torch 2.10.0") == 1 and "pip install" in result.stderr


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


def test_all_switches_on_the_integrations_without_importing_their_libraries():
    script = """
import sys, torch, flashloss
from flashloss.integrations import transformers, trl
print(flashloss.is_enabled("cuda"), transformers._PATCH.is_enabled, trl._PATCHES[0].is_enabled)
print(flashloss.is_enabled("cpu"), "transformers" in sys.modules, "trl" in sys.modules)
"""
    assert run_python(script, "all") == ["True"] * 3 + ["False"] * 3


def report_of(script, **variables):
    command = [sys.executable, "-c", script]
    env = os.environ | {"FLASHLOSS_REPORT": "1"} | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr


def test_report_says_what_was_served_and_why_the_rest_was_not():
    script = """
import torch, torch.nn.functional as F
logits, target = torch.randn(2, 3), torch.tensor([0, 2])
for _ in range(2):
    F.cross_entropy(logits, target)
try:
    F.cross_entropy(logits, target, label_smoothing=2.0)
except RuntimeError:
    pass
"""
    assert report_of(script, FLASHLOSS_ENABLE="cpu", RANK="3").splitlines() == [
        "flashloss report (-c, rank 3)",
        "  cross_entropy_loss: 2 served, 1 left to stock",
        "    1: invalid option",
    ]


def test_report_says_once_that_the_override_is_off():
    child = "import _flashloss_autoload as hook; hook.enable_from_environment()"
    script = f"{child}; import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert report_of(script).count("FLASHLOSS_ENABLE=all turns it on") == 1


def test_unknown_environment_setting_is_named(monkeypatch):
    monkeypatch.setenv("FLASHLOSS_ENABLE", "cpu,gpu")
    with pytest.raises(ValueError, match="FLASHLOSS_ENABLE is 'cpu,gpu'"):
        _flashloss_autoload.enable_from_environment()
