"""The Python layer: that modules and functions hand on every argument, and the switches."""

import copy
import inspect
import os
import pickle
import subprocess
import sys

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits
from problems import all_options, labels_for, normal, picks_for, uniform
from routes import differentiate

MODULES = {
    "cross_entropy": flashloss.nn.CrossEntropyLoss,
    "linear_cross_entropy": flashloss.nn.LinearCrossEntropyLoss,
    "log_probs": flashloss.nn.LogProbs,
    "linear_log_probs": flashloss.nn.LinearLogProbs,
    "nll_loss": flashloss.nn.NLLLoss,
    "binary_cross_entropy": flashloss.nn.BCELoss,
    "binary_cross_entropy_with_logits": flashloss.nn.BCEWithLogitsLoss,
    "soft_margin_loss": flashloss.nn.SoftMarginLoss,
    "mse_loss": flashloss.nn.MSELoss,
    "l1_loss": flashloss.nn.L1Loss,
    "smooth_l1_loss": flashloss.nn.SmoothL1Loss,
    "huber_loss": flashloss.nn.HuberLoss,
    "kl_div": flashloss.nn.KLDivLoss,
    "sigmoid_focal_loss": flashloss.nn.SigmoidFocalLoss,
}
every_loss = pytest.mark.parametrize("loss", MODULES)


def problem(loss, device, rows=6):
    """The tensors of a call, and keywords that differ from their defaults."""
    logits = normal((rows, 11), torch.float32, device)
    labels, probabilities = labels_for(logits, ignore_index=3), logits.flip(0).sigmoid()
    weighted = {"weight": uniform(11, torch.float32, device), "reduction": "sum"}
    every = all_options(logits) | {"ignore_index": 3, "normalizer": 7, "return_stats": True}
    head = normal((11, 11), torch.float32, device, spread=0.3)
    scaling = {name: every[name] for name in ("logit_scale", "softcap", "temperature")}
    chunks = {"linear_bias": head[0].clone(), "chunk_size": 4, "max_saved_bytes": 0}
    chunks["logits_dtype"] = torch.float32
    picks = picks_for((rows,), 11, 3, device)
    pair = logits, logits.flip(1).sigmoid()
    return {
        "log_probs": ((logits.T, picks), scaling | {"dim": 0}),
        "linear_log_probs": ((logits, head, picks), scaling | chunks),
        "cross_entropy": ((logits.T, labels), every | {"dim": 0, "inplace_backward": True}),
        "linear_cross_entropy": ((logits, head, labels), every | chunks),
        "nll_loss": ((logits, labels), weighted | {"ignore_index": 3}),
        "binary_cross_entropy": ((logits.sigmoid(), probabilities), weighted),
        "binary_cross_entropy_with_logits": (
            (logits, probabilities),
            weighted | {"pos_weight": uniform(11, torch.float32, device)},
        ),
        "soft_margin_loss": ((logits, logits.flip(0).sign()), {"reduction": "sum"}),
        "mse_loss": (pair, {"weight": probabilities}),
        "l1_loss": (pair, {"weight": probabilities, "reduction": "sum"}),
        "smooth_l1_loss": (pair, {"beta": 0.3, "reduction": "sum"}),
        "huber_loss": (pair, {"weight": probabilities, "delta": 0.3, "reduction": "sum"}),
        "kl_div": (pair, {"log_target": True, "reduction": "batchmean"}),
        "sigmoid_focal_loss": (pair, {"alpha": 0.6, "gamma": 1.5, "reduction": "sum"}),
    }[loss]


def parameters_of(function):
    parameters = inspect.signature(function).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name != "self"}


def build(loss, keywords):
    """The module, and the keywords that are left for its forward."""
    fixed = {name: keywords[name] for name in parameters_of(MODULES[loss]) if name in keywords}
    return MODULES[loss](**fixed), {k: v for k, v in keywords.items() if k not in fixed}


def run(function, tensors, keywords):
    input = tensors[0].detach().requires_grad_()
    return differentiate(function(input, *tensors[1:], **keywords), {"input": input}, 0.75)


@every_loss
def test_function_and_module_take_the_operators_arguments(loss):
    function, module = parameters_of(getattr(flashloss, loss)), MODULES[loss]
    assert parameters_of(module) | parameters_of(module.forward) == function
    function.pop("return_stats", None)
    if "logit_scale" in function:  # the operator takes a tensor under another name than a number
        function |= {"learned_scale": None, "learned_temperature": None}
    assert function == {
        argument.name: argument.default_value
        if argument.has_default_value()
        else inspect.Parameter.empty
        for argument in getattr(torch.ops.flashloss, loss).default._schema.arguments
    }


@every_loss
def test_function_and_module_match_the_reference(loss, device):
    tensors, keywords = problem(loss, device)
    meaningful = {name: value for name, value in keywords.items() if name != "inplace_backward"}
    expected = getattr(reference, loss)(*tensors, {"loss": 0.75}, **meaningful)
    assert_all_close(run(getattr(flashloss, loss), tensors, keywords), expected)
    module, rest = build(loss, keywords)
    assert_all_close(run(module, tensors, rest), expected)


def test_module_hands_on_partial_lse(device):
    logits = normal((4, 6), torch.float32, device)
    target, loss = labels_for(logits, ignore_index=None), flashloss.nn.CrossEntropyLoss()
    raised = logits.view(4, 2, 3).logsumexp(-1) + 1
    torch.testing.assert_close(loss(logits, target, partial_lse=raised), loss(logits, target) + 1)


@every_loss
def test_module_compiles_to_one_graph_for_all_sizes(loss):
    torch.compiler.reset()
    module, _ = build(loss, problem(loss, "cpu")[1])
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in [(6, "default"), (9, "fail_on_recompile")]:
        tensors, keywords = problem(loss, "cpu", rows)
        _, rest = build(loss, keywords)
        with torch.compiler.set_stance(stance):
            result = run(compiled, tensors, rest)
        torch.testing.assert_close(result, run(module, tensors, rest))


@every_loss
def test_module_survives_copying_and_keeps_its_weights_as_buffers(loss):
    tensors, keywords = problem(loss, "cpu")
    module, rest = build(loss, keywords)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same_bits(run(twin, tensors, rest), run(module, tensors, rest))
    buffers = module.double().state_dict()
    assert buffers.keys() == (keywords.keys() - rest.keys()) & {"weight", "pos_weight"}
    assert all(buffer.dtype == torch.float64 for buffer in buffers.values())


def test_options_are_attributes():
    module, logits = flashloss.nn.CrossEntropyLoss(), torch.zeros(3, 2)
    module.reduction = "none"
    assert module(logits, labels_for(logits)).shape == (3,)
    assert "reduction='none'" in repr(module)


def test_number_as_normalizer_can_be_captured(cuda):
    logits = normal((6, 11), torch.float32, cuda)
    target = labels_for(logits)
    expected = flashloss.cross_entropy(logits, target, normalizer=2.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = flashloss.cross_entropy(logits, target, normalizer=2.5)
    graph.replay()
    assert_same_bits(loss, expected)


def test_switch_takes_any_spelling_of_a_device():
    flashloss.enable(torch.device("cuda", 1))
    flashloss.enable("cpu")
    flashloss.disable(torch.device("cpu"))
    assert flashloss.is_enabled("cuda:0") and not flashloss.is_enabled("cpu")
    flashloss.enable("cpu")
    flashloss.disable()
    assert not flashloss.is_enabled() and not flashloss.is_enabled("cpu")
    with pytest.raises(ValueError, match="'cuda' or 'cpu', not 'mps'"):
        flashloss.enable("mps")


def test_enabled_restores_the_switch_after_an_error():
    flashloss.disable()
    with pytest.raises(KeyError), flashloss.enabled("cpu"):
        with flashloss.enabled("cpu"):
            pass
        assert flashloss.is_enabled("cpu")
        raise KeyError
    assert not flashloss.is_enabled("cpu")


def switches():
    names = "one_pass_gradient", "check_targets", "skip_ignored_tokens"
    return [flashloss.settings()[name] for name in names]


def test_configure_acts_at_once_and_restores_only_what_it_changed():
    flashloss.configure(one_pass_gradient=False, check_targets=False, skip_ignored_tokens=True)
    with flashloss.configure(check_targets=True):
        assert switches() == [False, True, True]
        flashloss.configure(skip_ignored_tokens=False)
    assert not any(switches())
    with pytest.raises(TypeError, match="check_targets"):
        flashloss.configure(one_pass_gradient=True, check_targets="yes")
    assert not any(switches())


def test_import_reads_the_environment_and_stays_light():
    script = """
import importlib, os, sys
import flashloss

flashloss.nn.NLLLoss, flashloss.distributed.cross_entropy
flashloss.integrations.transformers.fuse_head
print(*flashloss.settings().values())
print(sys.modules.keys() & {"transformers", "torch.distributed.tensor", "torch._dynamo"})
os.environ["FLASHLOSS_CHECK_TARGETS"] = "maybe"
importlib.reload(flashloss._runtime.settings)
"""
    variables = {"FLASHLOSS_ONE_PASS_GRADIENT": "0", "FLASHLOSS_CHECK_TARGETS": "1"}
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert process.stdout.splitlines() == ["False True True True True None False", "set()"], (
        process.stderr
    )
    assert "FLASHLOSS_CHECK_TARGETS is 'maybe', but must be 0 or 1" in process.stderr
