"""Compiled code must neither freeze flashloss's state nor outlive the build that it was made by."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import flashloss
from flashloss._runtime import library as _library
from flashloss._torch.imports import when_imported
from gemms import multiplications

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def observe():
    served = flashloss.stats()["cross_entropy_loss"]["fused"]
    return flashloss.is_enabled("cpu"), flashloss.settings()["check_targets"], served


def observe_inside_blocks():
    with flashloss.enabled("cpu"), flashloss.configure(check_targets=True):
        return observe()


ACTIONS = {
    "enable": lambda: flashloss.enable("cpu"),
    "disable": flashloss.disable,
    "configure": lambda: flashloss.configure(check_targets=True) and None,
    "reset_stats": flashloss.reset_stats,
    "stats": flashloss.stats,
    "settings": flashloss.settings,
    "is_enabled": lambda: flashloss.is_enabled("cpu"),
    "with": observe_inside_blocks,
}


@pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
def test_state_functions_act_at_each_compiled_call_or_raise(action):
    def step(x):
        return (x + 1).sum().isnan(), action()

    def history(function):
        for calls, is_on in enumerate([False, True, False, True], 1):
            flashloss.reset_stats()
            flashloss.enable("cpu")
            for _ in range(calls):
                F.cross_entropy(torch.randn(2, 3), torch.tensor([0, 1]))
            (flashloss.enable if is_on else flashloss.disable)("cpu")
            flashloss.configure(check_targets=is_on)
            yield function(torch.ones(2)), observe()

    torch.compiler.reset()
    assert list(history(torch.compile(step, backend="aot_eager"))) == list(history(step))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(step, backend="aot_eager", fullgraph=True)(torch.ones(2))


def test_caches_serve_one_build_only(monkeypatch, tmp_path, request):
    request.addfinalizer(_library.build_identity.cache_clear)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    logits, target = torch.randn(4, 5, requires_grad=True), torch.tensor([0, 1, 2, 3])

    def hits(build, function):
        monkeypatch.setattr(_library, "_OPERATORS", build.encode())
        _library.build_identity.cache_clear()
        torch.compiler.reset()
        counters.clear()
        torch.compile(function, fullgraph=True)(logits, target).backward()
        cached = counters["aot_autograd"]["autograd_cache_hit"]
        return cached + counters["inductor"]["fxgraph_cache_hit"]

    def ours(logits, target):
        return torch.ops.flashloss.cross_entropy(logits, target)

    assert [hits(build, ours) > 0 for build in ("old", "old", "new")] == [False, True, False]


@pytest.mark.parametrize("forgets_frames", [False, True], ids=["guard", "cache"])
def test_a_compiled_head_follows_the_low_memory_setting(monkeypatch, tmp_path, forgets_frames):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    input, weight = torch.randn(8, 4, requires_grad=True), torch.randn(50, 4, requires_grad=True)
    torch.compiler.reset()
    head = input, weight, torch.arange(8)
    loss = torch.compile(lambda: flashloss.linear_cross_entropy(*head, chunk_size=2))

    def gemms(low_memory):
        if forgets_frames:
            torch.compiler.reset()
        flashloss.configure(low_memory=low_memory)
        loss().backward()
        return multiplications(lambda: loss().backward()) / (8 * weight.numel())

    assert [gemms(False), gemms(True), gemms(False)] == [3, 4, 3]


def test_identity_follows_the_library_and_the_python_source(monkeypatch, tmp_path):
    identity = _library.build_identity.__wrapped__
    seen = [identity()]
    assert identity() == _library.build_identity()
    monkeypatch.setattr(_library, "_OPERATORS", b"another library")
    seen.append(identity())
    monkeypatch.setattr(_library, "__file__", str(tmp_path / "_runtime" / "library.py"))
    for source in ("one", "other"):
        (tmp_path / "_library.py").write_text(source)
        seen.append(identity())
    assert len(set(seen)) == 4


def test_actions_wait_for_an_import_and_leave_the_module_as_it_was(monkeypatch, tmp_path):
    (tmp_path / "awaited.py").write_text("finished = True")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    when_imported("awaited", lambda: seen.append(sys.modules["awaited"].finished))
    assert not seen and "awaited" not in sys.modules
    module = __import__("awaited")
    when_imported("awaited", lambda: seen.append("at once"))
    assert seen == [True, "at once"]
    assert type(module.__spec__.loader).__name__ == "SourceFileLoader"
    del sys.modules["awaited"]


def test_compiler_is_not_imported_for_us():
    script = (
        "import sys, flashloss; flashloss.enable('cpu'); flashloss.stats(); "
        "print([name for name in ('torch._dynamo', 'torch._inductor') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
