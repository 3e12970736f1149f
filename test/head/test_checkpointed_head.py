"""Under checkpointing, the head makes no more GEMMs than `F.linear` does."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashloss
from forms import differentiable_outputs
from gemms import multiplications
from problems import every_reduction, head


@every_reduction
@pytest.mark.parametrize("return_stats", [False, True])
@pytest.mark.parametrize(("frozen", "stock"), [(None, 4), ("input", 3), ("linear_weight", 3)])
def test_the_checkpointed_head_multiplies_no_more_than_stock(
    device, reduction, return_stats, frozen, stock
):
    input, linear_weight, target = head(64, 40, torch.float32, device)
    tensors = {"input": input, "linear_weight": linear_weight}
    leaves = [tensor.requires_grad_() for name, tensor in tensors.items() if name != frozen]
    target.clamp_(min=0)

    def loss():
        options = {"reduction": reduction, "return_stats": return_stats}
        result = flashloss.linear_cross_entropy(input * 1, linear_weight, target, **options)
        return differentiable_outputs(result)[0]

    def step():
        torch.autograd.grad(checkpoint(loss, use_reentrant=False).sum(), leaves)

    assert 0 < multiplications(step) <= stock * 64 * linear_weight.numel()
