"""torchtitan's training engine with our loss, beside its own chunked one."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import flashloss
from comparison import noting
from frameworks import assert_same_step, gradients_of, require_framework
from ranks import run_on_ranks

require_framework("torchtitan")
if torch.__version__ < "2.15":
    pytest.skip("torchtitan needs a newer torch, such as 2.16", allow_module_level=True)

from language_models import assert_agree

TOKENS, CLASSES = 32, 2048


def use_the_cpu():
    """torchtitan expects an accelerator, and FlexAttention has no backward on a CPU."""
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", torch.cpu

    from torchtitan import training_engine
    from torchtitan.models.common.attention.attention import FlexInnerAttention

    def attention(q, k, v, scale, enable_gqa, **unused):
        options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
        return F.scaled_dot_product_attention(q, k, v, **options), None

    FlexInnerAttention._compiled_flex_attn = attention
    training_engine.build_device_memory_monitor = mock.Mock()


def step(loss, folder, change_model=None, dtype="float32", **degrees):
    """The loss and the gradients of two microbatches."""
    from torchtitan.components.data.types import TokenizedTrainingMicrobatch
    from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
    from torchtitan.config.configs import DebugConfig, TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3.flavors import build_model_config
    from torchtitan.training_engine import TrainingEngine

    _clear_sharding_prop_cache()  # which would hand this engine the meshes of the last
    parallelism = ParallelismConfig(**degrees)
    model = build_model_config(
        "debugmodel", parallelism=parallelism, seq_len=TOKENS, attn_backend="flex"
    )
    model.layers, model.local_compile_regions = model.layers[:2], []
    if change_model:
        change_model(model)
    training = TrainingConfig(
        num_tokens_per_microbatch_per_dp_rank=TOKENS,
        max_context_length=TOKENS,
        mixed_precision_param=dtype,
        disable_cuda_graphs=True,
    )
    optim = Optim.Config(
        optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")])
    )
    config = TrainingEngine.Config(
        loss=loss,
        optim=optim,
        training=training,
        parallelism=parallelism,
        debug=DebugConfig(seed=0),
    )
    engine = TrainingEngine(config, model_config=model, max_num_documents=None, output_dir=folder)
    engine.initialize(hf_assets_path=folder)
    for module in engine.model_parts[0].modules():
        if dtype == "bfloat16":  # A CPU has no product of 16-bit matrices into float32.
            module.inplace_wgrad_accum = False
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # which is all that gloo has

    draw = torch.Generator().manual_seed(
        dist.get_rank() if degrees.get("data_parallel_shard_degree") == 2 else 0
    )

    def microbatch():
        input, labels = torch.randint(CLASSES, (2, TOKENS), generator=draw)
        labels[::5] = -100
        counts = (labels >= 0).sum(), torch.tensor([TOKENS])
        return TokenizedTrainingMicrobatch(
            input=input,
            labels=labels,
            positions=torch.arange(TOKENS),
            padding_mask=input < 0,
            loss_token_counts=counts[0],
            routing_token_counts=counts[1],
        )

    result = engine.forward_backward(
        microbatch_groups=[[microbatch()], [microbatch()]],
        global_loss_token_counts=50,
        global_routing_token_counts=torch.tensor([2 * TOKENS]),
    )
    gradients = gradients_of(engine.model_parts[0])
    return {name: value.full_tensor() for name, value in gradients.items()} | {"loss": result.loss}


def compare(reason=None, **options):
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss

    from flashloss.integrations.torchtitan import FusedHeadLoss

    inner, folder = CrossEntropyLoss.Config(global_vocab_size=CLASSES), os.environ["OUTPUT"]
    with noting(f"{options} on rank {dist.get_rank()}"):
        expected = step(ChunkedLossWrapper.Config(loss_fn=inner), folder, **options)
        flashloss.reset_stats()
        got = step(FusedHeadLoss.Config(loss_fn=inner), folder, **options)
        if options.get("dtype") == "bfloat16":
            assert_agree([*got.values()], [*expected.values()], torch.bfloat16)
        else:
            assert_same_step(got, expected)
        counts = {"fused": 0, "fallbacks": {reason: 2}} if reason else {"fused": 2, "fallbacks": {}}
        assert flashloss.stats()["torchtitan"] == counts, flashloss.stats()["torchtitan"]


def tie(model):
    model.enable_weight_tying = True


def cap(model):
    from torchtitan.models.muse_glimmer.model import SoftCappedLinear

    kept = ("in_features", "out_features", "param_init", "sharding_config")
    options = {name: getattr(model.lm_head, name) for name in kept}
    model.lm_head = SoftCappedLinear.Config(output_soft_cap_temp=2.0, **options)


def sum_in_the_head(model):
    """The head, and not the last norm, sums the hidden states' gradient over the ranks."""
    model.lm_head.sharding_config.in_src_shardings = {
        "input": model.norm.sharding_config.out_src_shardings
    }
    model.norm.sharding_config.out_dst_shardings = None


def patches_of_the_heads_class_are_kept():
    from torchtitan.models.common.linear import Linear

    reason = "the head has a forward of its own"
    for name in ("forward", "_linear"):
        stock = getattr(Linear, name)

        @functools.wraps(stock)
        def halved(layer, *arguments, stock=stock):
            output = stock(layer, *arguments)
            return output / 2 if layer.out_features == CLASSES else output

        with mock.patch.object(Linear, name, halved), pytest.warns(UserWarning, match=reason):
            compare(reason, tensor_parallel_degree=2)


def run_checks(device):
    os.environ["LOCAL_RANK"] = "0"
    use_the_cpu()
    for change_model in (None, tie):
        compare(change_model=change_model, data_parallel_shard_degree=2)
        for split in (False, True):
            compare(
                change_model=change_model, tensor_parallel_degree=2, enable_sequence_parallel=split
            )
    for degree in ("data_parallel_shard_degree", "tensor_parallel_degree"):
        compare(dtype="bfloat16", **{degree: 2})
    reason = "the head is a SoftCappedLinear, and no single plain Linear"
    with pytest.warns(UserWarning, match=reason):
        compare(reason, change_model=cap, tensor_parallel_degree=2)
    reason = "the head has a sharding of its own"
    with pytest.warns(UserWarning, match=reason):
        options = {"tensor_parallel_degree": 2, "enable_sequence_parallel": False}
        compare(reason, change_model=sum_in_the_head, **options)
    patches_of_the_heads_class_are_kept()


def test_beside_torchtitans_loss(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTPUT", str(tmp_path))
    run_on_ranks(run_checks, 2, "gloo", "cpu", tmp_path)
