"""Deferred logits keep the forward's values whatever happens to the head, and hold little."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import flashloss
from logit_programs import CLASSES, HIDDEN, ce, fused_copy, make_head, total_of
from memory import footprint_on, peak_bytes_on

pytestmark = pytest.mark.filterwarnings("ignore:fuse_head")


def without_gradients(change):
    return torch.no_grad()(change)


def step(head, hidden, **options):
    for parameter in head.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(head.parameters(), lr=1.0, **options).step()


def free(head, hidden):
    head.weight.untyped_storage().resize_(0)


CHANGES = {
    "fused optimizer": lambda head, hidden: step(head, hidden, fused=True),
    "foreach optimizer": lambda head, hidden: step(head, hidden, foreach=True),
    "in place": without_gradients(lambda head, hidden: head.weight.mul_(2)),
    "through data": lambda head, hidden: head.weight.data.mul_(2),
    "new data": lambda head, hidden: setattr(head.weight, "data", head.weight.data * 2),
    "initialised": lambda head, hidden: head.reset_parameters(),
    "loaded": lambda head, hidden: head.load_state_dict(make_head("cpu").state_dict()),
    "through the state": lambda head, hidden: head.state_dict()["weight"].zero_(),
    "cast": lambda head, hidden: head.double(),
    "freed": free,
    "bias": lambda head, hidden: head.bias.data.add_(1),
    "hidden states": lambda head, hidden: hidden.data.zero_(),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("tokens", [HIDDEN // 2, HIDDEN * 2])
@pytest.mark.parametrize("before", ["nothing", "loss", "backward", "no_grad"])
def test_logits_and_their_loss_keep_the_forwards_values(name, tokens, before, device):
    head, hidden = fused_copy(make_head(device)), torch.randn(tokens, HIDDEN, device=device)
    labels = torch.randint(CLASSES, (tokens,), device=device)
    expected = nn.functional.linear(hidden, head.weight, head.bias).detach() / 2
    with torch.set_grad_enabled(before != "no_grad"):
        logits = head(hidden) / 2
    if before in ("loss", "backward"):
        loss = ce(logits, labels)
    if before == "backward":
        loss.backward()
    CHANGES[name](head, hidden)
    torch.testing.assert_close(ce(logits, labels), ce(expected, labels))
    assert torch.equal(logits, expected)
    assert type(head.weight) is nn.Parameter or name in ("bias", "hidden states")


def test_optimizer_with_a_flat_buffer(device):
    head, hidden = fused_copy(make_head(device)), torch.randn(40, HIDDEN, device=device)
    flat, expected = head.weight.data.view(-1), make_copy(head)(hidden)
    logits = head(hidden)
    ce(logits, torch.randint(CLASSES, (40,), device=device)).backward()
    flat.zero_()
    assert torch.equal(logits, expected)


def make_copy(head):
    return flashloss.unfuse_head(copy.deepcopy(head))


def test_write_through_an_older_alias_is_an_error():
    head = fused_copy(make_head("cpu"))
    alias, logits = head.weight.detach(), head(torch.randn(40, HIDDEN))
    alias.zero_()
    with pytest.raises(RuntimeError, match="changed through an older alias"):
        logits.max()
    assert head(torch.randn(40, HIDDEN)).std(0).max() == 0


def test_learned_operands_keep_the_forwards_values():
    head, hidden = fused_copy(make_head("cpu")), torch.randn(40, HIDDEN)
    bias, scale = nn.Parameter(torch.randn(CLASSES)), nn.Parameter(torch.tensor(2.0))
    logits, expected = ((each(hidden) + bias) * scale for each in (head, make_copy(head)))
    bias.data.zero_(), scale.data.zero_()
    torch.testing.assert_close(logits.logsumexp(-1), expected.logsumexp(-1))
    assert torch.equal(logits, expected)


def test_watched_parameter_is_an_ordinary_one_to_all_who_ask():
    head = fused_copy(make_head("cpu"))
    for duplicate in (copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        logits = head(torch.randn(40, HIDDEN))
        assert isinstance(head.weight, nn.Parameter)
        assert type(duplicate(head).weight) is nn.Parameter
    logits = head(torch.randn(40, HIDDEN))
    del logits
    assert type(head.weight) is nn.Parameter


def test_compiled_embedding_that_is_tied_to_a_waiting_head():
    head, tokens = fused_copy(make_head("cpu")), torch.randint(CLASSES, (40,))
    embed = torch.compile(
        lambda: nn.functional.embedding(tokens, head.weight).sin(), backend="eager"
    )
    stock = make_copy(head)
    first, second = head(embed()), head(embed())
    (ce(first, tokens) + ce(second, tokens)).backward()
    (2 * ce(stock(stock.weight[tokens].sin()), tokens)).backward()
    torch.testing.assert_close(head.weight.grad, stock.weight.grad)


TOKENS, WIDE, MANY = 512, 64, 4096
WEIGHT_BYTES = 4 * WIDE * MANY


def test_loss_takes_the_memory_of_the_direct_call(device):
    head = flashloss.fuse_head(nn.Linear(WIDE, MANY, bias=False, device=device))
    hidden = torch.randn(TOKENS, WIDE, device=device, requires_grad=True)
    labels = torch.randint(MANY, (TOKENS,), device=device)

    def by_hand():
        logits = head(hidden)
        loss = ce(logits.float(), labels)
        loss.backward()
        head.zero_grad()  # Last, since the profiler may miss the release of an older tensor.

    def direct():
        loss = flashloss.linear_cross_entropy(hidden, head.weight, labels)
        loss.backward()
        head.zero_grad()

    assert peak_bytes_on(device, by_hand) <= peak_bytes_on(device, direct) + 1.1 * hidden.nbytes


@pytest.mark.parametrize("tokens", [WIDE // 4, TOKENS])
def test_finished_step_holds_the_smaller_of_logits_and_weight(tokens, device):
    head = flashloss.fuse_head(nn.Linear(WIDE, MANY, bias=False, device=device))
    hidden, labels = torch.randn(tokens, WIDE, device=device), torch.arange(tokens, device=device)

    def train():
        logits = head(hidden)
        ce(logits, labels).backward()
        head.zero_grad()
        return logits

    train()
    smaller = min(WEIGHT_BYTES, 4 * tokens * MANY)
    assert footprint_on(device, train).held < smaller + 2 * hidden.nbytes


def test_small_parts_that_a_program_collects_do_not_hold_a_weight_each(device):
    head = flashloss.fuse_head(nn.Linear(WIDE, MANY, bias=False, device=device))

    @torch.no_grad()
    def collect():
        with torch.autocast(device, torch.bfloat16):
            return [head(torch.randn(2, 64, WIDE, device=device))[:, -1].float() for _ in range(20)]

    collect()
    assert footprint_on(device, collect).held < 2 * WEIGHT_BYTES


def test_calls_for_chunks_share_autocasts_cast(device):
    head = flashloss.fuse_head(nn.Linear(WIDE, MANY, bias=False, device=device))
    hidden, labels = torch.randn(8, WIDE, device=device), torch.arange(8, device=device)

    def forward():
        with torch.autocast(device, torch.bfloat16):
            logits = [head(hidden) for _ in range(6)]
            return sum(ce(each, labels) for each in logits)

    forward()
    assert footprint_on(device, forward).held < 2 * WEIGHT_BYTES


def test_nothing_waits_for_the_collector():
    head, labels = fused_copy(make_head("cpu")), torch.randint(CLASSES, (4, 8))
    gc.disable()
    try:
        logits = head(torch.randn(4, 8, HIDDEN, requires_grad=True)).tanh()
        call = weakref.ref(logits.call)
        hidden = weakref.ref(logits.form.operands.hidden.untyped_storage())
        loss = sum(
            ce(row, own) + row.logsumexp(-1).sum() for row, own in zip(logits, labels, strict=True)
        )
        loss.backward()
        del logits
        assert call() is None and hidden() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["fused optimizer", "through data"])
def test_backward_after_a_step_on_a_frozen_body(name, device):
    """Stock saves no weight then, so it may change between a loss and its backward."""

    def gradient(head):
        loss = head(hidden).logsumexp(-1).sum()
        CHANGES[name](head, hidden)
        return torch.autograd.grad(loss, head.weight)

    stock, hidden = make_head(device), torch.randn(40, HIDDEN, device=device)
    torch.testing.assert_close(gradient(fused_copy(stock)), gradient(stock))


def test_detached_logits_let_go_of_the_models_graph():
    head, activations, kept = fused_copy(make_head("cpu")), [], []
    for _ in range(3):
        inner = torch.randn(40, HIDDEN, requires_grad=True) * 2
        activations.append(weakref.ref(inner.untyped_storage()))
        kept.append(head(inner.sin()).detach())
    assert [each() is None for each in activations] == [True, True, False]


def test_whole_graph_may_meet_a_watched_weight():
    torch.compiler.reset()
    head, hidden = fused_copy(make_head("cpu")), torch.randn(40, HIDDEN)
    halve = torch.compile(lambda: head.weight.mul_(0.5), backend="eager", fullgraph=True)
    with torch.no_grad():
        for _ in range(12):  # more than Dynamo would compile
            expected = nn.functional.linear(hidden, head.weight, head.bias)
            logits = head(hidden)
            halve()
            assert torch.equal(logits, expected)


def test_penalty_on_the_logits_gradient_reaches_them():
    def gradient(head):
        logits = head(hidden)
        loss = ce(logits, labels)
        (first,) = torch.autograd.grad(loss, logits, create_graph=True)
        return torch.autograd.grad(loss + 100 * first.square().sum(), logits)

    stock, hidden, labels = make_head("cpu"), torch.randn(9, HIDDEN), torch.arange(9)
    torch.testing.assert_close(gradient(fused_copy(stock)), gradient(stock))


def assigned_to_data(logits):
    other = torch.zeros(3, device=logits.device)
    other.data = logits
    return other


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[2:, 1:].detach(), lambda x: x.double()])
def test_tensor_whose_data_they_become_shares_their_memory(mode, part, device):
    def program(head):
        with mode():
            logits = head(hidden)
            other = assigned_to_data(part(logits)).mul_(2)
            loss = ce(logits, torch.arange(9, device=device))
        return other, loss, torch.autograd.grad(loss, head.weight) if loss.requires_grad else ()

    stock, hidden = make_head(device), torch.randn(9, HIDDEN, device=device)
    torch.testing.assert_close(program(fused_copy(stock)), program(stock))


def test_other_subclasses_are_assigned_to_data_as_in_stock():
    fused_copy(make_head("cpu"))(torch.randn(9, HIDDEN))
    for mode in (torch.enable_grad, torch.inference_mode):
        with FakeTensorMode(), mode():
            assert assigned_to_data(torch.zeros(4, 5)).shape == (4, 5)
    with FlopCounterMode(display=False), pytest.raises(RuntimeError, match="incompatible tensor"):
        assigned_to_data(torch.zeros(4).to_sparse())


TRANSFORMS = {
    "grad": lambda function, x: torch.func.grad(function)(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "hessian": lambda function, x: torch.func.hessian(function)(x),
    "vmap": lambda function, x: torch.vmap(torch.func.grad(function))(torch.stack([x, 2 * x])),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("closes_over", ["logits", "weight"])
def test_transform_may_close_over_them_or_their_weight(name, closes_over, device):
    def program(head):
        logits = head(hidden) / 2

        def function(x):
            return ((logits if closes_over == "logits" else head.weight.T) * x).sin().sum()

        result = TRANSFORMS[name](function, scales)
        total = total_of([result] if isinstance(result, torch.Tensor) else result)
        return result, torch.autograd.grad(total + ce(logits, labels), head.weight), logits + 0

    stock = make_head(device, torch.float64)
    hidden, scales = (
        torch.randn(shape, device=device, dtype=torch.float64) for shape in ((40, HIDDEN), CLASSES)
    )
    labels = torch.randint(CLASSES, (40,), device=device)
    torch.testing.assert_close(program(fused_copy(stock)), program(stock))


def test_vmap_of_their_gradient(device):
    def program(head):
        logits = head(hidden)
        rows = logits.logsumexp(-1)
        return torch.vmap(lambda each: torch.autograd.grad(rows, logits, each))(upstreams)

    stock, hidden = make_head(device), torch.randn(9, HIDDEN, device=device)
    upstreams = torch.randn(3, 9, device=device)
    torch.testing.assert_close(program(fused_copy(stock)), program(stock))


def test_their_memory_is_reached_through_data():
    logits = fused_copy(make_head("cpu"))(torch.randn(9, HIDDEN)).detach()
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(logits)
    assert torch.equal(torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits.data)), logits)
