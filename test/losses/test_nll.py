"""Negative log likelihood, directly and through the override."""

from math import inf, nan

import pytest
import torch

import flashloss
import reference
from comparison import assert_close, assert_value
from problems import (
    LAYOUTS,
    dtype_name,
    every_dtype,
    every_reduction,
    labels_for,
    lay_out,
    normal,
    uniform,
)
from routes import check, check_values

# The backward zeroes pieces of 16 KiB, or of 32 classes: rows are shorter and longer than both.
SHAPES = [(5,), (1, 1), (3001, 7), (5, 20001), (3, 70, 9), (2, 33, 17, 19), (2, 3, 4, 5, 6)]


@every_dtype
@every_reduction
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(device, dtype, reduction, shape):
    x = normal(shape, dtype, device)
    check("nll_loss", x, labels_for(x), reduction=reduction)
    weight = uniform(shape[min(1, len(shape) - 1)], dtype, device)
    check("nll_loss", x, labels_for(x), weight=weight, reduction=reduction)


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
@pytest.mark.parametrize("shape", [(67, 45), (3, 45, 5, 6)], ids=str)
@every_reduction
def test_views_of_every_argument(device, layout, shape, reduction):
    x = normal(shape, torch.bfloat16, device)
    x, target, weight = (
        lay_out(tensor, layout) for tensor in (x, labels_for(x), uniform(45, x.dtype, device))
    )
    options = {"weight": weight, "reduction": reduction}
    check("nll_loss", x, target, upstream_layout="strided", **options)
    check("nll_loss", x, target, upstream=3.0, **options)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=dtype_name)
@pytest.mark.parametrize("ignore_index", [0, 255])
def test_target_types_and_ignore_index(device, dtype, ignore_index):
    x = normal((300, 200), torch.float32, device)
    target = labels_for(x, ignore_index=ignore_index).to(dtype)
    routes = ["direct"] if dtype == torch.int32 else None
    check("nll_loss", x, target, routes=routes, ignore_index=ignore_index)


@every_dtype
def test_more_samples_than_threads(device, dtype):
    x = normal((600_001 if device == "cuda" else 70_001, 3), dtype, device).abs_().neg_()
    check("nll_loss", x, labels_for(x), upstream=1024.0, weight=uniform(3, dtype, device))


@pytest.mark.parametrize(("reduction", "loss"), [("mean", nan), ("sum", 0), ("none", 0)])
@pytest.mark.parametrize("shape", [(0, 3), (4, 3), (0, 3, 2, 2), (2, 3, 2, 2)], ids=str)
def test_nothing_kept(device, shape, reduction, loss):
    x = torch.full(shape, nan, device=device)
    target = labels_for(x).fill_(-100)
    check_values("nll_loss", x, target, {"loss": loss, "grad_input": 0}, reduction=reduction)


@every_dtype
def test_only_the_targets_are_read(device, dtype):
    x = torch.tensor([[nan, -2], [nan, nan], [-inf, 0], [0, -inf], [0, nan]], device=device).to(
        dtype
    )
    target = torch.tensor([1, -100, 0, 1, 1], device=device)
    options = {"weight": x.new_tensor([0, 2]), "reduction": "none"}
    check_values("nll_loss", x, target, {"loss": [4, 0, 0, inf, nan]}, **options)


@every_reduction
def test_total_weight_is_stocks(device, override, reduction):
    x = normal((50, 4), torch.float32, device)
    target, weight = labels_for(x), uniform(4, x.dtype, device)
    arguments = (x, target, weight, ("none", "mean", "sum").index(reduction), -100)
    loss, total_weight = torch.ops.aten.nll_loss_forward(*arguments)
    assert flashloss.stats()["nll_loss_forward"] == {"fused": 1, "fallbacks": {}}
    assert_close(loss, reference.nll_loss(x, target, {}, weight, reduction=reduction)["loss"])
    flashloss.disable()
    assert_value(total_weight, torch.ops.aten.nll_loss_forward(*arguments)[1])
