"""Cross entropy's kernel for aligned rows that a team holds in registers."""

import re
from functools import partial

import pytest
import torch

from comparison import assert_same_bits, noting
from flashloss._runtime.kernel_choice import stretches
from flashloss.bench.meters import kernel_seconds
from problems import DTYPES, Path, dtype_name, lay_out, probabilities_for, uniform
from routes import check, random_upstream, run

PACK_BYTES = 16
# For each size of team, its longest row and the next team's shortest.
ROW_BYTES = [
    4 * (stretch.last + 1) + more
    for stretch in stretches(4)
    if stretch.kernel in ("warp", "warps")
    for more in (0, PACK_BYTES)
]
ROW_BYTES += [256 + PACK_BYTES, 32 << 10]  # the shortest and the longest of all

every_held_dtype = pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
every_variant = pytest.mark.parametrize("variant", ["basic", "smoothed", "probabilities"])


def problem(variant, rows, row_bytes, dtype, device):
    x, target = Path(rows, row_bytes, 0).problem(dtype, device)
    options = {"label_smoothing": 0.0 if variant == "basic" else 0.1}
    if variant == "basic":
        options["weight"] = uniform(x.shape[1], dtype, device)
    return x, probabilities_for(x) if variant == "probabilities" else target, options


def test_the_library_names_the_kernel():
    def kernel_of(row_bytes):
        description = torch.ops.flashloss._describe_row_kernel(
            row_bytes // 2, 2, True, False, False
        )
        return description.split(":")[0]

    assert {kernel_of(row_bytes) for row_bytes in ROW_BYTES if row_bytes > 256} == {"held rows"}
    assert [kernel_of(size) for size in (256, 1026, (32 << 10) + 16)] == ["warp", "warp", "warps"]


@every_variant
def test_alignment_chooses_the_kernel(cuda, variant):
    """Without this, the comparisons below could be of one kernel with itself."""
    x, target, options = problem(variant, 37, min(ROW_BYTES), torch.bfloat16, cuda)
    for layout, kernel in {"padded": "held_rows", "offset": "whole_rows"}.items():
        step = partial(run, "cross_entropy", lay_out(x, layout), target, **options)
        _, seconds_by_name = kernel_seconds(step, 2, x.device)
        assert set(re.findall("held_rows|whole_rows", " ".join(seconds_by_name))) == {kernel}


@every_variant
@every_held_dtype
def test_every_team_agrees_with_the_reference_and_with_unaligned_rows(cuda, variant, dtype):
    for row_bytes in ROW_BYTES:
        x, target, options = problem(variant, 37, row_bytes, dtype, cuda)
        check("cross_entropy", x, target, routes=["direct"], **options)
        options |= {"reduction": "none", "z_loss": 0.01, "sample_weight": uniform(37, dtype, cuda)}
        upstream = random_upstream("cross_entropy", x, options)
        (aligned,) = check("cross_entropy", x, target, upstream, **options)
        for layout in ("offset", "padded"):
            with noting(f"{row_bytes} bytes, {layout}"):
                other = run("cross_entropy", lay_out(x, layout), target, upstream, **options)
                assert_same_bits(other, aligned)


@every_variant
@pytest.mark.parametrize(("rows", "row_bytes"), [(120_003, 1024), (20_003, 8192), (15_003, 16400)])
def test_teams_that_take_several_rounds(cuda, variant, rows, row_bytes):
    x, target, options = problem(variant, rows, row_bytes, torch.bfloat16, cuda)

    def results(x, reduction):
        return run("cross_entropy", x, target, reduction=reduction, **options)

    each, summed = results(x, "none"), results(x, "sum")
    assert_same_bits(each, results(lay_out(x, "offset"), "none"))
    assert_same_bits(summed["grad_input"], each["grad_input"])
    torch.testing.assert_close(
        summed["loss"].double(), each["loss"].double().sum(), rtol=1e-6, atol=0
    )
    torch.cuda.empty_cache()


@every_variant
@every_held_dtype
def test_the_gradient_may_overwrite_the_row(cuda, variant, dtype):
    for row_bytes in ROW_BYTES:
        x, target, options = problem(variant, 301, row_bytes, dtype, cuda)
        expected = torch.ops.flashloss.cross_entropy_with_gradient(x, target, **options)
        loss = torch.ops.flashloss.cross_entropy_with_gradient_(x, target, **options)
        assert_same_bits({"loss": loss, "x": x}, dict(zip(("loss", "x"), expected, strict=True)))
