"""The head's own GEMM, which runs for bfloat16 on compute capability 9.0: the edges of its tiles,
and every option in its epilogue. Elsewhere the same calls check the library's GEMM.

The logits must never be rounded, so the data is random and the reference is at its tightest.
"""

import itertools
from functools import partial

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, forbidding_syncs, noting
from gemms import has_own_gemm, require_own_gemm, uses_own_gemm
from problems import (
    LAYOUTS,
    all_options,
    every_reduction,
    lay_out,
    learned,
    normal,
    picks_for,
    random_head,
    uniform,
)
from routes import capture, check_linear, check_linear_log_probs, every_way, run_linear

pytestmark = pytest.mark.usefixtures("general_head")
BF16 = torch.bfloat16
UNROUNDED = {"logits_dtype": torch.float32}
STATS = UNROUNDED | {"reduction": "none", "return_stats": True}

# A tile has 128 tokens, 192 classes and 64 hidden values, and a cluster has two along the tokens.
TOKENS = (1, 127, 128, 129, 255, 256, 257)
CLASSES = (1, 191, 192, 193, 385)
HIDDEN = (8, 56, 64, 72, 520)


def check_each_output(tensors, **options):
    """A pass that writes exponentials, one that writes logits, and one that writes nothing."""
    __tracebackhide__ = True
    input, _, target = tensors
    check_linear(*tensors, **UNROUNDED, **options)
    upstream = {name: normal(target.shape, BF16, input.device) for name in ("logprob", "entropy")}
    check_linear(*tensors, upstream, max_saved_bytes=0, **STATS, **options)
    with torch.no_grad():
        stats = flashloss.linear_cross_entropy(*tensors, **STATS, **options)
    assert_all_close(
        stats._asdict(), reference.linear_cross_entropy(*tensors, {}, **STATS, **options)
    )


@pytest.mark.parametrize("tokens", TOKENS)
def test_edges_of_the_tiles(device, tokens):
    sizes = itertools.product(CLASSES, HIDDEN) if has_own_gemm(device) else [(193, 8)]
    for classes, hidden in sizes:
        input, linear_weight, target = random_head(tokens, classes, BF16, device, hidden)
        # Every token is kept, or the GEMM would see another count.
        tensors = input, linear_weight, target.clamp(min=0)
        bias = normal(classes, BF16, device) if hidden % 16 else None
        with noting(f"{classes} classes, hidden size {hidden}"):
            check_each_output(tensors, linear_bias=bias)


def test_a_target_in_every_column_and_row_of_a_tile(device):
    input, linear_weight, _ = random_head(389, 389, BF16, device, 8)
    for target in (torch.arange(389, device=device), torch.randperm(389, device=device)):
        check_each_output((input, linear_weight, target))


@pytest.mark.parametrize(
    ("tokens", "classes", "hidden"),
    [(330, 50257, 72), (2100, 9000, 520), (130, 70001, 8), (40000, 200, 64), (4500, 2000, 4096)],
)
@pytest.mark.parametrize("softcap", [None, 9.0])
def test_several_tiles_for_every_multiprocessor(cuda, tokens, classes, hidden, softcap):
    """The last has more hidden states than stay in the cache, so its tokens come in bands."""
    tensors = random_head(tokens, classes, BF16, cuda, hidden)
    check_each_output(tensors, softcap=softcap, chunk_size=tokens)


OPTIONS = {
    "none": {},
    "scale": {"logit_scale": 0.3, "temperature": 0.7},
    "negative scale": {"logit_scale": -2.0},
    "zero scale": {"logit_scale": 0.0},
    "softcap": {"softcap": 5.0, "temperature": 0.7},
    "softcap and negative scale": {"softcap": 5.0, "logit_scale": -2.0},
    "softcap and zero scale": {"softcap": 5.0, "logit_scale": 0.0},
    "widest softcap": {"softcap": 64.0, "logit_scale": 30.0},
    "cold": {"temperature": 0.02},
    "z-loss": {"z_loss": 0.05},
    "smoothing": {"label_smoothing": 0.2},
    "smoothing and negative scale": {"label_smoothing": 1.0, "logit_scale": -0.5},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@every_way
def test_each_option(device, options, way):
    tensors = random_head(40, 389, BF16, device, 24)
    options = options | way | UNROUNDED | {"linear_bias": normal(389, BF16, device, 1)}
    check_linear(*tensors, reduction="none", **options)
    upstream = {name: normal(40, BF16, device) for name in ("loss", "logprob", "lse")}
    check_linear(*tensors, upstream, reduction="none", return_stats=True, **options)
    check_linear(*tensors, return_stats=True, **options)
    check_linear(*tensors, **options)


@every_reduction
@every_way
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "not-skipping"])
def test_all_options(device, reduction, way, label_smoothing, skip):
    flashloss.configure(skip_ignored_tokens=skip)
    input, linear_weight, target = random_head(50, 389, BF16, device, 72)
    input[target == -100] = torch.nan
    options = all_options(input @ linear_weight.T) | way | UNROUNDED
    options |= {"linear_bias": normal(389, BF16, device, 1), "label_smoothing": label_smoothing}
    check_linear(input, linear_weight, target, reduction=reduction, **options)


@every_way
@pytest.mark.parametrize("scale", [1.5, -0.5, 0.0])
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_scales_that_are_tensors(device, way, scale, softcap):
    tensors = random_head(40, 389, BF16, device, 24)
    options = way | UNROUNDED | {"softcap": softcap, "logit_scale": learned(scale, BF16, device)}
    options |= {"temperature": 0.75 if softcap else learned(0.75, BF16, device)}
    for frozen in ([], ["logit_scale", "temperature"]):
        for reduction in ("none", "mean"):
            also_frozen = {"frozen": [*frozen, *way.get("frozen", [])]}
            check_linear(*tensors, reduction=reduction, **options | also_frozen)


@every_way
@pytest.mark.parametrize("classes", [8192, 8197])
@pytest.mark.parametrize("deviation", [2.0, 12.0])
def test_exponentials_that_are_corrected_afterwards(cuda, way, classes, deviation):
    """With this many classes, smoothing and the entropy's gradient do without the logits."""
    require_own_gemm(device := cuda)
    tensors = random_head(40, classes, BF16, device, 24, deviation)
    options = way | {"linear_bias": normal(classes, BF16, device, 1), "temperature": 0.7}
    upstream = {name: normal(40, BF16, device) for name in ("loss", "logprob", "entropy")}
    stats = options | {"reduction": "none", "return_stats": True}
    check_linear(*tensors, label_smoothing=0.3, z_loss=0.01, **options)
    check_linear(*tensors, label_smoothing=1.0, logit_scale=learned(-0.5, BF16, device), **options)
    check_linear(*tensors, {"entropy": upstream["entropy"]}, **stats)
    check_linear(*tensors, upstream, label_smoothing=0.1, **stats)
    options["linear_bias"][-1] = -torch.inf
    tensors[2].clamp_(max=classes - 2)
    assert check_linear(*tensors, label_smoothing=0.1, **options)["loss"].isinf()


@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "not-skipping"])
@pytest.mark.parametrize(("deviation", "offset"), [(0.002, 0.0), (0.1, 0.0), (0.1, -9.0)])
@pytest.mark.parametrize("flat_rows", [slice(None), slice(-1, None)], ids=["all", "one"])
@pytest.mark.parametrize("in_parts", [False, True], ids=["kept", "in parts"])
def test_the_entropy_of_nearly_uniform_rows(cuda, skip, deviation, offset, flat_rows, in_parts):
    """Rounded exponentials would drown the differences of their logits."""
    require_own_gemm(cuda)
    flashloss.configure(skip_ignored_tokens=skip)
    input, linear_weight, target = random_head(300, 8200, BF16, cuda, 64, deviation=2.0)
    input[flat_rows] *= deviation / 2
    target[-1] = 0
    bias = torch.full((8200,), offset, device=cuda)
    bias[1:99] = -1e4
    input.requires_grad_(), linear_weight.requires_grad_()
    if in_parts:
        loss = flashloss.linear_token_loss(
            input, linear_weight, target, lambda _, x: x, linear_bias=bias, chunk_size=128
        )
    else:
        options = {"reduction": "none", "return_stats": True, "linear_bias": bias}
        loss = flashloss.linear_cross_entropy(input, linear_weight, target, **options).entropy.sum()
    logs = (input.double() @ linear_weight.double().T + bias).log_softmax(1)
    wide = (
        -(logs.exp() * (logs - (logs.exp() * logs).sum(1, keepdim=True))) @ linear_weight.double()
    )
    errors = (torch.autograd.grad(loss, input)[0] - wide).norm(dim=1) / wide.norm(dim=1)
    assert errors[target >= 0].max() < torch.finfo(BF16).eps


@pytest.mark.parametrize(
    ("output", "deviation"), [("loss", 0.1), *itertools.product(["loss", "entropy"], [2.0, 12.0])]
)
def test_a_correction_errs_as_a_logit_that_is_off_by_half_an_epsilon(cuda, output, deviation):
    """The reference would allow for far more, where the logits are large."""
    require_own_gemm(cuda)
    input, linear_weight, target = tensors = random_head(300, 8200, BF16, cuda, 64, deviation)
    options = {"label_smoothing": 0.5, "reduction": "none", "return_stats": True}
    upstream = normal(300, BF16, cuda)
    result = run_linear(*tensors, {output: upstream}, **options)
    expected = reference.linear_cross_entropy(*tensors, {output: upstream}, **options | UNROUNDED)
    hidden, weight = input.double(), linear_weight.double()
    logs = (hidden @ weight.T).log_softmax(1)
    # How fast a class's gradient changes with its logit.
    moved = logs.exp() * (upstream.abs() * (target >= 0))[:, None]
    if output == "entropy":
        moved *= 1 + (logs - (logs.exp() * logs).sum(1, keepdim=True)).abs()
    moved *= torch.finfo(BF16).eps / 2 / torch.finfo(torch.float32).eps
    for name, slack in [
        ("grad_input", moved @ weight.abs()),
        ("grad_linear_weight", moved.T @ hidden.abs()),
    ]:
        expected[name] = reference.Exact(expected[name].value, expected[name].slack + slack)
    assert_all_close(result, expected)


@every_way
@pytest.mark.parametrize("classes", [1, 389])
@pytest.mark.parametrize("learns", [False, True], ids=["fixed scale", "learned scale"])
def test_confident_tokens_under_a_softcap(device, way, classes, learns):
    """Where the GEMM writes logits, the row kernel has to find the GEMM's maximum among them."""
    input, linear_weight, target = random_head(40, classes, BF16, device, 24)
    bias = torch.full((classes,), -20, dtype=BF16, device=device)
    bias[0] = 20
    options = way | STATS | {"softcap": 30.0, "linear_bias": bias}
    options["logit_scale"] = learned(1.5, BF16, device) if learns else 1.5
    upstream = {name: normal(40, BF16, device) for name in ("logprob", "entropy")}
    check_linear(input, linear_weight, target.clamp(max=0), upstream, **options)


@every_way
def test_upstreams_that_leave_only_the_target(device, way):
    """logprob + lse is the target's logit, so the softmax has a factor of zero."""
    tensors, each = random_head(40, 389, BF16, device, 24), normal(40, BF16, device)
    each[::3] = 0
    check_linear(*tensors, {"logprob": each, "lse": each}, **STATS, **way)


@every_way
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40], ids=["tiny", "huge"])
def test_tiny_and_huge_upstreams(device, way, size):
    tensors = random_head(40, 389, BF16, device, 24, deviation=8)
    upstream = uniform(40, torch.float32, device) * size
    check_linear(*tensors, upstream, reduction="none", **UNROUNDED, **way)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_views_whose_gaps_hold_nan(device, layout):
    tensors = [lay_out(tensor, layout) for tensor in random_head(130, 197, BF16, device, 56)]
    check_each_output(tensors, linear_bias=lay_out(normal(197, BF16, device), layout))


@pytest.mark.parametrize(
    ("dtype", "hidden", "options", "expected"),
    [
        (BF16, 8, {}, True),
        (BF16, 8, {"softcap": 64.0, "z_loss": 0.1, "reduction": "none"}, True),
        (BF16, 8, {"label_smoothing": 0.1} | UNROUNDED, True),
        (BF16, 8, {"label_smoothing": 0.1, "return_stats": True}, True),
        (BF16, 8, {"label_smoothing": 0.1}, False),
        (BF16, 8, {"softcap": 40.0, "temperature": 0.5}, False),
        (BF16, 8, {"logits_dtype": BF16}, False),
        (BF16, 12, {}, False),
        (torch.float16, 8, {}, False),
    ],
    ids=str,
)
def test_when_it_runs(device, dtype, hidden, options, expected):
    tensors = random_head(5, 9, dtype, device, hidden)
    used = uses_own_gemm(lambda: check_linear(*tensors, **options))
    assert used == (expected and has_own_gemm(device))


@every_reduction
def test_it_leaves_the_logits_unrounded_unasked(cuda, reduction):
    require_own_gemm(cuda)
    tensors = random_head(130, 1001, BF16, cuda, 64, deviation=8)
    assert_same_bits(
        run_linear(*tensors, reduction=reduction),
        run_linear(*tensors, reduction=reduction, **UNROUNDED),
    )


def statistics_of(input, linear_weight, target, **options):
    stats = flashloss.linear_cross_entropy(input, linear_weight, target, **STATS | options)
    return torch.stack([stats.logprob, stats.lse, stats.entropy], 1)


@pytest.mark.parametrize("function", ["statistics", "one pick", "three picks"])
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "temperature": 0.7}], ids=str)
def test_a_token_has_the_same_bits_in_any_batch_and_mode(cuda, function, options):
    require_own_gemm(cuda)
    input, linear_weight, _ = random_head(700, 9001, BF16, cuda, 264, deviation=8)
    input[::7] *= 4  # rows whose maximum is far above their target
    index = picks_for((700,), 9001, 3 if function == "three picks" else None, cuda).clamp(min=0)
    function = statistics_of if function == "statistics" else flashloss.linear_log_probs

    def values(rows, trained=(), **how):
        operands = [input[rows], linear_weight.detach()]
        for place in trained:
            operands[place].requires_grad_()
        return function(*operands, index[rows], **options, **how)

    everything = torch.arange(700, device=cuda)
    whole = values(everything)
    batches = [everything[i : i + 1] for i in (0, 127, 128, 699)]
    batches += [everything[5:300], torch.randperm(700, device=cuda)]
    for rows, trained in itertools.product(batches, [(), (0,), (0, 1)]):
        for how in ({}, {"max_saved_bytes": 0}, {"chunk_size": 200}):
            with noting(f"{len(rows)} tokens, gradients for {trained}, {how}"):
                assert_same_bits(values(rows, trained, **how), whole[rows])


def test_every_run_has_the_same_bits(cuda):
    tensors, upstream = (
        random_head(1500, 20001, BF16, cuda, 328),
        {"logprob": normal(1500, BF16, cuda)},
    )
    first = run_linear(*tensors, upstream, **STATS)
    for _ in range(20):
        assert_same_bits(run_linear(*tensors, upstream, **STATS), first)


@pytest.mark.parametrize("hidden", [8, 328])
@pytest.mark.parametrize("replays", [False, True], ids=["eager", "graphs"])
def test_calls_that_share_the_gpu_have_the_same_bits(cuda, hidden, replays):
    """Which block takes a tile depends on what else runs, and no call may take another's."""
    require_own_gemm(cuda)
    flashloss.configure(skip_ignored_tokens=False)
    problems = [random_head(1500 + 300 * i, 40001, BF16, cuda, hidden) for i in range(3)]
    expected = [statistics_of(*tensors) for tensors in problems]
    steps = [partial(statistics_of, *tensors) for tensors in problems]
    if replays:
        steps = [partial(replay, *capture(step)) for step in steps]
    streams, results = [torch.cuda.Stream() for _ in range(4)], []
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[-1]):
        torch.cuda._sleep(10**7)  # which holds a multiprocessor
    for _ in range(5):
        for step, stream, alone in zip(steps, streams[:-1], expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((step(), alone))
    torch.cuda.synchronize()
    for result, alone in results:
        assert_same_bits(result, alone)


def replay(graph, result):
    graph.replay()
    return result.clone()


@every_way
@pytest.mark.parametrize("picks", [None, 4])
def test_picks(device, way, picks):
    input, linear_weight, _ = random_head(130, 389, BF16, device, 72)
    options = way | UNROUNDED | {"linear_bias": normal(389, BF16, device, 1)}
    index = picks_for((130,), 389, picks, device)
    check_linear_log_probs(input, linear_weight, index, **options)
    check_linear_log_probs(input, linear_weight, index, softcap=5.0, logit_scale=-2.0, **options)


@every_way
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_rows_that_outgrow_their_shift_need_no_host(cuda, way):
    flashloss.configure(skip_ignored_tokens=False)
    input, linear_weight, target = tensors = random_head(130, 1001, BF16, cuda, 64)
    upstream, options = normal(130, torch.float32, cuda), way | UNROUNDED | {"reduction": "none"}
    graph, replayed = capture(lambda: run_linear(*tensors, upstream, **options))
    input[::3] *= 50
    graph.replay()
    with forbidding_syncs():
        eager = run_linear(*tensors, upstream, **options)
    options.pop("frozen", None)
    expected = reference.linear_cross_entropy(
        input, linear_weight, target, {"loss": upstream}, **options
    )
    assert_all_close(replayed, expected)
    assert_all_close(eager, expected)


@pytest.mark.large
@pytest.mark.parametrize("output", ["logprob", "entropy"])
def test_a_chunk_of_more_than_2_to_the_31_logits(cuda, output):
    tokens, last = 17000, slice(-70, None)
    input, linear_weight, target = random_head(tokens, 128257, BF16, cuda, 8)
    input[-5:] *= 50
    target.clamp_(min=0)
    upstream = torch.zeros(tokens, device=cuda)
    upstream[last] = 1.5
    options = STATS | {"chunk_size": tokens, "max_saved_bytes": 0}
    result = run_linear(input, linear_weight, target, {output: upstream}, **options)
    expected = reference.linear_cross_entropy(
        input[last], linear_weight, target[last], {output: upstream[last]}, **options
    )
    by_token = {name: x[last] for name, x in result.items() if name != "grad_linear_weight"}
    assert_all_close(result | by_token, expected)
