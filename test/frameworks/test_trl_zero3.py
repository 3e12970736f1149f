"""TRL's heads under DeepSpeed ZeRO-3, with and without the switch."""

import copy
import os

import torch
import torch.distributed as dist

import flashloss
from flashloss.integrations import trl as switch
from frameworks import assert_same_step, require_framework
from ranks import run_on_ranks

require_framework("deepspeed-trl")

from language_models import make_batch, make_model

CONFIG = {
    "train_micro_batch_size_per_gpu": 3,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
}


def steps(start, is_frozen):
    """The losses and gradients of two steps."""
    import deepspeed
    from deepspeed.utils import safe_get_full_grad
    from trl.trainer.utils import add_fused_lm_head

    model = copy.deepcopy(start)
    model.lm_head.requires_grad_(not is_frozen)
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]

    torch.manual_seed(dist.get_rank())
    results, sizes = {}, []
    for step in range(2):
        output = engine(**make_batch(), fused_lm_head=True)
        sizes.append(model.lm_head.weight.numel())
        # Tokens weigh differently, so the backward needs the weight.
        loss = (output.log_probs.exp() + output.entropy).sum()
        engine.backward(loss)
        gradients = [safe_get_full_grad(parameter).flatten() for parameter in trained.values()]
        results |= {f"loss {step}": loss, f"gradients {step}": torch.cat(gradients)}
        engine.step()
    assert sizes[0] == 0, "ZeRO-3 was to free the head before the backward"
    return results


def run_checks(device):
    os.environ |= {"LOCAL_RANK": "0", "DS_ACCELERATOR": "cpu"}
    import deepspeed
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile first
    deepspeed.init_distributed("gloo")
    biased, tied = make_model("phi"), make_model("gemma2")
    tells_trl = HfDeepSpeedConfig(CONFIG)
    assert tells_trl.is_zero3()
    for start, is_frozen in [(biased, False), (biased, True), (tied, False)]:
        expected = steps(start, is_frozen)
        flashloss.reset_stats()
        switch.enable()
        got = steps(start, is_frozen)
        switch.disable()
        assert flashloss.stats()["trl"] == {"fused": 2, "fallbacks": {}}
        assert_same_step(got, expected)


def test_two_ranks_on_gloo(tmp_path):
    run_on_ranks(run_checks, 2, "gloo", "cpu", tmp_path)
