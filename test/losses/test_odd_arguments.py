"""Arguments of an unexpected type, size or layout: accepted, or refused by name."""

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits
from forms import FORMS, SCALES
from problems import every_dtype, head, labels_for, normal

DIRECT = ("direct-ce", "direct-nll", "direct-bce", "direct-bce-logits", "direct-soft-margin")
CLASS_LOSSES = ("direct-ce", "stats", "head", "head-stats")


def call(form, device="cpu", dtype=torch.float32, **changes):
    entry = FORMS[form]
    torch.manual_seed(0)
    tensors = {name: x.to(device) for name, x in entry.draw(6, 11, dtype, "mean").items()}
    return entry.function(ours=True)(**entry.arguments(tensors, "mean") | changes)


@pytest.mark.parametrize("form", [*DIRECT, "stats", "head", "head-stats"])
@pytest.mark.parametrize("value", [None, [1, 2], 3, "labels"], ids=repr)
def test_a_tensor_argument_that_is_no_tensor(form, value):
    for name in FORMS[form].names("sum"):
        if name in ("input", "target", "linear_weight"):
            with pytest.raises(TypeError, match=rf"\b{name}\b"):
                call(form, **{name: value})
        elif value is not None:
            with pytest.raises((TypeError, RuntimeError), match=rf"(argument '|: ){name}\b"):
                call(form, **{name: value})


@pytest.mark.parametrize("name", ["shard", "target"])
def test_a_sharded_argument_that_is_no_tensor(name):
    arguments = {"shard": torch.zeros(2, 3), "target": torch.zeros(2, dtype=torch.int64)}
    with pytest.raises(TypeError, match=name):
        flashloss.distributed.cross_entropy(**arguments | {name: None})


@pytest.mark.parametrize("form", [*CLASS_LOSSES, "direct-nll", "direct-ce-probabilities"])
def test_no_ignore_index_means_the_default(device, form):
    got, expected = call(form, device, ignore_index=None), call(form, device)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_no_ignore_index_in_a_module(device):
    input, linear_weight, target = head(6, 11, torch.float32, device)
    logits = F.linear(input, linear_weight)
    for module, operands in (
        (flashloss.nn.CrossEntropyLoss, [logits]),
        (flashloss.nn.NLLLoss, [logits]),
        (flashloss.nn.LinearCrossEntropyLoss, [input, linear_weight]),
    ):
        assert_same_bits(module(ignore_index=None)(*operands, target), module()(*operands, target))


@pytest.mark.parametrize("form", CLASS_LOSSES)
@pytest.mark.parametrize("name", ["label_smoothing", "softcap", "z_loss"])
def test_a_number_option_that_requires_grad(device, form, name):
    value = torch.tensor(0.25, device=device, requires_grad=True)
    with pytest.raises(TypeError, match=name):
        call(form, device, **{name: value})
    # A constant has always been read as a number.
    got, expected = (call(form, device, **{name: v}) for v in (value.detach(), 0.25))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["label_smoothing", "softcap", "z_loss"])
def test_a_number_option_that_is_a_module_s_parameter(name):
    x = torch.randn(6, 11)
    with pytest.raises(TypeError, match=name):
        parameter = torch.nn.Parameter(torch.tensor(0.25))
        flashloss.nn.CrossEntropyLoss(**{name: parameter})(x, labels_for(x))


@pytest.mark.parametrize("form", CLASS_LOSSES)
@pytest.mark.parametrize("name", SCALES)
def test_a_scale_with_several_elements(device, form, name):
    with pytest.raises(ValueError, match=name):
        call(form, device, **{name: torch.ones(11, device=device, requires_grad=True)})


@pytest.mark.parametrize("form", CLASS_LOSSES)
@pytest.mark.parametrize(
    "options",
    [
        {"logit_scale": 1e39, "softcap": 30.0},
        {"logit_scale": -1e39},
        {"softcap": 1e39},
        {"softcap": 1e-46},
        {"temperature": 1e-39, "softcap": 30.0},
        {"z_loss": 1e39},
        {"logit_scale": 1e30, "temperature": 1e-30},
        {"logit_scale": 1e30, "softcap": 1e-30},
        {"temperature": 1e-30, "softcap": 1e30},
    ],
    ids=str,
)
def test_options_beyond_float32(device, form, options):
    with pytest.raises(ValueError, match="|".join(options)):
        call(form, device, **options)


OVERLAPPING = {
    "windows": lambda memory: memory[:20].unfold(0, 10, 2),
    "windows of classes": lambda memory: memory[:20].unfold(0, 10, 2).T,
    "one shared element": lambda memory: memory.as_strided((4, 10), (9, 1)),
    "interleaved": lambda memory: memory.as_strided((6, 10), (3, 2)),
    "pixels": lambda memory: memory.as_strided((2, 5, 4), (20, 3, 1)),
    "expanded": lambda memory: memory[:10].expand(6, 10),
}


@every_dtype
@pytest.mark.parametrize("view", OVERLAPPING.values(), ids=OVERLAPPING)
def test_no_gradient_is_written_over_logits_that_overlap(device, dtype, view):
    memory = normal(64, dtype, device)
    original, target = memory.clone(), labels_for(view(memory))
    with pytest.raises((RuntimeError, ValueError), match="overlap|single memory location"):
        torch.ops.flashloss.cross_entropy_with_gradient_(view(memory), target)
    assert_same_bits(memory, original)

    logits = view(memory.requires_grad_() * 1)
    gradients = []
    logits.register_hook(gradients.append)
    loss = flashloss.cross_entropy(logits, target, inplace_backward=True)
    del logits
    loss.backward()
    expected = reference.cross_entropy(view(original), target, {"loss": 1})
    assert_all_close({"loss": loss, "grad_input": gradients[0]}, expected)


@pytest.mark.parametrize("name", ["target", "weight", "sample_weight", "grad_output"])
def test_an_argument_that_lies_within_the_overwritten_logits(device, name):
    memory = torch.rand(6, 16, device=device)
    x = memory[:, :10]
    inside = {"target": memory[:, 5:15], "weight": memory[1, :10]}.get(name, memory[:, 3])
    arguments = {"target": labels_for(x), "reduction": "none", name: inside}
    upstream = {"loss": arguments.get("grad_output", 1)}
    others = {key: value for key, value in arguments.items() if key != "grad_output"}
    expected = reference.cross_entropy(x, upstream=upstream, **others)
    loss = torch.ops.flashloss.cross_entropy_with_gradient_(x, **arguments)
    assert_all_close({"loss": loss, "grad_input": x}, expected)
