"""aten's _log_softmax and its backward under the override."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_close, assert_same_bits
from distilling import LOG_SOFTMAX_OPS as OPS
from distilling import check_log_softmax
from problems import DTYPES, LAYOUTS, PATHS, dtype_name, lay_out, normal
from stock import assert_raises_like_stock, fallbacks, fused_calls, served

pytestmark = pytest.mark.usefixtures("override")
every_served_dtype = pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)


@pytest.mark.usefixtures("every_log_softmax")
class TestWhereverItIsAsked:
    @pytest.fixture
    def device(self, cuda):
        return cuda

    @pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
    @every_served_dtype
    def test_each_path(self, path, dtype, device):
        check_log_softmax(path.logits(dtype, device))

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize("dim", [0, 1, -2, -1])
    def test_any_dimension_and_layout(self, layout, dim, device):
        input = lay_out(normal((3, 21, 4, 35), torch.bfloat16, device), layout)
        check_log_softmax(input, dim, upstream_layout=layout)

    @pytest.mark.parametrize("classes", [5, 3001, 40001])
    def test_half_to_float(self, classes, device):
        check_log_softmax(normal((3, classes), torch.half, device), dtype=torch.float32)

    @every_served_dtype
    def test_masked_confident_and_shifted_rows(self, dtype, device):
        input = normal((4, 50), dtype, device)
        input[0, ::2], input[1, 3], input[3] = -inf, 40, torch.finfo(dtype).min
        input[2] += 2000
        check_log_softmax(input)

    def test_rows_that_have_no_softmax_are_nan_as_in_stock(self, device):
        input = torch.tensor([[nan, 0], [-inf, -inf], [inf, 0], [0, 0]], device=device)
        with served(OPS[0]):
            output = input.log_softmax(1)
        assert output[:3].isnan().all() and output[3].isfinite().all()

    def test_out_variants(self, device):
        input, out = normal((3, 7), torch.float32, device), torch.empty(0, device=device)
        with served(*OPS):
            output = torch._log_softmax(input, 1, False)
            assert_same_bits(torch._log_softmax(input, 1, False, out=out), output)
            torch._log_softmax_backward_data(input, output, 1, input.dtype, out=out)
        assert_close(out, reference.log_softmax_backward(input, output, 1))

    def test_bad_arguments_raise_as_in_stock(self, device):
        input = torch.ones(2, 3, device=device)
        assert_raises_like_stock(torch.log_softmax, input, 2)
        assert_raises_like_stock(torch.log_softmax, input.long(), 1)
        assert_raises_like_stock(torch._log_softmax, input.bfloat16(), 1, True)

    @pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)])
    def test_scalars_and_empty_tensors_are_stock(self, shape, device):
        assert not F.log_softmax(torch.ones(shape, device=device), -1).any()
        assert fallbacks() == {OPS[0]: {"shape": 1}}


@pytest.mark.usefixtures("every_log_softmax")
def test_float64_and_the_cpu_are_always_stock(device):
    dtype = torch.float64 if device == "cuda" else torch.float32
    input = normal((2, 128256), dtype, device).requires_grad_()
    input.log_softmax(1).backward(input.detach())
    assert not fused_calls() and fallbacks() == dict.fromkeys(OPS, {"stock is as fast": 1})


def test_short_rows_are_left_to_stock_and_counted(device):
    input = normal((64, 1000), torch.float32, device).requires_grad_()
    output = input.log_softmax(1)
    output.backward(input.detach())
    assert not fused_calls() and fallbacks() == dict.fromkeys(OPS, {"stock is as fast": 1})
    flashloss.disable()
    assert_same_bits(output, input.log_softmax(1))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "shape, stocks",
    [((64, 32000), OPS), ((2048, 8192), OPS[1:]), ((2, 511, 32), OPS), ((2, 512, 31), OPS)],
    ids=["small", "short rows", "few strided classes", "few adjacent rows"],
)
def test_each_direction_has_its_own_limits(shape, stocks, device):
    input = normal(shape, torch.bfloat16, device).requires_grad_()
    input.log_softmax(1).backward(input.detach())
    assert fallbacks() == dict.fromkeys(stocks, {"stock is as fast": 1})
    assert set(fused_calls()) == set(OPS) - set(stocks)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "shape",
    [(1, 128256), (64, 128256), (528, 32000), (1, 512, 32), (3, 1001, 5, 7), (2, 50257, 33)],
    ids=str,
)
def test_a_vocabulary_is_served(shape, device):
    input = normal(shape, torch.bfloat16, device).requires_grad_()
    with served(*OPS):
        output = input.log_softmax(1)
        output.backward(input.detach())
    assert_close(output, reference.log_softmax(input, 1))
    assert_close(input.grad, reference.log_softmax_backward(input, output, 1))
