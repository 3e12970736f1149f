"""Backward passes out of the ordinary: retried, oddly seeded, of second order, or captured."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from captures import CAPTURES
from comparison import assert_close, assert_value
from forms import FORMS, HEAD, differentiable_outputs, every_form, every_form_with_our_node
from problems import REDUCTIONS, every_dtype, every_reduction
from programs import Program, Term
from routes import every_route, one_pass, through
from stock import assert_agree
from surroundings import UPSTREAMS
from verdicts import REFUSED, RIGHT, assert_right, judge


@every_form_with_our_node
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_backward_retried_after_a_hook_on_its_node_raised(device, form, dtype):
    """The node has run by then, and autograd has not yet released what it saved."""
    overwrites = FORMS[form].overwrites_what_it_saved
    for reduction, guesses in itertools.product(REDUCTIONS, (False, True)):
        terms = (Term(form, reduction),)
        program = Program(terms, dtype, guesses, passes=(-0.5,), failing_hook="node")
        assert judge(program, device) in ((RIGHT, REFUSED) if overwrites else (RIGHT,)), program


@every_form
def test_a_retained_graph_retried_after_a_hook_raised(device, form):
    for reduction, hook in itertools.product(REDUCTIONS, ("output", "node", "leaf")):
        program = Program((Term(form, reduction),), passes=(2.0,), failing_hook=hook, retains=True)
        assert_right(program, device)


@every_form_with_our_node
def test_special_upstream_gradients(device, form):
    for reduction, upstream in itertools.product(REDUCTIONS, UPSTREAMS):
        assert_right(Program((Term(form, reduction, upstream=upstream),)), device)


@every_route
@pytest.mark.parametrize("upstream", UPSTREAMS)
def test_special_upstream_gradients_after_a_guess(device, route, upstream):
    assert_right(Program((Term(f"{route}-ce", upstream=upstream),), guesses=True), device)


@every_route
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_sparse_gradient_of_gather(device, route, create_graph):
    x, y = torch.randn(5, 7, device=device, requires_grad=True), torch.rand(5, 7, device=device)
    index = torch.randint(7, (5, 9), device=device)
    with through(route, device) as module:
        losses = module.binary_cross_entropy_with_logits(x, y, reduction="none")
        chosen = losses.gather(1, index, sparse_grad=True).sum()
        (gradient,) = torch.autograd.grad(chosen, x, create_graph=create_graph)
    counts = torch.zeros_like(y).scatter_add_(1, index, torch.ones_like(index, dtype=y.dtype))
    expected = reference.binary_cross_entropy_with_logits(x, y, {"loss": counts}, reduction="none")
    assert_close(gradient, expected["grad_input"])


class DropGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, loss):
        return loss.clone()

    @staticmethod
    def backward(context, gradient):
        return None


@every_form_with_our_node
@every_reduction
def test_an_undefined_upstream_gradient(device, form, reduction):
    entry = FORMS[form]
    tensors = {n: x.to(device) for n, x in entry.draw(6, 11, torch.float32, reduction).items()}
    x = tensors["input"].requires_grad_()
    with through(entry.route, device):
        result = entry.function(ours=True)(**entry.arguments(tensors, reduction))
        (DropGradient.apply(differentiable_outputs(result)[0]).sum() + x.sum()).backward()
    assert_value(x.grad, 1)


@every_form
def test_a_penalty_on_the_gradient(device, form):
    for reduction, wrapper in itertools.product(REDUCTIONS, ("bare", "checkpoint", "offloading")):
        assert_right(
            Program((Term(form, reduction, wrapper=wrapper),), torch.float64, second_order=True),
            device,
        )


@pytest.mark.parametrize(
    "route, ours, stock",
    [
        ("override", F.l1_loss, F.l1_loss),
        ("direct", partial(flashloss.cross_entropy, inplace_backward=True), F.cross_entropy),
    ],
    ids=["l1_loss", "inplace_backward"],
)
def test_a_backward_overwrites_nothing_that_a_penalty_still_needs(device, route, ours, stock):
    x, y = torch.rand(2, 6, 11, dtype=torch.float64, device=device).softmax(2)
    leaves = x.clone().requires_grad_(), x.new_tensor(2.0).requires_grad_()

    def gradients_of_penalty(function, is_retained):
        value = function(leaves[0] + 0, y)
        (gradient,) = torch.autograd.grad(leaves[1] * value, leaves[0], create_graph=True)
        torch.autograd.grad(-value, leaves[0], retain_graph=is_retained)
        return torch.autograd.grad(gradient.square().sum(), leaves, materialize_grads=True)

    with through(route, device), one_pass():
        got = gradients_of_penalty(ours, is_retained=False)
    assert_agree(got, gradients_of_penalty(stock, is_retained=True))


@pytest.mark.parametrize("form", [n for n, f in FORMS.items() if f.route == "direct"])
def test_a_penalty_on_a_gradient_that_is_large_enough_to_be_cut_into_parts(device, form):
    classes = 601 if FORMS[form].pixels else 3601
    for reduction in ("mean", "none"):
        term = Term(form, reduction, rows=37, classes=classes)
        assert_right(Program((term,), torch.float64, second_order=True), device)


# The second replay is of the backward alone, and the third has new values.
REPLAYS = (1.0, -0.5, 1.0, 1.0)


@every_form
@pytest.mark.parametrize("captured", CAPTURES)
def test_captured_halves(cuda, form, captured):
    for reduction in REDUCTIONS:
        terms = (Term(form, reduction),)
        assert_right(Program(terms, guesses=True, passes=REPLAYS, captured=captured), cuda)


@every_route
@pytest.mark.parametrize("captured", CAPTURES)
def test_captured_halves_with_a_large_guess(cuda, route, captured):
    terms = (Term(f"{route}-ce", rows=512, classes=8192),)
    assert_right(Program(terms, guesses=True, passes=REPLAYS[:2], captured=captured), cuda)


@pytest.mark.parametrize(
    "form", [n for n, f in FORMS.items() if f.loss == HEAD or "inplace_backward" in f.options]
)
@every_dtype
@every_reduction
def test_a_captured_backward_overwrites_nothing_that_it_reads(cuda, form, dtype, reduction):
    program = Program((Term(form, reduction),), dtype, passes=(2.0, 2.0), captured="apart")
    assert_right(program, cuda)
