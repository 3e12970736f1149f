"""The rules that turn operations on logits into a loss's options."""

import operator

import pytest
import torch

from flashloss._fusion.rules.formula import Folded, Formula
from flashloss._fusion.rules.reading import read_step
from flashloss._fusion.rules.steps import (
    Cast,
    ClassesSecond,
    Reshape,
    Round,
    Scale,
    Slice,
    Tanh,
)

LOGITS = torch.empty(2, 3, 5, dtype=torch.bfloat16)
ALL = slice(None)


@pytest.mark.parametrize(
    "operation, arguments, step",
    [
        (operator.mul, (2, LOGITS), Scale(2)),
        (torch.Tensor.__rmul__, (LOGITS, 2), Scale(2)),
        (operator.truediv, (LOGITS, 4), Scale(0.25)),
        (operator.truediv, (4, LOGITS), None),
        ("mul", (LOGITS, -1), None),
        (torch.nn.functional.tanh, (LOGITS,), Tanh()),
        ("float", (LOGITS,), Cast(torch.float32)),
        ("to", (LOGITS, LOGITS.device, torch.float32), Cast(torch.float32)),
        ("to", (LOGITS, torch.float16), Round(torch.float16)),
        ("view", (LOGITS, -1, 5), Reshape((-1,))),
        ("view", (LOGITS, 6, -1), Reshape((6,))),
        ("view", (LOGITS, 2, -1), None),
        ("view", (LOGITS, torch.int16), None),
        (torch.flatten, (LOGITS, 0, -2), Reshape((6,))),
        ("flatten", (LOGITS, 1, 2), None),
        (operator.getitem, (LOGITS, (..., slice(-1), ALL)), Slice((ALL, slice(-1)), ALL)),
        (operator.getitem, (LOGITS, (ALL, 0)), Slice((ALL, 0), ALL)),
        (operator.getitem, (LOGITS, (0, 0)), None),
        (operator.getitem, (LOGITS, (..., 0)), None),
        (operator.getitem, (LOGITS, LOGITS > 0), None),
        (operator.add, (LOGITS, LOGITS[0, :, :1]), None),
        (torch.transpose, (LOGITS, -1, 1), ClassesSecond()),
        ("transpose", (LOGITS, 0, 2), None),
        ("transpose", (LOGITS, 4, 2), None),
        ("permute", (LOGITS, (0, 2, 1)), ClassesSecond()),
        ("permute", (LOGITS, 2, 0, 1), None),
        ("movedim", (LOGITS, -1, 1), ClassesSecond()),
        (torch.sin, (LOGITS,), None),
    ],
)
def test_steps_are_read(operation, arguments, step):
    found = read_step(operation, arguments, {}, LOGITS)
    assert type(found) is type(step) and found == step


@pytest.mark.parametrize(
    "operation, arguments, keywords, step",
    [
        (torch.div, (), {"x": LOGITS, "other": 4}, Scale(0.25)),
        (torch.div, (LOGITS, 4), {"rounding_mode": "floor"}, None),
        (torch.mul, (LOGITS, 4), {"out": LOGITS}, None),
        (torch.add, (LOGITS, LOGITS[0, 0]), {"alpha": 2}, None),
        ("to", (LOGITS,), {"dtype": torch.float32}, Cast(torch.float32)),
        ("to", (LOGITS, LOGITS.device), {"dtype": torch.float32}, Cast(torch.float32)),
        ("to", (LOGITS,), {"device": torch.device("meta")}, None),
        ("flatten", (LOGITS,), {"end_dim": 1, "start_dim": 0}, Reshape((6,))),
        ("flatten", (LOGITS,), {"start_dim": 1}, None),
    ],
)
def test_keywords_are_read(operation, arguments, keywords, step):
    found = read_step(operation, arguments, keywords, LOGITS)
    assert type(found) is type(step) and found == step


def test_scaling_gives_the_options_of_the_same_function():
    x = torch.randn(9, dtype=torch.float64)
    formula = Formula(Folded(), x).then(Scale(0.3)).then(Tanh()).then(Scale(7.0))
    options = formula.scaling()
    folded = options["softcap"] * torch.tanh(x * options["logit_scale"] / options["softcap"])
    torch.testing.assert_close(folded, torch.tanh(x * 0.3) * 7)
    assert formula.then(Tanh()) is None and formula.then(Scale(1e39)) is None
