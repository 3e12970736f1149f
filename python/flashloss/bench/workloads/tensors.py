"""The workloads' inputs, which hold the same values every time, and the rows that are checked."""

import torch
from torch import Tensor

IGNORE_INDEX = -100
# Wide enough that a softcap changes the result, as it does for a trained model.
LOGIT_DEVIATION = 3.0


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * (logits / softcap).tanh()


def seeded(device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(0)


def normal(
    shape: tuple[int, ...], deviation: float, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    values = torch.empty(shape, dtype=dtype, device=generator.device)
    return values.normal_(std=deviation, generator=generator)


def class_indices(
    shape: tuple[int, ...], classes: int, generator: torch.Generator, ignored: int = 0
) -> Tensor:
    """Uniform targets, of which exactly `ignored`, at random places, are ignored."""
    device = generator.device
    target = torch.randint(classes, shape, device=device, generator=generator)
    if ignored:
        places = torch.randperm(target.numel(), device=device, generator=generator)
        target.view(-1)[places[:ignored]] = IGNORE_INDEX
    return target


def spread(total: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` evenly spaced indices below `total`, with the first and the last."""
    count = min(count, total)
    return torch.arange(count, device=device) * (total - 1) // max(count - 1, 1)
