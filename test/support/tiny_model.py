"""The smallest model that `fuse_head` takes: a head, and whatever the test does after it."""

import torch
import torch.nn.functional as F
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from flashloss.integrations.transformers import fuse_head


class TinyModel(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, linear_weight, linear_bias):
        super().__init__(PretrainedConfig())
        self.loss_type = "ForCausalLM"
        self.lm_head = torch.nn.Linear(*reversed(linear_weight.shape), device="meta")
        # As torch.func.functional_call does, since these need not be leaves.
        self.lm_head._parameters.update(weight=linear_weight, bias=linear_bias)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, hidden, labels, touch, wrapper, **options):
        seen = []

        def head_and_loss():
            seen.append(touch(self.lm_head(hidden)))
            return (F.cross_entropy(seen[-1], labels, **options),)

        return *wrapper(head_and_loss), seen[0]


class StoredModel(PreTrainedModel):
    """The pickles of earlier releases name this class and its module."""

    config_class = PretrainedConfig

    def __init__(self):
        super().__init__(PretrainedConfig())
        self.loss_type = "ForCausalLM"
        self.lm_head = torch.nn.Linear(4, 5, bias=False)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, hidden, labels):
        logits = self.lm_head(hidden)
        return CausalLMOutput(loss=self.loss_function(logits, labels, vocab_size=5), logits=logits)


def run_model(fused, touch, wrapper, input, linear_weight, linear_bias, target, **options):
    """The loss, and the logits or None."""
    model = TinyModel(linear_weight, linear_bias).train()
    model = fuse_head(model) if fused else model
    return model(input, labels=target, touch=touch, wrapper=wrapper, **options)
