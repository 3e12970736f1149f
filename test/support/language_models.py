"""Tiny transformers models, and the comparison of a step with the untouched model's."""

import copy
import re

import pytest
import torch

import flashloss
from flashloss.integrations.transformers import causal_lm_loss, fuse_head

transformers = pytest.importorskip("transformers")

VOCABULARY = 101
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": SIZES | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},  # tied weights
    "llama": LLAMA,
    "qwen2": LLAMA,
    "gemma2": LLAMA | {"head_dim": 16, "final_logit_softcapping": 2.0},
    "granite": LLAMA | {"logits_scaling": 4.0},
    "phi": LLAMA,  # a bias
}
# Of a tensor's norm. Stock itself rounds every logit, and their gradient, to the model's type.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2}


def make_model(kind="llama", device="cpu", **settings):
    config = transformers.AutoConfig.for_model(
        kind,
        initializer_range=0.3,  # so that the logits are large enough to feel a softcap
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=None,
        use_cache=False,
        **{"vocab_size": VOCABULARY} | CONFIGS[kind] | settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model.to(device).train()


def make_batch(device="cpu", length=9):
    tokens = torch.randint(VOCABULARY, (3, length), device=device)
    labels = tokens.clone()
    labels[0, :4] = labels[2, -2:] = -100
    return {"input_ids": tokens, "labels": labels}


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def assert_agree(got, expected, dtype=torch.float32):
    """Compares lists of tensors. A gradient that is zero but for rounding gets a share of all."""
    floor = 0.01 * torch.stack([tensor.float().norm() for tensor in expected]).mean()
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert ours.dtype == theirs.dtype
        error = (ours - theirs).float().norm() / (theirs.float().norm() + floor)
        assert error < TOLERANCES[dtype], f"tensor {index} of shape {tuple(ours.shape)}"


def compare_step(model, stock, batch, dtype=torch.float32, autocast=False, run=None):
    """Checks the loss and gradients of a training step, and returns both models' outputs."""
    outputs = []
    for each, call in [(model, model if run is None else run), (stock, stock)]:
        each.zero_grad()
        with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=autocast):
            outputs.append(call(**batch))
        (outputs[-1][0] * 0.75).backward()
    assert_agree([outputs[0][0]], [outputs[1][0]], dtype)
    assert_agree(gradients(model), gradients(stock), dtype)
    return outputs


def assert_fused(model, stock, batch, is_compiled=False, **options):
    flashloss.reset_stats()
    ours, _ = compare_step(model, stock, batch, **options)
    assert ours.logits is None
    counters = flashloss.stats()["fuse_head"]
    assert counters["fallbacks"] == {}
    assert counters["fused"] > 0 or is_compiled  # Compiled code is counted when it is traced.


def assert_unfused(model, stock, batch, reason):
    flashloss.reset_stats()
    warning = f"fuse_head computes the whole logits.*{re.escape(reason)}"
    with pytest.warns(UserWarning, match=warning):
        ours, theirs = compare_step(model, stock, batch)
    assert type(ours.logits) is torch.Tensor and torch.equal(ours.logits, theirs.logits)
    ((counted, count),) = flashloss.stats()["fuse_head"]["fallbacks"].items()
    assert reason in counted and count == 1


def fused_copy(model):
    return fuse_head(copy.deepcopy(model))


def with_causal_lm_loss(model):
    model = copy.deepcopy(model)
    model.loss_function = causal_lm_loss
    return model


class Processed(transformers.LlamaForCausalLM):
    """A model that no table of names could know: it applies `process` to the head's output."""

    def forward(self, input_ids, labels=None):
        hidden = self.model(input_ids).last_hidden_state
        logits = self.process(self.lm_head(hidden))
        loss = self.criterion(logits, labels[:, -logits.size(1) :])
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    def criterion(self, logits, labels):
        return self.loss_function(logits, labels, logits.shape[-1])


def processed(process, criterion=None):
    model = Processed(make_model().config).train()
    model.process = process
    if criterion is not None:
        model.criterion = criterion
    return model
