"""Asks the library at which row lengths its CUDA kernels change. No GPU is needed.

The tests, the sanitizer's workload and the benchmark's sweep take their shapes from here, so they
follow native/kernels/core/base/tuning.h.
"""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .library import ops

Layout = Literal["contiguous", "transposed", "strided"]

_MOST_CLASSES = 2**22 + 1


class Stretch(NamedTuple):
    """Class counts that the library treats alike, from `first` to `last`. Both are odd."""

    kernel: str
    detail: str
    first: int
    last: int


@functools.cache
def stretches(
    element_bytes: int, layout: Layout = "contiguous", has_clusters: bool = True
) -> tuple[Stretch, ...]:
    """In rising order. It looks at odd counts, since short rows of whole packs are a case apart."""

    def describe(classes: int) -> str:
        return ops._describe_row_kernel(
            classes, element_bytes, layout == "contiguous", layout == "transposed", has_clusters
        )

    def starts(low: int, high: int) -> Iterator[int]:
        if describe(low) == describe(high):
            return
        if high - low == 2:
            yield high
        else:
            middle = (low + high) // 2 | 1
            yield from starts(low, middle)
            yield from starts(middle, high)

    firsts = [1, *starts(1, _MOST_CLASSES)]
    lasts = [first - 2 for first in firsts[1:]] + [_MOST_CLASSES]
    described = [describe(first).split(": ") for first in firsts]
    return tuple(
        Stretch(kernel, detail, first, last)
        for (kernel, detail), first, last in zip(described, firsts, lasts, strict=True)
    )


def first_of_each_kernel(element_bytes: int, layout: Layout = "contiguous") -> dict[str, int]:
    """The fewest classes, an odd number, with which a row reaches each kernel."""
    firsts: dict[str, int] = {}
    for stretch in stretches(element_bytes, layout):
        firsts.setdefault(stretch.kernel, stretch.first)
    return firsts
