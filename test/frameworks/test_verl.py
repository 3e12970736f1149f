"""The forward and the log-probabilities of verl's FSDP engine, with and without the switch."""

import pytest
import torch

from frameworks import compare_runs, require_framework, training, without_flash_attention

require_framework("verl")
without_flash_attention()

from tensordict import TensorDict
from verl.utils import tensordict_utils, torch_functional
from verl.workers.config import FSDPEngineConfig
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from language_models import VOCABULARY, make_model


def engine_around(model):
    """Its constructor wants Ray's workers and a GPU, and its forward only these."""
    engine = object.__new__(FSDPEngineWithLMHead)
    engine.module, engine.engine_config = model, FSDPEngineConfig()
    engine.use_ulysses_sp = engine.pad_to_length = False
    engine.compute_entropy_from_logits = torch_functional.entropy_from_logits
    return engine


@pytest.mark.parametrize("has_flash_attn", [True, False], ids=["flash-attn", "torch"])
@pytest.mark.parametrize("temperature, has_entropy", [(1.0, False), (0.8, True)])
def test_log_probabilities_match_stock(
    temperature, has_entropy, has_flash_attn, device, monkeypatch
):
    assert torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE
    monkeypatch.setenv("VERL_DISABLE_FLASH_ATTN_CE", str(int(not has_flash_attn)))

    def loss_of(model):
        def jagged(row):
            rows = [row(length).to(device) for length in (15, 19, 17)]
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)

        tokens = jagged(lambda length: torch.randint(VOCABULARY, (length,)))
        batch = TensorDict({"input_ids": tokens, "position_ids": jagged(torch.arange)}, 3)
        tensordict_utils.assign_non_tensor(
            batch, temperature=temperature, calculate_entropy=has_entropy
        )
        engine = engine_around(model)
        inputs, others = engine.prepare_model_inputs(batch)
        results = engine.prepare_model_outputs(model(**inputs), others, batch, None)
        assert len(results) == 1 + has_entropy
        return sum(each.values() @ torch.rand(51).to(device) for each in results.values())

    compare_runs(
        training(make_model("llama", device), loss_of), reader=None if has_flash_attn else "unbind"
    )
