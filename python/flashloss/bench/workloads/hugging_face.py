"""transformers' causal language-model loss, alone and within a whole training step."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Contender, Expected, Function, Step
from .cross_entropy import exact_cross_entropy
from .model import HEAD_SIZE, TiedModel
from .samplewise import SamplewiseLoss
from .tensors import IGNORE_INDEX, LOGIT_DEVIATION, class_indices, normal, seeded


def next_tokens(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX).flatten()


class CausalLmLoss(SamplewiseLoss):
    """The loss on logits of shape (batch, sequence, vocabulary), with labels not yet shifted."""

    title = "Causal LM loss"

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        logits = normal(self.shape, LOGIT_DEVIATION, self.dtype, generator)
        return logits, class_indices(self.shape[:2], self.shape[2], generator)

    def exact(self, input: Tensor, target: Tensor) -> Tensor:
        return exact_cross_entropy(input.flatten(0, 1), next_tokens(target)).view_as(target)

    def divisor(self) -> int:
        return self.shape[0] * (self.shape[1] - 1)

    def floor_bytes(self) -> int:
        row_bytes = self.shape[2] * self.dtype.itemsize
        return self.divisor() * (row_bytes + torch.int64.itemsize) + self.input_bytes

    def contenders(self) -> list[Contender]:
        return [
            Contender("stock", self._stock),
            Contender("liger", self._liger),
            Contender("flashloss override", self._stock, "cross_entropy_loss"),
            Contender("flashloss causal_lm_loss", self._ours),
        ]

    def _stock(self) -> Function:
        from transformers.loss.loss_utils import ForCausalLMLoss

        return partial(ForCausalLMLoss, vocab_size=self.shape[2])

    def _liger(self) -> Function:
        from liger_kernel.transformers.functional import liger_cross_entropy

        return lambda logits, labels: liger_cross_entropy(
            logits.flatten(0, 1), next_tokens(labels), in_place=True
        )

    def _ours(self) -> Function:
        from flashloss.integrations.transformers import causal_lm_loss

        return partial(causal_lm_loss, vocab_size=self.shape[2])


def _leave_alone(model: Any) -> None:
    pass


def _use_liger_head(model: Any) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model, rope=False, rms_norm=False, swiglu=False)


def _use_causal_lm_loss(model: Any) -> None:
    from flashloss.integrations.transformers import causal_lm_loss

    model.loss_function = causal_lm_loss


def _use_fused_head(model: Any) -> None:
    from flashloss.integrations.transformers import fuse_head

    fuse_head(model)


class TrainingStep(TiedModel):
    """Forward, backward and AdamW on a Llama with random weights and a tied head."""

    def describe(self) -> str:
        return f"Llama, {super().describe()}"

    def contenders(self) -> list[Contender]:
        """Here a contender's function changes the model."""
        return [
            Contender("stock", lambda: _leave_alone),
            Contender("liger", lambda: _use_liger_head),
            Contender("flashloss override", lambda: _leave_alone, "cross_entropy_loss"),
            Contender("flashloss causal_lm_loss", lambda: _use_causal_lm_loss),
            Contender("flashloss fuse_head", lambda: _use_fused_head),
        ]

    def step(self, function: Function, device: torch.device) -> Step:
        model, tokens = self._inputs(device)
        function(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def train() -> tuple[Tensor, ...]:
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            outputs = loss.detach(), model.model.norm.weight.grad[None], model.lm_head.weight.grad
            optimizer.step()
            optimizer.zero_grad()
            return outputs

        return train

    def expected(self, device: torch.device) -> list[Expected]:
        """The head in float64, on the hidden states of the model as it is."""
        model, tokens = self._inputs(device)
        with torch.no_grad():
            hidden = model.model(input_ids=tokens).last_hidden_state.flatten(0, 1)
        loss, hidden_gradient, weight_gradient = self.exact_head(
            hidden, model.lm_head.weight.detach(), tokens, next_tokens(tokens)
        )
        norm_gradient = (hidden_gradient * hidden).sum(0, keepdim=True)  # its weight starts as 1
        return [loss, Expected(norm_gradient), weight_gradient]

    def _inputs(self, device: torch.device) -> tuple[Any, Tensor]:
        from transformers import AutoConfig, AutoModelForCausalLM

        heads = max(self.hidden // HEAD_SIZE, 1)
        config = AutoConfig.for_model(
            "llama",
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=4 * self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=heads,
            num_key_value_heads=max(heads // 4, 1),
            head_dim=HEAD_SIZE,
            max_position_embeddings=self.sequence,
            tie_word_embeddings=True,
            use_cache=False,
        )
        torch.manual_seed(0)
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        tokens = class_indices((self.batch, self.sequence), self.vocabulary, seeded(device))
        return model.train(), tokens
