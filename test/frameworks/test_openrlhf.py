"""OpenRLHF's actor and its losses, with and without the switch."""

import pytest
import torch

import flashloss
from frameworks import (
    assert_same_step,
    compare_runs,
    gradients_of,
    require_framework,
    training,
    without_flash_attention,
)

require_framework("openrlhf")
without_flash_attention()

from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from openrlhf.models import Actor, PolicyLoss, SFTLoss

from language_models import make_batch, make_model


def sft(model):
    tokens = make_batch(model.device, length=16)["input_ids"]
    mask = torch.ones_like(tokens)
    log_probs = Actor(model)(tokens, attention_mask=mask, return_logprobs=True)
    return SFTLoss()(log_probs, mask[:, 1:])


def ppo(model, has_entropy=False):
    tokens = make_batch(model.device, length=16)["input_ids"]
    mask = torch.ones_like(tokens)
    options = {"return_output": True, "return_entropy": has_entropy}
    log_probs, output = Actor(model, temperature=0.8)(tokens, mask[:, 4:], mask, **options)
    old, advantages = (
        log_probs.detach() + 0.3 * torch.randn_like(log_probs),
        torch.randn_like(log_probs),
    )
    loss = PolicyLoss()(log_probs, old, advantages, mask[:, 4:])[0]
    return loss - 0.1 * output.entropy.mean() if has_entropy else loss


def ppo_with_entropy(model):
    return ppo(model, has_entropy=True)


@pytest.mark.parametrize("loss_of", [sft, ppo, ppo_with_entropy])
def test_training_matches_stock(loss_of, device, monkeypatch):
    # An actor that is given a model, and no name, leaves this unset.
    monkeypatch.setattr(Actor, "packing_samples", False, raising=False)
    compare_runs(training(make_model("llama", device), loss_of))


@pytest.mark.parametrize("options", [{"ignore_index": 3}, {"lse_square_scale": 0.1}], ids=str)
def test_other_calls_of_flash_attns_cross_entropy(options, device):
    head, hidden = torch.nn.Linear(8, 20, device=device), torch.randn(12, 8, device=device)
    labels = torch.arange(12, device=device)

    def step():
        losses, z_losses = cross_entropy_loss(head(hidden), labels, **options)
        losses.square().sum().backward()
        return gradients_of(head) | {"losses": losses, "z-losses": z_losses}

    expected = step()
    flashloss.integrations.transformers.enable()
    try:
        assert_same_step(step(), expected)
        flashloss.fuse_head(head)
        assert_same_step(step(), expected)
    finally:
        flashloss.integrations.transformers.disable()
