"""Seeded random programs under torch.compile, with the rewrite and without it.

The stand-in for Inductor fuses nothing, so stock's peak is higher here than it really is. What it
holds between the forward and the backward is the same.
"""

# ruff: noqa: F401, F811  (fixtures are imported, and then named as arguments)
import itertools
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import flashloss
from compiling import compiler, outcomes, tiny_losses_count
from memory import footprint_on
from stock import assert_agree, switched_off

BATCH, CLASSES = 4, 2048
LENGTHS = 18, 22, 26
# Room for a few numbers for each token, and for the allocator's rounding. The smallest logits
# here take 18 times as much.
SLACK = 16 << 10

FORMS = {
    "flat": lambda z, t: F.cross_entropy(z.flatten(0, 1), t.flatten()),
    "shifted": lambda z, t: F.cross_entropy(z[:, :-1].flatten(0, 1), t[:, 1:].flatten()),
    "transposed": lambda z, t: F.cross_entropy(z.mT, t, label_smoothing=0.1),
    "gathered": lambda z, t: z.log_softmax(-1).gather(-1, t[..., None]).squeeze(-1),
}
CHOICES = {
    "form": [*FORMS],
    "precision": ["float32", "bfloat16", "autocast"],
    "hidden": [8, 64],
    "trains_head": [True, True, False],
    "chunks": [1, 1, 4],
    "changes": ["nothing", "length", "factor", "temperature"],
    "ending": ["loss", "loss", "logits", "sinh"],
    "compiled": ["all", "all", "each chunk", "each loss"],
}


@dataclass(frozen=True)
class Program:
    form: str
    precision: str
    hidden: int
    trains_head: bool
    chunks: int
    changes: str
    ending: str
    compiled: str = "all"

    def compile(self):
        def part(name, function):
            return torch.compile(function, fullgraph=True) if name == self.compiled else function

        def loss_of(logits, labels, number):
            logits = logits.float()
            scaled = logits / number if self.changes == "temperature" else logits
            loss = FORMS[self.form](scaled, labels)
            return loss * number if self.changes == "factor" else loss

        def head_of(rows, w, labels, number):
            logits = F.linear(rows, w)
            loss = each_loss(logits, labels, number)
            if self.ending == "logits":
                return loss, logits
            return (loss.sinh() if self.ending == "sinh" else loss,)

        def forward(h, w, t, number):
            total, kept = h.new_zeros((), dtype=torch.float32), []
            chunks = zip(h.sin().chunk(self.chunks), t.chunk(self.chunks), strict=True)
            with torch.autocast(h.device.type, torch.bfloat16, self.precision == "autocast"):
                for rows, labels in chunks:
                    loss, *logits = each_chunk(rows, w, labels, number)
                    kept += logits
                    if self.chunks > 1:
                        total += loss.mean()
            return total if self.chunks > 1 else loss, *kept

        each_loss, each_chunk = part("each loss", loss_of), part("each chunk", head_of)
        return part("all", forward)

    def arguments(self, device, call):
        generator = torch.Generator().manual_seed(call)
        dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        tokens = BATCH, LENGTHS[call if self.changes == "length" else 0]
        h = torch.randn(*tokens, self.hidden, generator=generator).to(device, dtype)
        w = (torch.randn(CLASSES, self.hidden, generator=generator) / 8).to(device, dtype)
        t = torch.randint(CLASSES, tokens, generator=generator).to(device)
        return h.requires_grad_(), w.requires_grad_(self.trains_head), t, 1.5 + call


def draw_programs(count):
    """Each choice is dealt out evenly, so that a few programs hold them all."""
    generator = random.Random(0)
    columns = [
        generator.sample([*itertools.islice(itertools.cycle(values), count)], count)
        for values in CHOICES.values()
    ]
    return [Program(*row) for row in zip(*columns, strict=True)]


class Run(NamedTuple):
    tensors: list
    memory: dict
    compilations: int


def run(program, device):
    torch.compiler.reset()
    counters.clear()
    compiled, tensors, results = program.compile(), [], []

    def forward():
        results.extend(compiled(*arguments))

    def backward():
        variables = arguments[: 1 + program.trains_head]
        return torch.autograd.grad(results[0], variables, torch.full_like(results[0], 0.75))

    for call in range(len(LENGTHS)):
        arguments = program.arguments(device, call)
        forward()
        tensors += [*results, *backward()]
        results.clear()
    # The loss stays alive, as in a list of losses for a log.
    peak, waiting = footprint_on(device, forward)
    further, change = footprint_on(device, lambda: len(backward()))
    memory = {"peak": max(peak, waiting + further), "waiting": waiting, "after": waiting + change}
    return Run(tensors, memory, counters["stats"]["unique_graphs"])


def layouts(run):
    return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in run.tensors]


def check(program, device):
    """Returns whether we served it."""
    with switched_off():
        stock = run(program, device)
    flashloss.reset_stats()
    ours = run(program, device)
    served, reasons = outcomes()
    assert "graph not understood" not in reasons
    assert layouts(ours) == layouts(stock)
    precision = torch.float32 if program.precision == "float32" else torch.bfloat16
    assert_agree(ours.tensors, stock.tensors, precision)
    assert ours.compilations <= stock.compilations
    # Until the backward, we may also hold the one token of each sequence that a shift drops.
    dropped = BATCH * CLASSES * precision.itemsize * (program.form == "shifted")
    for moment, size in ours.memory.items():
        assert size <= stock.memory[moment] + SLACK + dropped * (moment == "waiting"), moment
    return served > 0


def test_heads_of_chunks_hold_no_more_than_their_logits(device, override, compiler):
    assert not check(Program("flat", "bfloat16", 64, True, 4, "nothing", "loss"), device)
    assert check(Program("flat", "float32", 64, True, 4, "nothing", "loss", "each chunk"), device)


def test_factor_that_changes(device, override, compiler):
    assert check(Program("flat", "float32", 8, True, 1, "factor", "loss"), device)


def test_random_programs(device, override, compiler):
    programs, served = draw_programs(12), 0
    for program in programs:
        print(program)
        served += check(program, device)
    assert served >= len(programs) // 2
