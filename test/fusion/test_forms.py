"""Each form on the logits of a fused `nn.Linear`, beside stock in float64."""

from functools import partial

import pytest
import torch

import flashloss
from gemms import multiplications
from logit_programs import (
    BATCH,
    CLASSES,
    COMPUTED,
    FOLDED,
    HIDDEN,
    PIECES,
    STEPS,
    assert_close,
    assert_fused,
    ce,
    compare,
    entropy,
    fused_copy,
    make_data,
    make_head,
    picked,
    run,
    total_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:fuse_head")

ONE_GEMM = BATCH * STEPS * HIDDEN * CLASSES


@pytest.mark.parametrize("name", FOLDED)
@pytest.mark.parametrize(
    "dtype, autocast",
    [(torch.float32, False), (torch.bfloat16, False), (torch.float16, True)],
    ids=["float32", "bfloat16", "autocast"],
)
def test_form_is_fused(name, dtype, autocast, device):
    assert_fused(compare(FOLDED[name], make_head(device), dtype, autocast))


@pytest.mark.parametrize("name", FOLDED)
def test_form_is_fused_on_a_frozen_head(name, device):
    assert_fused(compare(FOLDED[name], make_head(device).requires_grad_(False)))


@pytest.mark.parametrize("name", FOLDED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_form_is_fused_without_gradients(name, mode, device):
    with mode():
        assert_fused(compare(FOLDED[name], make_head(device)))


@pytest.mark.parametrize("name", COMPUTED)
def test_other_form_gets_real_logits(name, device):
    counters = compare(COMPUTED[name], make_head(device))
    assert list(counters["fallbacks"].values()) == [1]


@pytest.mark.parametrize("has_nan", [False, True])
def test_nansum_is_fused_on_finite_logits(has_nan, device):
    head = make_head(device)
    if has_nan:
        head.weight.data[3, 0] = torch.nan
    with torch.set_grad_enabled(not has_nan):
        counters = compare(lambda z, d: (z[d.mask].nansum(), z.nansum(-1, keepdim=True)), head)
    assert (counters["fused"], len(counters["fallbacks"])) == ((0, 1) if has_nan else (2, 0))


LOOPS = ("rows", "logsumexp by rows", "logsumexp by rows first")
IN_ONE_GRAPH = [(name, True) for name in FOLDED if name not in ("masked rows", "module", *LOOPS)]
AFTER_A_BREAK = [(name, False) for name in ("cross entropy", "z-loss", "rows", "masked rows")]


@pytest.mark.parametrize("name, fullgraph", IN_ONE_GRAPH + AFTER_A_BREAK)
def test_form_is_fused_when_compiled(name, fullgraph):
    torch.compiler.reset()
    # In a graph, each piece would hold a gradient of the weight.
    head = make_head("cpu").requires_grad_(not (fullgraph and name in PIECES))
    wrap = partial(
        torch.compile, backend="aot_eager" if fullgraph else "eager", fullgraph=fullgraph
    )
    assert_fused(compare(FOLDED[name], head, wrap=wrap))


def halve_each_row(logits, data):
    for row in logits.detach():
        row.mul_(0.5)
    return ce(logits, data.labels)


@pytest.mark.parametrize("program", [FOLDED["logsumexp by rows"], halve_each_row])
def test_loop_in_one_graph_is_right_and_counted(program):
    """Whether it folds depends on the release of torch."""
    torch.compiler.reset()
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        counters = compare(program, make_head("cpu"), wrap=wrap)
    assert counters["fused"] or counters["fallbacks"]


@pytest.mark.parametrize("name", FOLDED)
def test_second_derivative(name):
    def penalty(head):
        own = hidden.clone().requires_grad_()
        results = FOLDED[name](head(own), data)
        total = total_of([results] if isinstance(results, torch.Tensor) else results)
        (gradient,) = torch.autograd.grad(total.square(), own, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [own, head.weight])

    head, data = make_head("cpu", torch.float64), make_data("cpu")
    hidden = torch.randn(BATCH, STEPS, HIDDEN, dtype=torch.float64)
    assert_close(penalty(fused_copy(head)), penalty(head))


@pytest.mark.parametrize("name", [name for name in FOLDED if name != "in place"])  # stock crashes
def test_hook_after_the_results_sees_their_gradient(name, device):
    def program(logits, data):
        results = FOLDED[name](logits, data)
        logits.register_hook(lambda gradient: gradient * 3)
        return results

    assert compare(program, make_head(device))["fused"] > 0


def test_temperature_of_each_token(device):
    def program(logits, data):
        return picked((logits / data.by_token.unsqueeze(-1)).log_softmax(-1), data.y)

    assert_fused(compare(program, make_head(device, bias=False)))
    assert compare(program, make_head(device))["fused"] == 0


def gemms_of(program, device, backward=True):
    head, data = fused_copy(make_head(device)), make_data(device)
    hidden = torch.randn(BATCH, STEPS, HIDDEN, device=device)
    wrap = (lambda function: function) if backward else torch.no_grad()
    return multiplications(lambda: run(program, head, hidden, data, wrap)) / ONE_GEMM


def test_statistics_after_a_loss_cost_no_gemm(device):
    def program(logits, data):
        loss = ce(logits[:, 1:], data.labels[:, 1:])
        return loss, logits.argmax(-1), logits.logsumexp(-1), entropy(logits[:, :-1])

    assert gemms_of(program, device, backward=False) == 1


def test_statistics_before_a_loss_cost_one_gemm(device):
    def program(logits, data):
        return logits.argmax(-1), logits.logsumexp(-1), entropy(logits), ce(logits, data.y)

    assert gemms_of(program, device, backward=False) == 2


@pytest.mark.parametrize("name", ["rows", "chunks", "indexed rows", "K of each row"])
def test_pieces_share_one_gradient_of_the_weight(name, device):
    head, gradients = fused_copy(make_head(device)), []
    hidden = torch.randn(BATCH, STEPS, HIDDEN, device=device)
    results = PIECES[name](head(hidden), make_data(device))
    total = total_of([results] if isinstance(results, torch.Tensor) else results)
    nodes, seen = [total.grad_fn], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            node.register_hook(lambda found, _: gradients.extend(found))
    total.backward()
    of_weight = {
        each.data_ptr()
        for each in gradients
        if each is not None and each.shape == head.weight.shape
    }
    assert len(of_weight) == 1
    with flashloss.configure(max_saved_bytes=0):  # as if the logits were too many to keep
        assert gemms_of(PIECES[name], device) <= (5 if "K" in name else 4)
