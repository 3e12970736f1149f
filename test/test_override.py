"""The override in eager mode: its switch, its counters, and its place in autograd."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import hessian, jacobian
from torch.utils.checkpoint import CheckpointError, checkpoint

import flashloss
from reference import POINTWISE_LOSSES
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

REDUCTIONS = ["mean", "sum", "none"]
CROSS_ENTROPY = LOSSES["cross_entropy"]
POINTWISE = [name for name, loss in LOSSES.items() if loss.forward_op in POINTWISE_LOSSES]
GUESSING = ["one_pass_cross_entropy", "one_pass_bce_with_logits", "one_pass_l1"]


@pytest.fixture(params=[*LOSSES, *GUESSING])
def loss(request, override):
    if request.param.startswith("one_pass_"):
        torch.ops.flashloss._set_setting("one_pass_min_bytes", 0)
    return LOSSES[request.param.removeprefix("one_pass_")]


def is_fused(device):
    flashloss.reset_stats()
    F.cross_entropy(*CROSS_ENTROPY.arguments(device))
    return fused_calls() == {"cross_entropy_loss": 1}


# ---- The switch


def test_enable_and_disable(device):
    flashloss.disable()
    assert not flashloss.is_enabled(device) and not is_fused(device)
    flashloss.enable(device)
    flashloss.enable(device)
    assert flashloss.is_enabled(device) and is_fused(device)
    flashloss.disable()
    assert not flashloss.is_enabled(device) and not is_fused(device)


def test_cpu_is_opt_in():
    flashloss.disable()
    flashloss.enable()
    assert flashloss.is_enabled() and flashloss.is_enabled("cuda")
    assert not flashloss.is_enabled("cpu") and not is_fused("cpu")


def test_devices_are_disabled_singly_or_together():
    flashloss.enable("cpu")
    flashloss.enable("cuda")
    flashloss.disable("cuda")
    assert is_fused("cpu") and not flashloss.is_enabled("cuda")
    flashloss.enable("cuda")
    flashloss.disable()
    assert not flashloss.is_enabled("cpu") and not flashloss.is_enabled("cuda")


def test_unknown_device_is_named():
    with pytest.raises((ValueError, RuntimeError), match="mps"):
        flashloss.enable("mps")


def test_context_managers_nest(device):
    flashloss.disable()
    with flashloss.enabled(device):
        with flashloss.enabled(device):
            assert is_fused(device)
        assert is_fused(device)
    assert not is_fused(device)


@pytest.mark.parametrize("before", [False, True])
def test_context_manager_restores_the_switch_after_an_exception(device, before):
    (flashloss.enable if before else flashloss.disable)(device)
    with pytest.raises(KeyError), flashloss.enabled(device):
        flashloss.disable(device) if before else None
        raise KeyError
    assert flashloss.is_enabled(device) == is_fused(device) == before


def test_switch_and_counters_are_process_wide(device, override):
    thread = threading.Thread(target=F.cross_entropy, args=CROSS_ENTROPY.arguments(device))
    thread.start()
    thread.join()
    assert fused_calls() == {"cross_entropy_loss": 1}


# ---- The counters


def test_each_call_is_counted_once(device, loss):
    input, target = loss.arguments(device)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            loss.function(input, target)
    assert fused_calls() == {loss.forward_op: 3} and fallbacks() == {}
    flashloss.reset_stats()
    assert all(count == {"fused": 0, "fallbacks": {}} for count in flashloss.stats().values())


@pytest.mark.parametrize("name", ["nll", "nll2d", "bce", "soft_margin"])
def test_backward_ops_are_counted(device, override, name):
    loss = LOSSES[name]
    with switched_off():  # so that the node is stock's
        value = loss.function(*loss.arguments(device))
    value.backward()
    assert fused_calls() == {loss.forward_op.removesuffix("_forward") + "_backward": 1}


def test_switched_off_nothing_is_counted(device, loss):
    with switched_off():
        loss.function(*loss.arguments(device)).backward()
    assert fused_calls() == fallbacks() == {}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["cross_entropy", "bce_with_logits"])
def test_fallback_is_counted_once_with_its_reason(device, override, name, mode):
    loss = LOSSES[name]
    input, target = loss.arguments(device)
    for _ in range(2):
        with pytest.raises(RuntimeError), mode():
            loss.function(input, target, input.new_ones(2))
    ((reason, count),) = fallbacks()[loss.forward_op].items()
    assert reason and count == 2 and fused_calls() == {}


def test_direct_calls_are_not_counted(device, override):
    for loss in LOSSES.values():
        getattr(flashloss, loss.function.__name__)(*loss.arguments(device)).backward()
    assert fused_calls() == fallbacks() == {}


# ---- Autograd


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
def test_argument_changed_before_backward_raises(device, loss, changed):
    args = [tensor.clone() for tensor in loss.arguments(device)]
    with served(loss.forward_op):
        value = loss.function(*args)
    args[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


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


# ---- No ordinary call falls back


def assert_every_reduction_served(loss, *args, **kwargs):
    for reduction in REDUCTIONS:
        step = with_gradients(loss.function)
        assert_served_like_stock(step, *args, reduction=reduction, **kwargs)


@pytest.mark.parametrize(
    "shape",
    [(7,), (1, 7), (0, 7), (3, 7, 0), (0, 7, 2, 2), (3, 7, 1), (3, 7, 2, 1, 2), (3, 2, 2, 2, 2, 2)],
    ids=str,
)
def test_shapes(device, loss, shape):
    assert_every_reduction_served(loss, *loss.arguments(device, shape=shape))


@pytest.mark.parametrize("name", POINTWISE)
def test_scalars(device, override, name):
    assert_every_reduction_served(LOSSES[name], *LOSSES[name].arguments(device, shape=()))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("layout", ["channels_last", "classes_last", "transposed"])
def test_layouts(device, loss, layout, reduction):
    shapes = {"channels_last": (2, 5, 3, 4), "classes_last": (2, 5, 3), "transposed": (6, 11)}
    input, target = loss.arguments(device, shape=shapes[layout])
    last = 0 if layout == "transposed" else -1
    strided = input.movedim(1, last).contiguous().movedim(last, 1)
    assert_served_like_stock(loss.function, strided, target, reduction=reduction)
    # Stock's backward of nll_loss2d takes only contiguous input.
    with served():
        actual = with_gradients(loss.function)(strided, target, reduction=reduction)
    assert_agree(actual, exact(with_gradients(loss.function), input, target, reduction=reduction))


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.float16),
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "name", ["soft_cross_entropy", "bce_with_logits", "soft_margin", "l1", "smooth_l1", "kl"]
)
def test_target_of_another_float_dtype(device, override, name, dtypes):
    input, target = LOSSES[name].arguments(device, dtypes[0])
    assert_every_reduction_served(LOSSES[name], input, target.to(dtypes[1]))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cross_entropy", torch.uint8),
        ("nll", torch.uint8),
        ("soft_margin", torch.int64),
        ("soft_margin", torch.int8),
        ("l1", torch.int64),
        ("smooth_l1", torch.bool),
    ],
    ids=str,
)
def test_integer_labels(device, override, name, dtype):
    input, target = LOSSES[name].arguments(device)
    assert_every_reduction_served(LOSSES[name], input, target.to(dtype))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.float16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("name", ["soft_cross_entropy", "bce", "bce_with_logits"])
def test_weight_of_any_dtype(device, override, name, dtype):
    options = {"weight": (torch.arange(11) % 3).to(device, dtype)}
    if name == "bce_with_logits" and dtype != torch.bool:
        options["pos_weight"] = options["weight"] + 1
    for input_dtype in (torch.bfloat16, torch.float32):
        args = LOSSES[name].arguments(device, input_dtype)
        assert_every_reduction_served(LOSSES[name], *args, **options)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (2, 1, 4)], ids=str)
@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("bce", "weight"),
        ("bce_with_logits", "weight"),
        ("bce_with_logits", "pos_weight"),
        ("soft_margin", "target"),
    ],
)
def test_broadcasting(device, override, name, argument, shape):
    input, target = LOSSES[name].arguments(device, shape=(2, 3, 4))
    options = {"target": target, argument: (torch.rand(shape) + 0.5).to(device)}
    assert_every_reduction_served(LOSSES[name], input, **options)


def test_pos_weight_may_be_a_cpu_scalar(device, override):
    loss = LOSSES["bce_with_logits"]
    assert_every_reduction_served(loss, *loss.arguments(device), pos_weight=torch.tensor(2.5))


def test_parameter_as_input(device, loss):
    input, target = loss.arguments(device)
    assert_every_reduction_served(loss, torch.nn.Parameter(input), target)


# ---- Stock's corners


@pytest.mark.parametrize("name", ["cross_entropy", "soft_cross_entropy"])
def test_negative_label_smoothing_means_none(device, override, name):
    args = LOSSES[name].arguments(device)
    step = with_gradients(F.cross_entropy)
    assert_agree(step(*args, label_smoothing=-0.5), exact(step, *args))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
def test_unbatched_input_with_a_target_of_one_element(device, override, function, reduction):
    args = torch.randn(5).to(device), torch.tensor([2], device=device)
    expected = exact(function, *args, reduction=reduction)
    assert_agree(function(*args, reduction=reduction), expected)


@pytest.mark.parametrize("name", ["mse", "huber"])
def test_target_that_stocks_backward_rejects_is_left_to_stock(device, override, name):
    input, target = LOSSES[name].arguments(device)
    with switched_off():
        expected = LOSSES[name].function(input, target.double())
    value = LOSSES[name].function(input, target.double())
    assert value.dtype == expected.dtype and value == expected
    assert fallbacks() == {LOSSES[name].forward_op: {"dtype": 1}}


def test_lazily_negated_input(device, loss):
    input, target = loss.arguments(device)
    negated = torch.complex(input, -input).conj().imag
    assert negated.is_neg()
    step = with_gradients(loss.function)
    assert_agree(step(negated, target), exact(step, input, target))


# Changes to valid arguments of F.cross_entropy and F.nll_loss.
INDEX_MISTAKES = {
    "short_target": lambda input, target: {"target": target[1:]},
    "scalar_target": lambda input, target: {"target": target.flatten()[0]},
    "extra_target_dimension": lambda input, target: {"target": target[..., None]},
    "int32_target": lambda input, target: {"target": target.int()},
    "bool_target": lambda input, target: {"target": target.bool()},
    "float_target": lambda input, target: {"target": target.float()},
    "integer_input": lambda input, target: {"input": input.long()},
    "scalar_input": lambda input, target: {"input": input.sum()},
    "short_weight": lambda input, target: {"weight": input.new_ones(2)},
    "double_weight": lambda input, target: {"weight": input.new_ones(input.size(1)).double()},
}


@pytest.mark.parametrize("mistake", INDEX_MISTAKES)
@pytest.mark.parametrize("shape", [(6, 11), (2, 5, 3), (2, 5, 3, 4)], ids=str)
@pytest.mark.parametrize("function", [F.cross_entropy, F.nll_loss])
def test_invalid_call_with_indices_raises_as_in_stock(device, override, function, shape, mistake):
    input, target = CROSS_ENTROPY.arguments(device, shape=shape)
    arguments = {"input": input, "target": target} | INDEX_MISTAKES[mistake](input, target)
    assert_raises_like_stock(function, **arguments)


def test_other_invalid_calls_raise_as_in_stock(device, override):
    input, indices = CROSS_ENTROPY.arguments(device)
    soft = input.detach().softmax(1)
    for function, target, options in [
        (F.cross_entropy, indices, {"label_smoothing": 1.5}),
        (F.cross_entropy, soft, {"label_smoothing": 1.5}),
        (F.cross_entropy, soft, {"ignore_index": 0}),
        (F.cross_entropy, soft, {"weight": soft}),
        (F.cross_entropy, soft.long(), {}),
        (F.binary_cross_entropy_with_logits, soft.long(), {}),
        (F.binary_cross_entropy_with_logits, soft.bool(), {}),
        (F.binary_cross_entropy_with_logits, soft, {"pos_weight": soft.bool()}),
        (F.binary_cross_entropy_with_logits, soft, {"weight": soft.expand(2, -1, -1)}),
        (F.binary_cross_entropy_with_logits, soft, {"pos_weight": soft.expand(2, -1, -1)}),
        (F.soft_margin_loss, soft.expand(2, -1, -1), {}),
        (F.l1_loss, soft.bool(), {}),
        (F.smooth_l1_loss, soft, {"beta": -1.0}),
        (F.huber_loss, soft, {"delta": 0.0}),
        (F.huber_loss, soft, {"delta": torch.nan}),
        (F.kl_div, soft.long(), {}),
        (F.kl_div, soft[1:], {}),
    ]:
        assert_raises_like_stock(function, input, target, **options)


@pytest.mark.parametrize("argument", ["target", "weight"])
def test_cross_entropy_across_devices_raises_as_in_stock(cuda, argument):
    flashloss.enable(cuda)
    input, target = CROSS_ENTROPY.arguments(cuda)
    arguments = {"input": input, "target": target, "weight": input.new_ones(11)}
    arguments[argument] = arguments[argument].cpu()
    assert_raises_like_stock(F.cross_entropy, **arguments)
