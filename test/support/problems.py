"""Random inputs, the ways they can lie in memory, and shapes that reach each kernel."""

import math
from math import nan
from typing import NamedTuple

import pytest
import torch

from flashloss._runtime.kernel_choice import stretches
from reference import POINTWISE_LOSSES

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
REDUCTIONS = ("none", "mean", "sum")
LAYOUTS = ("contiguous", "offset", "padded", "sliced", "strided", "transposed", "channels_last")


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
every_narrow_dtype = pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
every_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def lay_out(tensor, layout):
    """The same values with other strides. The gaps hold NaN, or a target that is out of range.

    "expanded" alone changes the values: it repeats the first along the first dimension.
    """
    if layout == "contiguous" or tensor.dim() == 0 or tensor.numel() == 0:
        return tensor.contiguous()
    if layout == "expanded":
        return tensor[:1].expand(tensor.shape)
    if layout == "transposed":
        order = tuple(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    if layout == "channels_last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 1 else tensor

    def filler(*shape):
        integer = -7 if tensor.dtype.is_signed else 254
        return tensor.new_full(shape, nan if tensor.is_floating_point() else integer)

    *outer, last = tensor.shape
    if layout == "offset":
        view = filler(tensor.numel() + 2)[1:-1].view(tensor.shape)
    elif layout == "padded":  # every line is aligned
        view = filler(*outer, last + 8 - last % 8)[..., :last]
    elif layout == "sliced":
        view = filler(*(size + 1 for size in tensor.shape))[(slice(1, None),) * tensor.dim()]
    else:
        assert layout == "strided"
        view = filler(*outer, 2 * last)[..., ::2]
    return view.copy_(tensor)


def normal(shape, dtype, device, spread=3.0):
    wide = torch.promote_types(dtype, torch.float32)
    return torch.empty(shape, dtype=wide, device=device).normal_(0, spread).to(dtype)


def uniform(shape, dtype, device, low=0.25, high=2.0):
    wide = torch.promote_types(dtype, torch.float32)
    return torch.empty(shape, dtype=wide, device=device).uniform_(low, high).to(dtype)


def labels_for(logits, dim=1, ignore_index=-100):
    """Random targets. The first is the last class, the last is class 0, and some are ignored."""
    dim = dim if logits.dim() > 1 else 0
    classes = logits.shape[dim]
    target = torch.randint(classes, logits.select(dim, 0).shape, device=logits.device)
    flat = target.view(-1)
    flat[-1:] = 0
    flat[:1] = classes - 1
    if ignore_index is not None:
        flat[1::5] = ignore_index
    return target


def probabilities_for(logits, dim=1):
    scores = normal(logits.shape, torch.float64, logits.device)
    return scores.softmax(dim if logits.dim() > 1 else 0).to(logits.dtype)


def all_options(logits):
    """Every option that changes the loss of a matrix of logits, at once."""
    rows, classes = logits.shape
    return {
        "weight": uniform(classes, logits.dtype, logits.device),
        "sample_weight": uniform(rows, logits.dtype, logits.device),
        "label_smoothing": 0.1,
        "logit_scale": 1.5,
        "softcap": 12.0,
        "temperature": 0.8,
        "z_loss": 0.01,
    }


class Path(NamedTuple):
    """A matrix of logits whose rows have `row_bytes` and then `extra` more classes."""

    rows: int
    row_bytes: int
    extra: int
    layout: str = "contiguous"

    def classes(self, dtype):
        return self.row_bytes // dtype.itemsize + self.extra

    def logits(self, dtype, device):
        return lay_out(normal((self.rows, self.classes(dtype)), dtype, device), self.layout)

    def problem(self, dtype, device):
        logits = self.logits(dtype, device)
        return logits, labels_for(logits)


def start_of(kernel, stretch=0, layout="contiguous"):
    """The float32 class count just below one of the stretches that `kernel` takes."""
    return [each.first - 1 for each in stretches(4, layout) if each.kernel == kernel][stretch]


def reaching(rows, kernel, stretch=0, layout="contiguous"):
    """Rows with an odd number of classes, whose bytes lead to `kernel` in every dtype."""
    return Path(rows, 4 * start_of(kernel, stretch, layout), 1, layout)


HELD_CLASSES, LOOPED_CLASSES = start_of("held tiles", 1) + 3, start_of("tiles") + 3

# One for each way through native/kernels/cuda/losses/cross_entropy.cu.
PATHS = {
    "tile-by-rows": Path(259, 0, HELD_CLASSES),
    "tile-by-planes": Path(264, 0, HELD_CLASSES, "transposed"),
    "tile-scattered": Path(131, 0, HELD_CLASSES, "strided"),
    "tile-loops-by-rows": Path(131, 0, LOOPED_CLASSES),
    "tile-loops-by-planes": Path(136, 0, LOOPED_CLASSES, "transposed"),
    "whole-packs": Path(131, 48, 0),
    "team": reaching(19, "warp", -1),
    "block": reaching(4, "block", -1),
    "cluster": reaching(3, "cluster", 1),
    "wide-cluster": reaching(3, "wide cluster"),
    "streamed": reaching(3, "many slices"),
    "adjacent-samples": reaching(35, "warp", 0, "transposed"),
    "adjacent-slices": Path(5, 0, start_of("slices", 1, "transposed") + 3, "transposed"),
    "strided": reaching(5, "warp", -1, "strided"),
    "strided-slices": reaching(3, "slices", 0, "strided"),
}

# Longer rows reach nothing new on a CPU, where their reference is slow.
LONGEST_CPU_ROW_BYTES = PATHS["cluster"].row_bytes


def over_paths(paths):
    """Parametrises `device` and `path`."""
    cases = [
        pytest.param(device, path, id=f"{device}-{name}")
        for device in ("cpu", "cuda")
        for name, path in paths.items()
        if device == "cuda" or max(path.row_bytes, 4 * path.extra) <= LONGEST_CPU_ROW_BYTES
    ]
    return pytest.mark.parametrize(("device", "path"), cases, indirect=["device"])


every_path = over_paths(PATHS)


def head(tokens, classes, dtype, device, hidden=16):
    """Hidden states, a weight matrix and targets whose logits every type holds exactly."""
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    input = torch.randint(-1, 2, (*tokens, hidden), device=device).to(dtype)
    linear_weight = torch.randint(-8, 9, (classes, hidden), device=device).to(dtype) / 8
    return input, linear_weight, labels_for(input.new_empty(()).expand(*tokens, classes), -1)


def random_head(tokens, classes, dtype, device, hidden, deviation=2.0):
    """Like `head`, but with logits of that deviation, which no type holds exactly."""
    input = normal((tokens, hidden), dtype, device, 1)
    linear_weight = normal((classes, hidden), dtype, device, deviation * hidden**-0.5)
    return input, linear_weight, labels_for(input.new_empty(()).expand(tokens, classes))


def head_giving(logits):
    """Hidden states and weights whose product is `logits`, which must be finite."""
    rows = len(logits)
    input = torch.eye(rows, rows + -rows % 8, dtype=logits.dtype, device=logits.device)
    return input, logits.T @ input


def picks_for(samples, classes, count, device):
    """`count` indices for each sample, or one without a dimension if it is None.

    Some are negative, some repeat, and some samples have only negative ones.
    """
    index = torch.randint(classes, (math.prod(samples), count or 1), device=device)
    index[:1, 0], index[-1:, -1] = classes - 1, 0
    index[2::3, -1] = index[2::3, 0]
    index[3::4, 0], index[1::5] = -1, -100
    return index.view((*samples, count) if count else samples)


def learned(value, dtype, device):
    """A scale or temperature as a tensor that gets a gradient."""
    dtype = torch.promote_types(dtype, torch.float32)
    return torch.tensor(value, dtype=dtype, device=device, requires_grad=True)


# The pointwise losses that aten has too, and the override serves.
OVERRIDDEN_POINTWISE = {loss: entry for loss, entry in POINTWISE_LOSSES.items() if entry.overridden}
