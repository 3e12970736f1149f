"""The pointwise losses. The tests run on the entries of `reference.POINTWISE_LOSSES`."""

from functools import partial
from math import inf, nan

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_close
from problems import (
    DTYPES,
    LAYOUTS,
    dtype_name,
    every_dtype,
    every_narrow_dtype,
    every_reduction,
    lay_out,
    normal,
    uniform,
)
from reference import POINTWISE_LOSSES, target_for
from routes import CALLS_UNTIL_HIT, check, function_of, one_pass, routes_to, run, through
from stock import assert_agree


def losses_where(holds):
    return pytest.mark.parametrize("loss", [n for n, e in POINTWISE_LOSSES.items() if holds(e)])


every_loss = pytest.mark.parametrize("loss", POINTWISE_LOSSES)
every_weighted_loss = losses_where(lambda entry: entry.weights)
every_symmetric_loss = losses_where(lambda entry: entry.symmetric)
every_masked_loss = losses_where(lambda entry: entry.symmetric and entry.weights)


def each_option(loss):
    return ({}, *POINTWISE_LOSSES[loss].options)


@every_dtype
@every_reduction
@every_loss
def test_sizes(device, loss, dtype, reduction):
    for shape in ((), (0,), (3, 0), (1,), (7,), (8,), (2049,), (4096,), (3, 11001)):
        check(loss, *POINTWISE_LOSSES[loss].problem(shape, dtype, device), reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("layout", ["contiguous", "strided"])
@every_loss
def test_more_work_than_the_gpu_holds_at_once(cuda, loss, dtype, layout):
    x, y = POINTWISE_LOSSES[loss].problem(9_000_001, dtype, cuda)
    check(loss, lay_out(x, layout), y, routes=["direct"], reduction="mean")
    check(loss, lay_out(x, layout), y > 0.5, routes=["direct"], reduction="mean")
    torch.cuda.empty_cache()


@every_dtype
@pytest.mark.parametrize("layout", ["contiguous", "strided"])
@every_loss
def test_hard_inputs(device, loss, dtype, layout):
    entry = POINTWISE_LOSSES[loss]
    axes = (entry.hard_inputs, (*entry.labels, 0.25))
    x, y = torch.cartesian_prod(*(torch.tensor(v, dtype=dtype, device=device) for v in axes)).T
    for options in each_option(loss):
        target = lay_out(target_for(options, y), layout)
        check(loss, lay_out(x, layout), target, upstream=1.0, reduction="none", **options)


@every_dtype
@every_loss
def test_options(device, loss, dtype):
    x, y = POINTWISE_LOSSES[loss].problem((5, 403), dtype, device)
    for options in each_option(loss):
        target = target_for(options, y).detach()
        check(loss, x, target, reduction="sum", **options)
        check(loss, x, target.requires_grad_(), reduction="none", **options)


@every_narrow_dtype
@every_loss
def test_every_16_bit_input(device, loss, dtype):
    entry = POINTWISE_LOSSES[loss]
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    low, high = min(entry.hard_inputs), max(entry.hard_inputs)
    x = x[(x >= low) & (x <= high) & (x.float().abs() >= torch.finfo(torch.float32).tiny)]
    for label in entry.labels:
        check(loss, x, torch.full_like(x, label), upstream=1.0, reduction="none")


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=dtype_name)
@every_loss
def test_views_of_every_argument(device, loss, dtype, layout):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem((3, 5, 6, 37), dtype, device)
    weights = {name: lay_out(uniform(x.shape, dtype, device), layout) for name in entry.weights}
    check(loss, lay_out(x, layout), lay_out(y, layout), reduction="mean")
    check(loss, lay_out(x, layout), y, reduction="none", upstream=3.0)
    check(loss, x, lay_out(y, layout), reduction="sum", **weights)
    check(loss, x, y, reduction="none", upstream_layout=layout.replace("expanded", "strided"))


@every_dtype
@every_reduction
@every_weighted_loss
def test_weights_broadcast(device, loss, dtype, reduction):
    entry = POINTWISE_LOSSES[loss]
    for length in (9, 24):  # on a GPU, lines of whole packs have a kernel of their own
        x, y = entry.problem((4, 5, length), dtype, device)
        for shape in ((), (length,), (5, 1), (4, 1, length), x.shape):
            for names in {entry.weights, entry.weights[-1:]} - {()}:
                weights = {n: entry.weight_of(uniform(shape, dtype, device), x) for n in names}
                check(loss, x, y, reduction=reduction, **weights)


@every_reduction
@pytest.mark.parametrize("layout", ["contiguous", "strided"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=dtype_name)
@every_masked_loss
def test_a_masked_element_may_hold_anything(device, loss, dtype, layout, reduction):
    x, y = POINTWISE_LOSSES[loss].problem(43, dtype, device)
    options = {"weight": torch.arange(43, device=device) % 3 != 0, "reduction": reduction}
    expected = getattr(reference, loss)(x, y, {"loss": 0.75}, **options)
    x[0], y[3], y[6], y[9], y[42] = nan, nan, inf, -inf, nan
    x = lay_out(x, layout)
    with one_pass():
        for _ in range(CALLS_UNTIL_HIT):
            assert_all_close(run(loss, x, y, 0.75, **options), expected)
    assert_all_close(run(loss, x, y.requires_grad_(), 0.75, **options), expected)

    def scaled(x):
        return 0.75 * function_of(flashloss, loss)(x, y, **options).sum()

    assert_agree(torch.func.grad(scaled)(x), expected["grad_input"].value)


@every_masked_loss
def test_the_sum_of_an_expanded_weight_keeps_its_digits(device, loss):
    x, y = POINTWISE_LOSSES[loss].problem((2, 5000, 3), torch.float32, device)
    check(loss, x, y, weight=x.new_tensor([0.1, 0.7, 0.3]).expand(x.shape), reduction="mean")


@every_masked_loss
def test_a_mask_that_keeps_nothing_gives_no_gradient(device, loss):
    x, y = POINTWISE_LOSSES[loss].problem(43, torch.float32, device)
    mask = torch.zeros_like(x, dtype=torch.bool)
    assert not run(loss, x, y, weight=mask)["grad_input"].any()
    assert not torch.func.grad(function_of(flashloss, loss))(x, y, weight=mask).any()


@every_masked_loss
def test_a_weight_of_zero_has_its_gradient(device, loss):
    x, y = POINTWISE_LOSSES[loss].problem(5, torch.float64, device)
    weight = torch.arange(5, dtype=x.dtype, device=device).requires_grad_()
    assert torch.autograd.gradcheck(lambda w: function_of(flashloss, loss)(x, y, weight=w), weight)


@pytest.mark.parametrize("shape", [(9000, 4), (3, 700, 3), (2, 5, 100), (70, 512), (40, 513)])
@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=dtype_name)
def test_many_short_lines(device, dtype, shape):
    loss = "binary_cross_entropy_with_logits"
    x, y = POINTWISE_LOSSES[loss].problem(shape, dtype, device)
    x, weight = lay_out(x, "sliced"), uniform(shape[-1], dtype, device)
    check(loss, x, y, reduction="mean", weight=weight)
    check(loss, x, lay_out(y, "transposed").requires_grad_(), reduction="none")


@every_dtype
@every_reduction
@every_loss
def test_target_gradient(device, loss, dtype, reduction):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem((7, 33), dtype, device)
    weights = {name: entry.weight_of(uniform(33, dtype, device), x) for name in entry.weights}
    check(loss, x, y.requires_grad_(), reduction=reduction, **weights)


@every_loss
def test_target_gradient_alone(device, loss):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem((7, 33), torch.float64, device)
    expected = getattr(reference, loss)(x, y, {"loss": 1}, reduction="mean")["grad_target"]
    for route in routes_to(loss):
        with through(route, device) as module:
            value = function_of(module, loss)(x, y.requires_grad_(), reduction="mean")
            (gradient,) = torch.autograd.grad(value, y)
        assert_close(gradient, expected, route)


@pytest.mark.parametrize(
    "label_dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32],
    ids=dtype_name,
)
@every_dtype
@every_loss
def test_labels_of_another_type(device, loss, dtype, label_dtype):
    entry = POINTWISE_LOSSES[loss]
    x, _ = entry.problem((5, 203), dtype, device)
    labels = torch.tensor(entry.labels, device=device)[torch.randint(2, x.shape, device=device)]
    labels = labels if label_dtype.is_signed else labels.clamp(min=0)
    for reduction in ("mean", "none"):
        check(loss, x, labels.to(label_dtype), routes=["direct"], reduction=reduction)


@every_loss
def test_second_derivatives(device, loss):
    x, y = POINTWISE_LOSSES[loss].problem(6, torch.float64, device)
    leaves = [(0.1 + 0.8 * tensor).requires_grad_() for tensor in (x, y)]
    for options in each_option(loss):
        function = partial(function_of(flashloss, loss), **options)
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
@every_loss
def test_the_formula_for_transforms_gives_the_kernels_results(device, loss, dtype):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem(40, dtype, device)
    y[:2] = torch.tensor(entry.labels)
    for options in each_option(loss):
        target = target_for(options, y)
        function = partial(function_of(flashloss, loss), reduction="sum", **options)
        gradients, value = torch.func.grad_and_value(function, (0, 1))(x, target)
        expected = getattr(reference, loss)(x, target, {"loss": 1}, reduction="sum", **options)
        assert_close(value, expected["loss"])
        assert_agree(gradients, [expected[name].value for name in ("grad_input", "grad_target")])


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
@pytest.mark.parametrize("weight_dtype", [*DTYPES, torch.bool, torch.int64], ids=dtype_name)
@every_weighted_loss
def test_weights_of_another_type(device, loss, dtype, weight_dtype):
    entry = POINTWISE_LOSSES[loss]
    x, y = entry.problem((3, 5, 16), dtype, device)
    for shape in (x.shape, (5, 1)):
        values = uniform(shape, torch.float32, device, 1, 3).to(weight_dtype)
        weights = dict.fromkeys(entry.weights, entry.weight_of(values, x))
        check(loss, x, y, routes=["direct"], **weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
@pytest.mark.parametrize(
    "shapes", [((4, 1), (8,)), ((8,), (3, 4, 8)), ((4, 8), (4, 1)), ((), (3,))]
)
@pytest.mark.filterwarnings("ignore:.*broadcast")
@every_symmetric_loss
def test_input_and_target_broadcast_each_other(device, loss, dtype, shapes):
    x, y = (POINTWISE_LOSSES[loss].problem(shapes[i], dtype, device)[i] for i in range(2))
    upstream = normal(torch.broadcast_shapes(*shapes), dtype, device)
    check(loss, x, y.requires_grad_(), upstream, reduction="none")
    check(loss, x, y.detach(), reduction="batchmean" if loss == "kl_div" else "mean")
    if POINTWISE_LOSSES[loss].weights:
        check(loss, x, y, weight=uniform(x.shape, dtype, device))


@every_symmetric_loss
def test_float64_target_promotes_the_loss(device, loss):
    x, y = POINTWISE_LOSSES[loss].problem(9, torch.float64, device)
    value = function_of(flashloss, loss)(x.float(), y)
    assert value.dtype == torch.float64
    assert_close(value, getattr(reference, loss)(x.float(), y, {})["loss"])
