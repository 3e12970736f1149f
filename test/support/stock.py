"""Compares a call under the override with the same call in stock PyTorch."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import flashloss
from reference import POINTWISE_LOSSES

FLOAT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# Relative to a tensor's largest element. The wide dtypes leave room for sums that cancel.
TOLERANCES = {
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
    torch.float32: 1e-5,
    torch.float64: 1e-12,
}


@contextmanager
def switched_off():
    devices = [device for device in ("cpu", "cuda") if flashloss.is_enabled(device)]
    flashloss.disable()
    try:
        yield
    finally:
        for device in devices:
            flashloss.enable(device)


def fused_calls():
    return {op: count["fused"] for op, count in flashloss.stats().items() if count["fused"]}


def fallbacks():
    return {op: count["fallbacks"] for op, count in flashloss.stats().items() if count["fallbacks"]}


@contextmanager
def served(*ops):
    """Asserts that nothing fell back, and that our kernels ran: for each of `ops`, if given."""
    flashloss.reset_stats()
    yield
    assert fallbacks() == {}
    assert fused_calls() and set(ops) <= set(fused_calls())


def assert_agree(actual, expected, precision=torch.float64):
    """Compares trees of tensors, each to the coarser of its own dtype and `precision`."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        tolerance = max(TOLERANCES.get(ours.dtype, 0), TOLERANCES[precision])
        theirs = theirs.detach().double()
        if ours.dtype == torch.float16:  # Its subnormals have few digits, so expect the nearest.
            subnormal = theirs.abs() < torch.finfo(ours.dtype).tiny
            theirs = torch.where(subnormal, theirs.half().double(), theirs)
        scale = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(
            ours.detach().double(), theirs, rtol=0, atol=tolerance * scale, equal_nan=True
        )


def copied(tree, device=None, float_dtype=None):
    """New leaves for the tensors of a tree. Dense ones keep their strides."""

    def copy(tensor):
        dtype = float_dtype if tensor.is_floating_point() else None
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, tree)


def upstream_for(loss):
    """An uneven upstream gradient that every dtype holds exactly."""
    steps = torch.arange(loss.numel(), device=loss.device) % 5
    return (0.75 + steps / 4).to(loss.dtype).view(loss.shape)


def with_gradients(function):
    """Makes `function` also return the gradient of each argument that requires one."""

    def run(*args, **kwargs):
        loss = function(*args, **kwargs)
        leaves = [leaf for leaf in tree_leaves((args, kwargs)) if getattr(leaf, "requires_grad", 0)]
        return loss, *torch.autograd.grad(loss, leaves, upstream_for(loss))

    return run


def exact(function, *args, **kwargs):
    """Stock's result in float64."""
    with switched_off():
        return function(*copied(args, None, torch.float64), **copied(kwargs, None, torch.float64))


def assert_served_like_stock(function, *args, **kwargs):
    """Our kernels give stock's shapes and dtypes, and the values that it gives in float64."""
    with switched_off():
        stock = tree_leaves(function(*args, **kwargs))
    with served():
        ours = tree_leaves(function(*args, **kwargs))
    assert [(t.shape, t.dtype, t.device, t.requires_grad) for t in ours] == [
        (t.shape, t.dtype, t.device, t.requires_grad) for t in stock
    ]
    # Callers view() an unreduced loss.
    assert ours[0].is_contiguous() or not stock[0].is_contiguous()
    precision = torch.promote_types(args[0].dtype, torch.float32)
    assert_agree(ours, exact(function, *args, **kwargs), precision)


def assert_raises_like_stock(function, *args, **kwargs):
    errors = (RuntimeError, ValueError, IndexError, TypeError)
    with switched_off(), pytest.raises(errors) as stock:
        function(*args, **kwargs)
    with pytest.raises(errors) as ours:
        function(*args, **kwargs)
    assert (ours.type, str(ours.value)) == (stock.type, str(stock.value))


class Loss(NamedTuple):
    function: Callable
    forward_op: str
    shape: tuple[int, ...]
    targets: str

    def arguments(self, device, dtype=torch.float32, shape=None):
        """An input that requires grad and its target, the same on every device."""
        shape = self.shape if shape is None else shape
        input = torch.rand(shape) * 0.9 + 0.05
        if self.function is not F.binary_cross_entropy:
            input = input.logit()
        if self.targets == "indices":
            samples, classes = (shape[:1] + shape[2:], shape[1]) if shape[1:] else ((), shape[0])
            target = torch.randint(classes, samples)
        elif self.targets == "signs":
            target = torch.randn(shape).sign().to(dtype)
        else:
            target = torch.rand(shape).to(dtype)
        return input.to(device, dtype).requires_grad_(), target.to(device)


LOSSES = {
    "cross_entropy": Loss(F.cross_entropy, "cross_entropy_loss", (6, 11), "indices"),
    "soft_cross_entropy": Loss(F.cross_entropy, "cross_entropy_loss", (6, 11), "probabilities"),
    "nll": Loss(F.nll_loss, "nll_loss_forward", (6, 11), "indices"),
    "nll2d": Loss(F.nll_loss, "nll_loss2d_forward", (2, 5, 3, 4), "indices"),
    "bce": Loss(F.binary_cross_entropy, "binary_cross_entropy", (6, 11), "probabilities"),
    "bce_with_logits": Loss(
        F.binary_cross_entropy_with_logits,
        "binary_cross_entropy_with_logits",
        (6, 11),
        "probabilities",
    ),
    "soft_margin": Loss(F.soft_margin_loss, "soft_margin_loss", (6, 11), "signs"),
}
# The other overridden losses take any numbers.
PLAIN_LOSSES = {
    name.removesuffix("_loss"): Loss(getattr(F, name), name, (6, 11), "probabilities")
    for name, entry in POINTWISE_LOSSES.items()
    if entry.overridden and all(name != loss.forward_op for loss in LOSSES.values())
}
LOSSES |= PLAIN_LOSSES
