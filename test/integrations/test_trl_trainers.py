"""TRL's trainers on our head, against the same trainers as they come.

FLASHLOSS_TEST_PRETRAINED=1 adds a few steps on a model that is downloaded from Hugging Face.
"""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import flashloss
from flashloss._fusion.eager.reasons import NEVER_CALLED
from flashloss.integrations import transformers as transformers_switch
from flashloss.integrations import trl as switch
from language_models import assert_agree, make_batch, make_model, transformers
from ranks import run_on_ranks
from trl_training import compare_tiny_training, compare_training

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_ROWS = [
    ("The capital of France is", " Paris, on the Seine.", " a kind of cheese."),
    ("Two and two make", " four.", " a great many more than five."),
    ("Water freezes when", " it is cooled below zero degrees.", " it boils."),
    ("The sun rises in the", " east every morning.", " cupboard."),
]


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
        ("DPO", "phi", {"padded": True, "learning_rate": 1.0}),
        ("KTO", "llama", {}),
        ("GRPO", "llama", {"beta": 0.1, "top_entropy_quantile": 0.5}),
        ("GRPO", "gemma2", {"lora": True, "gradient_checkpointing": True}),
        ("RLOO", "llama", {}),
        ("Distillation", "gemma2", {"gradient_accumulation_steps": 2}),
        ("Distillation", "phi", {"beta": 0.5, "lora": True}),
        ("Distillation", "llama", {"padded": True}),
        ("GKD", "llama", {"lmbda": 0.0}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_trainer_matches_stock(kind, family, options, device, tmp_path):
    compare_tiny_training(kind, family, tmp_path, device, **options)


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


@pytest.mark.filterwarnings("ignore:fuse_head")
@pytest.mark.parametrize("is_automatic", [False, True])
def test_head_is_reported_as_never_called_only_without_the_switch(is_automatic):
    from trl.trainer.utils import add_fused_lm_head

    model, batch = make_model("phi").train(), make_batch()
    add_fused_lm_head(model)

    def step():
        flashloss.reset_stats()
        loss = model(**batch, fused_lm_head=True).loss
        return [loss], flashloss.stats()["fuse_head"]["fallbacks"]

    try:
        transformers_switch.enable() if is_automatic else flashloss.fuse_head(model)
        expected, without_switch = step()
        switch.enable()
        got, with_switch = step()
    finally:
        switch.disable()
        transformers_switch.disable()
    assert (without_switch, with_switch) == ({NEVER_CALLED.cause: 1}, {})
    assert_agree(got, expected)


def test_head_that_a_device_map_has_offloaded(device):
    from accelerate.hooks import attach_align_device_hook
    from trl.trainer.utils import add_fused_lm_head

    model, batch = make_model("phi", device), make_batch(device)
    model.lm_head.requires_grad_(False)
    attach_align_device_hook(
        model.lm_head, device, offload=True, weights_map=model.lm_head.state_dict()
    )
    add_fused_lm_head(model)

    def step():
        loss = model(**batch, fused_lm_head=True).loss
        return [loss, *torch.autograd.grad(loss, [*model.model.parameters()])]

    expected = step()
    flashloss.reset_stats()
    switch.enable()
    try:
        assert_agree(step(), expected)
    finally:
        switch.disable()
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}
