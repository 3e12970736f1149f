"""The kernels for narrow heads: when they run, the edges of their tiles, and their options.

The logits must never be rounded, so the data is random and the reference is at its tightest. The
head's hard cases reach these kernels too, through the fixture `each_back_end`.
"""

import itertools
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, forbidding_syncs, noting, peak_bytes
from gemms import has_own_gemm, is_narrow, narrow_heads
from problems import (
    LAYOUTS,
    every_narrow_dtype,
    every_reduction,
    lay_out,
    learned,
    normal,
    random_head,
    uniform,
)
from routes import capture, check_linear, check_linear_log_probs, run_linear

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
UNROUNDED = {"logits_dtype": FP32}
MANY = 40001  # classes, with which these kernels run unasked
LEAVES = ("input", "linear_weight", "linear_bias")
every_width = pytest.mark.parametrize("hidden", [64, 128, 256])


@pytest.fixture
def narrow(cuda):
    with narrow_heads():
        yield cuda


def check(tensors, upstream=None, frozen=(), **options):
    __tracebackhide__ = True
    assert is_narrow(*tensors, **options)
    return check_linear(*tensors, upstream, frozen, **UNROUNDED, **options)


@pytest.mark.parametrize(
    ("dtype", "classes", "hidden", "options", "expected"),
    [
        (BF16, MANY, 1, {}, True),
        (FP16, MANY, 256, {"reduction": "none", "z_loss": 0.1, "chunk_size": 2}, True),
        (BF16, MANY, 64, {"logit_scale": 20.0, "temperature": 0.5} | UNROUNDED, True),
        (BF16, 400000, 256, {}, True),
        (BF16, 400000, 264, {}, False),
        (BF16, 100, 64, {}, False),
        (FP32, MANY, 64, {}, False),
        (BF16, MANY, 64, {"logits_dtype": BF16}, False),
        (BF16, MANY, 64, {"label_smoothing": 0.1}, False),
        (BF16, MANY, 64, {"softcap": 30.0}, False),
        (BF16, MANY, 64, {"logit_scale": -1.0}, False),
        (BF16, MANY, 64, {"return_stats": True}, False),
    ],
    ids=str,
)
def test_when_they_run(device, dtype, classes, hidden, options, expected):
    tensors = random_head(3, classes, dtype, device, hidden)
    assert is_narrow(*tensors, **options) == (expected and device == "cuda")


def test_our_own_gemm_keeps_the_widest_with_few_classes(cuda):
    assert is_narrow(*random_head(3, MANY, BF16, cuda, 136)) != has_own_gemm(cuda)


def test_a_learned_scale_gets_its_gradient(narrow):
    result = check_linear(
        *random_head(9, 33, BF16, narrow, 8), logit_scale=learned(2, BF16, narrow)
    )
    assert "grad_logit_scale" in result


@every_narrow_dtype
@pytest.mark.parametrize("hidden", [1, 50, 64, 72, 128, 136, 256])
def test_edges_of_the_tiles(narrow, dtype, hidden):
    """A block has 64 or 128 rows, a tile 32 to 128 columns, and a segment 256 classes or more."""
    sizes = zip(
        (1, 31, 64, 127, 128, 129, 257, 700), (257, 128, 513, 1, 256, 65, 127, 33), strict=True
    )
    for (tokens, classes), has_bias in itertools.product(sizes, [False, True]):
        input, linear_weight, target = random_head(tokens, classes, dtype, narrow, hidden)
        bias = normal(classes, FP32, narrow) if has_bias else None
        with noting(f"{tokens} tokens, {classes} classes, {has_bias=}"):
            # Every token is kept, or the kernels would see another count.
            check((input, linear_weight, target.clamp(min=0)), linear_bias=bias, reduction="none")


@every_width
def test_a_target_in_every_column_and_row_of_a_tile(narrow, hidden):
    input, linear_weight, _ = random_head(389, 389, BF16, narrow, hidden)
    order = torch.arange(389, device=narrow)
    for target in (order, torch.randperm(389, device=narrow), order // 200):
        check((input, linear_weight, target), reduction="none")


@every_narrow_dtype
@every_width
@pytest.mark.parametrize(("tokens", "classes"), [(5, 300001), (2100, 9001), (70001, 300)])
def test_long_sweeps_and_their_parts(narrow, dtype, hidden, tokens, classes):
    """The last has more tokens than one launch takes, and cuts the backward's sweep too."""
    tensors = random_head(tokens, classes, dtype, narrow, hidden, deviation=4)
    bias = torch.linspace(0, 9, classes, device=narrow)  # so that the maximum keeps rising
    check(tensors, normal(tokens, FP32, narrow, 1), linear_bias=bias, reduction="none")


@every_narrow_dtype
@every_reduction
@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "not-skipping"])
def test_all_options_and_any_frozen_operands(narrow, dtype, reduction, skip):
    flashloss.configure(skip_ignored_tokens=skip)
    input, linear_weight, target = tensors = random_head(150, 600, dtype, narrow, 72)
    input[target == -100] = nan
    options = {
        "linear_bias": normal(600, dtype, narrow, 1),
        "weight": uniform(600, dtype, narrow),
        "sample_weight": uniform(150, dtype, narrow),
        "logit_scale": 1.5,
        "temperature": 0.8,
        "z_loss": 0.01,
    }
    for count in range(len(LEAVES)):
        for frozen in itertools.combinations(LEAVES, count):
            with noting(f"{frozen} frozen"):
                check(tensors, frozen=frozen, reduction=reduction, **options)


@every_narrow_dtype
def test_a_float32_bias_that_masks_whole_segments(narrow, dtype):
    input, linear_weight, target = random_head(40, 3000, dtype, narrow, 64)
    bias = normal(3000, FP32, narrow, 1) + 1e3
    bias[:1000], bias[1500:], bias[1001::2] = -inf, -inf, -inf
    index = torch.where(target < 0, target, target % 250 * 2 + 1000)
    result = check_linear_log_probs(input, linear_weight, index, linear_bias=bias, **UNROUNDED)
    assert all(tensor.isfinite().all() for tensor in result.values())


@every_narrow_dtype
@every_width
def test_confident_tokens_keep_their_relative_accuracy(narrow, dtype, hidden):
    """In float16 too, since an upstream gradient can bring their gradients into its range."""
    target = torch.randperm(2000, device=narrow)[:hidden]
    input = torch.eye(hidden, dtype=dtype, device=narrow)
    linear_weight = normal((2000, hidden), dtype, narrow, 1)
    linear_weight[target, torch.arange(hidden, device=narrow)] = 50
    upstream = uniform(hidden, FP32, narrow) * 1e19
    result = check((input, linear_weight, target), upstream, reduction="none")
    assert result["loss"].min() > 0 and result["loss"].max() < 1e-17
    assert result["grad_linear_weight"].abs().max() > 1


@every_width
@pytest.mark.parametrize("size", [1e4, 1e15])
def test_both_sweeps_see_the_same_logits(narrow, hidden, size):
    """One bit of these logits is many nats, so each token must find its maximum again exactly."""
    input, linear_weight, target = random_head(300, 700, BF16, narrow, hidden)
    bias = normal(700, FP32, narrow, size**2)
    result = run_linear(
        input * size, linear_weight * size, target, linear_bias=bias, reduction="sum"
    )
    assert result["grad_linear_bias"].eq(result["grad_linear_bias"].round()).all()
    assert result["grad_linear_bias"].sum() == 0


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
def test_views_whose_gaps_hold_nan(narrow, layout):
    tensors = [lay_out(tensor, layout) for tensor in random_head(130, 197, BF16, narrow, 56)]
    check(tensors, linear_bias=lay_out(normal(197, BF16, narrow), layout))


@every_narrow_dtype
@every_width
def test_a_token_has_the_same_bits_in_any_batch_and_mode(narrow, cuda, dtype, hidden):
    input, linear_weight, target = random_head(5000, MANY, dtype, cuda, hidden, deviation=8)
    bias = normal(MANY, FP32, cuda)

    def values(rows, trained=()):
        operands = [input[rows], linear_weight.detach()]
        for place in trained:
            operands[place].requires_grad_()
        return flashloss.linear_log_probs(*operands, target[rows], linear_bias=bias)

    everything = torch.arange(5000, device=cuda)
    whole = values(everything)
    batches = [everything[i : i + 1] for i in (0, 127, 128, 4999)]
    batches += [everything[5:300], torch.randperm(5000, device=cuda), everything.repeat(9)]
    for rows, trained in itertools.product(batches, [(), (0,), (1,), (0, 1)]):
        with noting(f"{len(rows)} tokens, gradients for {trained}"):
            assert_same_bits(values(rows, trained), whole[rows])


@every_narrow_dtype
@every_width
def test_every_run_has_the_same_bits(narrow, cuda, dtype, hidden):
    input, linear_weight, target = random_head(3000, MANY, dtype, cuda, hidden)
    tensors, bias = (input, linear_weight, target.clamp(max=20)), normal(MANY, FP32, cuda)
    first = run_linear(*tensors, linear_bias=bias)
    for _ in range(10):
        assert_same_bits(run_linear(*tensors, linear_bias=bias), first)


def test_a_second_backward_has_the_same_bits(narrow):
    *leaves, target = random_head(130, 600, BF16, narrow, 64)
    loss = flashloss.linear_cross_entropy(*(leaf.requires_grad_() for leaf in leaves), target)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert_same_bits(torch.autograd.grad(loss, leaves[1], retain_graph=True)[0], first[1])
    for again, expected in zip(torch.autograd.grad(loss, leaves), first, strict=True):
        assert_same_bits(again, expected)


@every_narrow_dtype
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_they_need_no_host(narrow, dtype):
    flashloss.configure(skip_ignored_tokens=False)
    tensors, upstream = random_head(130, 1001, dtype, narrow, 64), normal(130, FP32, narrow)
    options = UNROUNDED | {"reduction": "none"}
    graph, replayed = capture(lambda: run_linear(*tensors, upstream, **options))
    upstream /= 64
    graph.replay()
    with forbidding_syncs():
        eager = run_linear(*tensors, upstream, **options)
    assert_same_bits(eager, replayed)
    expected = reference.linear_cross_entropy(*tensors, {"loss": upstream}, **options)
    assert_all_close(replayed, expected)


@pytest.mark.parametrize("hidden", [50, 64])
@pytest.mark.parametrize("frozen", [(), ("input",)], ids=str)
def test_compiled_code_has_the_same_bits(cuda, hidden, frozen):
    torch.compiler.reset()
    compiled = torch.compile(flashloss.linear_log_probs, backend="aot_eager", fullgraph=True)
    for tokens in (130, 70):  # the second is symbolic
        tensors = *random_head(tokens, MANY, BF16, cuda, hidden), normal(tokens, FP32, cuda), frozen
        assert_same_bits(
            run_linear(*tensors, function=compiled),
            run_linear(*tensors, function=flashloss.linear_log_probs),
        )


def test_the_weight_gets_no_float32_sum(cuda):
    *leaves, target = random_head(4096, 2**21, BF16, cuda, 64)

    def step():
        loss = flashloss.linear_cross_entropy(*(leaf.requires_grad_() for leaf in leaves), target)
        torch.autograd.grad(loss, leaves)

    assert peak_bytes(step) < 1.1 * leaves[1].nbytes


@pytest.mark.large
def test_a_weight_of_more_than_2_to_the_31_elements(cuda):
    classes, last = 2**23 + 1001, slice(-2000, None)
    input, few, target = random_head(70, 2000, BF16, cuda, 256)
    linear_weight = F.pad(few, (0, 0, classes - 2000, 0))
    bias = F.pad(torch.zeros(2000, device=cuda), (classes - 2000, 0), value=-inf)
    moved = torch.where(target < 0, target, target + (classes - 2000))
    result = run_linear(input, linear_weight, moved, linear_bias=bias)
    for name in ("grad_linear_weight", "grad_linear_bias"):
        assert not result[name][: last.start].any()
        result[name] = result[name][last]
    expected = reference.linear_cross_entropy(input, few, target, {"loss": 1}, **UNROUNDED)
    assert_all_close(result, expected)
