"""A target out of range, or a BCE value outside its domain, fails loudly and is named."""

import re
import subprocess
import sys
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import flashloss
from problems import every_dtype, every_path, head, labels_for, lay_out, normal
from routes import check, check_linear, every_route

BAD_TARGETS = (3, -1, 2**32 + 1)


def naming(*numbers):
    return "(?s)" + "".join(rf"(?=.*(?<![\d-]){number}(?!\d))" for number in numbers)


@pytest.fixture
def module(device, route):
    """The route's functions, in the mode in which CUDA too raises at the call."""
    flashloss.configure(check_targets=device == "cuda")
    if route == "direct":
        return flashloss
    flashloss.enable(device)
    return F


@every_route
@pytest.mark.parametrize("loss", ["cross_entropy", "nll_loss"])
@pytest.mark.parametrize("shape", [(8, 3), (2, 3, 2, 2)], ids=str)
@pytest.mark.parametrize("value", BAD_TARGETS)
def test_bad_target_raises_and_the_device_lives_on(device, module, loss, shape, value):
    x = normal(shape, torch.float32, device)
    target = labels_for(x)
    spoiled = target.clone()
    spoiled.view(-1)[5] = value
    with pytest.raises(IndexError, match=naming(value, 5, 3)):
        getattr(module, loss)(x, spoiled)
    check(loss, x, target)


@every_path
@every_route
def test_bad_target_raises_on_every_path(device, path, module):
    x, target = path.problem(torch.bfloat16, device)
    target[2] = x.shape[1] + 1
    with pytest.raises(IndexError, match=naming(x.shape[1] + 1, 2, x.shape[1])):
        module.cross_entropy(x.requires_grad_(), target)


@pytest.mark.parametrize(("dtype", "value"), [(torch.int32, -1), (torch.uint8, 156)], ids=str)
def test_narrow_target_is_not_mistaken_for_ignore_index(device, dtype, value):
    flashloss.configure(check_targets=True)
    target = torch.tensor([0, value], dtype=dtype, device=device)
    with pytest.raises(IndexError, match=naming(value)):
        flashloss.cross_entropy(torch.zeros(2, 3, device=device), target)


@pytest.mark.parametrize("value", BAD_TARGETS)
def test_bad_target_of_a_head_is_named_by_its_own_row(device, value):
    flashloss.configure(check_targets=device == "cuda")
    input, linear_weight, target = head(20, 3, torch.float32, device)
    spoiled = target.clone()
    spoiled[17] = value
    with pytest.raises(IndexError, match=naming(value, 17, 3)):
        flashloss.linear_cross_entropy(input, linear_weight, spoiled, chunk_size=4)
    check_linear(input, linear_weight, target)


@every_route
@every_dtype
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("argument", ["input", "target"])
@pytest.mark.parametrize("layout", ["contiguous", "strided"])
def test_bce_names_a_value_outside_its_domain(device, module, dtype, argument, layout):
    for value, place in ((1.5, 0), (-0.25, 40), (nan, 76), (inf, 63)):
        tensors = {name: torch.full((77,), 0.5, dtype=dtype) for name in ("input", "target")}
        tensors[argument][place] = value
        with pytest.raises((RuntimeError, ValueError), match=f"{argument}.*{value}"):
            module.binary_cross_entropy(*(lay_out(tensor, layout) for tensor in tensors.values()))


PRELUDE = """
import torch, torch.nn.functional as F, flashloss
flashloss.enable()
def logits(classes):
    return torch.zeros(8, classes, device="cuda", requires_grad=True)
def holding(value, others):
    return torch.tensor([others] * 5 + [value] + [others] * 2, device="cuda")
"""

# One for each kernel that reports.
FATAL_CALLS = {
    "F.cross_entropy(logits(3), holding(3, 0))": "target 3 in row 5 .* 3 classes",
    "flashloss.cross_entropy(logits(1000), holding(-1, 0))": "target -1 in row 5 .* 1000 classes",
    "F.cross_entropy(logits(300000), holding(2**32 + 1, 0))": "4294967297 in row 5 .* 300000 cl",
    "F.nll_loss(logits(3), holding(2**32 + 1, 0))": "target 4294967297 in row 5 .* 3 classes",
    "F.binary_cross_entropy(holding(1.5, 0.5), holding(0.5, 0.5))": r"input .* 1\.5",
    "flashloss.binary_cross_entropy(holding(1., 0.).half(), holding(torch.nan, 0.))": "target.*nan",
}


def test_device_assertions_name_the_fault(cuda):
    """Each ends its CUDA context, so each has a process."""
    processes = {
        call: subprocess.Popen(
            [sys.executable, "-c", f"{PRELUDE}{call}\ntorch.cuda.synchronize()"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for call in FATAL_CALLS
    }
    outputs = {call: process.communicate()[0] for call, process in processes.items()}
    faults = [
        f"{call} exited with {processes[call].returncode}:\n{output[:1500]}"
        for call, output in outputs.items()
        if processes[call].returncode == 0
        or "device-side assert" not in output
        or not re.search(f"flashloss: .*{FATAL_CALLS[call]}", output)
    ]
    assert not faults, "\n".join(faults)
