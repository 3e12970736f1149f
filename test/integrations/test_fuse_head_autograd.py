"""What autograd may do to the logits of a fused head, in eager and in compiled code."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import flashloss
from flashloss._fusion.eager import lazy_tensor as _lazy_tensor
from flashloss.integrations.transformers import causal_lm_loss, fuse_head
from language_models import (
    VOCABULARY,
    Processed,
    assert_agree,
    assert_fused,
    assert_unfused,
    compare_step,
    fused_copy,
    gradients,
    make_batch,
    make_model,
    processed,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore:fuse_head")


class Reverse(torch.autograd.Function):
    """Negates the gradient. `forward` is any way to compute the identity."""

    @staticmethod
    def forward(context, logits, identity):
        return identity(context, logits)

    @staticmethod
    def backward(context, gradient):
        return -gradient, None


def scale_with_gradients_on(context, logits):
    with torch.enable_grad():
        return logits * 1


def mark_dirty(context, logits):
    context.mark_dirty(logits)
    return logits


class InnerGraph(torch.autograd.Function):
    """Takes its gradient from a graph that its forward builds."""

    @staticmethod
    def forward(context, logits):
        with torch.enable_grad():
            context.graph = (logits * 3, logits)
        return context.graph[0].detach()

    @staticmethod
    def backward(context, gradient):
        return torch.autograd.grad(*context.graph, gradient)


def hook(logits):
    logits.register_hook(lambda gradient: -gradient)
    return logits


def hook_on_an_ancestor(logits):
    halved = logits / 2
    hook(logits)
    return halved


def metric(logits):
    with torch.no_grad():
        assert logits.amax(-1).ndim == 2
    return logits


def write_then_reverse(logits):
    logits /= 2
    return Reverse.apply(logits, lambda _, x: x)


PROCESSES = {
    "Function that computes": lambda x: Reverse.apply(x / 2, lambda _, x: x * 1),
    "Function that returns its input": lambda x: Reverse.apply(x, lambda _, x: x),
    "Function with gradients on": lambda x: Reverse.apply(x, scale_with_gradients_on),
    "hook": hook,
    "hook on an ancestor": hook_on_an_ancestor,
    "metric": metric,
    "method written in Python": lambda x: x.split(VOCABULARY, -1)[0] / x.norm(),
}
EAGER_PROCESSES = PROCESSES | {
    "Function that marks its input dirty": lambda x: Reverse.apply(x * 2, mark_dirty),
    "Function with a graph inside": InnerGraph.apply,
    "Function after a write": write_then_reverse,
    "detach": lambda x: x.detach() + x / 2,
}


@pytest.mark.parametrize("name", EAGER_PROCESSES)
def test_autograd_acts_on_the_logits_as_in_stock(name, device):
    stock = processed(EAGER_PROCESSES[name]).to(device)
    assert_unfused(fused_copy(stock), stock, make_batch(device), "needs their values")


def without_layers(model):
    model.model.layers = model.model.layers[:0]  # They take long to compile, and change nothing.
    return model


class Bare(Processed):
    """Leaves out all of the backbone that is slow to compile."""

    def forward(self, input_ids, labels=None):
        logits = self.process(self.lm_head(self.model.embed_tokens(input_ids)))
        loss = self.criterion(logits, labels)
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)


def bare(process):
    model = without_layers(Bare(make_model().config)).train()
    model.model.norm.requires_grad_(False)
    model.process = process
    return model


@pytest.mark.parametrize("graph_break", [False, True])
@pytest.mark.parametrize("name", PROCESSES)
def test_autograd_acts_on_compiled_logits_as_in_stock(name, graph_break):
    def process(logits):
        if graph_break:
            torch._dynamo.graph_break()
        return PROCESSES[name](logits)

    torch.compiler.reset()
    stock = bare(process)
    model = fused_copy(stock)
    run = torch.compile(model, backend="aot_eager")
    ours, theirs = compare_step(model, stock, make_batch(), run=run)
    assert type(ours.logits) is torch.Tensor
    assert_agree([ours.logits], [theirs.logits])


@pytest.mark.parametrize("hooks_inside", [False, True])
def test_compiled_model_is_fused(hooks_inside):
    torch.compiler.reset()
    stock, operators = without_layers(make_model("gemma2")), []
    model = fused_copy(stock)

    def record(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    options = {"backend": backend, "fullgraph": True, "dynamic": True}
    compiled = torch.compile((lambda **batch: model(**batch)) if hooks_inside else model, **options)
    assert_fused(model, stock, make_batch(), run=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_fused(model, stock, make_batch(length=12), run=compiled, is_compiled=True)
    assert any("flashloss" in name for name in operators)
    assert not {"aten.mm.default", "aten.tanh.default"} & set(operators)
    tokens = make_batch()["input_ids"]
    assert torch.equal(model(tokens).logits, stock(tokens).logits)


def test_hook_after_a_compiled_loss_takes_effect():
    def criterion(logits, labels):
        loss = causal_lm_loss(logits, labels, VOCABULARY)
        hook(logits)
        return loss

    torch.compiler.reset()
    stock = bare(lambda x: x)
    stock.criterion = criterion
    model = fused_copy(stock)
    compare_step(model, stock, make_batch(), run=torch.compile(model, backend="aot_eager"))


def test_model_with_a_graph_break_is_fused():
    def process(logits):
        torch._dynamo.graph_break()
        return (logits / 2).tanh()

    torch.compiler.reset()
    stock = bare(process)
    model = fused_copy(stock)
    run = torch.compile(model, backend="aot_eager")
    assert_fused(model, stock, make_batch(), run=run)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_forward_that_was_compiled_first(fullgraph):
    torch.compiler.reset()
    stock = bare(lambda x: x)
    model = copy.deepcopy(stock)
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=fullgraph)
    if fullgraph:
        assert_unfused(fuse_head(model), stock, make_batch(), "fullgraph=True")
    else:
        assert_fused(fuse_head(model), stock, make_batch())


def test_compiled_model_may_overwrite_an_added_bias_before_the_loss():
    def process(logits):
        prior = torch.linspace(-2, 2, VOCABULARY)
        logits = logits + prior
        prior.zero_()
        return logits

    torch.compiler.reset()
    stock = bare(process)
    model = fused_copy(stock)
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_fused(model, stock, make_batch(), run=run)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("before_the_head", [False, True])
def test_compiled_model_may_overwrite_the_heads_weight(before_the_head, backend):
    def forward(model, input_ids, labels):
        def halve_weight():
            with torch.no_grad():
                model.lm_head.weight.mul_(0.5)

        if before_the_head:
            halve_weight()
        logits = model.lm_head(model.model.embed_tokens(input_ids)) / 2
        if not before_the_head:
            halve_weight()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits

    torch.compiler.reset()
    stock = type("Overwriting", (Processed,), {"forward": forward})(make_model().config)
    model, batch = fuse_head(copy.deepcopy(stock), fuse_evaluation=True), make_batch()
    flashloss.reset_stats()
    # Under autograd, stock refuses a write to the weight that its head has saved.
    with torch.no_grad():
        loss, logits = torch.compile(model, backend=backend, fullgraph=True)(**batch)
        assert_agree([loss], [stock(**batch)[0]])
    assert (logits is None) == before_the_head == (flashloss.stats()["fuse_head"]["fused"] > 0)


def test_fullgraph_function_is_given_real_logits():
    def criterion(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + logits.square().mean()

    torch.compiler.reset()
    stock = bare(lambda x: (x / 2).tanh())
    stock.criterion = criterion
    model = fused_copy(stock)
    model.criterion = torch.compile(criterion, backend="aot_eager", fullgraph=True)
    assert_unfused(model, stock, make_batch(), "fullgraph=True")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_unfused(model, stock, make_batch(), "fullgraph=True")


@pytest.mark.parametrize("after_the_loss", [False, True])
@pytest.mark.parametrize("watch", ["hook", "retain_grad", "penalty", "overwrite"])
def test_gradient_of_the_logits_can_be_watched(watch, after_the_loss, device):
    def criterion(logits, labels):
        def take_loss():
            return F.cross_entropy(logits.tanh().flatten(0, 1), labels.flatten())

        loss = take_loss() if after_the_loss else None
        if watch == "retain_grad":
            logits.retain_grad()
        elif watch != "penalty":
            hook(logits)
        if watch == "overwrite":
            logits *= 2
        loss = loss if after_the_loss else take_loss()
        if watch == "penalty":
            (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
            loss = loss + 100 * gradient.square().sum()
        return loss

    stock = processed(lambda x: x / 3, criterion).to(device)
    ours, theirs = compare_step(fused_copy(stock), stock, make_batch(device))
    if watch == "retain_grad":
        assert_agree([ours.logits.grad], [theirs.logits.grad])


@pytest.mark.parametrize("metric_first", [False, True])
def test_returned_logits_are_those_of_the_loss(metric_first):
    def criterion(logits, labels):
        loss = causal_lm_loss(metric(logits) if metric_first else logits, labels, VOCABULARY)
        metric(logits)
        return loss

    stock, batch = processed(lambda x: x, criterion), make_batch()
    fused = fused_copy(stock)
    ours, theirs = fused(**batch), stock(**batch)
    assert type(ours.logits) is torch.Tensor
    gradient = partial(torch.autograd.grad, retain_graph=True)
    assert_agree(gradient(ours.loss, ours.logits), gradient(theirs.loss, theirs.logits))
    for output in (ours, theirs):
        output.logits.detach().mul_(2)
        output.loss.backward()
    assert_agree(gradients(fused), gradients(stock))


@pytest.mark.parametrize("trained_at_the_head", [False, True])
def test_requires_grad_counts_as_it_was_at_the_head(trained_at_the_head):
    def step(model):
        weight = model.lm_head.weight.requires_grad_(trained_at_the_head)
        model.process = lambda x: (weight.requires_grad_(not trained_at_the_head), x)[1]
        output = model(**batch)
        weight.requires_grad_(True)
        output.loss.backward()
        assert (weight.grad is not None) == trained_at_the_head
        return output.logits, [each for each in gradients(model) if each is not None]

    stock, batch = processed(None), make_batch()
    (logits, ours), (_, theirs) = step(fused_copy(stock)), step(stock)
    assert logits is None
    assert_agree(ours, theirs)


class Checkpointed(Processed):
    """Takes the loss of each sequence in turn, with the parts named `inside` in a checkpoint."""

    def forward(self, input_ids, labels):
        def head(hidden):
            return self.lm_head(hidden.sin()).tanh() * 2

        def loss(logits, labels):
            return F.cross_entropy(logits, labels, reduction="sum").square()

        run = partial(checkpoint, use_reentrant=self.reentrant)
        step = {
            "head": lambda hidden, labels: loss(run(head, hidden), labels),
            "loss": lambda hidden, labels: run(loss, head(hidden), labels),
            "both": partial(run, lambda hidden, labels: loss(head(hidden), labels)),
        }[self.inside]
        return (sum(map(step, self.model(input_ids).last_hidden_state, labels)),)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["head", "loss", "both"])
def test_recomputation(inside, reentrant, device):
    def step(model):
        # The second call is not fused, and nor is its recomputation.
        loss = model.train()(**batch)[0] + 0.5 * model.eval()(**batch)[0]
        counters = flashloss.stats()["fuse_head"]
        loss.backward()
        return counters, [loss, *gradients(model)]

    stock, batch = Checkpointed(make_model().config).to(device).train(), make_batch(device)
    stock.inside, stock.reentrant = inside, reentrant
    flashloss.reset_stats()
    (counters, ours), (_, theirs) = step(fused_copy(stock)), step(stock)
    assert_agree(ours, theirs)
    if inside == "both" or (inside == "head" and not reentrant):
        assert counters == {"fused": 3, "fallbacks": {}}
        assert not any(
            "needs their" in each for each in flashloss.stats()["fuse_head"]["fallbacks"]
        )


def test_offloading_stays_fused(device):
    def run(**batch):
        with torch.autograd.graph.save_on_cpu():
            return model(**batch)

    stock = make_model("gemma2", device)
    model = fused_copy(stock)
    assert_fused(model, stock, make_batch(device), run=run)


def test_fused_step_computes_neither_the_logits_nor_their_gradient(monkeypatch):
    def process(logits):
        logits = logits + torch.ones(VOCABULARY)
        return (logits.to(torch.float64) * torch.tensor(0.5)).tanh()[:, 1:].contiguous() * 2

    def forbidden(*_):
        raise AssertionError("the logits were computed")

    gradients_of_logits, backward = [], _lazy_tensor._LazyLinear.backward

    def spy(context, gradient):
        gradients_of_logits.append(gradient)
        return backward(context, gradient)

    monkeypatch.setattr(_lazy_tensor, "stock_linear", forbidden)
    monkeypatch.setattr(_lazy_tensor._LazyLinear, "backward", spy)
    fuse_head(processed(process))(**make_batch()).loss.backward()
    assert gradients_of_logits == [None]


def test_functional_transform_is_right_unfused():
    def gradient(model):
        def loss(weight):
            return torch.func.functional_call(model, {"lm_head.weight": weight}, (), batch).loss

        return torch.func.grad(loss)(model.lm_head.weight.detach())

    stock, batch = make_model(), make_batch()
    flashloss.reset_stats()
    with pytest.warns(UserWarning, match="torch.func transform"):
        assert_agree([gradient(fused_copy(stock))], [gradient(stock)])
