"""TRL's trainers on our head, against the same trainers as they come.

FLASHLOSS_TEST_PRETRAINED=1 adds a few steps on a model that is downloaded from Hugging Face.
"""

import copy
import importlib
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import flashloss
from flashloss.bench.workloads.trl import made_up_tokenizer
from flashloss.integrations import trl as switch
from language_models import VOCABULARY, assert_agree, make_batch, make_model, transformers
from ranks import run_on_ranks

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 2
# Logged values that are measured, or that come from a clock.
UNREPEATABLE = ("time", "second", "flos", "mfu", "memory", "throughput", "perf/")


def made_up_rows():
    draw = random.Random(0)

    def text():
        return "".join(f" w{draw.randrange(3, VOCABULARY)}" for _ in range(draw.randrange(2, 7)))

    return [(text(), text(), text()) for _ in range(8)]


REAL_ROWS = [
    ("The capital of France is", " Paris, on the Seine.", " a kind of cheese."),
    ("Two and two make", " four.", " a great many more than five."),
    ("Water freezes when", " it is cooled below zero degrees.", " it boils."),
    ("The sun rises in the", " east every morning.", " cupboard."),
]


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
        extras["peft_config"] = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)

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


def compare_training(*arguments, tolerance=1e-4, **options):
    flashloss.reset_stats()
    stock_logs, stock_gradients = train(*arguments, **options)
    assert flashloss.stats()["trl"]["fused"] == 0
    switch.enable()
    try:
        logs, gradients = train(*arguments, **options)
    finally:
        switch.disable()
    counters = flashloss.stats()["trl"]
    assert counters["fused"] >= STEPS and counters["fallbacks"] == {}
    assert {"loss", "entropy"} - set(logs[0]) <= ({"entropy"} if arguments[0] == "GKD" else set())
    assert len(gradients) == STEPS
    for ours, theirs in zip(logs, stock_logs, strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10, nan_ok=True)
    assert any(gradient.any() for gradient in stock_gradients)
    for ours, theirs in zip(gradients, stock_gradients, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(
    "kind, family, options",
    [
        ("SFT", "llama", {"gradient_accumulation_steps": 2}),
        ("SFT", "granite", {"packing": True, "packing_strategy": "wrapped", "max_length": 12}),
        ("SFT", "llama", {"packing": True, "max_length": 24, "lora": True}),
        # The weights make the gradient tiny. After a small step, rounding alone would decide
        # which answer has the greater reward.
        ("DPO", "phi", {"use_weighting": True, "learning_rate": 1.0}),
        ("DPO", "gemma2", {"lora": True}),
        ("KTO", "llama", {}),
        ("GRPO", "llama", {"beta": 0.1, "top_entropy_quantile": 0.5}),
        ("GRPO", "gemma2", {"lora": True, "gradient_checkpointing": True}),
        ("RLOO", "llama", {}),
        ("Distillation", "gemma2", {"gradient_accumulation_steps": 2}),
        ("Distillation", "phi", {"beta": 0.5, "lora": True}),
        ("GKD", "llama", {"lmbda": 0.0}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_trainer_matches_stock(kind, family, options, device, tmp_path):
    make_model(family).save_pretrained(tmp_path / "model")  # TRL loads its reference model anew.
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = made_up_tokenizer(VOCABULARY)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    compare_training(kind, model, tokenizer, made_up_rows(), tmp_path, device, **options)


@pytest.mark.skipif(
    os.environ.get("FLASHLOSS_TEST_PRETRAINED") != "1", reason="needs FLASHLOSS_TEST_PRETRAINED=1"
)
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_pretrained_model_matches_stock(kind, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    compare_training(kind, model, tokenizer, REAL_ROWS, tmp_path, "cpu", tolerance=1e-3)


def compare_sharded(device):
    from trl.trainer.utils import add_fused_lm_head

    torch.manual_seed(dist.get_rank())
    batch, mesh = make_batch(device), DeviceMesh.from_group(dist.group.WORLD, device)

    def step(units, reshard):
        torch.manual_seed(0)
        model = make_model("phi", device)
        add_fused_lm_head(model, outputs=("log_probs", "entropy"))
        for unit in units:
            fully_shard(model.get_submodule(unit), mesh=mesh, reshard_after_forward=reshard)
        output = model(**batch, fused_lm_head=True)
        output.loss.backward()
        gradients = [each.grad.to_local() for each in model.parameters()]
        return [output.loss, output.entropy, *gradients]

    for units, reshard in [([""], False), ([""], True), (["lm_head", ""], True)]:
        expected = step(units, reshard)
        flashloss.reset_stats()
        switch.enable()
        got = step(units, reshard)
        switch.disable()
        assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}
        assert_agree(got, expected)


def test_fsdp2(device, tmp_path):
    world_size, backend = (2, "gloo") if device == "cpu" else (1, "nccl")
    run_on_ranks(compare_sharded, world_size, backend, device, tmp_path)
