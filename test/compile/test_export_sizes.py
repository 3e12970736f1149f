"""`torch.export` with a dynamic number of samples and of classes, which stock allows too."""

import pytest
import torch
from torch.export import Dim

from forms import FORMS, differentiable_outputs
from stock import assert_agree, exact

EXPORTED = [
    name for name, form in FORMS.items() if form.route == "direct" and name != "partial-lse"
]


class Loss(torch.nn.Module):
    def __init__(self, form, reduction, ours):
        super().__init__()
        self.form, self.reduction, self.function = form, reduction, form.function(ours)

    def forward(self, tensors):
        return differentiable_outputs(self.function(**self.form.arguments(tensors, self.reduction)))


@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_dynamic_samples_and_classes(device, name, reduction):
    form, rows, classes = FORMS[name], 13, 11

    def draw(rows, classes):
        tensors = form.draw(rows, classes, torch.float32, reduction)
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    # A named dimension without bounds makes any guard on its size an error.
    dims, example = {rows: Dim("rows"), classes: Dim("classes")}, draw(rows, classes)
    shapes = {name: [dims.get(size, Dim.STATIC) for size in x.shape] for name, x in example.items()}
    program = torch.export.export(Loss(form, reduction, True), (example,), dynamic_shapes=(shapes,))
    for tensors in (draw(5, 3), draw(3, 20001)):
        expected = exact(Loss(form, reduction, ours=False), tensors)
        assert_agree(program.module()(tensors), expected, torch.float32)
