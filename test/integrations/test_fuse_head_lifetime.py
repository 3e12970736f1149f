"""Logits that a fused model hands out or keeps, and what a finished step holds."""

import pickle
from collections import namedtuple
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import flashloss
from flashloss.integrations.transformers import causal_lm_loss, fuse_head
from language_models import (
    Processed,
    assert_agree,
    assert_unfused,
    fused_copy,
    gradients,
    make_batch,
    make_model,
    processed,
)
from memory import peak_bytes_on

pytestmark = pytest.mark.filterwarnings("ignore:fuse_head")

Output = namedtuple("Output", "loss logits")


class Escaping(Processed):
    """Lets its logits out through `escape`, which also returns the loss as its output's `loss`."""

    def forward(self, input_ids, labels):
        def tail(hidden):
            logits = (self.lm_head(hidden) / 2).flatten(0, 1)
            return self.escape(self, F.cross_entropy(logits, labels.flatten()), logits)

        hidden = self.model(input_ids).last_hidden_state
        return checkpoint(tail, hidden, use_reentrant=False) if self.recomputes else tail(hidden)


def keep(model, loss, logits):
    model.last = logits
    return SimpleNamespace(loss=loss)


def keep_a_slice(model, loss, logits):
    model.last = logits[1:]
    return Output(loss, None)


ESCAPES = {
    "namespace": lambda _, loss, logits: SimpleNamespace(loss=loss, logits=logits),
    "named tuple": lambda _, loss, logits: Output(loss, logits),
    "attribute": keep,
    "a slice as an attribute": keep_a_slice,
    "alias": lambda _, loss, logits: Output(loss, torch.asarray(logits, requires_grad=False)),
}


def escaping(escape, device="cpu", recomputes=False):
    model = Escaping(make_model().config).to(device).train()
    model.escape, model.recomputes = escape, recomputes
    return model


def logits_after_a_step(model, batch):
    output = model(**batch)
    output.loss.backward()
    before = [gradient.clone() for gradient in gradients(model)]
    torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step()
    return [model.last if hasattr(model, "last") else output.logits, output.loss, *before]


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", ESCAPES)
def test_logits_keep_their_values_when_the_weight_changes(name, recomputes, device):
    stock, batch = escaping(ESCAPES[name], device, recomputes), make_batch(device)
    flashloss.reset_stats()
    assert_agree(logits_after_a_step(fused_copy(stock), batch), logits_after_a_step(stock, batch))
    assert flashloss.stats()["fuse_head"]["fused"] > 0


def test_kept_logits_get_the_gradient_of_the_loss():
    def gradient(model):
        return torch.autograd.grad(model(**batch).loss, model.last)

    stock, batch = escaping(keep), make_batch()
    assert_agree(gradient(fused_copy(stock)), gradient(stock))


USES = {
    "data.numpy": lambda x: torch.from_numpy(x.data.numpy()),
    "from_dlpack": lambda x: torch.from_dlpack(x.data),
    "Parameter": torch.nn.Parameter,
    "shared memory": lambda x: x.share_memory_().detach(),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.data)),
    "to_dlpack of data": lambda x: torch.from_dlpack(to_dlpack(x.data)),
    "from_dlpack of detach": lambda x: torch.from_dlpack(x.detach()),
}


@pytest.mark.parametrize("name", USES)
def test_ordinary_use_inside_the_model(name):
    def process(logits):
        results.append(USES[name](logits))
        return logits

    stock, results = processed(process), []
    assert_unfused(fused_copy(stock), stock, make_batch(), "needs their values")
    ours, theirs = results
    assert torch.equal(ours, theirs) and ours.requires_grad == theirs.requires_grad
    assert isinstance(ours, type(theirs))


@pytest.mark.parametrize("new", [lambda x: x * 2, lambda x: x.data.clamp(-1, 1)])
def test_assignment_to_data(new):
    def process(logits):
        logits.data = new(logits)
        return logits

    stock = processed(process)
    assert_unfused(fused_copy(stock), stock, make_batch(), "needs their values")


@pytest.mark.parametrize("name", USES)
def test_ordinary_use_outside_the_model(name):
    stock, batch = escaping(ESCAPES["namespace"]), make_batch()
    assert torch.equal(USES[name](fused_copy(stock)(**batch).logits), stock(**batch).logits)


# Under hooks the head leaves all its work to the backward.
@pytest.mark.parametrize("saving", [nullcontext, torch.autograd.graph.save_on_cpu])
def test_steps_whose_losses_are_kept_hold_nothing(saving, device):
    def criterion(logits, labels):
        loss = causal_lm_loss(logits, labels, logits.shape[-1])
        logits.register_hook(lambda gradient: gradient)
        return loss

    def peak_of(steps):
        def train():
            losses = []
            for _ in range(steps):
                with saving():
                    losses.append(model(**batch).loss)
                losses[-1].backward()

        return peak_bytes_on(device, train)

    model, batch = fuse_head(processed(lambda x: x, criterion).to(device)), make_batch(device, 256)
    flashloss.reset_stats()
    growth = peak_of(10) - peak_of(2)
    assert flashloss.stats()["fuse_head"]["fused"] == 24
    hidden_bytes = batch["labels"].numel() * model.config.hidden_size * 4
    assert growth < hidden_bytes
