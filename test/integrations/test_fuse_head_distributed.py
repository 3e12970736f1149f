"""fuse_head under DDP and FSDP2."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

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


def test_ddp_and_fsdp2(device, tmp_path):
    world_size, backend = (2, "gloo") if device == "cpu" else (1, "nccl")
    run_on_ranks(compare_data_parallel, world_size, backend, device, tmp_path)
