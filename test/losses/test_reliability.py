"""What a long run on a busy machine meets: huge tensors, streams, threads, graphs, low memory."""

import contextlib
import gc
import itertools
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flashloss
import reference
from comparison import assert_all_close, assert_close, assert_same_bits, forbidding_syncs
from memory import settled_gpu_bytes
from problems import (
    PATHS,
    all_options,
    head,
    labels_for,
    normal,
    probabilities_for,
    uniform,
)
from reference import POINTWISE_LOSSES
from routes import (
    can_guess,
    capture,
    check,
    every_route,
    expected_by,
    function_of,
    holds_gradient,
    one_pass,
    routes_to,
    run,
    run_linear,
    through,
)

MIB = 2**20
FAMILY = ("cross_entropy", "nll_loss", *POINTWISE_LOSSES)
OVERRIDDEN = tuple(loss for loss in FAMILY if "override" in routes_to(loss))
WORKLOADS = (*PATHS, "segmentation", "probabilities", "nll_loss", "nll_loss2d", *POINTWISE_LOSSES)


class Workload:
    """A weighted mean, which has every reduction that a loss can have."""

    def __init__(self, name, device, dtype=torch.float32):
        if name in POINTWISE_LOSSES:
            self.loss, self.options = name, {"reduction": "mean"}
            self.input, self.target = POINTWISE_LOSSES[name].problem(100_001, dtype, device)
            return
        self.loss = "nll_loss" if name.startswith("nll") else "cross_entropy"
        if name in PATHS:
            self.input = PATHS[name].logits(dtype, device)
        else:
            images = 64 if device == "cuda" else 2
            shape = (images, 5, 64, 64) if name in ("segmentation", "nll_loss2d") else (9001, 11)
            self.input = normal(shape, dtype, device)
        self.target = (probabilities_for if name == "probabilities" else labels_for)(self.input)
        self.options = {"weight": uniform(self.input.shape[1], dtype, device)}

    def step(self, route="direct", upstream=1.0):
        route = route if self.loss in OVERRIDDEN else "direct"
        return run(self.loss, self.input, self.target, upstream, route, **self.options)

    def expected(self, upstream=1.0):
        function = getattr(reference, self.loss)
        return function(self.input, self.target, {"loss": upstream}, **self.options)


every_workload = pytest.mark.parametrize("name", WORKLOADS)


@every_workload
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_run_gives_the_same_bits(device, name, deterministic):
    workload = Workload(name, device)
    torch.use_deterministic_algorithms(deterministic)
    try:
        runs = [workload.step("override") for _ in range(30 if device == "cuda" else 3)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_all_close(runs[0], workload.expected())
    for key, first in runs[0].items():
        stacked = torch.stack([result[key] for result in runs])
        assert_same_bits(stacked, first.expand_as(stacked), key)


@every_workload
@every_route
@pytest.mark.parametrize("guessing", [False, True])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync(cuda, name, route, guessing):
    workload = Workload(name, cuda, torch.bfloat16)
    with one_pass(guessing), forbidding_syncs():
        result = workload.step(route)
    assert_all_close(result, workload.expected())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync_with_every_option(cuda):
    input, linear_weight, target = head(64, 9001, torch.bfloat16, cuda)
    x = input @ linear_weight.T
    options = all_options(x) | {"normalizer": 3.0, "return_stats": True}
    flashloss.configure(skip_ignored_tokens=False)
    with forbidding_syncs():
        unfused = run("cross_entropy", x, target, **options)
        fused = run_linear(input, linear_weight, target, **options)
    expected = reference.cross_entropy(x, target, {"loss": 1}, **options)
    assert_all_close(unfused, expected)
    assert_close(fused["loss"], expected["loss"])


@pytest.mark.parametrize("loss", ["cross_entropy", "nll_loss", *POINTWISE_LOSSES])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync_in_double_backward(cuda, loss):
    x, function = torch.rand(5, 7, device=cuda, requires_grad=True), function_of(flashloss, loss)
    target = torch.rand_like(x) if loss in POINTWISE_LOSSES else torch.randint(7, (5,), device=cuda)
    (expected,) = torch.autograd.grad(function(x, target, reduction="mean"), x)
    with forbidding_syncs():
        value = function(x, target, reduction="mean")
        (gradient,) = torch.autograd.grad(value, x, create_graph=True)
    torch.testing.assert_close(gradient, expected, rtol=1e-5, atol=0)


@every_workload
@pytest.mark.parametrize("guessing", [False, True])
def test_graph_replay_follows_targets_and_upstream(cuda, name, guessing):
    workload, upstream = Workload(name, cuda, torch.bfloat16), torch.ones((), device=cuda)
    # Checked mode has to stand aside during a capture.
    flashloss.configure(check_targets=guessing)
    with one_pass(guessing):
        graph, replayed = capture(lambda: workload.step("override", upstream))
        for replay, value in enumerate((1.0, 1.0, 512.0, 512.0, 512.0, -0.5)):
            fresh = Workload(name, cuda, torch.bfloat16)
            workload.input.copy_(fresh.input)
            workload.target.copy_(fresh.target)
            if not workload.target.is_floating_point():
                workload.target.view(-1)[1 : 1 + replay] = -100
            upstream.fill_(value)
            graph.replay()
            expected = expected_by("override", workload.loss, fresh.input, workload.expected(value))
            assert_all_close(replayed, expected)
            # A held gradient's last bit depends on the guess, of which a graph has its own.
            if not (guessing and holds_gradient(workload.loss, "override")):
                assert_same_bits(replayed, workload.step("override", value), f"replay {replay}")


def keep_busy():
    """Holds the current stream back for some milliseconds, while the host queues more work."""
    torch.cuda._sleep(20_000_000)


@every_workload
def test_streams_at_once_with_input_made_late(cuda, name):
    workloads = [Workload(name, cuda) for _ in range(3)]
    streams = [torch.cuda.Stream() for _ in workloads]
    with one_pass():
        expected = [workload.step(upstream=1.0 + i) for i, workload in enumerate(workloads)]
        values = [workload.input.clone() for workload in workloads]
        for workload in workloads:
            workload.input.fill_(0.5)
        torch.cuda.synchronize()
        for stream, workload, value in zip(streams, workloads, values, strict=True):
            with torch.cuda.stream(stream):
                keep_busy()
                workload.input.copy_(value)
        results = []
        for _, index in itertools.product(range(4), range(len(streams))):
            with torch.cuda.stream(streams[index]):
                results.append((index, workloads[index].step(upstream=1.0 + index)))
        torch.cuda.synchronize()
    for index, result in results:
        assert_same_bits(result, expected[index], f"stream {index}")


def test_graphs_replayed_side_by_side(cuda):
    workloads = [Workload("segmentation", cuda) for _ in range(2)]
    captures = [capture(workload.step) for workload in workloads]
    torch.cuda.synchronize()
    for graph, _ in captures:
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy()
            for _ in range(20):
                graph.replay()
    torch.cuda.synchronize()
    for workload, (_, result) in zip(workloads, captures, strict=True):
        assert_all_close(result, workload.expected())


def small_problem(loss, dtype, device):
    if loss in POINTWISE_LOSSES:
        return POINTWISE_LOSSES[loss].problem((16, 33), dtype, device)
    x = normal((16, 33), dtype, device)
    return x, labels_for(x)


def test_threads_compute_while_another_flips_the_switch(device):
    """A forward and its backward may be served by different sides, so stock's accuracy applies."""
    problems = {loss: small_problem(loss, torch.float64, device) for loss in OVERRIDDEN}

    def work(loss):
        x, target = problems[loss]
        expected = getattr(reference, loss)(x, target, {"loss": 1})["grad_input"].value
        x.requires_grad_()
        gradients = [torch.autograd.grad(getattr(F, loss)(x, target), x)[0] for _ in range(200)]
        stacked = torch.stack(gradients)
        torch.testing.assert_close(stacked, expected.expand_as(stacked), rtol=1e-9, atol=1e-14)

    flashloss.reset_stats()
    with one_pass(), ThreadPoolExecutor(len(problems)) as pool:
        futures = [pool.submit(work, loss) for loss in problems]
        while not all(future.done() for future in futures):
            for flip in (flashloss.enable, flashloss.disable):
                flip(device)
                time.sleep(1e-4)
    for future in futures:
        future.result()
    assert any(counter["fused"] for counter in flashloss.stats().values())


@pytest.mark.parametrize("loss", FAMILY)
@pytest.mark.parametrize("guessing", [False, True])
def test_recovery_after_running_out_of_memory(cuda, loss, guessing):
    x = torch.full((2048, 8192), 0.5, device=cuda, requires_grad=True)
    target = x.detach() if loss in POINTWISE_LOSSES else labels_for(x)
    torch.cuda.empty_cache()
    before, hoard = settled_gpu_bytes(), []
    total = torch.cuda.get_device_properties(cuda).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 32 * MIB) / total)
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:  # takes the gaps in what the allocator holds already
                hoard.append(torch.empty_like(x))
        with (
            one_pass(guessing),
            through(routes_to(loss)[-1], cuda) as module,
            pytest.raises(torch.OutOfMemoryError),
        ):
            function_of(module, loss)(x, target, reduction="mean").backward()
    finally:
        hoard.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    assert settled_gpu_bytes() <= before
    check(loss, *small_problem(loss, torch.float32, cuda))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_ten_thousand_steps_hold_no_more_memory(device, override):
    def step_of(module, loss, *tensors):
        tensors[0].requires_grad_()
        return lambda: torch.autograd.grad(function_of(module, loss)(*tensors).sum(), tensors[0])

    steps = [
        step_of(module, loss, *small_problem(loss, torch.float32, device))
        for module, losses in ((F, OVERRIDDEN), (flashloss, FAMILY))
        for loss in losses
    ]
    steps.append(step_of(flashloss, "linear_cross_entropy", *head(16, 33, torch.float32, device)))
    # A sync waits for whoever else is using the GPU.
    flashloss.configure(skip_ignored_tokens=device == "cpu")

    def memory_after(count):
        for step in itertools.islice(itertools.cycle(steps), count):
            step()
        return resident_bytes(), settled_gpu_bytes() if device == "cuda" else 0

    with one_pass():
        host_before, gpu_before = memory_after(1000)
        host_after, gpu_after = memory_after(10_000)
    assert flashloss.stats()["cross_entropy_loss"]["fused"] >= 10_000 // len(steps)
    assert gpu_after <= gpu_before
    assert host_after - host_before < 2 * MIB


@pytest.mark.parametrize("loss", FAMILY)
def test_two_lines_2_to_the_31_elements_apart(device, loss):
    storage = torch.empty(2**31 + 2**17, dtype=torch.bfloat16, device=device)
    for length in (7, 1000, 9001, 2**17):
        rows = storage.as_strided((2, length), (2**31, 1)).uniform_()
        for x in (rows, rows.T):
            target = x.flip(0) if loss in POINTWISE_LOSSES else labels_for(x, ignore_index=None)
            check(loss, x, target, routes=["direct"])
    del storage, rows, x
    torch.cuda.empty_cache()


@pytest.mark.large
@pytest.mark.parametrize(
    ("loss", "classes", "transposed"),
    [
        ("cross_entropy", 131072, False),
        ("cross_entropy", 131072, True),
        ("cross_entropy", 1_100_001, False),
        ("cross_entropy", 1001, False),
        ("cross_entropy", 159, False),
        ("cross_entropy", 159, True),
        ("nll_loss", 131072, False),
        ("nll_loss", 1001, True),
        ("binary_cross_entropy_with_logits", 131072, False),
    ],
)
def test_offsets_past_2_to_the_32(cuda, loss, classes, transposed):
    """The tensor repeats 41 rows, a period that no wrapped offset would keep."""
    block = normal((41, classes), torch.bfloat16, cuda)
    repeats = 2**32 // block.numel() + 1
    x = block.T.repeat(1, repeats).T if transposed else block.repeat(repeats, 1)
    if loss in POINTWISE_LOSSES:
        target = torch.rand_like(block)
        targets = target.repeat(repeats, 1)
    else:
        target = labels_for(block)
        targets = target.repeat(repeats)
    expected = getattr(reference, loss)(block, target, {"loss": 1}, reduction="sum")

    for guessing in (True, False) if can_guess(loss) else (False,):
        with one_pass(guessing):
            result = run(loss, x, targets, reduction="sum")
        assert_close(result["loss"], expected["loss"].times(repeats), "loss")
        blocks = result.pop("grad_input").unflatten(0, (repeats, 41))
        assert_close(blocks[-1], expected["grad_input"], "the last rows' gradient")
        differing = (blocks != blocks[-1]).any(2).any(1).nonzero().flatten()
        assert not len(differing), f"of {repeats} blocks, these differ from the last: {differing}"
        del blocks
    if loss not in POINTWISE_LOSSES and not transposed:
        function = getattr(flashloss, loss)
        alone = function(x[-1:], targets[-1:], reduction="none")
        assert_same_bits(function(x, targets, reduction="none")[-1:], alone)
    del x, targets
    torch.cuda.empty_cache()
