"""The build's choices: architectures, compiler, the torch to compile against, and the cache."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

from tools.build_support import cache, cuda, requirements, toolchain
from tools.build_support.architectures import choose_architectures, nvcc_flags
from tools.build_support.settings import is_on

ROOT = Path(__file__).parents[2]
CUDA_12_4 = {75, 80, 86, 87, 89, 90}
CUDA_12_8 = CUDA_12_4 | {100, 101, 120}
CUDA_13 = CUDA_12_4 | {100, 103, 110, 120, 121}


@pytest.mark.parametrize(
    ("arch_list", "known", "present", "expected"),
    [
        ("9.0", CUDA_13, {80}, "sm_90"),
        ("8.0;9.0a", CUDA_13, set(), "sm_80 sm_90a"),
        ("7.5 8.6 12.0+PTX", CUDA_13, set(), "sm_86 sm_120 compute_120"),
        ("compute_80", CUDA_13, set(), "compute_80"),
        ("9.0 sm_90", CUDA_13, set(), "sm_90"),
        ("10.0f", CUDA_13, set(), "sm_100f"),
        ("Turing;Hopper", CUDA_13, set(), "sm_90 compute_90"),
        ("Ampere+Tegra+PTX", CUDA_13, set(), "sm_87 compute_87"),
        ("Blackwell", CUDA_12_8, set(), "sm_100 sm_120 compute_120"),
        ("Blackwell+Tegra", CUDA_13, set(), "sm_110"),
        ("", CUDA_13, set(), "sm_80 sm_90 compute_90 sm_100 sm_120"),
        ("", CUDA_12_4, set(), "sm_80 sm_90 compute_90"),
        ("native", CUDA_13, {86, 120}, "sm_86 sm_120 compute_120"),
        ("", CUDA_13, {75, 90}, "sm_90 compute_90"),
        ("", CUDA_12_4, {120}, "sm_90 compute_90"),
    ],
)
def test_architectures(arch_list, known, present, expected):
    names = choose_architectures(arch_list, known, lambda: present)
    assert " ".join(names) == expected


@pytest.mark.parametrize(
    ("names", "sources"),
    [
        ("sm_80 sm_90 compute_90 sm_100 sm_120", "80 90 90 90 90"),
        ("sm_80 compute_80 sm_86 sm_90 sm_120", "80 80 80 90 120"),
        ("compute_90 sm_90a sm_100f sm_120 compute_120", "90 90a 100f 120 120"),
    ],
)
def test_machine_code_shares_ptx_only_with_the_same_paths(names, sources):
    pairs = zip(sources.split(), names.split(), strict=True)
    assert nvcc_flags(names.split()) == [f"-gencode=arch=compute_{s},code={n}" for s, n in pairs]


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


@pytest.mark.parametrize(("value", "meaning"), [("", True), ("On", True), (' "0"\r', False)])
def test_switches_are_read_as_people_type_them(value, meaning):
    assert is_on("FLASHLOSS_CACHE", value) is meaning


def test_unknown_switch_is_named():
    with pytest.raises(SystemExit, match="FLASHLOSS_CACHE is '/scratch'"):
        is_on("FLASHLOSS_CACHE", "/scratch")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def major():
    return (torch.version.cuda or "13").partition(".")[0]


@pytest.fixture
def nvcc(major):
    try:
        return cuda.find_nvcc(major)
    except cuda.NoNvcc:
        pytest.skip("needs nvcc")


def test_nvcc_that_fails_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACXX", script(tmp_path / "nvcc", "exit 3"))
    working = script(tmp_path / "toolkit/bin/nvcc", "exit 0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    assert cuda.find_nvcc("99") == working


def test_without_a_working_nvcc_each_fault_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDACXX", script(tmp_path / "nvcc", "exit 3"))
    # NVIDIA's nvcc wheel comes without these headers.
    fault = "fatal error: cuda/ptx: No such file or directory"
    lone = script(tmp_path / "nvidia/cu99/bin/nvcc", f"echo 'probe.cu:9: {fault}' >&2; exit 1")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit) as error:
        toolchain.required_nvcc("99.0")
    assert f"{tmp_path}/nvcc: exit status 3\n{lone}: {fault}\n" in str(error.value)


@pytest.mark.parametrize(("release", "cause"), [((12, 4), "older than 12.5"), ((11, 8), "major")])
def test_old_nvcc_fails_the_test_compilation(tmp_path, release, cause):
    version = "-D__CUDACC_VER_MAJOR__={} -D__CUDACC_VER_MINOR__={}".format(*release)
    preprocess = f"gcc -E -x c++ {version} -DTORCH_CUDA=12 {ROOT}/tools/build_support/probe.cu"
    assert cause in cuda._fault_of(script(tmp_path / "nvcc", preprocess), "12")


def test_nvcc_compiles_beside_the_rsqrt_of_a_new_glibc(tmp_path, monkeypatch, nvcc, major):
    (tmp_path / "bits").mkdir()
    (tmp_path / "bits/mathcalls.h").write_text(
        "#include_next <bits/mathcalls.h>\n__MATHCALL (rsqrt,, (_Mdouble_ __x));\n"
    )
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(tmp_path))
    assert cuda.find_nvcc(major) == nvcc


@pytest.mark.parametrize(
    "variables",
    [{"CC": "gcc-old"}, {"CXX": "gcc-old"}, {"CC": "env gcc-old -pthread", "CXX": "g++"}],
)
def test_nvcc_gets_the_host_compiler_that_the_user_names(tmp_path, monkeypatch, variables):
    compiler = script(tmp_path / "gcc-old", "")
    picky = script(tmp_path / "nvcc", f'[ "$1" = "-ccbin={compiler}" ]')
    monkeypatch.setattr(os, "environ", {"PATH": f"{tmp_path}:{os.defpath}"} | variables)
    assert cuda.find_nvcc("99") == picky


def test_missing_host_compiler_is_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CC": "gcc-0"})
    with pytest.raises(SystemExit, match="CC is 'gcc-0'"):
        cuda.host_compiler()


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_other_systems_are_refused_at_once(monkeypatch, system):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.delitem(sys.modules, "tools.build_support.user_torch")
    with pytest.raises(SystemExit, match=f"only on Linux, and this system is {system}"):
        runpy.run_module("tools.build_support.user_torch")


def test_rocm_gets_the_cpu_half_and_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setenv("FLASHLOSS_CACHE", "0")
    monkeypatch.setattr(sys, "argv", ["toolchain", "--version=1", f"--output={tmp_path}"])
    toolchain.main()
    assert json.loads((tmp_path / "build_info.json").read_text())["cuda_version"] is None
    flashloss = pytest.importorskip("flashloss")
    with pytest.warns(UserWarning, match="ROCm, so flashloss serves only the CPU"):
        flashloss.enable()


def test_install_page_starts_with_a_pinned_torch_in_a_command_of_its_own():
    commands = (ROOT / "docs/install.md").read_text().split("```")[1]
    assert re.search(r"^pip install torch==[\d.]+ +#.*\npip install \. ", commands, re.MULTILINE)


@pytest.fixture
def pretend_torch(monkeypatch):
    def pretend(version, cuda_version):
        monkeypatch.setattr(requirements.user_torch, "expose", lambda: True)
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        monkeypatch.setattr(torch.version, "cuda", cuda_version)

    return pretend


@pytest.mark.parametrize(
    ("cuda_version", "setting", "needs"),
    [
        ("99.0", "", [f"{requirements.PIP_NVCC}==99.0.*"]),
        ("99.2", "", [f"{requirements.PIP_NVCC}==99.0.*"]),
        ("99.2", "0", []),
        ("12.8", "", []),
        (None, "", []),
    ],
)
def test_nvcc_comes_from_pip_only_if_needed(
    pretend_torch, monkeypatch, cuda_version, setting, needs
):
    pretend_torch("2.12.1", cuda_version)
    monkeypatch.setenv("FLASHLOSS_CUDA", setting)
    assert requirements.get_requires_for_dynamic_metadata({}) == needs


def test_first_install_takes_the_nvcc_that_a_second_would(tmp_path, monkeypatch):
    monkeypatch.setattr(requirements.user_torch, "expose", lambda: False)
    monkeypatch.setenv("CUDACXX", script(tmp_path / "nvcc", "exit 0"))
    assert requirements.PIP_NVCC not in requirements.get_requires_for_dynamic_metadata({})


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


# ---- An install compiles only what no earlier one has, and never takes a wrong object instead

# Counts its runs, and copies the source to the output. A source can tell it what else to do.
COMPILER = 'echo >> ../runs; cat source/unit > unit.o; . "$PWD/source/unit"'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Compiles a source in a new folder, and says whether the compiler ran."""
    runs = tmp_path / "runs"

    def run(text="true", flag="-O2", tools="gcc 12", folder=tmp_path / "cache", status=0):
        checkout = tmp_path / f"checkout{len(list(tmp_path.iterdir()))}"
        (checkout / "source").mkdir(parents=True)
        (checkout / "source/unit").write_text(text)
        monkeypatch.chdir(checkout)
        runs.write_text("")
        command = [
            "/bin/sh",
            "-c",
            COMPILER,
            flag,
            f"-I{checkout}",
            "-MF",
            "unit.d",
            "-o",
            "unit.o",
        ]
        assert cache.compile_once(command, folder, tools, [checkout / "source"]) == status
        assert (checkout / "unit.o").read_text() == text
        return bool(runs.read_text())

    return run


def test_another_checkout_reuses_the_object(install):
    assert install() and not install()


@pytest.mark.parametrize("change", [{"text": "true 2"}, {"flag": "-O3"}, {"tools": "gcc 13"}])
def test_any_change_compiles_again(install, change):
    assert install() and install(**change)
    assert not install() and not install(**change)


@pytest.mark.parametrize(
    "damage",
    [lambda own, other: b"", lambda own, other: own[:-1] + b"?", lambda own, other: other],
    ids=["emptied", "altered", "another entry's"],
)
def test_damaged_entry_is_replaced(install, tmp_path, damage):
    install("true 2")
    (other,) = (tmp_path / "cache").iterdir()
    install()
    (own,) = set((tmp_path / "cache").iterdir()) - {other}
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert install() and not install()


@pytest.mark.parametrize(
    "case",
    [{"text": "false", "status": 1}, {"text": "touch source/edited"}, {"flag": "-march=native"}],
    ids=["failed", "edited meanwhile", "for this machine alone"],
)
def test_doubtful_object_is_not_kept(install, case):
    assert install(**case) and install(**case)


def test_cache_that_cannot_be_written_is_no_obstacle(install):
    assert install(folder=Path(os.devnull, "cache"))


def test_full_cache_drops_what_has_been_unused_for_longest(install, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 100)  # Two entries fit.
    install("true 1"), install("true 2")
    for entry in (tmp_path / "cache").iterdir():
        os.utime(entry, (0, 0))
    assert not install("true 1") and install("true 3")
    assert not install("true 1") and install("true 2")


@pytest.mark.parametrize(("name", "value"), [("FLASHLOSS_CACHE", "0"), ("HOME", "nowhere")])
def test_cache_is_off_on_request_or_without_a_home(monkeypatch, name, value):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(name, value)
    assert toolchain.cache_variables(None) == {}


def test_torchs_of_one_version_differ_by_their_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    monkeypatch.setattr(toolchain, "TORCH_ROOT", tmp_path)
    (tmp_path / "include").mkdir()
    before = toolchain.cache_variables(None)
    (tmp_path / "include/Tensor.h").write_text("struct Tensor;")
    after = toolchain.cache_variables(None)
    assert before["TORCH_DIGEST"] != after["TORCH_DIGEST"] and before["TOOLS"] == after["TOOLS"]
    (tmp_path / "include/ATen").symlink_to(ROOT / "examples")
    linked = toolchain.cache_variables(None)
    monkeypatch.setattr(torch, "__version__", "2.11.99")
    keys = [each["TORCH_DIGEST"] for each in (after, linked, toolchain.cache_variables(None))]
    assert keys[0] != keys[1] != keys[2]


@pytest.mark.skipif(not all(map(shutil.which, ["cmake", "ninja"])), reason="needs cmake and ninja")
def test_plan_of_an_install_is_the_same_in_any_folder(tmp_path):
    plans = [planned_compilations(tmp_path / name) for name in ("checkout", "clone")]
    assert len({tuple(re.findall(r"--tools (\w+)", "".join(plan))) for plan in plans}) == 1
    assert plans[0] and all("cache.py" in line for line in plans[0])

    kernels = [line for line in plans[0] if " -x cu " in line]
    assert bool(kernels) == bool(torch.version.cuda)
    for folder in (str(toolchain.TORCH_ROOT), "native/torch"):
        assert not any(folder in line for line in kernels)

    build = tmp_path / "clone/build"
    assert "pool compilers\n  depth = 2" in (build / "CMakeFiles/rules.ninja").read_text()
    assert (build / "build.ninja").read_text().count("pool = compilers") == len(plans[1])


def planned_compilations(checkout):
    """What CMake would run under pip with MAX_JOBS=2, in a new copy of the source."""
    for name in ("native", "tools"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("CMakeLists.txt", "pyproject.toml", "codegen.yaml"):
        shutil.copy(ROOT / name, checkout)
    variables = {"XDG_CACHE_HOME": str(checkout), "MAX_JOBS": "2"}
    variables |= {name: os.environ[name] for name in ("PATH", "CUDA_HOME") if name in os.environ}
    command = ["cmake", "-GNinja", "-Bbuild", "-DSKBUILD=2", "-DTORCH_CUDA_ARCH_LIST=9.0"]
    command.append(f"-DPython_EXECUTABLE={sys.executable}")
    result = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
    if "needs a working nvcc" in result.stderr:
        pytest.skip("needs nvcc")
    assert result.returncode == 0, result.stderr
    plan = subprocess.check_output(["ninja", "-C", checkout / "build", "-t", "commands"], text=True)
    return [line for line in plan.splitlines() if " -c " in line]
