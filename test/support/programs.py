"""A training step as data: losses, what happens around each, and the backward passes."""

import contextlib
from dataclasses import dataclass, fields, replace

import torch

import flashloss
from forms import ALL_FORMS, differentiable_outputs
from problems import lay_out
from routes import CALLS_UNTIL_HIT, one_pass
from stock import fallbacks, fused_calls, upstream_for
from surroundings import (
    ALL_CHANGES,
    RECOMPUTING,
    RELEASES,
    TOUCHES,
    UNSEEN_WRITES,
    UPSTREAMS,
    WRAPPERS,
    WRITES,
    plain_values,
)

# The sides that can run a program. The shielded one is stock with private copies of each loss's
# arguments, plain upstream gradients and no failure, so it always runs and is always right.
# Those two are in float64. The rival is stock as the user would run it, for its costs.
OURS, STOCK, SHIELDED, RIVAL = "ours", "stock", "shielded stock", "rival"


class Brief:
    def __repr__(self):
        """Leaves out the defaults, and can be pasted into a test."""
        given = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in given)})"


@dataclass(frozen=True, repr=False)
class Term(Brief):
    """One loss of a step. The strings are keys of the tables in forms.py and surroundings.py."""

    form: str
    reduction: str = "mean"
    rows: int = 6
    classes: int = 11
    frozen: tuple = ()
    wrapper: str = "bare"
    wrapper_in_model: str = "bare"  # around a fused model's head and loss
    touch: str = "untouched"
    twice: bool = False  # two losses of the same tensors
    reuses_input: bool = False  # in a penalty that follows the loss and the change
    autocasts: bool = False  # to bfloat16
    upstream: str = "plain"
    coefficient: float = 1.0
    weight_scale: float = 1.0
    depth: float = 0  # of a target class, in nats
    layouts: tuple = ("contiguous", "contiguous")  # of the input and the target
    # The loss receives the program's own tensors if so, and otherwise results computed from them.
    takes_leaves: bool = False
    from_inference_mode: str | None = None  # an argument's name; needs `takes_leaves`
    change: str | None = None
    changed: str = "input"
    changes_late: bool = False  # after every forward, and so outside the wrapper


@dataclass(frozen=True, repr=False)
class Program(Brief):
    terms: tuple
    dtype: torch.dtype = torch.float32
    guesses: bool = False  # the one-pass gradient, after enough calm steps to have learnt
    skips_ignored_tokens: bool = True
    passes: tuple = (1.0,)  # the upstream factor of each backward over the same graph
    term_by_term: bool = False  # each loss has a backward of its own, as in a pipeline
    failing_hook: str | None = None  # "node", "output" or "leaf": fails the last pass, once
    retains: bool = False  # the last pass, too, retains the graph
    second_order: bool = False  # each pass also differentiates a penalty on its gradients
    captured: str | None = None  # see captures.py
    seed: int = 0

    def calm(self):
        """The same losses, with nothing done to them."""
        plain = {"change": None, "from_inference_mode": None, "upstream": "plain"}
        terms = tuple(replace(term, **plain) for term in self.terms)
        return replace(self, terms=terms, passes=(1.0,), failing_hook=None)


class HookError(Exception):
    pass


def fail(*_):
    raise HookError


class TermRun:
    """One term's tensors on one side."""

    watches_strides = False

    def __init__(self, term, dtype, side, device):
        self.term, self.side, self.form = term, side, ALL_FORMS[term.form]
        drawn = self.form.draw(term.rows, term.classes, dtype, term.reduction, term.depth)
        if "weight" in drawn:
            drawn["weight"] *= term.weight_scale
        for name, layout in zip(("input", "target"), term.layouts, strict=True):
            drawn[name] = lay_out(drawn[name], layout)
        self.sources = {name: self.place(name, tensor, device) for name, tensor in drawn.items()}
        self.leaves = [tensor for tensor in self.sources.values() if tensor.requires_grad]
        self.awaiting_change = None
        self.gradient_strides = []  # as the input receives them, before a leaf would copy

    def place(self, name, tensor, device):
        wide = self.side in (STOCK, SHIELDED) and tensor.is_floating_point()
        with torch.inference_mode(name == self.term.from_inference_mode and self.side != SHIELDED):
            tensor = tensor.to(device, torch.float64 if wide else None, True, copy=True)
        needs_gradient = self.form.is_differentiable(name) and name not in self.term.frozen
        return tensor.requires_grad_() if needs_gradient else tensor

    def forward(self):
        # Only a recomputation can change the right result, by reading leaves that have changed.
        if self.side == SHIELDED and self.term.wrapper not in RECOMPUTING:
            return self.compute()
        return WRAPPERS[self.term.wrapper](self.compute)

    def compute(self):
        term = self.term
        tensors = {n: t if term.takes_leaves else t * 1 for n, t in self.sources.items()}
        if self.form.route != "fuse_head" and term.touch != "untouched":
            touched = TOUCHES[term.touch](tensors["input"])
            # Autograd forbids a write to the view that a custom Function returns.
            tensors["input"] = touched * 1 if term.change else touched
        if "partial_lse" in self.form.optional:
            tensors["partial_lse"] = tensors["input"].detach().double().logsumexp(1, keepdim=True)
        if tensors["input"].grad_fn and self.watches_strides:
            seen = self.gradient_strides
            tensors["input"].register_hook(lambda gradient: seen.append(gradient.stride()))
        device = tensors["input"].device.type
        with torch.autocast(device, torch.bfloat16, term.autocasts, cache_enabled=False):
            outputs = self.loss(tensors) + (self.loss(tensors) if term.twice else ())
        reused = tensors["input"] * 1 if term.change in RELEASES else tensors["input"]
        if term.change and term.changes_late:
            self.awaiting_change = tensors[term.changed]
        elif term.change:
            self.change(tensors[term.changed])
        return (*outputs, reused.square().mean()) if term.reuses_input else outputs

    def loss(self, tensors):
        term, ours = self.term, self.side == OURS
        if self.side == SHIELDED:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        arguments = self.form.arguments(tensors, term.reduction)
        if self.form.route != "fuse_head":
            return differentiable_outputs(self.form.function(ours)(**arguments))
        from tiny_model import run_model  # transformers is optional, and slow to import

        touch, wrapper = TOUCHES[term.touch], WRAPPERS[term.wrapper_in_model]
        loss, logits = run_model(ours, touch, wrapper, **arguments)
        if ours and (term.touch, term.wrapper_in_model) == ("untouched", "bare"):
            assert logits is None or not torch.is_grad_enabled(), "the head was not fused"
        return (loss,)

    def change(self, tensor):
        # Stock may crash on a release.
        if self.side == OURS or self.term.change in WRITES | UNSEEN_WRITES:
            context = torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext()
            with context, torch.set_grad_enabled(torch.is_grad_enabled() and not tensor.is_leaf):
                ALL_CHANGES[self.term.change](tensor)

    def upstreams(self, outputs, factor):
        upstreams = [upstream_for(output) * (factor * self.term.coefficient) for output in outputs]
        for index in range(len(outputs) - self.term.reuses_input):
            special = UPSTREAMS[self.term.upstream](upstreams[index])
            upstreams[index] = plain_values(special) if self.side == SHIELDED else special
        return upstreams


class Run:
    """A program's tensors on one side, and the halves of its step."""

    def __init__(self, program, side, device):
        self.program, self.side = program, side
        torch.default_generator.manual_seed(program.seed)
        self.terms = [TermRun(term, program.dtype, side, device) for term in program.terms]

    def forward(self):
        """The outputs of each term."""
        outputs = [term.forward() for term in self.terms]
        for term in self.terms:
            if term.awaiting_change is not None:
                term.change(term.awaiting_change)
        return outputs

    def upstreams(self, outputs, factor):
        return [term.upstreams(own, factor) for term, own in zip(self.terms, outputs, strict=True)]

    def backward(self, outputs, upstreams, retain):
        """The gradients of all leaves."""
        pairs = [
            [(output, seed) for output, seed in zip(*term, strict=True) if output.requires_grad]
            for term in zip(outputs, upstreams, strict=True)
        ]
        second_order = self.program.second_order
        for group in pairs if self.program.term_by_term else [sum(pairs, [])]:
            assert group, "no loss requires grad"
            torch.autograd.backward(*zip(*group, strict=True), retain or second_order, second_order)
        gradients = self.take_gradients()
        if second_order:
            penalty = sum(gradient.square().sum() for gradient in gradients)
            if penalty.requires_grad:
                penalty.backward(retain_graph=True)
            gradients += self.take_gradients()
        return [gradient.detach() for gradient in gradients]

    def take_gradients(self):
        leaves = [leaf for term in self.terms for leaf in term.leaves]
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
        for leaf in leaves:
            leaf.grad = None
        return gradients

    def fail_a_backward(self, outputs, upstreams):
        loss, leaf = outputs[-1][0], self.terms[-1].leaves[0]
        owner = {"node": loss.grad_fn, "output": loss, "leaf": leaf}[self.program.failing_hook]
        with owner.register_hook(fail), contextlib.suppress(HookError):
            self.backward(outputs, upstreams, self.program.retains)
            raise AssertionError("the hook was never called")
        self.take_gradients()

    def step(self):
        """The outputs and the gradients of each pass, uncopied, so that a later write shows."""
        program, outputs = self.program, self.forward()
        results = [output.detach() for own in outputs for output in own]
        for count, factor in enumerate(program.passes, 1):
            upstreams, is_last = self.upstreams(outputs, factor), count == len(program.passes)
            if is_last and program.failing_hook and self.side != SHIELDED:
                self.fail_a_backward(outputs, upstreams)
            results += self.backward(outputs, upstreams, program.retains or not is_last)
        return results


@contextlib.contextmanager
def our_settings(program, device):
    """Also proves that the override served the terms that are meant for it."""
    served = [term for term in program.terms if ALL_FORMS[term.form].route == "override"]
    flashloss.reset_stats()
    with (
        flashloss.enabled(device) if served else contextlib.nullcontext(),
        flashloss.configure(skip_ignored_tokens=program.skips_ignored_tokens),
        one_pass(program.guesses),
    ):
        yield
    fell_back = fallbacks().keys() - {"fuse_head"}
    if any(map(may_be_left_to_stock, program.terms)) and "kl_div" in fell_back:
        assert list(fallbacks()["kl_div"]) == ["stock holds less"]
        fell_back.remove("kl_div")
        served = [term for term in served if not may_be_left_to_stock(term)]
    assert fused_calls().keys() - {"fuse_head"} or not served
    # Beneath stock's nodes, a special upstream gradient belongs to stock's kernel.
    plain = all(term.upstream == "plain" for term in program.terms)
    assert not [op for op in fell_back if plain or not op.endswith("backward")], fallbacks()


def may_be_left_to_stock(term):
    """The one case that docs/override.md lists under `stock holds less`."""
    is_wrapped = term.wrapper != "bare"
    return term.form == "override-kl-logarithms" and term.reduction == "none" and is_wrapped


def rehearse(program, device):
    calm = Run(program.calm(), OURS, device)
    for _ in range(CALLS_UNTIL_HIT if program.guesses else 1):
        calm.step()


def run_eagerly(program, side, device):
    if side == OURS and program.guesses:
        rehearse(program, device)
    return Run(program, side, device).step()
