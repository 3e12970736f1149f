"""The hard rows of test_cases_cross_entropy.py, as logits that a head's weight and bias make.

The hidden states are one-hot, so each logit is exact, and the weight's gradient is the logits'.
"""

from math import exp, inf, log, log1p, nan

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_value, noting
from problems import (
    all_options,
    every_dtype,
    every_narrow_dtype,
    head_giving,
    labels_for,
    normal,
    uniform,
)
from routes import WAYS, assert_gradient_value, by_name, run_linear

pytestmark = pytest.mark.usefixtures("each_back_end")
ROWS, CLASSES = 27, 389  # two chunks, and three tiles of our own GEMM


def first_class(logits):
    return torch.zeros(len(logits), dtype=torch.long, device=logits.device)


def calls(logits):
    """The upstream gradients and options that lead to each way of computing a gradient."""

    def each():
        return uniform(len(logits), logits.dtype, logits.device)

    unreduced = {"reduction": "none", "return_stats": True}
    yield 1.0, {"chunk_size": 24}
    yield 1.0, {"logits_dtype": torch.float32 if logits.element_size() == 2 else None}
    yield {"entropy": each()}, unreduced
    for way in WAYS.values():
        yield {"logprob": each()}, unreduced | way


def check_call(tensors, upstream, frozen=(), **options):
    __tracebackhide__ = True
    with noting(f"upstream through {[*by_name(upstream)]}, {frozen} frozen, {options.keys()}"):
        result = run_linear(*tensors, upstream, frozen, **options)
        expected = reference.linear_cross_entropy(
            *tensors, by_name(upstream), exact_logits=True, **options
        )
        assert_all_close(result, expected)
    return result


def check_rows(logits, target, bias=None, **options):
    """Checks every call on `logits + bias`, and returns the results."""
    __tracebackhide__ = True
    tensors, options = (*head_giving(logits), target), options | {"linear_bias": bias}
    return [check_call(tensors, upstream, **how | options) for upstream, how in calls(logits)]


def check_values(logits, target, loss, gradient, bias=None, **options):
    """`check_rows`, and then the mean loss and the logits' gradient, as worked out on paper."""
    __tracebackhide__ = True
    for result in check_rows(logits, target, bias, **options)[:2]:
        assert_value(result["loss"], loss, name="loss")
        if gradient is not None:
            assert_gradient_value(result["grad_linear_weight"].T[: len(logits)], gradient)


def random_rows(dtype, device):
    logits = normal((ROWS, CLASSES), dtype, device)
    return logits, labels_for(logits)


def mask(allowed, like):
    """A bias that leaves only the allowed classes."""
    bias = like.new_full(like.shape[1:], -inf)
    bias[allowed] = 0
    return bias


@every_narrow_dtype
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_sum_over_classes_is_wide(device, dtype, label_smoothing):
    x = torch.zeros(1, 70001, dtype=dtype, device=device)
    for options in ({}, {"return_stats": True}):
        options |= {"label_smoothing": label_smoothing}
        result = check_call((*head_giving(x), first_class(x)), 1024.0, **options)
        assert_value(result["loss"], log(70001))


@every_narrow_dtype
@pytest.mark.parametrize("weighted", [False, True])
def test_count_of_samples_is_wide(device, dtype, weighted):
    input = torch.ones(70000, 8, dtype=dtype, device=device)
    weight = input.new_full((2,), 3) if weighted else None
    result = run_linear(input, input.new_zeros(2, 8), first_class(input), weight=weight)
    assert_value(result["loss"], log(2))
    assert_gradient_value(result["grad_linear_weight"], [[-0.5], [0.5]])


def test_loss_scale_rescues_small_gradients(device):
    x, target = random_rows(torch.float16, device)
    check_call((*head_giving(x), target), 32768.0)
    check_call((*head_giving(x), target), 65536.0, normalizer=2.0**20)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("offset", [3e7, -3e7, 1e30, -1e30])
@pytest.mark.parametrize("through", ["weight", "bias"])
def test_common_offset(device, dtype, offset, through):
    x = torch.full((1, 3), offset, dtype=dtype, device=device)
    x, bias = (x, None) if through == "weight" else (x * 0, x[0])
    for options in ({}, {"reduction": "none"}, {"reduction": "none", "max_saved_bytes": 0}):
        result = run_linear(*head_giving(x), first_class(x), linear_bias=bias, **options)
        assert_value(result["loss"], log(3))
        assert_gradient_value(result["grad_linear_weight"][:, 0], [-2 / 3, 1 / 3, 1 / 3])


@every_dtype
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_common_offset_of_random_rows(device, dtype, label_smoothing):
    x, target = random_rows(dtype, device)
    # The offset at which the type's steps are 2 apart.
    x += 3 / torch.finfo(dtype).eps
    x[-1].neg_()
    check_rows(x, target, label_smoothing=label_smoothing)


@every_dtype
def test_confident_token(device, dtype):
    x = torch.tensor([[20, 0]], dtype=dtype, device=device)
    doubt = 1 / (1 + exp(20))
    check_values(x, first_class(x), log1p(exp(-20)), [-doubt, doubt])


@every_dtype
def test_confident_tokens_in_random_rows(device, dtype):
    x, target = random_rows(dtype, device)
    # float16 holds no gradient that is further below the largest that there could be.
    x.scatter_(1, target.clamp(min=0)[:, None], 16 if dtype == torch.float16 else 40)
    check_rows(x, target)


@every_dtype
@pytest.mark.parametrize("softcap", [None, 64.0])
def test_a_maximum_at_every_height_above_the_target(device, dtype, softcap):
    """Around 55 nats, our own GEMM gives up the shift that it took from the target."""
    heights = [*range(40, 62, 2), 70, 80, 86, 88, 90, 104, 128, 176, 180, 256, 300, 1e3, 6e4]
    x = normal((len(heights), 1000), dtype, device) - (softcap or 0)
    target = labels_for(x, ignore_index=None)
    for share, distance in ((1, 1), (0.96875, 200), (0.5, 400)):
        raised = x.new_tensor(heights)[:, None] * share - (softcap or 0)
        x.scatter_(1, (target[:, None] + distance) % 1000, raised)
    check_rows(x, target, softcap=softcap)


@every_dtype
def test_many_classes_far_above_the_target(device, dtype):
    x, target = random_rows(dtype, device)
    x += torch.arange(ROWS, device=device)[:, None] * 2 + 20
    x.scatter_(1, target.clamp(min=0)[:, None], 0)
    check_rows(x, target)
    check_rows(-x, target, logit_scale=-1.0, z_loss=0.01)


@every_dtype
@pytest.mark.parametrize("pair", [(999, 1000), (0, 1), (0, 1000), (191, 192), (1000, 7)])
def test_masked_vocabulary(device, dtype, pair):
    x = torch.zeros(1, 1001, dtype=dtype, device=device)
    gradient = torch.zeros(1001)
    gradient[list(pair)] = torch.tensor([0.5, -0.5])
    check_values(x, torch.tensor(pair[1:], device=device), log(2), gradient, mask(list(pair), x))


@every_dtype
@pytest.mark.parametrize("options", [{"z_loss": 0.1}, {"softcap": 5.0}], ids=str)
def test_masked_vocabulary_in_random_rows(device, dtype, options):
    x, target = random_rows(dtype, device)
    target = torch.where(target < 0, target, target % 100 + 200)  # the other tiles are all masked
    for result in check_rows(x, target, mask(slice(200, 300), x), **options):
        assert all(tensor.isfinite().all() for tensor in result.values())


@every_dtype
def test_masked_target_has_infinite_loss(device, dtype):
    x = torch.zeros(1, 3, dtype=dtype, device=device)
    check_values(x, first_class(x), inf, [-1, 0.5, 0.5], mask([1, 2], x))


@every_dtype
def test_zero_times_minus_infinity(device, dtype):
    x, target = random_rows(dtype, device)
    bias = mask(slice(CLASSES // 2, None), x)
    target[0] = CLASSES - 1
    for result in check_rows(x, target, bias, weight=bias.exp(), label_smoothing=0.1):
        assert result["loss"].isfinite().all()


@every_dtype
@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "not-skipping"])
def test_garbage_in_an_ignored_row(device, dtype, skip):
    flashloss.configure(skip_ignored_tokens=skip)
    x, target = random_rows(dtype, device)
    input, linear_weight = head_giving(x)
    input[1, 0::3], input[1, 1::3], input[1, 2::3] = nan, inf, -inf
    for upstream, how in calls(x):
        for options in ({}, all_options(x)):
            result = check_call((input, linear_weight, target), upstream, **how | options)
            assert not result["grad_input"][1].any()


@every_dtype
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_nan_in_a_kept_row_shows_there_alone(device, dtype, softcap):
    x, target = random_rows(dtype, device)
    input, linear_weight = head_giving(x)
    input[2, 5] = nan
    others = torch.arange(ROWS, device=device) != 2
    for upstream, how in calls(x):
        result = run_linear(input, linear_weight, target, upstream, softcap=softcap, **how)
        assert result["loss"].sum().isnan() and result["grad_input"][2].isnan().all()
        assert result["grad_input"][others].isfinite().all()
        assert "logprob" not in result or result["logprob"][others].isfinite().all()


@every_dtype
@pytest.mark.parametrize("column", [0, 200, CLASSES - 1])
@pytest.mark.parametrize("others", [0, -inf])
def test_nan_in_one_class_shows(device, dtype, column, others):
    x, target = random_rows(dtype, device)
    bias = x.new_full((CLASSES,), others)
    bias[1], bias[column] = 50, nan
    kept = target != -100
    for upstream, how in calls(x):
        result = run_linear(*head_giving(x), target, upstream, linear_bias=bias, **how)
        assert result["loss"].sum().isnan() and result["grad_input"][kept].isnan().all()
        assert not result["grad_input"][~kept].any()


@every_dtype
@pytest.mark.parametrize("logit_scale", [1.0, -1.0, 0.0])
def test_the_first_of_tied_maxima_is_the_argmax(device, dtype, logit_scale):
    x, target = random_rows(dtype, device)
    x.div_(4).round_()
    x[0] = 0
    for row, columns in enumerate([(1, 2), (7, 8), (191, 192), (3, 388), (387, 388)], 7):
        x[row, list(columns)] = 9 * (logit_scale or 1)
    check_rows(x, target, logit_scale=logit_scale)


@every_dtype
def test_options_together(device, dtype):
    x = torch.tensor([[1, 2, 3], [0, 0, 0], [2, 0, -1]], dtype=dtype, device=device)
    target = torch.tensor([0, -100, 2], device=device)
    mean, *_ = check_rows(x, target, weight=x.new_tensor([1, 2, 4]), label_smoothing=0.2)
    assert_value(mean["loss"], 2.73448, digits=6)
