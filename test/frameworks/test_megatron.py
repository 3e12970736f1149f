"""Megatron-Core's GPT model with our output processor, beside its own loss."""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import flashloss
from comparison import noting
from flashloss.integrations.megatron import output_processor
from frameworks import assert_same_step, gradients_of, require_framework
from ranks import run_on_ranks

require_framework("megatron")

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ops.loss.backends import select_cross_entropy
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

CLASSES, BATCH, LENGTH = 96, 3, 8


def norm(config, hidden_size, eps):
    """Megatron's own needs Transformer Engine for sequence parallelism."""
    return torch.nn.LayerNorm(hidden_size, eps)


def gpt(device, tied=False, kind=GPTModel, **options):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.3,
        use_cpu_initialization=True,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        **options,
    )
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
    spec = TransformerBlockSubmodules([layer], norm)
    return kind(config, spec, CLASSES, LENGTH, share_embeddings_and_output_weights=tied).to(device)


def with_mtp(config, spec, *arguments, **options):
    layer = mtp.get_mtp_layer_spec_for_backend(spec.layer_specs[0], LocalSpecProvider())
    layer.submodules.enorm = layer.submodules.hnorm = layer.submodules.layer_norm = norm
    mtp.is_inference_column_parallel_linear = lambda _: False  # It needs Transformer Engine.
    block = mtp.MultiTokenPredictionBlockSubmodules([layer])
    return GPTModel(config, spec, *arguments, mtp_block_spec=block, **options)


def batch(device):
    tokens, labels = torch.randint(CLASSES, (2, BATCH, LENGTH), device=device)
    positions = torch.arange(LENGTH, device=device).expand(BATCH, -1)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    return {
        "input_ids": tokens,
        "position_ids": positions,
        "attention_mask": mask,
        "labels": labels,
    }


def compare(model, device, reason=None):
    inputs, weights = batch(device), torch.rand(BATCH, LENGTH, device=device)

    def step(**options):
        losses = model(**inputs, **options)
        (losses * weights).sum().backward()
        return gradients_of(model) | {"losses": losses}

    expected = step()
    flashloss.reset_stats()
    assert_same_step(step(output_processor=output_processor), expected)
    counts = {"fused": 0, "fallbacks": {reason: 1}} if reason else {"fused": 1, "fallbacks": {}}
    assert flashloss.stats()["megatron"] == counts


def layouts(device):
    scalings = [{}, {"use_mup": True, "mup_output_mult": 0.3}]
    splits = [False, True][: dist.get_world_size()]
    for tied, scaling, split in itertools.product([False, True], scalings, splits):
        with noting(f"{tied=} {scaling} sequence_parallel={split}"):
            compare(gpt(device, tied, sequence_parallel=split, **scaling), device)


def multi_token_prediction(device):
    for tied, is_early in itertools.product([False, True], repeat=2):
        options = {"mtp_num_layers": 1, "mtp_loss_early_backward": is_early}
        compare(gpt(device, tied, with_mtp, **options), device)


def megatrons_other_cross_entropies_are_served(device):
    for choice in [(True, "native"), (True, "te")]:
        model, inputs = gpt(device), batch(device)
        expected = {"losses": model(**inputs)}
        model.vocab_parallel_cross_entropy = select_cross_entropy(*choice)
        flashloss.reset_stats()
        assert_same_step({"losses": model(**inputs, output_processor=output_processor)}, expected)
        assert flashloss.stats()["megatron"] == {"fused": 1, "fallbacks": {}}


def negative_labels_count_for_nothing(device):
    model, inputs = gpt(device), batch(device)
    is_kept = torch.rand(BATCH, LENGTH, device=device) < 0.5
    (model(**inputs) * is_kept).sum().backward()
    expected = gradients_of(model)
    inputs["labels"] = inputs["labels"].masked_fill(~is_kept, -100)
    model(**inputs, output_processor=output_processor).sum().backward()
    assert_same_step(gradients_of(model), expected)

    model.output_layer.forward = functools.partial(model.output_layer.forward)
    with pytest.warns(UserWarning, match="a forward of its own"):
        model(**inputs, output_processor=output_processor).sum().backward()
    assert_same_step(gradients_of(model), expected)


def main_gradients_under_ddp(device):
    model, inputs = gpt(device, tied=True), batch(device)
    model = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    pre_hook = mock.Mock(return_value=None)
    model.module.output_layer.register_forward_pre_hook(pre_hook)

    def step(**options):
        model.zero_grad_buffer()
        for _ in range(2):
            model(**inputs, **options).sum().backward()
        return {name: p.main_grad.clone() for name, p in model.named_parameters()}

    expected = step()
    assert_same_step(step(output_processor=output_processor), expected)
    assert pre_hook.call_count == 4

    # Apex's fused accumulation, in another use of the head, would leave this mark on its weight.
    model.config.gradient_accumulation_fusion = True
    weight = model.module.shared_embedding_or_output_weight()
    weight.register_hook(lambda _: setattr(weight, "grad_added_to_main_grad", True))
    assert_same_step(step(output_processor=output_processor), expected)


def pre_hook_may_change_the_arguments(device):
    def normalize(layer, arguments, keywords):
        return arguments, keywords | {"weight": torch.nn.functional.normalize(layer.weight)}

    def input_by_keyword(layer, arguments, keywords):
        return (), {"input_": arguments[0]}

    for hook in (normalize, input_by_keyword):
        model = gpt(device)
        model.output_layer.register_forward_pre_hook(hook, with_kwargs=True)
        compare(model, device)


def patches_of_the_head_are_kept(device):
    kind = tensor_parallel.ColumnParallelLinear
    reason = "the head is a ColumnParallelLinear with a forward of its own"
    model = gpt(device)
    model.other_head = gpt(device).output_layer
    model.other_head.weight.data.mul_(2)
    model.output_layer.forward = model.other_head.forward
    compare(model, device, reason)
    for name in ("forward", "_forward_impl"):
        stock = getattr(kind, name)

        @functools.wraps(stock)
        def halved(*arguments, stock=stock, **keywords):
            output = stock(*arguments, **keywords)
            return (output[0] / 2, output[1]) if isinstance(output, tuple) else output / 2

        with mock.patch.object(kind, name, halved):
            compare(gpt(device), device, reason)


def what_stays_with_megatron(device):
    class Capped(GPTModel):
        def _scale_logits(self, logits):
            return 2 * (logits / 2).tanh()

    class Padded(GPTModel):
        def _scale_logits(self, logits):
            return logits.index_fill(-1, torch.arange(logits.shape[-1], device=device)[40:], -9.0)

    class Learned(GPTModel):
        def _scale_logits(self, logits):
            return logits * self.decoder.final_layernorm.weight[0]

    class Squared(GPTModel):
        def compute_language_model_loss(self, labels, logits):
            return super().compute_language_model_loss(labels, logits).square()

    smoothed, hooked = gpt(device), gpt(device)

    @functools.wraps(smoothed.vocab_parallel_cross_entropy)
    def with_smoothing(logits, labels, group, **unused):
        return tensor_parallel.vocab_parallel_cross_entropy(logits, labels, 0.1, group)

    smoothed.vocab_parallel_cross_entropy = with_smoothing
    hooked.output_layer.register_forward_hook(lambda layer, input, output: (output[0] * 2, None))
    invariant, under_fsdp = gpt(device), gpt(device, kind=with_mtp, mtp_num_layers=1)
    # Built with these, the models would need Transformer Engine and Apex.
    invariant.config.batch_invariant_mode = under_fsdp.config.gradient_accumulation_fusion = True
    under_fsdp.output_layer.weight.__fsdp_param__ = True
    scaling, warned = "the model scales its logits in a way of its own", set()
    for model, reason in [
        (gpt(device, kind=Capped), scaling),
        (gpt(device, kind=Padded), scaling),
        (gpt(device, kind=Learned), scaling),
        (gpt(device, kind=Squared), "the model has a loss of its own"),
        (smoothed, "the model has a cross entropy of its own"),
        (invariant, "batch_invariant_mode is on"),
        (under_fsdp, "Megatron-FSDP would drop our gradient beside that of multi-token prediction"),
        (hooked, "a hook waits for the head's output or its gradient"),
    ]:
        with (
            contextlib.nullcontext()
            if reason in warned
            else pytest.warns(UserWarning, match=reason)
        ):
            compare(model, device, reason)
        warned.add(reason)
    with mock.patch.object(LanguageModule, "_scale_logits", Capped._scale_logits):
        compare(gpt(device), device, scaling)
    model, inputs = gpt(device, kind=Squared), batch(device)
    inputs["labels"][:, :3] = -100  # whose meaning is for the model's own loss to decide
    losses = model(**inputs, output_processor=output_processor)
    assert_same_step({"losses": losses}, {"losses": model(**inputs)})
    with pytest.raises(ValueError, match="needs labels"):
        hooked(**batch(device) | {"labels": None}, output_processor=output_processor)


def run_checks(device):
    parallel_state.initialize_model_parallel(dist.get_world_size())
    if device == "cpu":  # Megatron asks CUDA where to put its buffers, and how to seed dropout.
        torch.cuda.current_device = lambda: "cpu"
        tensor_parallel.get_cuda_rng_tracker().fork = lambda *name: contextlib.nullcontext()
    else:
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    for check in (
        layouts,
        multi_token_prediction,
        megatrons_other_cross_entropies_are_served,
        negative_labels_count_for_nothing,
        main_gradients_under_ddp,
        pre_hook_may_change_the_arguments,
        patches_of_the_head_are_kept,
        what_stays_with_megatron,
    ):
        with noting(f"{check.__name__} on rank {dist.get_rank()}"):
            check(device)


@pytest.mark.parametrize("ranks", [1, 2])
def test_beside_megatrons_loss(ranks, device, tmp_path):
    run_on_ranks(run_checks, ranks, "gloo", device, tmp_path)
