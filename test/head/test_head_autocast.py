"""Under autocast the head saves the casts that stock saves, and not the parameters."""

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits
from problems import every_reduction, head
from routes import differentiate

pytestmark = pytest.mark.usefixtures("each_back_end")
BF16 = torch.bfloat16
WRITES = {"unseen": lambda x: x.data.mul_(0.5), "seen": lambda x: x.detach().mul_(0.5)}
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


@every_reduction
@every_write
@pytest.mark.parametrize("max_saved_bytes", [0, None])
@pytest.mark.parametrize("logits_dtype", [None, torch.float32], ids=str)
def test_a_write_after_the_loss(device, reduction, write, max_saved_bytes, logits_dtype):
    input, linear_weight, target = head(40, 101, BF16, device)
    tensors = {"input": input, "linear_weight": linear_weight, "linear_bias": linear_weight[:, 0]}
    options = {"reduction": reduction, "max_saved_bytes": max_saved_bytes}
    options |= {"target": target, "logits_dtype": logits_dtype}
    leaves = {name: tensor.float().requires_grad_() for name, tensor in tensors.items()}
    with torch.autocast(device, BF16):
        loss = flashloss.linear_cross_entropy(**leaves, **options)
    for leaf in leaves.values():
        write(leaf)
    result = differentiate(loss, leaves, 1.0)
    unrounded = result["grad_linear_weight"]
    assert (unrounded != unrounded.to(BF16)).any()
    assert_all_close(
        {name: x if name == "loss" else x.to(BF16) for name, x in result.items()},
        reference.linear_cross_entropy(**tensors, upstream={"loss": 1.0}, **options),
    )


@every_write
@pytest.mark.filterwarnings("ignore:fuse_head")
@pytest.mark.parametrize("measures", [False, True])
def test_a_write_to_the_weight_of_a_fused_head(device, write, measures):
    pytest.importorskip("transformers")
    from tiny_model import run_model

    seen = []

    def loss_and_metric(head_and_loss):
        outputs = head_and_loss()
        if measures:
            seen[0].argmax(-1)
        return outputs

    input, linear_weight, target = head(40, 101, BF16, device)
    leaves = {"input": input.clone(), "linear_weight": linear_weight.float()}
    tensors = [leaf.requires_grad_() for leaf in leaves.values()]
    with torch.autocast(device, BF16):
        loss, _ = run_model(
            True, lambda x: seen.append(x) or x, loss_and_metric, *tensors, None, target
        )
    write(leaves["linear_weight"])
    (gradient,) = torch.autograd.grad(loss, leaves["input"])
    expected = reference.linear_cross_entropy(input, linear_weight, target, {"loss": 1.0})
    assert_all_close({"grad_input": gradient}, expected)


@every_write
def test_a_write_to_the_teacher(device, write):
    def gradients(change):
        torch.manual_seed(0)
        tensors = [x.float() for _ in range(2) for x in head(9, 33, BF16, device)[:2]]
        leaves = {"input": tensors[0].requires_grad_(), "weight": tensors[1].requires_grad_()}
        with torch.autocast(device, BF16):
            losses = flashloss.linear_distillation_loss(*tensors, reduction="none")
        change(tensors[3])
        return differentiate(losses, leaves, torch.rand(9, device=device))

    assert_same_bits(gradients(write), gradients(lambda _: None))


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_memory_bank_that_is_updated_after_the_loss(device, compiles):
    input, bank, target = head(8, 101, BF16, device)
    target = torch.arange(8, device=device)
    expected = reference.linear_cross_entropy(input, bank, target, {"loss": 1.0})

    def step(hidden, bank):
        with torch.autocast(device, BF16):
            loss = flashloss.linear_cross_entropy(hidden, bank, target, reduction="none").mean()
        bank[target] = hidden.detach().float()
        return loss

    step = torch.compile(step, backend="aot_eager", fullgraph=True) if compiles else step
    leaves = {"input": input.requires_grad_()}
    assert_all_close(differentiate(step(input, bank.float()), leaves, 1.0), expected)


def test_calls_share_one_cast(device):
    input, linear_weight, target = head(8, 101, BF16, device)
    parameter, saved = linear_weight.float().requires_grad_(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with torch.autocast(device, BF16), hooks:
        F.linear(input.requires_grad_(), parameter)
        for _ in range(2):
            flashloss.linear_cross_entropy(input, parameter, target)
    casts = [x.data_ptr() for x in saved if x.numel() == parameter.numel()]
    assert casts == casts[:1] * 3


def test_a_second_derivative_reaches_the_parameter(device):
    input, linear_weight, target = head(8, 11, BF16, device)

    def second(weight):
        weight.requires_grad_()
        with torch.autocast(device, BF16):
            loss = flashloss.linear_cross_entropy(input, weight, target)
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        return torch.autograd.grad(gradient, weight, linear_weight.detach().to(weight.dtype))[0]

    assert_same_bits(second(linear_weight.float()), second(linear_weight).float())
