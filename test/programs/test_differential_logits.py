"""Random programs on deferred logits, against stock. `--programs` says how many.

A program is a seed. It draws what is done to the logits before and after their losses, a backward
and an optimizer's step. A failure prints the program's statements.
"""

import copy
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flashloss
from logit_programs import ce, entropy, entropy_by_logsumexp, flattened, picked

pytestmark = pytest.mark.filterwarnings("ignore:fuse_head")

BATCHES = 8
HIDDEN, CLASSES = 8, 13


def in_place(operation):
    def step(z, p):
        operation(z, p)
        return z

    return step


def hook(z, p):
    if z.grad_fn is not None:
        z.register_hook(lambda gradient: None if gradient is None else gradient * -2)
    return []


STEPS = {
    "scale": lambda z, p: z / 0.8,
    "cap": lambda z, p: (z / 2).tanh() * 2,
    "learned scale": lambda z, p: z * p.scale,
    "bias": lambda z, p: z + p.bias[: z.shape[-1]],
    "each token's scale": lambda z, p: z / (p.random(*z.shape[:-1], 1) + 0.5),
    "double": lambda z, p: z.double(),
    "clone": lambda z, p: z.clone(),
    "contiguous": lambda z, p: z.contiguous(),
    "detach": lambda z, p: z.detach(),
    "flatten": lambda z, p: z.reshape(-1, z.shape[-1]),
    "shift": lambda z, p: z[..., 1:, :] if z.shape[-2] > 1 else z,
    "turn": lambda z, p: z.transpose(0, -2),
    "row": lambda z, p: z[p.draw.randrange(len(z))] if z.ndim > 2 else z[None],
    "chunks": lambda z, p: z.chunk(2, -2),
    "rows": lambda z, p: list(z) if z.ndim > 2 else z.split(3),
    "mask": lambda z, p: z[p.mask(z)],
    "fewer classes": lambda z, p: z[..., :-1] if z.shape[-1] > 9 else z,
    "log_softmax": lambda z, p: z.log_softmax(-1),
    "softmax": lambda z, p: z.softmax(-1),
    "negate": lambda z, p: -z,
    "divide in place": in_place(lambda z, p: z.div_(1.25)),
    "bias in place": in_place(lambda z, p: z.add_(p.bias[: z.shape[-1]])),
    "sum of two": lambda z, p: z + p.like(z),
    "product of two": lambda z, p: z.softmax(-1) * p.like(z),
}
ENDINGS = {
    "mean": lambda z, p: ce(z, p.labels(z)),
    "each token": lambda z, p: ce(z, p.labels(z), reduction="none", label_smoothing=0.1),
    "weighted": lambda z, p: ce(z, p.labels(z), weight=(p.random(z.shape[-1]) + 1).to(z.dtype)),
    "nll": lambda z, p: F.nll_loss(z.log_softmax(-1).flatten(0, -2), p.labels(z).flatten()),
    "direct": lambda z, p: flashloss.cross_entropy(
        z, p.labels(z), dim=-1, z_loss=0.1, temperature=p.scale, return_stats=True
    )[:4],
    "distillation": lambda z, p: flashloss.distillation_loss(z, p.like(z).detach() * 0.5),
    "log-probability": lambda z, p: picked(z.log_softmax(-1), p.classes(z)),
    "picks": lambda z, p: z.gather(-1, p.classes(z, 2)),
    "difference": lambda z, p: z.logsumexp(-1) - picked(z, p.classes(z)),
    "logsumexp": lambda z, p: z.logsumexp(-1, keepdim=True),
    "entropy": lambda z, p: entropy(z),
    "entropy by logsumexp": lambda z, p: entropy_by_logsumexp(z),
    "argmax": lambda z, p: z.argmax(-1),
    "sums": lambda z, p: z.sum(-1),
}
OTHER_USES = {
    "read": lambda z, p: z.sin(),
    "read without a graph": lambda z, p: z.data + 0,
    "overwrite": lambda z, p: z.detach()[..., 0].fill_(-3.0) + 0,
    "hook": hook,
    "checkpoint": lambda z, p: checkpoint(entropy, z, use_reentrant=False),
}
CHANGES = {
    "fused step": lambda p: torch.optim.SGD(p.leaves[1:], lr=0.01, fused=True).step(),
    "unseen write": lambda p: p.head.weight.data.mul_(0.5),
    "write to the bias": lambda p: p.bias.data.add_(p.random(CLASSES)),
}


class Program:
    def __init__(self, seed, device, is_fused):
        self.draw, self.device, self.statements = random.Random(seed), device, []
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.draw.choice((torch.float32, torch.float64))
        torch.manual_seed(seed)
        head = torch.nn.Linear(HIDDEN, CLASSES, self.draw.random() < 0.5).to(device, self.dtype)
        head.requires_grad_(self.draw.random() < 0.8)
        self.head = flashloss.fuse_head(copy.deepcopy(head)) if is_fused else head
        self.hidden = (3 * self.random(3, self.draw.choice((2, 5)), HIDDEN)).requires_grad_()
        self.scale = (self.random() + 0.5).requires_grad_()
        self.bias = self.random(CLASSES).requires_grad_()
        self.leaves = [self.hidden, self.scale, self.bias, *self.head.parameters()]
        self.logits, self.losses, self.seen = [], [], []

    def random(self, *shape):
        return torch.rand(shape, generator=self.generator).to(self.device, self.dtype)

    def classes(self, z, *picks):
        return (self.random(*z.shape[:-1], *picks) * z.shape[-1]).long()

    def mask(self, z):
        mask = self.random(*z.shape[:-1]) < 0.7
        mask.view(-1)[0] = True
        return mask

    def labels(self, z):
        return self.classes(z).where(self.mask(z), -100)

    def like(self, z):
        return self.draw.choice([each for each in self.logits if each.shape == z.shape])

    def apply(self, table):
        name = self.draw.choice([*table])
        place = max(self.draw.randrange(len(self.logits)) for _ in range(2))
        has_gradient = self.draw.random() < 0.9
        self.statements.append(f"{name} of {place}" + " under no_grad" * (not has_gradient))
        with torch.set_grad_enabled(has_gradient):
            return flattened(table[name](self.logits[place], self))

    def take(self, results):
        self.seen += [each.detach().clone() for each in results]
        self.losses += [
            (each * self.random(*each.shape)).sum() for each in results if each.requires_grad
        ]

    def forward(self):
        has_gradient = self.draw.random() < 0.9
        self.statements.append("forward" + " under no_grad" * (not has_gradient))
        with torch.set_grad_enabled(has_gradient):
            # In two dimensions stock's logits are no view, whose hooks would act otherwise.
            logits = self.head(self.hidden.flatten(0, 1).sin())
            self.logits += [logits.view(*self.hidden.shape[:-1], -1).clone()]

    def backward(self):
        keeps_graph = self.draw.random() < 0.5
        self.statements.append(f"backward, retain_graph={keeps_graph}")
        if self.losses:
            sum(self.losses).backward(retain_graph=keeps_graph)
        self.seen += [
            torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in self.leaves
        ]
        self.losses = []

    def change(self):
        """A write that autograd cannot see is right only where no backward follows it."""
        self.backward()
        name = self.draw.choice([*CHANGES])
        self.statements.append(name)
        CHANGES[name](self)
        self.logits = [each.detach() for each in self.logits]

    def run(self):
        actions = {
            lambda: self.logits.extend(self.apply(STEPS)): 8,
            lambda: self.take(self.apply(ENDINGS)): 7,
            lambda: self.take(self.apply(OTHER_USES)): 0.7,
            self.forward: 0.7,
            self.backward: 1,
            self.change: 0.7,
        }
        self.forward()
        for action in self.draw.choices([*actions], actions.values(), k=self.draw.randint(3, 14)):
            action()
        self.backward()
        self.seen += [each.detach() + 0 for each in self.logits]
        return self.seen


def differs(got, expected, scale):
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return True
    if not got.is_floating_point():
        return not torch.equal(got, expected)
    return not (got - expected).norm() <= scale * (expected.norm() + 1)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_programs_on_deferred_logits(batch, device, pytestconfig):
    outcomes = Counter()
    seeds = range(batch, pytestconfig.getoption("programs"), BATCHES)
    for seed in seeds:
        try:
            expected = Program(seed, device, is_fused=False).run()
        except RuntimeError:  # Autograd refuses some writes, and a second backward.
            continue
        flashloss.reset_stats()
        ours = Program(seed, device, is_fused=True)
        try:
            scale = 3e-5 if ours.dtype == torch.float32 else 1e-11
            pairs = enumerate(zip(ours.run(), expected, strict=True))
            assert not [place for place, pair in pairs if differs(*pair, scale)]
        except Exception as error:
            raise AssertionError(f"seed {seed}: {ours.statements}") from error
        counters = flashloss.stats()["fuse_head"]
        outcomes.update(compared=1, fused=counters["fused"] > 0)
    assert outcomes["fused"] > 0.6 * outcomes["compared"] > 0.3 * len(seeds)
