"""The forward and backward of transformers' `Trainer(bf16=True)`, with no change to the program."""

import gc
import math
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import flashloss

from .base import Contender, Expected, Function, Step
from .hugging_face import next_tokens
from .model import TiedModel
from .tensors import IGNORE_INDEX, class_indices, seeded

# Beside the sizes of `TiedModel`: the attention's heads, their size, and the ratio of the MLP's.
_SHAPES = {"qwen3": (16, 8, 128, 3.0), "gemma3_text": (4, 1, 256, 3.2)}

# The contenders take turns on one model, so that each total of memory holds it once.
_trainers: "weakref.WeakValueDictionary[TrainerStep, Any]" = weakref.WeakValueDictionary()


@contextmanager
def _switched_on() -> Iterator[None]:
    """As under `FLASHLOSS_ENABLE=all`, for one step."""
    flashloss.integrations.transformers.enable()
    try:
        yield
    finally:
        flashloss.integrations.transformers.disable()


@dataclass(frozen=True)
class TrainerStep(TiedModel):
    model_type: str = "qwen3"
    has_float32_weights: bool = False
    is_lora: bool = False
    """With checkpointing, and a prompt in the first half of each sequence."""
    micro_batches: int = 1

    def describe(self) -> str:
        notes = ["float32 weights"] * self.has_float32_weights
        notes += ["LoRA, checkpointing, half prompt"] * self.is_lora
        notes += [f"{self.micro_batches} micro-batches"] * (self.micro_batches > 1)
        return ", ".join([f"Trainer, {self.model_type}", super().describe(), *notes])

    def contenders(self) -> list[Contender]:
        """Here a contender's function gives the context of each step."""
        flashloss.integrations.transformers.disable()  # FLASHLOSS_ENABLE may have turned it on.
        return [
            Contender("stock", lambda: nullcontext),
            Contender("flashloss switch", lambda: _switched_on, "transformers", may_fall_back=True),
        ]

    def step(self, function: Function, device: torch.device) -> Step:
        trainer, (tokens, labels) = self._trainer(device), self._batch(device)
        parts = zip(tokens.chunk(self.micro_batches), labels.chunk(self.micro_batches), strict=True)
        batches = [{"input_ids": part, "labels": own} for part, own in parts]
        count = (labels[:, 1:] != IGNORE_INDEX).sum()

        def train() -> tuple[Tensor, ...]:
            with function():
                losses = [trainer.training_step(trainer.model, each, count) for each in batches]
            gradient = _backbone(trainer).norm.weight.grad[None]
            trainer.model.zero_grad()
            return torch.stack(losses).sum(), gradient

        return train

    def expected(self, device: torch.device) -> list[Expected]:
        """The head in float64, on the hidden states of the model as it is."""
        trainer, (tokens, labels) = self._trainer(device), self._batch(device)
        with torch.no_grad(), torch.autocast(device.type, self.dtype):
            hidden = _backbone(trainer)(input_ids=tokens).last_hidden_state.flatten(0, 1)
        weight = trainer.model.get_output_embeddings().weight.detach()
        operands = hidden.to(self.dtype), weight.to(self.dtype)
        loss, hidden_gradient, _ = self.exact_head(*operands, tokens, next_tokens(labels))
        return [loss, Expected((hidden_gradient * hidden).sum(0, keepdim=True))]  # a gain of 1

    def _batch(self, device: torch.device) -> tuple[Tensor, Tensor]:
        tokens = class_indices((self.batch, self.sequence), self.vocabulary, seeded(device))
        labels = tokens.clone()
        labels[:, : self.sequence // 2 * self.is_lora] = IGNORE_INDEX
        return tokens, labels

    def _trainer(self, device: torch.device) -> Any:
        from transformers import Trainer, TrainingArguments

        trainer = _trainers.get(self)
        if trainer is None:
            gc.collect()  # An earlier trainer refers to itself, and would count towards the totals.
            with tempfile.TemporaryDirectory() as folder:
                settings = TrainingArguments(
                    folder, bf16=True, report_to="none", use_cpu=device.type == "cpu"
                )
                trainer = _trainers[self] = Trainer(self._model(device), settings)
            # The trainer's loop does these two.
            trainer.model = trainer.accelerator.prepare_model(trainer.model)
            trainer.current_gradient_accumulation_steps = self.micro_batches
            _backbone(trainer).norm.requires_grad_()  # whose gradient is checked
        return trainer

    def _model(self, device: torch.device) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        heads, key_heads, head_size, ratio = _SHAPES[self.model_type]
        heads, key_heads = math.gcd(heads, self.hidden), math.gcd(key_heads, self.hidden)
        config = AutoConfig.for_model(
            self.model_type,
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=round(ratio * self.hidden),
            num_hidden_layers=self.layers,
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
            head_dim=head_size,
            sliding_window=512,
            tie_word_embeddings=True,
            use_cache=False,
        )
        torch.manual_seed(0)
        with device:
            dtype = torch.float32 if self.has_float32_weights else self.dtype
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        if not self.is_lora:
            return model
        from peft import LoraConfig, get_peft_model

        model.gradient_checkpointing_enable({"use_reentrant": False})
        return get_peft_model(model, LoraConfig("CAUSAL_LM", r=16, target_modules="all-linear"))


def _backbone(trainer: Any) -> Any:
    return trainer.model.get_decoder()
