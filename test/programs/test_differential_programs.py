"""Random programs around the losses, against stock. `--programs` says how many.

A failure prints its program, which `verdicts.judge` runs again.
"""

import gc
import importlib.util
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from captures import CAPTURABLE_WRAPPERS, CAPTURES
from forms import ALL_FORMS, FORMS, FUSED_MODEL, HEAD, TWO_HEADS
from problems import DTYPES, REDUCTIONS
from programs import Program, Term
from surroundings import (
    CHANGES,
    OF_SHAPE,
    RECOMPUTING,
    RELEASES,
    TOUCHES,
    UNSEEN_WRITES,
    UPSTREAMS,
    WRAPPERS,
    WRITES,
)
from verdicts import RIGHT, assert_costs_no_more_than_stock, judge

BATCHES = 32
OVERRIDDEN = [name for name, form in FORMS.items() if form.route == "override"]
HAS_TRANSFORMERS = importlib.util.find_spec("transformers") is not None


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def sometimes(self, probability, choices, otherwise):
        return self.choice([*choices]) if self.chance(probability) else otherwise

    def term(self, dtype, captured):
        name = self.sometimes(0.15 * HAS_TRANSFORMERS, [FUSED_MODEL], self.choice([*FORMS]))
        # More of those that keep a buffer for their backward, or overwrite one.
        name = self.sometimes(0.2, ("override-ce", "direct-ce", "inplace", "head"), name)
        form, wrappers = ALL_FORMS[name], CAPTURABLE_WRAPPERS if captured else WRAPPERS
        term = Term(
            name,
            self.choice(("mean", *REDUCTIONS)),
            rows=self.randint(3, 9),
            classes=self.sometimes(0.05, [4099], self.choice((5, 16, 33, 301))),
            wrapper=self.sometimes(0.5, wrappers, "bare"),
            touch=self.sometimes(0.3, ["hook", "halved"] if captured else TOUCHES, "untouched"),
            twice=self.chance(0.1),
            reuses_input=self.chance(0.4),
            upstream=self.sometimes(0.25 * (not captured), UPSTREAMS, "plain"),
            coefficient=self.choice((1.0, 1.0, 0.5, 4.0)),
        )
        if form.loss in ("cross_entropy", HEAD, TWO_HEADS) and dtype == torch.float32:
            term = replace(term, autocasts=self.chance(0.15))
        if form.loss in (HEAD, TWO_HEADS):
            term = replace(term, frozen=self.sometimes(0.3, [("input",), ("linear_weight",)], ()))
        if name == FUSED_MODEL and not captured:
            touch = self.sometimes(0.5, TOUCHES, "untouched")
            inner = self.sometimes(0.3, ("checkpoint", "whole checkpoint", "offloading"), "bare")
            term = replace(term, touch=touch, wrapper_in_model=inner)
        return replace(term, takes_leaves=term.touch == "untouched" and self.chance(0.2))

    def extreme(self, term):
        """With factors from float32's whole range, and a target far below the best class."""
        optional, exponent = ALL_FORMS[term.form].optional, self.randint(-112, 100)
        term = replace(term, coefficient=2.0**exponent * 0.625, depth=self.choice((0, 40, 80)))
        if "weight" in optional and "normalizer" not in optional and self.chance(0.5):
            # Both their product and, for a mean, their quotient stay in range, as stock needs.
            room = max(100 - abs(exponent), 0)
            term = replace(term, weight_scale=2.0 ** self.randint(-room, room))
        return term

    def disturbed(self, term):
        """With an argument that changes after the loss, or comes from inference mode."""
        form = ALL_FORMS[term.form]
        names = form.names(term.reduction)
        name = self.sometimes(0.3, ["input"], self.choice(names))
        is_constant = name in term.frozen or not form.is_differentiable(name)
        if is_constant and name != "partial_lse" and self.chance(0.3):
            term = replace(term, takes_leaves=True, touch="untouched", from_inference_mode=name)
            if self.chance(0.5) or term.wrapper_in_model in RECOMPUTING:
                return term
        change = self.sometimes(0.5, CHANGES, self.choice([*WRITES]))
        if form.route == "override" and form.stock_copies(name) and name == "input":
            change = self.sometimes(0.3, UNSEEN_WRITES, change)
        # Programs that break PyTorch itself are left out: a leaf or a tensor in one of stock's
        # nodes keeps its shape, and a recomputation finds the memory that it reads.
        recomputes = term.wrapper_in_model in RECOMPUTING or (
            term.takes_leaves and term.wrapper in RECOMPUTING
        )
        keeps_shape = term.takes_leaves or not form.has_our_node
        if recomputes or term.from_inference_mode or (keeps_shape and change in OF_SHAPE):
            change = "write"
        if term.form == FUSED_MODEL and term.touch != "untouched" and change in RELEASES:
            change = "write"  # real logits have stock's nodes, which do not check their memory
        # Within a wrapper, a leaf would change once more in each recomputation.
        late = term.takes_leaves or self.chance(0.4)
        reuses_input = term.reuses_input and not late
        return replace(
            term, change=change, changed=name, changes_late=late, reuses_input=reuses_input
        )

    def program(self, seed, device):
        captured = self.sometimes(0.2 * (device == "cuda"), CAPTURES, None)
        dtype = self.sometimes(0.5, DTYPES, torch.float32)
        terms = [self.term(dtype, captured) for _ in range(self.choice((1, 1, 1, 2, 3)))]
        if len(terms) > 1 and self.chance(0.4):
            terms = [replace(terms[0], coefficient=0.5**place) for place in range(len(terms))]
        is_extreme = dtype != torch.float16 and self.chance(0.2)
        if is_extreme:
            terms = [self.extreme(term) for term in terms]
        failing_hook, retains = None, self.chance(0.2)
        if not captured and self.chance(0.45):
            place = self.randrange(len(terms))
            terms[place] = self.disturbed(terms[place])
        elif not captured and self.chance(0.15):
            failing_hook, retains = self.choice(("node", "output", "leaf")), True
        elif not captured and self.chance(0.2):
            # Unless it is retained, a graph survives only a failure of its very first node.
            terms = [replace(terms[0], twice=False, reuses_input=False)]
            failing_hook, retains = "node", False
        passes = self.choice((2, 3, 4) if captured else (1, 1, 1, 2, 3))
        # Second derivatives cancel too much for a narrow type, and stock's do not check memory.
        allows_second_order = dtype == torch.float64 and not captured and not is_extreme
        allows_second_order &= not any(term.change in RELEASES for term in terms)
        return Program(
            tuple(terms),
            dtype,
            guesses=self.chance(0.4),
            skips_ignored_tokens=self.chance(0.7),
            passes=tuple(self.choice((1.0, 1.0, -0.5, 2.0)) for _ in range(passes)),
            term_by_term=self.chance(0.3),
            failing_hook=failing_hook,
            retains=retains,
            second_order=allows_second_order and self.chance(0.6),
            captured=captured,
            seed=seed,
        )

    def switched_program(self, seed, device):
        """Of overridden losses alone, on tensors that dwarf the kernels' scratch memory."""
        layouts = ("contiguous", "transposed", "channels_last")
        rows = self.choice((24, 33)) * (16 if device == "cuda" else 1)
        first = Term(self.choice(OVERRIDDEN), rows=rows, classes=self.choice((512, 1001)))
        terms = [
            replace(
                first,
                form=self.sometimes(0.3, OVERRIDDEN, first.form),
                reduction=self.choice(("mean", *REDUCTIONS)),
                layouts=(self.choice(layouts), self.choice(layouts)),
                wrapper=self.sometimes(0.2, ("checkpoint", "aliasing hooks"), "bare"),
                reuses_input=self.chance(0.3),
                coefficient=self.choice((1.0, 0.3)),
            )
            for _ in range(self.choice((1, 2, 5)))
        ]
        # Stock's backward of NLL raises for images in any other layout.
        terms = [replace(t, layouts=Term.layouts) if "nll-pixels" in t.form else t for t in terms]
        dtype = self.choice(DTYPES)
        return Program(
            tuple(terms), dtype, self.chance(0.8), term_by_term=self.chance(0.2), seed=seed
        )


def draw_program(seed, device):
    return Draw(seed).program(seed, device)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs(device, batch, pytestconfig, record_property):
    verdicts, failures = Counter(), []
    seeds = range(batch, pytestconfig.getoption("programs"), BATCHES)
    for seed in seeds:
        try:
            verdicts[judge(draw_program(seed, device), device)] += 1
        except AssertionError as failure:
            failures.append(str(failure))
    record_property("verdicts", dict(verdicts))
    if failures:
        summary = f"{len(failures)} of {len(seeds)} programs failed; the others: {dict(verdicts)}"
        pytest.fail("\n\n".join([summary, *failures[:3]]), pytrace=False)
    # Seven programs in ten are simply right. The margin is for small batches.
    assert verdicts[RIGHT] >= 0.5 * len(seeds) - 3, verdicts


@pytest.mark.parametrize("batch", range(4))
def test_random_programs_cost_no_more_than_stock(device, batch, pytestconfig):
    for seed in range(batch, pytestconfig.getoption("programs") // 16, 4):
        if device == "cuda":
            gc.collect()  # Older garbage, freed during stock's run, would lower its peak.
        assert_costs_no_more_than_stock(Draw(seed).switched_program(seed, device), device)
