"""What programs do with logits of shape (batch, steps, classes), and a head to give them."""

import copy
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import flashloss

BATCH, STEPS, HIDDEN, CLASSES = 4, 6, 16, 37
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_head(device, dtype=torch.float32, bias=True):
    head = torch.nn.Linear(HIDDEN, CLASSES, bias, device=device)
    torch.nn.init.normal_(head.weight, std=0.5)
    return head.to(dtype)


def make_data(device):
    """`y` has a class for every token, `labels` ignores some, and `k` has three for each."""
    y = torch.randint(CLASSES, (BATCH, STEPS), device=device)
    mask = torch.rand(BATCH, STEPS, device=device) < 0.6
    mask[:, -1], mask[:, 0] = True, False
    return SimpleNamespace(
        y=y,
        mask=mask,
        labels=y.where(mask, -100),
        k=torch.randint(CLASSES, (BATCH, STEPS, 3), device=device),
        by_class=torch.rand(CLASSES, device=device) + 0.5,
        by_token=torch.rand(BATCH, STEPS, device=device) + 0.5,
    )


def ce(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def picked(values, y):
    return values.gather(-1, y.unsqueeze(-1)).squeeze(-1)


def entropy(logits):
    log_p = F.log_softmax(logits, dim=-1)
    return -(torch.exp(log_p) * log_p).sum(-1)


def entropy_by_logsumexp(logits):
    return torch.logsumexp(logits, dim=-1) - torch.sum(F.softmax(logits, dim=-1) * logits, dim=-1)


def smoothed(logits, d):
    """As transformers' LabelSmoother spells it."""
    negated, is_padding = -F.log_softmax(logits, dim=-1), ~d.mask.unsqueeze(-1)
    own = negated.gather(dim=-1, index=d.labels.clamp(min=0).unsqueeze(-1))
    total = negated.sum(dim=-1, keepdim=True, dtype=torch.float32)
    own.masked_fill_(is_padding, 0.0)
    total.masked_fill_(is_padding, 0.0)
    return 0.9 * own.sum() + 0.1 * total.sum() / CLASSES


def in_place(logits, d):
    logits.div_(0.7)
    logits = logits[:, 1:]
    logits *= 0.5
    return ce(logits.tanh_(), d.labels[:, 1:])


def rows_first(z, d):
    totals = torch.stack([row.logsumexp(-1) for row in z])
    return picked(z, d.y) - totals


def teacher_of(z):
    return z.detach() / 2


LOSSES = {
    "cross entropy": lambda z, d: ce(z.float(), d.labels),
    "module": lambda z, d: torch.nn.CrossEntropyLoss(d.by_class.to(z.dtype), label_smoothing=0.1)(
        z.flatten(0, 1), d.labels.flatten()
    ),
    "classes second": lambda z, d: F.cross_entropy(z.transpose(1, 2), d.labels, reduction="none"),
    "nll": lambda z, d: F.nll_loss(z.log_softmax(-1).view(-1, CLASSES), d.labels.view(-1)),
    "nll, classes second": lambda z, d: F.nll_loss(F.log_softmax(z.mT, 1), d.labels),
    "smoother": smoothed,
    "smoother with a cap": lambda z, d: smoothed((z / 3).tanh() * 3, d),
    "direct": lambda z, d: flashloss.cross_entropy(
        z, d.labels, dim=-1, softcap=3.0, temperature=0.8, z_loss=0.01, sample_weight=d.by_token
    ),
    "direct with statistics": lambda z, d: flashloss.cross_entropy(
        z, d.labels, dim=-1, logit_scale=0.5, return_stats=True
    )[:4],
    "direct nll": lambda z, d: flashloss.nll_loss(z.mT.log_softmax(1), d.labels),
    "distillation": lambda z, d: flashloss.distillation_loss(
        z, teacher_of(z), beta=0.5, temperature=2.0, mask=d.mask, softcap=4.0, teacher_softcap=2.0
    ),
}
LOG_PROBS = {
    "gather": lambda z, d: picked(z.log_softmax(-1), d.y),
    "gather by dimension": lambda z, d: torch.gather(
        F.log_softmax(z, dim=2, dtype=torch.float64), dim=2, index=d.y.unsqueeze(2)
    ),
    "gather K": lambda z, d: torch.log_softmax(z, -1).take_along_dim(d.k, -1),
    "probabilities": lambda z, d: z.softmax(-1).gather(-1, d.k),
    "minus logsumexp": lambda z, d: picked(z, d.y) - z.logsumexp(-1),
    "from logsumexp": lambda z, d: z.logsumexp(-1) - picked(z, d.y),
    "K minus logsumexp": lambda z, d: z.gather(-1, d.k) - z.logsumexp(-1, keepdim=True),
    "direct log_probs": lambda z, d: flashloss.log_probs(z, d.labels, temperature=0.7),
    "direct log_probs K": lambda z, d: flashloss.log_probs(z, d.k, softcap=2.0),
}
STATISTICS = {
    "logsumexp": lambda z, d: z.logsumexp(-1),
    "entropy": lambda z, d: entropy(z),
    "entropy of softmax": lambda z, d: (-z.softmax(-1) * z.log_softmax(-1)).sum(dim=-1),
    "entropy by logsumexp": lambda z, d: entropy_by_logsumexp(z / 2),
    "z-loss": lambda z, d: ce(z, d.labels) + 0.1 * z.logsumexp(-1).square().mean(),
    "accuracy": lambda z, d: (ce(z[:, 1:], d.labels[:, 1:]), z.detach().argmax(-1)),
    "entropy, then a pick": lambda z, d: (entropy(z), picked(z.log_softmax(-1), d.y)),
    "pick, then entropy": lambda z, d: (picked(z.log_softmax(-1), d.y), entropy(z)),
    "means": lambda z, d: (z.mean(), z[:, 1:].mean(-1), (z / 2).sum(-1), z.tanh().mean(-1)),
}
ON_THE_WAY = {
    "in place": in_place,
    "casts": lambda z, d: ce(
        z.to(str(z.device), torch.float32, True)
        .type(torch.float64)
        .to(d.by_class.double())
        .clone(),
        d.labels,
    ),
    "tokens turned": lambda z, d: ce(z.transpose(0, 1).unsqueeze(0).squeeze(0), d.labels.T),
    "narrow": lambda z, d: ce(z.narrow(1, 1, 4)[..., :-1], d.labels[:, 1:5].clamp(max=CLASSES - 2)),
    "bias": lambda z, d: ce(z + d.by_class.to(z.dtype), d.labels),
}
PIECES = {
    "rows": lambda z, d: torch.stack(
        [picked(row.log_softmax(-1), y) for row, y in zip(z, d.y, strict=True)]
    ),
    "logsumexp by rows": lambda z, d: picked(z, d.y) - torch.stack([r.logsumexp(-1) for r in z]),
    "logsumexp by rows first": rows_first,
    "indexed rows": lambda z, d: sum(ce(z[i] / 2, d.labels[i]) for i in range(BATCH)),
    "chunks": lambda z, d: sum(
        ce(part.float(), labels, reduction="sum")
        for part, labels in zip(z.chunk(3, dim=1), d.labels.chunk(3, dim=1), strict=True)
    ),
    "weighted chunks": lambda z, d: [
        ce(part, labels, weight=d.by_class.to(z.dtype), label_smoothing=0.2)
        for part, labels in zip(z.split(1), d.labels.split(1), strict=True)
    ],
    "K of each row": lambda z, d: [z[i].log_softmax(-1).gather(-1, d.k[i]) for i in range(BATCH)],
    "a row twice": lambda z, d: (ce(z[0], d.y[0]), ce(z[0], d.y[1]), ce(z[1], d.y[1])),
    "entropy by chunks": lambda z, d: torch.cat([entropy(c) for c in z.flatten(0, 1).split(5)]),
    "masked rows": lambda z, d: [ce(z[i][d.mask[i]], d.y[i][d.mask[i]]) for i in range(BATCH)],
}
FOLDED = LOSSES | LOG_PROBS | STATISTICS | ON_THE_WAY | PIECES


def write_to_a_row(z, d):
    z[0].mul_(2)
    return ce(z, d.labels)


def write_without_gradient(z, d):
    with torch.no_grad():
        z.div_(2)
    return ce(z, d.labels)


COMPUTED = {
    "topk": lambda z, d: z.topk(3).values,
    "probability targets": lambda z, d: F.cross_entropy(z.mT, (z.detach() / 2).softmax(-1).mT),
    "softmax over tokens": lambda z, d: picked(z.softmax(1), d.y) + z.mean(),
    "gather over tokens": lambda z, d: z.gather(1, d.k % STEPS),
    "gather of fewer rows": lambda z, d: z.log_softmax(-1).gather(-1, d.k[:2]),
    "nll of logits": lambda z, d: F.nll_loss(z.mT, d.labels),
    "fewer classes of a softmax": lambda z, d: picked(z.log_softmax(-1)[..., :-1], d.y // 2),
    "cross entropy of a softmax": lambda z, d: ce(z.softmax(-1), d.labels),
    "argmax of a negation": lambda z, d: (-z.log_softmax(-1)).argmax(-1),
    "argmax of all": lambda z, d: z.argmax(),
    "two temperatures": lambda z, d: (z.softmax(-1) * (z / 2).log_softmax(-1)).sum(-1),
    "two rows": lambda z, d: (z[0].softmax(-1) * z[1].log_softmax(-1)).sum(-1),
    "half a gradient": lambda z, d: (z.detach().softmax(-1) * z).sum(-1),
    "single tokens": lambda z, d: torch.stack([row.logsumexp(-1) for row in z[0]]),
    "write to a row": write_to_a_row,
    "write without gradient": write_without_gradient,
    "after the loss": lambda z, d: (ce(z, d.labels), z.square().mean()),
}


def flattened(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def total_of(results):
    """One number that gives each element of the results an upstream gradient of its own."""
    parts = [each.double().flatten() for each in results if each.requires_grad]
    values = torch.cat(parts) if parts else None
    return parts and (values * torch.linspace(0.5, 1.5, len(values), device=values.device)).sum()


def run(program, head, hidden, data, wrap=lambda function: function):
    """The program's results, and the gradients of the hidden states and of the head."""
    hidden = hidden.detach().requires_grad_()
    results = flattened(wrap(lambda hidden: program(head(hidden), data))(hidden))
    leaves = [hidden, *(each for each in head.parameters() if each.requires_grad)]
    total = total_of(results)
    return results, torch.autograd.grad(total, leaves) if isinstance(total, torch.Tensor) else []


def fused_copy(head):
    return flashloss.fuse_head(copy.deepcopy(head))


def assert_close(ours, exact, dtype=torch.float32):
    for index, (got, expected) in enumerate(zip(ours, exact, strict=True)):
        assert got.shape == expected.shape
        if got.is_floating_point():
            error = (got.double() - expected).norm() / expected.double().norm()
            assert error < TOLERANCES[dtype], f"result {index}"
        elif dtype == torch.float32:
            assert torch.equal(got, expected)


def compare(program, head, dtype=torch.float32, autocast=False, wrap=lambda function: function):
    """Checks values and dtypes, and returns the counters."""
    device = head.weight.device.type
    hidden, data = torch.randn(BATCH, STEPS, HIDDEN, device=device).to(dtype), make_data(device)
    exact = run(program, copy.deepcopy(head).to(dtype).double(), hidden.double(), data)
    casting = torch.autocast(device, dtype if autocast else None, enabled=autocast)
    head, hidden = (head, hidden.float()) if autocast else (head.to(dtype), hidden)
    stock = run(program, head, hidden, data, casting)
    flashloss.reset_stats()
    ours = run(program, fused_copy(head), hidden, data, lambda function: wrap(casting(function)))
    for got, theirs, expected in zip(ours, stock, exact, strict=True):
        assert [(type(t), t.dtype, t.requires_grad) for t in got] == [
            (type(t), t.dtype, t.requires_grad) for t in theirs
        ]
        assert_close(got, expected, dtype)
    return flashloss.stats()["fuse_head"]


def assert_fused(counters):
    assert counters["fused"] > 0 and counters["fallbacks"] == {}
