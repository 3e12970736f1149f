"""The head at the ends of float32's range, and on tokens far below their best class."""

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_all_close, loss_scale
from problems import dtype_name, normal, picks_for, random_head, uniform
from routes import check_linear, check_linear_log_probs, every_way, run_linear

pytestmark = pytest.mark.usefixtures("each_back_end")
BF16 = torch.bfloat16
UNROUNDED = {"logits_dtype": torch.float32}
TOKENS, CLASSES = 40, 389
wide_dtypes = pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=dtype_name)


def far_below(device, dtype=BF16):
    """Targets from 0 to 78 nats below class 0, which the first token has as its own."""
    input, linear_weight, target = random_head(TOKENS, CLASSES, dtype, device, 24)
    input[:, 0] = 2 * torch.arange(TOKENS, device=device)
    linear_weight[:, 0] = 0
    linear_weight[0, 0] = 1
    input[0, 0], target[0] = 30, 0
    return input, linear_weight, target


@every_way
@pytest.mark.parametrize("size", [1e-45, 1e-40, 1e-35, 1e-25, 1e25, 1e33])
@pytest.mark.parametrize("place", ["upstream", "sample_weight", "mean", "picks"])
def test_any_size_of_gradient(device, way, size, place):
    input, linear_weight, target = tensors = far_below(device)
    sizes = uniform(TOKENS, torch.float32, device) * size
    options = way | UNROUNDED | {"linear_bias": normal(CLASSES, BF16, device, 1)}
    with loss_scale(size):
        if place == "upstream":
            check_linear(*tensors, sizes, reduction="none", **options)
        elif place == "sample_weight":
            check_linear(*tensors, sample_weight=sizes, **options)
        elif place == "mean":
            check_linear(*tensors, size, **options)
        else:
            index = picks_for((TOKENS,), CLASSES, 2, device)
            upstream = normal(index.shape, torch.float32, device, 1) * size
            check_linear_log_probs(input, linear_weight, index, upstream, **options)


@every_way
def test_the_greatest_upstream_on_confident_tokens(device, way):
    input, linear_weight, target = far_below(device)
    input[:, 0] = 30
    upstream = torch.full((TOKENS,), 3e38, device=device)
    with loss_scale(3e38):
        result = check_linear(
            input, linear_weight, target * 0, upstream, reduction="none", **UNROUNDED, **way
        )
    assert all(each.isfinite().all() for each in result.values())


@every_way
@wide_dtypes
@pytest.mark.parametrize("name", ["sample_weight", "weight"])
@pytest.mark.parametrize("size", [2.0**-126, 2.0**116], ids=["tiny", "huge"])
def test_an_upstream_that_undoes_the_weights(device, way, dtype, name, size):
    tensors = random_head(TOKENS, CLASSES, dtype, device, 24)
    weights = torch.full((CLASSES if name == "weight" else TOKENS,), size, device=device)
    check_linear(*tensors, 1 / size, reduction="sum", **{name: weights}, **UNROUNDED, **way)


@every_way
@wide_dtypes
@pytest.mark.parametrize("size", [2.0**-120, 2.0**110], ids=["tiny", "huge"])
def test_class_weights_that_cancel_in_a_mean(device, way, dtype, size):
    weight = uniform(CLASSES, torch.float32, device) * size
    check_linear(*far_below(device, dtype), weight=weight, **UNROUNDED, **way)


@every_way
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("size", [2.0**-86, 2.0**86], ids=["tiny", "huge"])
def test_hidden_states_and_a_weight_of_opposite_sizes(device, way, reduction, size):
    input, linear_weight, target = far_below(device)
    options = UNROUNDED | {"reduction": reduction}
    result = run_linear(input * size, linear_weight / size, target, **options, **way)
    expected = reference.linear_cross_entropy(input, linear_weight, target, {"loss": 1}, **options)
    expected["grad_input"] = expected["grad_input"].times(1 / size)
    expected["grad_linear_weight"] = expected["grad_linear_weight"].times(size)
    with loss_scale(max(size, 1 / size)):
        assert_all_close(result, expected)


@every_way
def test_a_saturated_preference_pair(device, way):
    input, linear_weight, target = far_below(device)
    answers = flashloss.linear_log_probs(input, linear_weight, target, **UNROUNDED)
    answers = answers.view(2, -1).requires_grad_()
    margin = answers[0].sum() - answers[1].sum()
    loss = -F.logsigmoid(margin - margin.detach() + 80)
    (upstream,) = torch.autograd.grad(loss, answers)
    assert 0 < upstream.abs().max() < 1e-34
    check_linear_log_probs(input, linear_weight, target, upstream.flatten(), **UNROUNDED, **way)


@every_way
def test_the_lattice_of_a_transducer(device, way):
    """Each node picks the blank and a label, and its occupancy fades through the denormals to 0."""
    input, linear_weight, target = random_head(400, CLASSES, BF16, device, 24, deviation=8)
    index = torch.stack([torch.zeros_like(target), target], 1)
    upstream = -(torch.rand(index.shape, device=device) * -120).exp()
    check_linear_log_probs(input, linear_weight, index, upstream, **UNROUNDED, **way)
