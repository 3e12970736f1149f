"""The 16-bit head keeps to its definition at the edge of float16, and under cuBLAS's flags."""

import pytest
import torch
import torch.nn.functional as F

import flashloss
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


@pytest.mark.parametrize("way", [{}, {"max_saved_bytes": 0}, {"low_memory": True, "chunk_size": 4}])
@pytest.mark.parametrize("output", ["pick", "picks", "logprob", "entropy"])
def test_a_confident_token_with_a_huge_upstream_leaves_the_others_their_digits(device, output, way):
    """As under log(1 - p), whose gradient for the logits stays small."""
    linear_weight = F.normalize(torch.randn(500, 128, device=device), dim=1).half()
    input = torch.randn(12, 128, device=device).half()
    input[0], target = 30 * linear_weight[0], torch.arange(12, device=device)
    options = way | {"logits_dtype": torch.float32}

    def gradient(input, values):
        total = (values.neg().expm1().neg() if output == "entropy" else values.expm1().neg()).log()
        return torch.autograd.grad(total.sum(), input)[0]

    input.requires_grad_()
    if output.startswith("pick"):
        index = target if output == "pick" else torch.stack([target, target + 1], 1)
        values = flashloss.linear_log_probs(input, linear_weight.requires_grad_(), index, **options)
    else:
        options |= {"reduction": "none", "return_stats": True}
        head = input, linear_weight.requires_grad_(), target
        values = getattr(flashloss.linear_cross_entropy(*head, **options), output)
    wide = input.double()
    logs = (wide @ linear_weight.double().T).log_softmax(1)
    if output == "entropy":
        exact = -(logs.exp() * logs).sum(1)
    else:
        exact = logs.gather(1, (index if output == "picks" else target).view(12, -1))
    expected = gradient(wide, exact)
    errors = (gradient(input, values) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2 * torch.finfo(torch.float16).eps
