"""The overridden aten ops, called directly and through their out= overloads."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import flashloss
from reference import POINTWISE_LOSSES
from stock import (
    FLOAT_DTYPES,
    LOSSES,
    PLAIN_LOSSES,
    assert_agree,
    assert_raises_like_stock,
    assert_served_like_stock,
    exact,
    fused_calls,
    served,
    switched_off,
    upstream_for,
)

pytestmark = pytest.mark.usefixtures("override")

NONE, MEAN, SUM = range(3)
# Each op's loss and the name of its out= overload.
OPS = {
    "nll_loss_forward": ("nll", "output"),
    "nll_loss_backward": ("nll", "grad_input"),
    "nll_loss2d_forward": ("nll2d", "output"),
    "nll_loss2d_backward": ("nll2d", "grad_input"),
    "binary_cross_entropy": ("bce", "out"),
    "binary_cross_entropy_backward": ("bce", "grad_input"),
    "binary_cross_entropy_with_logits": ("bce_with_logits", "out"),
    "soft_margin_loss": ("soft_margin", "out"),
    "soft_margin_loss_backward": ("soft_margin", "grad_input"),
} | {
    loss.forward_op: (name, "out")
    for name, loss in PLAIN_LOSSES.items()
    if "out" in getattr(torch.ops.aten, loss.forward_op).overloads()
}
every_op = pytest.mark.parametrize("name", OPS)
every_reduction = pytest.mark.parametrize("reduction", [NONE, MEAN, SUM])


def functional(name):
    return getattr(torch.ops.aten, name).default


def arguments(name, device, reduction, dtype=torch.float32, shape=None):
    """Valid arguments by their names, in the schema's order."""
    loss = LOSSES[OPS[name][0]]
    input, target = loss.arguments(device, dtype, shape)
    # Sums of these are exact in every dtype, so total_weight is too.
    weight = (torch.randint(1, 5, (input.size(min(1, input.dim() - 1)),)) / 2).to(device, dtype)
    values = {
        "self": input.detach(),
        "target": target,
        "weight": weight,
        "pos_weight": weight + 1,
        "reduction": reduction,
        "ignore_index": 1,
        "grad_output": upstream_for(weight.new_empty(target.shape if reduction == NONE else ())),
    }
    if name in POINTWISE_LOSSES:
        values |= next(iter(POINTWISE_LOSSES[name].options), {})
    if loss.targets == "indices":
        values["total_weight"] = (weight[target] * (target != 1)).sum()
    return {argument.name: values[argument.name] for argument in functional(name)._schema.arguments}


def call_into(name, args, outputs):
    op = getattr(getattr(torch.ops.aten, name), OPS[name][1])
    names = [argument.name for argument in op._schema.arguments if argument.is_out]
    return tree_leaves(op(*args, **dict(zip(names, outputs, strict=True))))


def defined_results(name, reduction):
    def call(*args):
        results = tree_leaves(functional(name)(*args))
        # Beside unreduced losses, stock's nll_loss2d leaves total_weight unwritten on CUDA.
        return results[:1] if (name, reduction) == ("nll_loss2d_forward", NONE) else results

    return call


def test_every_overridden_op_is_listed():
    composites = {"cross_entropy_loss", *(loss.forward_op for loss in PLAIN_LOSSES.values())}
    log_softmax = {"_log_softmax", "_log_softmax_backward_data"}
    routes = {"torch.compile", "fuse_head", "transformers", "trl", "linear_cross_entropy"}
    routes |= {"loss_parallel", "megatron", "torchtitan"}
    assert set(flashloss.stats()) == {*OPS, *composites, *log_softmax, *routes}


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@every_op
def test_functional(device, name, dtype):
    for reduction in (NONE, MEAN, SUM):
        args = arguments(name, device, reduction, dtype).values()
        assert_served_like_stock(defined_results(name, reduction), *args)
        assert fused_calls() == {name: 1}


@every_reduction
@pytest.mark.parametrize("shape", [(11,), (0, 11), (1, 11)], ids=str)
@pytest.mark.parametrize("name", ["nll_loss_forward", "nll_loss_backward"])
def test_total_weight_of_few_samples(device, name, shape, reduction):
    args = arguments(name, device, reduction, shape=shape)
    args["target"].fill_(3)
    if "total_weight" in args:
        args["total_weight"] = args["weight"][args["target"]].sum()
    assert_served_like_stock(functional(name), *args.values())


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("name", ["nll_loss_backward", "nll_loss2d_backward"])
def test_nll_backward_divides_by_the_total_weight_it_is_given(device, name, dtype):
    # DTensor passes one rank's samples with the total of all ranks.
    args = arguments(name, device, MEAN, dtype)
    args["total_weight"] *= 4
    assert_served_like_stock(functional(name), *args.values())


def empty(like):
    return like.new_empty(0)


def fitting(like):
    return torch.full_like(like, torch.nan)


def transposed(like):
    order = list(reversed(range(like.dim())))
    return like.new_full(like.shape[::-1], torch.nan).permute(order)


@every_reduction
@pytest.mark.parametrize("make_output", [empty, fitting, transposed])
@every_op
def test_out_is_filled_and_returned(device, name, make_output, reduction, capfd):
    args = arguments(name, device, reduction).values()
    expected = tree_leaves(functional(name)(*args))
    outputs = [make_output(result) for result in expected]
    with served(name):
        returned = call_into(name, args, outputs)
    assert "was resized" not in capfd.readouterr().err
    assert all(result is output for result, output in zip(returned, outputs, strict=True))
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    assert_agree(outputs[0], tree_leaves(exact(functional(name), *args))[0])


@pytest.mark.parametrize("reduction", [NONE, MEAN])
@every_op
def test_out_writes_nothing_around_a_strided_output(device, name, reduction):
    args = arguments(name, device, reduction).values()
    expected = tree_leaves(functional(name)(*args))
    buffers = [result.new_full((2, *result.shape, 3), 7) for result in expected]
    with served(name):
        call_into(name, args, [buffer[0, ..., 1] for buffer in buffers])
    for buffer, result in zip(buffers, expected, strict=True):
        untouched = torch.full_like(buffer, 7)
        untouched[0, ..., 1] = result
        assert torch.equal(buffer, untouched)


@pytest.mark.parametrize("reduction", [NONE, MEAN])
@every_op
def test_out_of_another_shape_is_resized_with_a_warning(device, name, reduction, capfd, recwarn):
    args = arguments(name, device, reduction).values()
    expected = tree_leaves(functional(name)(*args))
    outputs = [result.new_zeros(2, 2) for result in expected]
    with served(name):
        call_into(name, args, outputs)
    # torch.ops prints a C++ warning in older releases, and raises Python's in newer ones.
    assert "was resized" in capfd.readouterr().err + "".join(str(w.message) for w in recwarn)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)


@every_op
def test_out_bumps_the_version_of_the_output(device, name):
    args = arguments(name, device, NONE).values()
    outputs = [fitting(result) for result in tree_leaves(functional(name)(*args))]
    with served(name):
        call_into(name, args, outputs)
    assert all(output._version > 0 for output in outputs)


@pytest.mark.parametrize("name", [name for name in OPS if not name.startswith("nll")])
def test_out_may_be_the_input(device, name):
    args = arguments(name, device, NONE)
    expected = exact(functional(name), *args.values())
    with served(name):
        call_into(name, args.values(), [args["self"]])
    assert_agree(args["self"], expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
@every_op
def test_out_of_another_dtype_is_treated_as_in_stock(device, name, dtype):
    args = arguments(name, device, NONE).values()
    results = tree_leaves(functional(name)(*args))

    def outcome():
        try:
            return call_into(name, args, [result.to(dtype) * 0 for result in results])[0]
        except RuntimeError as error:
            return str(error)

    with switched_off():
        expected = outcome()
    if isinstance(expected, str):
        assert outcome() == expected
    else:
        torch.testing.assert_close(outcome(), expected, rtol=1e-5, atol=0)


@every_op
def test_out_refuses_to_drop_a_gradient(device, name):
    args = arguments(name, device, NONE)
    outputs = [fitting(result) for result in tree_leaves(functional(name)(*args.values()))]
    args["self"].requires_grad_()

    def differentiate():
        call_into(name, args.values(), [output.clone() for output in outputs])[0].sum().backward()

    assert_raises_like_stock(differentiate)


def longer(tensor):
    return torch.cat([tensor, tensor])


NLL_OPS = [name for name in OPS if name.startswith("nll")]
BACKWARD_OPS = [name for name in OPS if name.endswith("backward")]
BCE_OPS = ["binary_cross_entropy", "binary_cross_entropy_backward"]
# The ops, the argument that is spoilt, and how.
MISTAKES = {
    "long_target": (OPS, "target", longer),
    "long_weight": ([name for name in OPS if name.startswith(("nll", "binary"))], "weight", longer),
    "long_pos_weight": (["binary_cross_entropy_with_logits"], "pos_weight", longer),
    "long_upstream": (BACKWARD_OPS, "grad_output", longer),
    "integer_input": ([*NLL_OPS, *BCE_OPS], "self", torch.Tensor.long),
    "extra_input_dimension": (NLL_OPS, "self", lambda input: input[..., None]),
    "extra_target_dimension": (NLL_OPS, "target", lambda target: target[..., None]),
    "int32_target": ([*NLL_OPS, *BCE_OPS], "target", torch.Tensor.int),
    "double_target": ([*NLL_OPS, *BCE_OPS], "target", torch.Tensor.double),
    "double_weight": (NLL_OPS, "weight", torch.Tensor.double),
    "double_upstream": (BACKWARD_OPS[:3], "grad_output", torch.Tensor.double),
    "long_total_weight": (BACKWARD_OPS[:2], "total_weight", lambda total: total.repeat(2)),
}


@pytest.mark.parametrize(
    ("name", "mistake"), [(name, key) for key, (names, *_) in MISTAKES.items() for name in names]
)
def test_invalid_arguments_raise_as_in_stock(device, name, mistake):
    _, argument, spoil = MISTAKES[mistake]
    args = arguments(name, device, NONE)
    args[argument] = spoil(args[argument])
    assert_raises_like_stock(functional(name), *args.values())
    assert fused_calls() == {}


@every_op
def test_argument_on_another_device_raises_as_in_stock(cuda, device, name):
    args = arguments(name, device, NONE)
    for argument in args.keys() & {"target", "weight", "pos_weight", "grad_output"}:
        moved = args[argument].to("cpu" if device == cuda else cuda)
        assert_raises_like_stock(functional(name), *(args | {argument: moved}).values())
