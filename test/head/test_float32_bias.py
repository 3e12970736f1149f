"""A float32 bias beside 16-bit operands. Near 1000, either 16-bit type would lose its values."""

import pytest
import torch
import torch.nn.functional as F

import distilling
import flashloss
import reference
from comparison import assert_all_close
from problems import every_narrow_dtype, head, normal
from routes import check_linear, check_linear_log_probs, every_way, run_linear

pytestmark = every_narrow_dtype
TOKENS, CLASSES = 40, 301


def new_bias(device):
    return 1000 + normal(CLASSES, torch.float32, device)


@every_way
def test_cross_entropy_and_log_probs(device, dtype, way):
    input, linear_weight, target = head(TOKENS, CLASSES, dtype, device)
    options = way | {"linear_bias": new_bias(device)}
    check_linear(input, linear_weight, target, **options)
    index = torch.randint(CLASSES, (TOKENS, 3), device=device)
    check_linear_log_probs(input, linear_weight, index, **options)


def test_under_autocast(device, dtype):
    tensors, bias = head(TOKENS, CLASSES, dtype, device), new_bias(device)
    with torch.autocast(device, dtype):
        result = run_linear(*tensors, linear_bias=bias)
    assert_all_close(result, reference.linear_cross_entropy(*tensors, {"loss": 1.0}, bias))


def test_a_mask_beyond_the_range_of_float16(device, dtype):
    bias = normal(CLASSES, torch.float32, device)
    bias[5::7] = -1e5
    result = check_linear(
        *head(TOKENS, CLASSES, dtype, device), linear_bias=bias, label_smoothing=0.1
    )
    assert result["loss"].isfinite()


@pytest.mark.parametrize("name", ["linear_bias", "teacher_bias"])
def test_distillation(device, dtype, name):
    tensors = [x for _ in range(2) for x in head(TOKENS, CLASSES, dtype, device)[:2]]
    distilling.check_linear(*tensors, **{name: new_bias(device)})


def test_logits_that_are_asked_to_be_narrow_are_rounded_after_the_sum(device, dtype):
    input, linear_weight, target = head(TOKENS, CLASSES, dtype, device)
    bias = normal(CLASSES, torch.float32, device)
    logits = F.linear(input.float(), linear_weight.float(), bias).to(dtype)
    losses = flashloss.linear_cross_entropy(
        input, linear_weight, target, linear_bias=bias, logits_dtype=dtype, reduction="none"
    )
    expected = reference.cross_entropy(logits, target, {"loss": 1.0}, reduction="none")
    assert_all_close({"loss": losses}, expected)


def test_the_formula_of_higher_derivatives(device, dtype):
    input, linear_weight, target = tensors = head(TOKENS, CLASSES, dtype, device)
    bias = new_bias(device)
    gradient, loss = torch.func.grad_and_value(
        lambda bias: flashloss.linear_cross_entropy(input, linear_weight, target, linear_bias=bias)
    )(bias)
    assert_all_close(
        {"loss": loss, "grad_linear_bias": gradient},
        reference.linear_cross_entropy(*tensors, {"loss": 1.0}, bias),
    )


def test_a_bias_of_any_other_dtype_is_refused(dtype):
    tensors = head(TOKENS, CLASSES, dtype, "cpu")
    with pytest.raises(RuntimeError, match="linear_bias must have the input's dtype, .*, or Float"):
        flashloss.linear_cross_entropy(*tensors, linear_bias=new_bias("cpu").double())
