"""Every form in which a loss reaches our kernels, each beside its definition in stock PyTorch."""

from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F

import flashloss
from problems import head, labels_for, normal, probabilities_for, uniform

HEAD = "linear_cross_entropy"
TWO_HEADS = "linear_distillation_loss"
SCALES = ("logit_scale", "temperature")
SEQUENCE = 3
MORE_ARGUMENTS = {
    HEAD: ("linear_weight",),
    TWO_HEADS: ("linear_weight", "teacher_input", "teacher_weight"),
    "distillation_loss": ("teacher",),
}


def stock_cross_entropy(
    input,
    target,
    weight=None,
    *,
    reduction="mean",
    label_smoothing=0.0,
    dim=1,
    logit_scale=1.0,
    softcap=None,
    temperature=1.0,
    z_loss=0.0,
    sample_weight=1.0,
    normalizer=None,
    return_stats=False,
    partial_lse=None,
    inplace_backward=False,
):
    """What the API page says that `flashloss.cross_entropy` is. The last two change nothing."""
    z = input.movedim(dim, 1) * logit_scale
    z = (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature
    losses = F.cross_entropy(z, target, weight, reduction="none", label_smoothing=label_smoothing)
    if target.is_floating_point():
        kept, divisor = 1, losses.numel()
    else:
        kept = target != -100
        divisor = (kept if weight is None else weight[target.clamp(min=0)] * kept).sum()
    lse = z.logsumexp(1) * kept
    loss = (losses + z_loss * lse.square()) * sample_weight
    if reduction != "none":
        divisor = divisor if normalizer is None else normalizer
        loss = loss.sum() / divisor if reduction == "mean" else loss.sum()
    if not return_stats:
        return loss
    entropy = -(z.softmax(1) * z.log_softmax(1)).sum(1) * kept
    return loss, -F.cross_entropy(z, target, reduction="none"), lse, entropy


def stock_head(input, linear_weight, target, linear_bias=None, chunk_size=None, **options):
    logits = F.linear(input, linear_weight, linear_bias)
    return stock_cross_entropy(logits, target, dim=-1, **options)


def stock_distillation(
    input,
    teacher,
    target,
    beta=0.0,
    temperature=1.0,
    target_weight=0.0,
    reduction="mean",
    sample_weight=1.0,
    normalizer=None,
    return_stats=False,
):
    """What the distillation page says that `flashloss.distillation_loss` is."""
    log_q, log_p = ((logits / temperature).log_softmax(-1) for logits in (input, teacher))
    log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
    of_p, of_q = ((each.exp() * (each - log_m)).sum(-1) for each in (log_p, log_q))
    kept = target != -100
    divergence = {0: of_p, 1: of_q}.get(beta, beta * of_p + (1 - beta) * of_q) * kept
    loss = divergence + target_weight * F.cross_entropy(input, target, reduction="none")
    loss = loss * sample_weight
    if reduction != "none":
        divisor = kept.sum() if normalizer is None else normalizer
        loss = loss.sum() / divisor if reduction == "mean" else loss.sum()
    return (loss, divergence, -(log_q.exp() * log_q).sum(-1) * kept) if return_stats else loss


def stock_two_heads(
    input,
    linear_weight,
    teacher_input,
    teacher_weight,
    linear_bias=None,
    chunk_size=None,
    **options,
):
    student, teacher = F.linear(input, linear_weight, linear_bias), teacher_input @ teacher_weight.T
    return stock_distillation(student, teacher, **options)


def stock_focal_loss(input, target, alpha=0.25, gamma=2.0, reduction="none"):
    right = torch.lerp((-input).sigmoid(), input.sigmoid(), target)
    losses = F.binary_cross_entropy_with_logits(input, target, reduction="none")
    losses = losses * (1 - right) ** gamma
    if alpha >= 0:
        losses = losses * (1 - alpha + (2 * alpha - 1) * target)
    return losses if reduction == "none" else getattr(losses, reduction)()


BEYOND_STOCK = {
    HEAD: stock_head,
    TWO_HEADS: stock_two_heads,
    "distillation_loss": stock_distillation,
    "sigmoid_focal_loss": stock_focal_loss,
}


@dataclass(frozen=True)
class Form:
    loss: str
    route: str
    optional: tuple = ()  # the names of its optional tensors
    # "indices"; "shifted", which is `tokens[:, 1:]`; "values"; or "learned", which require grad
    targets: str = "indices"
    pixels: tuple = ()
    options: dict = field(default_factory=dict)

    @property
    def has_our_node(self):
        """The override serves NLL beneath stock's own autograd nodes."""
        return self.route != "override" or self.loss != "nll_loss"

    @property
    def overwrites_what_it_saved(self):
        holds_gradient = self.route == "override" and self.loss in ("cross_entropy", "l1_loss")
        return holds_gradient or "inplace_backward" in self.options

    def names(self, reduction):
        """Its tensor arguments."""
        names = ("input", "target", *MORE_ARGUMENTS.get(self.loss, ()), *self.optional)
        return tuple(name for name in names if name != "normalizer" or reduction == "mean")

    def is_differentiable(self, name):
        learned = name == "target" and self.targets == "learned"
        return learned or name in ("input", "linear_weight", "linear_bias", *SCALES)

    def stock_copies(self, name):
        """Whether stock saves a copy of this argument, so that its owner may reuse it."""
        if (self.route, self.loss, name) == ("override", "cross_entropy", "input"):
            return True
        if self.route == "override" and self.loss in ("l1_loss", "kl_div"):
            spares_input = name == "input" and self.targets != "learned"
            return spares_input or self.loss == "l1_loss" or "log_target" in self.options
        # A direct call does without that copy of probabilities, which is as large as the logits.
        smoothed = (
            self.route == "override" and self.targets == "values" and self.options == SMOOTHING
        )
        return name == "target" and (self.targets == "shifted" or smoothed)

    def draw(self, rows, classes, dtype, reduction, depth=0):
        """Its tensors by name, on the CPU. `partial_lse` follows from the input, later.

        The first sample's target class lies `depth` nats below where it was drawn.
        """
        pixels = (SEQUENCE,) if self.targets == "shifted" else self.pixels
        tensors = {}
        if self.loss in (HEAD, TWO_HEADS):
            x, matrix, target = head((rows, *pixels), classes, dtype, "cpu", hidden=8)
            tensors |= {"linear_weight": matrix, "linear_bias": matrix[:, 0].flip(0)}
        else:
            x = normal((rows, classes, *pixels), dtype, "cpu", spread=1.5)
            target = labels_for(x)
        if self.loss in (HEAD, "cross_entropy"):
            sunk = tensors["linear_bias"] if self.loss == HEAD else x.movedim(1, 0)
            sunk[target.flatten()[0]] -= depth
        if self.loss == TWO_HEADS:
            teacher = head(rows, classes, dtype, "cpu", hidden=16)
            tensors |= {"teacher_input": teacher[0], "teacher_weight": teacher[1]}
        if self.loss == "distillation_loss":
            tensors["teacher"] = normal(x.shape, dtype, "cpu", spread=1.5)
        if self.loss == "nll_loss":
            x = -x.abs()
        if self.loss == "binary_cross_entropy":
            x = uniform(x.shape, dtype, "cpu", 0.1, 0.9)
        tensors["sample_weight"] = uniform(target.shape, dtype, "cpu")
        if self.targets == "shifted":
            target = F.pad(target, (1, 0))
        elif self.targets != "indices":
            over_classes = self.loss == "cross_entropy"
            target = probabilities_for(x) if over_classes else uniform(x.shape, dtype, "cpu", 0, 1)
        tensors |= {"input": x, "target": target}
        tensors |= {name: uniform(classes, dtype, "cpu") for name in ("weight", "pos_weight")}
        if self.loss == "mse_loss":
            tensors["weight"] = uniform(x.shape, dtype, "cpu")
        real = torch.promote_types(dtype, torch.float32)
        tensors |= {name: uniform((), real, "cpu", 0.5, 1.5) for name in ("normalizer", *SCALES)}
        return {name: tensors[name] for name in self.names(reduction) if name != "partial_lse"}

    def function(self, ours):
        if ours and self.route == "direct":
            return getattr(flashloss, self.loss)
        if self.loss == "cross_entropy" and self.route == "direct":
            return stock_cross_entropy
        return BEYOND_STOCK.get(self.loss) or getattr(F, self.loss)

    def arguments(self, tensors, reduction):
        shifted = {"target": tensors["target"][:, 1:]} if self.targets == "shifted" else {}
        return tensors | shifted | self.options | {"reduction": reduction}


def differentiable_outputs(result):
    return (result,) if torch.is_tensor(result) else tuple(result[:4])


WEIGHT = ("weight",)
FACTORS = ("weight", "sample_weight", "normalizer")
BIAS = ("linear_bias",)
SMOOTHING = {"label_smoothing": 0.125}
EVERYTHING = SMOOTHING | {"logit_scale": 1.5, "softcap": 8.0, "temperature": 0.75, "z_loss": 0.01}
STATS = {"return_stats": True}
INPLACE = {"inplace_backward": True}
JSD = {"beta": 0.25, "temperature": 2.0, "target_weight": 0.5}
CHUNKS = {"chunk_size": 4}

STOCK_FORMS = {
    "ce": ("cross_entropy", {"optional": WEIGHT}),
    "ce-pixels": ("cross_entropy", {"optional": WEIGHT, "pixels": (2, 3), "options": SMOOTHING}),
    "ce-shifted": ("cross_entropy", {"targets": "shifted"}),
    "ce-probabilities": ("cross_entropy", {"optional": WEIGHT, "targets": "values"}),
    "ce-smoothed": ("cross_entropy", {"targets": "values", "options": SMOOTHING}),
    "ce-learned-target": ("cross_entropy", {"targets": "learned"}),
    "nll": ("nll_loss", {"optional": WEIGHT}),
    "nll-pixels": ("nll_loss", {"optional": WEIGHT, "pixels": (2, 3)}),
    "nll-shifted": ("nll_loss", {"targets": "shifted"}),
    "bce": ("binary_cross_entropy", {"optional": WEIGHT, "targets": "values"}),
    "bce-logits": (
        "binary_cross_entropy_with_logits",
        {"optional": ("weight", "pos_weight"), "targets": "learned"},
    ),
    "soft-margin": ("soft_margin_loss", {"targets": "values"}),
    "huber": ("huber_loss", {"targets": "values", "options": {"delta": 0.5}}),
    "l1": ("l1_loss", {"targets": "values"}),
    "l1-learned-target": ("l1_loss", {"targets": "learned"}),
    "kl": ("kl_div", {"targets": "values"}),
    "kl-logarithms": ("kl_div", {"targets": "learned", "options": {"log_target": True}}),
}

FORMS = {
    **{
        f"{route}-{name}": Form(loss, route, **fields)
        for route in ("override", "direct")
        for name, (loss, fields) in STOCK_FORMS.items()
    },
    "override-ce-unweighted": Form("cross_entropy", "override", pixels=(2, 3), options=SMOOTHING),
    "override-mse": Form("mse_loss", "override", targets="values", pixels=(2, 3)),
    "weighted-mse": Form("mse_loss", "direct", WEIGHT, "values"),
    "focal": Form("sigmoid_focal_loss", "direct", targets="values", options={"gamma": 1.5}),
    "options": Form("cross_entropy", "direct", FACTORS, options=EVERYTHING),
    "partial-lse": Form("cross_entropy", "direct", ("partial_lse",)),
    "stats": Form("cross_entropy", "direct", FACTORS, options=STATS),
    "inplace": Form("cross_entropy", "direct", WEIGHT, options=INPLACE),
    "inplace-stats": Form("cross_entropy", "direct", options=INPLACE | STATS),
    "scales": Form("cross_entropy", "direct", SCALES, options={"softcap": 8.0}),
    "inplace-scales": Form("cross_entropy", "direct", SCALES, options=INPLACE),
    "head": Form(HEAD, "direct", BIAS + FACTORS, options=EVERYTHING | CHUNKS),
    "head-shifted": Form(HEAD, "direct", targets="shifted"),
    "head-stats": Form(HEAD, "direct", BIAS + WEIGHT, options=STATS | CHUNKS),
    "head-scales": Form(HEAD, "direct", BIAS + SCALES, options=CHUNKS),
    "distillation": Form("distillation_loss", "direct"),
    "distillation-stats": Form("distillation_loss", "direct", FACTORS[1:], options=JSD | STATS),
    "two-heads": Form(TWO_HEADS, "direct", BIAS, options=CHUNKS | {"beta": 1.0}),
    "two-heads-stats": Form(TWO_HEADS, "direct", FACTORS[1:], options=JSD | STATS | CHUNKS),
}
FUSED_MODEL = "fused-model"
ALL_FORMS = FORMS | {FUSED_MODEL: Form(HEAD, "fuse_head", BIAS + WEIGHT)}

every_form = pytest.mark.parametrize("form", FORMS)
every_form_with_our_node = pytest.mark.parametrize(
    "form", [name for name, form in FORMS.items() if form.has_our_node]
)
