"""LLaMA-Factory's own training, with and without the switch."""

import json

import pytest

from frameworks import compare_runs, logs_of, require_framework, saved_model, saved_rows

require_framework("llamafactory")

from llamafactory.train.tuner import run_exp
from transformers import TrainerState

COLUMNS = {
    "sft": {"response": "chosen"},
    "dpo": {"chosen": "chosen", "rejected": "rejected"},
    "kto": {"response": "chosen", "kto_tag": "is_good"},
}


@pytest.mark.parametrize(
    "stage, options",
    [("sft", {}), ("sft", {"use_dft_loss": True}), ("dpo", {}), ("kto", {})],
    ids=["SFT", "DFT", "DPO", "KTO"],
)
def test_training_matches_stock(stage, options, device, tmp_path):
    def row(index, text):
        return {"prompt": text(), "chosen": text(), "rejected": text(), "is_good": index % 3 > 0}

    columns = {"prompt": "prompt", "query": None} | COLUMNS[stage]
    rows = saved_rows(tmp_path / "rows.jsonl", row)
    datasets = {"rows": {"file_name": rows, "ranking": stage == "dpo", "columns": columns}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(datasets))
    settings = {
        "model_name_or_path": saved_model(tmp_path),
        "stage": stage,
        "do_train": True,
        "finetuning_type": "full",
        "dataset": "rows",
        "dataset_dir": str(tmp_path),
        "template": "empty",
        "per_device_train_batch_size": 2,
        "max_steps": 2,
        "logging_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "use_cpu": device == "cpu",
        "report_to": "none",
        "output_dir": str(tmp_path / "output"),
        "overwrite_output_dir": True,
    }

    def run():
        run_exp(settings | options)
        return logs_of(TrainerState.load_from_json(tmp_path / "output" / "trainer_state.json"))

    compare_runs(run)
