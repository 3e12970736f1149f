"""linear_token_loss against float64, in parts and in one call of the head."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, forbidding_syncs
from gemms import multiplications, require_own_gemm
from memory import footprint_on, peak_bytes_on
from problems import every_dtype, every_narrow_dtype, head, learned, normal, random_head
from routes import WAYS, capture, check_token_loss, differentiate, run_weighted, weighted

BF16 = torch.bfloat16
TOKENS, CLASSES, HIDDEN = 60, 301, 24
PARTS = {"chunk_size": 16}
FORMS = {"in parts": PARTS, "at once": {}}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@every_dtype
@pytest.mark.parametrize("way", [PARTS | {"frozen": ["input"]}, *WAYS.values()], ids=str)
@pytest.mark.parametrize("outputs", [["logprob"], ["logprob", "entropy"]], ids=str)
@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "not-skipping"])
def test_a_weighted_sum_is_as_exact_as_the_statistics(device, dtype, way, outputs, skip):
    flashloss.configure(skip_ignored_tokens=skip)
    input, _, target = tensors = random_head(TOKENS, CLASSES, dtype, device, HIDDEN)
    wide = torch.promote_types(dtype, torch.float32)
    upstream = {name: normal(TOKENS, wide, device) for name in outputs}
    input[target == -100] = torch.nan
    options = {"linear_bias": normal(CLASSES, dtype, device, 1), "logits_dtype": torch.float32}
    if skip:
        options |= {"softcap": 9.0, "temperature": 0.75}
    else:
        options |= {"logit_scale": learned(1.5, dtype, device)}
        options |= {"temperature": learned(0.75, dtype, device)}
    check_token_loss(*tensors, upstream, **options | way)


def in_float64(input, linear_weight, target, objective, *per_token):
    logs = F.linear(input.double(), linear_weight.double()).log_softmax(-1)
    logprob = logs.gather(-1, target.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    values = objective(logprob, -(logs.exp() * logs).sum(-1), *(x.double() for x in per_token))
    return values[target != -100].sum()


def assert_near(got, expected, dtype):
    """By each tensor's norm: the logits' gradient and the result are each rounded once."""
    for name, value in got.items():
        error = (value.double() - expected[name]).norm() / expected[name].norm()
        assert error < max(torch.finfo(dtype).eps, 1e-12 if dtype.itemsize == 8 else 4e-6), name


def documented_objectives():
    text = (Path(__file__).parents[2] / "docs" / "head.md").read_text()
    functions = {"torch": torch}
    exec("".join(re.findall(r"^def .*\n(?:    .*\n)+", text, re.MULTILINE)), functions)
    return functions


@every_dtype
@every_form
@pytest.mark.parametrize("name", ["grpo", "cispo", "dft", "focal"])
def test_the_objectives_of_the_manual(device, dtype, form, name):
    input, linear_weight, target = head((4, 15), CLASSES, dtype, device)
    old = flashloss.linear_log_probs(input, linear_weight, target)
    per_token = [old + normal(old.shape, old.dtype, device, 0.3), normal((4, 1), old.dtype, device)]
    arguments = target, documented_objectives()[name], *per_token[: 2 * name.endswith("po")]

    def run(function, dtype, **options):
        leaves = {"input": input, "linear_weight": linear_weight}
        leaves = {key: x.detach().to(dtype).requires_grad_() for key, x in leaves.items()}
        return differentiate(function(*leaves.values(), *arguments, **options), leaves, 0.3)

    assert_near(
        run(flashloss.linear_token_loss, dtype, **form), run(in_float64, torch.float64), dtype
    )


def test_what_the_objectives_of_the_manual_mean():
    functions, p = documented_objectives(), torch.tensor([0.1, 0.5, 0.9])
    old, entropy = torch.tensor(0.5).log(), torch.zeros(3)

    def slopes(name, *per_token):
        logprob = p.log().requires_grad_()
        return torch.autograd.grad(functions[name](logprob, entropy, *per_token).sum(), logprob)[0]

    torch.testing.assert_close(slopes("grpo", old, 2), torch.tensor([-0.4, -2, 0]))
    torch.testing.assert_close(slopes("grpo", old, -2), torch.tensor([0, 2, 3.6]))
    torch.testing.assert_close(slopes("cispo", old, 2), torch.tensor([-0.4, -2, -2.4]))
    torch.testing.assert_close(slopes("dft"), -p)
    torch.testing.assert_close(slopes("focal"), 2 * (1 - p) * p * p.log() - (1 - p) ** 2)


def curved(logprob, entropy, each, gain):
    return (logprob * each[:, 0] + entropy * each[:, 1]).sin() * gain


@every_form
@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "not-skipping"])
def test_every_derivative(device, form, skip):
    flashloss.configure(skip_ignored_tokens=skip)
    input, linear_weight, target = random_head(6, 5, torch.float64, device, 2)
    leaves = [input.view(2, 3, 2), linear_weight, normal(5, torch.float64, device, 1)]
    leaves += [normal(shape, torch.float64, device, 1) for shape in ((2, 1, 2), ())]
    leaves = [each.clone().requires_grad_() for each in (*leaves, input.new_tensor(0.7))]

    def loss(input, weight, bias, each, gain, temperature):
        options = {"linear_bias": bias, "temperature": temperature, "chunk_size": 2 if form else 9}
        tied = input + weight[0]
        return flashloss.linear_token_loss(
            tied, weight, target.view(2, 3), curved, each, gain, **options
        )

    first = torch.autograd.grad(loss(*leaves), leaves)
    torch.testing.assert_close(first, torch.func.grad(loss, tuple(range(6)))(*leaves))
    assert gradcheck(
        loss,
        leaves,
        fast_mode=True,
        check_forward_ad=True,
        check_batched_grad=True,
        nondet_tol=1e-13,
    )
    assert gradgradcheck(loss, leaves, fast_mode=True)


def trained(tokens, classes, dtype, device, hidden=16):
    input, linear_weight, target = head(tokens, classes, dtype, device, hidden)
    return input.requires_grad_(), linear_weight.requires_grad_(), target


def step_of(tensors, *per_token, **options):
    def step():
        loss = flashloss.linear_token_loss(*tensors, weighted, *per_token, **options)
        return torch.autograd.grad(loss, [x for x in tensors if x.requires_grad])

    return step


@every_narrow_dtype
@every_form
@pytest.mark.parametrize("outputs", [1, 2], ids=["logprob", "entropy too"])
def test_three_gemms_of_the_kept_tokens(device, dtype, form, outputs):
    tensors = trained(TOKENS, 8192, dtype, device)
    per_token = normal((outputs, TOKENS), torch.float32, device)
    one = (tensors[2] != -100).sum() * tensors[1].numel()
    assert multiplications(step_of(tensors, *per_token, **form)) == 3 * one
    assert multiplications(step_of(tensors, *per_token, low_memory=True, **PARTS)) == 4 * one
    with torch.no_grad():
        call = lambda: flashloss.linear_token_loss(*tensors, weighted, *per_token, **form)  # noqa: E731
        assert multiplications(call) == one


def test_it_holds_one_chunk_and_a_finished_step_holds_nothing(device):
    tensors = trained(1024, 4000, torch.float32, device, hidden=4)
    each, chunk_bytes = normal(1024, torch.float32, device), 128 * 4032 * 4
    assert peak_bytes_on(device, step_of(tensors, each, chunk_size=128)) < 1.2 * chunk_bytes

    def step():
        loss = flashloss.linear_token_loss(*tensors, weighted, each, chunk_size=128)
        torch.autograd.grad(loss, tensors[:2])
        return loss

    assert footprint_on(device, step).held < tensors[1].nbytes / 4


@every_form
def test_the_objective_sees_each_kept_token_once(device, form):
    tensors, seen = trained(TOKENS, CLASSES, BF16, device), []

    def objective(logprob, entropy, place):
        seen.append(place)
        return logprob.neg_()

    place = torch.arange(TOKENS, device=device)
    stats = flashloss.linear_token_loss(*tensors, objective, place, return_stats=True, **form)
    stats.loss.backward()
    assert torch.equal(torch.cat(seen), place[tensors[2] != -100])
    assert not any(each.requires_grad for each in stats[1:]) and stats.logprob.max() <= 0


def test_an_unchanged_policy_has_the_ratio_1(cuda):
    require_own_gemm(cuda)
    input, linear_weight, target = random_head(700, 9001, BF16, cuda, 264, deviation=8)
    old = flashloss.linear_log_probs(input, linear_weight, target)
    tensors = input.requires_grad_(), linear_weight.requires_grad_(), target
    for form in FORMS.values():
        stats = flashloss.linear_token_loss(*tensors, weighted, old, return_stats=True, **form)
        assert_same_bits(stats.logprob + 0, old)


def test_a_loss_scale_rescues_small_gradients_in_float16(device):
    tensors = head(TOKENS, CLASSES, torch.float16, device)
    upstream = {"logprob": normal(TOKENS, torch.float32, device) * 2.0**-24}
    result = run_weighted(tensors, upstream, 2.0**24, **PARTS)
    del result["loss"]
    scaled = {"logprob": upstream["logprob"] * 2.0**24}
    assert_all_close(result, reference.linear_cross_entropy(*tensors, scaled, return_stats=True))


@every_form
@every_narrow_dtype
def test_under_autocast(device, dtype, form):
    input, linear_weight, target = head(TOKENS, CLASSES, dtype, device)
    upstream = {"logprob": normal(TOKENS, torch.float32, device)}
    bias = 1000 + normal(CLASSES, torch.float32, device)
    with torch.autocast(device, dtype):
        result = run_weighted(
            (input.float(), linear_weight.float(), target), upstream, linear_bias=bias, **form
        )
    assert result.pop("loss").dtype == torch.float32
    assert (result["grad_linear_weight"] != result["grad_linear_weight"].to(dtype)).any()
    for name in ("grad_input", "grad_linear_weight"):
        result[name] = result[name].to(dtype)
    assert_all_close(
        result,
        reference.linear_cross_entropy(
            input, linear_weight, target, upstream, bias, return_stats=True
        ),
    )


@pytest.mark.parametrize("how", ["compiled", "compiled for any size", "checkpointed"])
def test_under_other_machinery(device, how):
    def loss(*arguments):
        return flashloss.linear_token_loss(*arguments[:3], weighted, *arguments[3:], **PARTS)

    def checkpointed(*arguments):
        return checkpoint(loss, *arguments, use_reentrant=False)

    torch.compiler.reset()
    dynamic = "any" in how
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for steps in (15, 19)[: 1 + dynamic]:
        input, linear_weight, target = trained((4, steps), CLASSES, torch.float64, device)
        each = [normal(shape, torch.float64, device) for shape in ((4, steps), (4, 1))]
        leaves = {"input": input, "weight": linear_weight, "each": each[1].requires_grad_()}
        arguments = input, linear_weight, target
        with torch.compiler.set_stance("fail_on_recompile" if steps == 19 else "default"):
            got = (compiled if "compiled" in how else checkpointed)(*arguments, *each)
        assert_near(
            differentiate(got, leaves, 0.3),
            differentiate(in_float64(*arguments, weighted, *each), leaves, 0.3),
            torch.float64,
        )


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@every_form
def test_in_a_cuda_graph(cuda, form):
    flashloss.configure(skip_ignored_tokens=False)
    tensors, each = head(TOKENS, CLASSES, BF16, cuda), normal(TOKENS, torch.float32, cuda)
    graph, replayed = capture(lambda: run_weighted(tensors, {"logprob": each}, **form))
    graph.replay()
    with forbidding_syncs():
        eager = run_weighted(tensors, {"logprob": each}, **form)
    assert_same_bits(eager, replayed)


@pytest.mark.parametrize("tokens", [(), (0,), (3,)], ids=str)
def test_one_token_and_none(device, tokens):
    input, linear_weight, target = tensors = trained(tokens, CLASSES, torch.float32, device)
    target.fill_(-100 if tokens else 2)
    stats = flashloss.linear_token_loss(*tensors, lambda x, _: -x, return_stats=True, chunk_size=1)
    expected = flashloss.linear_cross_entropy(*tensors, reduction="sum", return_stats=True)
    leaves = {"input": input, "linear_weight": linear_weight}
    torch.testing.assert_close(
        differentiate(stats, leaves, 1.0), differentiate(expected, leaves, 1.0)
    )


GAIN, ALL = torch.ones((), requires_grad=True), torch.ones(4, 15)
FAULTS = {
    "objective must be callable": (TypeError, None),
    "must return a floating-point tensor, not float": (TypeError, lambda *_: 1.0),
    "must return a floating-point tensor, not torch.bool": (TypeError, lambda x, _: x > 0),
    r"one value for each token.* returned \(\)": (ValueError, lambda x, _: x.mean()),
    r"one value for each token.* returned \(\d+, \d+\)": (ValueError, weighted, ALL[..., None]),
    "closes over a tensor that requires grad": (ValueError, lambda x, _: x * GAIN.exp()),
    "closes over": (ValueError, lambda x, _: GAIN.expand_as(x)),
    r"per_token\[0\] must be a tensor, not float": (TypeError, weighted, 1.0),
    r"per_token\[1\] must be 0-dim or start with": (ValueError, weighted, ALL, ALL[0]),
}


@every_form
@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_objective(form, message):
    error, *arguments = FAULTS[message]
    with pytest.raises(error, match=message):
        flashloss.linear_token_loss(*trained((4, 15), CLASSES, BF16, "cpu"), *arguments, **form)


def test_bad_operands_and_an_error_of_the_objective(device):
    input, linear_weight, target = trained(TOKENS, CLASSES, BF16, device)
    for error, message, changes in [
        (ValueError, "target must have shape", {"target": target[1:]}),
        (IndexError, "out of range", {"target": target.clamp(min=0) + CLASSES}),
        (RuntimeError, "linear_weight must have the", {"linear_weight": linear_weight.float()}),
        (TypeError, "chunk_size must be an int", {"chunk_size": 1.5}),
        (ZeroDivisionError, "division", {"objective": lambda *_: 1 / 0}),
    ]:
        arguments = {"linear_weight": linear_weight, "target": target, "objective": torch.add}
        with pytest.raises(error, match=message):
            flashloss.linear_token_loss(input, **arguments | PARTS | changes)


def test_a_loss_scale_reaches_a_float16_value_of_each_token(device):
    input, weight, target = head(40, 50, torch.float32, device)
    values = torch.ones(target.shape, dtype=torch.float16, device=device, requires_grad=True)
    options = {"chunk_size": 8, "max_saved_bytes": 0}
    loss = flashloss.linear_token_loss(
        input,
        weight.requires_grad_(),
        target,
        lambda logprob, _, own: logprob * own * 1e-9,
        values,
        **options,
    )
    expected = flashloss.linear_log_probs(input, weight, target) * 1e-9 * 65536
    (gradient,) = torch.autograd.grad(loss * 65536, values)
    torch.testing.assert_close(gradient, expected.half(), rtol=2e-3, atol=0)
