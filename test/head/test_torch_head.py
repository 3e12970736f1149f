"""torch's own `F.linear_cross_entropy` under the override."""

# ruff: noqa: F401, F811  (fixtures are imported, and then named as arguments)
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import flashloss
from compiling import (
    CLASSES,
    assert_like_stock,
    compiler,
    draw,
    no_kernels,
    outcomes,
    tiny_losses_count,
)
from stock import assert_raises_like_stock, switched_off

pytestmark = [
    pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a newer torch"),
    pytest.mark.filterwarnings("ignore:linear_cross_entropy"),
]
both_paths = pytest.mark.parametrize("chunking", [None, {}], ids=["reference", "chunked"])


def head(chunking=None, **keywords):
    options = None if chunking is None else torch.nn.LinearCrossEntropyOptions(**chunking)

    def loss(h, w, b, t):
        return F.linear_cross_entropy(
            h.flatten(0, 1), w, t.flatten(), linear_bias=b, options=options, **keywords
        )

    return loss


def counts():
    entry = flashloss.stats()["linear_cross_entropy"]
    return entry["fused"], entry["fallbacks"]


@both_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "keywords",
    [{}, {"reduction": "none", "ignore_index": 3}, {"reduction": "sum", "label_smoothing": 0.1}],
    ids=str,
)
def test_served(device, override, chunking, dtype, keywords):
    function = head(chunking, **keywords)
    assert_like_stock(function, function, draw(device, dtype))
    assert counts() == (1, {})


def test_gpu_that_the_build_lacks_stays_stock(device, override, no_kernels):
    assert_like_stock(head(), head(), draw(device))
    assert counts() == (0, {no_kernels: 1})


def test_one_sample_with_class_weights_and_a_chunk_size(device, override):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2, chunking_method=None)

    def function(h, w, b, t):
        weight = b.detach().abs()
        return F.linear_cross_entropy(h[0, 0], w, t[0, 0], weight=weight, options=options)

    assert_like_stock(function, function, draw(device))
    assert counts() == (1, {})


@pytest.mark.parametrize(
    "chunking", [None, {}, {"acc_policy": "accurate", "acc_dtype": torch.float32}], ids=str
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_with_smoothing_which_ignores_the_options(device, override, chunking, dtype):
    function = torch.autocast(device, torch.bfloat16)(head(chunking, label_smoothing=0.1))
    assert_like_stock(function, function, draw(device, dtype), torch.bfloat16)
    assert counts() == (1, {})


def test_module(device, override):
    h, w, _, t = draw(device)
    torch.nn.LinearCrossEntropyLoss(w.shape[1], CLASSES, device=device)(h[0], t[0])
    assert counts() == (1, {})


def test_what_we_do_not_serve_is_counted(device, override):
    h, w, b, t = draw(device, torch.bfloat16)
    F.linear_cross_entropy(h[0], w, F.one_hot(t[0], CLASSES).bfloat16())
    F.linear_cross_entropy(h[:, 0], w.view(-1, 2, w.shape[1]), t[:, :2] // 2)
    head({"acc_policy": "accurate", "acc_dtype": torch.float32})(h, w, b, t)
    assert "flashloss" not in make_fx(head())(h, w, b, t).code
    with switched_off():
        head()(h, w, b, t)
    served, reasons = counts()
    assert not served and set(reasons) == {"probability targets", "shape", "acc_policy", "tracing"}


def test_errors_are_stocks(device, override):
    h, w, b, t = draw(device)
    for arguments, keywords in [
        ((h, w, t), {}),
        ((h[0], w[:, 1:], t[0]), {}),
        ((h[0], w.double(), t[0]), {}),
        ((h[0], w, t[0].int()), {}),
        ((h[0], w, t[0]), {"linear_bias": b[1:]}),
        ((h[0], w, t[0]), {"weight": b}),
        ((h[0], w, t[0]), {"reduction": "max"}),
        ((h[0], w, t[0]), {"label_smoothing": 2.0}),
    ]:
        assert_raises_like_stock(F.linear_cross_entropy, *arguments, **keywords)


@both_paths
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled(device, override, compiler, chunking, reduction):
    function = head(chunking, reduction=reduction)
    with flashloss.configure(max_saved_bytes=1 << 20):
        assert_like_stock(torch.compile(function, fullgraph=True), function, draw(device))
    assert outcomes() == (1, {})
    assert not any(text in compiler for text in ("flashloss", "torch_nn", "mm.default"))
