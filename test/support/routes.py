"""Runs a loss forward and backward by each route that leads to our kernels, and judges it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, assert_value, noting, poison
from problems import lay_out, normal

STOCK_OPTIONS = {"weight", "ignore_index", "reduction", "label_smoothing", "pos_weight"}
STOCK_OPTIONS |= {"beta", "delta", "log_target"}
SCALES = ("logit_scale", "temperature")
STATS = ("logprob", "lse", "entropy")
# A new upstream gradient is a miss, then is not guessed at, and from the third call on is a hit. An
# overridden pointwise loss first needs a call that shows its backward to follow at once.
CALLS_UNTIL_HIT = 4

every_route = pytest.mark.parametrize("route", ["direct", "override"])

# A head's ways from its forward to its gradients.
WAYS = {
    "saved": {"max_saved_bytes": 2**40},
    "saved in chunks": {"max_saved_bytes": 2**40, "chunk_size": 24},
    "recomputed": {"max_saved_bytes": 0},
    "recomputed in chunks": {"chunk_size": 24},
    "swept": {"low_memory": True, "chunk_size": 4},
    "frozen head": {"frozen": ["linear_weight", "linear_bias"], "chunk_size": 24},
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def routes_to(loss, options=()):
    """The routes on which our kernels see the whole call."""
    entry = reference.POINTWISE_LOSSES.get(loss)
    is_direct_only = not {*options} <= STOCK_OPTIONS or (
        entry and (not entry.overridden or (entry.symmetric and "weight" in options))
    )
    return ("direct",) if is_direct_only else ("direct", "override")


def reduction_of(loss, options):
    entry = reference.POINTWISE_LOSSES.get(loss)
    return options.get("reduction", entry.default_reduction if entry else "mean")


def can_guess(loss):
    return loss == "cross_entropy" or loss in reference.POINTWISE_LOSSES


def function_of(module, loss):
    """A loss that has no Python wrapper is called as an operator."""
    is_unwrapped = module is flashloss and loss not in flashloss.__all__
    return getattr(torch.ops.flashloss if is_unwrapped else module, loss)


@contextlib.contextmanager
def through(route, device):
    """Gives the module whose functions take `route`, and proves that the override served them."""
    if route == "direct":
        yield flashloss
        return
    assert route == "override"
    flashloss.reset_stats()
    with flashloss.enabled(torch.device(device).type):
        yield F
    counters = flashloss.stats().values()
    assert any(counter["fused"] for counter in counters), flashloss.stats()
    assert not any(counter["fallbacks"] for counter in counters), flashloss.stats()


@contextlib.contextmanager
def one_pass(on=True):
    """Makes the forward guess the upstream gradient however small the logits, or never."""
    ops = torch.ops.flashloss
    earlier = ops._get_setting("one_pass_min_bytes")
    ops._set_setting("one_pass_min_bytes", 0)
    try:
        with flashloss.configure(one_pass_gradient=on):
            yield
    finally:
        ops._set_setting("one_pass_min_bytes", earlier)


def by_name(upstream):
    return upstream if isinstance(upstream, dict) else {"loss": upstream}


def differentiate(output, leaves, upstream, upstream_layout="contiguous"):
    """A call's outputs and gradients by name. A number as upstream arrives with stride 0."""
    outputs = {"loss": output} if torch.is_tensor(output) else output._asdict()
    upstream = by_name(upstream)
    seeds = [
        lay_out(value.to(outputs[name].dtype), upstream_layout)
        if torch.is_tensor(value)
        else outputs[name].new_full((), value).expand(outputs[name].shape)
        for name, value in upstream.items()
    ]
    gradients = torch.autograd.grad([outputs[name] for name in upstream], [*leaves.values()], seeds)
    result = {name: tensor.detach() for name, tensor in outputs.items()}
    for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
        assert gradient.dtype == leaf.dtype
        result[f"grad_{name}"] = gradient
    return result


def run(loss, input, target, upstream=1.0, route="direct", upstream_layout="contiguous", **options):
    """The outputs and gradients by name. The target's is among them if it requires one."""
    leaves = {"input": input.detach().requires_grad_()}
    if target.requires_grad:
        leaves["target"] = target
    with through(route, input.device) as module:
        poison(input)
        output = function_of(module, loss)(leaves["input"], target, **options)
        poison(input)
        result = differentiate(output, leaves, upstream, upstream_layout)
    narrowest = torch.float32 if route == "direct" else input.dtype
    assert result["loss"].dtype == torch.promote_types(input.dtype, narrowest)
    return result


def random_upstream(loss, input, options):
    """Values that the input's type holds exactly, so that every route receives the same."""
    samples = input.shape
    if loss in ("cross_entropy", "nll_loss"):
        samples = input.select(options.get("dim", min(1, input.dim() - 1)), 0).shape
    unreduced = reduction_of(loss, options) == "none"
    upstream = {"loss": normal(samples, input.dtype, input.device) if unreduced else 0.75}
    if options.get("return_stats"):
        upstream |= {name: normal(samples, input.dtype, input.device) for name in STATS}
    return upstream


def holds_gradient(loss, route):
    return (loss, route) == ("cross_entropy", "override")


def rescaled(exact, dtype):
    """A held gradient is rounded once before it is rescaled, which adds up to half an epsilon."""
    arithmetic = torch.finfo(torch.promote_types(dtype, torch.float32))
    first_rounding = exact.value.abs() * (torch.finfo(dtype).eps / 2 / arithmetic.eps)
    return reference.Exact(exact.value, exact.slack + first_rounding)


def expected_by(route, loss, input, expected):
    if not holds_gradient(loss, route):
        return expected
    return expected | {"grad_input": rescaled(expected["grad_input"], input.dtype)}


def check(loss, input, target, upstream=None, routes=None, upstream_layout="contiguous", **options):
    """Compares each route with the reference, and returns the results of each."""
    __tracebackhide__ = True
    if upstream is None:
        upstream = random_upstream(loss, input, options)
    if routes is None:
        routes = routes_to(loss, options)
    expected = getattr(reference, loss)(input, target, by_name(upstream), **options)
    original = input.clone()

    def run_route(route):
        return run(loss, input, target, upstream, route, upstream_layout, **options)

    results = []
    for route in routes:
        with noting(f"{loss}, {route}, {input.dtype} {tuple(input.shape)} {input.stride()}"):
            results.append(run_route(route))
            assert_all_close(results[-1], expected_by(route, loss, input, expected))
    if can_guess(loss) and reduction_of(loss, options) != "none":
        for route in routes if loss == "cross_entropy" else routes[-1:]:
            about = f"one pass, {route}, {input.dtype} {tuple(input.shape)} {input.stride()}"
            with one_pass(), noting(about):
                *earlier, hit = (run_route(route) for _ in range(CALLS_UNTIL_HIT))
                assert_all_close(hit, expected_by(route, loss, input, expected))
                for call, result in enumerate(earlier):
                    if holds_gradient(loss, route):
                        assert_all_close(result, expected_by(route, loss, input, expected))
                    else:
                        assert_same_bits(result, hit, f"call {call} beside the hit")
    assert_same_bits(input, original, "the input afterwards")
    return results


def learned_in(options):
    return {name: options[name] for name in SCALES if torch.is_tensor(options.get(name))}


def run_linear(
    input,
    linear_weight,
    target,
    upstream=1.0,
    frozen=(),
    linear_bias=None,
    function=flashloss.linear_cross_entropy,
    **options,
):
    """The outputs of a head, and the gradients of every tensor that is not `frozen`, by name."""
    tensors = {"input": input, "linear_weight": linear_weight, "linear_bias": linear_bias}
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in (tensors | learned_in(options)).items()
        if tensor is not None and name not in frozen
    }
    arguments = options | tensors | leaves
    poison(input)
    poison(linear_weight)
    poison(input.new_empty(()).expand(min(target.numel() * len(linear_weight), 2**24)))
    output = function(arguments.pop("input"), arguments.pop("linear_weight"), target, **arguments)
    return differentiate(output, leaves, upstream)


def check_linear(input, linear_weight, target, upstream=None, frozen=(), **options):
    __tracebackhide__ = True
    if upstream is None:
        upstream = random_upstream("cross_entropy", input, options | {"dim": -1})
    result = run_linear(input, linear_weight, target, upstream, frozen, **options)
    assert result["loss"].dtype == torch.promote_types(input.dtype, torch.float32)
    expected = reference.linear_cross_entropy(
        input, linear_weight, target, by_name(upstream), **options
    )
    assert_all_close(result, expected)
    return result


def weighted(logprob, entropy, of_logprob, of_entropy=None):
    return of_logprob * logprob + (0 if of_entropy is None else of_entropy * entropy)


def run_weighted(tensors, upstream, scale=1.0, **options):
    """An objective whose gradients are those of `upstream` through the statistics."""

    def function(*operands, **options):
        return flashloss.linear_token_loss(
            *operands, weighted, *upstream.values(), return_stats=True, **options
        )

    return run_linear(*tensors, scale, function=function, **options)


def check_token_loss(input, linear_weight, target, upstream, frozen=(), **options):
    """`upstream` has tensors for "logprob" and perhaps "entropy". Ignored tokens get NaN."""
    __tracebackhide__ = True
    tensors = input, linear_weight, target
    garbage = {name: x.masked_fill(target == -100, torch.nan) for name, x in upstream.items()}
    result = run_weighted(tensors, garbage, -0.25, frozen=frozen, **options)
    scaled = {name: -0.25 * x.double() for name, x in upstream.items()}
    expected = reference.linear_cross_entropy(
        *tensors, scaled, reduction="none", return_stats=True, **options
    )
    terms = [expected[name].times(x.double()).map(torch.sum) for name, x in upstream.items()]
    assert_all_close(result, expected | {"loss": sum(terms[1:], terms[0])})


def assert_gradient_value(got, expected):
    """Compares a head's gradient, which its GEMMs' operands have rounded, with exact numbers."""
    __tracebackhide__ = True
    expected = torch.as_tensor(expected, dtype=torch.float64, device=got.device).expand(got.shape)
    info = torch.finfo(got.dtype)
    rtol, atol = (
        max(1.5 * info.eps, 1e-5),
        1e-6 * expected.abs().max().item() + info.tiny * info.eps,
    )
    torch.testing.assert_close(got.double(), expected, rtol=rtol, atol=atol)


def check_log_probs(input, index, upstream=None, **options):
    __tracebackhide__ = True
    upstream = normal(index.shape, input.dtype, input.device) if upstream is None else upstream
    leaves = {"input": input} | learned_in(options)
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in leaves.items()}
    poison(input)
    output = flashloss.log_probs(index=index, **options | leaves)
    assert output.dtype == torch.promote_types(input.dtype, torch.float32)
    poison(input)
    result = differentiate(output, leaves, upstream)
    assert_all_close(result, reference.log_probs(input, index, by_name(upstream), **options))
    return result


def check_linear_log_probs(input, linear_weight, index, upstream=None, frozen=(), **options):
    __tracebackhide__ = True
    upstream = normal(index.shape, input.dtype, input.device) if upstream is None else upstream
    tensors = input, linear_weight, index
    result = run_linear(*tensors, upstream, frozen, function=flashloss.linear_log_probs, **options)
    assert result["loss"].dtype == torch.promote_types(input.dtype, torch.float32)
    assert_all_close(result, reference.linear_log_probs(*tensors, by_name(upstream), **options))
    return result


def check_values(loss, input, target, expected, digits=None, **arguments):
    """`check`, and then a comparison with numbers worked out on paper."""
    __tracebackhide__ = True
    for result in check(loss, input, target, **{"upstream": 1.0} | arguments):
        for name, value in expected.items():
            assert_value(result[name], value, digits, name)


def capture(step):
    """A CUDA graph of `step`, and the results that its replays write."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()
