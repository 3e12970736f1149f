"""The four operators for training steps that do without autograd."""

from math import exp

import pytest
import torch

import flashloss  # noqa: F401  (registers the operators)
import reference
from comparison import assert_close, assert_same_bits, assert_value, peak_bytes, poison
from problems import (
    LAYOUTS,
    REDUCTIONS,
    all_options,
    every_dtype,
    every_path,
    labels_for,
    lay_out,
    normal,
    probabilities_for,
)

ops = torch.ops.flashloss


def variants(x, target):
    """Target, options and upstream gradient for each reduction."""
    wide = torch.promote_types(x.dtype, torch.float32)
    yield target, {}, normal((), wide, x.device)
    yield target, all_options(x) | {"reduction": "none"}, normal(len(x), wide, x.device)
    yield probabilities_for(x), {"reduction": "sum"}, normal((), wide, x.device)


@every_path
@every_dtype
def test_forward_then_backward(device, path, dtype):
    x, labels = path.problem(dtype, device)
    for target, options, upstream in variants(x, labels):
        loss, lse = ops.cross_entropy_forward(x, target, **options)
        poison(x)
        gradient = ops.cross_entropy_backward(upstream, x, target, lse, **options)
        assert (lse.dtype, gradient.dtype) == (torch.float64, dtype)
        expected = reference.cross_entropy(
            x,
            target,
            {"loss": upstream},
            partial_lse=lse,
            return_stats=target is labels,
            **options,
        )
        assert_close(loss, expected["loss"], "loss")
        assert_close(gradient, expected["grad_input"], "gradient")
        if target is labels:
            assert_close(lse.to(loss.dtype), expected["lse"], "lse")


@pytest.mark.parametrize(
    ("row", "gradient"),
    [([20, 0], [-exp(-20), exp(-20)]), ([3e7] * 3, [-2 / 3, 1 / 3, 1 / 3])],
    ids=["confident", "offset"],
)
def test_lse_is_fine_enough_for_hard_rows(device, row, gradient):
    x = torch.tensor([row], dtype=torch.float32, device=device)
    target = torch.zeros(1, dtype=torch.long, device=device)
    loss, lse = ops.cross_entropy_forward(x, target)
    assert_value(ops.cross_entropy_backward(torch.ones_like(loss), x, target, lse), gradient)


@every_path
@every_dtype
def test_loss_with_gradient_beside_and_over_the_logits(device, path, dtype):
    for variant in range(3):
        x, labels = path.problem(dtype, device)
        target, options, upstream = list(variants(x, labels))[variant]
        expected = reference.cross_entropy(x, target, {"loss": upstream}, **options)
        poison(x)
        loss, gradient = ops.cross_entropy_with_gradient(x, target, grad_output=upstream, **options)
        assert_close(loss, expected["loss"], "loss")
        assert_close(gradient, expected["grad_input"], "gradient")
        loss = ops.cross_entropy_with_gradient_(x, target, grad_output=upstream, **options)
        assert_close(loss, expected["loss"], "loss in place")
        assert_close(x, expected["grad_input"], "gradient in place")


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_upstream_defaults_to_one(device, reduction):
    x = normal((9, 33), torch.float32, device)
    target = labels_for(x)
    _, gradient = ops.cross_entropy_with_gradient(x, target, reduction=reduction)
    expected = reference.cross_entropy(x, target, {"loss": 1}, reduction=reduction)
    assert_close(gradient, expected["grad_input"])


@pytest.mark.parametrize("layout", LAYOUTS[1:5])
@pytest.mark.parametrize("classes", [7, 24, 1001, 9001, 40001])
def test_gradient_in_place_leaves_the_gaps_of_a_view_alone(device, layout, classes):
    x = lay_out(normal((130 if classes < 100 else 3, classes), torch.bfloat16, device), layout)
    target = labels_for(x)
    expected = reference.cross_entropy(x, target, {"loss": 1})
    ops.cross_entropy_with_gradient_(x, target)
    assert_close(x, expected["grad_input"])
    x.fill_(torch.nan)
    assert_same_bits(x._base, torch.full_like(x._base, torch.nan), "the gaps")


def test_gradient_in_place_refuses_logits_that_overlap(device):
    x = torch.zeros(1, 5, device=device).expand(3, 5)
    with pytest.raises((RuntimeError, ValueError), match="overlap|single memory location"):
        ops.cross_entropy_with_gradient_(x, labels_for(x))


def test_gradient_in_place_refuses_a_weight_within_the_logits(device):
    x = torch.ones(3, 5, device=device)
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.cross_entropy_with_gradient_(x, labels_for(x), x[0])
    assert x.eq(1).all()


def test_gradient_in_place_is_noticed_by_autograd(device):
    z = torch.ones(3, 5, device=device, requires_grad=True).tanh()
    ops.cross_entropy_with_gradient_(z.detach(), labels_for(z))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.sum().backward()


@pytest.mark.parametrize("classes", [1000, 32000, 128256, 1_100_000])
def test_gradient_in_place_allocates_nothing_of_the_logits_size(cuda, classes):
    x = normal((2**24 // classes, classes), torch.bfloat16, cuda)
    target = labels_for(x)
    assert peak_bytes(lambda: ops.cross_entropy_with_gradient_(x, target)) < x.nbytes / 20
