"""The judge is judged: by autograd on easy input, and by planted faults. Hard input is in the
cases, which compare both flashloss and the reference with numbers worked out on paper."""

import pytest
import torch
import torch.nn.functional as F

import reference
from comparison import assert_all_close, assert_close, assert_same_bits
from forms import stock_focal_loss
from problems import (
    all_options,
    every_reduction,
    labels_for,
    normal,
    picks_for,
    probabilities_for,
    random_head,
    uniform,
)


def assert_matches_autograd(expected, outputs, upstream, **leaves):
    gradients = torch.autograd.grad(
        [outputs[name] for name in upstream], [*leaves.values()], [*upstream.values()]
    )
    got = outputs | dict(zip((f"grad_{name}" for name in leaves), gradients, strict=True))
    for name, tensor in got.items():
        torch.testing.assert_close(expected[name].value, tensor, rtol=1e-9, atol=1e-12)


@every_reduction
@pytest.mark.parametrize(
    "case", ["labels", "probabilities", "nll", "bce", "with_logits", "soft_margin"]
)
def test_reference_agrees_with_stock_on_easy_input(case, reduction):
    x = normal((6, 5, 4), torch.float64, "cpu").requires_grad_()
    y = probabilities_for(x).requires_grad_()
    weight, row = uniform(5, x.dtype, "cpu"), uniform(4, x.dtype, "cpu")
    smoothed = {"weight": weight, "label_smoothing": 0.2}
    loss, x, y, options = {
        "labels": ("cross_entropy", x, labels_for(x), smoothed),
        "probabilities": ("cross_entropy", x, y, smoothed),
        "nll": ("nll_loss", x, labels_for(x), {"weight": weight}),
        "bce": ("binary_cross_entropy", x.sigmoid(), y, {"weight": row}),
        "with_logits": ("binary_cross_entropy_with_logits", x, y, {"pos_weight": row}),
        "soft_margin": ("soft_margin_loss", x, y.detach(), {}),
    }[case]
    output = getattr(F, loss)(x, y, reduction=reduction, **options)
    upstream = {"loss": torch.randn_like(output)}
    expected = getattr(reference, loss)(x, y, upstream, reduction=reduction, **options)
    leaves = {"input": x, "target": y} if y.requires_grad else {"input": x}
    assert_matches_autograd(expected, {"loss": output}, upstream, **leaves)


@every_reduction
@pytest.mark.parametrize(
    "loss", ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "sigmoid_focal_loss"]
)
def test_reference_agrees_with_stock_on_options_and_divisors(loss, reduction):
    entry = reference.POINTWISE_LOSSES[loss]
    x, y = (tensor.requires_grad_() for tensor in entry.problem((6, 5), torch.float64, "cpu"))
    weights = [{name: uniform(x.shape, x.dtype, "cpu")} for name in entry.weights]
    variants = [{"reduction": reduction} | each for each in ({}, *entry.options, *weights)]
    for options in variants + [{"reduction": "batchmean"}] * (loss == "kl_div"):
        output = getattr(F, loss, stock_focal_loss)(x, y, **options)
        upstream = {"loss": torch.randn_like(output)}
        expected = getattr(reference, loss)(x, y, upstream, **options)
        assert_matches_autograd(expected, {"loss": output}, upstream, input=x, target=y)


def test_reference_agrees_with_the_definition_of_every_option():
    hidden, matrix, bias = (
        normal(shape, torch.float64, "cpu", 1).requires_grad_() for shape in ((9, 4), (6, 4), 6)
    )
    x = F.linear(hidden, matrix, bias)
    target, options = labels_for(x), all_options(x)
    kept = target != -100
    z = 12 * torch.tanh(x * 1.5 / 12) / 0.8
    losses = F.cross_entropy(z, target, options["weight"], reduction="none", label_smoothing=0.1)
    losses = (losses + 0.01 * z.logsumexp(1).square() * kept) * options["sample_weight"]
    outputs = {
        "loss": losses.sum() / 3.5,
        "logprob": -F.cross_entropy(z, target, reduction="none"),
        "lse": z.logsumexp(1) * kept,
        "entropy": -(z.softmax(1) * z.log_softmax(1)).sum(1) * kept,
    }
    upstream = {name: torch.randn_like(output) for name, output in outputs.items()}
    expected = reference.linear_cross_entropy(
        hidden, matrix, target, upstream, bias, normalizer=3.5, return_stats=True, **options
    )
    leaves = {"input": hidden, "linear_weight": matrix, "linear_bias": bias}
    assert_matches_autograd(expected, outputs, upstream, **leaves)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_reference_agrees_with_the_definition_of_picks_and_learned_scales(softcap):
    hidden, matrix, scale, temperature = (
        uniform(shape, torch.float64, "cpu").requires_grad_() for shape in ((9, 4), (6, 4), (), ())
    )
    index, z = picks_for((9,), 6, 3, "cpu"), F.linear(hidden, matrix) * scale
    z = (softcap * torch.tanh(z / softcap) if softcap else z) / temperature
    outputs = {"loss": z.log_softmax(1).gather(1, index.clamp(min=0)) * (index >= 0)}
    upstream = {"loss": torch.randn_like(outputs["loss"])}
    scales = {"logit_scale": scale, "temperature": temperature}
    expected = reference.linear_log_probs(
        hidden, matrix, index, upstream, softcap=softcap, **scales
    )
    leaves = {"input": hidden, "linear_weight": matrix} | scales
    assert_matches_autograd(expected, outputs, upstream, **leaves)


def test_rounded_logits_are_caught_where_they_were_to_stay_float32():
    hidden, matrix, target = random_head(9, 100, torch.bfloat16, "cpu", 16)
    loss = F.cross_entropy(F.linear(hidden, matrix).float(), target, reduction="none")
    arguments = hidden, matrix, target, {}
    assert_close(loss, reference.linear_cross_entropy(*arguments, reduction="none")["loss"])
    tight = reference.linear_cross_entropy(*arguments, reduction="none", logits_dtype=torch.float32)
    with pytest.raises(AssertionError, match="7 of 9 wrong"):
        assert_close(loss, tight["loss"])


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [(torch.bfloat16, 1.02), (torch.float32, 1 + 2e-5), (torch.float64, 1 + 1e-12)],
)
def test_a_small_fault_in_a_tiny_gradient_is_caught(dtype, factor):
    x = normal((4, 1000), dtype, "cpu")
    expected = reference.cross_entropy(x, labels_for(x), {"loss": 1.0})
    gradient = expected["grad_input"].value
    assert_all_close({"grad_input": gradient.to(dtype)}, expected)
    for fault in (factor, 0, torch.nan, torch.inf):
        spoiled = gradient.clone()
        spoiled[2, 7] *= fault
        with pytest.raises(AssertionError, match=r"1 of 4000 wrong.*\n.*\(2, 7\)"):
            assert_close(spoiled.to(dtype), expected["grad_input"])
        with pytest.raises(AssertionError, match=r"\(2, 7\)"):
            assert_same_bits(spoiled.to(dtype), gradient.to(dtype))
