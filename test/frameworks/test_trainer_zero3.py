"""A real `Trainer` under DeepSpeed ZeRO-3, on two gloo ranks."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

import flashloss
from comparison import noting
from frameworks import require_framework
from language_models import assert_agree, make_model, transformers
from ranks import run_on_ranks
from training import make_rows, own_loss, switched_on, train

require_framework("deepspeed")

ZERO_3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


@contextlib.contextmanager
def recording_gradients():
    """This rank's part of them, at each step of the optimizer that DeepSpeed wraps."""
    found = []

    def record(optimizer, *_):
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        found.extend(each.grad.clone() for each in parameters if each.grad is not None)

    with register_optimizer_step_pre_hook(record):
        yield found
    assert found


def compare_trainers(folder):
    def run(kind, adapter, **settings):
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        torch.manual_seed(0)
        model = make_model(kind)
        if adapter:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **adapter))
        with recording_gradients() as gradients:
            logged = train(model, make_rows(32), "cpu", folder, deepspeed=ZERO_3, **settings).logged
        return [*logged.split(1), *gradients]

    outside = {"trainer_options": {"compute_loss_func": own_loss}}
    on_the_head = {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}
    for *model, settings in [
        ("phi", None, {}),
        ("gemma2", None, outside),
        ("llama", on_the_head, outside),
    ]:
        with noting(f"{model}, {settings}"):
            expected = run(*model, **settings)
            with switched_on():
                assert_agree(run(*model, **settings), expected)
            assert flashloss.stats()["fuse_head"] == {"fused": 8, "fallbacks": {}}


def compare_backward_of_the_loss():
    """The engine then divides by the steps of an accumulation in a hook on the logits."""
    import deepspeed

    def run():
        torch.manual_seed(0)
        model, rows = make_model(), make_rows(4)
        config = ZERO_3 | {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.0,
        }
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        tokens = torch.stack([row["input_ids"] for row in rows])
        with recording_gradients() as gradients:
            for _ in range(2):
                own_loss(engine(tokens), tokens, 40).backward()
                engine.step()
        return gradients

    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    expected = run()
    with switched_on():
        assert_agree(run(), expected)
    assert flashloss.stats()["fuse_head"]["fused"] == 2


def compare(device):
    rank = str(dist.get_rank())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    compare_trainers(os.environ["TRAINER_FOLDER"])
    compare_backward_of_the_loss()


def test_zero_3(tmp_path, monkeypatch):
    settings = {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (settings | {"TRAINER_FOLDER": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    run_on_ranks(compare, 2, "gloo", "cpu", tmp_path)
