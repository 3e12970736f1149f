"""Who writes cross entropy's gradient and where: the one-pass guess, and inplace_backward."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashloss
import reference
from comparison import assert_close, assert_same_bits, assert_value, peak_bytes, poison
from problems import (
    PATHS,
    all_options,
    every_dtype,
    every_path,
    every_reduction,
    labels_for,
    normal,
)
from routes import CALLS_UNTIL_HIT, every_route, one_pass, run, through


def exact_gradient(x, target, upstream=1.0, **options):
    return reference.cross_entropy(x, target, {"loss": upstream}, **options)["grad_input"]


def is_hit(x, target, upstream):
    """Tells by spoiling the logits after the forward: only a backward that reads them notices."""
    x = x.clone().requires_grad_()
    with through("direct", x.device) as module:
        loss = module.cross_entropy(x, target)
        x.data.fill_(torch.nan)
        (gradient,) = torch.autograd.grad(loss, x, torch.full_like(loss, upstream))
    return not gradient.isnan().any().item()


@every_path
def test_a_steady_upstream_is_learnt_and_a_changing_one_is_not_guessed(device, path):
    x, target = path.problem(torch.bfloat16, device)
    with one_pass():
        for _ in range(CALLS_UNTIL_HIT):
            is_hit(x, target, 1.0)
        upstreams = [1.0, 512.0, 512.0, 512.0, 512.0, 2.0, 3.0, 3.0, 3.0]
        hits = [is_hit(x, target, upstream) for upstream in upstreams]
    assert hits == [True, False, False, True, True, False, False, False, True]


def test_the_guess_has_an_off_switch_and_a_least_size(device):
    small, large = (normal((rows, 2048), torch.float32, device) for rows in (8, 1024))

    def settles_on_hits(x):
        return [is_hit(x, labels_for(x), 1.0) for _ in range(CALLS_UNTIL_HIT)][-1]

    flashloss.configure(one_pass_gradient=True)
    assert settles_on_hits(large) and not settles_on_hits(small)
    flashloss.configure(one_pass_gradient=False)
    assert not settles_on_hits(large)


@every_path
@every_dtype
@pytest.mark.parametrize("plain", [True, False])
def test_hit_miss_and_off_give_the_same_bits(device, path, dtype, plain):
    x, target = path.problem(dtype, device)
    options = {} if plain else all_options(x) | {"normalizer": 7.0}

    def gradient(upstream):
        return run("cross_entropy", x, target, upstream, **options)["grad_input"]

    with one_pass(False):
        expected = {upstream: gradient(upstream) for upstream in (1.0, -0.375)}
    with one_pass():
        for call, upstream in enumerate([1.0] * 3 + [-0.375] * 3 + [1.0, -0.375]):
            assert_same_bits(gradient(upstream), expected[upstream], f"call {call}")


@pytest.mark.parametrize("upstream", [0.0, 1 + 2**-23, torch.inf, torch.nan])
def test_odd_upstream_is_no_hit(device, upstream):
    x, target = PATHS["team"].problem(torch.float32, device)
    with one_pass(False):
        expected = run("cross_entropy", x, target, upstream)["grad_input"]
    with one_pass():
        for value in [1.0] * CALLS_UNTIL_HIT + [upstream]:
            result = run("cross_entropy", x, target, value)
        assert_same_bits(result["grad_input"], expected)
        assert_close(run("cross_entropy", x, target)["grad_input"], exact_gradient(x, target))


@every_path
@every_route
def test_a_retained_graph_never_hands_out_a_buffer_twice(device, path, route):
    x, target = path.problem(torch.float32, device)
    with one_pass(), through(route, device) as module:
        for _ in range(CALLS_UNTIL_HIT):
            run("cross_entropy", x, target, route=route)
        loss = module.cross_entropy(x.requires_grad_(), target)
        handed_out = []
        for upstream in (1.0, 1.0, 2.0, 1.0):
            poison(x)
            (gradient,) = torch.autograd.grad(loss * upstream, x, retain_graph=True)
            assert_close(gradient, exact_gradient(x, target, upstream))
            handed_out.append(gradient.fill_(7))
    for gradient in handed_out:
        assert_value(gradient, 7)


@every_route
def test_several_forwards_before_their_backwards(device, route):
    problems = [PATHS["team"].problem(torch.float32, device) for _ in range(4)]
    upstreams = (1.0, 1.0, 0.5, 1.0)
    with one_pass(), through(route, device) as module:
        for _ in range(CALLS_UNTIL_HIT):
            losses = [module.cross_entropy(x.requires_grad_(), target) for x, target in problems]
            for loss, (x, target), upstream in zip(losses, problems, upstreams, strict=True):
                (gradient,) = torch.autograd.grad(loss * upstream, x)
                assert_close(gradient, exact_gradient(x, target, upstream))


@every_path
def test_logits_in_two_losses(device, path):
    x, target = path.problem(torch.float32, device)
    other = target.flip(0)
    expected = exact_gradient(x, target) + exact_gradient(x, other, 0.5)
    with one_pass():
        for _ in range(CALLS_UNTIL_HIT):
            z = x.requires_grad_().clone()
            loss = flashloss.cross_entropy(z, target) + 0.5 * flashloss.cross_entropy(z, other)
            assert_close(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.parametrize(
    ("route", "changed"), [("direct", "logits"), ("direct", "target"), ("override", "target")]
)
def test_a_change_before_the_backward_raises(device, route, changed):
    x, target = PATHS["team"].problem(torch.float32, device)
    logits = x.requires_grad_().clone()
    with one_pass(), through(route, device) as module:
        loss = module.cross_entropy(logits, target)
        (logits if changed == "logits" else target).zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_memory_that_the_guess_holds(cuda):
    x = normal((256, 32000), torch.bfloat16, cuda).requires_grad_()
    target = labels_for(x)

    def forward_share():
        return peak_bytes(lambda: flashloss.cross_entropy(x, target)) / x.nbytes

    with one_pass():
        assert 1 <= forward_share() < 1.2
        with torch.no_grad():
            assert forward_share() < 0.1
    with one_pass(False):
        assert forward_share() < 0.1


def inplace_loss(x, target, reused, **options):
    """The loss of a copy that nothing else holds. `reused` learns if it became the gradient."""
    logits = x.clone()
    address = logits.data_ptr()
    logits.register_hook(lambda gradient: reused.append(gradient.data_ptr() == address))
    return flashloss.cross_entropy(logits, target, inplace_backward=True, **options)


@every_path
@every_dtype
@pytest.mark.parametrize("plain", [True, False])
def test_inplace_backward_takes_the_logits_memory(device, path, dtype, plain):
    x, target = path.problem(dtype, device)
    options, reused = {} if plain else all_options(x), []
    with one_pass():
        (inplace_loss(x.requires_grad_(), target, reused, **options) * 3).backward()
    assert_close(x.grad, exact_gradient(x, target, 3.0, **options))
    assert reused == [True]


@every_reduction
def test_inplace_backward_with_probabilities_that_need_a_gradient(device, reduction):
    x = PATHS["block"].logits(torch.float32, device).requires_grad_()
    target = x.detach().flip(0).softmax(1).requires_grad_()
    inplace_loss(x, target, [], reduction=reduction).sum().backward()
    expected = reference.cross_entropy(x, target, {"loss": 1}, reduction=reduction)
    assert_close(x.grad, expected["grad_input"])
    assert_close(target.grad, expected["grad_target"])


@pytest.fixture
def problem(device):
    x, target = PATHS["block"].problem(torch.float32, device)
    return x.requires_grad_(), target


@pytest.mark.parametrize("owner", ["leaf", "variable", "view", "detached", "base"])
def test_inplace_backward_spares_logits_that_have_another_owner(problem, owner):
    x, target = problem
    original = x.detach().clone()
    logits = x if owner == "leaf" else x.clone()
    kept = {"view": logits[:], "detached": logits.detach()}.get(owner, logits)
    loss = flashloss.cross_entropy(
        logits[:] if owner == "base" else logits, target, inplace_backward=True
    )
    del logits
    loss.backward()
    assert_same_bits(kept, original)
    assert_close(x.grad, exact_gradient(x, target))


@pytest.mark.parametrize(
    "wrapping", ["none", "checkpoint", "reentrant checkpoint", "identity hooks", "save_on_cpu"]
)
def test_inplace_backward_spares_logits_that_another_node_saved(problem, wrapping):
    x, target = problem

    def loss_of(x, inplace=True):
        z = x.tanh()
        first = z.square().sum()
        loss = flashloss.cross_entropy(z, target, inplace_backward=inplace)
        return first + loss + flashloss.cross_entropy(z, target.flip(0), inplace_backward=inplace)

    (expected,) = torch.autograd.grad(loss_of(x, inplace=False), x)
    graph = torch.autograd.graph
    if "checkpoint" in wrapping:
        loss = checkpoint(loss_of, x, use_reentrant="reentrant" in wrapping)
    elif wrapping == "none":
        loss = loss_of(x)
    else:
        identity = graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        with identity if wrapping == "identity hooks" else graph.save_on_cpu():
            loss = loss_of(x)
    loss.backward()
    assert_same_bits(x.grad, expected)


def test_inplace_backward_spares_what_a_saved_tensor_hook_keeps(problem):
    x, target = problem
    store = []

    def pack(tensor):
        store.append((tensor.detach(), tensor.detach().clone()))
        return len(store) - 1

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda index: store[index][0]):
        loss = inplace_loss(x, target, [])
    loss.backward()
    assert_close(x.grad, exact_gradient(x, target))
    assert any(kept.shape == x.shape for kept, _ in store)
    for kept, original in store:
        assert_same_bits(kept, original)


def test_inplace_backward_waits_for_the_last_use_of_a_retained_graph(problem):
    x, target = problem
    reused = []
    loss = inplace_loss(x, target, reused)
    for retain in (True, True, False):
        (gradient,) = torch.autograd.grad(loss, x, retain_graph=retain)
        assert_close(gradient, exact_gradient(x, target))
    assert reused == [False, False, True]


def test_inplace_backward_of_logits_that_overlap(problem):
    x, target = problem
    loss = flashloss.cross_entropy(x[0].clone().expand_as(x), target, inplace_backward=True)
    loss.backward()
    expected = exact_gradient(x[0].expand_as(x), target)
    assert_close(x.grad[0], expected.map(lambda rows: rows.sum(0)))
