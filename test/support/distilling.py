"""Runs distillation and log_softmax forward and backward, and judges them."""

import torch

import flashloss
import reference
from comparison import assert_all_close, assert_close, assert_same_bits, noting, poison
from problems import labels_for, lay_out, normal, uniform
from routes import CALLS_UNTIL_HIT, by_name, differentiate, one_pass
from stock import served, switched_off

BETAS = (0.0, 0.3, 1.0)
LOG_SOFTMAX_OPS = ("_log_softmax", "_log_softmax_backward_data")


def every_option(logits):
    """All that changes the loss of logits whose classes come last, at once."""
    samples, device = logits.shape[:-1], logits.device
    return {
        "temperature": 1.7,
        "logit_scale": 1.5,
        "softcap": 12.0,
        "teacher_logit_scale": 0.8,
        "teacher_softcap": 9.0,
        "target": labels_for(logits, -1),
        "target_weight": 0.4,
        "mask": torch.arange(samples.numel(), device=device).view(samples) % 7 != 3,
        "sample_weight": uniform(samples, logits.dtype, device),
    }


def random_upstream(input, options):
    samples = input.select(options.get("dim", -1), 0).shape
    names = ["loss"] * (options.get("reduction") == "none")
    names += ["divergence", "entropy"] * options.get("return_stats", False)
    return {"loss": 0.75} | {name: normal(samples, torch.float16, input.device) for name in names}


def run(input, teacher, upstream=1.0, **options):
    leaves = {"input": input.detach().requires_grad_()}
    poison(input)
    output = flashloss.distillation_loss(leaves["input"], teacher, **options)
    poison(input)
    return differentiate(output, leaves, upstream)


def check(input, teacher, upstream=None, **options):
    """Compares with the reference, in two passes and in one. Returns the results of two."""
    __tracebackhide__ = True
    upstream = random_upstream(input, options) if upstream is None else by_name(upstream)
    expected = reference.distillation_loss(input, teacher, upstream, **options)
    originals = {"input": input.clone(), "teacher": teacher.clone()}
    described = f"{input.dtype} {teacher.dtype} {tuple(input.shape)} {input.stride()}"
    with noting(f"beta {options.get('beta')}, {described}"):
        with one_pass(False):
            result = run(input, teacher, upstream, **options)
        real = torch.promote_types(torch.promote_types(input.dtype, teacher.dtype), torch.float32)
        assert result["loss"].dtype == real
        assert_all_close(result, expected)
        if options.get("reduction") != "none":
            with one_pass(), noting("one pass"):
                *earlier, hit = (
                    run(input, teacher, upstream, **options) for _ in range(CALLS_UNTIL_HIT)
                )
                assert_all_close(hit, expected)
                for call, each in enumerate(earlier):
                    assert_same_bits(each, hit, f"call {call} beside the hit")
    assert_same_bits({"input": input, "teacher": teacher}, originals, "the logits afterwards")
    return result


def run_linear(
    input, linear_weight, *teacher, upstream=1.0, frozen=(), linear_bias=None, **options
):
    tensors = {"input": input, "linear_weight": linear_weight, "linear_bias": linear_bias}
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in tensors.items()
        if tensor is not None and name not in frozen
    }
    poison(input)
    poison(linear_weight)
    teacher = dict(zip(("teacher_input", "teacher_weight"), teacher, strict=True))
    output = flashloss.linear_distillation_loss(**tensors | leaves | teacher | options)
    return differentiate(output, leaves, upstream)


def check_linear(*tensors, upstream=None, frozen=(), **options):
    __tracebackhide__ = True
    upstream = random_upstream(tensors[0], options) if upstream is None else by_name(upstream)
    result = run_linear(*tensors, upstream=upstream, frozen=frozen, **options)
    assert_all_close(result, reference.linear_distillation_loss(*tensors, upstream, **options))
    return result


def check_log_softmax(input, dim=-1, upstream_layout="contiguous", **options):
    """Under the override, whether or not it would pay there."""
    __tracebackhide__ = True
    torch.ops.flashloss._set_setting("every_log_softmax", 1)
    input = input.detach().requires_grad_()
    with switched_off():
        stock = input.log_softmax(dim, **options)
    upstream = lay_out(normal(stock.shape, stock.dtype, stock.device), upstream_layout)
    with flashloss.enabled(input.device), served(*LOG_SOFTMAX_OPS):
        poison(stock)
        output = input.log_softmax(dim, **options)
        poison(stock)
        (gradient,) = torch.autograd.grad(output, input, upstream)
    assert (output.dtype, output.is_contiguous()) == (stock.dtype, stock.is_contiguous())
    assert_close(output, reference.log_softmax(input, dim), "output")
    assert_close(gradient, reference.log_softmax_backward(upstream, output, dim), "gradient")
