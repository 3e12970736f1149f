"""The direct ops under opcheck, compile, export, torch.func and higher derivatives.

Each is compared with the same op run eagerly, whose values the numerical tests check.
"""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._pytree import tree_leaves, tree_map

import flashloss
from problems import picks_for
from stock import assert_agree, copied, upstream_for

ops = torch.ops.flashloss

# No two sizes are equal, or dynamic shapes would take them for one.
BATCH, STEPS, HIDDEN, CLASSES, PICKS = 4, 3, 8, 7, 6
SCALING = {"logit_scale": 0.5, "softcap": 3.0, "temperature": 0.7}
OPTIONS = SCALING | {"label_smoothing": 0.1, "z_loss": 0.01}
STATS = {"return_stats": True}
WEIGHTS = "weight sample_weight normalizer"
LEARNED_WEIGHTS = "weight=learned_weight sample_weight=learned_samples normalizer=learned_total"
HEAD = "input=hidden linear_weight target=labels"

# The function; its tensors, as `argument` or `argument=name` in draw(); its other arguments.
CASES = {
    "cross_entropy": ("cross_entropy", "input=rows target=row_labels", {}),
    "cross_entropy_options": (
        "cross_entropy",
        f"input=logits target=labels {WEIGHTS}",
        OPTIONS | {"dim": -1, "inplace_backward": True},
    ),
    "cross_entropy_stats": (
        "cross_entropy",
        "input=logits target=labels",
        OPTIONS | STATS | {"dim": -1, "reduction": "none"},
    ),
    "cross_entropy_spatial": ("cross_entropy", "input=spatial target=labels weight", STATS),
    "cross_entropy_probabilities": (
        "cross_entropy",
        "input=logits target=probabilities weight",
        OPTIONS | {"dim": -1},
    ),
    "cross_entropy_partial_lse": ("cross_entropy", "input=rows target=row_labels partial_lse", {}),
    "cross_entropy_learned_weights": (
        "cross_entropy",
        f"input=spatial target=labels {LEARNED_WEIGHTS}",
        OPTIONS,
    ),
    "linear": ("linear_cross_entropy", HEAD, {}),
    "linear_options": (
        "linear_cross_entropy",
        f"{HEAD} linear_bias {WEIGHTS}",
        OPTIONS | {"chunk_size": 5},
    ),
    "linear_stats": (
        "linear_cross_entropy",
        f"{HEAD} linear_bias",
        OPTIONS | STATS | {"reduction": "none"},
    ),
    "linear_learned_weights": ("linear_cross_entropy", f"{HEAD} {LEARNED_WEIGHTS}", {}),
    "linear_recomputed": (
        "linear_cross_entropy",
        HEAD,
        {"reduction": "none", "max_saved_bytes": 0},
    ),
    "log_probs": ("log_probs", "input=spatial index=labels", SCALING | {"dim": 1}),
    "log_probs_picks": ("log_probs", "input=logits index=picks", SCALING),
    "linear_log_probs": ("linear_log_probs", "input=hidden linear_weight index=labels", {}),
    "linear_log_probs_picks": (
        "linear_log_probs",
        "input=hidden linear_weight index=picks linear_bias",
        SCALING | {"chunk_size": 5},
    ),
    "nll": ("nll_loss", "input=rows target=row_labels", {}),
    "nll_spatial": ("nll_loss", "input=spatial target=labels weight", {"reduction": "none"}),
    "nll_learned_weight": ("nll_loss", "input=rows target=row_labels weight=learned_weight", {}),
    "bce": ("binary_cross_entropy", "input=chances target=probabilities weight", {}),
    "bce_with_logits": (
        "binary_cross_entropy_with_logits",
        "input=logits target=probabilities weight pos_weight=weight",
        {"reduction": "none"},
    ),
    "bce_with_logits_learned_weights": (
        "binary_cross_entropy_with_logits",
        "input=logits target=flags weight=learned_weight pos_weight=learned_weight",
        {},
    ),
    "soft_margin": ("soft_margin_loss", "input=logits target=signs", {"reduction": "sum"}),
    "mse_learned_weight": ("mse_loss", "input=logits target=probabilities weight=chances", {}),
    "huber": ("huber_loss", "input=logits target=probabilities", {"delta": 0.3}),
    "kl_broadcast": ("kl_div", "input=linear_bias target=chances", {"reduction": "batchmean"}),
    "focal": ("sigmoid_focal_loss", "input=logits target=flags", {"gamma": 1.5}),
}
every_case = pytest.mark.parametrize("case", CASES)
# Every op once, for the slow compilers.
EACH_OP = [
    "cross_entropy_options",
    "cross_entropy_stats",
    "linear_options",
    "linear_stats",
    "log_probs_picks",
    "linear_log_probs_picks",
    "nll_spatial",
    "bce",
    "bce_with_logits",
    "soft_margin",
    "kl_broadcast",
    "focal",
]


def draw(batch):
    labels = torch.randint(CLASSES, (batch, STEPS))
    labels[1] = -100
    constants = {
        "labels": labels,
        "picks": picks_for((batch, STEPS), CLASSES, PICKS, "cpu"),
        "row_labels": labels[:, 0].clone(),
        "flags": torch.rand(batch, STEPS, CLASSES) < 0.5,
        "signs": torch.randn(batch, STEPS, CLASSES).sign(),
        "weight": torch.rand(CLASSES) + 0.5,
        "sample_weight": torch.rand(batch, STEPS),
        "normalizer": torch.rand(()) + 2,
    }
    variables = {
        "rows": torch.randn(batch, CLASSES),
        "logits": torch.randn(batch, STEPS, CLASSES),
        "spatial": torch.randn(batch, STEPS, CLASSES).transpose(1, 2),
        "chances": torch.rand(batch, STEPS, CLASSES) * 0.8 + 0.1,
        "probabilities": torch.randn(batch, STEPS, CLASSES).softmax(-1),
        "hidden": torch.randn(batch, STEPS, HIDDEN),
        "linear_weight": torch.randn(CLASSES, HIDDEN),
        "linear_bias": torch.randn(CLASSES),
        "learned_weight": torch.rand(CLASSES) + 0.5,
        "learned_samples": torch.rand(batch, STEPS),
        "learned_total": torch.rand(()) + 2,
    }
    slices = variables["rows"].double().chunk(2, -1)
    constants["partial_lse"] = torch.stack([part.logsumexp(-1) for part in slices], -1)
    return constants | {name: tensor.requires_grad_() for name, tensor in variables.items()}


def tensors_of(case, device, dtype=torch.float64, batch=BATCH):
    drawn = draw(batch)
    names = [item.split("=") for item in CASES[case][1].split()]
    return copied({item[0]: drawn[item[-1]] for item in names}, device, dtype)


def call(case, tensors):
    """The differentiable results."""
    function, _, options = CASES[case]
    result = getattr(flashloss, function)(**tensors, **options)
    return tuple(result[:4]) if "return_stats" in options else (result,)


def as_function(case, tensors):
    """The call as a function of the tensors that require grad, and those tensors."""
    names = [name for name, tensor in tensors.items() if tensor.requires_grad]

    def function(*variables):
        return call(case, tensors | dict(zip(names, variables, strict=True)))

    return function, tuple(tensors[name] for name in names)


def total(results):
    return sum((result * upstream_for(result)).sum() for result in tree_leaves(results))


def results_and_gradients(function, *args):
    results = function(*args)
    variables = [tensor for tensor in tree_leaves(args) if tensor.requires_grad]
    return results, torch.autograd.grad(total(results), variables)


class AllCases(torch.nn.Module):
    """One graph for everything, since each compilation takes long."""

    def forward(self, problems):
        return [call(case, tensors) for case, tensors in problems.items()]


def all_problems(device, dtype=torch.float32, batch=BATCH, cases=CASES):
    return {case: tensors_of(case, device, dtype, batch) for case in cases}


def assert_like_eager(function, problems):
    actual = results_and_gradients(function, problems)
    expected = results_and_gradients(AllCases(), problems)
    assert tree_map(lambda t: t.dtype, actual) == tree_map(lambda t: t.dtype, expected)
    assert_agree(actual, expected)


@pytest.fixture
def compiler():
    torch.compiler.reset()


@every_case
def test_opcheck(device, case):
    name, _, options = CASES[case]
    arguments = tensors_of(case, device, torch.float32) | options
    if arguments.pop("return_stats", False):
        name += "_with_stats"
    positional = "input", "linear_weight", "target", "index"
    args = [arguments.pop(key) for key in positional if key in arguments]
    torch.library.opcheck(getattr(ops, name).default, tuple(args), arguments)


def test_inductor_with_dynamic_shapes(device, compiler):
    def everything(problems, primitive_tensors):
        return AllCases()(problems), AllPrimitives()(*primitive_tensors)

    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    for batch, stance in [(BATCH, "default"), (9, "fail_on_recompile")]:
        tensors = primitive_tensors(device, batch=batch)

        def run(problems, tensors=tensors):
            results, primitive_results = compiled(problems, tensors)
            assert_agree(primitive_results, AllPrimitives()(*tensors))
            return results

        with torch.compiler.set_stance(stance):
            assert_like_eager(run, all_problems(device, batch=batch, cases=EACH_OP))


def test_compiled_half_precision_with_and_without_gradients(device, compiler):
    compiled = torch.compile(AllCases(), fullgraph=True, backend="aot_eager")
    problems = all_problems(device, torch.bfloat16)
    assert_like_eager(compiled, problems)
    with torch.inference_mode():
        assert_agree(compiled(problems), AllCases()(problems))


def test_compiled_batch_whose_size_depends_on_data(device, compiler):
    def on_kept_samples(problems):
        def kept(tensor):
            return tensor[mask] if tensor.shape[:1] == (BATCH,) else tensor

        return AllCases()(tree_map(kept, problems))

    mask = torch.arange(BATCH, device=device) != 2
    problems = all_problems(device, cases=["cross_entropy", "linear", "nll", "soft_margin"])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(on_kept_samples, fullgraph=True, backend="aot_eager")
        actual = results_and_gradients(compiled, problems)
    assert_agree(actual, results_and_gradients(on_kept_samples, problems))


def test_export_with_a_dynamic_batch(device):
    problems = all_problems(device)
    dynamic = tree_map(
        lambda tensor: {0: torch.export.Dim.DYNAMIC} if tensor.shape[:1] == (BATCH,) else None,
        problems,
    )
    program = torch.export.export(AllCases(), (problems,), dynamic_shapes=(dynamic,))
    assert "flashloss.cross_entropy" in program.graph_module.code
    problems = all_problems(device, batch=9)
    assert_like_eager(program.module(), problems)
    assert_agree(program.run_decompositions({}).module()(problems), AllCases()(problems))


def test_compiled_autograd(device, compiler):
    torch.ops.flashloss._set_setting("one_pass_min_bytes", 0)
    for _ in range(2):
        problems = all_problems(device, cases=EACH_OP)
        variables = [tensor for tensor in tree_leaves(problems) if tensor.requires_grad]
        loss = total(AllCases()(problems))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        _, expected = results_and_gradients(AllCases(), problems)
        assert_agree([variable.grad for variable in variables], expected)


def test_compiled_autograd_tells_options_apart(device, compiler):
    tensors = tensors_of("cross_entropy", device)
    for options in [{}, {"label_smoothing": 0.1}, {"label_smoothing": 0.2}, {"reduction": "sum"}]:
        loss = flashloss.cross_entropy(**tensors, **options)
        expected = torch.autograd.grad(loss, tensors["input"], retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            assert_agree(torch.autograd.grad(loss, tensors["input"]), expected)


@pytest.mark.parametrize("mapped", ["input", "target", "everything"])
@every_case
def test_vmap(device, case, mapped):
    problems = [tensors_of(case, device) for _ in range(2)]
    shared = {name: t for name, t in problems[0].items() if mapped not in (name, "everything")}
    if mapped == "target":
        shared.pop("index", None)
    if "partial_lse" in shared and mapped == "input":
        del shared["partial_lse"]
    names = [name for name in problems[0] if name not in shared]
    stacked = {name: torch.stack([problem[name] for problem in problems]) for name in names}

    def by_vmap(stacked, shared):
        return torch.vmap(lambda tensors: call(case, tensors | shared))(stacked)

    def by_loop(stacked, shared):
        rows = [call(case, {name: stacked[name][i] for name in names} | shared) for i in range(2)]
        return tree_map(lambda *results: torch.stack(results), *rows)

    expected = results_and_gradients(by_loop, stacked, shared)
    assert_agree(results_and_gradients(by_vmap, stacked, shared), expected)


@every_case
def test_func_grad_and_per_sample_gradients(device, case):
    function, variables = as_function(case, tensors_of(case, device))
    _, expected = results_and_gradients(function, *variables)
    gradient = torch.func.grad(lambda variables: total(function(*variables)))
    assert_agree(gradient(variables), expected)
    twice = tree_map(lambda tensor: torch.stack([tensor, tensor]), (variables, expected))
    assert_agree(torch.vmap(gradient)(twice[0]), twice[1])


@every_case
def test_forward_derivatives(device, case):
    function, variables = as_function(case, tensors_of(case, device))
    results, gradients = results_and_gradients(function, *variables)
    # Along the gradient, the derivative is its squared norm.
    expected = results, sum(gradient.square().sum() for gradient in gradients)
    primals, tangents = torch.func.jvp(function, variables, gradients)
    assert_agree((primals, total(tangents)), expected)
    with forward_ad.dual_level():
        duals = function(*map(forward_ad.make_dual, variables, gradients))
        primals, tangents = zip(*map(forward_ad.unpack_dual, duals), strict=True)
        assert_agree((primals, total(tangents)), expected)


# Finite differences would leave partial_lse behind.
@pytest.mark.parametrize("case", [case for case in CASES if "partial_lse" not in case])
def test_finite_differences(device, case):
    function, variables = as_function(case, tensors_of(case, device))
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(function, variables, check_forward_ad=True, **checks)
    assert gradgradcheck(function, variables, check_fwd_over_rev=True, **checks)


@every_case
def test_differentiable_gradient_equals_the_plain_one(device, case):
    function, variables = as_function(case, tensors_of(case, device))
    _, expected = results_and_gradients(function, *variables)
    loss = total(function(*variables))
    assert_agree(torch.autograd.grad(loss, variables, create_graph=True), expected)


# ---- The primitives, which are not differentiable


def primitive_tensors(device, dtype=torch.float32, batch=BATCH):
    drawn = draw(batch)
    tensors = drawn["rows"].detach(), drawn["row_labels"], drawn["weight"]
    return *copied(tensors, device, dtype), torch.tensor(3.0, device=device)


class AllPrimitives(torch.nn.Module):
    def forward(self, logits, target, weight, upstream):
        loss, lse = ops.cross_entropy_forward(logits, target, weight, **OPTIONS)
        gradient = ops.cross_entropy_backward(upstream, logits, target, lse, weight, **OPTIONS)
        options = OPTIONS | {"grad_output": upstream}
        together = ops.cross_entropy_with_gradient(logits, target, weight, **options)
        scratch = logits.clone()
        in_place = ops.cross_entropy_with_gradient_(scratch, target, weight, **options), scratch
        return (loss, gradient), together, in_place


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["forward", "backward", "with_gradient", "with_gradient_"])
def test_opcheck_of_primitives(device, name, dtype):
    logits, target, weight, upstream = primitive_tensors(device, dtype)
    args = logits, target, weight
    if name == "backward":
        _, lse = ops.cross_entropy_forward(*args, **OPTIONS)
        args = upstream, logits, target, lse, weight
    torch.library.opcheck(getattr(ops, f"cross_entropy_{name}").default, args, OPTIONS)


def test_export_of_primitives(device):
    batch = {0: torch.export.Dim("batch", min=2)}
    program = torch.export.export(
        AllPrimitives(), primitive_tensors(device), dynamic_shapes=(batch, batch, None, None)
    )
    tensors = primitive_tensors(device, batch=9)
    for module in (program.module(), program.run_decompositions({}).module()):
        assert_agree(module(*tensors), AllPrimitives()(*tensors))
