"""ms-swift's own training, with and without the switch."""

from types import SimpleNamespace

import pytest

from frameworks import compare_runs, logs_of, require_framework, saved_model, saved_rows

require_framework("ms-swift")

from swift import RLHFArguments, SftArguments, rlhf_main, sft_main
from swift.rewards import ORM, orms


class MadeUpReward(ORM):
    def __call__(self, completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]


orms["made_up"] = MadeUpReward
GRPO = {"rlhf_type": "grpo", "reward_funcs": ["made_up"], "num_generations": 2}
GRPO |= {"max_completion_length": 24, "temperature": 0.8, "log_entropy": True}


@pytest.mark.parametrize(
    "options",
    [{}, {"enable_dft_loss": True}, {"rlhf_type": "dpo"}, GRPO],
    ids=["SFT", "DFT", "DPO", "GRPO"],
)
def test_training_matches_stock(options, device, tmp_path, monkeypatch):
    def row(index, text):
        turns = [{"role": role, "content": text()} for role in ("user", "assistant")]
        return {"messages": turns} | (
            {"rejected_response": text()} if options.get("rlhf_type") == "dpo" else {}
        )

    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    settings = {
        "model": saved_model(tmp_path),
        "model_type": "llama",
        "template": "default",
        "check_model": False,
        "dataset": [saved_rows(tmp_path / "rows.jsonl", row)],
        "tuner_type": "full",
        "torch_dtype": "float32",
        "bf16": False,
        "fp16": False,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "dataloader_num_workers": 0,
        "max_steps": 2,
        "logging_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "use_cpu": device == "cpu",
        "save_strategy": "no",
        "report_to": ["none"],
        "output_dir": str(tmp_path / "output"),
    }
    main, arguments = (
        (rlhf_main, RLHFArguments) if "rlhf_type" in options else (sft_main, SftArguments)
    )
    compare_runs(lambda: logs_of(SimpleNamespace(**main(arguments(**settings | options)))))
