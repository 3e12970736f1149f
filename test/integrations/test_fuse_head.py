"""fuse_head with the ways in which a model is called, copied, wrapped and changed."""

import copy
import gc
import inspect
import pickle
import runpy
import types
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flashloss
from flashloss._torch import eager
from flashloss.integrations.transformers import fuse_head
from language_models import (
    VOCABULARY,
    assert_fused,
    assert_unfused,
    compare_step,
    fused_copy,
    make_batch,
    make_model,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("error:fuse_head")


def assert_same_logits(deferred, expected):
    flashloss.reset_stats()
    with pytest.warns(UserWarning, match="equal needs their values"):
        assert torch.equal(deferred, expected)


def test_accelerates_mixed_precision_stays_fused():
    operations = pytest.importorskip("accelerate.utils")
    stock = make_model()
    model = fused_copy(stock)
    model.forward = operations.convert_outputs_to_fp32(model.forward)
    assert_fused(model, stock, make_batch(), dtype=torch.bfloat16, autocast=True)


def test_other_calls_get_logits(device):
    stock, batch = make_model("gemma2", device), make_batch(device)
    model, tokens = fused_copy(stock), batch["input_ids"]
    expected = stock(tokens).logits
    assert_fused(model, stock, batch)
    assert_same_logits(model(tokens).logits, expected)
    with torch.no_grad():
        assert torch.equal(model(**batch).logits, stock(**batch).logits)
    ours, theirs = compare_step(model.eval(), stock.eval(), batch)
    assert torch.equal(ours.logits, theirs.logits)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), stock.generate(tokens, **options))


def test_a_torch_that_has_moved_a_private_name_gets_real_logits(monkeypatch):
    assert not eager.moved
    monkeypatch.delattr(torch._C, "_swap_tensor_impl")
    monkeypatch.setattr(eager, "moved", runpy.run_path(eager.__file__)["moved"])
    stock = make_model()
    assert_unfused(fused_copy(stock), stock, make_batch(), f"torch {torch.__version__} has moved")


def test_outputs_keep_their_positions():
    stock, batch = make_model(), make_batch() | {"output_hidden_states": True}
    model = fused_copy(stock)
    for return_dict in (True, False):
        ours, theirs = compare_step(model, stock, batch | {"return_dict": return_dict})
        assert ours[1] is None and len(ours) == len(theirs)
        assert torch.equal(ours[2][-1], theirs[2][-1])


def test_frozen_head_and_gradient_checkpointing():
    stock = make_model()
    stock.lm_head.requires_grad_(False)
    model, batch = fused_copy(stock), make_batch()
    assert_fused(model, stock, batch)
    assert_fused(model, stock, batch, run=partial(checkpoint, model, use_reentrant=False))


def test_copies_are_fused_and_checkpoints_are_plain(tmp_path):
    stock, batch = make_model("gpt2"), make_batch()
    model = fuse_head(fused_copy(stock))  # twice is once
    assert_fused(model, stock, batch)
    model.save_pretrained(tmp_path)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    torch.nn.init.zeros_(model.lm_head.weight)
    for twin in twins:
        assert_fused(twin, stock, batch)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(stock)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_data_parallel_replica_uses_its_own_head():
    stock, batch = make_model(), make_batch()
    replica = fused_copy(stock)._replicate_for_data_parallel()
    replica.lm_head = replica.lm_head._replicate_for_data_parallel()
    replica.lm_head.weight = 2 * stock.lm_head.weight
    replica.lm_head.bias = None
    tokens = batch["input_ids"]
    assert_same_logits(replica(tokens).logits, 2 * stock(tokens).logits)
    assert replica(**batch).logits is None


def test_head_may_be_replaced_afterwards():
    stock = make_model()
    model = fused_copy(stock)
    stock.lm_head = torch.nn.Linear(32, VOCABULARY)
    model.lm_head = copy.deepcopy(stock.lm_head)
    assert_fused(model, stock, make_batch())


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_interrupted_step_leaves_nothing_behind(error):
    def interrupt(*_):
        raise error

    stock, batch = make_model(), make_batch()
    model = fused_copy(stock)
    with model.model.register_forward_hook(interrupt), pytest.raises(error):
        model(**batch)
    assert type(model.lm_head(torch.randn(2, 32))) is torch.Tensor
    assert_fused(model, stock, batch)


def test_heads_with_arithmetic_of_their_own_are_right_unfused():
    class Doubling(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*arguments, **keywords or {})
                return 2 * result if function is F.linear else result

    stock, batch = make_model(), make_batch()
    model = fused_copy(stock)
    heads = model.lm_head, stock.lm_head
    for head in heads:
        head.weight = Doubling(head.weight.detach())
    assert_unfused(model, stock, batch, "tensor subclass")
    for head in heads:
        head.forward = partial(lambda weight, input: input @ weight.T, head.weight)
    assert_unfused(model, stock, batch, "does not call F.linear")


def test_hooks_on_the_head_take_effect():
    stock, batch = make_model(), make_batch()
    model = fused_copy(stock)
    heads = model.lm_head, stock.lm_head
    for head in heads:
        head.register_forward_pre_hook(lambda _, arguments: arguments[0] * 2)
    assert_fused(model, stock, batch)
    for register, hook in [
        (torch.nn.Module.register_forward_hook, lambda _, __, output: output.relu()),
        (torch.nn.Module.register_full_backward_hook, lambda _, inputs, __: (inputs[0] * 3,)),
    ]:
        with register(heads[0], hook), register(heads[1], hook):
            assert_unfused(model, stock, batch, "needs their values")


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize("adapted", ["q_proj", "lm_head"])
def test_adapters(adapted, fuse_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        options = {"task_type": "CAUSAL_LM", "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=[adapted], **options))

    base = make_model()
    stock = adapt(copy.deepcopy(base))
    model = adapt(fuse_head(base)) if fuse_first else fuse_head(adapt(base))
    assert_fused(model, stock, make_batch())


def test_model_without_a_head_is_refused():
    for model in (make_model().model, torch.nn.Linear(2, 2)):
        with pytest.raises(ValueError, match="get_output_embeddings"):
            fuse_head(model)
    for other in (None, "gpt2", type(make_model())):
        with pytest.raises(TypeError, match="model must be a Module, not"):
            fuse_head(other)


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize("calls_forward", [False, True])
def test_adapters_with_a_head_to_save(fuse_first, calls_forward, monkeypatch):
    peft = pytest.importorskip("peft")
    if calls_forward:  # as peft did before 0.21
        tuner = peft.tuners.tuners_utils.BaseTuner
        monkeypatch.setattr(tuner, "forward", lambda self, **batch: self.model.forward(**batch))

    def adapt(model):
        torch.manual_seed(1)
        options = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        model = peft.get_peft_model(model, config)
        torch.nn.init.normal_(model.get_output_embeddings().modules_to_save["default"].weight)
        return model

    base = make_model()
    stock = adapt(copy.deepcopy(base))
    model = adapt(fuse_head(base)) if fuse_first else fuse_head(adapt(base))
    assert_fused(model, stock, make_batch())


def test_forward_is_fused_and_keeps_its_signature():
    stock = make_model()
    model = fused_copy(stock)
    assert_fused(model, stock, make_batch(), run=model.forward)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)


def test_forward_may_be_replaced_or_unwrapped_afterwards():
    accelerate = pytest.importorskip("accelerate")
    stock = make_model()
    model = fused_copy(stock)
    # What Accelerator.prepare does for mixed precision, without its process-wide state.
    model._original_forward = model.forward
    wrapped = torch.autocast("cpu", enabled=False)(model.forward.__func__)
    model.forward = types.MethodType(wrapped, model)
    assert_fused(model, stock, make_batch())
    accelerate.utils.extract_model_from_parallel(model, keep_fp32_wrapper=False)
    assert_fused(model, stock, make_batch())


def test_calls_that_miss_the_head_or_read_the_logits_are_counted_and_warn_once():
    def without_the_head(input_ids, labels):
        return (model.model(input_ids)[0].sum(),)

    model, batch = fuse_head(make_model()), make_batch()
    flashloss.reset_stats()
    with pytest.warns(UserWarning, match="fuse_head") as caught:
        for _ in range(2):
            model(batch["input_ids"]).logits.max().backward()
        model.forward = without_the_head
        for _ in range(2):
            model(**batch)
    fallbacks = flashloss.stats()["fuse_head"]["fallbacks"]
    assert len(caught) == 2 and list(fallbacks.values()) == [2, 2]
    assert "max needs" in str(caught[0].message) and "never calls" in str(caught[1].message)


@pytest.mark.parametrize("backward", [False, True])
def test_a_step_and_a_model_are_freed_without_the_collector(backward):
    model, hidden = fuse_head(make_model("gemma2")), []
    model(**make_batch())  # Imports on first use leave cycles of their own.
    model.lm_head.register_forward_pre_hook(
        lambda _, arguments: hidden.append(weakref.ref(arguments[0].untyped_storage()))
    )
    weight = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        loss = model(**make_batch()).loss
        if backward:
            loss.backward()
            assert hidden[0]() is None
        del loss, model
        assert hidden[0]() is None and weight() is None
    finally:
        gc.enable()
