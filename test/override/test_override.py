"""The override's switch and counters."""

import threading

import pytest
import torch
import torch.nn.functional as F

import flashloss
import overridden
from overridden import CROSS_ENTROPY
from stock import (
    LOSSES,
    fallbacks,
    fused_calls,
    switched_off,
)

loss = overridden.loss  # a fixture


def is_fused(device):
    flashloss.reset_stats()
    F.cross_entropy(*CROSS_ENTROPY.arguments(device))
    return fused_calls() == {"cross_entropy_loss": 1}


# ---- The switch


def test_enable_and_disable(device):
    flashloss.disable()
    assert not flashloss.is_enabled(device) and not is_fused(device)
    flashloss.enable(device)
    flashloss.enable(device)
    assert flashloss.is_enabled(device) and is_fused(device)
    flashloss.disable()
    assert not flashloss.is_enabled(device) and not is_fused(device)


def test_cpu_is_opt_in():
    flashloss.disable()
    flashloss.enable()
    assert flashloss.is_enabled() and flashloss.is_enabled("cuda")
    assert not flashloss.is_enabled("cpu") and not is_fused("cpu")


def test_devices_are_disabled_singly_or_together():
    flashloss.enable("cpu")
    flashloss.enable("cuda")
    flashloss.disable("cuda")
    assert is_fused("cpu") and not flashloss.is_enabled("cuda")
    flashloss.enable("cuda")
    flashloss.disable()
    assert not flashloss.is_enabled("cpu") and not flashloss.is_enabled("cuda")


def test_unknown_device_is_named():
    with pytest.raises((ValueError, RuntimeError), match="mps"):
        flashloss.enable("mps")


def test_context_managers_nest(device):
    flashloss.disable()
    with flashloss.enabled(device):
        with flashloss.enabled(device):
            assert is_fused(device)
        assert is_fused(device)
    assert not is_fused(device)


@pytest.mark.parametrize("before", [False, True])
def test_context_manager_restores_the_switch_after_an_exception(device, before):
    (flashloss.enable if before else flashloss.disable)(device)
    with pytest.raises(KeyError), flashloss.enabled(device):
        flashloss.disable(device) if before else None
        raise KeyError
    assert flashloss.is_enabled(device) == is_fused(device) == before


def test_switch_and_counters_are_process_wide(device, override):
    thread = threading.Thread(target=F.cross_entropy, args=CROSS_ENTROPY.arguments(device))
    thread.start()
    thread.join()
    assert fused_calls() == {"cross_entropy_loss": 1}


# ---- The counters


def test_each_call_is_counted_once(device, loss):
    input, target = loss.arguments(device)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            loss.function(input, target)
    assert fused_calls() == {loss.forward_op: 3} and fallbacks() == {}
    flashloss.reset_stats()
    assert all(count == {"fused": 0, "fallbacks": {}} for count in flashloss.stats().values())


@pytest.mark.parametrize("name", ["nll", "nll2d", "bce", "soft_margin"])
def test_backward_ops_are_counted(device, override, name):
    loss = LOSSES[name]
    with switched_off():  # so that the node is stock's
        value = loss.function(*loss.arguments(device))
    value.backward()
    assert fused_calls() == {loss.forward_op.removesuffix("_forward") + "_backward": 1}


def test_switched_off_nothing_is_counted(device, loss):
    with switched_off():
        loss.function(*loss.arguments(device)).backward()
    assert fused_calls() == fallbacks() == {}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["cross_entropy", "bce_with_logits"])
def test_fallback_is_counted_once_with_its_reason(device, override, name, mode):
    loss = LOSSES[name]
    input, target = loss.arguments(device)
    for _ in range(2):
        with pytest.raises(RuntimeError), mode():
            loss.function(input, target, input.new_ones(2))
    ((reason, count),) = fallbacks()[loss.forward_op].items()
    assert reason and count == 2 and fused_calls() == {}


def test_direct_calls_are_not_counted(device, override):
    for loss in LOSSES.values():
        getattr(flashloss, loss.function.__name__)(*loss.arguments(device)).backward()
    assert fused_calls() == fallbacks() == {}
