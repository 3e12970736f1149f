"""The counters of the routes that are written in Python."""

import pytest
import torch

import flashloss
from flashloss._runtime.stats import count_fallback, count_fused


def test_routes_are_counted_apart_and_each_reason_warns_once():
    flashloss.reset_stats()
    count_fused("trl")
    with pytest.warns(UserWarning, match="too odd") as caught:
        for _ in range(3):
            count_fallback("fuse_head", "odd", "too odd")
    assert len(caught) == 1
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}
    assert flashloss.stats()["fuse_head"] == {"fused": 0, "fallbacks": {"odd": 3}}
    flashloss.reset_stats()
    assert all(entry == {"fused": 0, "fallbacks": {}} for entry in flashloss.stats().values())


def test_compiled_code_is_counted_when_traced_and_compiles_once():
    @torch.compile(backend="eager", fullgraph=True)
    def step(x):
        count_fused("transformers")
        count_fallback("transformers", "odd")
        return x + 1

    flashloss.reset_stats()
    step(torch.ones(2))
    with torch.compiler.set_stance("fail_on_recompile"):
        step(torch.ones(2))
    assert flashloss.stats()["transformers"] == {"fused": 1, "fallbacks": {"odd": 1}}
