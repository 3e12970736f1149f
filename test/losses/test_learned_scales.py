"""`logit_scale` and `temperature` as 0-dim tensors, which get their gradients."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, forbidding_syncs, noting
from forms import SCALES, differentiable_outputs, stock_cross_entropy
from memory import peak_bytes_on
from problems import (
    PATHS,
    all_options,
    every_dtype,
    every_path,
    every_reduction,
    head,
    labels_for,
    normal,
    probabilities_for,
)
from ranks import run_on_ranks
from routes import CALLS_UNTIL_HIT, STATS, differentiate, one_pass, random_upstream
from stock import TOLERANCES, copied

BOTH = {"logit_scale": 1.5, "temperature": 0.75}
OPTIONS = {
    "plain": {},
    "softcap": {"softcap": 4.0},
    "smoothing": {"label_smoothing": 0.1},
    "z-loss": {"z_loss": 0.05},
    "stats": {"return_stats": True},
    "stats and softcap": {"return_stats": True, "softcap": 4.0, "z_loss": 0.05},
}
every_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def learned(values, device, dtype=torch.float32):
    dtype = torch.promote_types(dtype, torch.float32)
    return {
        name: torch.tensor(value, dtype=dtype, device=device, requires_grad=True)
        for name, value in values.items()
    }


def assert_scale_gradients(result, logits, target, values, upstream, options):
    """A scale for each logit gives the terms of the sum, whose size sets the tolerance."""
    __tracebackhide__ = True
    x, target, options = copied((logits.detach(), target.detach(), options), None, torch.float64)
    each = {name: torch.full_like(x, value, requires_grad=True) for name, value in values.items()}
    outputs = differentiable_outputs(stock_cross_entropy(x, target, **options | each))
    named = dict(zip(("loss", *STATS), outputs, strict=False))
    objective = sum((named[name] * value).sum() for name, value in upstream.items())
    for name, terms in zip(each, torch.autograd.grad(objective, [*each.values()]), strict=True):
        got, expected = result.pop(f"grad_{name}").item(), terms.sum().item()
        allowed = TOLERANCES[logits.dtype] * terms.abs().sum().item()
        assert abs(got - expected) <= allowed, f"{name}'s gradient is {got}, not {expected}"


def check(x, target, values=BOTH, function=flashloss.cross_entropy, scales=None, **options):
    __tracebackhide__ = True
    scales = scales or learned(values, x.device, x.dtype)
    upstream = random_upstream("cross_entropy", x, options)
    leaves = {"input": x.detach().requires_grad_()} | scales
    if target.requires_grad:
        leaves["target"] = target
    result = differentiate(function(leaves["input"], target, **options | scales), leaves, upstream)
    assert_scale_gradients(result, x, target, values, upstream, options)
    assert_all_close(result, reference.cross_entropy(x, target, upstream, **options | values))


def check_head(tensors, values=BOTH, function=None, scales=None, frozen=False, **options):
    __tracebackhide__ = True
    input, linear_weight, target = copied(tensors)
    scales = scales or learned(values, input.device, input.dtype)
    logits = F.linear(input, linear_weight)
    upstream = random_upstream("cross_entropy", logits, options)
    operands = {} if frozen else {"input": input, "linear_weight": linear_weight}
    leaves = {name: tensor.requires_grad_() for name, tensor in operands.items()} | scales
    function = function or flashloss.linear_cross_entropy
    output = function(input, linear_weight, target, chunk_size=8, **options | scales)
    result = differentiate(output, leaves, upstream)
    assert_scale_gradients(result, logits, target, values, upstream, options)
    assert_all_close(result, reference.linear_cross_entropy(*tensors, upstream, **options | values))


def small(device, dtype=torch.float32):
    x = normal((9, 33), dtype, device)
    return x, labels_for(x)


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("plain", [True, False])
def test_every_kernel(device, path, dtype, plain):
    x, target = path.problem(dtype, device)
    options = {} if plain else {k: v for k, v in all_options(x).items() if k not in SCALES}
    check(x, target, **options)


@every_dtype
@every_reduction
@every_option
def test_options(device, dtype, reduction, options):
    check(*small(device, dtype), reduction=reduction, **options)
    check_head(head(19, 33, dtype, device), reduction=reduction, **options)


@every_option
@pytest.mark.parametrize("name", SCALES)
def test_one_tensor_beside_a_number(device, options, name):
    numbers = {other: value for other, value in BOTH.items() if other != name}
    check(*small(device), {name: BOTH[name]}, **options | numbers)
    check_head(head(19, 33, torch.float32, device), {name: BOTH[name]}, **options | numbers)


@every_option
@pytest.mark.parametrize("scale", [-1.25, 0.0, 100.0])
def test_a_negative_a_zero_and_a_large_scale(device, options, scale):
    values = BOTH | {"logit_scale": scale}
    x, target = small(device)
    check(x / max(scale, 1), target, values, **options)
    if scale <= 0:
        check_head(head(19, 33, torch.float32, device), values, **options)


@every_reduction
@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("target_gradient", [False, True])
def test_probabilities(device, reduction, softcap, target_gradient):
    x = PATHS["team"].logits(torch.float32, device)
    target = probabilities_for(x).requires_grad_(target_gradient)
    check(x, target, reduction=reduction, softcap=softcap, label_smoothing=0.1)


@every_reduction
def test_scales_on_the_cpu(cuda, reduction):
    check(*small(cuda), scales=learned(BOTH, "cpu"), reduction=reduction)
    check_head(head(19, 33, torch.float32, cuda), scales=learned(BOTH, "cpu"), reduction=reduction)


@every_reduction
def test_only_the_scales_are_learned(device, reduction):
    """As in the calibration of a trained model."""
    x, target = small(device)
    scales, options = learned(BOTH, device), {"reduction": reduction}
    upstream = random_upstream("cross_entropy", x, options)
    result = differentiate(flashloss.cross_entropy(x, target, **options | scales), scales, upstream)
    assert_scale_gradients(result, x, target, BOTH, upstream, options)
    check_head(head(19, 33, torch.float32, device), frozen=True, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64], ids=str)
def test_constant_tensors_of_any_type(device, dtype):
    x, target = small(device)
    values = {"logit_scale": 3, "temperature": 2}
    scales = {name: torch.tensor(v, dtype=dtype, device=device) for name, v in values.items()}
    loss = flashloss.cross_entropy(x.requires_grad_(), target, **scales)
    expected = reference.cross_entropy(x, target, {"loss": 1}, **values)
    assert_all_close(differentiate(loss, {"input": x}, 1.0), expected)


def test_a_scale_that_changes_from_step_to_step_beside_the_guess(device):
    x, target = PATHS["team"].problem(torch.float32, device)
    with one_pass():
        for scale in [1.5] * CALLS_UNTIL_HIT + [0.5, 2.0]:
            check(x, target, {"logit_scale": scale})


@pytest.mark.parametrize("softcap", [None, 4.0])
def test_garbage_in_ignored_rows_does_not_reach_the_scales(device, softcap):
    x, target = small(device)

    def with_garbage(input, target, **options):
        spoilt = input.masked_fill((target == -100).unsqueeze(1), torch.nan)
        return flashloss.cross_entropy(spoilt, target, **options)

    check(x, target, function=with_garbage, softcap=softcap)


@pytest.mark.parametrize("return_stats", [False, True])
def test_masked_classes_do_not_reach_the_scales(device, return_stats):
    def with_masked_classes(input, target, **options):
        return flashloss.cross_entropy(F.pad(input, (0, 5), value=-torch.inf), target, **options)

    check(*small(device), function=with_masked_classes, return_stats=return_stats)


def test_second_derivatives(device):
    x, target = small(device, torch.float64)
    leaves = x.requires_grad_(), *learned(BOTH, device, torch.float64).values()

    def loss(x, logit_scale, temperature):
        scales = {"logit_scale": logit_scale, "temperature": temperature}
        return flashloss.cross_entropy(x, target, softcap=4.0, **scales)

    assert torch.autograd.gradcheck(loss, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, leaves, fast_mode=True)


@pytest.mark.parametrize("kind", ["CrossEntropyLoss", "LinearCrossEntropyLoss"])
def test_a_module_takes_a_parameter_as_its_own(device, kind):
    scale, temperature = torch.nn.Parameter(torch.tensor(1.5)), torch.tensor(0.75)
    module = getattr(flashloss.nn, kind)(logit_scale=scale, temperature=temperature)
    module = copy.deepcopy(module).to(device)
    assert [name for name, _ in module.named_parameters()] == ["logit_scale"]
    assert "logit_scale" in module.state_dict() and "logit_scale" in repr(module)
    input, linear_weight, target = head(19, 33, torch.float32, device)
    logits = F.linear(input, linear_weight)
    module(*([logits] if kind == "CrossEntropyLoss" else [input, linear_weight]), target).backward()
    result = {"grad_logit_scale": module.logit_scale.grad}
    values, options = {"logit_scale": 1.5}, {"temperature": 0.75}
    assert_scale_gradients(result, logits, target, values, {"loss": 1.0}, options)


@pytest.mark.parametrize("options", [{}, OPTIONS["stats and softcap"]], ids=["plain", "stats"])
def test_compiled_code_follows_the_scales(device, options):
    torch.compiler.reset()
    loss, linear_loss = (
        torch.compile(function, fullgraph=True, backend="aot_eager")
        for function in (flashloss.cross_entropy, flashloss.linear_cross_entropy)
    )
    for stance, values in (("default", BOTH), ("fail_on_recompile", dict.fromkeys(SCALES, 0.5))):
        with torch.compiler.set_stance(stance):
            check(*small(device), values, loss, **options)
            check_head(head(19, 33, torch.float32, device), values, linear_loss, **options)


@pytest.mark.parametrize("options", [{}, OPTIONS["stats and softcap"]], ids=["plain", "stats"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync(cuda, options, dtype):
    input, linear_weight, target = head(19, 333, dtype, cuda)
    logits, scales = F.linear(input, linear_weight), learned(BOTH, cuda)
    flashloss.configure(skip_ignored_tokens=False)
    for function, operands in (
        (flashloss.cross_entropy, [logits.clone().requires_grad_()]),
        (flashloss.linear_cross_entropy, [input.requires_grad_(), linear_weight]),
    ):
        with forbidding_syncs():
            output = function(*operands, target, **options | scales)
            result = differentiate(output, {"input": operands[0]} | scales, 1.0)
        assert_scale_gradients(result, logits, target, BOTH, {"loss": 1.0}, options)


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("has_head", [False, True])
def test_learned_scales_need_no_copy_of_the_logits(device, softcap, has_head):
    input, linear_weight, target = head(1024, 2048, torch.bfloat16, device)
    logits, scales = F.linear(input, linear_weight), learned(BOTH, device)

    def share(function, *operands, **options):
        leaves = [operands[0].requires_grad_(), *scales.values()]

        def step():
            loss = function(*operands, target, softcap=softcap, **options | scales)
            torch.autograd.grad(loss, leaves)

        return peak_bytes_on(device, step) / logits.nbytes

    if not has_head:
        assert share(flashloss.cross_entropy, logits) < 1.5
    else:
        assert share(flashloss.linear_cross_entropy, input, linear_weight, chunk_size=64) < 0.75


def sharded_scales(device):
    start, width = ((0, 20), (20, 13))[dist.get_rank()]
    for name, options in OPTIONS.items():
        x, target = small(device)
        scales = learned(BOTH, device)
        upstream = random_upstream("cross_entropy", x, options)
        shard = x.narrow(1, start, width).clone().requires_grad_()
        where = {"vocab_start": start, "total_classes": 33}
        with noting(f"{name} on rank {dist.get_rank()}"):
            output = flashloss.distributed.cross_entropy(shard, target, **where | options | scales)
            result = differentiate(output, {"input": shard} | scales, upstream)
            # The loss is the same on every rank, and so is the gradient of what they all hold.
            from_first_rank = result["grad_logit_scale"].clone()
            dist.broadcast(from_first_rank, 0)
            assert_same_bits(result["grad_logit_scale"], from_first_rank)
            assert_scale_gradients(result, x, target, BOTH, upstream, options)
            expected = reference.cross_entropy(x, target, upstream, **options | BOTH)
            expected["grad_input"] = expected["grad_input"].map(lambda g: g.narrow(1, start, width))
            assert_all_close(result, expected)


def test_a_sharded_vocabulary(tmp_path):
    run_on_ranks(sharded_scales, 2, "gloo", "cpu", tmp_path)
