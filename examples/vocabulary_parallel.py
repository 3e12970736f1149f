"""Train a language-model head whose vocabulary is split between the ranks.

    torchrun --standalone --nproc-per-node 2 examples/vocabulary_parallel.py

It takes a GPU for each rank if there are enough, and the CPU otherwise.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import flashloss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vocabulary", type=int, default=50257)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    # Every rank has the same batch. A model that trains the layers below the head must also sum
    # the gradient of `hidden` over the ranks, as a column-parallel linear layer does.
    torch.manual_seed(0)
    hidden = torch.randn(arguments.tokens, arguments.width).to(device)
    target = torch.randint(arguments.vocabulary, (arguments.tokens,)).to(device)

    start, end = (arguments.vocabulary * r // world_size for r in (rank, rank + 1))
    torch.manual_seed(1 + rank)
    head = nn.Linear(arguments.width, end - start, bias=False, device=device)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.01)

    for step in range(1, arguments.steps + 1):
        loss = flashloss.distributed.cross_entropy(
            head(hidden), target, vocab_start=start, total_classes=arguments.vocabulary
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
