"""Runs a function under torch.compile with the rewrite, and compares it with stock in float64."""

from dataclasses import dataclass, field

import pytest
import torch
from torch.utils._pytree import tree_leaves

import flashloss
from flashloss._fusion.compiled import policy
from flashloss._runtime import devices as _devices
from stock import assert_agree, copied, switched_off, upstream_for

# No two sizes are equal, or dynamic shapes would take them for one. There are enough tokens for a
# head to hold less than the logits.
BATCH, STEPS, HIDDEN, CLASSES = 3, 11, 8, 24


@dataclass
class Compiler:
    """What the stand-in for Inductor was given."""

    graphs: list[str] = field(default_factory=list)

    def __contains__(self, text):
        return any(text in graph for graph in self.graphs)


@pytest.fixture
def tiny_losses_count(monkeypatch):
    """Lets the rewrite take tiny losses for large ones."""
    monkeypatch.setattr(policy, "FEWEST_LOGITS", 8)
    monkeypatch.setattr(policy, "FEWEST_HEAD_LOGITS", 8)
    monkeypatch.setattr(policy, "CHUNK_BYTES", 8)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def compiler(tiny_losses_count, monkeypatch):
    """Replaces Inductor, which takes seconds for each graph, by AOTAutograd alone."""
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    seen = Compiler()

    def record(module, example_inputs):
        seen.graphs.append(module.code)
        return make_boxed_func(module)

    backend = aot_autograd(
        fw_compiler=record,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda module, inputs, **_: backend(module, inputs)
    )
    return seen


@pytest.fixture
def no_kernels(monkeypatch):
    """Tells the Python routes that the build has no code for any device, and gives their reason."""
    monkeypatch.setattr(torch.ops.flashloss, "_why_unusable", lambda device: "no code")
    monkeypatch.setattr(_devices, "_has_kernels", _devices._has_kernels.__wrapped__)
    return "not built for this GPU"


def draw(device, dtype=torch.float32, batch=BATCH):
    """Hidden states, a head's weight and bias, and labels."""
    shapes = (batch, STEPS, HIDDEN), (CLASSES, HIDDEN), (CLASSES,)
    variables = [(torch.randn(shape) / 2).to(device, dtype).requires_grad_() for shape in shapes]
    return *variables, torch.randint(CLASSES, (batch, STEPS)).to(device)


def step(function, *arguments):
    """The results, and the gradients of the first of them."""
    results = tree_leaves(function(*arguments))
    if not results[0].requires_grad:
        return results
    variables = [leaf for leaf in tree_leaves(arguments) if getattr(leaf, "requires_grad", False)]
    upstream = upstream_for(results[0])
    return results + list(
        torch.autograd.grad(results[0], variables, upstream, materialize_grads=True)
    )


def outcomes():
    """How many losses were served, and the reasons for the others."""
    entry = flashloss.stats()["torch.compile"]
    return entry["fused"], entry["fallbacks"]


def assert_like_stock(compiled, function, arguments, precision=None):
    """`compiled` gives the types of `function`, and the values that it gives in float64."""
    with switched_off():
        stock = step(function, *copied(arguments))
        exact = step(function, *copied(arguments, None, torch.float64))
    flashloss.reset_stats()
    ours = step(compiled, *copied(arguments))
    assert [(t.shape, t.dtype, t.requires_grad) for t in ours] == [
        (t.shape, t.dtype, t.requires_grad) for t in stock
    ]
    assert_agree(ours, exact, precision or arguments[0].dtype)
