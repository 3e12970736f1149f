"""The functions of docs/recipes.md, and their comparison with another formula."""

import re
from pathlib import Path

import torch

from frameworks import assert_same_step

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
RECIPES = {}
exec("".join(re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.M | re.S)), RECIPES)


def assert_same_loss(name, formula, learned, *given, dtype=torch.float64, **options):
    """The recipe runs in float32, and `formula` in `dtype`. `learned` gets gradients."""

    def step(function, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in learned]
        others = [t.to(dtype) if t.is_floating_point() else t for t in given]
        loss = function(*leaves, *others, **options)
        return dict(enumerate(each.double() for each in (loss, *torch.autograd.grad(loss, leaves))))

    assert_same_step(step(RECIPES[name], torch.float32), step(formula, dtype))
