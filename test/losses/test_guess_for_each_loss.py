"""The one-pass guess tells the losses of a step apart, although their shapes are equal."""

import pytest
import torch

import reference
from comparison import assert_close
from problems import labels_for, normal
from routes import CALLS_UNTIL_HIT, one_pass, through

STEPS = CALLS_UNTIL_HIT + 3


def hits_of_a_step(coefficients, device, in_between=lambda module, x, target: None):
    """Spoils the logits after the forward: only a backward that reads them notices."""
    originals = [normal((19, 513), torch.float32, device) for _ in coefficients]
    logits, target = [x.clone().requires_grad_() for x in originals], labels_for(originals[0])
    with through("direct", device) as module:
        total = 0
        for coefficient, x in zip(coefficients, logits, strict=True):
            total = total + coefficient * module.cross_entropy(x, target)
            in_between(module, x, target)
        for x in logits:
            x.data.fill_(torch.nan)
        gradients = torch.autograd.grad(total, logits)
    hits = [not gradient.isnan().any().item() for gradient in gradients]
    for hit, gradient, x, coefficient in zip(hits, gradients, originals, coefficients, strict=True):
        if hit:
            expected = reference.cross_entropy(x, target, {"loss": coefficient})
            assert_close(gradient, expected["grad_input"])
    return hits


@pytest.fixture(autouse=True)
def after_a_backward(device):
    """Another test's forward without a backward would shift the places of the first step."""
    with one_pass():
        hits_of_a_step([5.0], device)


@pytest.mark.parametrize(
    "coefficients",
    [(1.0, 0.3), (1 / 4, 0.3 / 4, 0.1 / 4), tuple(0.5**depth for depth in range(8))],
    ids=["auxiliary head", "three with accumulation", "eight"],
)
def test_every_loss_hits_from_the_third_step(device, coefficients):
    with one_pass():
        steps = [hits_of_a_step(coefficients, device) for _ in range(STEPS)]
    assert all(all(hits) for hits in steps[CALLS_UNTIL_HIT - 1 :]), steps


def test_a_changing_coefficient_costs_only_its_own_loss(device):
    with one_pass():
        steps = [hits_of_a_step((1.0, 0.7 + step), device) for step in range(STEPS)]
    assert all(hits == [True, False] for hits in steps[CALLS_UNTIL_HIT - 1 :]), steps


def test_an_occasional_evaluation_does_not_disturb_the_guesses(device):
    def evaluate(module, x, target):
        with torch.no_grad():
            module.cross_entropy(x, target)

    with one_pass():
        for _ in range(CALLS_UNTIL_HIT):
            hits_of_a_step((1.0, 0.3), device)
        assert hits_of_a_step((1.0, 0.3), device, evaluate) == [True, True]
        assert hits_of_a_step((1.0, 0.3), device) == [True, True]


def test_the_guesses_recover_from_a_forward_that_had_no_backward(device):
    x = normal((19, 513), torch.float32, device).requires_grad_()
    with one_pass():
        with through("direct", device) as module:
            abandoned = module.cross_entropy(x, labels_for(x))
        steps = [hits_of_a_step((1.0, 0.3), device) for _ in range(STEPS)]
    assert abandoned.requires_grad and steps[-2:] == [[True, True]] * 2, steps
