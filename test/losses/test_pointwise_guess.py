"""The one-pass gradient of the pointwise losses: when a forward guesses, and what a miss costs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashloss
import reference
from comparison import assert_close, assert_same_bits
from memory import footprint_on
from problems import lay_out, uniform
from reference import POINTWISE_LOSSES
from routes import CALLS_UNTIL_HIT, every_route, function_of, one_pass, routes_to, run, through

BCE = "binary_cross_entropy_with_logits"


def hits(loss, x, y, route="direct", upstreams=(0.75,) * CALLS_UNTIL_HIT, **options):
    """Whether the last gradient came from its forward, shown by changing the target unseen."""
    options = {"reduction": "mean"} | options
    with one_pass(False):  # Any backward ends the step that another test may have left open.
        run(loss, x, y, **options)
    for upstream in upstreams[:-1]:
        run(loss, x, y, upstream, route, **options)
    leaf, target = x.detach().requires_grad_(), y.clone()
    with through(route, x.device) as module:
        value = function_of(module, loss)(leaf, target, **options)
    target.data.copy_(y.flip(0))
    (gradient,) = torch.autograd.grad(value, leaf, torch.full_like(value, upstreams[-1]))
    early, late = (
        getattr(reference, loss)(x, labels, {"loss": upstreams[-1]}, **options)["grad_input"]
        for labels in (y, target)
    )
    is_hit = (gradient - early.value).norm() < (gradient - late.value).norm()
    assert_close(gradient, early if is_hit else late)
    return is_hit.item()


def problem(device, loss=BCE, shape=(9, 40), dtype=torch.float32):
    return POINTWISE_LOSSES[loss].problem(shape, dtype, device)


# The backward of this one never reads the target, so `hits` cannot tell a miss.
SIGNS_ONLY = ("l1_loss", "override")
ROUTES = [(loss, route) for loss in POINTWISE_LOSSES for route in routes_to(loss)]


@pytest.mark.parametrize(("loss", "route"), [each for each in ROUTES if each != SIGNS_ONLY])
def test_a_steady_upstream_value_is_guessed(device, loss, route):
    with one_pass():
        assert hits(loss, *problem(device, loss), route)
    with one_pass(False):
        assert not hits(loss, *problem(device, loss), route)


@pytest.mark.parametrize("layout", ["contiguous", "strided", "transposed"])
@pytest.mark.parametrize("labels", [torch.bool, torch.int64, torch.float32], ids=str)
def test_weights_and_other_labels_are_no_obstacle(device, layout, labels):
    x, y = problem(device, dtype=torch.bfloat16)
    weights = {
        "weight": uniform((9, 1), x.dtype, device),
        "pos_weight": uniform(40, x.dtype, device),
    }
    with one_pass():
        assert hits(BCE, lay_out(x, layout), (y > 0.5).to(labels), **weights)


def test_a_mean_over_changing_weights_is_guessed(device):
    x, y = problem(device, "mse_loss")
    with one_pass():
        for _ in range(CALLS_UNTIL_HIT):
            run("mse_loss", x, y, 0.75, weight=torch.rand_like(x))
        assert hits("mse_loss", x, y, upstreams=(0.75,), weight=torch.rand_like(x) < 0.5)


def test_batchmean_is_guessed(device):
    with one_pass():
        assert hits("kl_div", *problem(device, "kl_div"), reduction="batchmean")


@every_route
def test_the_size_rule_is_that_of_cross_entropy(device, route):
    elements = torch.ops.flashloss._get_setting("one_pass_min_bytes") // 8
    for count, expected in ((elements, True), (elements - 1, False)):
        x, y = problem(device, "mse_loss", count, torch.float64)
        assert hits("mse_loss", x, y, route) == expected


def test_what_is_not_guessed(device):
    with one_pass():
        assert not hits(BCE, *problem(device), upstreams=(0.75, 0.75, 0.75, 2.0))
        assert not hits(BCE, *problem(device), upstreams=(0.5, 2.0, 2.0))
        assert not hits(BCE, *problem(device), reduction="none")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("loss", POINTWISE_LOSSES)
def test_the_setting_changes_no_bit_of_the_gradient(device, loss, dtype):
    x, y = problem(device, loss, 4099, dtype)
    for target in (y, y > 0.5):
        with one_pass(False):
            expected = run(loss, x, target, 0.3, reduction="mean")["grad_input"]
        with one_pass():
            for _ in range(CALLS_UNTIL_HIT):
                assert_same_bits(
                    run(loss, x, target, 0.3, reduction="mean")["grad_input"], expected
                )


def test_a_checkpointed_loss_is_right_after_a_guess(device):
    x, y = problem(device, "mse_loss")
    expected = reference.mse_loss(x, y, {"loss": 1})["grad_input"]
    x.requires_grad_()
    with one_pass():
        for reentrant in (True, True, True, False):
            value = checkpoint(lambda x: flashloss.mse_loss(x * 1, y), x, use_reentrant=reentrant)
            x.grad = None
            value.backward()
            assert_close(x.grad, expected)


@pytest.mark.parametrize("guesses", [False, True])
@pytest.mark.parametrize("upstream", [1.0, -2.0, 0.0, 2.0**-30, 2.0**15])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_l1_of_a_state_that_is_updated_in_place(guesses, upstream, dtype, device):
    """Stock saves the difference, so a program may go on with both arguments."""
    start, target = torch.randn(2, 3000, device=device).to(dtype)
    start.requires_grad_()

    def gradient(factor):
        state, goal, losses = start * 1, target.clone(), []
        for _ in range(2):
            losses.append(torch.nn.functional.l1_loss(state, goal))
            state += 0.5
            goal.neg_()
        return torch.autograd.grad(losses, start, [losses[0].new_full((), factor)] * 2)[0]

    expected = gradient(1024.0)
    flashloss.reset_stats()
    with flashloss.enabled(device), one_pass(guesses):
        for _ in range(3):
            gradient(upstream)  # which is guessed next, and must not wipe the signs out
        torch.testing.assert_close(gradient(1024.0), expected)
    assert flashloss.stats()["l1_loss"] == {"fused": 8, "fallbacks": {}}


def test_the_l1_override_allocates_no_gradient_in_its_backward(device):
    x, y = problem(device, "l1_loss")
    with through("override", device) as module, one_pass():
        value = module.l1_loss(x.requires_grad_(), y)
    gradients = []
    footprint = footprint_on(device, lambda: gradients.extend(torch.autograd.grad(value, x)))
    assert footprint.peak < x.nbytes
    assert_close(gradients[0], reference.l1_loss(x, y, {"loss": 1})["grad_input"])
