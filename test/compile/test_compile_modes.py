"""The rewrite under the switch, real Inductor, and the other things that surround compiled code."""

# ruff: noqa: F401, F811  (fixtures are imported, and then named as arguments)
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import flashloss
from compiling import (
    CLASSES,
    HIDDEN,
    assert_like_stock,
    compiler,
    draw,
    no_kernels,
    outcomes,
    tiny_losses_count,
)
from flashloss._fusion.compiled import policy
from flashloss._torch import compiler as torch_internals
from stock import assert_agree, copied, switched_off


def head_loss(h, w, b, t):
    logits = F.linear(h, w, b)
    batch, steps, classes = logits.shape
    return F.cross_entropy(logits.float().view(batch * steps, classes), t.view(batch * steps))


def every_route(h, w, b, t):
    """The head, the loss on returned logits, and the log-probabilities inside the graph."""
    logits = F.linear(h, w).float()
    shifted = F.cross_entropy(logits[:, :-1].flatten(0, 1), t[:, 1:].flatten())
    log_probs = F.linear(h * 2, w).float().log_softmax(-1).gather(-1, t[..., None])
    return head_loss(h.tanh(), w, b, t) + 0.5 * shifted + log_probs.exp().mean(), logits


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_with_dynamic_shapes(device, override, tiny_losses_count, mode):
    if (device, mode) == ("cpu", "reduce-overhead"):
        pytest.skip("CUDA graphs need a GPU")
    compiled = torch.compile(every_route, fullgraph=True, dynamic=True, mode=mode)
    # A CUDA graph is warmed up, then recorded, then replayed.
    for call, batch in enumerate([3, 7, 7, 7]):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_like_stock(compiled, every_route, draw(device, torch.bfloat16, batch))
        assert outcomes() == (3, {})


def test_cuda_graphs_with_two_forwards_of_a_frozen_body(cuda, tiny_losses_count):
    def loss(h, w, t):
        return F.cross_entropy(F.linear(h.sin(), w), t)

    weight = torch.randn(CLASSES, HIDDEN, device=cuda, requires_grad=True)
    batches = [
        (torch.randn(7, HIDDEN, device=cuda), torch.randint(CLASSES, (7,), device=cuda))
        for _ in range(2)
    ]

    def gradient(function):
        return torch.autograd.grad(sum(function(h, weight, t) for h, t in batches), weight)

    expected, compiled = gradient(loss), torch.compile(loss, mode="reduce-overhead")
    flashloss.enable(cuda)
    for _ in range(3):
        flashloss.reset_stats()
        assert_agree(gradient(compiled), expected)
        assert outcomes() == (2, {})


def test_each_setting_gets_its_own_graph_from_the_caches(
    device,
    tiny_losses_count,
    monkeypatch,
    tmp_path,
):
    def loss(logits, target):
        return F.cross_entropy(logits, target).sin()

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    arguments = torch.randn(4, 9, device=device), torch.tensor([0, 8, 3, 3], device=device)
    compiled = torch.compile(loss, fullgraph=True)
    counters.clear()
    for is_on in [False, True, False, True]:
        (flashloss.enable if is_on else flashloss.disable)(device)
        if counters["stats"]["unique_graphs"] == 2:
            torch.compiler.reset()  # From here on, as a later process would.
        assert_like_stock(compiled, loss, arguments)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(*arguments)
        assert any("flashloss::_cross_entropy" in event.name for event in profile.events()) == is_on
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2


def test_frames_follow_the_switch_and_the_setting(device, compiler):
    compiled = torch.compile(head_loss, fullgraph=True)
    states = [(False, True), (True, True), (True, False)]
    expected = [(0, {}), (1, {}), (0, {"compiled_code is off": 1})]
    for stance in ("default", "fail_on_recompile"):
        for (is_on, compiled_code), outcome in zip(states, expected, strict=True):
            (flashloss.enable if is_on else flashloss.disable)(device)
            with (
                flashloss.configure(compiled_code=compiled_code),
                torch.compiler.set_stance(stance),
            ):
                assert_like_stock(compiled, head_loss, draw(device))
            assert outcomes() == outcome


def test_small_losses_do_not_recompile_with_the_switch(device, compiler, monkeypatch):
    monkeypatch.setattr(policy, "FEWEST_LOGITS", 10**6)
    compiled = torch.compile(head_loss, fullgraph=True)
    assert_like_stock(compiled, head_loss, draw(device))
    assert outcomes() == (0, {})
    with flashloss.enabled(device), torch.compiler.set_stance("fail_on_recompile"):
        assert_like_stock(compiled, head_loss, draw(device))
    assert outcomes() == (0, {"small loss": 1})


def test_gpu_that_the_build_lacks_stays_stock(device, override, compiler, no_kernels):
    assert_like_stock(torch.compile(head_loss), head_loss, draw(device))
    assert outcomes() == (0, {no_kernels: 1})


class Capped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cap, self.share = 2.0, 0.5
        self.loss = torch.nn.CrossEntropyLoss(ignore_index=1, label_smoothing=0.1)

    def forward(self, h, w, b, t):
        logits = torch.tanh(F.linear(h, w) / self.cap) * self.cap
        return self.share * self.loss(logits.flatten(0, 1), t.flatten())


def test_symbolic_options(device, override, compiler):
    model = Capped()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)

    def check(outcome, stance="default"):
        with torch.compiler.set_stance(stance):
            assert_like_stock(compiled, model, draw(device))
        assert outcomes() == outcome

    # Taking the value of a symbolic factor would cost a compilation for each other one.
    left = (0, {"Inductor fuses the logits into the loss": 1})
    check(left)
    model.cap = 0.5
    check(left, "fail_on_recompile")

    model.forward = lambda h, w, b, t: model.share * model.loss(F.linear(h.sin(), w).mT, t)
    compiled = torch.compile(model.forward, fullgraph=True, dynamic=True)
    compiler.graphs.clear()
    check((1, {}))
    assert "flashloss" not in compiler and "mm.default" not in compiler
    model.share = 0.25
    check((1, {}), "fail_on_recompile")
    model.loss.label_smoothing, model.loss.ignore_index = 0.3, 2
    check((1, {}))


def test_sizes_of_the_logits_do_not_keep_them_alive(device, override, compiler):
    assert_like_stock(torch.compile(head_loss, dynamic=True), head_loss, draw(device))
    assert outcomes() == (1, {}) and "mm.default" not in compiler


@pytest.mark.parametrize("scope", ["around the call", "around both", "around the head"])
def test_autocast(device, override, compiler, scope):
    def autocast(where):
        return torch.autocast(device, torch.bfloat16, enabled=scope in where)

    def model(h, w, b, t):
        if scope == "around the call":
            return F.cross_entropy(F.linear(h, w, b).flatten(0, 1), t.flatten())
        with autocast(["around both", "around the head"]):
            logits = F.linear(h, w, b).flatten(0, 1)
            with autocast(["around both"]):
                loss = F.cross_entropy(logits, t.flatten())
        return loss / 2

    def called(function):
        return autocast(["around the call"])(function)

    compiled = torch.compile(model, fullgraph=True)
    assert_like_stock(called(compiled), called(model), draw(device), torch.bfloat16)
    assert outcomes() == (1, {}) and "flashloss" not in compiler


def test_logits_from_outside_that_were_written_to(device, override, compiler):
    def loss(logits, t):
        return F.cross_entropy(logits.flatten(0, 1).float(), t.flatten(0, 1), reduction="sum")

    def around(loss):
        return lambda h, w, b, t: loss(F.linear(h, w).add_(b)[1:], t.clone().clamp_(min=2)[1:])

    compiled = torch.compile(loss, fullgraph=True)
    # Only on CUDA can the override give a float32 loss of 16-bit logits.
    arguments = draw(device, torch.bfloat16 if device == "cuda" else torch.float32)
    assert_like_stock(around(compiled), around(loss), arguments)
    assert outcomes() == (1, {}) and not compiler.graphs


def test_inference_mode(device, override, compiler):
    arguments = draw(device)
    with torch.inference_mode():
        loss = torch.compile(head_loss, fullgraph=True)(*arguments)
    assert outcomes() == (1, {}) and "mm.default" not in compiler
    with switched_off():
        assert_agree(loss, head_loss(*copied(arguments, None, torch.float64)))


def test_checkpoint_around_compiled_code(device, override, compiler):
    def checkpointed(*arguments):
        return checkpoint(compiled, *arguments, use_reentrant=False)

    compiled = torch.compile(head_loss, fullgraph=True)
    assert_like_stock(checkpointed, head_loss, draw(device))
    assert outcomes()[0] >= 1 and not outcomes()[1]


def test_export_and_other_backends_stay_stock(device, override, tiny_losses_count):
    arguments = draw(device)
    for strict in (False, True):
        program = torch.export.export(Capped(), arguments, strict=strict)
        assert "flashloss" not in program.graph_module.code
    torch.compile(head_loss, backend="aot_eager")(*arguments)
    assert outcomes() == (0, {})


def test_aot_inductor_and_precompilation_stay_stock(device, override, compiler):
    arguments = draw(device)
    backend = torch._TorchCompileAOTInductorWrapper(None, None, None)
    torch._dynamo.optimize(backend)(head_loss)(*arguments)
    torch.compiler.reset()
    with torch._functorch.config.patch(bundled_autograd_cache=True):
        torch.compile(head_loss)(*arguments)
    assert len(compiler.graphs) == 2 and all("log_softmax" in graph for graph in compiler.graphs)


def test_moved_private_name_gives_one_warning_and_patches_nothing(monkeypatch):
    before = torch._TorchCompileInductorWrapper.__call__
    monkeypatch.delattr("torch._dynamo.guards.install_guard")
    torch_internals.warn_once.cache_clear()
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            torch_internals.intercept_graphs(None)
    assert [torch.__version__ in str(warning.message) for warning in caught] == [True]
    assert torch._TorchCompileInductorWrapper.__call__ is before


# ---- Direct calls


def direct_loss(h, w, b, t):
    return flashloss.cross_entropy(F.linear(h, w), t, dim=-1, z_loss=0.1) * 0.5


def direct_head(h, w, b, t):
    with torch.autocast(h.device.type, enabled=False):
        result = flashloss.linear_cross_entropy(h.sin(), w, t, linear_bias=b, return_stats=True)
    return result.loss + result.entropy.mean(), result.lse


@pytest.mark.parametrize("function", [direct_loss, direct_head])
def test_direct_calls_are_lifted_whatever_the_switch(device, compiler, function):
    compiled = torch.compile(function, fullgraph=True)
    assert_like_stock(compiled, function, draw(device))
    assert compiler.graphs and "flashloss" not in compiler
    with flashloss.configure(compiled_code=False):
        assert_like_stock(compiled, function, draw(device))
    assert "flashloss" in compiler


def test_cuda_graphs_keep_a_loss_whose_gradient_they_would_copy(device, compiler):
    compiled = torch.compile(direct_loss, mode="reduce-overhead")
    assert_like_stock(compiled, direct_loss, draw(device))
    assert "flashloss" in compiler


# ---- Whole models


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(CLASSES, HIDDEN)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(HIDDEN, HIDDEN) for _ in range(2)))
        self.head = torch.nn.Linear(HIDDEN, CLASSES, bias=False)

    def forward(self, tokens):
        hidden = self.layers(self.embedding(tokens))
        logits = self.head(checkpoint(torch.tanh, hidden, use_reentrant=False))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def assert_trains_alike(model, wrap, loss_of, device):
    """Two steps, since the second sees parameters that were written to."""

    def train(network, parameters):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            loss = loss_of(network, torch.randint(CLASSES, (3, 6)).to(device))
            loss.backward()
            gradients = [getattr(p.grad, "to_local", p.grad.clone)() for p in parameters()]
            optimizer.step()
        return loss, gradients

    reference = copy.deepcopy(model).double()
    with switched_off():
        expected = train(reference, reference.parameters)
    flashloss.reset_stats()
    assert_agree(train(wrap(model), model.parameters), expected)
    assert outcomes() == (2, {})


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    yield
    dist.destroy_process_group()


def test_ddp_with_its_split_graphs(device, override, tiny_losses_count, one_rank, monkeypatch):
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000)

    def wrap(model):
        parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
        return torch.compile(parallel)

    counters.clear()
    assert_trains_alike(Model().to(device), wrap, lambda model, tokens: model(tokens), device)
    assert counters["aot_autograd"]["total"] > 1


class Shifted(Model):
    def forward(self, tokens):
        logits = self.head(self.layers(self.embedding(tokens)))[:, :-1].float()
        return F.cross_entropy(logits.reshape(-1, CLASSES), tokens[:, 1:].reshape(-1))


def test_ddp_with_changing_lengths(device, override, compiler, one_rank, monkeypatch):
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000)
    model = Shifted().to(device)
    reference = copy.deepcopy(model).double()
    compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001))

    def train(network, tokens):
        network.zero_grad()
        loss = network(tokens)
        loss.backward()
        return loss, [parameter.grad for parameter in network.parameters()]

    for length, stance in [(7, "default"), (10, "default"), (13, "fail_on_recompile")]:
        tokens = torch.randint(CLASSES, (3, length)).to(device)
        with switched_off():
            expected = train(reference, tokens)
        flashloss.reset_stats()
        with torch.compiler.set_stance(stance):
            assert_agree(train(compiled, tokens), expected)
        assert outcomes() == (1, {})
    assert len(compiler.graphs) > 2  # DDP has split them.


def test_fsdp2(device, override, compiler, one_rank):
    from torch.distributed.fsdp import fully_shard

    def wrap(model):
        mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device)
        fully_shard(model.layers, mesh=mesh)
        return torch.compile(fully_shard(model, mesh=mesh, reshard_after_forward=True))

    assert_trains_alike(Model().to(device), wrap, lambda model, tokens: model(tokens), device)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_transformers(device, override, compiler, family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=CLASSES,
        hidden_size=HIDDEN,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=8,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model, tokens = model.to(device), draw(device)[-1]

    def loss_and_gradient(network):
        loss = network(input_ids=tokens, labels=tokens, num_items_in_batch=tokens.sum()).loss
        return loss, torch.autograd.grad(loss, model.lm_head.weight)

    with switched_off():
        expected = loss_and_gradient(model)
    flashloss.reset_stats()
    assert_agree(loss_and_gradient(torch.compile(model)), expected)
    assert outcomes() == (1, {})
    assert "flashloss" not in compiler and "log_softmax" not in compiler
