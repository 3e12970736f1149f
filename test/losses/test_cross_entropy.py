"""Cross entropy's values and gradients, over kernels, types, layouts and options."""

import pytest
import torch

import flashloss
import reference
from comparison import assert_all_close, assert_close, assert_same_bits, noting, peak_bytes
from flashloss._runtime.kernel_choice import stretches
from problems import (
    DTYPES,
    LAYOUTS,
    LOOPED_CLASSES,
    PATHS,
    Path,
    all_options,
    dtype_name,
    every_dtype,
    every_narrow_dtype,
    every_path,
    every_reduction,
    labels_for,
    lay_out,
    normal,
    over_paths,
    probabilities_for,
    reaching,
    start_of,
    uniform,
)
from routes import STATS, check, every_route, run, through


def changes(element_bytes, layout):
    """The class counts after which the team, the kernel or the number of slices changes."""
    return {
        stretch.first - 1
        for has_clusters in (True, False)
        for stretch in stretches(element_bytes, layout, has_clusters)[1:]
    }


MANY_SLICES = PATHS["streamed"].row_bytes
MANY_ADJACENT_SLICES = start_of("many slices", 0, "transposed")
THRESHOLDS = {
    f"{row_bytes}B{extra:+}": Path(
        37 if row_bytes < PATHS["block"].row_bytes else 3, row_bytes, extra
    )
    for row_bytes in sorted(4 * classes for classes in changes(4, "contiguous"))
    if row_bytes <= MANY_SLICES
    for extra in (-1, 0, 1)
} | {
    f"adjacent-{classes + extra}": Path(
        33 if classes < MANY_ADJACENT_SLICES else 3, 0, classes + extra, "transposed"
    )
    for classes in sorted(set().union(*(changes(size, "transposed") for size in (2, 4, 8))))
    if LOOPED_CLASSES < classes <= MANY_ADJACENT_SLICES
    for extra in (0, 1)
}


@over_paths(THRESHOLDS)
@every_dtype
def test_both_sides_of_every_threshold(device, path, dtype):
    x, target = path.problem(dtype, device)
    check("cross_entropy", x, target, routes=["direct"])


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@every_narrow_dtype
def test_every_small_class_count(device, layout, dtype):
    """Short rows have a kernel for every few counts."""
    for classes in range(1, LOOPED_CLASSES):
        x, target = Path(264, 0, classes, layout).problem(dtype, device)
        check("cross_entropy", x, target, routes=["direct"])


@pytest.mark.parametrize(
    "path",
    [Path(400_003, 0, 7), Path(400_008, 0, 7, "transposed"), Path(400_003, 0, 27, "strided")],
    ids=["rows", "planes", "scattered"],
)
def test_blocks_that_take_several_tiles(cuda, path):
    check("cross_entropy", *path.problem(torch.bfloat16, cuda), routes=["direct"])


@pytest.mark.parametrize("rows", [400_003, 1_400_003])
def test_short_rows_for_several_waves_of_blocks(cuda, rows):
    x, labels = Path(rows, 0, 16).problem(torch.bfloat16, cuda)
    for target in (labels, probabilities_for(x)):
        check("cross_entropy", x, target, routes=["direct"])
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("classes", [2 * 32768 + 3, 2 * 32768 + 64])
def test_blocks_that_take_several_slices(cuda, classes, dtype):
    """A large batch is summarised in runs of slices, the last of them short, or by bulk copies."""
    x, target = Path(1500, 0, classes).problem(dtype, cuda)
    whole = flashloss.cross_entropy(x, target, reduction="none")
    parts = [
        flashloss.cross_entropy(rows, labels, reduction="none")
        for rows, labels in zip(x.split(100), target.split(100), strict=True)
    ]
    assert torch.equal(whole, torch.cat(parts))
    check("cross_entropy", x[-4:], target[-4:], routes=["direct"], reduction="none")


@every_path
@every_dtype
@every_reduction
def test_stock_options(device, path, dtype, reduction):
    x, target = path.problem(dtype, device)
    weight = uniform(x.shape[1], dtype, device)
    check("cross_entropy", x, target, weight=weight, label_smoothing=0.1, reduction=reduction)


@every_path
@every_dtype
def test_all_options_with_statistics(device, path, dtype):
    x, target = path.problem(dtype, device)
    check("cross_entropy", x, target, **all_options(x))
    check("cross_entropy", x, target, return_stats=True, reduction="none", **all_options(x))


@every_path
@every_dtype
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_alone(device, path, dtype, mode):
    x, target = path.problem(dtype, device)
    expected = reference.cross_entropy(x, target, {}, reduction="none")["loss"]
    for route in ("direct", "override"):
        with mode(), through(route, device) as module:
            assert_close(module.cross_entropy(x, target, reduction="none"), expected, route)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 1.0},
        {"logit_scale": 0.125},
        {"logit_scale": -2.0},
        {"logit_scale": 0.0},
        {"temperature": 0.3},
        {"softcap": 2.0},
        {"softcap": 30.0},
        {"softcap": 500.0},
        {"softcap": 5.0, "logit_scale": -1.0},
        {"z_loss": 0.5},
        {"normalizer": 12.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=dtype_name)
def test_each_option_alone(device, dtype, options):
    for name in ("tile-by-rows", "team", "block"):
        x, target = PATHS[name].problem(dtype, device)
        check("cross_entropy", x, target, **options)
        check("cross_entropy", x, target, return_stats=True, **options)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32], ids=dtype_name)
def test_normalizer_tensor(device, dtype):
    x, target = PATHS["team"].problem(torch.bfloat16, device)
    check("cross_entropy", x, target, normalizer=torch.tensor(70001, dtype=dtype, device=device))


@pytest.mark.parametrize("shape", [(), (6,), (4, 1), (4, 6)], ids=str)
@every_reduction
def test_sample_weight_broadcasts(device, shape, reduction):
    x = normal((4, 11, 6), torch.float32, device)
    sample_weight = normal(shape, torch.float32, device)
    check("cross_entropy", x, labels_for(x), sample_weight=sample_weight, reduction=reduction)


@every_narrow_dtype
def test_float32_weights_are_not_rounded_to_the_logits_type(device, dtype):
    x, target = PATHS["team"].problem(dtype, device)
    check("cross_entropy", x, target, **all_options(x.float()))


@pytest.mark.parametrize("soft", [False, True])
@every_reduction
def test_gradients_of_weights_and_normalizer(device, soft, reduction):
    x = normal((5, 4), torch.float64, device, 1)
    target = probabilities_for(x) if soft else labels_for(x)
    options = all_options(x) | {"reduction": reduction}
    if reduction == "mean" and soft:
        options["normalizer"] = x.new_tensor(2.5)
    names = [name for name, value in options.items() if torch.is_tensor(value)]

    def loss(x, *tensors):
        return flashloss.cross_entropy(
            x, target, **options | dict(zip(names, tensors, strict=True))
        )

    leaves = [tensor.requires_grad_() for tensor in (x, *(options[name] for name in names))]
    assert torch.autograd.gradcheck(loss, leaves, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=dtype_name)
@pytest.mark.parametrize("ignore_index", [0, 6, 255])
def test_target_types_and_ignore_index(device, dtype, ignore_index):
    for classes in (7, 200):
        x = normal((3000, classes), torch.bfloat16, device)[: 3000 if classes == 7 else 50]
        target = labels_for(x, ignore_index=ignore_index).to(dtype)
        routes = ["direct"] if dtype == torch.int32 else None
        check("cross_entropy", x, target, routes=routes, ignore_index=ignore_index)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [(9,), (1, 1), (3, 700, 9), (2, 19, 16, 24), (2, 19, 7, 9), (2, 3, 2, 3, 2, 3, 2)],
    ids=str,
)
@every_dtype
def test_any_number_of_dimensions(device, dtype, shape, layout):
    x = lay_out(normal(shape, dtype, device), layout)
    check("cross_entropy", x, labels_for(x))
    check("cross_entropy", x, labels_for(x), reduction="none", label_smoothing=0.1)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_class_dimension(device, dim, layout):
    x = lay_out(normal((5, 24, 333), torch.bfloat16, device), layout)
    check("cross_entropy", x, labels_for(x, dim), dim=dim, return_stats=True)
    check("cross_entropy", x, probabilities_for(x, dim).requires_grad_(), dim=dim)


@pytest.mark.parametrize("view", ["shifted", "transposed"])
def test_views_of_a_language_model_are_not_copied(cuda, view):
    logits = normal((4, 65, 32000), torch.bfloat16, cuda)
    x, dim = (logits[:, :-1], -1) if view == "shifted" else (logits.transpose(1, 2), 1)
    target = labels_for(x, dim)
    assert peak_bytes(lambda: flashloss.cross_entropy(x, target, dim=dim)) < logits.nbytes / 10


@every_reduction
@pytest.mark.parametrize("shape", [(0, 5), (0, 50000), (2, 5, 0), (0, 5, 3, 3)], ids=str)
def test_no_samples(device, shape, reduction):
    x = torch.empty(shape, device=device)
    check("cross_entropy", x, labels_for(x), reduction=reduction)


@pytest.mark.parametrize(
    "path",
    [
        Path(400_003, 0, 7),
        Path(400_008, 0, 7, "transposed"),
        Path(300_001, 32, 0),
        Path(20_001, 0, 201),
        Path(40_001, 0, 161, "transposed"),
        reaching(1201, "block", -1),
        reaching(301, "cluster"),
        Path(1, 2 * 4 * start_of("many slices", -1), 1),
    ],
    ids=str,
)
def test_more_work_than_the_gpu_holds_at_once(cuda, path):
    x, target = path.problem(torch.float32, cuda)
    check("cross_entropy", x, target, routes=["direct"])
    torch.cuda.empty_cache()


@every_path
@every_dtype
def test_probability_targets(device, path, dtype):
    x = path.logits(dtype, device)
    probabilities = lay_out(probabilities_for(x), path.layout)
    check("cross_entropy", x, probabilities, routes=["override"])
    # They need not sum to one.
    probabilities = (probabilities * 3).requires_grad_()
    check("cross_entropy", x, probabilities, reduction="none", **all_options(x))


@every_path
@every_narrow_dtype
def test_float32_probabilities_of_narrow_logits(device, path, dtype):
    x = path.logits(dtype, device)
    check("cross_entropy", x, probabilities_for(x.float()).requires_grad_(), routes=["direct"])


@every_route
def test_gradient_of_probabilities_alone(device, route):
    x = PATHS["team"].logits(torch.float32, device)
    target = probabilities_for(x).requires_grad_()
    with through(route, device) as module:
        module.cross_entropy(x, target, label_smoothing=0.1).backward()
    expected = reference.cross_entropy(x, target, {"loss": 1}, label_smoothing=0.1)
    assert_close(target.grad, expected["grad_target"])


@every_path
@pytest.mark.parametrize("name", STATS)
def test_gradient_of_one_statistic_alone(device, path, name):
    x, target = path.problem(torch.float32, device)
    upstream = {name: normal(len(x), x.dtype, device)}
    result = run("cross_entropy", x, target, upstream, return_stats=True)
    assert_all_close(result, reference.cross_entropy(x, target, upstream, return_stats=True))


@every_path
@pytest.mark.parametrize("options", [{}, {"softcap": 0.5}, {"logit_scale": -1.0}], ids=str)
def test_argmax_is_the_first_of_its_equals(device, path, options):
    x, target = path.problem(torch.bfloat16, device)
    x.round_().clamp_(-9, 9)
    x[0] = 0
    stats = flashloss.cross_entropy(x.requires_grad_(), target, return_stats=True, **options)
    assert stats.argmax.dtype == torch.int64
    expected = (x * options.get("logit_scale", 1)).argmax(1).masked_fill(target == -100, -1)
    assert_same_bits(stats.argmax, expected)


@every_path
@every_dtype
@pytest.mark.parametrize("options", [{}, {"return_stats": True, "softcap": 9.0}], ids=str)
def test_a_row_has_the_same_bits_in_any_batch(device, path, dtype, options):
    x, target = path.problem(dtype, device)
    upstream = dict.fromkeys(("loss", *STATS) if options else ("loss",), 0.5)

    def results(x, target):
        return run("cross_entropy", x, target, upstream, reduction="none", **options)

    whole = results(x, target)
    order = torch.randperm(len(x), device=device)
    batches = {"tail": slice(1, None), "last alone": slice(-1, None)}
    for label, rows in (batches | {"shuffled twice over": order.repeat(2)}).items():
        batch = x[rows] if label in batches else lay_out(x[rows], path.layout)
        expected = {name: tensor[rows] for name, tensor in whole.items()}
        assert_same_bits(results(batch, target[rows]), expected, label)


def partial_lse_of(x, parts, logit_scale=1.0, softcap=None, temperature=1.0, **_):
    z = reference.transform(x.double(), logit_scale, softcap, temperature, False)[0]
    slices = [piece.logsumexp(-1) for piece in z.tensor_split(parts, -1)]
    return torch.stack(slices, -1).to(torch.promote_types(x.dtype, torch.float32))


@every_path
@every_dtype
def test_partial_lse(device, path, dtype):
    x, target = path.problem(dtype, device)
    check("cross_entropy", x, target, partial_lse=partial_lse_of(x, 3))
    options = all_options(x) | {"return_stats": True, "reduction": "none"}
    # With fewer classes than parts, the empty slices hold -inf.
    partial_lse = lay_out(partial_lse_of(x, 40, **options), "transposed")
    check("cross_entropy", x, target, partial_lse=partial_lse, **options)


@every_path
def test_partial_lse_spares_the_forward_from_reading_the_row(device, path):
    x, target = path.problem(torch.float32, device)
    options = {"partial_lse": partial_lse_of(x, 2), "z_loss": 0.1}
    expected = reference.cross_entropy(x, target, {}, **options)["loss"]
    x.masked_fill_(torch.arange(x.shape[1], device=device) != target[:, None], torch.nan)
    assert_close(flashloss.cross_entropy(x, target, **options), expected)


def test_threads_do_not_change_the_bits_of_a_row():
    threads = torch.get_num_threads()
    try:
        for shape in ((3000, 70), (3, 200_001)):
            x = normal(shape, torch.float32, "cpu")
            target, results = labels_for(x), []
            for count in (1, 3):
                torch.set_num_threads(count)
                results += check("cross_entropy", x, target, 1.0, ["direct"], reduction="none")
            with noting(shape):
                assert_same_bits(*results)
    finally:
        torch.set_num_threads(threads)
