"""Counts the matrix products of a call, and says where the head has a GEMM of its own."""

import contextlib
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

OWN_GEMM = "flashloss::logits_gemm"


def has_own_gemm(device):
    return torch.ops.flashloss._has_own_gemm(torch.device(device))


def require_own_gemm(device):
    if not has_own_gemm(device):
        pytest.skip("needs a GPU that runs our own GEMM")


@contextlib.contextmanager
def narrow_heads():
    """Makes the kernels for narrow heads serve however few classes."""
    ops = torch.ops.flashloss
    earlier = ops._get_setting("narrow_min_classes")
    ops._set_setting("narrow_min_classes", 0)
    try:
        yield
    finally:
        ops._set_setting("narrow_min_classes", earlier)


def is_narrow(*tensors, return_stats=False, normalizer=None, **options):
    """Whether the plan gives a training step of `linear_cross_entropy` to those kernels."""
    needed = [True, True, False, False]
    plan = torch.ops.flashloss._describe_head_plan(needed, *tensors, stats=return_stats, **options)
    return "gemm=narrow" in plan.split()


def products(function):
    """The name of each matrix product that a call makes, and its number of multiplications."""
    with profile(
        activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True
    ) as recording:
        function()

    def within(event):
        if event.name.rstrip("_") not in ("aten::mm", "aten::addmm", OWN_GEMM):
            return [product for child in event.cpu_children for product in within(child)]
        first = int("add" in event.name)
        left, right = event.input_shapes[first : first + 2]
        return [(event.name, math.prod(left) * right[1])]

    outermost = (event for event in recording.events() if event.cpu_parent is None)
    return [product for event in outermost for product in within(event)]


def multiplications(function):
    """How many the matrix products of a call make."""
    return sum(count for _, count in products(function))


def uses_own_gemm(function):
    return any(name == OWN_GEMM for name, _ in products(function))
