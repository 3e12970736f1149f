"""What our head answers to TRL's requests, against float64 and against TRL's own code."""

import pytest
import torch
import torch.nn.functional as F

import flashloss
from flashloss.integrations import trl as switch
from memory import peak_bytes_on

utils = pytest.importorskip("trl.trainer.utils")

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
TOKENS, HIDDEN, CLASSES = 13, 16, 75


@pytest.fixture(autouse=True)
def enabled():
    flashloss.reset_stats()
    switch.enable()
    yield
    switch.disable()


def operands(device="cpu", dtype=torch.float32, tokens=TOKENS):
    shapes = (tokens, HIDDEN), (CLASSES, HIDDEN), (CLASSES,)
    tensors = [(torch.randn(shape, device=device) * 0.7).to(dtype) for shape in shapes]
    targets = torch.randint(CLASSES, (tokens,), device=device)
    targets[::2] = F.linear(*tensors).argmax(-1)[::2]
    return [tensor.requires_grad_() for tensor in tensors], targets


def ask(
    tensors, targets, softcap=None, scale=1.0, outputs=OUTPUTS, support=None, scored=None, rows=None
):
    options = softcap, scale, outputs, support, scored, rows
    return utils._ChunkedLogProbFunction.apply(*tensors, targets, 0.8, 32, *options)


def exact(tensors, targets, softcap=None, scale=1.0):
    """The answers to `OUTPUTS`, and every class's log-probability."""
    logits = F.linear(*(tensor.double() for tensor in tensors)) * scale
    logits = (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / 0.8
    logs = logits.log_softmax(-1)
    return (
        logs.gather(1, targets[:, None])[:, 0],
        -(logs.exp() * logs).sum(-1),
        (2 * logs).logsumexp(-1),
        logits.mean(-1),
        logits.argmax(-1) == targets,
        logs,
    )


def assert_near(got, expected, tolerance):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()


def assert_gradients_near(got, expected, tensors, tolerance):
    upstream = [torch.randn_like(each) for each in got]
    ours = torch.autograd.grad(got, tensors, upstream)
    theirs = torch.autograd.grad(expected, tensors, [each.double() for each in upstream])
    assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize("softcap, scale", [(None, 1.0), (None, 0.4), (3.0, 0.7)])
def test_every_output_and_gradient(device, softcap, scale):
    tensors, targets = operands(device)
    got, expected = ask(tensors, targets, softcap, scale), exact(tensors, targets, softcap, scale)
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}
    assert [each.dtype for each in got[:5]] == [torch.float32] * 4 + [torch.bool]
    assert [each.requires_grad for each in got[:5]] == [True, True, False, False, False]
    assert_near(got[:5], expected[:5], 2e-5)
    assert_gradients_near(got[:2], expected[:2], tensors, 2e-5)


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("rows", [CLASSES - 8, CLASSES])
def test_rows_that_pad_the_head_are_never_read(device, rows, softcap):
    tensors, targets = operands(device)
    hidden, weight, bias = tensors
    weight.data[rows:] = bias.data[rows:] = torch.nan
    got = ask(tensors, targets % rows, softcap, rows=rows)
    expected = exact([hidden, weight[:rows], bias[:rows]], targets % rows, softcap)
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}
    assert_near(got[:5], expected[:5], 2e-5)
    assert_gradients_near(got[:2], expected[:2], tensors, 2e-5)


def test_support_may_name_rows_that_pad_the_head(device):
    tensors, targets = operands(device)
    rows = CLASSES - 8
    support = torch.randint(rows, (TOKENS, 4), device=device)
    support[:, 0], support[:, 1] = targets % rows, rows
    answers = []
    for turn in (switch.enable, switch.disable):
        turn()
        answers.append(ask(tensors, targets % rows, support=support, rows=rows)[:1])
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}
    assert_near(*answers, 2e-5)
    assert_gradients_near(*answers, tensors, 2e-5)


def test_scored_classes_with_padding_and_repeats(device):
    tensors, targets = operands(device)
    scored = torch.randint(CLASSES, (TOKENS, 4), device=device)
    scored[:, 1], scored[::3, 2:] = scored[:, 0], -1
    got, expected = ask(tensors, targets, scored=scored), exact(tensors, targets)
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}
    scores = expected[5].gather(1, scored.clamp(min=0)) * (scored >= 0)
    assert_near([got[5]], [scores], 2e-5)
    assert_gradients_near([got[0], got[5]], [expected[0], scores], tensors, 2e-5)


@pytest.mark.parametrize("outputs", [(), OUTPUTS], ids=["alone", "with statistics"])
def test_support_with_padding_and_repeats(device, outputs):
    tensors, targets = operands(device)
    support = torch.randint(CLASSES, (TOKENS, 6), device=device)
    support[:, 2], support[:, 1], support[::3, 3:] = targets, support[:, 0], -1
    support[4] = targets[4]  # as for a tool's tokens
    scored = support[:, 1:5]
    got = ask(tensors, targets, 3.0, 0.7, outputs, support, scored)
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}

    whole = exact(tensors, targets, 3.0, 0.7)
    is_drawn = (support[..., None] == torch.arange(CLASSES, device=device)).any(1)
    logs = whole[5].masked_fill(~is_drawn, -torch.inf).log_softmax(-1)
    scores = logs.gather(1, scored.clamp(min=0)).where(scored >= 0, 0)
    expected = [logs.gather(1, targets[:, None])[:, 0], scores, *whole[1:2] * bool(outputs)]
    ours = [got[0], got[5], *got[1:2] * bool(outputs)]
    assert_near(ours, expected, 2e-5)
    assert_gradients_near(ours, expected, tensors, 2e-5)
    switch.disable()
    torch.testing.assert_close(got, ask(tensors, targets, 3.0, 0.7, outputs, support, scored))


@pytest.mark.parametrize("wanted", OUTPUTS)
def test_only_what_is_wanted_is_given(wanted):
    got = ask(*operands(), outputs=(wanted,))
    given = [name for name, value in zip(OUTPUTS, got, strict=False) if value is not None]
    assert set(given) == {"log_probs", wanted} and got[5] is None


@pytest.mark.parametrize(
    "form", ["", "hidden", "weight", "bias", "weight bias", "hidden weight", "autocast"]
)
def test_types(device, form):
    """`form` names the operands that are float32. The others are bfloat16."""
    tensors, targets = operands(device, torch.bfloat16)
    pairs = zip(("hidden", "weight", "bias"), tensors, strict=True)
    given = [each.float() if name in form or form == "autocast" else each for name, each in pairs]
    with torch.autocast(device, torch.bfloat16, enabled=form == "autocast"):
        got = ask(given, targets)
    expected = exact(tensors, targets)
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}
    assert_near(got[:4], expected[:4], 2e-3)  # The logits are not rounded.
    assert_gradients_near(got[:1], expected[:1], tensors, 2e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_frozen_head_in_float32_peaks_no_higher_than_trls(dtype, device):
    hidden = torch.randn(256, 64, device=device, requires_grad=True)
    weight = torch.randn(16384, 64, device=device, dtype=dtype)
    targets = torch.randint(len(weight), (len(hidden),), device=device)

    def step():
        function = utils._ChunkedLogProbFunction
        log_probs = function.apply(hidden, weight, None, targets, 1.0, 1024, None, 1.0, ())[0]
        return log_probs, *torch.autograd.grad(log_probs.square().sum(), hidden)

    got, peak = step(), peak_bytes_on(device, step)
    counters = flashloss.stats()["trl"]
    if dtype == torch.float32:
        assert counters == {"fused": 3, "fallbacks": {}}
    else:
        assert counters["fallbacks"] == {
            "hidden states with more digits than the head, which we would have to copy": 3
        }
    switch.disable()
    assert_near(got, step(), 2e-5)
    assert peak <= peak_bytes_on(device, step)


@pytest.mark.parametrize("tokens", [0, 1, 2, 3, 5])
def test_frozen_head_with_fewer_logits_in_trls_tile_than_in_a_row(tokens, device):
    (hidden, weight, bias), targets = operands(device, tokens=tokens)
    tensors = hidden, weight.detach(), bias.detach()
    got, expected = ask(tensors, targets)[:2], exact(tensors, targets)[:2]
    assert_near(got, expected, 2e-5)
    assert_gradients_near(got, expected, [hidden], 2e-5)
    assert flashloss.stats()["trl"] == {"fused": 1, "fallbacks": {}}


def test_batch_without_a_label_gives_zero_gradients(device):
    tensors, targets = operands(device, tokens=0)
    got = ask(tensors, targets)
    assert all(each.shape == (0,) for each in got[:5])
    gradients = torch.autograd.grad(got[0].sum(), tensors)
    assert not any(gradient.any() for gradient in gradients)


def test_what_we_cannot_serve_goes_to_trl_and_is_counted():
    tensors, targets = operands()
    reason, options = "not positive", {"scale": -1.0}
    got = ask(tensors, targets, **options)
    ((counted, count),) = flashloss.stats()["trl"]["fallbacks"].items()
    assert reason in counted and count == 1 and flashloss.stats()["trl"]["fused"] == 0
    switch.disable()
    torch.testing.assert_close(got[:5], ask(tensors, targets, **options)[:5], rtol=0, atol=0)


class OtherArguments(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight, targets):
        raise NotImplementedError


@pytest.mark.parametrize(
    "name, value",
    [
        ("_ChunkedLogProbFunction", None),
        ("_ChunkedLogProbFunction", OtherArguments),
        ("FusedCausalLMOutput", dict),
    ],
)
def test_trl_that_has_changed_is_left_alone_with_a_warning(name, value, monkeypatch):
    switch.disable()
    monkeypatch.setattr(utils, name, value)
    function = utils._ChunkedLogProbFunction
    with pytest.warns(UserWarning, match=r"trl 1\.\S* is not supported.*supports trl 0.24 to 1.21"):
        switch.enable()
    assert utils._ChunkedLogProbFunction is function


def test_trl_that_is_too_old_gets_one_warning(monkeypatch):
    switch.disable()
    monkeypatch.setattr("trl.__version__", "0.19.1")
    with pytest.warns(UserWarning, match="trl 0.19.1 .* supports trl 0.24 to 1.21") as caught:
        for _ in range(2):
            switch.enable(), switch.disable()
    assert len(caught) == 1
