"""The 16-bit head keeps to its definition at the edge of float16, and under cuBLAS's flags."""

import pytest
import torch

from problems import every_narrow_dtype, every_reduction, head
from routes import check_linear

pytestmark = pytest.mark.usefixtures("each_back_end")


@every_narrow_dtype
@every_reduction
@pytest.mark.parametrize(
    ("bias", "options"),
    [
        (30, {"z_loss": 0.01, "temperature": 0.01}),
        (30, {"z_loss": 0.01, "logit_scale": 100.0}),
        (30, {"z_loss": 0.01, "temperature": 0.01, "softcap": 64.0}),
        (30, {"z_loss": 0.01, "temperature": 0.01, "return_stats": True}),
        (-30, {"z_loss": 0.01, "logit_scale": -100.0}),
        (4096, {"z_loss": 0.1}),
    ],
    ids=str,
)
def test_a_large_log_sum_exp(device, dtype, reduction, bias, options):
    input, linear_weight, target = head(8, 40, dtype, device, hidden=8)
    linear_weight[7] = 0  # so that its logit is exact
    linear_bias = torch.zeros_like(linear_weight[:, 0])
    linear_bias[7] = bias
    options = options | {"linear_bias": linear_bias, "reduction": reduction}
    result = check_linear(input, linear_weight, target, 0.25, **options)
    assert all(tensor.isfinite().all() for tensor in result.values())


@every_narrow_dtype
@every_reduction
@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("allow_fp16_accumulation", True),
        ("allow_fp16_reduced_precision_reduction", False),
        ("allow_bf16_reduced_precision_reduction", False),
    ],
)
def test_global_gemm_flags(cuda, monkeypatch, dtype, reduction, flag, value):
    monkeypatch.setattr(torch.backends.cuda.matmul, flag, value)
    input, linear_weight, target = head(37, 101, dtype, cuda)
    options = {"reduction": reduction, "chunk_size": 16}
    check_linear(input, linear_weight, target, **options)
    check_linear(input, linear_weight, target, linear_bias=linear_weight[:, 0], **options)
    assert getattr(torch.backends.cuda.matmul, flag) == value
