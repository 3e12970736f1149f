"""The language-model head without its logits: its values with every option."""

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_close, assert_same_bits
from problems import (
    LAYOUTS,
    all_options,
    dtype_name,
    every_dtype,
    every_narrow_dtype,
    every_reduction,
    head,
    lay_out,
    normal,
    random_head,
    uniform,
)
from routes import STATS, capture, check_linear, run_linear


@pytest.fixture(params=[True, False], ids=["skipping", "not-skipping"])
def either_way(request):
    flashloss.configure(skip_ignored_tokens=request.param)


@every_dtype
@every_reduction
@pytest.mark.parametrize("chunk_size", [None, 1, 7, 30, 37, 1000])
def test_chunk_sizes(device, either_way, dtype, reduction, chunk_size):
    check_linear(*head(37, 101, dtype, device), reduction=reduction, chunk_size=chunk_size)


@every_dtype
@every_reduction
@pytest.mark.parametrize("return_stats", [False, True])
def test_all_options(device, either_way, dtype, reduction, return_stats):
    input, linear_weight, target = head(45, 333, dtype, device)
    options = all_options(input @ linear_weight.T) | {"linear_bias": linear_weight[:, 0]}
    options |= {"reduction": reduction, "return_stats": return_stats, "chunk_size": 16}
    check_linear(input, linear_weight, target, **options)


@every_dtype
@pytest.mark.parametrize("classes", [1, 2, 1000, 9001, 50257])
def test_vocabularies_on_random_data(device, dtype, classes):
    _, _, target = head(11, classes, dtype, device)
    input, linear_weight = (
        normal((11, 24), dtype, device, 1),
        normal((classes, 24), dtype, device, 0.3),
    )
    bias = normal(classes, dtype, device, 1)
    check_linear(input, linear_weight, target, 64.0, linear_bias=bias, chunk_size=8)


@every_narrow_dtype
@every_reduction
@pytest.mark.parametrize("hidden", [20, 24])
def test_unrounded_logits_as_wide_as_a_trained_models(device, dtype, reduction, hidden):
    tensors = random_head(21, 1001, dtype, device, hidden, deviation=8)
    options = {"reduction": reduction, "linear_bias": normal(1001, dtype, device)}
    for chunk_size in (None, 8):
        check_linear(*tensors, logits_dtype=torch.float32, chunk_size=chunk_size, **options)


@every_narrow_dtype
def test_logits_of_the_inputs_own_type_are_rounded(device, dtype):
    input, linear_weight, target = random_head(21, 1000, dtype, device, 24, deviation=8)
    result = check_linear(input, linear_weight, target, logits_dtype=dtype, reduction="none")
    logits = (input.double() @ linear_weight.double().T).to(dtype)
    expected = reference.cross_entropy(logits, target, {}, reduction="none")["loss"].value
    # The median, since a float32 sum and a float64 one round a few logits apart.
    assert (result["loss"] - expected).abs().median() < 1e-5


@pytest.mark.parametrize("normalizer", [12.5, torch.tensor(300)], ids=["number", "tensor"])
def test_normalizer(device, either_way, normalizer):
    normalizer = normalizer.to(device) if torch.is_tensor(normalizer) else normalizer
    check_linear(*head(37, 101, torch.bfloat16, device), normalizer=normalizer, chunk_size=8)


@pytest.mark.parametrize("tokens", [(), (0,), (3, 0), (3, 13), (2, 3, 4)], ids=str)
@every_reduction
def test_any_number_of_token_dimensions(device, either_way, tokens, reduction):
    sample_weight = uniform(tokens[-1:], torch.float32, device)
    options = {"reduction": reduction, "sample_weight": sample_weight, "chunk_size": 5}
    check_linear(*head(tokens, 33, torch.float32, device), return_stats=True, **options)


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
def test_views_of_every_argument(device, either_way, dtype, layout):
    tensors = [lay_out(tensor, layout) for tensor in head((3, 13), 40, dtype, device)]
    check_linear(*tensors, linear_bias=tensors[1][:, 0], chunk_size=16)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8], ids=dtype_name)
def test_target_types_and_ignore_index(device, either_way, dtype):
    input, linear_weight, target = head(37, 101, torch.float32, device)
    check_linear(input, linear_weight, target.clamp(min=0).to(dtype), ignore_index=0, chunk_size=8)


@every_reduction
def test_garbage_in_ignored_tokens(device, either_way, reduction):
    input, linear_weight, target = head(37, 101, torch.bfloat16, device)
    input[target == -100] = torch.nan
    check_linear(input, linear_weight, target, reduction=reduction, chunk_size=8)


@pytest.mark.parametrize("name", STATS)
def test_gradient_of_one_statistic_alone(device, name):
    upstream = {name: normal(37, torch.float32, device)}
    check_linear(*head(37, 101, torch.float32, device), upstream, return_stats=True, chunk_size=8)


@pytest.mark.parametrize(
    "frozen",
    [["input"], ["linear_weight"], ["input", "linear_weight"], ["linear_weight", "linear_bias"]],
    ids="+".join,
)
@every_reduction
def test_frozen_arguments(device, frozen, reduction):
    tensors = head(37, 101, torch.bfloat16, device)
    options = {"linear_bias": tensors[1][:, 0], "reduction": reduction, "chunk_size": 16}
    check_linear(*tensors, frozen=frozen, **options)


def test_tied_weights(device):
    _, embedding, target = head(37, 101, torch.float32, device)
    tokens = torch.randperm(101, device=device)[:37]
    hidden = embedding.requires_grad_()[tokens]
    flashloss.linear_cross_entropy(hidden, embedding, target, chunk_size=8).backward()
    expected = reference.linear_cross_entropy(hidden, embedding, target, {"loss": 1})
    by_lookup = expected["grad_input"].map(
        lambda rows: rows.new_zeros(embedding.shape).index_copy(0, tokens, rows)
    )
    assert_close(embedding.grad, expected["grad_linear_weight"] + by_lookup)


@every_dtype
@every_reduction
def test_retained_graph(device, dtype, reduction):
    input, linear_weight, target = head(37, 101, dtype, device)
    leaves = {"grad_input": input, "grad_linear_weight": linear_weight}
    for leaf in leaves.values():
        leaf.requires_grad_()
    loss = flashloss.linear_cross_entropy(input, linear_weight, target, reduction=reduction).sum()
    for upstream, retain in ((1.0, True), (-3.0, True), (1.0, True), (0.5, False)):
        gradients = torch.autograd.grad(loss * upstream, [*leaves.values()], retain_graph=retain)
        expected = reference.linear_cross_entropy(
            input, linear_weight, target, {"loss": upstream}, reduction=reduction
        )
        assert_all_close(dict(zip(leaves, gradients, strict=True)), expected)
        for gradient in gradients:
            gradient.fill_(torch.nan)


def test_gradients_of_weights_and_normalizer(device):
    input, linear_weight, target = head(7, 5, torch.float64, device, hidden=3)

    def loss(input, linear_weight, weight, sample_weight, normalizer):
        options = {"weight": weight, "sample_weight": sample_weight, "normalizer": normalizer}
        return flashloss.linear_cross_entropy(input, linear_weight, target, **options)

    leaves = [input, linear_weight, *(uniform(shape, input.dtype, device) for shape in (5, 7, ()))]
    assert torch.autograd.gradcheck(loss, [x.requires_grad_() for x in leaves], fast_mode=True)


def test_a_step_with_a_grad_scaler(device):
    input, linear_weight, target = head(64, 101, torch.float16, device)
    expected = reference.linear_cross_entropy(input, linear_weight, target, {"loss": 1})
    parameter = torch.nn.Parameter(linear_weight.float())
    optimizer, scaler = torch.optim.SGD([parameter], lr=1), torch.amp.GradScaler(device)
    with torch.autocast(device, torch.float16):
        loss = flashloss.linear_cross_entropy(input, parameter, target)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert_close(parameter.grad.half(), expected["grad_linear_weight"])
    assert_same_bits(parameter, linear_weight.float() - parameter.grad)


@pytest.mark.parametrize("name", ["sample_weight", "weight"])
def test_float16_is_not_scaled_for_weights_that_nothing_uses(device, name):
    """1 / (count + 1e-8) is huge for a masked sequence, and for a class that never occurs."""
    input, linear_weight, target = head(64, 4000, torch.float16, device)
    target[target == 0] = 1
    target[:8] = -100
    unused = target == -100 if name == "sample_weight" else torch.arange(4000, device=device) == 0
    weights = torch.where(unused, 1e12, 1 / 256)
    check_linear(input, linear_weight, target, upstream=1024.0, **{name: weights})


def test_graph_replay_with_other_tokens_ignored(cuda):
    input, linear_weight, target = head(64, 1001, torch.bfloat16, cuda)
    upstream = torch.ones((), device=cuda)
    graph, result = capture(
        lambda: run_linear(input, linear_weight, target, upstream, chunk_size=24)
    )
    for ignored in (3, 40):
        target.random_(1001)[:ignored] = -100
        upstream.fill_(ignored)
        graph.replay()
        expected = reference.linear_cross_entropy(input, linear_weight, target, {"loss": upstream})
        assert_all_close(result, expected)
