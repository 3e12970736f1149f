"""Double backward holds about as much memory as it does in stock."""

import pytest
import torch
import torch.nn.functional as F

from memory import peak_bytes_on
from problems import dtype_name, labels_for, normal, probabilities_for
from routes import every_route, through


@every_route
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("targets", ["indices", "smoothed", "probabilities"])
def test_the_memory_of_double_backward(device, route, dtype, targets):
    x = normal((128, 2048), dtype, device).requires_grad_()
    target = (probabilities_for if targets == "probabilities" else labels_for)(x.detach())

    def peak(module):
        def step():
            loss = module.cross_entropy(x, target, label_smoothing=0.1 * (targets == "smoothed"))
            (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
            torch.autograd.grad(gradient.square().sum(), x)

        return peak_bytes_on(device, step) / x.nbytes

    stock = peak(F)
    with through(route, device) as module:
        assert peak(module) < 1.5 * stock
