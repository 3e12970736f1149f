"""`fuse_head` and the rewrite of compiled code fold the same steps between a head and its loss."""

# ruff: noqa: F401, F811  (fixtures are imported, and then named as arguments)
import pytest
import torch
import torch.nn.functional as F

import flashloss
from compiling import (
    CLASSES,
    STEPS,
    assert_like_stock,
    compiler,
    draw,
    outcomes,
    step,
    tiny_losses_count,
)
from stock import assert_agree, copied

KEPT = CLASSES - 3


def flat(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def fewer(labels):
    return labels.clamp(max=KEPT - 1)


# Each takes the logits of a head that has a bias, one more value for each class, and the labels.
FORMS = {
    "cast by keyword": lambda x, b, t: flat(x.to(dtype=torch.float32), t),
    "scale by keyword": lambda x, b, t: flat(torch.div(input=x, other=2), t),
    "transpose": lambda x, b, t: F.cross_entropy(x.transpose(1, 2) / 2, t),
    "mT": lambda x, b, t: F.cross_entropy(x.tanh().mT, t),
    "permute": lambda x, b, t: F.cross_entropy(x.permute(0, 2, 1).contiguous(), t),
    "movedim": lambda x, b, t: F.cross_entropy(
        x.view(-1, 1, STEPS, CLASSES).movedim(-1, 1), t[:, None]
    ),
    "two learned scales": lambda x, b, t: flat(x * b[0].exp() / b[1].exp(), t),
    "second bias": lambda x, b, t: flat(x + b, t),
    "bias after a view": lambda x, b, t: flat(b + x.flatten(0, 1).float(), t),
    "bias, then fewer classes": lambda x, b, t: flat((x + b)[..., :KEPT], fewer(t)),
    "fewer classes, then a bias": lambda x, b, t: flat(x[..., :KEPT] + b[3:], fewer(t)),
    "later classes of a softcap": lambda x, b, t: flat((x / 2).tanh()[..., 3:] * 2, fewer(t)),
    "tokens and classes at once": lambda x, b, t: flat(x[:, :-1, :KEPT], fewer(t)[:, 1:]),
    "two slices": lambda x, b, t: flat(x[:, 1:][:, :-1], t[:, 2:]),
    "slice of a view": lambda x, b, t: flat(x.view(-1, CLASSES)[:-1], t.view(-1)[1:]),
    "every other token": lambda x, b, t: flat(x[:, ::2], t[:, ::2]),
}
every_form = pytest.mark.parametrize("name", FORMS)


def with_head(form):
    return lambda h, w, b, t: form(F.linear(h, w, b), b.flip(0), t)


def with_fused_head(form, wrap=lambda model: model):
    pytest.importorskip("transformers")
    from tiny_model import TinyModel

    class Model(TinyModel):
        def forward(self, hidden, labels, values):
            return (form(self.lm_head(hidden), values, labels),)

    def run(h, w, b, t):
        model = flashloss.integrations.transformers.fuse_head(Model(w, b).train())
        return wrap(model)(h, labels=t, values=b.flip(0))

    return run


def assert_fused(function, form, arguments, precision=torch.float32):
    flashloss.reset_stats()
    ours = step(function, *copied(arguments))
    assert flashloss.stats()["fuse_head"] == {"fused": 1, "fallbacks": {}}
    assert_agree(ours, step(with_head(form), *copied(arguments, None, torch.float64)), precision)


@every_form
@pytest.mark.parametrize("dynamic", [False, True])
def test_rewrite_folds_it_into_the_head(name, dynamic, device, override, compiler):
    function = with_head(FORMS[name])
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic or None)
    assert_like_stock(compiled, function, draw(device))
    assert outcomes() == (1, {})
    assert "mm.default" not in compiler


@every_form
def test_head_that_stays_in_the_graph_folds_it_under_autocast(name, device, override, compiler):
    def function(*arguments):
        with torch.autocast(device, torch.bfloat16):
            return with_head(FORMS[name])(*arguments).exp2()  # This keeps it from being lifted.

    compiled = torch.compile(function, fullgraph=True)
    assert_like_stock(compiled, function, draw(device, batch=12), torch.bfloat16)
    assert outcomes() == (1, {}) and "_head_forward" in compiler


@every_form
def test_fuse_head_folds_it(name, device):
    assert_fused(with_fused_head(FORMS[name]), FORMS[name], draw(device))


@every_form
def test_fuse_head_folds_it_when_traced(name, device):
    torch.compiler.reset()
    traced = with_fused_head(FORMS[name], torch.compile(backend="eager", fullgraph=True))
    assert_fused(traced, FORMS[name], draw(device))


def test_bias_after_a_cast_is_not_rounded(device, override, compiler):
    def function(h, w, b, t):
        return flat(F.linear(h, w).float() + (b + 300), t)

    h, w, b, t = draw(device, torch.bfloat16, batch=9)
    arguments = h, w, (b.detach() * 2).round().mul(4).requires_grad_(), t  # Adding 300 is exact.
    assert_like_stock(torch.compile(function, fullgraph=True), function, arguments)
    assert outcomes() == (1, {}) and "mm.default" not in compiler


@pytest.mark.filterwarnings("ignore:fuse_head")
def test_hook_after_the_loss_sees_the_gradient_with_the_classes_second(device):
    seen = []

    def form(x, b, t):
        logits = x.transpose(1, 2) * 2
        loss = F.cross_entropy(logits, t)
        logits.register_hook(seen.append)
        return loss

    arguments = draw(device)
    flashloss.reset_stats()
    assert_agree(step(with_fused_head(form), *arguments), step(with_head(form), *arguments))
    assert flashloss.stats()["fuse_head"]["fused"] == 1
    assert_agree(seen[0], seen[1])


@pytest.mark.parametrize(
    "form",
    [
        lambda x, b, t: flat(x.tanh().transpose(1, 2), t.new_zeros(3, CLASSES)),
        lambda x, b, t: F.cross_entropy(x.transpose(1, 2)[..., :-1], t[:, 1:]),
        lambda x, b, t: F.cross_entropy(x.transpose(1, 2) + b[:11], t),
        lambda x, b, t: F.cross_entropy(x.tanh(), t.new_zeros(3, CLASSES)),
        lambda x, b, t: flashloss.integrations.transformers.causal_lm_loss(
            x.tanh().mT, None, 11, shift_labels=t.new_zeros(3, CLASSES)
        ),
    ],
)
def test_tokens_are_never_taken_for_the_classes(form, device, override, compiler):
    function, arguments = with_head(form), draw(device)
    flashloss.reset_stats()
    with pytest.warns(UserWarning, match="needs their values"):
        ours = step(with_fused_head(form), *arguments)
    assert flashloss.stats()["fuse_head"]["fused"] == 0
    assert_agree(ours, step(function, *arguments))
    assert_like_stock(torch.compile(function, fullgraph=True), function, arguments)
