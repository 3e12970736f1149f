"""The head makes no more GEMMs than its result needs, and holds no more memory than it may."""

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_close, assert_same_bits, peak_bytes
from gemms import multiplications, require_own_gemm
from memory import settled_gpu_bytes
from problems import (
    DTYPES,
    dtype_name,
    every_narrow_dtype,
    every_reduction,
    head,
    normal,
    picks_for,
    random_head,
    uniform,
)
from routes import by_name, run_linear

pytestmark = pytest.mark.usefixtures("general_head")
TOKENS, KEPT, CHUNK = 1024, 256, 128
PLENTY = 2**40
UNREDUCED, FROZEN = {"reduction": "none"}, {"frozen": ["linear_weight"]}
STATS = UNREDUCED | {"return_stats": True}
RANDOM = object()  # stands for an upstream gradient that differs from token to token
three_dtypes = pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)


def mostly_ignored(dtype, device):
    input, linear_weight, target = head(TOKENS, 64, dtype, device)
    target.clamp_(min=0)[torch.arange(TOKENS, device=device) % (TOKENS // KEPT) != 0] = -100
    return input, linear_weight, target


def gemms(tensors, upstream, tokens=KEPT, warm=True, **options):
    """The GEMMs of a step. The head guesses from earlier steps, so by default two come first."""

    def step():
        run_linear(*tensors, upstream, **options)

    for _ in range(2 * warm):
        step()
    return multiplications(step) / (tokens * tensors[1].numel())


# The options, the upstream gradients, and the GEMMs.
COUNTS = {
    "mean": ({}, 1.0, 3),
    "sum": ({"reduction": "sum"}, 1024.0, 3),
    "normalizer": ({"normalizer": 9.0, "label_smoothing": 0.1}, 1.0, 3),
    "mean of a frozen head": (FROZEN, 1.0, 2),
    "mean of a frozen input": ({"frozen": ["input"]}, 1.0, 2),
    "mean with statistics": ({"return_stats": True}, 0.5, 3),
    "each its own": (UNREDUCED, RANDOM, 4),
    "each its own logprob": (STATS, {"logprob": RANDOM}, 4),
    "frozen input": (UNREDUCED | {"frozen": ["input"]}, RANDOM, 3),
    "frozen head": (UNREDUCED | FROZEN, RANDOM, 2),
    "frozen head with options": (UNREDUCED | FROZEN | {"softcap": 9.0, "z_loss": 0.1}, RANDOM, 2),
    "frozen head with smoothing": (UNREDUCED | FROZEN | {"label_smoothing": 0.1}, RANDOM, 2),
    "frozen head's logprob": (STATS | FROZEN, {"logprob": RANDOM}, 2),
    "frozen head's three": (STATS | FROZEN, dict.fromkeys(["loss", "logprob", "lse"], RANDOM), 2),
    "saved": (UNREDUCED | {"max_saved_bytes": PLENTY}, RANDOM, 3),
    "saved logprob": (STATS | {"max_saved_bytes": PLENTY}, {"logprob": RANDOM}, 3),
    "too large to save": (UNREDUCED | {"max_saved_bytes": KEPT * 64}, RANDOM, 4),
    "one chunk": (UNREDUCED | {"chunk_size": None}, RANDOM, 3),
    "one chunk, never saved": (UNREDUCED | {"chunk_size": None, "max_saved_bytes": 0}, RANDOM, 4),
}


@pytest.mark.parametrize(("options", "upstream", "expected"), COUNTS.values(), ids=COUNTS)
@three_dtypes
def test_gemms_of_the_kept_tokens(device, dtype, options, upstream, expected):
    tensors, options = mostly_ignored(dtype, device), {"chunk_size": CHUNK} | options
    upstream = {
        name: normal(TOKENS, dtype, device) if value is RANDOM else value
        for name, value in by_name(upstream).items()
    }
    assert gemms(tensors, upstream, **options) == expected
    if not options.get("return_stats"):
        flashloss.configure(skip_ignored_tokens=False)
        assert gemms(tensors, upstream, TOKENS, **options) == expected


@three_dtypes
@pytest.mark.parametrize("picks", [None, 3])
@pytest.mark.parametrize(
    ("options", "expected"), [({}, 4), (FROZEN, 2), ({"max_saved_bytes": PLENTY}, 3)], ids=str
)
def test_gemms_of_log_probs(device, dtype, picks, options, expected):
    input, linear_weight, _ = head(KEPT, 64, dtype, device)
    index = picks_for((KEPT,), 64, picks, device).clamp(min=0)
    options = options | {"function": flashloss.linear_log_probs, "chunk_size": CHUNK}
    upstream = normal(index.shape, dtype, device)
    assert gemms((input, linear_weight, index), upstream, **options) == expected


def test_the_setting_decides_unless_the_call_does(device):
    tensors, upstream = (
        mostly_ignored(torch.bfloat16, device),
        normal(TOKENS, torch.float32, device),
    )
    with flashloss.configure(max_saved_bytes=PLENTY):
        assert gemms(tensors, upstream, chunk_size=CHUNK, **UNREDUCED) == 3
        assert gemms(tensors, upstream, chunk_size=CHUNK, max_saved_bytes=0, **UNREDUCED) == 4
    with flashloss.configure(max_saved_bytes=0):
        assert gemms(tensors, upstream, **UNREDUCED) == 4


@three_dtypes
@pytest.mark.parametrize("output", ["loss", "logprob"])
def test_one_upstream_for_all_tokens_is_guessed(device, dtype, output):
    tensors = mostly_ignored(dtype, device)
    options = UNREDUCED | {"return_stats": output == "logprob", "chunk_size": CHUNK}
    varied = {output: normal(TOKENS, dtype, device)}
    assert gemms(tensors, varied, **options) == 4
    # Its value may change, and ignored tokens may get another, as they do from a masked mean.
    masked = (tensors[2] != -100) / KEPT
    steps = [{output: 0.5}, {output: -3.0}, {output: masked}, varied, varied]
    counts = [gemms(tensors, upstream, warm=False, **options) for upstream in steps]
    assert counts == [4, 3, 3, 6, 4]


@three_dtypes
@pytest.mark.parametrize("output", ["loss", "logprob"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_no_result_depends_on_the_guess(device, dtype, output, reduction):
    tensors = random_head(70, 333, dtype, device, 24)
    options = {"reduction": reduction, "return_stats": True, "chunk_size": 32, "z_loss": 0.01}
    options["logits_dtype"] = torch.float32  # or rounding would make ties for the argmax
    options |= {
        "linear_bias": normal(333, dtype, device),
        "sample_weight": uniform(70, dtype, device),
    }
    other = {"logprob" if output == "loss" else "loss": 0.3}
    upstreams = {
        "same": {output: 0.3},
        "other": other,
        "varied": {"logprob": normal(70, dtype, device)},
    }
    first = {}
    for name in ["varied", "varied", "same", "same", "same", "varied", "other", "other", "same"]:
        result = run_linear(*tensors, upstreams[name], **options)
        assert_same_bits(result, first.setdefault(name, result), name)
    for name, result in first.items():
        expected = reference.linear_cross_entropy(*tensors, upstreams[name], **options)
        assert_all_close(result, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@three_dtypes
def test_evaluation_multiplies_once(device, dtype, mode):
    input, linear_weight, target = head(256, 64, dtype, device)
    arguments = (input.requires_grad_(), linear_weight.requires_grad_(), target.clamp_(min=0))
    with mode():
        for function in (flashloss.linear_cross_entropy, flashloss.linear_log_probs):
            count = multiplications(lambda function=function: function(*arguments))
            assert count == 256 * linear_weight.numel()
        loss = flashloss.linear_cross_entropy(*arguments)
    assert_close(loss, reference.linear_cross_entropy(*arguments, {})["loss"])


def trained(tokens, classes, dtype, device, hidden=16):
    input, linear_weight, target = head(tokens, classes, dtype, device, hidden)
    return input.requires_grad_(), linear_weight.requires_grad_(), target.clamp_(min=0)


def step_bytes(input, linear_weight, target, **options):
    def step():
        loss = flashloss.linear_cross_entropy(input, linear_weight, target, **options)
        leaves = [x for x in (input, linear_weight) if x.requires_grad]
        torch.autograd.grad(loss, leaves, torch.rand_like(loss))

    step()  # cuBLAS allocates its workspace once
    return peak_bytes(step)


@every_narrow_dtype
@every_reduction
def test_one_chunk_of_logits_exists_at_a_time(cuda, dtype, reduction):
    tensors = trained(8192, 32000, dtype, cuda)
    assert step_bytes(*tensors, chunk_size=1024, reduction=reduction) < 1.5 * 1024 * 32000 * 2


@every_narrow_dtype
@every_reduction
@pytest.mark.parametrize("classes", [32000, 50257])
def test_a_frozen_head_has_no_gradient_buffer_and_no_copy(cuda, dtype, reduction, classes):
    input, linear_weight, target = trained(64, classes, dtype, cuda, hidden=1024)
    peak = step_bytes(input, linear_weight.detach(), target, reduction=reduction)
    assert peak < linear_weight.nbytes / 4


@every_narrow_dtype
@every_reduction
@pytest.mark.parametrize("classes", [64000, 50257])
def test_a_short_batch_has_no_float32_weight_gradient(cuda, dtype, reduction, classes):
    input, linear_weight, target = trained(512, classes, dtype, cuda, hidden=2048)
    peak = step_bytes(input, linear_weight, target, reduction=reduction)
    assert peak < 1.3 * linear_weight.nbytes + 512 * classes * 2


def test_our_own_gemm_writes_no_logits_under_no_grad(cuda):
    require_own_gemm(cuda)
    tensors = trained(4096, 32000, torch.bfloat16, cuda)
    with torch.no_grad():
        peak = peak_bytes(lambda: flashloss.linear_cross_entropy(*tensors, return_stats=True))
    assert peak < 4096 * 32000 * 2 / 10


@every_narrow_dtype
@pytest.mark.parametrize(("allowed", "held"), [(None, 0), (0, 0), (0.9, 0), (1.2, 1)])
def test_no_more_is_held_for_the_backward_than_is_allowed(cuda, dtype, allowed, held):
    tensors, logits_bytes = trained(2048, 32000, dtype, cuda), 2048 * 32000 * 2
    options = UNREDUCED | {"chunk_size": 512}
    step_bytes(*tensors, **options)  # so that no guess is left from another test
    limit = allowed if allowed is None else int(allowed * logits_bytes)
    before = settled_gpu_bytes()
    losses = flashloss.linear_cross_entropy(*tensors, max_saved_bytes=limit, **options)
    assert (settled_gpu_bytes() - before) / logits_bytes == pytest.approx(held, abs=0.1)
    losses.sum().backward()
    assert settled_gpu_bytes() - before < logits_bytes / 10
