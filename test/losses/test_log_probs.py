"""`log_probs` and `linear_log_probs`: the log-probabilities of one or K chosen classes a sample."""

from math import exp, inf, log, log1p, nan

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, assert_value
from problems import (
    LAYOUTS,
    dtype_name,
    every_dtype,
    every_narrow_dtype,
    every_path,
    head,
    head_giving,
    lay_out,
    learned,
    normal,
    picks_for,
    random_head,
)
from routes import (
    assert_gradient_value,
    capture,
    check_linear_log_probs,
    check_log_probs,
    differentiate,
    every_way,
    run_linear,
)

SCALING = {"logit_scale": -1.5, "softcap": 12.0, "temperature": 0.8}
one_or_more_picks = pytest.mark.parametrize("picks", [None, 1, 5])


def through_a_head(logits, index, upstream=None, **options):
    """Like `check_log_probs`, for a matrix whose -inf, if any, are the same in each row."""
    bias = torch.where(logits[0] == -inf, -inf, 0).to(logits.dtype)
    tensors = head_giving(logits.nan_to_num(neginf=0))
    result = check_linear_log_probs(*tensors, index, upstream, linear_bias=bias, **options)
    return {"loss": result["loss"], "grad_input": result["grad_linear_weight"].T[: len(logits)]}


both_functions = pytest.mark.parametrize(
    "check", [check_log_probs, through_a_head], ids=["logits", "head"]
)


@every_path
@every_dtype
@pytest.mark.parametrize("picks", [None, 3])
def test_every_kernel(device, path, dtype, picks):
    x = path.logits(dtype, device)
    check_log_probs(x, picks_for(x.shape[:1], x.shape[1], picks, device))


@both_functions
@every_dtype
@one_or_more_picks
@pytest.mark.parametrize("options", [SCALING, {"temperature": 0.5}, {"logit_scale": 0.0}], ids=str)
def test_options(device, check, dtype, picks, options):
    check(normal((13, 333), dtype, device), picks_for((13,), 333, picks, device), **options)


@both_functions
@pytest.mark.parametrize("picks", [None, 1])
@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
def test_learned_scales(device, check, dtype, picks, softcap):
    scales = {
        "logit_scale": learned(1.5, dtype, device),
        "temperature": learned(0.7, dtype, device),
    }
    x, index = normal((13, 333), dtype, device), picks_for((13,), 333, picks, device)
    check(x, index, softcap=softcap, **scales)


@pytest.mark.parametrize("function", ["log_probs", "linear_log_probs"])
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_learned_scales_with_several_picks(device, function, softcap):
    """These come from aten operators, whose error is small only beside a row's largest gradient."""
    input, linear_weight, _ = random_head(13, 333, torch.float64, device, 16)
    tensors = {"input": input @ linear_weight.T}
    if function == "linear_log_probs":
        tensors = {"input": input, "linear_weight": linear_weight}
    tensors["logit_scale"] = learned(1.5, input.dtype, device)
    tensors["temperature"] = learned(0.7, input.dtype, device)
    leaves = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    arguments = leaves | {"index": picks_for((13,), 333, 5, device), "softcap": softcap}
    upstream = {"loss": normal((13, 5), input.dtype, device)}
    result = differentiate(getattr(flashloss, function)(**arguments), leaves, upstream)
    expected = getattr(reference, function)(upstream=upstream, **arguments)
    for name, tensor in result.items():
        torch.testing.assert_close(tensor, expected[name].value, rtol=1e-10, atol=1e-12)


@one_or_more_picks
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((9,), 0),
        ((9,), -1),
        ((9, 5), 0),
        ((2, 9, 5), 1),
        ((2, 5, 9), -1),
        ((9, 2, 3, 4), -4),
        ((0, 9), 1),
    ],
    ids=str,
)
def test_any_dimension_holds_the_classes(device, shape, dim, picks):
    x = normal(shape, torch.float32, device)
    check_log_probs(x, picks_for(x.select(dim, 0).shape, 9, picks, device), dim=dim)


@one_or_more_picks
@pytest.mark.parametrize("tokens", [(), (0,), (3, 0), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
def test_any_number_of_token_dimensions(device, dtype, tokens, picks):
    input, linear_weight, _ = head(tokens, 33, dtype, device)
    check_linear_log_probs(input, linear_weight, picks_for(tokens, 33, picks, device), chunk_size=5)


def test_no_picks_at_all(device):
    input, linear_weight, _ = head(4, 9, torch.bfloat16, device)
    index = torch.zeros(4, 0, dtype=torch.long, device=device)
    for function, tensors in [
        (flashloss.log_probs, [input]),
        (flashloss.linear_log_probs, [input, linear_weight]),
    ]:
        result = function(*(tensor.requires_grad_() for tensor in tensors), index)
        assert result.shape == (4, 0)
        assert not any(gradient.any() for gradient in torch.autograd.grad(result.sum(), tensors))


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
@pytest.mark.parametrize("picks", [None, 3])
def test_views_of_every_argument(device, layout, picks):
    input, linear_weight, _ = head((3, 5), 40, torch.bfloat16, device)
    index = picks_for((3, 5), 40, picks, device)
    upstream = normal(index.shape, torch.float32, device)
    logits, input, linear_weight, index = (
        lay_out(tensor, layout) for tensor in (input @ linear_weight.T, input, linear_weight, index)
    )
    for each in (upstream, 0.5):
        check_log_probs(logits, index, each)
        check_linear_log_probs(input, linear_weight, index, each, linear_bias=linear_weight[:, 0])


@both_functions
@pytest.mark.parametrize("picks", [None, 3])
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8], ids=dtype_name)
def test_index_types(device, check, picks, dtype):
    index = picks_for((13,), 256, picks, device)
    index = index.clamp(min=0) if dtype == torch.uint8 else index
    check(normal((13, 256), torch.bfloat16, device), index.to(dtype))


@every_dtype
@every_way
@one_or_more_picks
@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "not-skipping"])
def test_every_way_through_the_head(device, dtype, way, picks, skip):
    flashloss.configure(skip_ignored_tokens=skip)
    input, linear_weight, _ = head(50, 203, dtype, device)
    index = picks_for((50,), 203, picks, device)
    input[1] = nan  # none of its picks counts
    check_linear_log_probs(input, linear_weight, index, linear_bias=linear_weight[:, 0], **way)


@every_narrow_dtype
@one_or_more_picks
def test_unrounded_logits(device, dtype, picks):
    input, linear_weight, _ = random_head(21, 1001, dtype, device, 24, deviation=8)
    index = picks_for((21,), 1001, picks, device)
    check_linear_log_probs(input, linear_weight, index, logits_dtype=torch.float32)


@both_functions
@every_dtype
def test_negative_and_repeated_indices(device, check, dtype):
    x = torch.zeros(2, 4, dtype=dtype, device=device)
    index = torch.tensor([[2, -1, 2], [-7, -100, -(2**40)]], device=device)
    result = check(x, index, x.new_tensor([[1, 100, 3], [5, 6, 7]]))
    assert_value(result["loss"], [[-log(4), 0, -log(4)], [0, 0, 0]])
    assert_gradient_value(result["grad_input"], [[-1, -1, 3, -1], [0, 0, 0, 0]])


@one_or_more_picks
@every_dtype
def test_garbage_where_no_pick_counts(device, dtype, picks):
    x, index = normal((6, 333), dtype, device), picks_for((6,), 333, picks, device)
    x[1, 0::3], x[1, 1::3], x[1, 2::3] = nan, inf, -inf
    upstream = normal(index.shape, dtype, device)
    expected = check_log_probs(x, index, upstream)
    leaf = x.requires_grad_()
    flashloss.log_probs(leaf, index).backward(
        upstream.masked_fill(index < 0, nan).to(expected["loss"])
    )
    assert_same_bits(leaf.grad, expected["grad_input"])


@both_functions
@every_dtype
def test_upstreams_that_sum_to_zero(device, check, dtype):
    """As in a preference between two classes: the softmax drops out of the gradient."""
    x = normal((3, 200), dtype, device)
    index = torch.tensor([[5, 199], [0, 0], [7, 8]], device=device)
    gradient = torch.zeros(3, 200)
    gradient[0, 5], gradient[0, 199] = 2, -2
    result = check(x, index, x.new_tensor([[2, -2], [1, -1], [0, 0]]))
    assert_gradient_value(result["grad_input"], gradient)


@every_way
def test_upstreams_that_sum_to_zero_on_every_way(device, way):
    input, linear_weight, _ = head(50, 203, torch.bfloat16, device)
    upstream = normal((50, 1), torch.bfloat16, device) * input.new_tensor([1, -2, 1])
    index = picks_for((50,), 203, 3, device).clamp(min=0)
    check_linear_log_probs(input, linear_weight, index, upstream, **way)


@both_functions
@every_dtype
@pytest.mark.parametrize("index", [[0], [[0, -1]], [[1, 0]]], ids=str)
def test_confident_token(device, check, dtype, index):
    x = torch.tensor([[12, 0]], dtype=dtype, device=device)
    index = torch.tensor(index, device=device)
    doubt = 1 / (1 + exp(12))
    result = check(x, index, (index == 0) * 1024.0)
    assert_value(result["loss"][index == 0], -log1p(exp(-12)))
    assert_gradient_value(result["grad_input"], [1024 * doubt, -1024 * doubt])


@both_functions
@every_dtype
def test_picks_far_below_the_maximum(device, check, dtype):
    x = torch.zeros(2, 1000, dtype=dtype, device=device)
    x[:, 700] = 256
    result = check(x, torch.tensor([[0, 700], [700, 999]], device=device), 1.0)
    assert_value(result["loss"], [[-256, -999 * exp(-256)], [-999 * exp(-256), -256]], digits=12)


@both_functions
@every_dtype
def test_masked_classes(device, check, dtype):
    x = torch.tensor([[-inf, 0, 0]] * 2, dtype=dtype, device=device)
    result = check(x, torch.tensor([[0, 1], [-1, 2]], device=device), 1.0)
    assert_value(result["loss"], [[-inf, -log(2)], [0, -log(2)]])
    assert_gradient_value(result["grad_input"], [[1, 0, -1], [0, -0.5, 0.5]])


@pytest.mark.parametrize("picks", [None, 3])
def test_common_offset(device, picks):
    x = normal((9, 333), torch.float32, device) + 3e7
    check_log_probs(x, picks_for((9,), 333, picks, device))


@both_functions
def test_more_picks_than_classes_or_threads(device, check):
    check(normal((3, 7), torch.bfloat16, device), picks_for((3,), 7, 300, device))


@every_dtype
def test_repeated_picks_give_the_same_bits_in_every_run(device, dtype):
    """Many tokens pick the same few classes, so atomic additions would show."""
    input, linear_weight, _ = random_head(600, 200, dtype, device, 16)
    index, upstream = picks_for((600,), 3, 8, device), normal((600, 8), dtype, device)
    options = {"function": flashloss.linear_log_probs, "linear_bias": linear_weight[:, 0]}
    first, *later = (run_linear(input, linear_weight, index, upstream, **options) for _ in range(3))
    for result in later:
        assert_same_bits(result, first)


@pytest.mark.parametrize("picks", [None, 3])
def test_graph_replay_with_other_picks(cuda, picks):
    input, linear_weight, _ = head(50, 203, torch.bfloat16, cuda)
    logits, index = input @ linear_weight.T, picks_for((50,), 203, picks, cuda)
    upstream = normal(index.shape, torch.float32, cuda)

    def step():
        leaf = logits.detach().requires_grad_()
        values = flashloss.log_probs(leaf, index)
        direct = {
            "loss": values.detach(),
            "grad_input": torch.autograd.grad(values, leaf, upstream)[0],
        }
        return direct, run_linear(
            input, linear_weight, index, upstream, function=flashloss.linear_log_probs
        )

    graph, (direct, fused) = capture(step)
    index.random_(-20, 203)
    graph.replay()
    assert_all_close(direct, reference.log_probs(logits, index, {"loss": upstream}))
    assert_all_close(
        fused, reference.linear_log_probs(input, linear_weight, index, {"loss": upstream})
    )


@pytest.mark.parametrize("classes", [3, 100_000])
def test_a_million_picks_of_one_sample(device, classes):
    """Work that is quadratic in the picks would not end."""
    logits = normal((1, classes), torch.float64, device).requires_grad_()
    index = torch.randint(classes, (1, 2**20), device=device)
    upstream = torch.randint(-4, 5, index.shape, device=device).double()
    ours, stock = (
        torch.autograd.grad(picked, logits, upstream)
        for picked in (flashloss.log_probs(logits, index), logits.log_softmax(1).gather(1, index))
    )
    torch.testing.assert_close(ours, stock, rtol=1e-12, atol=1e-10)
