"""What the transformers switch fuses by itself, what it leaves alone, and what it reports."""

import os
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flashloss
from flashloss._fusion.eager import reasons
from flashloss.integrations import transformers as switch
from language_models import assert_agree, gradients, make_batch, make_model
from training import switched_on

pytestmark = pytest.mark.filterwarnings("error:fuse_head")


def counters():
    return flashloss.stats()["fuse_head"]


def step(model, batch):
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    return output, [output.loss, *(each.clone() for each in gradients(model))]


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "phi"])
def test_logits_have_stocks_values_after_any_change_of_the_weight(kind, device):
    model, batch = make_model(kind, device), make_batch(device, 16)
    theirs, expected = step(model, batch)
    flat = model.lm_head.weight.data.view(-1)
    with switched_on():
        ours, got = step(model, batch)
        with torch.no_grad():
            evaluated = model.eval()(batch["input_ids"])
    assert counters() == {"fused": 1, "fallbacks": {}}
    flat.zero_()
    assert_agree(got, expected)
    assert torch.equal(ours.logits, theirs.logits) and torch.equal(evaluated.logits, theirs.logits)


def test_model_bears_no_trace():
    model = make_model()
    before = pickle.dumps(model)
    with switched_on():
        output = model(**make_batch(length=16))
        assert type(model.lm_head.weight) is torch.nn.Parameter
        assert pickle.dumps(model) == before and type(output.logits) is not torch.Tensor
    assert "__call__" not in vars(type(model).__mro__[2])
    assert type(model(**make_batch(length=16)).logits) is torch.Tensor


def test_small_heads_are_left_alone():
    model = make_model()
    with switched_on():
        assert type(model(**make_batch(length=8)).logits) is torch.Tensor
        assert counters()["fallbacks"] == {reasons.SMALL.cause: 1}
    switch.enable()
    try:
        assert type(model(**make_batch(length=16)).logits) is torch.Tensor
    finally:
        switch.disable()


def test_setting_turns_it_off():
    with switched_on(), flashloss.configure(fuse_heads=False):
        assert type(make_model()(**make_batch(length=16)).logits) is torch.Tensor
    assert counters() == {"fused": 0, "fallbacks": {}}
    assert flashloss.stats()["transformers"]["fused"] == 1


@pytest.mark.parametrize("given", [{"use_cache": False}, {}, {"logits_to_keep": 0}], ids=str)
def test_generation_is_untouched(given):
    model, tokens = make_model().eval(), torch.randint(100, (40, 9))
    options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True} | given
    with switched_on():
        ours = model.generate(tokens, **options)
    assert counters() == {"fused": 0, "fallbacks": {}}
    assert torch.equal(ours, model.generate(tokens, **options))


@pytest.mark.parametrize("period, deferred", [(1, 3), (5, 12)])
def test_it_stops_for_a_program_that_keeps_reading(period, deferred):
    model, batch = make_model(), make_batch(length=16)
    with switched_on():
        for number in range(12):
            logits = step(model, batch)[0].logits
            if number % period == 0:
                logits.max()
        assert counters()["fused"] == deferred
        with torch.no_grad():
            assert type(model(**batch).logits) is not torch.Tensor


def test_checkpoint_around_the_model():
    model, batch = make_model(), make_batch(length=16)
    _, expected = step(model, batch)
    model.zero_grad()
    with switched_on():
        loss = checkpoint(model, **batch, use_reentrant=False).loss
        loss.backward()
    assert_agree([loss, *gradients(model)], expected)
    assert list(counters()["fallbacks"]) == [reasons.CHECKPOINT.cause]


def test_adapters_that_call_forward_directly(monkeypatch):
    peft = pytest.importorskip("peft")
    tuner = peft.tuners.tuners_utils.BaseTuner
    monkeypatch.setattr(tuner, "forward", lambda self, **batch: self.model.forward(**batch))
    model = peft.get_peft_model(make_model(), peft.LoraConfig(task_type="CAUSAL_LM"))
    batch = make_batch(length=16)
    _, expected = step(model, batch)
    with switched_on():
        assert_agree(step(model, batch)[1][:1], expected[:1])
    assert counters() == {"fused": 1, "fallbacks": {}}


def test_device_map(device):
    accelerate = pytest.importorskip("accelerate")
    model, batch = make_model("llama", device), make_batch(device, 16)
    _, expected = step(model, batch)
    accelerate.dispatch_model(
        model, {"model": model.device, "lm_head": model.device}, force_hooks=True
    )
    accelerate.hooks.add_hook_to_module(model.lm_head, accelerate.hooks.AlignDevicesHook(device))
    with switched_on():
        assert_agree(step(model, batch)[1], expected)
    assert counters() == {"fused": 1, "fallbacks": {}}


@pytest.mark.parametrize("whole", ["model", "step", "forward"])
def test_compiled_model_is_left_to_the_compiler(whole):
    def graphs_and_results():
        torch.compiler.reset()
        graphs = []
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        if whole == "forward":
            model.forward = torch.compile(type(model).forward.__get__(model), **options)
        function = {"model": model, "step": lambda **batch: model(**batch)}.get(whole)
        run = model if function is None else torch.compile(function, **options)
        losses = [run(**batch).loss for _ in range(3)]
        return len(graphs), losses

    model, batch = make_model(), make_batch(length=16)
    model.model.layers = model.model.layers[:0]  # They take long to compile.
    count, expected = graphs_and_results()
    with switched_on():
        ours, losses = graphs_and_results()
    assert ours == count and counters() == {"fused": 0, "fallbacks": {}}
    assert_agree(losses, expected)


def test_report_names_each_head_and_the_cure():
    program = """
        import torch, torch.nn.functional as F, flashloss
        fused, read = (flashloss.fuse_head(torch.nn.Linear(4, classes)) for classes in (8, 9))
        hidden, labels = torch.randn(5, 4), torch.arange(5)
        F.cross_entropy(fused(hidden), labels)
        read(hidden).topk(2)
        torch.compile(F.cross_entropy, backend="aot_eager")(torch.randn(5, 8), labels)
    """
    environment = os.environ | {"FLASHLOSS_ENABLE": "cpu", "FLASHLOSS_REPORT": "1"}
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)]
    report = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    cure = reasons.needed_by("topk").cure
    assert textwrap.dedent(f"""\
        fuse_head: 1 served, 1 left to stock
          Linear(4, 8): fused
          Linear(4, 9): not fused
            1: topk needs their values. {cure}
    """) in textwrap.dedent(report[report.index("  fuse_head") :])
    assert "subclass" not in report and "dispatch mode" not in report
