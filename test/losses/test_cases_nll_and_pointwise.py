"""Faults that users report of NLL and the pointwise losses: each as reported, and as a kind."""

from math import exp, inf, log1p

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_close, assert_same_bits, assert_value
from problems import (
    OVERRIDDEN_POINTWISE,
    REDUCTIONS,
    every_dtype,
    every_narrow_dtype,
    labels_for,
    lay_out,
    normal,
    probabilities_for,
    uniform,
)
from routes import check, check_values, every_route, through

aten = torch.ops.aten
WITH_OUT = [loss for loss in OVERRIDDEN_POINTWISE if "out" in getattr(aten, loss).overloads()]

# Contiguous operands take the flat or the packed kernel, and strided ones the general one.
both_kernels = pytest.mark.parametrize("layout", ["contiguous", "strided"])


def pair(input, target, dtype, device, layout):
    return (lay_out(torch.tensor(v, dtype=dtype, device=device), layout) for v in (input, target))


@every_narrow_dtype
@pytest.mark.parametrize("shape", [(70000, 2), (7, 2, 100, 100)], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_nll_count_is_wide(device, dtype, shape, weighted):
    x = torch.full(shape, -0.5, dtype=dtype, device=device)
    target = torch.zeros_like(x[:, 0], dtype=torch.long)
    gradient = torch.zeros(shape, dtype=torch.float64)
    gradient[:, 0] = -1 / 70000
    weight = x.new_full((2,), 3) if weighted else None
    check_values("nll_loss", x, target, {"loss": 0.5, "grad_input": gradient}, weight=weight)


@every_narrow_dtype
@pytest.mark.parametrize("shape", [(2, 2, 64, 64), (8192, 2)], ids=str)
def test_nll_sum_is_wide(device, dtype, shape):
    x = torch.full(shape, -10, dtype=dtype, device=device)
    check_values("nll_loss", x, torch.zeros_like(x[:, 0], dtype=torch.long), {"loss": 10})


@every_narrow_dtype
@both_kernels
@pytest.mark.parametrize("loss", OVERRIDDEN_POINTWISE)
def test_pointwise_sum_and_count_are_wide(device, dtype, layout, loss):
    x, y = (lay_out(v, layout) for v in OVERRIDDEN_POINTWISE[loss].problem(140000, dtype, device))
    for result in check(loss, x, y, upstream=1024.0):
        assert result["loss"].isfinite() and result["grad_input"].any()


@every_dtype
def test_nll_backward_in_channels_last(device, dtype):
    x = normal((2, 5, 6, 7), dtype, device).contiguous(memory_format=torch.channels_last)
    for result in check("nll_loss", x, labels_for(x)):
        assert result["grad_input"].any()


@every_dtype
@both_kernels
def test_bce_keeps_its_epsilon(device, dtype, layout):
    x, y = pair([0, 1], [0, 1], dtype, device, layout)
    check_values("binary_cross_entropy", x, y, {"loss": 0, "grad_input": 0})


@every_dtype
@both_kernels
def test_bce_clamps(device, dtype, layout):
    x, y = pair([0, 1], [1, 0], dtype, device, layout)
    expected = {"loss": 100, "grad_input": [-1e12, 1e12]}
    check_values("binary_cross_entropy", x, y, expected, digits=8, reduction="none")


@every_dtype
@both_kernels
@pytest.mark.parametrize(
    ("loss", "labels", "gradient"),
    [
        ("binary_cross_entropy_with_logits", [0, 1, 1, 0], [0, 0, -1, 1]),
        ("soft_margin_loss", [-1, 1, 1, -1], [0, 0, -1, 1]),
    ],
)
def test_infinite_logits(device, dtype, layout, loss, labels, gradient):
    x, y = pair([-inf, inf, -inf, inf], labels, dtype, device, layout)
    check_values(loss, x, y, {"loss": [0, 0, inf, inf], "grad_input": gradient}, reduction="none")


@every_dtype
@both_kernels
@pytest.mark.parametrize(
    ("loss", "labels"),
    [("binary_cross_entropy_with_logits", [1, 0]), ("soft_margin_loss", [1, -1])],
)
def test_both_tails(device, dtype, layout, loss, labels):
    x, y = pair([20, -20], labels, dtype, device, layout)
    slope = 1024 / (1 + exp(20))
    expected = {"loss": log1p(exp(-20)), "grad_input": [-slope, slope]}
    check_values(loss, x, y, expected, upstream=1024.0, reduction="none")


@every_dtype
@both_kernels
@pytest.mark.parametrize("loss", ["soft_margin_loss", "binary_cross_entropy_with_logits"])
@pytest.mark.parametrize("margin", [100, 1000])
def test_no_exp_before_log(device, dtype, layout, loss, margin):
    x, y = pair([-margin] * 2, [1] * 2, dtype, device, layout)
    check_values(loss, x, y, {"loss": margin, "grad_input": -1}, reduction="none")


@both_kernels
def test_float16_squares_do_not_overflow(device, layout):
    x, y = pair([300, 0, 0, 0], [0] * 4, torch.float16, device, layout)
    check_values("mse_loss", x, y, {"loss": 22500, "grad_input": [150, 0, 0, 0]})


@every_dtype
@both_kernels
@pytest.mark.parametrize("log_target", [False, True])
def test_kl_of_zero_times_infinity(device, dtype, layout, log_target):
    targets = [-inf, -inf, 0] if log_target else [0, 0, 1]
    x, y = pair([-inf, -2, -2], targets, dtype, device, layout)
    expected = {"loss": [0, 0, 2], "grad_input": [0, 0, -1], "grad_target": [0, 0, 3]}
    options = {"reduction": "none", "log_target": log_target}
    check_values("kl_div", x, y.detach().requires_grad_(), expected, **options)
    check_values("kl_div", x, y, {"loss": 2}, reduction="sum", log_target=log_target)


@every_narrow_dtype
def test_kl_of_targets_near_one(device, dtype):
    y = 1 - torch.arange(1, 65, device=device) / 4096
    check("kl_div", y.log().to(dtype), y, routes=["direct"], reduction="none")


@every_dtype
@both_kernels
def test_focal_loss_saturates(device, dtype, layout):
    x, y = pair([200, -200], [1, 1], dtype, device, layout)
    expected = {"loss": [exp(-300), 200], "grad_input": [-1.5 * exp(-300), -1]}
    check_values("sigmoid_focal_loss", x, y, expected, 12, alpha=-1.0, gamma=0.5)


@pytest.mark.parametrize(("loss", "options"), [("l1_loss", {}), ("smooth_l1_loss", {"beta": 0.0})])
@every_route
def test_l1_lets_missing_targets_be_masked_afterwards(device, route, loss, options):
    x = torch.ones(3, device=device, requires_grad=True)
    y = torch.tensor([0, torch.nan, 3], device=device)
    with through(route, device) as module:
        getattr(module, loss)(x, y, reduction="none", **options)[y.isfinite()].sum().backward()
    assert_value(x.grad, [1, 0, -1])


@pytest.mark.parametrize("loss", WITH_OUT)
def test_out_is_not_scratch(device, override, loss):
    x, y = OVERRIDDEN_POINTWISE[loss].problem(3, torch.float32, device)
    buffer = torch.full((4,), 7.0, device=device)
    getattr(aten, loss).out(x, y, out=buffer[0])
    assert_close(buffer[0], getattr(reference, loss)(x, y, {})["loss"])
    assert_value(buffer[1:], 7)
    assert flashloss.stats()[loss] == {"fused": 1, "fallbacks": {}}


@pytest.mark.parametrize("loss", WITH_OUT)
@pytest.mark.parametrize("reduction", [0, 1, 2], ids=REDUCTIONS)
def test_empty_out_is_resized(device, override, loss, reduction):
    x, y = OVERRIDDEN_POINTWISE[loss].problem((3, 5), torch.float32, device)
    out = x.new_empty(0)
    assert getattr(aten, loss).out(x, y, reduction=reduction, out=out) is out
    assert_close(out, getattr(reference, loss)(x, y, {}, reduction=REDUCTIONS[reduction])["loss"])
    assert flashloss.stats()[loss] == {"fused": 1, "fallbacks": {}}


@pytest.mark.parametrize(
    ("name", "shape"), [("nll_loss_forward", (6, 3)), ("nll_loss2d_forward", (2, 3, 2, 2))]
)
def test_nll_out_is_not_scratch(device, override, name, shape):
    x = normal(shape, torch.float32, device)
    target, buffer = labels_for(x), torch.full((9,), 7.0, device=device)
    getattr(aten, name).output(x, target, None, 1, -100, output=buffer[0], total_weight=buffer[1])
    assert_close(buffer[0], reference.nll_loss(x, target, {})["loss"])
    assert_same_bits(buffer[1], (target != -100).sum().float())
    assert_value(buffer[2:], 7)
    assert flashloss.stats()[name] == {"fused": 1, "fallbacks": {}}


@every_route
@pytest.mark.parametrize(
    ("loss", "name"),
    [
        (loss, name)
        for loss, entry in OVERRIDDEN_POINTWISE.items()
        for name in ("target", *entry.weights)
    ]
    + [("nll_loss", "weight"), ("cross_entropy", "weight"), ("soft_cross_entropy", "weight")],
)
def test_no_gradient_is_dropped(device, route, loss, name):
    """What stock gives, we give. What it refuses, the override may refuse too."""
    if loss in OVERRIDDEN_POINTWISE:
        x, y = OVERRIDDEN_POINTWISE[loss].problem((4, 3), torch.float64, device)
    else:
        x = normal((4, 3), torch.float64, device)
        y = probabilities_for(x) if loss == "soft_cross_entropy" else labels_for(x)
        loss = loss.removeprefix("soft_")
    is_symmetric = loss in OVERRIDDEN_POINTWISE and OVERRIDDEN_POINTWISE[loss].symmetric
    weight = uniform(x.shape if is_symmetric else 3, x.dtype, device)
    leaf = (y if name == "target" else weight).requires_grad_()

    def gradient_by(module):
        value = getattr(module, loss)(x.requires_grad_(), **{"target": y, name: leaf})
        return torch.autograd.grad(value, leaf)[0]

    def value_at(point):
        arguments = {"target": y, name: point}
        return getattr(reference, loss)(x, upstream={}, **arguments)["loss"].value

    steps = torch.eye(leaf.numel(), dtype=x.dtype, device=device).view(-1, *leaf.shape) * 1e-6
    slopes = [(value_at(leaf + step) - value_at(leaf - step)) / 2e-6 for step in steps]
    flashloss.enable(device)
    try:
        gradient = gradient_by(flashloss if route == "direct" else F)
    except RuntimeError:
        assert route == "override"
        flashloss.disable()
        with pytest.raises(RuntimeError):
            gradient_by(F)
    else:
        torch.testing.assert_close(gradient.flatten(), torch.stack(slopes), rtol=1e-6, atol=1e-8)
