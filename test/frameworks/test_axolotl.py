"""axolotl's own training, with and without the plugin's line in its configuration."""

import pytest

from frameworks import compare_runs, logs_of, require_framework, saved_model, saved_rows

require_framework("axolotl")

from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets, load_preference_datasets
from axolotl.integrations.base import PluginManager
from axolotl.train import train
from axolotl.utils.dict import DictDefault

PLUGIN = {"plugins": ["flashloss.integrations.axolotl.FlashlossPlugin"]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    def row(index, text):
        return {name: text() + " " for name in ("text", "prompt", "chosen", "rejected")}

    model, rows = saved_model(tmp_path), saved_rows(tmp_path / "rows.jsonl", row)
    monkeypatch.chdir(tmp_path)

    def run(**options):
        is_dpo = "rl" in options
        kind = "passthrough.default" if is_dpo else "completion"
        settings = {
            "base_model": model,
            "datasets": [{"path": rows, "ds_type": "json", "split": "train", "type": kind}],
            "dataset_num_proc": 1,
            "dataloader_num_workers": 0,
            "sequence_len": 64,
            "micro_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "max_steps": 2,
            "warmup_steps": 0,
            "logging_steps": 1,
            "learning_rate": 0.1,
            "optimizer": "sgd",
            "bf16": False,
            "seed": 0,
            "save_strategy": "no",
            "output_dir": str(tmp_path / "output"),
        }
        PluginManager.get_instance().plugins.pop(PLUGIN["plugins"][0], None)
        cfg = load_cfg(DictDefault(settings | options))
        data = (load_preference_datasets if is_dpo else load_datasets)(cfg=cfg)
        return logs_of(train(cfg, data)[2].state)

    return run


LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
LORA |= {
    f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")
}  # They need a GPU.


@pytest.mark.parametrize("options", [{}, LORA, {"rl": "dpo"}], ids=["SFT", "LoRA", "DPO"])
def test_training_matches_stock(run, options):
    compare_runs(lambda: run(**options), lambda: run(**options, **PLUGIN))


def test_another_fused_loss_is_refused(run):
    with pytest.raises(ValueError, match="chunked_cross_entropy would take the place of our loss"):
        run(chunked_cross_entropy=True, **PLUGIN)
