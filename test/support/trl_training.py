"""Runs one of TRL's trainers with and without the switch."""

import copy
import importlib
import random
from unittest import mock

import pytest
import torch

import flashloss
from flashloss._fusion.eager.reasons import NEVER_CALLED
from flashloss.bench.workloads.trl import made_up_tokenizer
from flashloss.integrations import trl as switch
from language_models import VOCABULARY, make_model, transformers

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

STEPS = 2
# Logged values that are measured, or that come from a clock.
UNREPEATABLE = ("time", "second", "flos", "mfu", "memory", "throughput", "perf/")


def made_up_rows():
    draw = random.Random(0)

    def text():
        return "".join(f" w{draw.randrange(3, VOCABULARY)}" for _ in range(draw.randrange(2, 7)))

    return [(text(), text(), text()) for _ in range(8)]


def make_dataset(kind, rows):
    def fields(index, prompt, good, bad):
        if kind == "GKD":
            turns = ("user", prompt), ("assistant", good)
            return {"messages": [{"role": role, "content": text} for role, text in turns]}
        return {"prompt": prompt} | {
            "SFT": {"completion": good},
            "DPO": {"chosen": good, "rejected": bad},
            "KTO": {"completion": (good, bad)[index % 2], "label": index % 2 == 0},
        }.get(kind, {})

    return datasets.Dataset.from_list([fields(index, *row) for index, row in enumerate(rows)])


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def train(kind, start, tokenizer, rows, folder, device, lora=False, **options):
    """The logged metrics and the gradients of each step."""
    model, extras, gradients = copy.deepcopy(start), {}, []
    if kind in ("GRPO", "RLOO"):
        options = {"num_generations": 2, "max_completion_length": 6, "temperature": 0.8} | options
        extras["reward_funcs"] = reward
    if kind in ("Distillation", "GKD"):
        transformers.set_seed(1)
        extras["teacher_model"] = type(model)(copy.deepcopy(model.config))
        options = {"max_new_tokens" if kind == "GKD" else "max_completion_length": 6} | options
    if lora:
        peft = pytest.importorskip("peft")
        targets = ["q_proj"] if lora is True else lora
        extras["peft_config"] = peft.LoraConfig(target_modules=targets, init_lora_weights=False)

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found = [each.grad for each in model.parameters() if each.grad is not None]
            gradients.append(torch.cat([each.flatten() for each in found]))

    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": device == "cpu",
    }
    transformers.set_seed(0)
    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        module = importlib.import_module("trl.experimental.gkd") if kind == "GKD" else trl
        trainer = getattr(module, f"{kind}Trainer")(
            model,
            args=getattr(module, f"{kind}Config")(folder, **settings | options),
            train_dataset=make_dataset(kind, rows),
            processing_class=tokenizer,
            callbacks=[Recorder()],
            **extras,
        )
    trainer.train()
    logs = [
        {name: value for name, value in log.items() if not any(x in name for x in UNREPEATABLE)}
        for log in trainer.state.log_history
    ]
    return logs, gradients


def compare_training(*arguments, tolerance=1e-4, route="trl", **options):
    flashloss.reset_stats()
    stock_logs, stock_gradients = train(*arguments, **options)
    assert flashloss.stats()["trl"]["fused"] == 0
    switch.enable()
    try:
        logs, gradients = train(*arguments, **options)
    finally:
        switch.disable()
    counters = flashloss.stats()[route]
    assert counters["fused"] >= STEPS and counters["fallbacks"] == {}
    assert NEVER_CALLED.cause not in flashloss.stats()["fuse_head"]["fallbacks"]
    has_no_entropy = (arguments[0], trl.__version__[0]) in [("GKD", "1"), ("DPO", "0")]
    assert "loss" in logs[0] and ("entropy" in logs[0] or has_no_entropy)
    assert len(gradients) == STEPS
    for ours, theirs in zip(logs, stock_logs, strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10, nan_ok=True)
    assert any(gradient.any() for gradient in stock_gradients)
    for ours, theirs in zip(gradients, stock_gradients, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


def compare_tiny_training(kind, family, folder, device, padded=False, **options):
    sizes = {"vocab_size": VOCABULARY + 11, "unpadded_vocab_size": VOCABULARY} if padded else {}
    # TRL loads its reference model anew.
    make_model(family, **sizes).save_pretrained(folder / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    tokenizer = made_up_tokenizer(VOCABULARY)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    compare_training(kind, model, tokenizer, made_up_rows(), folder, device, **options)
