"""The rule for any program: stock's result, or at worst an error that names cause and cure."""

import re
import warnings
from dataclasses import replace

import torch

from captures import run_captured, run_uncaptured
from comparison import noting
from forms import ALL_FORMS
from memory import footprint_on
from programs import OURS, RIVAL, SHIELDED, STOCK, Run, our_settings, rehearse, run_eagerly
from stock import TOLERANCES, switched_off
from surroundings import OF_SHAPE, RELEASES, WITHOUT_HOOKS, WRITES

RIGHT = "right"
REFUSED = "refused with cause and cure"
FAILS_IN_STOCK = "stock raises too"
WRONG_IN_STOCK = "stock gives the same wrong result"

# What our kernels need beside the tensors: partial sums, row summaries and a guess.
SCRATCH_BYTES = {"cpu": 8 << 10, "cuda": 128 << 10}

CURE = r"\b(clone|copy|instead|retain_graph|keep|leave)\b"


def our_error(cause):
    return rf"(?si)^(?=flashloss:|.*fuse_head)(?=.*({cause}))(?=.*{CURE})"


def has_hooks(term):
    return not {term.wrapper, term.wrapper_in_model} <= {*WITHOUT_HOOKS}


def allowed_errors(program):
    """A pattern for each error that the program gives us a reason to raise."""
    for term in program.terms:
        form = ALL_FORMS[term.form]
        copied = form.stock_copies(term.changed) or term.changed == term.from_inference_mode
        if term.change in WRITES and not copied:
            yield our_error("modified|changes")
            if not has_hooks(term):
                yield "modified by an inplace operation"
        if term.change in RELEASES and not copied:
            yield our_error("storage|free")
        if term.change in OF_SHAPE and not copied:
            yield our_error("shape")
            yield "Recomputed values .* have different metadata"  # as for stock's saved tensors
        if form.overwrites_what_it_saved and program.failing_hook and not program.retains:
            yield our_error("inplace_backward")


def difference(results, expected, dtype):
    """Describes the first result that is off, relative to its largest element."""
    if [result.shape for result in results] != [exact.shape for exact in expected]:
        return f"shapes {[r.shape for r in results]}, not {[e.shape for e in expected]}"
    values = torch.cat([result.double().flatten() for result in results]).cpu()
    parts = values.split([exact.numel() for exact in expected])
    for index, (got, exact) in enumerate(zip(parts, expected, strict=True)):
        # A single number may be a sum that cancels, of terms near 1.
        scale = max(exact.abs().max().item(), 1.0 if exact.dim() == 0 else 0.0)
        error = (got - exact.flatten()).abs().max().item()
        # The program's own operators round about as often as the loss does.
        if not error <= 2 * TOLERANCES[dtype] * scale + torch.finfo(dtype).tiny * 2**-8:
            return f"result {index} of shape {tuple(exact.shape)} is off by {error} in {scale}"
    return None


def run_stock(program, side):
    with switched_off():
        if program.captured:
            return run_uncaptured(program, side)
        return run_eagerly(program, side, "cpu")


def run_ours(program, device):
    with our_settings(program, device):
        if not program.captured:
            return run_eagerly(program, OURS, device)
        results, spared_bystanders = run_captured(program, device)
        assert spared_bystanders, "a replay overwrote unrelated tensors"
        return results


def stock_raises(program):
    try:
        run_stock(program, STOCK)
    except RuntimeError:
        return True
    return False


def with_dense_upstreams(program):
    """The same values, in a form that stock's kernels take."""
    terms = [replace(t, upstream="plain") if t.upstream == "sparse" else t for t in program.terms]
    return replace(program, terms=tuple(terms))


def judge(program, device):
    """Runs the program, and says in which way it kept the rule."""
    __tracebackhide__ = True
    dtype = torch.bfloat16 if any(term.autocasts for term in program.terms) else program.dtype
    with noting(program), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fuse_head|Using backward.. with create_graph|Sparse inv")
        expected = run_stock(program, SHIELDED)
        try:
            results = run_ours(program, device)
        except RuntimeError as error:
            if any(re.search(pattern, str(error)) for pattern in allowed_errors(program)):
                return REFUSED
            if stock_raises(program):
                return FAILS_IN_STOCK
            raise
        fault = difference(results, expected, dtype)
        if fault is None:
            return RIGHT
        # Under saved-tensor hooks, stock's own nodes do not notice a write.
        if any(t.change in WRITES and has_hooks(t) for t in program.terms):
            if difference(results, run_stock(with_dense_upstreams(program), STOCK), dtype) is None:
                return WRONG_IN_STOCK
        raise AssertionError(fault)


def assert_right(program, device):
    __tracebackhide__ = True
    assert judge(program, device) == RIGHT, program


def costs_of(program, side, device):
    run = Run(program, side, device)
    for term in run.terms:
        term.watches_strides = True
    kept = []

    def step():
        """Keeps the losses, and with them the finished graph, as a careless logger does."""
        outputs = run.forward()
        upstreams = [
            [torch.full_like(output, term.coefficient) for output in own]
            for term, own in zip(program.terms, outputs, strict=True)
        ]
        run.backward(outputs, upstreams, retain=False)
        kept.extend(output for own in outputs for output in own)

    footprint = footprint_on(device, step)
    forms = [(output.dtype, output.stride()) for output in kept]
    return footprint, forms, [term.gradient_strides for term in run.terms]


def assert_costs_no_more_than_stock(program, device):
    """The rule for a switch: stock's dtypes and strides, in no more memory at any time."""
    __tracebackhide__ = True
    with noting(program):
        with switched_off():
            stock, *stock_forms = costs_of(program, RIVAL, device)
        with our_settings(program, device):
            rehearse(program, device)
            ours, *our_forms = costs_of(program, OURS, device)
        assert our_forms == stock_forms, f"dtypes and strides {our_forms}, not {stock_forms}"
        assert ours.peak <= stock.peak + SCRATCH_BYTES[device], f"{ours} beside {stock}"
        assert ours.held <= stock.held, f"{ours} beside {stock}"
