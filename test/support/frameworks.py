"""What the tests against other frameworks share. `tools/frameworks.py` installs and runs them."""

import copy
import json
import os
import random
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import flashloss


def require_framework(name):
    """Skips the calling module, unless `tools/frameworks.py` runs it."""
    if not os.environ.get("FLASHLOSS_TEST_FRAMEWORK"):
        pytest.skip(f"run `python -m tools.frameworks {name}`", allow_module_level=True)
    if not torch.cuda.is_available():  # Some of their losses are written in Triton alone.
        os.environ["TRITON_INTERPRET"] = "1"


def without_flash_attention():
    """Lets flash-attn be imported for its cross entropy, though its attention is not compiled."""
    sys.modules["flash_attn_2_cuda"] = ModuleType("flash_attn_2_cuda")
    if not torch.cuda.is_available():  # It selects its logits' GPU.
        torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = lambda *_: None


def fusing_small_heads():
    return mock.patch("flashloss._fusion.eager.head_forward.FEWEST_AUTOMATIC_LOGITS", 0)


def gradients_of(model):
    """Takes them out of the model."""
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad(set_to_none=True)
    assert gradients
    return gradients


def assert_same_step(got, expected):
    """Each is a dictionary of float32 tensors. Each tensor is judged by its own largest value."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        size = float(value.detach().abs().max())
        torch.testing.assert_close(
            got[name],
            value,
            rtol=0,
            atol=1e-5 * size,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def saved_model(folder):
    """The path of a tiny Llama and its tokenizer, whose words are w3, w4 and so on."""
    from flashloss.bench.workloads.trl import made_up_tokenizer
    from language_models import VOCABULARY, make_model

    tokenizer = made_up_tokenizer(VOCABULARY)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    for part in (make_model("llama"), tokenizer):
        part.save_pretrained(folder / "model")
    return str(folder / "model")


def saved_rows(path, row):
    """Writes eight of `row(index, text)` as JSON lines, where `text()` makes up some words."""
    draw = random.Random(0)

    def text():
        return " ".join(f"w{draw.randrange(3, 100)}" for _ in range(draw.randrange(17, 24)))

    path.write_text("\n".join(json.dumps(row(index, text)) for index in range(8)))
    return str(path)


def recorded(train):
    """The gradients at each step of any optimizer, and the numbers that `train` returns."""
    steps = {}

    def record(optimizer, *_):
        found = [p.grad for group in optimizer.param_groups for p in group["params"]]
        steps[f"gradients {len(steps)}"] = torch.cat([g.flatten() for g in found if g is not None])

    with register_optimizer_step_pre_hook(record):
        numbers = train()
    assert steps and all(gradients.any() for gradients in steps.values())
    return steps, numbers


def logs_of(trainer_state):
    """The numbers that a Trainer has logged, but for those that come from a clock or a meter."""
    measured = (
        "time",
        "second",
        "speed",
        "flos",
        "mfu",
        "memory",
        "throughput",
        "per_sec",
        "perf/",
    )
    return {
        (step, name): value
        for step, log in enumerate(trainer_state.log_history)
        for name, value in log.items()
        if isinstance(value, float) and not any(word in name for word in measured)
    }


def compare_runs(stock, ours=None, reader=None):
    """`ours` is by default `stock` under the switches. Only `reader` may need the logits."""
    expected_steps, expected_numbers = recorded(stock)
    flashloss.reset_stats()
    switches = flashloss.integrations.transformers, flashloss.integrations.trl
    try:
        for switch in () if ours else switches:
            switch.enable()
        with fusing_small_heads():
            steps, numbers = recorded(ours or stock)
    finally:
        for switch in switches:
            switch.disable()
    assert_same_step(steps, expected_steps)
    assert numbers and numbers == pytest.approx(expected_numbers, rel=1e-4, abs=1e-5, nan_ok=True)
    counters = flashloss.stats()["fuse_head"]
    others = [reason for reason in counters["fallbacks"] if not reason.startswith(f"{reader} ")]
    assert counters["fused"] >= len(steps) and not others, counters


def training(start, loss_of, prepare=lambda model: None):
    """A function that takes two steps on a copy of a model, and returns the losses."""

    def train():
        torch.manual_seed(0)
        model, losses = copy.deepcopy(start), []
        prepare(model)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            loss = loss_of(model)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return train
