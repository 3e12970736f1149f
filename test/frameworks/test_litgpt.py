"""litgpt's models and loss, as its scripts call them, with and without `fuse_head`."""

import pytest
import torch

import flashloss
from frameworks import compare_runs, require_framework, training

require_framework("litgpt")

import litgpt
import litgpt.lora
from litgpt.utils import chunked_cross_entropy

SIZES = {"block_size": 160, "padded_vocab_size": 128, "n_layer": 1, "n_head": 2, "n_embd": 32}


def tokens_for(model):
    return torch.randint(128, (2, 160), device=model.transformer.wte.weight.device)


def full(model):
    tokens = tokens_for(model)
    return chunked_cross_entropy(model(tokens)[..., :-1, :], tokens[..., 1:])


def lora(model):
    tokens = tokens_for(model)
    logits = model(tokens, lm_head_chunk_size=128)
    logits[-1] = logits[-1][..., :-1, :]
    return chunked_cross_entropy(logits, tokens[..., 1:])


@pytest.mark.parametrize("softcap", [None, 0.5])
def test_full_training(softcap, device):
    model = litgpt.GPT(litgpt.Config(final_logit_softcapping=softcap, **SIZES)).to(device)
    compare_runs(
        training(model, full), training(model, full, lambda copy: flashloss.fuse_head(copy.lm_head))
    )


def test_lora(device):
    model = litgpt.lora.GPT(litgpt.lora.Config(lora_r=4, lora_query=True, **SIZES)).to(device)
    litgpt.lora.mark_only_lora_as_trainable(model)
    compare_runs(
        training(model, lora),
        training(model, lora, lambda copy: flashloss.fuse_head(copy.lm_head.linear)),
    )
