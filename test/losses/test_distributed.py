"""Vocabulary parallelism against the unsharded reference. Starting ranks is slow, so each test
runs all of CHECKS in one set of processes."""

import os
import random
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import flashloss
import reference
from comparison import (
    assert_all_close,
    assert_close,
    assert_same_bits,
    forbidding_syncs,
    noting,
    poison,
)
from problems import DTYPES, REDUCTIONS, all_options, labels_for, lay_out, normal, probabilities_for
from ranks import chunk_sizes, loopback_environment, my_span, run_on_ranks, sharded_as
from routes import differentiate, random_upstream

sharded_cross_entropy = flashloss.distributed.cross_entropy


def compare(logits, target, span, where=None, layout="contiguous", **options):
    """Runs this rank's `span` of the logits. `where` replaces the keywords that describe it."""
    dim = options.get("dim", min(1, logits.dim() - 1))
    if where is None:
        where = {"vocab_start": span[0], "total_classes": logits.shape[dim]}
    upstream = random_upstream("cross_entropy", logits, options)
    expected = reference.cross_entropy(logits, target, upstream, **options)
    for name in expected.keys() & {"grad_input", "grad_target"}:
        expected[name] = expected[name].map(lambda whole: whole.narrow(dim, *span))

    leaves = {"input": lay_out(logits.narrow(dim, *span), layout).detach().requires_grad_()}
    if target.is_floating_point():
        target = leaves["target"] = target.narrow(dim, *span).clone().requires_grad_()
    poison(logits)
    output = sharded_cross_entropy(leaves["input"], target, **where, **options)
    poison(logits)
    result = differentiate(output, leaves, upstream)
    assert result["loss"].dtype == torch.promote_types(logits.dtype, torch.float32)
    assert_all_close(result, expected)
    return result


def random_problems(device):
    draw = random.Random(0)
    world_size = dist.get_world_size()
    for _ in range(40):
        # Widths for no work, and for the kernels of short, medium and long rows.
        sizes = [draw.choice([0, 1, 7, 64, 1001, 9000, 40001]) for _ in range(world_size)]
        sizes[draw.randrange(world_size)] += 2
        logits = normal((draw.choice([3, 9]), sum(sizes)), draw.choice(DTYPES), device)
        options = {k: v for k, v in all_options(logits).items() if draw.random() < 0.4}
        options["reduction"] = draw.choice(REDUCTIONS)
        if options["reduction"] == "mean" and draw.random() < 0.4:
            options["normalizer"] = draw.choice([5, torch.tensor(7.0, device=device)])
        if draw.random() < 0.25:
            target = probabilities_for(logits)
        else:
            options["ignore_index"] = draw.choice([-100, 1])
            options["return_stats"] = draw.random() < 0.5
            target = labels_for(logits, ignore_index=options["ignore_index"])
        layout = draw.choice(["contiguous", "offset", "sliced", "transposed"])
        with noting(f"{sizes} {logits.dtype} {layout} {target.dtype} {options}"):
            compare(logits, target, my_span(sizes), layout=layout, **options)


def other_shapes(device):
    sizes = [5, 12, 3][: dist.get_world_size()]
    classes = sum(sizes)
    for shape, dim in [((classes,), 0), ((2, 3, classes), -1), ((2, classes, 3, 4), 1)]:
        logits = normal(shape, torch.float32, device)
        target = labels_for(logits, dim)
        compare(logits, target, my_span(sizes), dim=dim, label_smoothing=0.2, return_stats=True)
    nothing = normal((0, classes), torch.float32, device)
    compare(nothing, labels_for(nothing), my_span(sizes), reduction="sum")


def special_values(device):
    sizes = [4] * dist.get_world_size()
    logits = normal((5, sum(sizes)), torch.float32, device)
    logits[0, :-2] = -torch.inf  # whole shards are masked
    logits[1] = torch.nan  # ignored
    logits[2] = 3e7  # every shard ties for the argmax
    logits[3, 0] = 40  # a confident token
    target = torch.tensor([sum(sizes) - 1, -100, 1, 0, 2], device=device)
    compare(logits, target, my_span(sizes), reduction="none", return_stats=True)


def default_layouts(device):
    world_size = dist.get_world_size()
    for classes, told in [(6 * world_size, False), (6 * world_size + 1, True), (2, True)]:
        logits = normal((4, classes), torch.float32, device)
        where = {"total_classes": classes} if told else {}
        span = my_span(chunk_sizes(classes, world_size))
        compare(logits, labels_for(logits), span, where, label_smoothing=0.1)


def shards_in_reverse_order(device):
    logits = normal((4, 6 * dist.get_world_size()), torch.float32, device).round()
    start = logits.shape[1] - 6 * (dist.get_rank() + 1)
    compare(logits, labels_for(logits), (start, 6), {"vocab_start": start}, return_stats=True)


def all_ranks_get_the_same_bits(device):
    sizes = [700, 33, 4000][: dist.get_world_size()]
    logits = normal((9, sum(sizes)), torch.bfloat16, device)
    options = all_options(logits) | {"return_stats": True}
    result = compare(logits, labels_for(logits), my_span(sizes), **options)
    mine = {name: value.cpu() for name, value in result.items() if name != "grad_input"}
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    for theirs in everyones:
        assert_same_bits(mine, theirs)


def even_problem(device, rows=6):
    """Whole logits, targets, and this rank's span of an even split."""
    logits = normal((rows, 50 * dist.get_world_size()), torch.float32, device)
    return logits, labels_for(logits), my_span([50] * dist.get_world_size())


def gradient_in_place(device):
    logits, target, span = even_problem(device)
    leaf = logits.narrow(1, *span).clone().requires_grad_()
    shard = leaf.clone()
    address, addresses = shard.data_ptr(), []
    shard.grad_fn.register_prehook(lambda gradients: addresses.append(gradients[0].data_ptr()))
    loss = sharded_cross_entropy(shard, target, inplace_backward=True)
    del shard
    loss.backward()
    assert addresses == [address]
    expected = reference.cross_entropy(logits, target, {"loss": 1.0})["grad_input"]
    assert_close(leaf.grad, expected.map(lambda whole: whole.narrow(1, *span)))


def one_collective_in_all(device):
    logits, target, span = even_problem(device)
    shard = logits.narrow(1, *span).clone().requires_grad_()
    collectives = dist.group.WORLD._get_sequence_number_for_group
    before = collectives()
    stats = sharded_cross_entropy(shard, target, return_stats=True, **all_options(logits))
    assert collectives() == before + 1
    (stats.loss + stats.entropy.sum()).backward()
    assert collectives() == before + 1


def other_derivatives_are_refused(device):
    logits, target, span = even_problem(device)
    shard = logits.narrow(1, *span).clone().requires_grad_()
    loss = sharded_cross_entropy(shard, target)
    with pytest.raises(RuntimeError, match="no double backward"):
        (gradient,) = torch.autograd.grad(loss, shard, create_graph=True)
        gradient.square().sum().backward()
    weight = logits[0].abs().requires_grad_()
    with pytest.raises(RuntimeError, match="gradients of weights"):
        sharded_cross_entropy(shard, target, weight=weight).backward()


def compare_dtensor(mesh, placements, device):
    """The classes are the last of three dimensions, and do not divide between the ranks."""
    axis = placements.index(Shard(2))
    logits = normal((2, 3, 5 * mesh.size(axis) + 1), torch.float32, device)
    sizes = chunk_sizes(logits.shape[2], mesh.size(axis))

    def mine(whole):
        return whole.split(sizes, 2)[mesh.get_local_rank(axis)].contiguous()

    labels, probabilities = labels_for(logits, 2), probabilities_for(logits, 2)
    for whole_target, target in [
        (labels, labels),
        (labels, sharded_as(labels, labels, mesh, [Replicate()] * mesh.ndim)),
        (probabilities, sharded_as(probabilities, mine(probabilities), mesh, placements)),
    ]:
        input = sharded_as(logits, mine(logits), mesh, placements).requires_grad_()
        options = {"dim": -1, "label_smoothing": 0.1}
        loss = sharded_cross_entropy(input, target, **options)
        (gradient,) = torch.autograd.grad(loss, input)
        expected = reference.cross_entropy(logits, whole_target, {"loss": 1.0}, **options)
        assert_close(loss, expected["loss"])
        assert gradient.placements == input.placements
        assert_close(gradient.to_local(), expected["grad_input"].map(mine))


def dtensor(device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    compare_dtensor(mesh, [Shard(2)], device)

    logits, target, _ = even_problem(device)
    for placement in (Shard(0), Replicate(), Partial()):
        with pytest.raises(ValueError, match=r"must be Shard\(1\)"):
            sharded_cross_entropy(DTensor.from_local(logits, mesh, [placement]), target)
    input = DTensor.from_local(logits, mesh, [Shard(1)])
    with pytest.raises(ValueError, match="leave them out"):
        sharded_cross_entropy(input, target, vocab_start=0)
    with pytest.raises(ValueError, match="target must be replicated"):
        sharded_cross_entropy(input, DTensor.from_local(target, mesh, [Shard(0)]))
    with pytest.raises(ValueError, match="target must have the mesh and placements"):
        sharded_cross_entropy(input, DTensor.from_local(logits, mesh, [Replicate()]))


def column_parallel_head(device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    hidden, weight = normal((2, 3, 4), torch.float32, device), normal((7, 4), torch.float32, device)
    target = labels_for(hidden @ weight.T, 2)
    head = distribute_tensor(weight, mesh, [Shard(0)]).requires_grad_()
    logits = torch.nn.functional.linear(DTensor.from_local(hidden, mesh, [Replicate()]), head)
    collectives = dist.group.WORLD._get_sequence_number_for_group
    before = collectives()
    sharded_cross_entropy(logits, target, dim=-1).backward()
    assert collectives() == before + 1
    expected = reference.linear_cross_entropy(hidden, weight, target, {"loss": 1.0})
    assert_close(head.grad.full_tensor(), expected["grad_linear_weight"])


def stock_call_on_sharded_logits(device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    draw = random.Random(0)
    for _ in range(16):
        shape = (6, 5 * mesh.size() + 1, *draw.choice([(), (3,)]))
        logits = normal(shape, draw.choice(DTYPES), device)
        target, options = labels_for(logits), {"reduction": draw.choice(REDUCTIONS)}
        every = {"label_smoothing": 0.1, "weight": logits[0].flatten()[: shape[1]].abs()}
        options |= {name: value for name, value in every.items() if draw.random() < 0.5}
        upstream = normal(target.shape * (options["reduction"] == "none"), logits.dtype, device)
        expected = reference.cross_entropy(logits, target, {"loss": upstream}, **options)

        leaf = distribute_tensor(logits, mesh, [Shard(1)]).requires_grad_()
        given = draw.choice([target, DTensor.from_local(target, mesh)])
        flashloss.reset_stats()
        with flashloss.enabled(device), draw.choice([loss_parallel, nullcontext])():
            input = leaf * 1
            loss = F.cross_entropy(input, given, **options)
            input.to_local().data.fill_(torch.nan)  # which stock's gradient would not notice
            loss.backward(DTensor.from_local(upstream, mesh))
        assert flashloss.stats()["loss_parallel"] == {"fused": 1, "fallbacks": {}}
        assert (loss.dtype, loss.placements) == (logits.dtype, (Replicate(),))
        assert leaf.grad.placements == leaf.placements
        assert_close(loss.to_local(), expected["loss"])
        assert_close(leaf.grad.full_tensor(), expected["grad_input"])


def stock_calls_that_stay_with_stock(device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    logits, target, _ = even_problem(device)
    expected = F.cross_entropy(logits, target)
    by_class, whole = (distribute_tensor(logits, mesh, [p]) for p in (Shard(1), Replicate()))
    flashloss.reset_stats()
    with flashloss.enabled(device):
        losses = [F.cross_entropy(whole, DTensor.from_local(target, mesh))]
        with loss_parallel():
            compiled = torch.compile(F.cross_entropy, backend="aot_eager")
            losses.append(compiled(by_class, DTensor.from_local(target, mesh)))
    with loss_parallel():
        losses.append(F.cross_entropy(by_class, target))
    reasons = {"the logits are not sharded by class alone": 1}
    assert flashloss.stats()["loss_parallel"] == {"fused": 0, "fallbacks": reasons}
    for loss in losses:
        torch.testing.assert_close(loss.to_local(), expected)


def two_dimensional_meshes(device):
    for shape in [(1, dist.get_world_size()), (dist.get_world_size(), 1)]:
        mesh = init_device_mesh(device, shape)
        compare_dtensor(mesh, [Replicate(), Shard(2)], device)
        compare_dtensor(mesh, [Shard(2), Replicate()], device)
    logits, target, _ = even_problem(device)
    with pytest.raises(ValueError, match="if the samples are sharded too"):
        sharded_cross_entropy(DTensor.from_local(logits, mesh, [Shard(0), Shard(1)]), target)


def subgroup(device):
    members = list(range(1, dist.get_world_size()))
    group = dist.new_group(members)
    logits = normal((4, 8 * len(members)), torch.float32, device)
    target = labels_for(logits)
    with torch.random.fork_rng(devices=[]):
        if dist.get_rank() in members:
            compare(logits, target, (8 * (dist.get_rank() - 1), 8), {"group": group})
        else:
            with pytest.raises(ValueError, match="not a member"):
                sharded_cross_entropy(logits, target, group=group)


def bad_input(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    target = torch.zeros(2, dtype=torch.int64)
    for width, where in [
        (4 + rank, {}),  # uneven, and not said to be
        (4, {"vocab_start": 0}),  # overlapping
        (4, {"vocab_start": 4 * rank, "total_classes": 4 * world_size + 1}),  # too few
        (4, {"vocab_start": 4 * rank, "total_classes": 4 * world_size + rank}),
        (3 + (rank == 0), {"total_classes": 5 * world_size}),  # not torch.chunk's
    ]:
        with pytest.raises(RuntimeError, match="do not tile the vocabulary"):
            sharded_cross_entropy(torch.zeros(2, width), target, **where)
    shard = torch.zeros(2, 4)
    with pytest.raises(IndexError, match=str(4 * world_size)):
        sharded_cross_entropy(shard, target + 4 * world_size)
    with pytest.raises((ValueError, RuntimeError), match="weight"):
        sharded_cross_entropy(shard, target, weight=torch.ones(4))
    with pytest.raises(IndexError, match="dim 2"):
        sharded_cross_entropy(shard, target, dim=2)


def compiled(device):
    function = torch.compile(
        sharded_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True
    )
    for rows in (6, 9):
        logits, target, span = even_problem(device, rows)
        shard = logits.narrow(1, *span).clone().requires_grad_()
        result = differentiate(function(shard, target, z_loss=0.01), {"input": shard}, 0.75)
        assert_same_bits(result, compare(logits, target, span, z_loss=0.01))


def no_host_sync(device):
    logits, target, _ = even_problem(device)
    options = all_options(logits) | {"normalizer": 3}
    with forbidding_syncs():
        sharded_cross_entropy(logits.requires_grad_(), target, **options).backward()
    expected = reference.cross_entropy(logits, target, {"loss": 1.0}, **options)
    assert_close(logits.grad, expected["grad_input"])


CHECKS = (
    random_problems,
    other_shapes,
    special_values,
    default_layouts,
    shards_in_reverse_order,
    all_ranks_get_the_same_bits,
    gradient_in_place,
    one_collective_in_all,
    other_derivatives_are_refused,
    dtensor,
)


def run_checks(device):
    checks = list(CHECKS)
    if device == "cpu":
        checks += [column_parallel_head, two_dimensional_meshes, subgroup, bad_input]
        checks += [stock_call_on_sharded_logits]
        checks += [compiled, stock_calls_that_stay_with_stock] * (dist.get_world_size() == 2)
    if dist.get_backend() == "nccl":  # gloo itself copies through the host
        checks += [no_host_sync]
    for check in checks:
        with noting(f"{check.__name__} on rank {dist.get_rank()}"):
            check(device)


def test_two_ranks_on_gloo(device, tmp_path):
    run_on_ranks(run_checks, 2, "gloo", device, tmp_path)


def test_three_ranks_on_gloo(tmp_path):
    run_on_ranks(run_checks, 3, "gloo", "cpu", tmp_path)


def test_one_rank_on_nccl(cuda, tmp_path):
    run_on_ranks(run_checks, 1, "nccl", cuda, tmp_path)


def test_example_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "vocabulary_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = subprocess.run(
        [*torchrun, *loopback, example, "--vocabulary=301", "--steps=30"],
        env=os.environ | loopback_environment("cpu"),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 2
