"""What a program does after a rewritten loss, inside the compiled function or outside it."""

# ruff: noqa: F401, F811  (fixtures are imported, and then named as arguments)
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flashloss
from compiling import compiler, draw, outcomes, tiny_losses_count
from stock import assert_agree, copied, switched_off


def flat(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def assert_like_compiled_stock(program, function, arguments, precision=torch.float32):
    """`program` takes the compiled `function` and the arguments."""
    with switched_off():
        stock = program(torch.compile(function, fullgraph=True), *copied(arguments))
    flashloss.reset_stats()
    ours = program(torch.compile(function, fullgraph=True), *copied(arguments))
    assert_agree(ours, stock, precision)


def call(function, *arguments):
    return function(*arguments), arguments


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["whole", "view"])
def test_loss_uses_the_weight_that_is_then_replaced(device, override, compiler, rows):
    def function(h, w, b, t):
        loss = flat(h @ (w[rows] if rows.start else w).T, t // 2)
        w.data = w.flip(0)
        return loss

    with torch.no_grad():
        assert_like_compiled_stock(call, function, draw(device))
    assert outcomes() == (1, {})


@torch.no_grad()
def test_loss_uses_the_bias_that_then_serves_as_a_running_mean(device, override, compiler):
    def function(h, w, b, t):
        mean = b * 1
        loss = flat(F.linear(h, w, mean), t)
        return loss, F.batch_norm(w.T, mean, torch.ones_like(b), training=True, momentum=1.0)

    arguments = draw(device)
    with switched_off():
        expected = function(*arguments)
    assert_agree(torch.compile(function, fullgraph=True)(*arguments), expected, torch.float32)
    assert outcomes() != (0, {})


@torch.no_grad()
def test_loss_uses_the_weight_whose_write_leaves_no_version(device, override, compiler):
    def function(h, w, alias, t):
        loss = flat(F.linear(h, w), t)
        alias.mul_(2)
        return loss

    h, w, _, t = draw(device)
    expected = flat(F.linear(h.double(), w.double()), t)
    assert_agree(torch.compile(function, fullgraph=True)(h, w, w.data, t), expected)
    assert outcomes() == (1, {})


def test_grad_mode_stays_as_the_function_leaves_it(device, override, compiler):
    def function(h, w, b, t):
        loss = flat(F.linear(h, w), t)
        torch.set_grad_enabled(False)
        return loss

    with torch.enable_grad():
        loss = torch.compile(function, fullgraph=True)(*draw(device))
        assert loss.requires_grad and not torch.is_grad_enabled()
    assert outcomes() == (1, {})


@pytest.mark.parametrize("writer", ["graph", "caller"])
def test_memory_bank_is_written_after_its_loss(device, override, compiler, writer):
    def function(h, bank, t):
        with torch.autocast(device, torch.bfloat16):
            loss = F.cross_entropy(h @ bank.T, t)
        if writer == "graph":
            bank[t] = h.detach()
        return loss

    def train(function, h, bank, t):
        loss = function(h, bank, t)
        if writer == "caller":
            bank[t] = h.detach()
        return loss, torch.autograd.grad(loss, h), bank

    h, w, _, _ = draw(device)
    arguments = h[0], w.detach(), torch.arange(h.shape[1], device=device)
    assert_like_compiled_stock(train, function, arguments, torch.bfloat16)
    assert outcomes() == (1, {})


@pytest.mark.parametrize("finish", [torch.neg, torch.sinh], ids=["lifted", "traced"])
def test_autocast_head_is_written_before_the_backward(device, override, compiler, finish):
    def train(function, h, w, b, t):
        loss = function(h, w, b, t)
        w.detach().zero_(), b.detach().zero_()
        return loss, torch.autograd.grad(loss, (h, w, b))

    def function(h, w, b, t):
        with torch.autocast(device, torch.bfloat16):
            return finish(flat(F.linear(h, w, b), t))

    assert_like_compiled_stock(train, function, draw(device), torch.bfloat16)
    assert outcomes() == (1, {})


def test_only_one_loss_at_a_time_holds_its_gradient(device, override, compiler):
    def overridden_in_a_step():
        flashloss.reset_stats()
        sum(compiled(logits * scale, t) for scale in (1, 2, 3)).backward()
        assert outcomes() == (3, {})
        return flashloss.stats()["cross_entropy_loss"]["fused"]

    h, w, _, t = draw(device)
    logits, compiled = F.linear(h, w).detach().requires_grad_(), torch.compile(flat)
    compiled(logits * 1, t)  # A loss that is dropped waits no longer.
    assert [overridden_in_a_step(), overridden_in_a_step()] == [1, 1]


def test_checkpoint_runs_again_after_another_loss(device, override, compiler):
    def train(function, h, w, b, t):
        logits = F.linear(h, w)
        first = checkpoint(lambda z: function(z * 2, t).exp(), logits, use_reentrant=False)
        second = function(logits, t)
        return first, second, torch.autograd.grad(first, (h, w))

    assert_like_compiled_stock(train, flat, draw(device))
    assert outcomes() == (3, {})


def test_returned_logits_are_written_before_the_backward(device, override, compiler):
    def train(function, h, w, b, t):
        loss, logits = function(h, w, b, t)
        logits.detach().zero_()
        return loss, torch.autograd.grad(loss, (h, w))

    def function(h, w, b, t):
        logits = F.linear(h, w).tanh() * 3
        return flat(logits, t), logits

    assert_like_compiled_stock(train, function, draw(device))
    assert outcomes() == (1, {})
