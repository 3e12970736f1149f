"""Faults that users of other cross-entropy kernels report: each as reported, and as a kind.

Huge offsets, graphs, streams and repeatability are in test_reliability.py, and targets out of
range in test_cases_loud_failures.py.
"""

from math import exp, inf, log, log1p, nan

import pytest
import torch

import reference
from comparison import assert_close, assert_same_bits, assert_value, noting
from problems import (
    DTYPES,
    LAYOUTS,
    all_options,
    every_dtype,
    every_narrow_dtype,
    every_path,
    every_reduction,
    labels_for,
    lay_out,
    normal,
    probabilities_for,
    uniform,
)
from routes import check, check_values, every_route, one_pass, run, through

X = [[1, 2, 3], [0, 0, 0], [2, 0, -1]]


def first_class(logits):
    return torch.zeros(len(logits), dtype=torch.long, device=logits.device)


@every_narrow_dtype
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided"])
@pytest.mark.parametrize("classes", [8192, 70001])
def test_sum_over_classes_is_wide(device, dtype, layout, classes):
    x = lay_out(torch.zeros(2, classes, dtype=dtype, device=device), layout)
    check_values("cross_entropy", x, first_class(x), {"loss": log(classes)}, label_smoothing=0.1)


@every_narrow_dtype
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("classes", [2, 8])
def test_count_of_samples_is_wide(device, dtype, weighted, classes):
    x = torch.zeros(70000, classes, dtype=dtype, device=device)
    gradient = [(1 / classes - (c == 0)) / 70000 for c in range(classes)]
    expected = {"loss": log(classes), "grad_input": gradient}
    weight = x.new_full((classes,), 3) if weighted else None
    check_values("cross_entropy", x, first_class(x), expected, weight=weight)


@every_route
def test_loss_scale_applies_before_rounding(cuda, route):
    x = torch.zeros(65536, 1000, dtype=torch.float16, device=cuda)
    gradient = run("cross_entropy", x, first_class(x), 1024.0, route)["grad_input"]
    assert_value(torch.stack(gradient[:, 1:].aminmax()), 1024 / 65536 / 1000)


@every_path
def test_loss_scale_rescues_small_gradients(device, path):
    x, target = path.problem(torch.float16, device)
    check("cross_entropy", x, target, upstream=32768.0)
    check("cross_entropy", x, target, upstream=65536.0, normalizer=2.0**20)


def test_common_offset(device):
    x = torch.full((1, 3), 3e7, device=device)
    expected = {"loss": log(3), "grad_input": [-2 / 3, 1 / 3, 1 / 3]}
    check_values("cross_entropy", x, first_class(x), expected)


@every_path
@every_dtype
def test_common_offset_on_every_path(device, path, dtype):
    x, target = path.problem(dtype, device)
    # The offset at which the type's steps are 2 apart.
    x += 3 / torch.finfo(dtype).eps
    x[-1].neg_()
    check("cross_entropy", x, target, reduction="none", label_smoothing=0.1)
    check("cross_entropy", x, target)


@every_dtype
def test_confident_token(device, dtype):
    x = torch.tensor([[20, 0]], dtype=dtype, device=device)
    doubt = 1 / (1 + exp(20))
    expected = {"loss": log1p(exp(-20)), "grad_input": [-doubt, doubt]}
    check_values("cross_entropy", x, first_class(x), expected)
    check_values("cross_entropy", x, x.new_tensor([[1, 0]]), expected)


@every_path
@every_dtype
def test_confident_token_on_every_path(device, path, dtype):
    x, target = path.problem(dtype, device)
    x.scatter_(1, target.clamp(min=0)[:, None], 40)
    check("cross_entropy", x, target, upstream=32768.0)
    check("cross_entropy", x, target, reduction="none", return_stats=True)


@every_path
@every_dtype
def test_probabilities_of_a_row_with_no_confidence(device, path, dtype):
    x = path.logits(dtype, device).zero_()
    check("cross_entropy", x, probabilities_for(x), upstream=1024.0, routes=["direct"])


@every_dtype
@pytest.mark.parametrize("pair", [(89999, 90000), (0, 1), (0, 90000), (45055, 45056), (90000, 7)])
def test_masked_vocabulary(device, dtype, pair):
    x = torch.full((1, 90001), -inf, dtype=dtype, device=device)
    x[0, list(pair)] = 0
    gradient = torch.zeros(90001)
    gradient[list(pair)] = torch.tensor([0.5, -0.5])
    target = torch.tensor(pair[1:], device=device)
    check_values("cross_entropy", x, target, {"loss": log(2), "grad_input": gradient})


@every_path
@every_dtype
def test_masked_vocabulary_on_every_path(device, path, dtype):
    x, target = path.problem(dtype, device)
    x.fill_(-inf).scatter_(1, torch.randint_like(target, x.shape[1])[:, None], 1)
    x.scatter_(1, target.clamp(min=0)[:, None], 0)
    check("cross_entropy", x, target)
    result, *_ = check("cross_entropy", x, target, reduction="none", return_stats=True, z_loss=0.1)
    assert all(tensor.isfinite().all() for tensor in result.values())


@every_dtype
def test_masked_target_has_infinite_loss(device, dtype):
    x = torch.tensor([[-inf, 0, 0]], dtype=dtype, device=device)
    check_values("cross_entropy", x, first_class(x), {"loss": inf, "grad_input": [-1, 0.5, 0.5]})


def test_garbage_in_an_ignored_row(device):
    x = torch.tensor([[nan, -inf], [0, 0]], device=device)
    expected = {"loss": log(2), "grad_input": [[0, 0], [-0.5, 0.5]]}
    check_values("cross_entropy", x, torch.tensor([-100, 0], device=device), expected)


@every_path
@every_dtype
def test_garbage_in_an_ignored_row_on_every_path(device, path, dtype):
    x, target = path.problem(dtype, device)
    x[1, 0::3], x[1, 1::3], x[1, 2::3] = nan, inf, -inf
    for options in ({}, all_options(x) | {"return_stats": True}):
        for result in check("cross_entropy", x, target, **options):
            assert result["loss"].isfinite() and not result["grad_input"][1].any()


@every_path
@every_dtype
def test_nan_in_a_kept_row_shows(device, path, dtype):
    x, target = path.problem(dtype, device)
    for column in (0, x.shape[1] // 2, -1):
        for others in (x[2].clone(), -inf):
            x[2] = others
            x[2, 1], x[2, column] = 50, nan
            for route, options in (("override", {}), ("direct", {"softcap": 30.0})):
                with noting(f"NaN in column {column}, {route}"), one_pass():
                    result = run("cross_entropy", x, target, route=route, **options)
                    assert result["loss"].isnan() and result["grad_input"][2].isnan().all()
                    assert result["grad_input"][0].isfinite().all()
        x[2] = 0


@every_path
@pytest.mark.parametrize(("reduction", "loss"), [("mean", nan), ("sum", 0), ("none", 0)])
def test_all_ignored(device, path, reduction, loss):
    x, target = path.problem(torch.bfloat16, device)
    expected = {"loss": loss, "grad_input": 0}
    check_values("cross_entropy", x, target.fill_(-100), expected, reduction=reduction)


@every_dtype
def test_options_together(device, dtype):
    x = torch.tensor(X, dtype=dtype, device=device)
    target = torch.tensor([0, -100, 2], device=device)
    options = {"weight": x.new_tensor([1, 2, 4]), "label_smoothing": 0.2}
    check_values("cross_entropy", x, target, {"loss": 2.73448}, digits=6, **options)


def test_weighted_mean_of_probabilities_divides_by_the_samples(device):
    x = torch.zeros(3, 2, device=device)
    weight = x.new_tensor([1, 5])
    check_values("cross_entropy", x, x + 0.5, {"loss": 3 * log(2)}, weight=weight)


@every_dtype
def test_unaligned_odd_rows(device, dtype):
    x = normal(3 * 50257 + 1, dtype, device, 1)[1:].view(3, 50257)
    check("cross_entropy", x, labels_for(x, ignore_index=None))


@every_narrow_dtype
@pytest.mark.parametrize("classes", [5, 24, 333, 8200])
def test_every_misalignment(device, dtype, classes):
    for offset in range(8):
        x = normal(9 * classes + offset, dtype, device)[offset:].view(9, classes)
        check("cross_entropy", x, labels_for(x), routes=["override"])


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "expanded"])
@pytest.mark.parametrize("shape", [(136, 7), (9, 1000), (3, 20001), (3, 5, 8, 8)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
def test_views_of_every_argument(device, dtype, shape, layout):
    x = normal(shape, dtype, device)
    target, probabilities = labels_for(x), probabilities_for(x)
    weight, sample_weight = uniform(shape[1], dtype, device), uniform(target.shape, dtype, device)
    x, target, probabilities, weight, sample_weight = (
        lay_out(tensor, layout) for tensor in (x, target, probabilities, weight, sample_weight)
    )
    unreduced = {"reduction": "none", "upstream_layout": layout.replace("expanded", "strided")}
    check("cross_entropy", x, target, weight=weight, label_smoothing=0.1)
    check("cross_entropy", x, target, sample_weight=sample_weight, return_stats=True, **unreduced)
    check("cross_entropy", x.contiguous(), probabilities.requires_grad_(), **unreduced)
    check("cross_entropy", x, probabilities.contiguous(), weight=weight)


def test_upstream_with_stride_zero(device):
    x, target = torch.zeros(2, 2, device=device), torch.arange(2, device=device)
    expected = {"grad_input": [[-1.5, 1.5], [1.5, -1.5]]}
    check_values("cross_entropy", x, target, expected, upstream=3.0, reduction="none")


@every_path
def test_upstream_with_stride_zero_on_every_path(device, path):
    x, target = path.problem(torch.float32, device)
    upstream = {"loss": 3.0, "logprob": 0.5, "lse": -1.0, "entropy": 2.0}
    check("cross_entropy", x, target, upstream, reduction="none", return_stats=True)


@every_route
@pytest.mark.parametrize("guessing", [False, True])
def test_logits_used_twice(device, route, guessing):
    x = torch.tensor([[0.0, 1.0]], device=device, requires_grad=True)
    z = x.tanh()
    with through(route, device) as module, one_pass(guessing):
        loss = module.cross_entropy(z, first_class(z)) + (z * z).sum()
        for _ in range(2):
            (gradient,) = torch.autograd.grad(loss, x, retain_graph=True)
            assert_value(gradient, [-0.6817, 0.9260], digits=4)
    assert_same_bits(z, x.tanh())


@every_route
def test_second_derivative(device, route):
    target = torch.tensor(0, device=device)
    with through(route, device) as module:
        hessian = torch.autograd.functional.hessian(
            lambda x: module.cross_entropy(x, target), torch.zeros(2, device=device)
        )
    assert_value(hessian, [[0.25, -0.25], [-0.25, 0.25]])


@every_path
@every_route
def test_second_derivative_on_every_path(device, path, route):
    x, target = path.problem(torch.float64, device)
    direction = torch.randn_like(x)
    with through(route, device) as module, one_pass():
        loss = module.cross_entropy(x.requires_grad_(), target, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        (curvature,) = torch.autograd.grad(gradient, x, direction)
    assert_close(
        gradient, reference.cross_entropy(x, target, {"loss": 1}, reduction="sum")["grad_input"]
    )
    p = x.detach().softmax(1) * (target != -100)[:, None]
    expected = p * (direction - (p * direction).sum(1, keepdim=True))
    torch.testing.assert_close(curvature, expected, rtol=1e-9, atol=1e-13)


@every_dtype
@every_reduction
def test_zero_times_minus_infinity(device, dtype, reduction):
    x = torch.tensor([[-inf, 0, 0]], dtype=dtype, device=device)
    expected = {"loss": log(2), "grad_input": 0}
    check_values("cross_entropy", x, x.new_tensor([[0, 0.5, 0.5]]), expected, reduction=reduction)


@every_path
@every_dtype
def test_zero_times_minus_infinity_on_every_path(device, path, dtype):
    x, target = path.problem(dtype, device)
    masked = torch.arange(x.shape[1], device=device) < x.shape[1] // 2
    probabilities = probabilities_for(x).masked_fill(masked, 0)
    x.masked_fill_(masked, -inf)
    results = check("cross_entropy", x, probabilities, reduction="none")
    weight = (~masked).to(dtype)
    results += check(
        "cross_entropy", x, target, reduction="none", weight=weight, label_smoothing=0.1
    )
    assert all(result["loss"].isfinite().all() for result in results)
