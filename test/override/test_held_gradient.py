"""The override holds what stock holds: for cross entropy, its gradient in place of the logits."""

import itertools
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import flashloss
import reference
from comparison import assert_close, assert_same_bits
from memory import footprint_on
from problems import DTYPES, REDUCTIONS, every_dtype, labels_for, lay_out, normal, uniform
from routes import CALLS_UNTIL_HIT, check, one_pass, rescaled, run, through
from stock import LOSSES, assert_agree, exact, fused_calls, served, switched_off, upstream_for
from verdicts import SCRATCH_BYTES


def problem(device, dtype=torch.float32, shape=(19, 513)):
    x = normal(shape, dtype, device)
    return x, labels_for(x)


def gradient_for(upstream, x, target, **options):
    return run("cross_entropy", x, target, upstream, "override", **options)["grad_input"]


def with_compiled_autograd(function):
    torch.compiler.reset()
    with compiled_autograd._enable(torch.compile(backend="eager")):
        return function()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("options", ["none", "weights and smoothing"])
def test_an_unseen_write_does_not_reach_the_gradient(device, reduction, options):
    x, target = problem(device)
    options = {"reduction": reduction} | (
        {} if options == "none" else {"weight": x[0].abs(), "label_smoothing": 0.1}
    )
    logits = x.clone().requires_grad_()
    with through("override", device):
        loss = F.cross_entropy(logits, target, **options)
    logits.data[:, 0] = -torch.inf
    upstream = upstream_for(loss)
    expected = reference.cross_entropy(x, target, {"loss": upstream}, **options)
    assert_close(torch.autograd.grad(loss, logits, upstream)[0], expected["grad_input"])


def test_a_write_in_a_checkpoint_under_compiled_autograd(device):
    def step(x, target):
        def body(x):
            logits = x * 3
            loss = F.cross_entropy(logits, target)
            logits /= 4
            return loss + logits.square().mean()

        x = x.detach().requires_grad_()
        with_compiled_autograd(checkpoint(body, x, use_reentrant=False).backward)
        return x.grad

    arguments = problem(device)
    with through("override", device):
        gradient = step(*arguments)
    assert_agree(gradient, exact(step, *arguments))


@pytest.mark.parametrize("name", ["cross_entropy", "soft_cross_entropy", "l1", "kl_div"])
def test_the_input_is_not_kept_alive(device, override, name):
    leaf, target = LOSSES[name].arguments(device)
    input = leaf * 3
    storage = weakref.ref(input.untyped_storage())
    with served():
        loss = LOSSES[name].function(input, target, reduction="sum")
    del input
    assert storage() is None and loss.requires_grad


@every_dtype
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_no_earlier_upstream_value_can_spoil_a_gradient(device, dtype, reduction):
    x, target = problem(device, dtype)
    info = torch.finfo(dtype)
    earlier_values = (0.0, -0.0, math.inf, math.nan, info.max, info.tiny * info.eps, -3.0)
    for earlier, upstream in itertools.product(earlier_values, (0.75, 2.0**14)):
        expected = reference.cross_entropy(x, target, {"loss": upstream}, reduction=reduction)
        with one_pass():
            gradient_for(earlier, x, target, reduction=reduction)
            gradient = gradient_for(upstream, x, target, reduction=reduction)
        assert_close(gradient, rescaled(expected["grad_input"], dtype))


def test_float16_keeps_small_entries_for_a_loss_scale_that_it_did_not_expect(device):
    x, target = problem(device, torch.float16, (4096, 33))
    (result,) = check("cross_entropy", x, target, 2.0**15, ["override"])
    kept = result["grad_input"][target >= 0]
    assert (kept.abs() < 2.0**-10).any() and (kept != 0).float().mean() > 0.99


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_weights_and_upstream_values_from_opposite_ends_of_the_range(device, dtype, reduction):
    x, target = problem(device, dtype)
    for exponent in (-110, 110):
        weight = uniform(x.size(1), dtype, device) * 2.0**exponent
        upstream = 0.75 if reduction == "mean" else 0.75 * 2.0**-exponent
        options = {"weight": weight, "reduction": reduction}
        expected = reference.cross_entropy(x, target, {"loss": upstream}, **options)
        gradient = gradient_for(upstream, x, target, **options)
        assert_close(gradient, rescaled(expected["grad_input"], dtype))


@pytest.mark.parametrize("shape", [(19, 513), (19, 3), (5, 7, 11)], ids=str)
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_only_kept_samples_pass_on_an_upstream_value_that_is_not_finite(device, shape, value):
    x, target = problem(device, shape=shape)
    for reduction, upstream in (("mean", value), ("none", x.new_full(target.shape, value))):
        rows = gradient_for(upstream, x, target, reduction=reduction).movedim(1, -1)
        assert (rows[target < 0] == 0).all() and not rows[target >= 0].isfinite().any()


def test_an_earlier_upstream_value_does_not_spoil_probabilities_of_another_size(device):
    x, _ = problem(device)
    target = normal(x.shape, x.dtype, device).softmax(1)
    for earlier, size in ((2.0**50, 2.0**83), (2.0**-40, 2.0**-100)):
        with one_pass():
            gradient_for(earlier, x, target)
            gradient = gradient_for(1 / size, x, target * size)
        assert_agree(gradient, gradient_for(1.0, x, target))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_hook_may_compress_what_is_saved(device, dtype, reduction, weighted):
    x, target = problem(device, dtype, (4096, 100))
    weight = uniform(100, dtype, device) if weighted else None

    def compress(tensor):
        return (
            tensor.half() if tensor.is_floating_point() and tensor.dim() else tensor,
            tensor.dtype,
        )

    def gradient(x, weight):
        x = x.detach().requires_grad_()
        loss = F.cross_entropy(x, target, weight, reduction=reduction)
        return torch.autograd.grad(loss, x, torch.full_like(loss, 256))[0]

    with (
        through("override", device),
        saved_tensors_hooks(compress, lambda kept: kept[0].to(kept[1])),
    ):
        ours = gradient(x, weight)
    assert_agree(ours, exact(gradient, x, weight), torch.bfloat16)


def test_a_steady_upstream_value_is_rounded_once(device):
    x, target = problem(device, torch.bfloat16)
    once = run("cross_entropy", x, target, 0.30078125)["grad_input"]
    with one_pass():
        gradients = [gradient_for(0.30078125, x, target) for _ in range(CALLS_UNTIL_HIT)]
    assert_same_bits(gradients[-1], once)
    with one_pass(False):
        assert not torch.equal(gradient_for(0.30078125, x, target), once)


def test_each_loss_of_a_step_has_its_own_guess(device):
    x, target = problem(device, torch.bfloat16)
    logits = [x.clone().requires_grad_() for _ in range(3)]
    upstreams = [x.new_tensor(value) for value in (1.0, 0.3, 0.7)]
    with one_pass(), through("override", device):
        for _ in range(CALLS_UNTIL_HIT):
            losses = [F.cross_entropy(each, target) for each in logits]
            gradients = torch.autograd.grad(losses, logits, upstreams)
    for gradient, upstream in zip(gradients, upstreams, strict=True):
        assert_same_bits(gradient, run("cross_entropy", x, target, upstream.item())["grad_input"])


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_deterministic_mode_has_no_history(device, dtype):
    x, target = problem(device, dtype)
    torch.use_deterministic_algorithms(True)
    try:
        with one_pass():
            first, *later = (gradient_for(0.3, x, target) for _ in range(CALLS_UNTIL_HIT))
    finally:
        torch.use_deterministic_algorithms(False)
    for gradient in later:
        assert_same_bits(gradient, first)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("kind", ["plain", "smoothed", "weighted", "probabilities"])
def test_second_derivatives_keep_their_digits(device, dtype, kind):
    x, target = problem(device, dtype, (64, 2100))
    if kind == "probabilities":
        target = normal(x.shape, dtype, device).softmax(1)
    weight = uniform(x.size(1), dtype, device) if kind == "weighted" else None
    direction = normal(x.shape, dtype, device, spread=1)

    def curvature(x, target, weight, direction):
        x = x.detach().requires_grad_()
        smoothing = 0.1 * (kind == "smoothed")
        loss = F.cross_entropy(x, target, weight, reduction="sum", label_smoothing=smoothing)
        (gradient,) = torch.autograd.grad(loss * 3, x, create_graph=True)
        return torch.autograd.grad(gradient, x, direction)[0]

    arguments = x, target, weight, direction
    expected, stock = exact(curvature, *arguments), curvature(*arguments)
    with through("override", device):
        ours = curvature(*arguments)
    our_error, stock_error = ((each - expected).norm() / expected.norm() for each in (ours, stock))
    assert our_error <= max(stock_error, reference.ROUNDINGS * torch.finfo(torch.float32).eps)


@every_dtype
@pytest.mark.parametrize("shape", [(3, 19, 16, 24), (3, 19, 5, 7), (700, 3, 32, 8), (2, 39, 8, 17)])
def test_channels_last_pixels_get_a_contiguous_gradient(device, dtype, shape):
    x, target = problem(device, dtype, shape)
    (result,) = check("cross_entropy", lay_out(x, "channels_last"), target, routes=["override"])
    assert result["grad_input"].is_contiguous()


@pytest.mark.parametrize("name", LOSSES)
def test_results_have_the_strides_of_stock(device, override, name):
    loss = LOSSES[name]
    shape = loss.shape if "nll" in name else (3, 5, 4, 8)
    layouts = ("contiguous", "channels_last", "transposed")

    def strides(input, target, reduction, upstream_layout):
        value = loss.function(input, target, reduction=reduction)
        upstream = lay_out(upstream_for(value), upstream_layout)
        return value.stride(), torch.autograd.grad(value, input, upstream)[0].stride()

    for of_input, of_target in itertools.product(layouts, layouts):
        input, target = loss.arguments(device, shape=shape)
        input, target = lay_out(input.detach(), of_input), lay_out(target, of_target)
        cases = [("mean", "contiguous"), ("sum", "contiguous")]
        for case in cases + [("none", layout) for layout in (*layouts, "expanded")]:
            with switched_off():
                try:
                    expected = strides(input.requires_grad_(), target, *case)
                except RuntimeError:
                    assert name == "nll2d"  # stock's backward takes only contiguous images
                    continue
            with served():
                assert strides(input, target, *case) == expected, (of_input, of_target, case)


def chunks_in_float32(x, target):
    pairs = zip(x.bfloat16().chunk(8), target.chunk(8), strict=True)
    return sum(F.cross_entropy(chunk.float(), labels) for chunk, labels in pairs)


def a_loss_on_each_layer(x, target):
    state, total = x, 0
    for _ in range(12):
        state = state.tanh()
        total = total + F.mse_loss(state, x.detach())
    return total


def an_early_loss_before_much_else(x, target):
    state = x.tanh()
    return F.mse_loss(state, x.detach()) + state.tanh().tanh().tanh().sum()


def logits_that_are_converted_afterwards(x, target):
    logits = x.bfloat16()
    loss = F.cross_entropy(logits.float(), target)
    return loss + 0 * logits.float().detach().sum()


@pytest.mark.parametrize(
    "forward",
    [
        chunks_in_float32,
        a_loss_on_each_layer,
        an_early_loss_before_much_else,
        logits_that_are_converted_afterwards,
    ],
)
def test_the_peak_is_no_higher_than_stock(device, forward):
    x, target = problem(device, shape=(256, 1024))
    x.requires_grad_()

    def step():
        torch.autograd.grad(forward(x, target), x)

    stock = footprint_on(device, step)
    with one_pass(), through("override", device):
        step()  # A loss goes by the step before, which was another test's.
        peaks = [footprint_on(device, step).peak for _ in range(CALLS_UNTIL_HIT)]
    assert max(peaks) <= stock.peak + SCRATCH_BYTES[device], peaks


@pytest.mark.parametrize("loss", ["cross_entropy", "mse_loss"])
@pytest.mark.parametrize("module", [flashloss, F], ids=["direct", "override"])
def test_kept_losses_hold_nothing_after_compiled_autograd(device, override, loss, module):
    x, target = problem(device, shape=(256, 1024))
    target = x.flip(0) if loss == "mse_loss" else target
    x.requires_grad_()

    def step():
        value = getattr(module, loss)(x * 3, target)
        value.backward()
        x.grad = None
        return value

    with one_pass():
        for _ in range(CALLS_UNTIL_HIT):
            step()
        # A step that compiles leaves garbage of the compiler's own.
        steps = with_compiled_autograd(lambda: [footprint_on(device, step) for _ in range(4)])
    assert steps[-1].held < x.nbytes // 8
    assert module is flashloss or fused_calls()


def test_a_checkpointed_kl_div_of_two_learned_arguments_holds_no_more_than_stock(device, override):
    leaves = [torch.randn(512, 512, device=device, requires_grad=True) for _ in range(2)]
    upstream = torch.ones_like(leaves[0])

    def losses(x, y):
        return F.kl_div(x * 2, y * 2, reduction="none", log_target=True)

    def step():
        torch.autograd.grad(checkpoint(losses, *leaves, use_reentrant=False), leaves, upstream)

    with switched_off():
        stock = footprint_on(device, step)
    assert footprint_on(device, step).peak < stock.peak + upstream.nbytes // 2
    assert flashloss.stats()["kl_div"] == {"fused": 0, "fallbacks": {"stock holds less": 2}}
