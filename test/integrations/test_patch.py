"""A library is patched when the program imports it, and never imported for that."""

import importlib
import subprocess
import sys

import pytest

import flashloss
from flashloss.integrations._patch import HasMoved, Patch


def double(module):
    if not hasattr(module, "value"):
        raise HasMoved("it has no value")
    original = module.value
    module.value = 2 * original
    return lambda: setattr(module, "value", original)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A patch, and a function that installs a made-up library under the name "trl"."""

    def install(source, module="inner"):
        (tmp_path / "trl").mkdir()
        (tmp_path / "trl/__init__.py").write_text("__version__ = '9.9'")
        (tmp_path / f"trl/{module}.py").write_text(source)
        importlib.invalidate_caches()

    patch = Patch("trl", "trl.inner", double)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "the_patch", patch)
    real = sys.modules.pop("trl", None)
    flashloss.reset_stats()
    yield patch, install
    patch.disable()
    for name in ("trl", "trl.inner"):
        sys.modules.pop(name, None)
    if real is not None:
        sys.modules["trl"] = real


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_patch_is_applied_once_and_undone(library, when):
    patch, install = library
    install("import the_patch; the_patch.enable()\n" * (when == "during") + "value = 3")
    if when == "before":
        patch.enable(), patch.disable(), patch.enable()
        assert "trl" not in sys.modules
    module = importlib.import_module("trl.inner")
    if when == "after":
        patch.enable()
    assert module.value == 6
    patch.enable()
    assert module.value == 6
    patch.disable()
    assert module.value == 3


def test_patch_that_is_disabled_before_the_import_does_nothing(library):
    patch, install = library
    install("value = 3")
    patch.enable(), patch.disable()
    assert importlib.import_module("trl.inner").value == 3


def test_failed_import_is_patched_when_it_is_tried_again(library, monkeypatch):
    patch, install = library
    install("import a_dependency\nvalue = 3")
    patch.enable()
    with pytest.raises(ImportError, match="a_dependency"):
        importlib.import_module("trl.inner")
    monkeypatch.setitem(sys.modules, "a_dependency", sys)
    assert importlib.import_module("trl.inner").value == 6


@pytest.mark.parametrize("module, difference", [("inner", "no value"), ("moved", "no module")])
def test_library_that_has_changed_warns_once_with_its_version(library, module, difference):
    patch, install = library
    install("other = 3", module)
    patch.enable()
    with pytest.warns(UserWarning, match=f"trl 9.9 is not supported.*{difference}") as caught:
        importlib.import_module("trl.inner" if module == "inner" else "trl")
    assert len(caught) == 1
    assert flashloss.stats()["trl"] == {"fused": 0, "fallbacks": {"trl 9.9 is not supported": 1}}


def test_real_libraries_are_patched_when_they_are_imported():
    pytest.importorskip("trl")
    program = """
import sys
from flashloss.integrations import transformers, trl
transformers.enable(), trl.enable()
assert not {"transformers", "trl", "torch._dynamo"} & set(sys.modules)
from trl.trainer import utils
assert utils.PreTrainedModel.loss_function.fget.__module__ == transformers.__name__
assert utils._ChunkedLogProbFunction.apply.__module__.startswith("flashloss")
"""
    subprocess.run([sys.executable, "-W", "error:trl", "-c", program], check=True)
