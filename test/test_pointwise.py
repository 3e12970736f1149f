"""The pointwise losses. Every test runs on each entry of `reference.POINTWISE_LOSSES`."""

import pytest
import torch

import flashloss
import reference
from comparison import assert_close
from problems import (
    LAYOUTS,
    dtype_name,
    every_dtype,
    every_narrow_dtype,
    every_reduction,
    lay_out,
    uniform,
)
from reference import POINTWISE_LOSSES
from routes import check, function_of, routes_to, through

pytestmark = pytest.mark.parametrize("loss", POINTWISE_LOSSES)


@every_dtype
@every_reduction
def test_sizes(device, loss, dtype, reduction):
    for shape in ((), (0,), (3, 0), (1,), (7,), (8,), (2049,), (4096,), (3, 11001)):
        check(loss, *POINTWISE_LOSSES[loss].problem(shape, dtype, device), reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("layout", ["contiguous", "strided"])
def test_more_work_than_the_gpu_holds_at_once(cuda, loss, dtype, layout):
    x, y = POINTWISE_LOSSES[loss].problem(9_000_001, dtype, cuda)
    check(loss, lay_out(x, layout), y, routes=["direct"])
    torch.cuda.empty_cache()


@every_dtype
@pytest.mark.parametrize("layout", ["contiguous", "strided"])
def test_hard_inputs(device, loss, dtype, layout):
    entry = POINTWISE_LOSSES[loss]
    axes = (entry.hard_inputs, (*entry.labels, 0.25))
    x, y = torch.cartesian_prod(*(torch.tensor(v, dtype=dtype, device=device) for v in axes)).T
    check(loss, lay_out(x, layout), lay_out(y, layout), upstream=1.0, reduction="none")


@every_narrow_dtype
def test_every_16_bit_input(device, loss, dtype):
    entry = POINTWISE_LOSSES[loss]
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    low, high = min(entry.hard_inputs), max(entry.hard_inputs)
    x = x[(x >= low) & (x <= high) & (x.float().abs() >= torch.finfo(torch.float32).tiny)]
    for label in entry.labels:
        check(loss, x, torch.full_like(x, label), upstream=1.0, reduction="none")


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=dtype_name)
def test_views_of_every_argument(device, loss, dtype, layout):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem((3, 5, 6, 37), dtype, device)
    weights = {name: lay_out(uniform(x.shape, dtype, device), layout) for name in entry.weights}
    check(loss, lay_out(x, layout), lay_out(y, layout))
    check(loss, lay_out(x, layout), y, reduction="none", upstream=3.0)
    check(loss, x, lay_out(y, layout), reduction="sum", **weights)
    check(loss, x, y, reduction="none", upstream_layout=layout.replace("expanded", "strided"))


@every_dtype
@every_reduction
def test_weights_broadcast(device, loss, dtype, reduction):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem((4, 5, 9), dtype, device)
    for shape in ((), (9,), (5, 1), (4, 1, 9)):
        for names in {entry.weights, entry.weights[-1:]}:
            weights = {name: uniform(shape, dtype, device) for name in names}
            check(loss, x, y, reduction=reduction, **weights)


@every_dtype
@every_reduction
def test_target_gradient(device, loss, dtype, reduction):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem((7, 33), dtype, device)
    weights = {name: uniform(33, dtype, device) for name in entry.weights}
    check(loss, x, y.requires_grad_(), routes=["direct"], reduction=reduction, **weights)


def test_target_gradient_alone(device, loss):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem((7, 33), torch.float64, device)
    expected = getattr(reference, loss)(x, y, {"loss": 1})["grad_target"]
    for route in routes_to(loss) if entry.stock_has_target_gradient else ("direct",):
        with through(route, device) as module:
            (gradient,) = torch.autograd.grad(function_of(module, loss)(x, y.requires_grad_()), y)
        assert_close(gradient, expected, route)


@pytest.mark.parametrize(
    "label_dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32],
    ids=dtype_name,
)
@every_dtype
def test_labels_of_another_type(device, loss, dtype, label_dtype):
    entry = POINTWISE_LOSSES[loss]
    x, _ = entry.problem((5, 203), dtype, device)
    labels = torch.tensor(entry.labels, device=device)[torch.randint(2, x.shape, device=device)]
    labels = labels if label_dtype.is_signed else labels.clamp(min=0)
    check(loss, x, labels.to(label_dtype), routes=["direct"])


def test_second_derivatives(device, loss):
    x, y = POINTWISE_LOSSES[loss].problem(6, torch.float64, device)
    leaves = [(0.1 + 0.8 * tensor).requires_grad_() for tensor in (x, y)]
    assert torch.autograd.gradgradcheck(function_of(flashloss, loss), leaves, fast_mode=True)
