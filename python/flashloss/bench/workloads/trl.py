"""A step of TRL's SFTTrainer."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import flashloss

from .base import Contender, Function, Step
from .hugging_face import TrainingStep


def made_up_tokenizer(vocabulary: int) -> Any:
    """A tokenizer that needs no download. But for three special ones, token 7 is the word "w7"."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    words = [*special.values(), *(f"w{token}" for token in range(len(special), vocabulary))]
    tokens = {word: token for token, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(tokens, unk_token=special["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


@contextmanager
def _trls_head() -> Iterator[None]:
    flashloss.integrations.trl.disable()  # FLASHLOSS_ENABLE may have turned it on.
    yield


@contextmanager
def _our_head() -> Iterator[None]:
    """Turns the switch on for one step, so that no other contender finds it on."""
    served = flashloss.stats()["trl"]["fused"]
    flashloss.integrations.trl.enable()
    try:
        yield
    finally:
        flashloss.integrations.trl.disable()
    if flashloss.stats()["trl"]["fused"] == served:
        raise RuntimeError(f"flashloss did not serve TRL: {flashloss.stats()['trl']}")


class SftStep(TrainingStep):
    """The trainer's `training_step`, with the metrics that it logs, and its optimizer's step."""

    def describe(self) -> str:
        return f"TRL's SFTTrainer, {super().describe()}"

    def contenders(self) -> list[Contender]:
        """Here a contender's function gives the context of each step."""
        return [
            Contender("stock", lambda: _trls_head),
            Contender("flashloss trl", lambda: _our_head),
        ]

    def step(self, function: Function, device: torch.device) -> Step:
        model, tokens = self._inputs(device)
        trainer = self._trainer(model, tokens)
        optimizer = trainer.create_optimizer()
        # The trainer's loop sets this, and counts the labels.
        trainer.current_gradient_accumulation_steps = 1
        count = tokens.new_tensor(tokens[:, 1:].numel())

        def train() -> tuple[Tensor, ...]:
            batch = {"input_ids": tokens, "labels": tokens, "attention_mask": tokens >= 0}
            with function():
                loss = trainer.training_step(model, batch, count)
            outputs = loss, model.model.norm.weight.grad[None], model.lm_head.weight.grad
            optimizer.step()
            optimizer.zero_grad()
            return outputs

        return train

    def _trainer(self, model: Any, tokens: Tensor) -> Any:
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        no_telemetry = mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        with tempfile.TemporaryDirectory() as folder, no_telemetry:
            settings = SFTConfig(
                folder,
                bf16=False,  # The model is in bfloat16 already, so it needs no autocast.
                gradient_checkpointing=False,
                learning_rate=1e-5,
                max_length=None,
                dataset_kwargs={"skip_prepare_dataset": True},
                report_to="none",
                use_cpu=tokens.device.type == "cpu",
            )
            return SFTTrainer(
                model,
                args=settings,
                train_dataset=Dataset.from_dict({"input_ids": tokens.tolist()}),
                processing_class=made_up_tokenizer(self.vocabulary),
            )
