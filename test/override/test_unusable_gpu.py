"""The integrations on a GPU that the build has no code for."""

# ruff: noqa: F401, F811  (fixtures are imported, and then named as arguments)
import pytest
import torch

import flashloss
from compiling import no_kernels
from flashloss._runtime.devices import device_obstacle
from language_models import compare_step, fused_copy, make_batch, make_model


def test_devices_of_this_build_have_no_obstacle(device):
    assert device_obstacle(torch.empty(0, device=device).device) is None


@pytest.mark.parametrize("is_compiled", [False, True])
def test_fused_model_runs_as_stock(no_kernels, is_compiled):
    torch.compiler.reset()
    stock = make_model()
    stock.model.layers = stock.model.layers[:0]  # They take long to compile.
    model = fused_copy(stock)
    run = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    flashloss.reset_stats()
    with pytest.warns(UserWarning, match=no_kernels):
        ours, theirs = compare_step(model, stock, make_batch(), run=run)
    assert torch.equal(ours.logits, theirs.logits)
    for route in ("fuse_head", "transformers"):
        assert flashloss.stats()[route] == {"fused": 0, "fallbacks": {no_kernels: 1}}


def test_trl_keeps_its_own_head(no_kernels):
    utils = pytest.importorskip("trl.trainer.utils")
    request = torch.randn(3, 4), torch.randn(5, 4), None, torch.arange(3), 1.0, 8
    expected = utils._ChunkedLogProbFunction.apply(*request)[0]
    flashloss.reset_stats()
    flashloss.integrations.trl.enable()
    try:
        assert torch.equal(utils._ChunkedLogProbFunction.apply(*request)[0], expected)
    finally:
        flashloss.integrations.trl.disable()
    assert flashloss.stats()["trl"] == {"fused": 0, "fallbacks": {no_kernels: 1}}
