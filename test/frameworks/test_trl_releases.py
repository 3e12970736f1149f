"""The trainers of the earlier releases of TRL that other frameworks hold it to."""

import pytest
import torch

from frameworks import fusing_small_heads, require_framework

require_framework("trl-0.24 trl-1.14 trl-1.15")

from language_models import TOLERANCES
from trl_training import compare_tiny_training, trl

RELEASE = tuple(map(int, trl.__version__.split(".")[:2]))
READS_LOGITS = RELEASE < (1, 15)


def compare(*arguments, **options):
    with fusing_small_heads():  # The switch also wants more tokens than the hidden size.
        compare_tiny_training(*arguments, per_device_train_batch_size=8, **options)


@pytest.mark.filterwarnings("error:.*is not supported by flashloss")
@pytest.mark.parametrize(
    "kind, family, options",
    [
        ("SFT", "phi", {"gradient_accumulation_steps": 2}),
        ("SFT", "gemma2", {"lora": True}),
        ("SFT", "llama", {"loss_type": "dft"}),
        ("DPO", "phi", {"learning_rate": 1.0}),
        ("DPO", "gemma2", {"lora": True, "learning_rate": 1.0}),
        ("GRPO", "llama", {"beta": 0.1, "top_entropy_quantile": 0.5}),
        ("GRPO", "gemma2", {"lora": True}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_trainer_matches_stock(kind, family, options, device, tmp_path):
    has_chunked_sft = kind == "SFT" and RELEASE >= (1, 14) and "loss_type" not in options
    route = "fuse_head" if READS_LOGITS and not has_chunked_sft else "trl"
    compare(kind, family, tmp_path, device, route=route, **options)


@pytest.mark.skipif(not READS_LOGITS, reason="this TRL itself refuses an adapter on the head")
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_lora_on_the_head(kind, device, tmp_path):
    options = {"loss_type": "nll"} if kind == "SFT" else {"learning_rate": 0.1}
    lora = ["q_proj", "lm_head"]
    compare(kind, "llama", tmp_path, device, route="fuse_head", lora=lora, **options)


@pytest.mark.skipif(RELEASE != (1, 14), reason="the others have no such GKD, or defer no logits")
def test_gkd_on_deferred_logits(device, tmp_path):
    compare("GKD", "llama", tmp_path, device, route="fuse_head", lmbda=0.0)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_mixed_precision(kind, device, tmp_path):
    route = "fuse_head" if READS_LOGITS and (kind, RELEASE) != ("SFT", (1, 14)) else "trl"
    options = {"bf16": True, "learning_rate": 0.0, "tolerance": TOLERANCES[torch.bfloat16]}
    compare(kind, "llama", tmp_path, device, route=route, **options)
