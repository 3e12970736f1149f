"""linear_distillation_loss against float64, and the GEMMs that it spends."""

from math import inf, nan

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import flashloss
import reference
from comparison import assert_same_bits
from distilling import BETAS, check_linear, every_option, run_linear
from gemms import multiplications
from problems import (
    every_dtype,
    every_narrow_dtype,
    every_reduction,
    head,
    learned,
    normal,
    random_head,
)
from routes import differentiate

every_beta = pytest.mark.parametrize("beta", BETAS)
TOKENS, CLASSES, HIDDEN, TEACHER_HIDDEN = 40, 301, 16, 24


def heads(dtype, device, tokens=TOKENS, classes=CLASSES):
    """Two heads whose logits every type holds exactly."""
    student = head(tokens, classes, dtype, device, HIDDEN)
    return [*student[:2], *head(tokens, classes, dtype, device, TEACHER_HIDDEN)[:2]]


def options_for(tensors):
    input, linear_weight, teacher_input, _ = tensors
    logits = input.new_empty(()).expand(*input.shape[:-1], len(linear_weight))
    biases = {
        name: torch.randint(-8, 9, (len(linear_weight),), device=input.device).to(like.dtype) / 8
        for name, like in (("linear_bias", input), ("teacher_bias", teacher_input))
    }
    return every_option(logits) | biases


@every_beta
@every_dtype
@every_reduction
@pytest.mark.parametrize("chunk_size", [None, 16])
def test_against_float64(beta, dtype, reduction, chunk_size, device):
    tensors = heads(dtype, device, (5, 8))
    common = {"beta": beta, "reduction": reduction, "chunk_size": chunk_size}
    check_linear(*tensors, **common)
    check_linear(*tensors, **common, **options_for(tensors))
    check_linear(*tensors, **common, return_stats=True)


@every_beta
@every_reduction
@pytest.mark.parametrize("frozen", [["input"], ["linear_weight", "linear_bias"]])
@pytest.mark.parametrize("return_stats", [False, True])
def test_frozen_tensors(beta, reduction, frozen, return_stats, device):
    tensors = heads(torch.bfloat16, device)
    options = {"beta": beta, "reduction": reduction, "return_stats": return_stats, "chunk_size": 24}
    check_linear(*tensors, frozen=frozen, **options, **options_for(tensors))


@every_beta
@every_dtype
@pytest.mark.parametrize("classes", [CLASSES, 9001])
def test_float32_logits_are_not_rounded(beta, dtype, classes, device):
    student = random_head(TOKENS, classes, dtype, device, HIDDEN, 8.0)
    teacher = random_head(TOKENS, classes, dtype, device, TEACHER_HIDDEN, 8.0)
    check_linear(*student[:2], *teacher[:2], beta=beta, logits_dtype=torch.float32, chunk_size=24)


@pytest.mark.parametrize("teacher_dtype", [torch.bfloat16, torch.float64])
def test_teacher_of_another_dtype(teacher_dtype, device):
    tensors = heads(torch.float32, device)
    check_linear(*tensors[:2], *(each.to(teacher_dtype) for each in tensors[2:]), beta=0.5)


def test_autocast_casts_both_heads(device):
    tensors = heads(torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        got = run_linear(*tensors)
    expected = run_linear(*(each.bfloat16() for each in tensors))
    assert_same_bits(got["loss"], expected["loss"])
    assert got["grad_linear_weight"].dtype == torch.float32


def test_reverse_kl_between_distant_logits_fits_float16(device):
    tensors = heads(torch.float16, device)
    tensors[3] *= 128
    result = check_linear(*tensors, beta=1.0)
    assert all(each.isfinite().all() for each in result.values())


def near_heads(dtype, device, classes):
    input, weight, _ = random_head(16, classes, dtype, device, 64, 1.0)
    return input, weight, input, weight + normal(weight.shape, dtype, device, 0.02 / 8)


def assert_gradient_within(share, tensors, upstream, **options):
    """Of its norm, which is stricter near the teacher than the reference's own slack."""
    got = run_linear(*tensors, upstream=upstream, logits_dtype=torch.float32, **options)
    exact = reference.linear_distillation_loss(*tensors, {"loss": upstream}, **options)
    expected = exact["grad_input"].value
    assert (got["grad_input"] - expected).norm() <= share * expected.norm()


@pytest.mark.parametrize("fills", [(-inf, -inf), (-1e4, -1e4), (-65504, -1e4), (-1e4, -65504)])
def test_classes_masked_by_a_bias_leave_float16_its_range(fills, device):
    biases = torch.zeros(2, 32000, dtype=torch.float16, device=device)
    biases[:, -64:] = biases.new_tensor(fills).unsqueeze(1)
    options = {"linear_bias": biases[0], "teacher_bias": biases[1], "beta": 1.0}
    assert_gradient_within(2**-10, near_heads(torch.float16, device, 32000), 2.0**14, **options)


def test_reverse_kl_fits_float16_where_only_the_teachers_bias_is_low(device):
    bias = torch.zeros(CLASSES, dtype=torch.float16, device=device)
    bias[::2] = -6e4
    result = check_linear(*heads(torch.float16, device), beta=1.0, teacher_bias=bias)
    assert all(each.isfinite().all() for each in result.values())


def test_float32_logits_take_an_unrounded_bias_under_autocast(device):
    tensors = near_heads(torch.bfloat16, device, CLASSES)
    bias = normal(CLASSES, torch.float32, device, 5.0)
    biases = {"linear_bias": bias, "teacher_bias": bias + 0.02 * torch.randn_like(bias)}
    with torch.autocast(device, torch.bfloat16):
        assert_gradient_within(2**-6, tensors, 1.0, **biases)


@every_narrow_dtype
@pytest.mark.parametrize("classes", [CLASSES, 2001, 40001])
def test_a_gradient_that_is_written_twice_over_its_logits(dtype, classes, device):
    """Forward KL writes a row again if the student is very near the teacher."""
    input, weight, _ = head(6, classes, dtype, device, HIDDEN)
    nudged = weight.clone()
    nudged[::1000, 0] += 0.125
    check_linear(input, weight, input, nudged, upstream=2.0**10)
    assert not any(each.any() for each in run_linear(input, weight, input, weight).values())


@pytest.mark.parametrize("skips", [False, True])
def test_garbage_in_a_masked_token_is_not_read(skips, device):
    tensors = heads(torch.float16, device)
    mask = torch.arange(TOKENS, device=device) % 3 != 1
    tensors[0][1], tensors[2][4] = nan, nan
    with flashloss.configure(skip_ignored_tokens=skips):
        result = check_linear(*tensors, mask=mask, beta=1.0, return_stats=True)
    assert all(each.isfinite().all() for each in result.values())


@pytest.mark.parametrize("tokens", [0, 5])
def test_batch_without_a_kept_token_gives_zeros(tokens, device):
    mask = torch.zeros(tokens, dtype=torch.bool, device=device)
    result = run_linear(*heads(torch.float32, device, tokens), mask=mask, reduction="sum")
    assert not any(each.any() for each in result.values())


@pytest.mark.parametrize(
    "options, student_products",
    [
        ({}, 3),
        ({"return_stats": True}, 3),
        ({"reduction": "none", "return_stats": True}, 3),
        ({"frozen": ["linear_weight"]}, 2),
        ({"frozen": ["linear_weight"], "return_stats": True}, 2),
    ],
    ids=str,
)
def test_kept_tokens_cost_one_product_of_the_teacher(options, student_products, device):
    tensors, mask = heads(torch.float32, device, classes=64), torch.arange(TOKENS) % 4 == 0

    def step():
        return run_linear(*tensors, mask=mask.to(device), chunk_size=4, **options)

    first = step()  # which shows that every token gets the same upstream gradient
    per_token = 64 * (student_products * HIDDEN + TEACHER_HIDDEN)
    assert multiplications(step) == mask.sum() * per_token
    assert_same_bits(step(), first)


def test_a_wrong_guess_of_the_upstream_is_redone(device):
    tensors = heads(torch.float32, device)
    weights = normal(TOKENS, torch.float32, device)
    for upstream in (2.0, 2.0, weights, 2.0, {"loss": 2.0, "divergence": weights}, 2.0):
        check_linear(*tensors, upstream=upstream, reduction="none", return_stats=True)


@every_beta
def test_derivatives_match_finite_differences(beta, device):
    tensors = heads(torch.float64, device, 4, 5)
    options = options_for(tensors) | {"beta": beta, "return_stats": True, "chunk_size": 3}

    def loss(input, weight, bias, temperature=1.7):
        given = options | {"linear_bias": bias, "temperature": temperature}
        return tuple(flashloss.linear_distillation_loss(input, weight, *tensors[2:], **given))

    leaves = [each.requires_grad_() for each in (*tensors[:2], options["linear_bias"])]
    assert gradcheck(loss, leaves, fast_mode=True)
    assert gradgradcheck(loss, leaves, fast_mode=True)
    assert gradcheck(loss, [*leaves, learned(0.7, torch.float64, device)], fast_mode=True)


@every_reduction
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_call_matches_eager(reduction, dynamic, device):
    tensors = heads(torch.float32, device)
    options = options_for(tensors) | {"beta": 0.3, "reduction": reduction}
    torch.compiler.reset()
    compiled = torch.compile(
        flashloss.linear_distillation_loss, backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    expected = run_linear(*tensors, frozen=["linear_bias"], **options)
    leaves = {"input": tensors[0].requires_grad_(), "linear_weight": tensors[1].requires_grad_()}
    torch.testing.assert_close(differentiate(compiled(*tensors, **options), leaves, 1.0), expected)


def test_module_passes_its_options(device):
    tensors = heads(torch.float32, device)
    options = options_for(tensors) | {"beta": 0.3, "chunk_size": 8}
    expected = flashloss.linear_distillation_loss(*tensors, **options)
    batch = {name: options.pop(name) for name in [*options] if torch.is_tensor(options[name])}
    assert_same_bits(flashloss.nn.LinearDistillationLoss(**options)(*tensors, **batch), expected)


BAD_INPUT = {
    r"linear_weight has 5 classes, but teacher_weight has 6.*slice both": {
        "teacher_weight": torch.ones(6, 2)
    },
    "teacher_weight must have shape": {"teacher_weight": torch.ones(5)},
    "teacher_input must have shape": {"teacher_input": torch.ones(4, 2)},
    "teacher_bias must have shape": {"teacher_bias": torch.ones(4)},
    "teacher_weight must have the teacher_input's dtype": {
        "teacher_input": torch.ones(3, 2).half()
    },
    "teacher_weight must be on the same device": {
        "teacher_weight": torch.ones(5, 2, device="meta")
    },
    "teacher_input requires grad": {"teacher_input": torch.ones(3, 2, requires_grad=True)},
    "teacher_weight requires grad": {"teacher_weight": torch.ones(5, 2, requires_grad=True)},
    "teacher_bias requires grad": {"teacher_bias": torch.ones(5, requires_grad=True)},
    "beta must be from 0": {"beta": -0.1},
    "mask must have shape": {"mask": torch.ones(2, dtype=torch.bool)},
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    arguments = {
        "input": torch.ones(3, 4),
        "linear_weight": torch.ones(5, 4),
        "teacher_input": torch.ones(3, 2),
        "teacher_weight": torch.ones(5, 2),
    }
    with pytest.raises((ValueError, RuntimeError), match=message):
        flashloss.linear_distillation_loss(**arguments | BAD_INPUT[message])
