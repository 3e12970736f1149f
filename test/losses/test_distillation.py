"""distillation_loss against float64, on each kernel path and in its hard cases."""

from functools import partial
from math import inf, log, nan

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, assert_value
from distilling import BETAS, check, every_option, run
from problems import (
    DTYPES,
    LAYOUTS,
    PATHS,
    dtype_name,
    every_dtype,
    every_reduction,
    labels_for,
    lay_out,
    learned,
    normal,
    over_paths,
)
from routes import CALLS_UNTIL_HIT, capture, differentiate, one_pass

every_beta = pytest.mark.parametrize("beta", BETAS)

# The kernel is chosen by the bytes of both rows together.
every_path = over_paths(
    {
        name: path._replace(row_bytes=path.row_bytes // 2)
        for name, path in PATHS.items()
        if "loops" not in name
    }
)


def pair(shape, dtype, device, distance=2.0):
    teacher = normal(shape, dtype, device)
    return teacher + normal(shape, dtype, device, distance), teacher


@every_path
@every_dtype
def test_each_path(path, dtype, device):
    input, teacher = path.logits(dtype, device), path.logits(dtype, device)
    for beta in BETAS:
        check(input, teacher, beta=beta, temperature=2.0, mask=labels_for(input) >= 0)
    check(input, teacher, beta=0.3, reduction="none", return_stats=True, **every_option(input))


@every_beta
@every_reduction
@pytest.mark.parametrize("classes", [1, 2, 37, 1500])
def test_each_option_alone(beta, reduction, classes, device):
    input, teacher = pair((9, classes), torch.float32, device)
    options = every_option(input)
    choices = [{name: value} for name, value in options.items() if name != "target_weight"]
    choices += [{"target": options["target"], "target_weight": 0.4}, {"logit_scale": -0.5}]
    choices += [{"return_stats": True}] + [{"normalizer": 3.0}] * (reduction == "mean")
    for choice in choices:
        check(input, teacher, beta=beta, reduction=reduction, **choice)


@every_dtype
@pytest.mark.parametrize("teacher_dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("classes", [45, 4099])
def test_dtypes_may_differ(dtype, teacher_dtype, classes, device):
    input, teacher = pair((5, classes), torch.float64, device)
    check(input.to(dtype), teacher.to(teacher_dtype), beta=0.5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("teacher_layout", ["contiguous", "offset", "transposed", "expanded"])
@pytest.mark.parametrize("dim", [1, -1])
def test_strides_may_differ(layout, teacher_layout, dim, device):
    input, teacher = pair((3, 21, 4, 35), torch.bfloat16, device)
    check(lay_out(input, layout), lay_out(teacher, teacher_layout), dim=dim, beta=1.0)


@pytest.mark.parametrize("shape", [(7,), (0, 7), (2, 1, 2, 2, 2, 2, 5)])
def test_any_number_of_samples(shape, device):
    input, teacher = pair(shape, torch.float32, device)
    check(lay_out(input, "sliced"), teacher, reduction="sum", return_stats=True)


@pytest.mark.parametrize("name", ["divergence", "entropy"])
def test_a_statistic_alone_has_its_gradient(name, device):
    input, teacher = pair((6, 1100), torch.float32, device)
    upstream = {name: normal(6, torch.float32, device)}
    check(input, teacher, upstream, beta=0.3, return_stats=True, normalizer=0.5)


def test_statistics_that_are_only_logged_leave_one_pass(device):
    check(*pair((6, 7000), torch.bfloat16, device), 0.25, return_stats=True)


@every_dtype
@pytest.mark.parametrize("beta, expected", [(0.0, 0.130812), (1.0, 0.143841), (0.5, 0.033822)])
def test_classes_masked_in_both(dtype, beta, expected, device):
    input = torch.tensor([[0, 0, -inf]], dtype=dtype, device=device)
    teacher = torch.tensor([[log(3), 0, -inf]], dtype=torch.float64, device=device)
    teacher = teacher.to(torch.promote_types(dtype, torch.float32))
    result = check(input, teacher, beta=beta, return_stats=True)
    assert_value(result["loss"], expected, 5)
    assert result["grad_input"].isfinite().all() and result["grad_input"][0, 2] == 0


@every_beta
@pytest.mark.parametrize("lacking", ["input", "teacher"])
def test_mass_where_the_other_has_none(beta, lacking, device):
    tensors = dict(zip(("input", "teacher"), pair((2, 9), torch.float32, device), strict=True))
    tensors[lacking][:, 4] = -inf
    if (beta, lacking) in ((0.0, "input"), (1.0, "teacher")):
        assert run(**tensors, beta=beta)["loss"] == inf
    else:
        assert all(each.isfinite().all() for each in check(**tensors, beta=beta).values())


@every_beta
@every_dtype
@pytest.mark.parametrize("classes", [10, 9001])
def test_student_equal_to_teacher_gives_exactly_zero(beta, dtype, classes, device):
    teacher = normal((4, classes), dtype, device)
    teacher[0, 3] = 40
    for options in ({}, {"temperature": 3.0}, {"softcap": 5.0, "teacher_softcap": 5.0}):
        with one_pass():
            result = run(teacher.clone(), teacher, beta=beta, **options)
        assert result["loss"] == 0 and not result["grad_input"].any()


@every_beta
@pytest.mark.parametrize("distance", [1e-2, 1e-4, 1e-6])
@pytest.mark.parametrize("classes", [10, 9001])
def test_student_near_teacher_is_relatively_accurate(beta, distance, classes, device):
    input, teacher = pair((8, classes), torch.float32, device, distance)
    options = {"beta": beta, "reduction": "none", "temperature": 1.3}
    result = check(input, teacher, 1.0, **options)
    exact = run(input.double(), teacher.double(), **options)
    assert (result["loss"] > 0).all()
    torch.testing.assert_close(result["loss"].double(), exact["loss"], rtol=1e-4, atol=0)
    error = (result["grad_input"] - exact["grad_input"]).norm(dim=1)
    assert (error <= 1e-4 * exact["grad_input"].norm(dim=1)).all()


@every_beta
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
def test_narrow_student_one_step_from_teacher(beta, dtype, device):
    teacher = normal((6, 9001), dtype, device)
    input = teacher.clone()
    input.view(torch.int16)[:, ::1000] += 1
    assert (check(input, teacher, 2.0**14, beta=beta, return_stats=True)["divergence"] > 0).all()


@every_beta
@pytest.mark.parametrize("offset", [100.0, -1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("shifted", [0, 1])
def test_an_offset_between_the_rows_costs_no_accuracy(beta, offset, shifted, device):
    tensors = list(pair((4, 3001), torch.float32, device, 0.1))
    tensors[shifted] = tensors[shifted] + offset
    level = [each.double() - each.double().amax(1, keepdim=True) for each in tensors]
    expected = reference.distillation_loss(*level, {"loss": 1}, beta=beta)
    result = run(*tensors, beta=beta)
    for name in ("loss", "grad_input"):
        exact = expected[name].value
        assert (result[name] - exact).norm() <= 5e-6 * exact.norm()


@pytest.mark.parametrize("offset", [1000, -1000])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_logits_far_beyond_both_softcaps_are_level(offset, dtype, device):
    input, teacher = (each + offset for each in pair((200, 11), dtype, device))
    check(input, teacher, softcap=1.5, teacher_softcap=30.0, reduction="none")


@pytest.mark.parametrize("beta", [0.06, 1 / 16, 0.5, 15 / 16, 0.94])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
def test_jsd_at_every_distance(beta, dtype, device):
    """Its formula changes with a class's distance, and at a beta of 1/16 from either end."""
    teacher = normal((61, 2), dtype, device)
    distances = torch.outer(torch.logspace(-2, 1.5, 61), torch.arange(2)).to(device)
    for input in (teacher + distances, teacher - distances):
        check(input.to(dtype), teacher, beta=beta, reduction="none")


@pytest.mark.parametrize("beta", [1e-7, 1 - 1e-7])
def test_a_jsd_that_is_small_only_by_its_beta(beta, device):
    input, teacher = pair((4, 50), torch.float32, device, 1.0)
    expected = reference.distillation_loss(input, teacher, {}, beta=beta)["loss"].value
    torch.testing.assert_close(
        run(input, teacher, beta=beta)["loss"].double(), expected, rtol=1e-4, atol=0
    )


@every_beta
def test_two_confident_rows_keep_their_small_terms(beta, device):
    teacher = torch.tensor([[30.0, 0, 1], [0, 25, 2]], device=device)
    input = torch.tensor([[28.0, 1, 0], [0, 27, 1]], device=device)
    result = run(input, teacher, beta=beta, reduction="sum")
    gradient = result["grad_input"]
    assert 0 < result["loss"] < 1e-9
    # The greatest class's gradient is minus the sum of the others'.
    assert (gradient.sum(1).abs() <= 1e-5 * gradient.abs().sum(1)).all()


@every_beta
@pytest.mark.parametrize("classes", [9, 9001])
def test_garbage_in_a_masked_row_is_not_read(beta, classes, device):
    input, teacher = pair((4, classes), torch.bfloat16, device)
    input[1], teacher[2] = nan, nan
    mask = torch.tensor([True, False, False, True], device=device)
    result = check(input, teacher, mask=mask, beta=beta, return_stats=True)
    assert result["loss"].isfinite() and not result["grad_input"][1:3].any()
    assert not result["divergence"][1:3].any()


@every_beta
@pytest.mark.parametrize("place", [0, 1])
def test_nan_in_a_kept_row_shows_in_that_row_alone(beta, place, device):
    tensors = pair((3, 50), torch.float32, device)
    tensors[place][1, 7] = nan
    result = run(*tensors, beta=beta, reduction="none")
    assert result["loss"].isnan().tolist() == [False, True, False]
    assert result["grad_input"].isnan().any(1).tolist() == [False, True, False]


def test_sliced_vocabularies_are_read_in_place(device):
    input, teacher = (
        normal((3, 1936), torch.bfloat16, device),
        normal((3, 2064), torch.half, device),
    )
    with pytest.raises(ValueError, match=r"1936 classes, but teacher has 2064.*slice both"):
        flashloss.distillation_loss(input, teacher)
    with torch.profiler.profile(record_shapes=True) as recording:
        flashloss.distillation_loss(input[:, :1900], teacher[:, :1900])
    copies = [event for event in recording.events() if "copy" in event.name]
    assert not any([3, 1900] in event.input_shapes for event in copies)
    check(input[:, :1900], teacher[:, :1900])


BAD_INPUT = {
    "beta must be from 0": {"beta": 1.5},
    "beta must be from": {"beta": nan},
    r"teacher requires grad.*detach": {"teacher": torch.ones(3, 5, requires_grad=True)},
    "teacher must have shape": {"teacher": torch.ones(2, 5)},
    "teacher must have dtype": {"teacher": torch.ones(3, 5, dtype=torch.long)},
    "teacher must be on the same device": {"teacher": torch.ones(3, 5, device="meta")},
    "teacher must be a tensor": {"teacher": None},
    "input must have dtype": {"input": torch.ones(3, 5, dtype=torch.long)},
    "mask must have dtype bool": {"mask": torch.ones(3)},
    "mask must have shape": {"mask": torch.ones(5, dtype=torch.bool)},
    "target must have shape": {"target": torch.ones(5, dtype=torch.long)},
    "target 5 in row 0 is out of range": {"target": torch.tensor([5, 0, 0])},
    "there is no target": {"target_weight": 0.5},
    "target_weight must be": {"target": torch.tensor([0, 0, 0]), "target_weight": -1.0},
    "teacher_softcap must be positive": {"teacher_softcap": 0.0},
    "teacher_logit_scale must be finite": {"teacher_logit_scale": inf},
    "beta gets no gradient": {"beta": torch.tensor(0.5, requires_grad=True)},
    "temperature must be positive": {"temperature": 0.0},
    "reduction must be": {"reduction": "batchmean"},
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    arguments = {"input": torch.ones(3, 5), "teacher": torch.ones(3, 5)} | BAD_INPUT[message]
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
        flashloss.distillation_loss(**arguments)


@every_beta
def test_derivatives_match_finite_differences(beta, device):
    input, teacher = pair((4, 6), torch.float64, device)
    options = every_option(input) | {"beta": beta, "return_stats": True}

    def loss(input, **learned):
        return tuple(flashloss.distillation_loss(input, teacher, **options | learned))

    assert gradcheck(loss, input.requires_grad_(), check_forward_ad=True)
    assert gradgradcheck(loss, input)
    scales = [learned(value, torch.float64, device) for value in (1.5, 0.7)]
    assert gradcheck(lambda x, s, t: loss(x, logit_scale=s, temperature=t), (input, *scales))


@every_beta
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("classes", [12, 7000])
def test_scale_and_temperature_as_tensors(beta, requires_grad, classes, device):
    input, teacher = pair((5, classes), torch.float32, device)
    input[:, 2] = teacher[:, 2] = -inf
    numbers = {"logit_scale": 1.5, "temperature": 0.75}
    tensors = {
        name: learned(value, torch.float32, device).requires_grad_(requires_grad)
        for name, value in numbers.items()
    }
    result = run(input, teacher, beta=beta, **tensors)
    expected = reference.distillation_loss(input, teacher, {"loss": 1}, beta=beta, **numbers)
    assert_all_close(result, expected)


@every_beta
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_call_has_the_eager_bits(beta, dynamic, device):
    input, teacher = pair((7, 1100), torch.bfloat16, device)
    options = every_option(input) | {"beta": beta, "return_stats": True}
    torch.compiler.reset()
    compiled = torch.compile(
        flashloss.distillation_loss, backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    leaves, upstream = {"input": input.requires_grad_()}, dict.fromkeys(["loss", "entropy"], 0.5)
    got = differentiate(compiled(input, teacher, **options), leaves, upstream)
    assert_same_bits(got, run(input, teacher, upstream, **options))


def test_per_sample_gradients_by_vmap(device):
    input, teacher = pair((4, 3, 9), torch.float32, device)
    got = torch.func.vmap(torch.func.grad(flashloss.distillation_loss))(input, teacher)
    expected = reference.distillation_loss(input, teacher, {"loss": 1}, normalizer=3)
    assert_all_close({"grad_input": got}, expected)


def test_a_teacher_with_a_tangent_is_refused(device):
    input, teacher = pair((4, 9), torch.float32, device)
    with pytest.raises(ValueError, match="teacher requires grad"):
        torch.func.jvp(partial(flashloss.distillation_loss, input), (teacher,), (input,))


def test_a_transform_that_hides_the_teachers_derivative_does_not_drop_it(device):
    input, teacher = pair((4, 3, 9), torch.float64, device)
    grad, vmap = torch.func.grad, torch.func.vmap

    def stock(input, teacher):
        log_q, log_p = input.log_softmax(-1), teacher.log_softmax(-1)
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean()

    def derivatives(loss):
        leaf = teacher.clone().requires_grad_()
        return (
            grad(lambda each: vmap(loss)(input, each).sum())(teacher),
            grad(lambda each: grad(loss)(input, each).square().sum())(teacher),
            torch.autograd.grad(vmap(loss)(input, leaf).sum(), leaf),
        )

    torch.testing.assert_close(
        derivatives(flashloss.distillation_loss), derivatives(stock), rtol=1e-8, atol=0
    )


def test_a_learned_temperature_below_zero_gives_nan_where_it_cannot_be_checked(device):
    input, teacher = pair((4, 9), torch.float32, device)

    def loss(temperature):
        return flashloss.distillation_loss(input, teacher, temperature=temperature)

    assert torch.func.grad_and_value(loss)(input.new_tensor(-1.0))[1].isnan()


def test_module_passes_its_options(device):
    input, teacher = pair((8, 11), torch.float32, device)
    options = every_option(input) | {"beta": 0.3}
    expected = flashloss.distillation_loss(input, teacher, **options)
    batch = {name: options.pop(name) for name in ("mask", "target", "sample_weight")}
    assert_same_bits(flashloss.nn.DistillationLoss(**options)(input, teacher, **batch), expected)


def test_cuda_graph_follows_its_inputs(cuda):
    input, teacher = pair((16, 40000), torch.bfloat16, cuda)
    mask = torch.ones(16, dtype=torch.bool, device=cuda)
    with one_pass():
        graph, result = capture(lambda: run(input, teacher, 0.5, mask=mask))
        for _ in range(CALLS_UNTIL_HIT):
            teacher.normal_()
            mask.bernoulli_(0.8)
            graph.replay()
            expected = reference.distillation_loss(input, teacher, {"loss": 0.5}, mask=mask)
            assert_all_close(result, expected)
