"""Runs a program with its forward, its backward or both in CUDA graphs.

`Program.captured` is "together", "apart", "forward" or "backward". Each of the program's passes
is then a replay, and every second one has new values in the leaves if the forward can see them.
"""

import contextlib
import functools
import gc

import torch

from programs import OURS, Run, rehearse

CAPTURES = ("together", "apart", "forward", "backward")
CAPTURABLE_WRAPPERS = ("bare", "checkpoint", "aliasing hooks", "copying hooks")


@functools.cache
def side_stream():
    """One for all programs, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()


@contextlib.contextmanager
def on_side_stream():
    """The default stream cannot be captured, and a backward runs on the stream of its forward."""
    side_stream().wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side_stream()):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(side_stream())


def captured(function):
    """A graph with a memory pool of its own, and the results that its replays write.

    `torch.cuda.graph` would empty the allocator's cache, which is slow and hides a freed buffer.
    """
    graph = torch.cuda.CUDAGraph()
    with contextlib.ExitStack() as stack:
        gc.disable()  # destroying an older graph would spoil the capture
        stack.callback(gc.enable)
        graph.capture_begin()
        stack.callback(graph.capture_end)
        return graph, function()


def has_new_values(program, replay):
    return replay % 2 == 0 and replay > 0 and program.captured != "backward"


def renew_values(run):
    for term in run.terms:
        for tensor in term.sources.values():
            # A replay is outside autograd's sight, and so is the filling of its inputs.
            tensor.data.copy_(tensor.data.flip(0) if tensor.dim() else tensor.data * 1.25)


def bystanders_for(run, device):
    """Takes what the allocator has free in the sizes that the losses use."""
    tensors = [tensor for term in run.terms for tensor in term.sources.values()]
    sizes = {1, *(t.nbytes for t in tensors), *(t.numel() * 4 for t in tensors)}
    return [torch.full((size,), 7, dtype=torch.uint8, device=device) for size in [*sizes] * 3]


def flattened(outputs):
    return [output.detach().clone() for own in outputs for output in own]


def run_captured(program, device):
    """The outputs and gradients of each replay, and whether unrelated memory was left alone."""
    with on_side_stream():
        rehearse(program, device)
        run = Run(program, OURS, device)
        with torch.no_grad():
            examples = run.forward()
        upstreams = run.upstreams(examples, 1.0)
        forward_graph = backward_graph = None

        def whole_step():
            outputs = run.forward()
            return outputs, run.backward(outputs, upstreams, program.retains)

        if program.captured == "together":
            backward_graph, (outputs, gradients) = captured(whole_step)
        elif program.captured == "backward":
            outputs = run.forward()
        else:
            forward_graph, outputs = captured(run.forward)
        if program.captured in ("apart", "backward"):
            # Stock, too, would read freed memory if an eager forward's graph were not retained.
            retain = program.retains or program.captured == "backward"
            backward_graph, gradients = captured(lambda: run.backward(outputs, upstreams, retain))
        bystanders = bystanders_for(run, device)

        results = []
        for replay, factor in enumerate(program.passes):
            if has_new_values(program, replay):
                renew_values(run)
            if forward_graph and (replay == 0 or has_new_values(program, replay)):
                forward_graph.replay()
            wanted = run.upstreams(examples, factor)
            for upstream, value in zip(sum(upstreams, []), sum(wanted, []), strict=True):
                upstream.copy_(value)
            if backward_graph:
                backward_graph.replay()
                results += flattened(outputs) + flattened([gradients])
            else:
                retain = program.retains or replay + 1 < len(program.passes)
                results += flattened(outputs) + run.backward(outputs, upstreams, retain)
        # The sync also keeps the graphs alive until their replays are over.
        return results, (torch.cat(bystanders) == 7).all().item()


def run_uncaptured(program, side):
    """What the replays stand for."""
    run, results = Run(program, side, "cpu"), []
    for replay, factor in enumerate(program.passes):
        if has_new_values(program, replay):
            renew_values(run)
        outputs = run.forward()
        results += flattened(outputs) + run.backward(outputs, run.upstreams(outputs, factor), False)
    return results
