"""Which arguments the override serves, and which it leaves for stock to reject."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import flashloss
import overridden
from overridden import CROSS_ENTROPY, POINTWISE
from problems import REDUCTIONS, lay_out
from reference import POINTWISE_LOSSES
from stock import (
    LOSSES,
    assert_agree,
    assert_raises_like_stock,
    assert_served_like_stock,
    exact,
    fallbacks,
    served,
    switched_off,
    with_gradients,
)

loss = overridden.loss  # a fixture

# ---- No ordinary call falls back


def assert_every_reduction_served(loss, *args, **kwargs):
    for reduction in REDUCTIONS:
        step = with_gradients(loss.function)
        assert_served_like_stock(step, *args, reduction=reduction, **kwargs)


@pytest.mark.parametrize(
    "shape",
    [(7,), (1, 7), (0, 7), (3, 7, 0), (0, 7, 2, 2), (3, 7, 1), (3, 7, 2, 1, 2), (3, 2, 2, 2, 2, 2)],
    ids=str,
)
def test_shapes(device, loss, shape):
    assert_every_reduction_served(loss, *loss.arguments(device, shape=shape))


@pytest.mark.parametrize("name", POINTWISE)
def test_scalars(device, override, name):
    assert_every_reduction_served(LOSSES[name], *LOSSES[name].arguments(device, shape=()))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("layout", ["channels_last", "classes_last", "transposed"])
def test_layouts(device, loss, layout, reduction):
    shapes = {"channels_last": (2, 5, 3, 4), "classes_last": (2, 5, 3), "transposed": (6, 11)}
    input, target = loss.arguments(device, shape=shapes[layout])
    last = 0 if layout == "transposed" else -1
    strided = input.movedim(1, last).contiguous().movedim(last, 1)
    assert_served_like_stock(loss.function, strided, target, reduction=reduction)
    # Stock's backward of nll_loss2d takes only contiguous input.
    with served():
        actual = with_gradients(loss.function)(strided, target, reduction=reduction)
    assert_agree(actual, exact(with_gradients(loss.function), input, target, reduction=reduction))


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", POINTWISE)
def test_an_unreduced_loss_lies_in_memory_as_stocks_does(device, override, name):
    function = partial(LOSSES[name].function, reduction="none")
    input, target = LOSSES[name].arguments(device, shape=(2, 3, 4, 5))
    pairs = [(lay_out(input, "channels_last"), target), (input, lay_out(target, "channels_last"))]
    if POINTWISE_LOSSES[LOSSES[name].forward_op].symmetric:
        pairs += [(pairs[0][0], target[:1]), (pairs[0][0], target[0, 0, 0])]
    for pair in pairs:
        with switched_off():
            stock = function(*pair)
        with served():
            assert function(*pair).stride() == stock.stride()


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.float16),
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "name", ["soft_cross_entropy", "bce_with_logits", "soft_margin", "l1", "smooth_l1", "kl_div"]
)
def test_target_of_another_float_dtype(device, override, name, dtypes):
    input, target = LOSSES[name].arguments(device, dtypes[0])
    assert_every_reduction_served(LOSSES[name], input, target.to(dtypes[1]))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cross_entropy", torch.uint8),
        ("nll", torch.uint8),
        ("soft_margin", torch.int64),
        ("soft_margin", torch.int8),
        ("l1", torch.int64),
        ("smooth_l1", torch.bool),
    ],
    ids=str,
)
def test_integer_labels(device, override, name, dtype):
    input, target = LOSSES[name].arguments(device)
    assert_every_reduction_served(LOSSES[name], input, target.to(dtype))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.float16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("name", ["soft_cross_entropy", "bce", "bce_with_logits"])
def test_weight_of_any_dtype(device, override, name, dtype):
    options = {"weight": (torch.arange(11) % 3).to(device, dtype)}
    if name == "bce_with_logits" and dtype != torch.bool:
        options["pos_weight"] = options["weight"] + 1
    for input_dtype in (torch.bfloat16, torch.float32):
        args = LOSSES[name].arguments(device, input_dtype)
        assert_every_reduction_served(LOSSES[name], *args, **options)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (2, 1, 4)], ids=str)
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("bce", "weight"),
        ("bce_with_logits", "weight"),
        ("bce_with_logits", "pos_weight"),
        ("soft_margin", "target"),
    ],
)
def test_broadcasting(device, override, name, argument, shape):
    input, target = LOSSES[name].arguments(device, shape=(2, 3, 4))
    options = {"target": target, argument: (torch.rand(shape) + 0.5).to(device)}
    assert_every_reduction_served(LOSSES[name], input, **options)


def test_pos_weight_may_be_a_cpu_scalar(device, override):
    loss = LOSSES["bce_with_logits"]
    assert_every_reduction_served(loss, *loss.arguments(device), pos_weight=torch.tensor(2.5))


def test_parameter_as_input(device, loss):
    input, target = loss.arguments(device)
    assert_every_reduction_served(loss, torch.nn.Parameter(input), target)


# ---- Stock's corners


@pytest.mark.parametrize("name", ["cross_entropy", "soft_cross_entropy"])
def test_negative_label_smoothing_means_none(device, override, name):
    args = LOSSES[name].arguments(device)
    step = with_gradients(F.cross_entropy)
    assert_agree(step(*args, label_smoothing=-0.5), exact(step, *args))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
def test_unbatched_input_with_a_target_of_one_element(device, override, function, reduction):
    args = torch.randn(5).to(device), torch.tensor([2], device=device)
    expected = exact(function, *args, reduction=reduction)
    assert_agree(function(*args, reduction=reduction), expected)


@pytest.mark.parametrize("name", ["mse", "huber"])
def test_target_that_stocks_backward_rejects_is_left_to_stock(device, override, name):
    input, target = LOSSES[name].arguments(device)
    with switched_off():
        expected = LOSSES[name].function(input, target.double())
    value = LOSSES[name].function(input, target.double())
    assert value.dtype == expected.dtype and value == expected
    assert fallbacks() == {LOSSES[name].forward_op: {"dtype": 1}}


def test_lazily_negated_input(device, loss):
    input, target = loss.arguments(device)
    negated = torch.complex(input, -input).conj().imag
    assert negated.is_neg()
    step = with_gradients(loss.function)
    assert_agree(step(negated, target), exact(step, input, target))


# Changes to valid arguments of F.cross_entropy and F.nll_loss.
INDEX_MISTAKES = {
    "short_target": lambda input, target: {"target": target[1:]},
    "scalar_target": lambda input, target: {"target": target.flatten()[0]},
    "extra_target_dimension": lambda input, target: {"target": target[..., None]},
    "int32_target": lambda input, target: {"target": target.int()},
    "bool_target": lambda input, target: {"target": target.bool()},
    "float_target": lambda input, target: {"target": target.float()},
    "integer_input": lambda input, target: {"input": input.long()},
    "scalar_input": lambda input, target: {"input": input.sum()},
    "short_weight": lambda input, target: {"weight": input.new_ones(2)},
    "double_weight": lambda input, target: {"weight": input.new_ones(input.size(1)).double()},
}


@pytest.mark.parametrize("mistake", INDEX_MISTAKES)
@pytest.mark.parametrize("shape", [(6, 11), (2, 5, 3), (2, 5, 3, 4)], ids=str)
@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
def test_invalid_call_with_indices_raises_as_in_stock(device, override, function, shape, mistake):
    input, target = CROSS_ENTROPY.arguments(device, shape=shape)
    arguments = {"input": input, "target": target} | INDEX_MISTAKES[mistake](input, target)
    assert_raises_like_stock(function, **arguments)


def test_other_invalid_calls_raise_as_in_stock(device, override):
    input, indices = CROSS_ENTROPY.arguments(device)
    soft = input.detach().softmax(1)
    for function, target, options in [
        (F.cross_entropy, indices, {"label_smoothing": 1.5}),
        (F.cross_entropy, soft, {"label_smoothing": 1.5}),
        (F.cross_entropy, soft, {"ignore_index": 0}),
        (F.cross_entropy, soft, {"weight": soft}),
        (F.cross_entropy, soft.long(), {}),
        (F.binary_cross_entropy_with_logits, soft.long(), {}),
        (F.binary_cross_entropy_with_logits, soft.bool(), {}),
        (F.binary_cross_entropy_with_logits, soft, {"pos_weight": soft.bool()}),
        (F.binary_cross_entropy_with_logits, soft, {"weight": soft.expand(2, -1, -1)}),
        (F.binary_cross_entropy_with_logits, soft, {"pos_weight": soft.expand(2, -1, -1)}),
        (F.soft_margin_loss, soft.expand(2, -1, -1), {}),
        (F.l1_loss, soft.bool(), {}),
        (F.smooth_l1_loss, soft, {"beta": -1.0}),
        (F.huber_loss, soft, {"delta": 0.0}),
        (F.huber_loss, soft, {"delta": torch.nan}),
        (F.kl_div, soft.long(), {}),
        (F.kl_div, soft[1:], {}),
    ]:
        assert_raises_like_stock(function, input, target, **options)


@pytest.mark.parametrize("argument", ["target", "weight"])
def test_cross_entropy_across_devices_raises_as_in_stock(cuda, argument):
    flashloss.enable(cuda)
    input, target = CROSS_ENTROPY.arguments(cuda)
    arguments = {"input": input, "target": target, "weight": input.new_ones(11)}
    arguments[argument] = arguments[argument].cpu()
    assert_raises_like_stock(F.cross_entropy, **arguments)
