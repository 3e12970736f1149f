"""Runs of a real `Trainer`, with stock's head and with the one that the switch fuses."""

import contextlib
import copy
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import flashloss
from flashloss._fusion.eager import head_forward
from flashloss.integrations import transformers as switch
from language_models import VOCABULARY, assert_agree, gradients, transformers

accelerate = pytest.importorskip("accelerate")


@contextlib.contextmanager
def switched_on():
    """For any number of logits. The tokens must still outnumber the hidden size."""
    flashloss.reset_stats()
    switch.enable()
    try:
        with mock.patch.object(head_forward, "FEWEST_AUTOMATIC_LOGITS", 0):
            yield
    finally:
        switch.disable()


def make_rows(count=16, length=20):
    tokens = torch.randint(1, VOCABULARY - 1, (count, length))
    labels = tokens.clone()
    labels[::2, :7] = -100
    return [{"input_ids": row, "labels": own} for row, own in zip(tokens, labels, strict=True)]


def own_loss(outputs, labels, num_items_in_batch=None):
    logits, labels = outputs.logits[:, :-1].float(), labels[:, 1:]
    picked = F.log_softmax(logits, -1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * picked.exp().detach() * (labels != -100)).sum() / num_items_in_batch


class Run(NamedTuple):
    trainer: object
    logged: torch.Tensor
    """The loss and the norm of the gradient of each step, and the loss of an evaluation."""
    gradients: list


def train(model, rows, device, folder, trainer_options=None, **settings):
    steps = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found = (each for each in gradients(model) if each is not None)
            steps.extend(getattr(each, "_local_tensor", each).clone() for each in found)

    defaults = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": device == "cpu",
    }
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    arguments = transformers.TrainingArguments(folder, **defaults | settings)
    options = {"train_dataset": rows, "eval_dataset": rows, "callbacks": [Recorder]}
    trainer = transformers.Trainer(model, arguments, **options | (trainer_options or {}))
    trainer.train()
    logged = [e[name] for e in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]
    metrics = trainer.evaluate()
    logged += [metrics["eval_loss"], metrics.get("eval_score", 1.0)]
    return Run(trainer, torch.tensor(logged), steps)


def compare_runs(model, rows, *arguments, **settings):
    """Checks the switch's run against stock's, and returns the head's counters."""
    stock = train(copy.deepcopy(model), rows, *arguments, **settings)
    with switched_on():
        ours = train(model, rows, *arguments, **settings)
    dtype = torch.bfloat16 if settings.get("bf16") else torch.float32
    assert_agree(ours.logged.split(1), stock.logged.split(1), dtype)
    if stock.gradients:  # DeepSpeed keeps its own.
        assert_agree(ours.gradients, stock.gradients, dtype)
    return flashloss.stats()["fuse_head"]
