"""A real `Trainer(bf16=True)` under each switch: stock's losses and gradients, at no higher peak.

accelerate makes a float32 copy of the logits that the model returns. Whatever the loss holds at
that moment adds to the peak.
"""

import copy

import pytest
import torch

import flashloss
from flashloss.integrations import transformers as switch
from language_models import assert_agree, gradients, make_model, transformers
from memory import peak_bytes_on

accelerate = pytest.importorskip("accelerate")

CLASSES = 16384


@pytest.fixture(autouse=True)
def switched_off_afterwards():
    yield
    switch.disable()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def train(model, tokens, device, folder):
    """The losses and gradients of two steps, and the peak of one more."""
    steps = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            steps.extend(gradient.clone() for gradient in gradients(model))

    arguments = transformers.TrainingArguments(
        folder,
        bf16=True,
        per_device_train_batch_size=len(tokens),
        max_steps=2,
        optim="sgd",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=device == "cpu",
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Recorder])
    trainer.train()
    losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history[:2]])
    batch, count = {"input_ids": tokens, "labels": tokens}, tokens[:, 1:].numel()
    peak = peak_bytes_on(device, lambda: trainer.training_step(trainer.model, batch, count))
    return losses, steps, peak


@pytest.mark.parametrize("route", ["cross_entropy_loss", "transformers"])
def test_trainer_in_bfloat16(route, device, tmp_path):
    stock = make_model("llama", device)
    stock.resize_token_embeddings(CLASSES, mean_resizing=False)
    model, tokens = copy.deepcopy(stock), torch.randint(CLASSES, (4, 64))
    stock_losses, stock_gradients, stock_peak = train(stock, tokens, device, tmp_path)

    flashloss.reset_stats()
    if route == "transformers":
        switch.enable()
    else:
        flashloss.enable(device)
    losses, our_gradients, peak = train(model, tokens, device, tmp_path)
    assert flashloss.stats()[route] == {"fused": 4, "fallbacks": {}}
    assert_agree([losses], [stock_losses])
    assert_agree(our_gradients, stock_gradients, torch.bfloat16)
    assert peak <= stock_peak
