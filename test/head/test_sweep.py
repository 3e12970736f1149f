"""The sweep over the classes: its slabs and blocks, when it runs, and the memory that it saves."""

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, forbidding_syncs
from gemms import multiplications, products
from memory import footprint_on, peak_bytes_on
from problems import (
    all_options,
    every_dtype,
    every_narrow_dtype,
    every_reduction,
    head,
    learned,
    normal,
    picks_for,
    random_head,
)
from routes import capture, check_linear, check_linear_log_probs, run_linear

pytestmark = pytest.mark.usefixtures("general_head")
BF16, MIB = torch.bfloat16, 2**20
TOKENS, CLASSES = 45, 1003
# A slab holds the logits of as many tokens as a chunk would, and a block has eight times as many.
SWEEPS = {
    "one block": {"low_memory": True, "chunk_size": 8},
    "three blocks": {"low_memory": True, "chunk_size": 2},
}
every_sweep = pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)


def unrounded(dtype):
    return {"logits_dtype": torch.float32} if dtype.itemsize == 2 else {}


@every_dtype
@every_reduction
@every_sweep
@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "not-skipping"])
def test_against_float64(device, dtype, reduction, sweep, skip):
    flashloss.configure(skip_ignored_tokens=skip)
    input, linear_weight, target = tensors = random_head(TOKENS, CLASSES, dtype, device, 24)
    options = sweep | {"reduction": reduction}
    check_linear(*tensors, **options)
    input[target == -100] = torch.nan
    options |= all_options(input @ linear_weight.T) | unrounded(dtype)
    options["linear_bias"] = normal(CLASSES, dtype, device, 1)
    check_linear(*tensors, return_stats=True, **options)
    check_linear(*tensors, frozen=["input"], **options | {"softcap": None})


@every_dtype
@every_sweep
def test_picks_and_learned_scales(device, dtype, sweep):
    input, linear_weight, target = random_head(TOKENS, CLASSES, dtype, device, 24)
    options = sweep | unrounded(dtype)
    check_linear_log_probs(
        input, linear_weight, picks_for((TOKENS,), CLASSES, 5, device), **options
    )
    options["logit_scale"] = learned(-1.5, dtype, device)
    options["temperature"] = learned(0.75, dtype, device)
    check_linear(input, linear_weight, target, label_smoothing=0.1, **options)


@every_sweep
def test_a_confident_token_whose_logits_depend_on_the_shape_of_the_gemm(device, sweep):
    input, linear_weight, target = random_head(TOKENS, CLASSES, torch.float32, device, 1000)
    input += 12 * linear_weight[torch.randint(CLASSES, (TOKENS,))]
    options = sweep | {"reduction": "none", "return_stats": True}
    for chunk_size in (1, sweep["chunk_size"]):
        options["chunk_size"] = chunk_size
        check_linear(input, linear_weight, target, {"entropy": 1.0}, **options)


@every_sweep
@pytest.mark.parametrize("scale", [1.0, -1.0])
def test_huge_logits_that_tie_give_no_probability_above_1(device, sweep, scale):
    """A slab may round a logit to above the maximum that its chunk had."""
    input, linear_weight, target = random_head(TOKENS, CLASSES, torch.float32, device, 1000, 1e9)
    linear_weight[500:] = linear_weight[: CLASSES - 500].clone()
    for chunk_size in (1, sweep["chunk_size"]):
        options = sweep | {"chunk_size": chunk_size, "logit_scale": scale, "reduction": "sum"}
        bias = torch.zeros(CLASSES, device=device)
        result = run_linear(input, linear_weight, target, linear_bias=bias, **options)
        assert result["grad_linear_bias"].abs().max() <= TOKENS
        assert result["grad_input"].isfinite().all()


def trained(tokens, classes, dtype, device, hidden):
    input, linear_weight, target = head(tokens, classes, dtype, device, hidden)
    return input.requires_grad_(), linear_weight.requires_grad_(), target.clamp_(min=0)


def step_of(input, linear_weight, target, **options):
    def step():
        loss = flashloss.linear_cross_entropy(input, linear_weight, target, **options)
        leaves = [x for x in (input, linear_weight) if x.requires_grad]
        return torch.autograd.grad(loss, leaves, torch.rand_like(loss))

    return step


@every_narrow_dtype
@pytest.mark.parametrize("way", ["argument", "setting", "each token's own upstream"])
def test_it_holds_no_float32_copy_of_the_gradient(device, dtype, way):
    input, linear_weight, target = trained(16, 40000, dtype, device, 128)
    options = {"argument": {"low_memory": True}, "setting": {}}.get(way, {"reduction": "none"})
    flashloss.configure(low_memory=way == "setting")
    step = step_of(input, linear_weight, target, chunk_size=1, **options)
    assert peak_bytes_on(device, step) < 1.3 * linear_weight.nbytes


def test_the_cpu_widens_nothing_whole():
    input, linear_weight, target = trained(4, 2**17, torch.float16, "cpu", 256)
    peak = footprint_on("cpu", step_of(input, linear_weight, target, chunk_size=2, z_loss=0.1)).peak
    assert peak < 3 * linear_weight.nbytes + 100 * MIB


def test_the_call_overrules_the_setting(device):
    tensors = trained(TOKENS, CLASSES, BF16, device, 16)
    flashloss.configure(low_memory=True)

    def gemms(input, linear_weight, target, **options):
        step = step_of(input, linear_weight, target, **{"chunk_size": 8} | options)
        return multiplications(step) / (TOKENS * linear_weight.numel())

    assert gemms(*tensors) == 4
    assert gemms(*tensors, low_memory=False) == 3
    assert gemms(*tensors, chunk_size=None) == 3  # one chunk
    assert gemms(tensors[0], tensors[1].detach(), tensors[2]) == 2


def test_the_backward_follows_the_setting_of_its_forward(device):
    input, linear_weight, target = trained(TOKENS, CLASSES, BF16, device, 16)
    expected = run_linear(input, linear_weight, target, **SWEEPS["one block"])
    with flashloss.configure(low_memory=True):
        loss = flashloss.linear_cross_entropy(input, linear_weight, target, chunk_size=8)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(loss, linear_weight, retain_graph=True)
        assert_same_bits(gradient, expected["grad_linear_weight"])


@pytest.mark.parametrize("picks", [None, 3])
def test_so_many_classes_that_the_forward_takes_slabs_too(device, picks):
    tokens, classes = 70, 2**19 + 8
    input, linear_weight, _ = random_head(tokens, classes, torch.float64, device, 2)
    index = picks_for((tokens,), classes, picks, device).clamp(min=0)
    upstream = normal(index.shape, torch.float64, device)
    options = {"function": flashloss.linear_log_probs, "low_memory": True}
    results = []
    counts = products(
        lambda: results.append(run_linear(input, linear_weight, index, upstream, **options))
    )
    assert len(counts) == 8 and all(count % tokens == 0 for _, count in counts)

    def stock(input, linear_weight, index, linear_bias):
        logs = (input @ linear_weight.T).log_softmax(1)
        return logs.gather(1, index.view(tokens, -1)).view(index.shape)

    expected = run_linear(input, linear_weight, index, upstream, function=stock)
    torch.testing.assert_close(results[0], expected, rtol=1e-10, atol=1e-13)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("low_memory", "bound"), [(False, 1024 * MIB), (True, 256 * MIB)])
def test_the_scratch_memory_of_ten_million_classes(cuda, dtype, low_memory, bound):
    input, linear_weight, target = trained(2048, 10**7, dtype, cuda, 264)
    by_class = 4 * len(linear_weight) * 4  # a few float32 numbers
    for options in ({}, {"reduction": "none", "label_smoothing": 0.1}):
        options |= {"low_memory": low_memory}
        for weight in (linear_weight, linear_weight.detach()):
            peak = peak_bytes_on(cuda, step_of(input, weight, target, **options))
            assert peak - weight.requires_grad * weight.nbytes < bound * 17 / 16 + by_class


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@every_narrow_dtype
@every_sweep
def test_it_needs_no_host(cuda, dtype, sweep):
    flashloss.configure(skip_ignored_tokens=False)
    tensors = head(TOKENS, CLASSES, dtype, cuda)
    graph, replayed = capture(lambda: run_linear(*tensors, **sweep))
    graph.replay()
    with forbidding_syncs():
        eager = run_linear(*tensors, **sweep)
    assert_same_bits(eager, replayed)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, dynamic):
    def function(input, linear_weight, target, linear_bias):
        return flashloss.linear_cross_entropy(input, linear_weight, target, **SWEEPS["one block"])

    torch.compiler.reset()
    function = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    tensors = head(TOKENS, CLASSES, BF16, device)
    result = run_linear(*tensors, function=function)
    assert_all_close(result, reference.linear_cross_entropy(*tensors, {"loss": 1.0}))
    assert_same_bits(result, run_linear(*tensors, **SWEEPS["one block"]))
