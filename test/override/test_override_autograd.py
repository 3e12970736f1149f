"""The override's place in autograd, in eager mode."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import hessian, jacobian
from torch.utils.checkpoint import CheckpointError, checkpoint

import flashloss
import overridden
from overridden import CROSS_ENTROPY, GUESSING
from problems import REDUCTIONS
from stock import (
    LOSSES,
    assert_agree,
    assert_raises_like_stock,
    assert_served_like_stock,
    exact,
    fallbacks,
    fused_calls,
    served,
    switched_off,
    upstream_for,
    with_gradients,
)

loss = overridden.loss  # a fixture


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, loss, mode):
    assert_served_like_stock(mode()(loss.function), *loss.arguments(device))


def test_inference_tensors_inside_and_outside_inference_mode(device, loss):
    with torch.inference_mode():
        input, target = (tensor.detach().clone() for tensor in loss.arguments(device))
        assert_served_like_stock(loss.function, input, target)
    assert_served_like_stock(loss.function, input, target)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(device, loss, dtype, mode):
    function = torch.autocast(device, dtype)(loss.function)
    input, target = loss.arguments(device, dtype)
    if (device, loss.function) == ("cuda", F.binary_cross_entropy):
        assert_raises_like_stock(function, input, target)
        return
    step = with_gradients(function) if mode is torch.enable_grad else mode()(function)
    for reduction in REDUCTIONS:
        assert_served_like_stock(step, input, target, reduction=reduction)
    assert function(input, target).dtype == torch.float32


@pytest.mark.parametrize("name", ["cross_entropy", "soft_cross_entropy"])
@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.float64,) * 2],
    ids=str,
)
def test_autocast_with_class_weights(device, override, name, dtypes):
    step = with_gradients(torch.autocast(device, torch.bfloat16)(F.cross_entropy))
    weight = (torch.rand(11) + 0.5).to(device, dtypes[1])
    args = LOSSES[name].arguments(device, dtypes[0])
    assert_served_like_stock(step, *args, weight, label_smoothing=0.25)


def test_backward_inside_autocast(device, override):
    step = torch.autocast(device, torch.bfloat16)(with_gradients(F.cross_entropy))
    assert_served_like_stock(step, *CROSS_ENTROPY.arguments(device, torch.bfloat16))


def checkpointed(function, input, target, reentrant=False, **options):
    return checkpoint(lambda x: function(x * 1, target, **options), input, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, loss, reentrant):
    def step(input, target):
        input = input.detach().requires_grad_()
        value = checkpointed(loss.function, input, target, reentrant)
        (value * 3).backward()
        return value, input.grad

    assert_served_like_stock(step, *loss.arguments(device))


@pytest.mark.parametrize(
    "hooks",
    [
        torch.autograd.graph.save_on_cpu,
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.clone),
        # A hook must restore the values, but need not restore the strides.
        lambda: torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: torch.stack([tensor.detach()] * 2, -1), lambda pair: pair[..., 1]
        ),
    ],
    ids=["save_on_cpu", "clone", "restride"],
)
def test_saved_tensor_hooks(device, loss, hooks):
    def forward(input, target):
        with hooks():
            return loss.function(input * 1, target)

    assert_served_like_stock(with_gradients(forward), *loss.arguments(device))


def test_retained_graph_gives_independent_gradients(device, loss):
    def step(input, target):
        value = loss.function(input, target)
        gradients = []
        for scale in (1, 1, 3, 1):
            (gradient,) = torch.autograd.grad(value * scale, input, retain_graph=True)
            gradients.append(gradient.add_(len(gradients) / 64))
        return gradients

    assert_served_like_stock(step, *loss.arguments(device))


def test_freed_graph_refuses_a_second_backward(device, loss):
    value = loss.function(*loss.arguments(device))
    value.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        value.backward()
    assert loss.forward_op in fused_calls()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradient_penalty(device, loss, reduction):
    def penalized(input, target):
        value = loss.function(input, target, reduction=reduction).square().sum()
        (gradient,) = torch.autograd.grad(value, input, create_graph=True)
        return value + gradient.square().sum()

    assert_served_like_stock(with_gradients(penalized), *loss.arguments(device, torch.float64))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_batched_gradients(device, loss, reduction):
    def derivatives(input, target):
        def function(input):
            return loss.function(input, target, reduction=reduction)

        value = function(input)
        batch = torch.stack([upstream_for(value), torch.ones_like(value), -value.detach()])

        def pull_back(upstream, **options):
            return torch.autograd.grad(value, input, upstream, retain_graph=True, **options)

        return (
            pull_back(batch, is_grads_batched=True),
            torch.vmap(pull_back)(batch),
            jacobian(function, input, vectorize=True),
            hessian(lambda input: function(input).sum(), input, vectorize=True),
        )

    args = loss.arguments(device, torch.float64)
    assert_agree(derivatives(*args), exact(derivatives, *args))
    assert loss.forward_op in fused_calls()


@pytest.mark.parametrize("first", ["ours", "stock"])
def test_switch_flips_between_forward_and_backward(device, loss, first):
    halves = [contextlib.nullcontext, switched_off][:: 1 if first == "ours" else -1]
    input, target = loss.arguments(device)
    options = {"weight": torch.rand(input.size(1)).to(device)} if "nll" in loss.forward_op else {}
    with halves[0]():
        value = loss.function(input, target, **options)
    with halves[1]():
        value.backward(upstream_for(value))
    expected = exact(with_gradients(loss.function), input, target, **options)
    assert_agree((value, input.grad), expected)
    assert (loss.forward_op in fused_calls()) == (first == "ours")


def test_backward_does_not_trust_an_overflowed_total_weight(device, override):
    input = torch.full((70000, 2), -0.5, dtype=torch.float16, device=device, requires_grad=True)
    with switched_off():
        value = F.nll_loss(input, torch.zeros(70000, dtype=torch.int64, device=device))
    with served("nll_loss_backward"):
        value.backward(torch.full_like(value, 1024))
    assert_agree(input.grad, torch.tensor([-1024 / 70000, 0], device=device).expand(70000, 2))


@pytest.mark.parametrize("first", ["ours", "stock"])
def test_switch_flipped_before_recomputation_is_never_silently_wrong(device, loss, first):
    halves = [contextlib.nullcontext, switched_off][:: 1 if first == "ours" else -1]
    input, target = loss.arguments(device)
    # Checkpointing tells saved tensors apart by their shapes alone.
    options = {"pos_weight": torch.rand_like(input)} if "logits" in loss.forward_op else {}
    expected = exact(with_gradients(loss.function), input, target, **options)
    with halves[0]():
        value = checkpointed(loss.function, input, target, **options)
    with halves[1](), contextlib.suppress(CheckpointError):
        value.backward(upstream_for(value))
        assert_agree((value, input.grad), expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_loss_may_be_changed_in_place(device, loss, reduction):
    def halved(input, target):
        value = loss.function(input, target, reduction=reduction)
        value /= 2
        return value

    for shape in [(11,), (6, 11), (2, 5, 3), (2, 5, 3, 4)]:
        assert_served_like_stock(with_gradients(halved), *loss.arguments(device, shape=shape))


@pytest.mark.parametrize("changed", [0, 1], ids=["input", "target"])
def test_argument_changed_before_backward(device, loss, changed):
    def change_then_differentiate(*leaves):
        args = [tensor.clone() for tensor in leaves]
        value = loss.function(*args)
        args[changed].zero_()
        return value, *torch.autograd.grad(value, leaves[0])

    # Stock's backward does not read these.
    may_change = {"l1_loss": (0, 1), "kl_div": (0,), "cross_entropy_loss": (0,)}
    if changed in may_change.get(loss.forward_op, ()):
        assert_served_like_stock(change_then_differentiate, *loss.arguments(device))
    else:
        with served(loss.forward_op), pytest.raises(RuntimeError, match="modified by an inplace"):
            change_then_differentiate(*loss.arguments(device))


@pytest.mark.parametrize("input_too", [False, True])
@pytest.mark.parametrize("name", ["soft_cross_entropy", "bce", "bce_with_logits"])
def test_target_gradient(device, override, name, input_too):
    input, target = LOSSES[name].arguments(device)
    options = {"weight": torch.rand(11).to(device)}
    if name != "bce":
        extra = {"pos_weight": options["weight"] + 2}
        options |= {"label_smoothing": 0.25} if name == "soft_cross_entropy" else extra
    args = input.requires_grad_(input_too), target.requires_grad_()
    for reduction in REDUCTIONS:
        step = with_gradients(LOSSES[name].function)
        assert_served_like_stock(step, *args, reduction=reduction, **options)


@pytest.mark.parametrize("input_too", [False, True])
def test_class_weight_gradient_with_probabilities(device, override, input_too):
    input, target = LOSSES["soft_cross_entropy"].arguments(device)
    args = input.requires_grad_(input_too), target, torch.rand(11).to(device).requires_grad_()
    step = with_gradients(F.cross_entropy)
    assert_agree(step(*args), exact(step, *args))
    assert fallbacks()["cross_entropy_loss"] == {"weight requires grad": 1}


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        *((name, "weight") for name in ["cross_entropy", "nll", "nll2d", "bce", "bce_with_logits"]),
        ("bce_with_logits", "pos_weight"),
        ("soft_margin", "target"),
    ],
)
def test_gradient_that_stock_refuses_is_refused_or_right(device, override, name, argument):
    input, target = LOSSES[name].arguments(device, torch.float64)
    value = target if argument == "target" else torch.rand(input.size(1)).to(input) + 0.5

    def function(value):
        return LOSSES[name].function(input, **{"target": target, argument: value})

    try:
        function(value.requires_grad_())
    except RuntimeError:
        assert_raises_like_stock(function, value)
    else:
        assert torch.autograd.gradcheck(function, value)


@pytest.mark.parametrize("name", [*LOSSES, *GUESSING])
def test_cuda_graph_replays_on_new_data(cuda, name):
    if name.startswith("one_pass_"):
        torch.ops.flashloss._set_setting("one_pass_min_bytes", 0)
    loss = LOSSES[name.removeprefix("one_pass_")]
    flashloss.enable(cuda)

    def step(input, target, scale):
        input = input.detach().requires_grad_()
        value = loss.function(input, target) * scale
        return value.detach(), *torch.autograd.grad(value, input)

    def draw(scale):
        input, target = loss.arguments(cuda)
        if loss.targets == "indices":
            target.view(-1)[:scale] = -100
        return input.detach(), target, torch.tensor(float(scale), device=cuda)

    static = draw(1)
    step(*static)
    graph = torch.cuda.CUDAGraph()
    with served(loss.forward_op), torch.cuda.graph(graph):
        results = step(*static)
    for scale in (1, 3, 3, 1):
        for tensor, fresh in zip(static, draw(scale), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert_agree(results, exact(step, *static))
