"""Faults that users of other fused language-model heads report."""

from math import exp, log1p, nan

import pytest
import torch

import flashloss
import reference
from comparison import assert_close, assert_same_bits, assert_value
from problems import every_dtype, every_narrow_dtype, every_reduction, head
from routes import assert_gradient_value, check_linear, every_way, run_linear

pytestmark = pytest.mark.usefixtures("each_back_end")


@every_dtype
def test_per_token_upstream(device, dtype):
    input = torch.eye(2, dtype=dtype, device=device)
    target, upstream = torch.arange(2, device=device), input.new_tensor([0, 2])
    result = check_linear(input, torch.zeros_like(input), target, upstream, reduction="none")
    assert_value(result["grad_linear_weight"], [[0, 1], [0, -1]])


@every_reduction
@pytest.mark.parametrize("hidden", [2, 8])
def test_logits_that_rounding_would_make_equal(device, reduction, hidden):
    input = torch.ones(1, hidden, dtype=torch.bfloat16, device=device)
    linear_weight = input.new_zeros(2, hidden)
    linear_weight[:, 0], linear_weight[0, 1] = 100, 0.125
    target = torch.zeros(1, dtype=torch.long, device=device)
    options = {"logits_dtype": torch.float32, "reduction": reduction}
    result = check_linear(input, linear_weight, target, 1.0, **options)
    assert result["loss"].item() == pytest.approx(0.632599, abs=1e-6)
    assert_value(result["loss"], log1p(exp(-0.125)))


@every_dtype
@every_way
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_target_far_below_the_maximum(device, dtype, way, reduction):
    input = torch.ones(130, 64, dtype=dtype, device=device)
    linear_weight, gradient = input.new_zeros(1000, 64), torch.zeros(1000, 1)
    linear_weight[700], gradient[700], gradient[0] = 4, 1, -1
    target = torch.zeros(130, dtype=torch.long, device=device)
    upstream = 1.0 if reduction == "mean" else 1 / 130
    result = check_linear(input, linear_weight, target, upstream, reduction=reduction, **way)
    assert_value(result["loss"], 256)
    assert_gradient_value(result["grad_input"], 4 / 130)
    if "frozen" not in way:
        assert_gradient_value(result["grad_linear_weight"], gradient)


@every_narrow_dtype
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_sum_over_chunks_is_wide(device, dtype, reduction):
    input = torch.ones(4096, 1, dtype=dtype, device=device)
    target = torch.zeros(4096, dtype=torch.long, device=device)
    # Chunks of 3 add 1.5, which float16 too would round away.
    options = {"reduction": reduction, "chunk_size": 4 if dtype == torch.bfloat16 else 3}
    result = run_linear(
        input, input.new_zeros(2, 1), target, linear_bias=input.new_zeros(2), **options
    )
    assert result["grad_linear_weight"].flatten().tolist() == [-2048, 2048]
    assert result["grad_linear_bias"].tolist() == [-2048, 2048]


@every_dtype
@pytest.mark.parametrize(("reduction", "loss"), [("mean", nan), ("sum", 0), ("none", 0)])
@pytest.mark.parametrize("skip", [True, False])
def test_all_ignored(device, dtype, reduction, loss, skip):
    flashloss.configure(skip_ignored_tokens=skip)
    input, linear_weight, target = head(9, 33, dtype, device)
    bias = linear_weight[:, 0]
    result = run_linear(
        input, linear_weight, target.fill_(-100), linear_bias=bias, reduction=reduction
    )
    assert_value(result.pop("loss"), loss)
    for name, gradient in result.items():
        assert_value(gradient, 0, name=name)


@every_way
@pytest.mark.parametrize("return_stats", [False, True])
@pytest.mark.parametrize("skip", [True, False])
def test_garbage_in_the_upstream_of_an_ignored_token(device, way, return_stats, skip):
    """As a division by the count of a sequence's tokens leaves it, if there are none."""
    flashloss.configure(skip_ignored_tokens=skip)
    tensors = head(37, 101, torch.bfloat16, device)
    options = way | {"reduction": "none", "return_stats": return_stats}
    upstream = torch.rand(37, device=device)
    expected = check_linear(*tensors, upstream, **options)
    upstream[tensors[2] == -100] = nan
    assert_same_bits(run_linear(*tensors, upstream, **options), expected)


@every_narrow_dtype
@every_reduction
@pytest.mark.parametrize("input_is_narrow", [True, False])
def test_mixed_dtypes_under_autocast(device, dtype, reduction, input_is_narrow):
    input, linear_weight, target = head(40, 101, dtype, device)
    options = {"reduction": reduction, "linear_bias": linear_weight[:, 0].float(), "chunk_size": 16}
    given = input if input_is_narrow else input.float()
    with torch.autocast(device, dtype):
        result = run_linear(given, linear_weight.float(), target, **options)
    assert {name: tensor.dtype for name, tensor in result.items()} == {
        "loss": torch.float32,
        "grad_input": given.dtype,
        "grad_linear_weight": torch.float32,
        "grad_linear_bias": torch.float32,
    }
    expected = reference.linear_cross_entropy(input, linear_weight, target, {"loss": 1}, **options)
    for name, tensor in result.items():
        assert_close(tensor if name == "loss" else tensor.to(dtype), expected[name], name)


@pytest.mark.parametrize("options", [{}, {"normalizer": 2.0**22}, {"return_stats": True}], ids=str)
def test_small_gradients_survive_float16_with_a_loss_scale(device, options):
    """Unscaled, every gradient of a class that is nobody's target is below float16's range."""
    input, linear_weight, target = head(2048, 2000, torch.float16, device)
    target.clamp_(max=9)
    result = check_linear(input / 64, linear_weight, target, 65536.0, chunk_size=512, **options)
    assert result["grad_linear_weight"][10:].count_nonzero() > 0.9 * 1990 * 16
    assert all(tensor.isfinite().all() for tensor in result.values())
