"""Imports and includes run one way between folders."""

import ast
import graphlib
import importlib.util
import re
from collections import defaultdict
from pathlib import Path

import pytest

from _flashloss_autoload import INTEGRATIONS

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "flashloss"
KERNELS, TORCH = ROOT / "native" / "kernels", ROOT / "native" / "torch"


def file_of(module):
    path = PACKAGE.parent.joinpath(*module.split("."))
    return next((f for f in (path / "__init__.py", path.with_suffix(".py")) if f.is_file()), None)


def imports_in(source, package):
    """The package's files that `source` imports, within functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            choices = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            choices = [[f"{base}.{alias.name}", base] for alias in node.names]
        else:
            continue
        for modules in choices:
            if modules[-1].partition(".")[0] == "flashloss":
                yield next(filter(None, map(file_of, modules)))


def imports():
    for file in PACKAGE.rglob("*.py"):
        package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
        yield from ((file, used) for used in imports_in(file.read_text(), package))


def includes():
    sources = [f for f in (ROOT / "native").rglob("*") if f.suffix in (".h", ".cuh", ".cpp", ".cu")]
    for file in sources:
        for name in re.findall(r'^\s*#\s*include\s+"(.+?)"', file.read_text(), re.MULTILINE):
            if not name.startswith("generated/"):
                found = [f / name for f in (file.parent, KERNELS, TORCH) if (f / name).is_file()]
                assert found, f"{file} includes {name}, which is under no include root"
                yield file, found[0].resolve()


def circle_in(uses):
    """A circle between the files and subfolders of any one folder, or None.

    A subfolder stands for all that it holds, however deep.
    """
    graph = defaultdict(set)
    for user, used in uses:
        pairs = zip(user.parts, used.parts, strict=False)
        if depth := next((n for n, (ours, theirs) in enumerate(pairs, 1) if ours != theirs), None):
            graph[Path(*user.parts[:depth])].add(Path(*used.parts[:depth]))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " <- ".join(map(str, error.args[1]))
    return None


@pytest.mark.parametrize("uses", [imports, includes])
def test_there_is_no_circle(uses):
    found = list(uses())
    assert len(found) > 100
    assert circle_in(found) is None


def test_a_circle_between_folders_is_found_though_their_files_form_none():
    uses = [(Path("a/x/1.h"), Path("b/1.h")), (Path("b/2.h"), Path("a/y/2.h"))]
    assert circle_in(uses[:1]) is None
    assert circle_in(uses) in ("a <- b <- a", "b <- a <- b")


def test_an_import_within_a_function_is_seen():
    source = "def lazy():\n    from .. import nn\n    from ..nn import L1Loss\n    import flashloss"
    expected = [PACKAGE / "nn.py", PACKAGE / "nn.py", PACKAGE / "__init__.py"]
    assert list(imports_in(source, "flashloss._torch")) == expected


def test_the_kernels_include_nothing_of_the_torch_layer():
    of_kernels = [(user, used) for user, used in includes() if user.is_relative_to(KERNELS)]
    assert of_kernels
    assert [(user, used) for user, used in of_kernels if used.is_relative_to(TORCH)] == []


def test_the_table_of_integrations_names_each_module():
    import flashloss

    modules = {file.stem for file in (PACKAGE / "integrations").glob("[!_]*.py")}
    assert {*INTEGRATIONS} == {*flashloss.integrations.__all__}
    assert modules - {*INTEGRATIONS} == {"axolotl", "megatron", "torchtitan"}  # on public hooks
    assert modules - {"axolotl"} <= flashloss.stats().keys()
