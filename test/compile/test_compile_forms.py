"""Which ways of writing a loss the rewrite serves, and that the others keep their results."""

# ruff: noqa: F401, F811  (fixtures are imported, and then named as arguments)
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flashloss
from compiling import (
    CLASSES,
    STEPS,
    assert_like_stock,
    compiler,
    draw,
    outcomes,
    tiny_losses_count,
)
from flashloss._fusion.compiled import policy, rewrite
from flashloss._fusion.rules import formula


def flat(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), **options)


def busy(loss):
    """Makes a loss impossible to lift."""
    return loss.sin()


# ---- Served. Each takes hidden states, a weight, a bias and labels.


def nanogpt(h, w, b, t):
    logits = F.linear(h, w)
    return flat(logits, t.masked_fill(t < 5, -1), ignore_index=-1), logits


def nanogpt_loss_alone(h, w, b, t):
    return nanogpt(h, w, b, t)[0]


def nanochat(h, w, b, t):
    logits = F.linear(h, w, b)[..., : CLASSES - 3].float()
    return flat(2 * torch.tanh(logits / 2), t.clamp(max=CLASSES - 4))


def torchtitan(h, w, b, t):
    logits = F.linear(h, w).flatten(0, 1).float()
    return F.cross_entropy(logits, t.flatten(0, 1), reduction="sum") / (t >= 0).sum()


def shifted_logits(h, w, b, t):
    logits = F.linear(h, w).float()
    return flat(logits[..., :-1, :].contiguous(), t[..., 1:].contiguous()), logits


def shifted_head(h, w, b, t):
    logits = (h @ w.T + b)[:, :-1].to(dtype=torch.float32)
    return F.cross_entropy(logits.reshape(-1, CLASSES), t[:, 1:].reshape(-1), label_smoothing=0.1)


def scaled_capped_and_tempered(h, w, b, t):
    logits = torch.tanh(0.5 * F.linear(h, w, b).float() / 0.4) * 0.4 / 0.7
    return flat(logits, t, weight=b.detach().float().abs())


def learned_temperature(h, w, b, t):
    return flat(torch.tanh(F.linear(h, w).float() / b.float().exp().mean() / 2) * 2, t)


def learned_scale(h, w, b, t):
    products = h @ w.T
    return flat(-b.float().exp().mean() * products.float(), t), products


def returned_after_softcap(h, w, b, t):
    logits = torch.tanh(F.linear(h, w).float() / 3) * 3
    return flat(logits, t), logits


def transposed(h, w, b, t):
    return F.cross_entropy(F.linear(h, w).float().transpose(1, 2), t)


def spatial(h, w, b, t):
    logits = w @ h.mT
    return F.cross_entropy(logits.float() * 2, t), logits


def log_softmax_and_nll(h, w, b, t):
    log_probs = F.log_softmax(F.linear(h, w), -1, dtype=torch.float32)
    return F.nll_loss(log_probs.view(-1, CLASSES), t.view(-1), ignore_index=3)


def log_softmax_and_gather(h, w, b, t):
    logits = F.linear(h, w)[:, :-1].float() / 0.7
    return logits.log_softmax(-1).gather(-1, t[:, 1:, None]).squeeze(-1)


def gather_minus_logsumexp(h, w, b, t):
    logits = F.linear(h, w.detach()).float()
    return torch.gather(logits, -1, t.unsqueeze(-1)).squeeze(-1) - torch.logsumexp(logits, dim=-1)


def logsumexp_minus_gather(h, w, b, t):
    logits = F.linear(h, w).float()
    return logits.logsumexp(2, keepdim=True) - logits.gather(2, t[..., None])


def with_accuracy(h, w, b, t):
    logits = F.linear(h, w)
    loss = flat(logits.float(), t)
    with torch.no_grad():
        return loss, (logits.argmax(-1) >= 0).sum(), logits


def accumulated_in_place(h, w, b, t):
    labels = t.clone()
    labels[:, 0] = -100
    loss = flat(F.linear(h, w).float(), labels)
    loss += 0.1 * b.float().square().mean()
    loss /= 4
    return loss


def without_gradient(h, w, b, t):
    with torch.no_grad():
        return flat(F.linear(h, w).float(), t, reduction="none")


def head_without_gradient(h, w, b, t):
    with torch.no_grad():
        logits = F.linear(h, w)
    return flat(logits.float(), t) + b.float().sum()


def followed_by_much(h, w, b, t):
    return busy(flat(F.linear(h, w).float(), t))


def labels_reused(h, w, b, t):
    labels = t.clone()
    loss = flat(F.linear(h.detach(), w.detach()).float(), labels)
    labels.zero_()
    return loss, labels


def weight_written_before_the_loss(h, w, b, t):
    own = w.detach().clone()
    logits = F.linear(h.detach(), own)
    own.mul_(2)
    return flat(logits.float(), t), own


def weight_written_through_data(h, w, b, t):
    own = w.detach().clone()
    logits = F.linear(h.detach(), own)
    own.data.mul_(2)
    return flat(logits.float(), t)


def weight_averaged_after_the_loss(h, w, b, t):
    own = w.detach().clone()
    loss = flat(F.linear(h.detach(), own).float(), t)
    torch._foreach_mul_([own], 0.5)
    return loss, own


def checkpointed(h, w, b, t):
    return checkpoint(lambda z: flat(z.float(), t), F.linear(h, w), use_reentrant=False)


def after_a_checkpoint(h, w, b, t):
    return flat(F.linear(checkpoint(torch.sin, h, use_reentrant=False), w).float(), t)


def gather_of_a_view(h, w, b, t):
    return F.linear(h, w.detach()).float().log_softmax(-1).flatten(0, 1).gather(1, t.view(-1, 1))


def by_keyword(h, w, b, t):
    logits = torch.transpose(x=(h @ torch.t(input=w)).float(), dim0=1, dim1=2)
    return torch.clone(input=F.cross_entropy(logits, t))


def by_numpy_keyword(h, w, b, t):
    logits = F.linear(h, w.detach()).float()
    picked = torch.squeeze(a=torch.gather(x=logits, axis=-1, index=t[..., None]), axis=-1)
    return picked - torch.logsumexp(x=logits, axis=-1, keepdims=False)


# Whether our head runs, and whether it or the loss runs outside the graph.
SERVED = {
    nanogpt: "lifted",
    nanogpt_loss_alone: "lifted head",
    nanochat: "lifted head",
    torchtitan: "lifted head",
    shifted_logits: "lifted",
    shifted_head: "lifted head",
    scaled_capped_and_tempered: "lifted head",
    learned_temperature: "lifted head",
    learned_scale: "lifted",
    returned_after_softcap: "lifted",
    transposed: "lifted head",
    spatial: "lifted",
    log_softmax_and_nll: "lifted head",
    log_softmax_and_gather: "",
    gather_minus_logsumexp: "lifted head",
    logsumexp_minus_gather: "",
    with_accuracy: "lifted",
    accumulated_in_place: "lifted head",
    without_gradient: "lifted head",
    head_without_gradient: "",
    followed_by_much: "head",
    labels_reused: "head",
    weight_written_before_the_loss: "",
    weight_written_through_data: "",
    weight_averaged_after_the_loss: "head",
    checkpointed: "",
    after_a_checkpoint: "lifted head",
    gather_of_a_view: "lifted head",
    by_keyword: "lifted head",
    by_numpy_keyword: "lifted head",
}


@pytest.fixture
def heads(monkeypatch):
    """Records the dtype of each call of our head by the replacement."""
    types = []

    def record(hidden, *arguments, **keywords):
        types.append(hidden.dtype)
        return flashloss.linear_cross_entropy(hidden, *arguments, **keywords)

    monkeypatch.setattr(formula, "linear_cross_entropy", record)
    return types


@pytest.mark.parametrize("form", SERVED, ids=lambda form: form.__name__)
def test_served(device, override, compiler, heads, form):
    arguments = draw(device, torch.bfloat16)
    assert_like_stock(torch.compile(form, fullgraph=True), form, arguments)
    assert outcomes() == (1, {})
    assert bool(heads) == ("head" in SERVED[form])
    assert ("flashloss" not in compiler) == ("lifted" in SERVED[form])
    assert "softmax" not in compiler and "logsumexp" not in compiler
    if "head" in SERVED[form]:
        assert "mm.default" not in compiler


@pytest.mark.parametrize(
    "form",
    [form for form, how in SERVED.items() if how == "lifted head"] + [nanogpt, shifted_logits],
    ids=lambda form: form.__name__,
)
def test_float32_is_exact(override, device, compiler, form):
    assert_like_stock(torch.compile(form, fullgraph=True), form, draw(device))
    assert outcomes() == (1, {})


# ---- Left to Inductor


def with_z_loss(h, w, b, t):
    logits = F.linear(h, w)
    return flat(logits, t) + 0.1 * logits.logsumexp(-1).square().mean()


def with_entropy(h, w, b, t):
    log_probs = F.linear(h, w).log_softmax(-1)
    return log_probs.gather(-1, t[..., None]) + log_probs.exp().mul(log_probs).sum(-1, True)


def learned_temperature_after_softcap(h, w, b, t):
    return flat(F.linear(h, w).tanh() * b[0], t)


def negative_scale(h, w, b, t):
    return flat(F.linear(h, w) * -2.0, t)


def two_softcaps(h, w, b, t):
    return flat(F.linear(h, w).tanh().mul(3).tanh(), t)


def scaled_in_place(h, w, b, t):
    logits = F.linear(h, w)
    view = logits.view(-1, CLASSES)
    logits /= 2
    return F.cross_entropy(view, t.view(-1))


def written_after_log_softmax(h, w, b, t):
    logits = F.linear(h, w)
    log_probs = logits.log_softmax(-1)
    logits.mul_(2)
    return log_probs.gather(-1, t[..., None])


def returned_and_followed_by_much(h, w, b, t):
    logits = F.linear(h, w)
    return busy(flat(logits, t)), logits


def unreduced_float32(h, w, b, t):
    return flat(F.linear(h, w), t, reduction="none")


def written_after_the_loss(h, w, b, t):
    logits = F.linear(h, w)
    return flat(logits, t), logits.detach().zero_()


def returned_softcap_and_tempered(h, w, b, t):
    logits = F.linear(h, w).tanh()
    return flat(logits / 2, t), logits


def logits_that_only_the_graph_has(h, w, b, t):
    return F.cross_entropy(w.bfloat16() @ h.bfloat16().mT, t).float()


def last_tokens(h, w, b, t):
    return flat((h @ w.T.contiguous())[:, -3:].contiguous(), t[:, -3:].contiguous())


def first_rows_gathered(h, w, b, t):
    return F.linear(h, w).log_softmax(-1).gather(-1, t[:, :4, None])


def probabilities(h, w, b, t):
    logits = F.linear(h, w).flatten(0, 1)
    return F.cross_entropy(logits, logits.detach().flip(0).softmax(-1))


def under_a_transform(h, w, b, t):
    return torch.func.grad(lambda h: flat(F.linear(h, w.detach()), t))(h.detach())


def in_a_branch(h, w, b, t):
    logits = F.linear(h, w).detach()
    return torch.cond(t.sum() >= 0, lambda z: flat(z, t), lambda z: z.sum(), (logits,))


FUSED = "Inductor fuses the logits into the loss"
LEFT = {
    with_z_loss: "logits have another gradient",
    with_entropy: "log-probabilities are used elsewhere",
    learned_temperature_after_softcap: FUSED,
    negative_scale: FUSED,
    two_softcaps: FUSED,
    scaled_in_place: FUSED,
    written_after_log_softmax: "operands change on the way",
    returned_and_followed_by_much: "logits are returned, and much follows the loss",
    unreduced_float32: "float32 logits without the one-pass gradient",
    returned_softcap_and_tempered: FUSED,
    written_after_the_loss: "operands change before the backward",
    logits_that_only_the_graph_has: "Inductor writes the gradient over the logits",
    last_tokens: "Inductor holds only a slice of the logits",
    first_rows_gathered: "gather may leave rows out",
    probabilities: "probability targets",
    under_a_transform: "tensor subclass",
    in_a_branch: "inside a higher-order operator",
    (lambda h, w, b, t: F.nll_loss(F.linear(h, w)[0], t[0])): "nll_loss without log_softmax",
    (lambda h, w, b, t: F.soft_margin_loss(h, h.detach().sign())): "pointwise loss",
    (lambda h, w, b, t: F.mse_loss(h, h.detach().sign())): "pointwise loss",
}


@pytest.mark.parametrize("form", LEFT, ids=lambda form: form.__name__)
def test_left_with_its_reason(device, override, compiler, form):
    precision = torch.bfloat16 if form is logits_that_only_the_graph_has else None  # its own dtype
    assert_like_stock(torch.compile(form, fullgraph=True), form, draw(device), precision)
    assert outcomes() == (0, {LEFT[form]: 1})
    assert "flashloss" not in compiler


def test_graph_that_the_rewrite_trips_over_runs_as_stock(device, override, compiler, monkeypatch):
    monkeypatch.setattr(rewrite, "absorb", lambda loss, timeline: loss.root.args[9])
    assert_like_stock(torch.compile(torchtitan, fullgraph=True), torchtitan, draw(device))
    assert outcomes() == (0, {"graph not understood": 1})


def test_keywords_with_the_switch_off(device, compiler):
    compiled = torch.compile(by_numpy_keyword, fullgraph=True)
    assert_like_stock(compiled, by_numpy_keyword, draw(device))
    assert outcomes() == (0, {})


def test_size_decides_between_inductor_the_loss_and_the_head(
    device, override, compiler, heads, monkeypatch
):
    monkeypatch.setattr(policy, "FEWEST_LOGITS", 3 * STEPS * CLASSES)
    monkeypatch.setattr(policy, "FEWEST_HEAD_LOGITS", 4 * STEPS * CLASSES)
    form = gather_minus_logsumexp
    compiled = torch.compile(form, dynamic=False)
    for batch, outcome in [(2, (0, {"small loss": 1})), (3, (1, {})), (4, (1, {}))]:
        assert_like_stock(compiled, form, draw(device, torch.bfloat16, batch))
        assert outcomes() == outcome and bool(heads) == (batch == 4)


def test_head_whose_sums_outweigh_the_logits_is_left(device, override, compiler):
    compiled = torch.compile(followed_by_much, fullgraph=True)
    assert_like_stock(compiled, followed_by_much, draw(device, torch.bfloat16, batch=1))
    assert outcomes() == (0, {"Inductor writes the gradient over the logits": 1})


@pytest.mark.parametrize("dtype, offset", [(torch.float16, -1e5), (torch.bfloat16, 300)], ids=str)
def test_float32_bias_after_an_autocast_head_is_not_rounded(
    device, override, compiler, heads, dtype, offset
):
    def bart(h, w, b, t):
        bias = b + offset * (torch.arange(CLASSES, device=device) % 2)
        with torch.autocast(device, dtype):
            return flat(F.linear(h, w) + bias, t, label_smoothing=0.1)

    assert_like_stock(torch.compile(bart, fullgraph=True), bart, draw(device), dtype)
    assert outcomes() == (1, {}) and set(heads) == {dtype}


def test_float32_bias_is_not_rounded_into_a_16_bit_head(device, override, compiler):
    def biased(h, w, b, t):
        return flat(F.linear(h, w) + (b.float() + 300), t)

    assert_like_stock(torch.compile(biased, fullgraph=True), biased, draw(device, torch.bfloat16))
    assert outcomes() == (1, {})


def test_write_through_out_is_kept(device, override, compiler):
    @torch.no_grad()
    def score(logits, index, result):
        torch.gather(logits.log_softmax(-1), -1, index, out=result)

    logits, index = torch.randn(4, CLASSES, device=device), torch.arange(4, device=device)[:, None]
    result = logits.new_zeros(4, 1)
    torch.compile(score, fullgraph=True)(logits, index, result)
    torch.testing.assert_close(result, logits.log_softmax(-1).gather(-1, index))


def test_unreduced_head_runs_if_it_may_keep_its_logits(device, override, compiler, heads):
    with flashloss.configure(max_saved_bytes=1 << 20):
        compiled = torch.compile(log_softmax_and_gather)
        assert_like_stock(compiled, log_softmax_and_gather, draw(device))
    assert outcomes() == (1, {}) and heads


def test_several_losses_are_lifted_together(device, override, compiler):
    def two_heads(h, w, b, t):
        main = flat(F.linear(h, w), t)
        return main + 0.3 * flat(F.linear(h.sin() * main.detach().new_ones(()), w), t.flip(1))

    def independent(h, w, b, t):
        main = flat(F.linear(h, w), t)
        return main + 0.3 * flat(F.linear(h.sin(), w, b), t.flip(1))

    assert_like_stock(torch.compile(independent, fullgraph=True), independent, draw(device))
    assert outcomes() == (2, {}) and "flashloss" not in compiler
    assert_like_stock(torch.compile(two_heads, fullgraph=True), two_heads, draw(device))
    assert outcomes() == (2, {})
