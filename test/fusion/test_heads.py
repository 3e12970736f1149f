"""What `flashloss.fuse_head` takes: plain layers, adapters, casts and hooks."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import flashloss
from flashloss._fusion.eager import head_forward, reasons
from flashloss._fusion.rules.formula import Formula
from logit_programs import CLASSES, FOLDED, HIDDEN, assert_fused, ce, compare, fused_copy, make_head
from memory import footprint_on

pytestmark = pytest.mark.filterwarnings("ignore:fuse_head")

SOME = ["cross entropy", "smoother with a cap", "rows", "accuracy", "narrow"]


def with_lora(head, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, target_modules=["0"], init_lora_weights=False, **options)
    return peft.inject_adapter_in_model(config, nn.Sequential(head))[0]


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("dtype, autocast", [(torch.float32, False), (torch.bfloat16, True)])
def test_lora(name, dtype, autocast, device):
    head = with_lora(make_head(device), lora_bias=True)
    assert_fused(compare(FOLDED[name], head, dtype, autocast))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_pieces_of_lora_join_the_weights_once(mode):
    head, labels = fused_copy(with_lora(make_head("cpu"))), torch.randint(CLASSES, (4, 8))
    logits = head(torch.randn(4, 8, HIDDEN))
    with (
        mode(),
        mock.patch.object(Formula, "plus", autospec=True, side_effect=Formula.plus) as plus,
    ):
        for row, own in zip(logits, labels, strict=True):
            ce(row, own)
    assert plus.call_count == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_temperatures_on_a_piece_of_lora_share_one_copy_of_the_weight(mode, device):
    def program(head):
        with mode():
            row = head(hidden)[0]
            return row, torch.stack([ce(row / temperature, labels) for temperature in range(1, 9)])

    def results(head):
        losses, trained = program(head)[1], [p for p in head.parameters() if p.requires_grad]
        return losses, torch.autograd.grad(losses.sum(), trained) if losses.requires_grad else ()

    stock = with_lora(nn.Linear(256, 1000, device=device))
    head, hidden = fused_copy(stock), torch.randn(2, 4, 256, device=device)
    labels = torch.randint(1000, (4,), device=device)
    torch.testing.assert_close(results(head), results(stock))
    assert footprint_on(device, lambda: program(head)).held < 2 * stock.weight.nbytes


@pytest.mark.parametrize("shares_backward", [False, True])
def test_pieces_of_lora_between_modes_and_backwards(shares_backward, device):
    def program(head):
        rows, found = head(hidden).unbind(), []
        trained = [each for each in head.parameters() if each.requires_grad]
        with torch.no_grad():
            found.append(ce(rows[0], labels[0]))
        for first in (0, 2):
            loss = ce(rows[first], labels[first]) + ce(rows[first + 1], labels[first + 1])
            found += torch.autograd.grad(loss, trained, retain_graph=first == 0)
        for parameter in head.parameters():
            parameter.data.zero_()
        return found, ce(rows[1], labels[0])

    stock = with_lora(make_head(device))
    hidden = torch.randn(4, 8, HIDDEN, device=device)
    labels = torch.randint(CLASSES, (4, 8), device=device)
    with flashloss.configure(skip_ignored_tokens=shares_backward):
        torch.testing.assert_close(program(fused_copy(stock)), program(stock))


def test_lora_in_one_graph():
    torch.compiler.reset()
    wrap = torch.compile(backend="aot_eager", fullgraph=True)
    assert_fused(compare(FOLDED["cross entropy"], with_lora(make_head("cpu")), wrap=wrap))


def test_float32_adapter_with_dropout_on_a_16_bit_head(device):
    def step(head):
        torch.manual_seed(1)
        loss = ce(head(hidden).float(), labels)
        return loss, *torch.autograd.grad(loss, [p for p in head.parameters() if p.requires_grad])

    stock = with_lora(make_head(device), lora_dropout=0.3)
    stock.base_layer.bfloat16()
    hidden = torch.randn(50, HIDDEN, device=device, dtype=torch.bfloat16)
    labels = torch.randint(CLASSES, (50,), device=device)
    flashloss.reset_stats()
    for ours, theirs in zip(step(fused_copy(stock)), step(stock), strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 0.02 * theirs.norm()
    assert_fused(flashloss.stats()["fuse_head"])


def test_dora_gets_real_logits():
    counters = compare(FOLDED["cross entropy"], with_lora(make_head("cpu"), use_dora=True))
    assert counters["fused"] == 0 and counters["fallbacks"]


class InFloat32(nn.Linear):
    def forward(self, input):
        with torch.autocast(input.device.type, enabled=False):
            wide = torch.promote_types(input.dtype, torch.float32)
            return F.linear(input.to(wide), self.weight.to(wide), self.bias.to(wide))


class WithFloat32Bias(nn.Linear):
    def forward(self, input):
        return F.linear(input, self.weight) + (self.bias.float() + 300)


def upcast_by_a_hook(*sizes, **options):
    head = nn.Linear(*sizes, **options)
    head.register_forward_hook(lambda _, __, output: output.to(torch.float64))
    return head


@pytest.mark.parametrize("make", [InFloat32, WithFloat32Bias, upcast_by_a_hook])
@pytest.mark.parametrize("name", ["cross entropy", "rows"])
def test_head_that_is_wider_than_its_model(make, name, device):
    assert_fused(compare(FOLDED[name], make(HIDDEN, CLASSES, device=device), torch.bfloat16))


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("offload", [False, True])
def test_device_map_hook(fuse_first, offload, device):
    hooks = pytest.importorskip("accelerate.hooks")
    stock = make_head(device).requires_grad_(not offload)
    head = fused_copy(stock) if fuse_first else copy.deepcopy(stock)
    hook = hooks.AlignDevicesHook(device, offload, io_same_device=True)
    hooks.add_hook_to_module(head, hook)
    head = head if fuse_first else flashloss.fuse_head(head)
    hidden = torch.randn(40, HIDDEN, device=device, requires_grad=True)
    labels = torch.randint(CLASSES, (40,), device=device)
    flashloss.reset_stats()
    ours, theirs = (torch.autograd.grad(ce(m(hidden), labels), hidden) for m in (head, stock))
    torch.testing.assert_close(ours, theirs)
    assert_fused(flashloss.stats()["fuse_head"])
    assert type(flashloss.unfuse_head(head)(hidden)) is torch.Tensor


@pytest.mark.parametrize(
    "hidden, rows, is_trained, stops",
    [
        (2056, 4, True, True),
        (2056, 3, True, False),
        (2056, 4, False, False),
        (2048, 4, True, False),
    ],
)
def test_switch_leaves_a_loop_over_a_wide_head_to_stock(hidden, rows, is_trained, stops):
    head = flashloss.fuse_head(nn.Linear(hidden, 8).requires_grad_(is_trained))
    head.forward.history.is_automatic = True
    states, labels = torch.randn(4, 520, hidden, requires_grad=True), torch.randint(8, (520,))
    flashloss.reset_stats()
    with mock.patch.object(head_forward, "FEWEST_AUTOMATIC_LOGITS", 0):
        for _ in range(2):
            sum(ce(row, labels) for row in head(states).unbind()[:rows]).backward()
    fallbacks = {reasons.WIDE_PIECES.cause: 1} if stops else {}
    assert flashloss.stats()["fuse_head"] == {
        "fused": rows * (1 if stops else 2),
        "fallbacks": fallbacks,
    }


def test_copies_are_fused_and_use_their_own_weight():
    head, hidden = flashloss.fuse_head(fused_copy(make_head("cpu"))), torch.randn(5, HIDDEN)
    replica = head._replicate_for_data_parallel()
    replica.weight, replica.bias = head.weight * 1, head.bias * 1
    twins = copy.deepcopy(head), pickle.loads(pickle.dumps(head)), replica
    expected = F.linear(hidden, head.weight, head.bias)
    nn.init.zeros_(head.weight)
    for twin in twins:
        logits = twin(hidden)
        assert type(logits) is not torch.Tensor and torch.equal(logits, expected)


def test_unfuse_leaves_no_trace():
    stock = make_head("cpu")
    head, hidden = fused_copy(stock), torch.randn(5, HIDDEN)
    logits = head(hidden)
    assert flashloss.unfuse_head(nn.Sequential(head))[0] is head
    assert b"flashloss" not in pickle.dumps(head) and vars(head).keys() == vars(stock).keys()
    assert type(head(hidden)) is torch.Tensor and torch.equal(logits, stock(hidden))


@pytest.mark.parametrize("shape", [(HIDDEN,), (0, HIDDEN), (2, 0, HIDDEN)])
def test_input_without_rows_runs_as_stock(shape):
    stock, hidden = make_head("cpu"), torch.randn(shape)
    assert torch.equal(fused_copy(stock)(hidden), stock(hidden))


def test_stock_errors_stay():
    head = fused_copy(make_head("cpu"))
    for hidden in (torch.randn(3, HIDDEN + 1), torch.randn(3, HIDDEN).double()):
        with pytest.raises(RuntimeError, match="mat1"):
            head(hidden)
    for classes in (1, 2):
        with pytest.raises(IndexError):
            head(torch.randn(3, HIDDEN)).log_softmax(-1).gather(-1, torch.full((3, classes), -100))


def test_traces_and_exports_are_stock_and_not_counted():
    head, hidden = nn.Sequential(fused_copy(make_head("cpu"))), torch.randn(5, HIDDEN)
    expected = F.linear(hidden, head[0].weight, head[0].bias)
    flashloss.reset_stats()
    for strict in (False, True):
        program = torch.export.export(head, (hidden,), strict=strict)
        assert torch.equal(program.module()(hidden), expected)
    assert torch.equal(make_fx(head)(hidden)(hidden), expected)
    assert flashloss.stats()["fuse_head"] == {"fused": 0, "fallbacks": {}}


def test_logits_that_leave_a_whole_graph_are_right():
    torch.compiler.reset()
    stock, hidden, labels = make_head("cpu"), torch.randn(9, HIDDEN), torch.arange(9)
    head = fused_copy(stock)
    logits = torch.compile(lambda x: head(x) / 2, backend="aot_eager", fullgraph=True)(hidden)
    ours = torch.autograd.grad(ce(logits, labels), head.weight)
    torch.testing.assert_close(
        ours, torch.autograd.grad(ce(stock(hidden) / 2, labels), stock.weight)
    )


def test_cuda_graph_computes_the_logits_that_it_returns(cuda):
    stock = make_head(cuda)
    head, hidden = fused_copy(stock), torch.randn(40, HIDDEN, device=cuda)
    stock(hidden)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        logits = head(hidden)
    for _ in range(2):
        hidden.normal_()
        graph.replay()
        torch.testing.assert_close(logits, stock(hidden))


def test_bad_input():
    for module in (nn.Sequential(nn.Linear(2, 2)), nn.Conv1d(1, 1, 1)):
        with pytest.raises(ValueError, match=f"takes an nn.Linear.*{type(module).__name__} is"):
            flashloss.fuse_head(module)
    for function in (flashloss.fuse_head, flashloss.unfuse_head):
        with pytest.raises(TypeError, match="module must be a Module, not None"):
            function(None)
    with pytest.raises(ValueError, match="for a transformers model"):
        flashloss.fuse_head(nn.Linear(2, 2), token_metrics=True)
