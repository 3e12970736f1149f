"""fuse_head under DDP and FSDP2."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import flashloss
from comparison import noting
from flashloss.integrations.transformers import fuse_head
from language_models import (
    Processed,
    assert_agree,
    fused_copy,
    gradients,
    make_batch,
    make_model,
    processed,
)
from ranks import run_on_ranks
from training import own_loss, switched_on


def sharded(model, head_unit, device, **options):
    """Applies FSDP2 to the layers, to the modules that `head_unit` names, and to the rest."""
    options["mesh"] = DeviceMesh.from_group(dist.group.WORLD, device)
    for layer in model.base_model.h if "GPT2" in type(model).__name__ else model.model.layers:
        fully_shard(layer, **options)
    if head_unit:
        fully_shard([model.get_submodule(name) for name in head_unit], **options)
    return fully_shard(model, **options)


def train_two_steps(model, batches):
    """Each step has two forwards before its backward. Gives the losses and local gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    outputs, results = [], []
    for pair in (batches[:2], batches[2:]):
        outputs += [model(**batch) for batch in pair]
        (outputs[-2].loss + outputs[-1].loss).backward()
        results += [getattr(each, "_local_tensor", each).clone() for each in gradients(model)]
        optimizer.step()
        optimizer.zero_grad()
    return outputs, results


def compare_data_parallel(device):
    torch.manual_seed(dist.get_rank())
    batches = [make_batch(device) for _ in range(4)]
    torch.manual_seed(0)

    def compare(model, stock, dtype=torch.float32, fused=True):
        (ours, got), (theirs, expected) = (train_two_steps(m, batches) for m in (model, stock))
        assert all((output.logits is None) == fused for output in ours)
        assert_agree([output.loss for output in ours], [output.loss for output in theirs], dtype)
        assert_agree(got, expected, dtype)

    for kind in ("gpt2", "llama", "qwen2", "gemma2"):
        base = make_model(kind, device)
        with noting(f"{kind} under DDP"):
            pair = fused_copy(base), copy.deepcopy(base)
            compare(*(DistributedDataParallel(each, broadcast_buffers=False) for each in pair))
        with noting(f"{kind} under FSDP2"):
            compare(sharded(fused_copy(base), [], device), sharded(base, [], device))

    tail = ["model.norm", "lm_head"]
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    for make, unit, options in [
        (lambda: make_model("phi"), ["lm_head"], {}),
        (lambda: make_model("llama"), tail, {}),
        (lambda: make_model("llama"), tail, {"mp_policy": mixed}),
        (lambda: make_model("gemma2"), ["model.embed_tokens", *tail], {}),
        (lambda: processed(torch.neg), tail, {}),
    ]:
        for reshard in (True, False):
            base, options["reshard_after_forward"] = make().to(device), reshard
            fused = not isinstance(base, Processed)
            with noting(f"{type(base).__name__} with FSDP2 unit {unit}, {options}"):
                model = fuse_head(sharded(copy.deepcopy(base), unit, device, **options))
                dtype = torch.bfloat16 if "mp_policy" in options else torch.float32
                compare(model, sharded(base, unit, device, **options), dtype, fused)


def compare_outside_losses(device):
    """Under the switch, with the loss outside the model and so behind the wrappers' hooks."""

    def train(model):
        optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
        for batch in batches:
            output = model(batch["input_ids"])
            loss = own_loss(output, batch["labels"], 40)
            loss.backward()
            local = [getattr(each, "_local_tensor", each).clone() for each in gradients(model)]
            optimizer.step()
            optimizer.zero_grad()
            results += [loss, *local]
        return results, output.logits

    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    wrappers = {
        "DDP": DistributedDataParallel,
        "DDP that searches": partial(DistributedDataParallel, find_unused_parameters=True),
        "DDP with a static graph": partial(DistributedDataParallel, static_graph=True),
        "FSDP2": lambda model: sharded(model, [], device, reshard_after_forward=True),
        "FSDP2 on the head": lambda model: sharded(model, ["model.norm", "lm_head"], device),
        "FSDP2 that casts": lambda model: sharded(model, ["lm_head"], device, mp_policy=mixed),
    }
    base = make_model("llama", device)
    torch.manual_seed(dist.get_rank())
    batches = [make_batch(device, 16) for _ in range(2)]
    for name, wrap in wrappers.items():
        with noting(name):
            expected, logits = train(wrap(copy.deepcopy(base)))
            with switched_on():
                got, deferred = train(wrap(copy.deepcopy(base)))
            assert flashloss.stats()["fuse_head"] == {"fused": 2, "fallbacks": {}}
            dtype = torch.bfloat16 if "casts" in name else torch.float32
            assert_agree([*got, deferred], [*expected, logits], dtype)


def compare_all(device):
    compare_data_parallel(device)
    compare_outside_losses(device)


def test_ddp_and_fsdp2(device, tmp_path):
    world_size, backend = (2, "gloo") if device == "cpu" else (1, "nccl")
    run_on_ranks(compare_all, world_size, backend, device, tmp_path)
