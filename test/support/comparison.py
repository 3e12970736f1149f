"""Assertions whose tolerances follow from the number formats, and whose messages locate a fault."""

import contextlib

import torch

from reference import ROUNDINGS, Exact, rounded

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


_loss_scales = [1.0]


@contextlib.contextmanager
def loss_scale(size):
    """Judges results that a huge upstream gradient or weight multiplies as if divided by it."""
    _loss_scales.append(max(size, 1.0))
    try:
        yield
    finally:
        _loss_scales.pop()


def step_at(value, dtype):
    """The distance between neighbours of `dtype` around each float64 value."""
    info = torch.finfo(dtype)
    power_of_two = (value.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    return power_of_two.clamp(info.tiny, info.max) * info.eps


def tolerance(exact, dtype):
    """One step of the result, and the slack of the arithmetic behind it."""
    if not dtype.is_floating_point:
        return torch.zeros_like(exact.value)
    arithmetic = torch.finfo(torch.promote_types(dtype, torch.float32))
    # In float64 the reference rounds as much as what it judges.
    epsilon = arithmetic.eps * (4 if dtype == torch.float64 else 1)
    # An exponential may underflow before a loss scale multiplies it.
    underflow = arithmetic.tiny * 2**24 * _loss_scales[-1]
    return step_at(exact.value, dtype) + epsilon * exact.slack + underflow


def describe(name, wrong, badness, **columns):
    """Says how many elements are wrong, and shows the worst, the first and the last."""
    places = wrong.flatten().nonzero().flatten()
    worst = places[badness.flatten()[places].nan_to_num(nan=torch.inf).argmax()]
    lines = [f"{name}: {len(places)} of {wrong.numel()} wrong, in shape {tuple(wrong.shape)}"]
    for label, place in (("worst", worst), ("first", places[0]), ("last", places[-1])):
        index = tuple(int(i) for i in torch.unravel_index(place.cpu(), wrong.shape or (1,)))
        values = (f"{key} {column.flatten()[place].item()!r}" for key, column in columns.items())
        lines.append(f"  {label} at {index}: {', '.join(values)}")
    return "\n".join(lines)


def assert_close(got, exact, name="result"):
    __tracebackhide__ = True
    assert got.shape == exact.value.shape, f"{name} is {got.shape}, not {exact.value.shape}"
    got = got.detach()
    error, allowed = (got.double() - exact.value).abs(), tolerance(exact, got.dtype)
    right = (error <= allowed) & error.isfinite()
    right |= (got == exact.value.to(got.dtype)) | (got.isnan() & exact.value.isnan())
    if not right.all():
        columns = {"got": got, "expected": exact.value, "allowed": allowed}
        raise AssertionError(describe(f"{name} ({got.dtype})", ~right, error / allowed, **columns))


def assert_all_close(got, expected):
    __tracebackhide__ = True
    for name, tensor in got.items():
        assert_close(tensor, expected[name], name)


def assert_value(got, expected, digits=None, name="result"):
    """Compares with numbers that are exact, or were written down to `digits` significant digits."""
    __tracebackhide__ = True
    value = torch.as_tensor(expected, dtype=torch.float64, device=got.device).expand(got.shape)
    exact = rounded(value.contiguous(), 2 * ROUNDINGS)
    if digits:
        epsilon = torch.finfo(torch.promote_types(got.dtype, torch.float32)).eps
        exact = Exact(exact.value, exact.slack + value.abs() * 5 * 10.0**-digits / epsilon)
    assert_close(got, exact, name)


def assert_same_bits(got, expected, name="result"):
    """Takes two tensors or two dicts of them. One NaN is as good as another."""
    __tracebackhide__ = True
    if isinstance(got, dict):
        assert got.keys() == expected.keys()
        for key in got:
            assert_same_bits(got[key], expected[key], f"{key} of {name}")
        return
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
    got, expected, bits = got.detach(), expected.detach(), BITS[got.element_size()]
    wrong = (got.view(bits) != expected.view(bits)) & ~(got.isnan() & expected.isnan())
    if wrong.any():
        distance = (got.double() - expected.double()).abs()
        raise AssertionError(
            describe(f"bits of {name} ({got.dtype})", wrong, distance, got=got, expected=expected)
        )


def poison(like):
    """Frees NaN where outputs for `like` will be allocated, so that unwritten elements show."""
    size = like.numel() * like.element_size()
    blocks = [
        torch.full((count,), 0xFF, dtype=torch.uint8, device=like.device)
        for count in (size, size, 512, 4096)
    ]
    del blocks


@contextlib.contextmanager
def noting(context):
    """Adds `context` to the message of a failure."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{context}\n{type(error).__name__}: {error}") from error


def requested_bytes(moment="current"):
    """Of GPU memory. The allocator's blocks can be a MiB larger, depending on earlier tests."""
    return torch.cuda.memory_stats().get(f"requested_bytes.all.{moment}", 0)


def peak_bytes(function):
    """The most GPU memory that a call holds, beyond what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = requested_bytes()
    function()
    return requested_bytes("peak") - before


@contextlib.contextmanager
def forbidding_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
