"""The head with a sharded vocabulary against the unsharded reference. Starting ranks is slow, so
each test runs all of CHECKS in one set of processes."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import flashloss
import reference
from comparison import assert_all_close, assert_same_bits, assert_value, noting
from gemms import multiplications
from problems import DTYPES, REDUCTIONS, all_options, head, learned, normal, picks_for, random_head
from ranks import chunk_sizes, my_span, run_on_ranks, sharded_as
from routes import WAYS, differentiate, random_upstream, run_linear

sharded_head = flashloss.distributed.linear_cross_entropy
sharded_log_probs = flashloss.distributed.linear_log_probs
OF_THE_SHARD = ("grad_linear_weight", "grad_linear_bias")


def rows_of(whole, span, padding=0.0):
    """This rank's rows. Those beyond the last hold `padding`."""
    start, width = span
    extra = whole.new_full((max(start + width - len(whole), 0), *whole.shape[1:]), padding)
    return torch.cat([whole, extra])[start : start + width].clone()


def expected_for(tensors, span, upstream, **options):
    expected = reference.linear_cross_entropy(*tensors, upstream, **options)
    for name in OF_THE_SHARD:
        expected[name] = expected[name].map(lambda whole: rows_of(whole, span))
    return expected


def compare(tensors, span, where=None, upstream=None, frozen=(), linear_bias=None, **options):
    """Runs this rank's `span` of the head. `where` replaces the keywords that describe it."""
    input, linear_weight, target = tensors
    if where is None:
        where = {"vocab_start": span[0], "total_classes": len(linear_weight)}
    upstream = upstream or random_upstream("cross_entropy", input, options | {"dim": -1})
    shard = rows_of(linear_weight, span, torch.nan)
    bias = None if linear_bias is None else rows_of(linear_bias, span, torch.nan)
    result = run_linear(
        input, shard, target, upstream, frozen, bias, sharded_head, **where, **options
    )
    assert_all_close(
        result, expected_for(tensors, span, upstream, linear_bias=linear_bias, **options)
    )
    return result


def random_problems(device):
    draw = random.Random(0)
    for _ in range(60):
        sizes = [draw.choice([0, 1, 7, 64, 197, 1001]) for _ in range(dist.get_world_size())]
        sizes[draw.randrange(len(sizes))] += 2
        dtype = draw.choice([*DTYPES, torch.bfloat16])
        tensors = head(draw.choice([3, 41]), sum(sizes), dtype, device, draw.choice([7, 16, 16]))
        every = all_options(tensors[0] @ tensors[1].T) | {"linear_bias": tensors[1][:, 0].flip(0)}
        options = {name: value for name, value in every.items() if draw.random() < 0.4}
        options |= {"reduction": draw.choice(REDUCTIONS), "return_stats": draw.random() < 0.4}
        options |= draw.choice([{}, {"frozen": ["input"]}, *WAYS.values()])
        if dtype.itemsize == 2 and draw.random() < 0.3:
            options["logits_dtype"] = torch.float32
        if draw.random() < 0.2:
            options["logit_scale"] = learned(0.5, dtype, device)
            options["temperature"] = learned(0.75, dtype, device)
        upstream = random_upstream("cross_entropy", tensors[0], options | {"dim": -1})
        if draw.random() < 0.5:
            upstream.pop("entropy", None)
        shown = {name: value for name, value in options.items() if not torch.is_tensor(value)}
        with (
            noting(f"{sizes} {dtype} {tensors[0].shape} {[*options]} {shown} {[*upstream]}"),
            flashloss.configure(skip_ignored_tokens=draw.random() < 0.7),
        ):
            compare(tensors, my_span(sizes), upstream=upstream, **options)


def log_probs_of_random_problems(device):
    draw = random.Random(1)
    for _ in range(40):
        sizes = [draw.choice([0, 1, 7, 64, 197]) for _ in range(dist.get_world_size())]
        sizes[draw.randrange(len(sizes))] += 2
        dtype, count = draw.choice(DTYPES), draw.choice([None, None, 1, 5])
        tokens = draw.choice([(11,), (2, 7)])
        input, linear_weight, _ = head(tokens, sum(sizes), dtype, device)
        index = picks_for(tokens, sum(sizes), count, device)
        every = {"softcap": 4.0, "logit_scale": 0.5, "temperature": learned(0.75, dtype, device)}
        options = {name: value for name, value in every.items() if draw.random() < 0.4}
        bias = linear_weight[:, 0].flip(0) if draw.random() < 0.5 else None
        upstream = {"loss": normal(index.shape, dtype, device)}
        expected = reference.linear_log_probs(
            input, linear_weight, index, upstream, linear_bias=bias, **options
        )
        span = my_span(sizes)
        for name in OF_THE_SHARD:
            expected[name] = expected[name].map(lambda whole, span=span: rows_of(whole, span))
        options |= {"vocab_start": span[0], "total_classes": sum(sizes)}
        options |= draw.choice([{}, *WAYS.values()])
        with noting(f"{sizes} {dtype} {index.shape} {options}"):
            result = run_linear(
                input,
                rows_of(linear_weight, span),
                index,
                upstream,
                linear_bias=None if bias is None else rows_of(bias, span),
                function=sharded_log_probs,
                **options,
            )
            assert result["loss"].dtype == torch.promote_types(dtype, torch.float32)
            assert_all_close(result, expected)


def several_log_probs_beside_masked_classes(device):
    span, classes = my_span([6] * dist.get_world_size()), 6 * dist.get_world_size()
    input, linear_weight, _ = head((7,), classes, torch.float32, device)
    bias = linear_weight[:, 0].clone()
    bias[4:] = -torch.inf

    def step(function, rows, count, softcap):
        leaves = [input.detach(), *(torch.tensor(x, device=device) for x in (0.5, 0.75))]
        hidden, scale, temperature = (leaf.requires_grad_() for leaf in leaves)
        options = {"logit_scale": scale, "temperature": temperature, "softcap": softcap}
        index = torch.arange(count, device=device).expand(7, -1)
        result = function(hidden, linear_weight[rows], index, linear_bias=bias[rows], **options)
        return result, *torch.autograd.grad(result.sum(), leaves)

    for options in [(3, None), (3, 4.0), (0, None)]:
        got = step(sharded_log_probs, slice(span[0], sum(span)), *options)
        torch.testing.assert_close(got, step(flashloss.linear_log_probs, slice(None), *options))


def several_log_probs_under_a_narrow_temperature(device):
    span, classes = my_span([6] * dist.get_world_size()), 6 * dist.get_world_size()
    input, linear_weight, _ = random_head(7, classes, torch.float32, device, 16, deviation=8)
    index = torch.arange(3, device=device).expand(7, -1)
    temperature = torch.tensor(0.9, dtype=torch.bfloat16, device=device)
    got = sharded_log_probs(input, rows_of(linear_weight, span), index, temperature=temperature)
    exact = (input.double() @ linear_weight.double().T / temperature.double()).log_softmax(1)
    torch.testing.assert_close(got, exact[:, :3].float())


def the_caller_may_sum_the_inputs_gradient(device):
    input, linear_weight, target = head(9, 5 * dist.get_world_size(), torch.float64, device)
    shard = rows_of(linear_weight, (5 * dist.get_rank(), 5))
    picks = picks_for((9,), len(linear_weight), 3, device)
    for function, index in [(sharded_head, target), (sharded_log_probs, picks)]:
        leaf = input.clone().requires_grad_()
        (whole,) = torch.autograd.grad(function(leaf, shard, index).sum(), leaf)
        loss = function(leaf, shard, index, sum_input_gradient=False).sum()
        (part,) = torch.autograd.grad(loss, leaf)
        dist.all_reduce(part)
        assert_same_bits(part, whole)


def other_shapes(device):
    sizes = [5, 12, 3][: dist.get_world_size()]
    for tokens in [(), (0,), (2, 3)]:
        tensors = head(tokens, sum(sizes), torch.bfloat16, device)
        compare(tensors, my_span(sizes), reduction="sum", label_smoothing=0.2, return_stats=True)
    tensors[2].fill_(-100)
    compare(tensors, my_span(sizes), reduction="sum")


def default_layouts(device):
    world_size = dist.get_world_size()
    for classes, told in [(6 * world_size, False), (6 * world_size + 1, True), (2, True)]:
        where = {"total_classes": classes} if told else {}
        span = my_span(chunk_sizes(classes, world_size))
        compare(head(9, classes, torch.float32, device), span, where, label_smoothing=0.1)


def padded_shards(device):
    """The padding holds NaN. With the smaller vocabulary, it fills all shards but the first."""
    for classes in (16 * dist.get_world_size() - 5, 9):
        tensors = head(9, classes, torch.bfloat16, device)
        span, where = (16 * dist.get_rank(), 16), {"total_classes": classes}
        options = {"linear_bias": tensors[1][:, 0], "label_smoothing": 0.1, "return_stats": True}
        compare(tensors, span, where, **options)
        compare(tensors, span, where | {"vocab_start": span[0]})


def a_maximum_far_above_the_target_on_another_rank(device):
    sizes = [200] * dist.get_world_size()
    input, linear_weight, target = tensors = head(30, sum(sizes), torch.bfloat16, device)
    input[:, 0], input[::2, 0], linear_weight[:, 0], linear_weight[-1, 0] = 0, 1, 0, 256
    target[2::3] = 0
    masked_shard = linear_weight.new_zeros(sum(sizes)).index_fill(
        0, torch.arange(200, device=device), -torch.inf
    )
    for way in WAYS.values():
        upstream = {"logprob": normal(30, torch.bfloat16, device)}
        options = way | {"reduction": "none", "return_stats": True, "upstream": upstream}
        result = compare(tensors, my_span(sizes), **options)
        assert_value(result["argmax"][0], sum(sizes) - 1)
        if len(sizes) > 1:  # a lone shard would be the whole vocabulary
            compare(tensors, my_span(sizes), linear_bias=masked_shard, **options)
    compare(tensors, my_span(sizes))


def only_one_rank_trains_its_weight(device):
    """That rank alone looks for each row's leader, and its shard may be empty."""
    others = [50] * (dist.get_world_size() - 1)
    options = {"reduction": "none", "chunk_size": 4, "max_saved_bytes": 0}
    for sizes, trained in [([50, *others], 0), ([0, *others], 0), ([*others, 0], len(others))]:
        if sum(sizes) == 0:
            continue
        tensors = random_head(12, sum(sizes), torch.float32, device, 16, deviation=300)
        frozen = [] if dist.get_rank() == trained else ["linear_weight"]
        bias = normal(sum(sizes), torch.float32, device)
        compare(tensors, my_span(sizes), frozen=frozen, linear_bias=bias, **options)


def a_float32_bias(device):
    sizes = [200, 31, 0][: dist.get_world_size()]
    for dtype in DTYPES[:2]:
        bias = 1000 + normal(sum(sizes), torch.float32, device)
        compare(head(9, sum(sizes), dtype, device), my_span(sizes), linear_bias=bias)


def many_classes(device):
    """Enough for our own GEMM to smooth its exponentials."""
    sizes = [8200, 70, 0][: dist.get_world_size()]
    tensors = random_head(9, sum(sizes), torch.bfloat16, device, 24)
    for way in WAYS.values():
        compare(tensors, my_span(sizes), label_smoothing=0.2, **way)


def all_ranks_get_the_same_bits(device):
    sizes = [700, 33, 400][: dist.get_world_size()]
    tensors = random_head(9, sum(sizes), torch.bfloat16, device, 24)
    options = all_options(tensors[0] @ tensors[1].T) | {"return_stats": True}
    result = compare(tensors, my_span(sizes), logits_dtype=torch.float32, **options)
    mine = {name: value.cpu() for name, value in result.items() if name not in OF_THE_SHARD}
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    for theirs in everyones:
        assert_same_bits(mine, theirs)


def three_gemms(device):
    input, linear_weight, target = head(64, 48 * dist.get_world_size(), torch.bfloat16, device)
    shard, target = rows_of(linear_weight, (48 * dist.get_rank(), 48)), target.clamp(min=0)
    varied = normal(64, torch.float32, device)
    for upstream, options, gemms in [
        (1.0, {"chunk_size": 16}, 3),
        (1.0, {"chunk_size": 16, "label_smoothing": 0.1}, 3),
        (varied, {"reduction": "none"}, 3),
        (varied, {"reduction": "none", "chunk_size": 16, "frozen": ["linear_weight"]}, 2),
    ]:

        def step(upstream=upstream, options=options):
            run_linear(input, shard, target, upstream, function=sharded_head, **options)

        step()
        assert multiplications(step) == gemms * 64 * shard.numel(), options


def ranks_whose_shards_differ_make_the_same_collectives(device):
    """Only a narrow shard keeps its logits, and the wide one recomputes them."""
    sizes = [1000, 8, 0][: dist.get_world_size()]
    input, linear_weight, target = head(300, sum(sizes), torch.float64, device, hidden=1)
    shard, where = rows_of(linear_weight, my_span(sizes)), my_span(sizes)[0]
    options = {"vocab_start": where, "total_classes": sum(sizes), "function": sharded_head}
    unreduced = {"reduction": "none", "max_saved_bytes": 2**20, "chunk_size": 100}
    upstream = normal(300, torch.float64, device)
    whole = run_linear(input, linear_weight, target, upstream, **unreduced)["grad_input"]
    part = run_linear(input, shard, target, upstream, **options, **unreduced)["grad_input"]
    torch.testing.assert_close(part, whole)


def compare_dtensor(mesh, placements, device, padding):
    """The classes do not divide between the ranks. The last `padding` rows are no classes."""
    axis = placements.index(Shard(0))
    rank, ranks = mesh.get_local_rank(axis), mesh.size(axis)
    rows = 5 * ranks + 1
    input, linear_weight, target = tensors = head((2, 6), rows - padding, torch.float32, device)
    sizes, bias = chunk_sizes(rows, ranks), linear_weight[:, 0].flip(0)
    span = sum(sizes[:rank]), sizes[rank]
    expected = expected_for(tensors, span, {"loss": 1.0}, linear_bias=bias, label_smoothing=0.1)

    def parameter(whole):
        padded = rows_of(whole, (0, rows), torch.nan)
        return sharded_as(padded, rows_of(padded, span), mesh, placements)

    def tokens_of(whole):
        return whole.chunk(ranks, 1)[rank].contiguous()

    everywhere = [Replicate()] * mesh.ndim
    by_token = [Shard(1) if placement == Shard(0) else placement for placement in placements]
    for hidden, labels, mine in [
        (input.clone(), target, torch.clone),
        (
            sharded_as(input, input, mesh, everywhere),
            sharded_as(target, target, mesh, everywhere),
            torch.clone,
        ),
        (sharded_as(input, tokens_of(input), mesh, by_token), target, tokens_of),
    ]:
        leaves = {
            "input": hidden,
            "linear_weight": parameter(linear_weight),
            "linear_bias": parameter(bias),
        }
        for leaf in leaves.values():
            leaf.requires_grad_()
        where = {"total_classes": rows - padding} if padding else {}
        loss = sharded_head(
            hidden,
            leaves["linear_weight"],
            labels,
            linear_bias=leaves["linear_bias"],
            label_smoothing=0.1,
            **where,
        )
        result = differentiate(loss, leaves, 1.0)
        for name, leaf in leaves.items():
            if isinstance(leaf, DTensor):
                assert result[f"grad_{name}"].placements == leaf.placements
                result[f"grad_{name}"] = result[f"grad_{name}"].to_local()
        assert_all_close(result, expected | {"grad_input": expected["grad_input"].map(mine)})


def dtensor(device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for padding in (0, 2):
        compare_dtensor(mesh, [Shard(0)], device, padding)


def two_dimensional_meshes(device):
    for shape in [(1, dist.get_world_size()), (dist.get_world_size(), 1)]:
        mesh = init_device_mesh(device, shape)
        compare_dtensor(mesh, [Replicate(), Shard(0)], device, padding=0)


def subgroup(device):
    members = list(range(1, dist.get_world_size()))
    group = dist.new_group(members)
    tensors = head(4, 8 * len(members), torch.float32, device)
    with torch.random.fork_rng(devices=[]):
        if dist.get_rank() in members:
            compare(tensors, (8 * (dist.get_rank() - 1), 8), {"group": group})
        else:
            with pytest.raises(ValueError, match="not a member"):
                sharded_head(*tensors, group=group)


def bad_input(device):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    input, shard, target = head(2, 4, torch.float32, device)
    for width, where in [
        (4 - rank, {}),  # uneven, and not said to be
        (4, {"vocab_start": 0}),  # overlapping
        (4, {"vocab_start": 4 * rank, "total_classes": 4 * world_size + 1}),  # too few
    ]:
        with pytest.raises(RuntimeError, match="do not tile the vocabulary"):
            sharded_head(input, shard[:width], target, **where)
    with pytest.raises(IndexError, match=str(4 * world_size)):
        sharded_head(input, shard, torch.full_like(target, 4 * world_size))
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    rows, whole = (DTensor.from_local(shard, mesh, [each]) for each in (Shard(0), Replicate()))
    for message, weight_shard, options in [
        ("weight_shard must have shape", shard[0], {}),
        ("weight", shard, {"weight": torch.ones(4)}),
        ("linear_bias", shard, {"linear_bias": torch.ones(5)}),
        (r"weight_shard must be Shard\(0\)", whole, {}),
        ("leave them out", rows, {"vocab_start": 0}),
        ("linear_bias must have the mesh", rows, {"linear_bias": whole[:, 0]}),
    ]:
        with pytest.raises(ValueError, match=message):
            sharded_head(input, weight_shard, target, **options)
    beyond = target.abs() + len(shard) * dist.get_world_size()
    for error, message, index in [
        (IndexError, "out of", beyond),
        (RuntimeError, "out of range", beyond[:, None]),
        (RuntimeError, "index must hold integers", target.float()),
        (ValueError, "index must have the tokens' shape", target[1:]),
    ]:
        with pytest.raises(error, match=message):
            sharded_log_probs(input, shard, index)


def other_derivatives_are_refused(device):
    input, shard, target = head(6, 4, torch.float32, device)
    loss = sharded_head(input.requires_grad_(), shard, target)
    with pytest.raises(RuntimeError, match="no double backward"):
        (gradient,) = torch.autograd.grad(loss, input, create_graph=True)
        gradient.square().sum().backward()
    with pytest.raises(RuntimeError, match="none for class or sample weights"):
        sharded_head(input, shard, target, sample_weight=input[:, 0].abs()).backward()


def compiled(device):
    function = torch.compile(sharded_head, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (6, 9):
        tensors = head(tokens, 10 * dist.get_world_size(), torch.float32, device)
        span = (10 * dist.get_rank(), 10)
        shard = rows_of(tensors[1], span)
        result = run_linear(tensors[0], shard, tensors[2], function=function, z_loss=0.01)
        assert_all_close(result, expected_for(tensors, span, {"loss": 1.0}, z_loss=0.01))


CHECKS = (
    random_problems,
    log_probs_of_random_problems,
    several_log_probs_beside_masked_classes,
    several_log_probs_under_a_narrow_temperature,
    the_caller_may_sum_the_inputs_gradient,
    other_shapes,
    default_layouts,
    padded_shards,
    a_maximum_far_above_the_target_on_another_rank,
    only_one_rank_trains_its_weight,
    a_float32_bias,
    many_classes,
    all_ranks_get_the_same_bits,
    three_gemms,
    other_derivatives_are_refused,
)


def run_checks(device):
    checks = list(CHECKS)
    # DTensor's own collectives do not run on gloo with CUDA tensors.
    if device == "cpu" or dist.get_backend() == "nccl":
        checks += [dtensor]
    if device == "cpu":
        checks += [ranks_whose_shards_differ_make_the_same_collectives]
        checks += [two_dimensional_meshes, subgroup, bad_input]
        checks += [compiled] if dist.get_world_size() == 2 else []
    for check in checks:
        with noting(f"{check.__name__} on rank {dist.get_rank()}"):
            check(device)


def test_two_ranks_on_gloo(device, tmp_path):
    run_on_ranks(run_checks, 2, "gloo", device, tmp_path)


def test_three_ranks_on_gloo(tmp_path):
    run_on_ranks(run_checks, 3, "gloo", "cpu", tmp_path)


def test_one_rank_on_nccl(cuda, tmp_path):
    run_on_ranks(run_checks, 1, "nccl", cuda, tmp_path)
