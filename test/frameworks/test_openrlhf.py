"""OpenRLHF's actor and its losses, with and without the switch."""

import pytest
import torch

from frameworks import compare_runs, require_framework, training, without_flash_attention

require_framework("openrlhf")
without_flash_attention()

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
