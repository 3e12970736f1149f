"""Whatever traces, transforms or wraps a call must see stock PyTorch under the override.

The one exception, torch.compile's default backend, has the tests named test_compile_*.
"""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import flashloss
from stock import (
    LOSSES,
    assert_agree,
    exact,
    fallbacks,
    fused_calls,
    served,
    switched_off,
    upstream_for,
    with_gradients,
)

every_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
# These have autograd nodes of our own, which a transform must never meet.
OWN_NODES = {loss.forward_op for loss in LOSSES.values() if loss.function is not F.nll_loss}


class AllLosses(torch.nn.Module):
    def forward(self, inputs, targets):
        problems = zip(LOSSES.values(), inputs, targets, strict=True)
        return torch.stack([loss.function(input, target) for loss, input, target in problems])


def all_arguments(device):
    return tuple(zip(*(loss.arguments(device) for loss in LOSSES.values()), strict=True))


def operators(graph_module):
    return [str(node.target) for node in graph_module.graph.nodes if node.op == "call_function"]


# Each tracer returns the operators that it recorded, and a function that runs them.
def by_compile(args):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    recorded = []

    def record(graph_module, example_inputs):
        recorded.extend(operators(graph_module))
        return make_boxed_func(graph_module)

    torch.compiler.reset()
    compiled = torch.compile(AllLosses(), backend=aot_autograd(fw_compiler=record), fullgraph=True)
    with_gradients(compiled)(*args)
    with torch.inference_mode():
        compiled(*args)
    return recorded, compiled


def by_export(args):
    program = torch.export.export(AllLosses(), args)
    decomposed = program.run_decompositions()
    return operators(program) + operators(decomposed), program.module()


def by_make_fx(args):
    graph_module = make_fx(AllLosses())(*args)
    return operators(graph_module), graph_module


def by_jit_trace(args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(AllLosses(), args, check_trace=False)
    return [node.kind() for node in traced.graph.nodes()], traced


def by_dispatch_mode(args):
    recorded = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            recorded.append(str(func))
            return func(*args, **(kwargs or {}))

    with Record():
        with_gradients(AllLosses())(*args)
        with torch.inference_mode():
            AllLosses()(*args)
    return recorded, AllLosses()


TRACERS = [by_compile, by_export, by_make_fx, by_dispatch_mode]
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    TRACERS.append(by_jit_trace)


@pytest.mark.parametrize("trace", TRACERS)
def test_tracers_record_stock_operators(device, override, trace):
    args = all_arguments(device)
    with switched_off():
        expected, _ = trace(args)
    recorded, function = trace(args)
    assert recorded == expected and not any("flashloss" in name for name in recorded)
    fresh = all_arguments(device)
    assert_agree(with_gradients(function)(*fresh), exact(with_gradients(AllLosses()), *fresh))


def print_whether_replacing_a_kernel_warns():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.library.Library("aten", "IMPL").impl("hardshrink", torch.clone, "CPU")
    print(any("Overriding a previously registered" in str(w.message) for w in caught))


def check_first_enable(device):
    args = all_arguments(device)
    before = [trace(args)[0] for trace in TRACERS]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        flashloss.enable(device)
    assert not caught, caught[0]
    print_whether_replacing_a_kernel_warns()
    assert [trace(args)[0] for trace in TRACERS] == before


def test_registration_is_silent_and_changes_no_graph(device):
    # Registration happens once, so only a new process has not seen it.
    def output_of(call):
        command = [sys.executable, "-c", f"import {__name__}; {__name__}.{call}"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "previously registered" not in result.stderr
        return result.stdout

    # torch warns of that once in a process. If its own import leaves the once, so must we.
    untouched = output_of("print_whether_replacing_a_kernel_warns()")
    assert output_of(f"check_first_enable({device!r})") == untouched


def test_compiled_autograd_after_an_eager_forward(device, override):
    torch.compiler.reset()
    torch.ops.flashloss._set_setting("one_pass_min_bytes", 0)
    for _ in range(2):
        inputs, targets = all_arguments(device)
        with served(*OWN_NODES):
            losses = AllLosses()(inputs, targets)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            losses.backward(upstream_for(losses))
        expected = exact(with_gradients(AllLosses()), inputs, targets)
        assert_agree([losses, [input.grad for input in inputs]], expected)


@every_loss
def test_torch_func(device, override, loss):
    def transforms(input, target):
        def function(input):
            return loss.function(input, target)

        batch = torch.stack([input, input.flip(0)])
        return (
            torch.func.grad(function)(input),
            torch.func.jvp(function, (input,), (input.cos(),)),
            torch.func.jacrev(torch.func.grad(function))(input),
            torch.vmap(function)(batch),
            torch.vmap(torch.func.grad(function))(batch),
            torch.func.functionalize(function)(input),
        )

    input, target = loss.arguments(device, torch.float64)
    assert_agree(transforms(input.detach(), target), exact(transforms, input.detach(), target))
    assert ("cross_entropy_loss" in fallbacks()) == (loss.function is F.cross_entropy)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@every_loss
def test_forward_ad(device, override, loss, mode):
    def tangent(input, target):
        with mode(), forward_ad.dual_level():
            dual = forward_ad.make_dual(input, input.detach().cos())
            return forward_ad.unpack_dual(loss.function(dual, target)).tangent

    args = loss.arguments(device, torch.float64)
    assert_agree(tangent(*args), exact(tangent, *args))
    assert loss.forward_op in fallbacks() or loss.forward_op not in OWN_NODES


@pytest.mark.parametrize("name", ["soft_cross_entropy", "bce", "bce_with_logits"])
def test_forward_ad_through_the_target_alone(device, override, name):
    def tangent(input, target):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(target, target.cos())
            return forward_ad.unpack_dual(LOSSES[name].function(input, dual)).tangent

    args = LOSSES[name].arguments(device, torch.float64)
    assert_agree(tangent(*args), exact(tangent, *args))


@every_loss
def test_forward_ad_through_the_upstream_gradient(device, override, loss):
    def tangent(input, target):
        value = loss.function(input, target)
        with forward_ad.dual_level():
            upstream = forward_ad.make_dual(torch.ones_like(value), upstream_for(value))
            return forward_ad.unpack_dual(*torch.autograd.grad(value, input, upstream)).tangent

    args = loss.arguments(device, torch.float64)
    if loss.forward_op in ("soft_margin_loss", "mse_loss", "huber_loss"):
        # Stock's backward op has no forward derivative that works here, but it is linear.
        expected = exact(with_gradients(loss.function), *args)[1]
    else:
        expected = exact(tangent, *args)
    assert_agree(tangent(*args), expected)
    assert loss.forward_op in fused_calls()


@every_loss
def test_wrapper_subclass(device, override, loss):
    from torch.testing._internal.two_tensor import TwoTensor

    (first, target), (second, _) = loss.arguments(device), loss.arguments(device)
    pair = TwoTensor(first.detach(), second.detach()).requires_grad_()
    value = loss.function(pair, target)
    value.backward(TwoTensor(upstream_for(value.a), upstream_for(value.b)))
    step = with_gradients(loss.function)
    assert_agree((value.a, pair.grad.a), exact(step, first, target))
    assert_agree((value.b, pair.grad.b), exact(step, second, target))
    if loss.forward_op in OWN_NODES:
        assert fallbacks()[loss.forward_op] == {"tensor subclass": 1}


@every_loss
def test_torch_function_overrides_are_served(device, override, loss):
    class Tagged(torch.Tensor):
        pass

    class Passing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    input, target = loss.arguments(device)
    with served(loss.forward_op), Passing(), torch.device(device):
        value = loss.function(input.as_subclass(Tagged), target)
    assert type(value) is Tagged
    assert_agree(value.as_subclass(torch.Tensor), exact(loss.function, input, target))


@every_loss
def test_fake_and_meta_tensors(device, override, loss):
    args = loss.arguments(device)
    step = with_gradients(loss.function)
    with FakeTensorMode() as mode:
        fake = step(*map(mode.from_tensor, args), reduction="none")
    meta = step(*(tensor.to("meta") for tensor in args), reduction="none")
    assert fused_calls() == {}
    real = step(*args, reduction="none")
    for results in (fake, meta):
        assert [(t.shape, t.dtype) for t in results] == [(t.shape, t.dtype) for t in real]


@pytest.fixture
def mesh(device):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # Among one rank, collectives that do nothing are right.
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield dist.device_mesh.init_device_mesh(device, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("sharded", ["samples", "classes"])
def test_dtensor(device, override, mesh, sharded):
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.parallel import loss_parallel

    input, target = LOSSES["cross_entropy"].arguments(device)
    if sharded == "samples":
        shards = [DTensor.from_local(tensor, mesh, [Shard(0)]) for tensor in (input, target)]
        value = F.cross_entropy(*shards).full_tensor()
        value.backward(upstream_for(value))
    else:
        with loss_parallel():
            value = F.cross_entropy(DTensor.from_local(input, mesh, [Shard(1)]), target).to_local()
            value.backward(upstream_for(value))
    assert_agree((value, input.grad), exact(with_gradients(F.cross_entropy), input, target))
    if sharded == "samples":
        assert fallbacks()["cross_entropy_loss"] == {"tensor subclass": 1}
    else:
        assert flashloss.stats()["loss_parallel"] == {"fused": 1, "fallbacks": {}}
