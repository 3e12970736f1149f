"""The head on symbolic sizes, and the size of its chunks."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import flashloss
from gemms import products
from problems import every_reduction, head

pytestmark = pytest.mark.usefixtures("each_back_end")
CALLS = {
    "loss": flashloss.linear_cross_entropy,
    "statistics": lambda *tensors, **options: (
        flashloss.linear_cross_entropy(*tensors, return_stats=True, **options).logprob
    ),
    "weighted": lambda input, weight, target, **options: flashloss.linear_cross_entropy(
        input, weight, target, sample_weight=target * 0.5, linear_bias=weight[:, 0], **options
    ),
    "one pick": lambda *tensors, reduction: flashloss.linear_log_probs(*tensors),
    "two picks": lambda input, weight, target, reduction: flashloss.linear_log_probs(
        input, weight, torch.stack([target, target], -1)
    ),
    "distillation": lambda input, weight, target, **options: flashloss.linear_distillation_loss(
        input, weight, input.detach(), weight.detach(), target=target, **options
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@every_reduction
@pytest.mark.parametrize("trained", [0, 1, 2])
def test_symbolic_tokens_without_the_python_dispatcher(device, call, reduction, trained):
    """That is how a compiled DistributedDataParallel finds the shapes of its graph's parts."""
    tensors = head((3, 5), 11, torch.bfloat16, device)
    for tensor in tensors[:trained]:
        tensor.requires_grad_()
    expected = call(*tensors, reduction=reduction)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        input, linear_weight, target = (
            mode.from_tensor(tensor, static_shapes=place == 1)
            for place, tensor in enumerate(tensors)
        )
        result = call(input, linear_weight, target, reduction=reduction)
    assert [size.node.hint for size in result.shape[:2]] == [*expected.shape[:2]]
    assert (result.dim(), result.dtype) == (expected.dim(), expected.dtype)


def test_a_chunk_of_a_huge_vocabulary_stays_within_1_gib(device):
    tokens, classes = 200, 1_500_000
    input, linear_weight, target = head(tokens, classes, torch.float32, device, hidden=1)
    target.clamp_(min=0)
    chunks = products(lambda: flashloss.linear_cross_entropy(input, linear_weight, target))
    assert sum(logits for _, logits in chunks) == tokens * classes
    assert max(logits for _, logits in chunks) * 4 <= 2**30
