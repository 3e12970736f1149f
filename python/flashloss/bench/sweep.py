"""A grid of shapes, on which the override is compared with stock."""

from collections.abc import Iterator, Sequence

import torch

from .._runtime.kernel_choice import first_of_each_kernel
from .case import OURS, Case, KernelTime, WallTime
from .workloads.base import DTYPE_NAMES, Workload
from .workloads.cross_entropy import CrossEntropy
from .workloads.log_softmax import LogSoftmax

CLASS_COUNTS = (2, 3, 10, 19, 64, 255, 1000, 4099, 32000, 50257, 128256, 262144, 2**20 - 1, 2**20)
ROW_COUNTS = (1, 16, 256, 4096, 2**16, 2**22)
# Row sizes in bytes after which the CUDA kernel changes.
THRESHOLDS = tuple(4 * (first - 1) for first in first_of_each_kernel(4).values() if first > 1)


def sweep_cases(
    class_counts: Sequence[int],
    thresholds: Sequence[int],
    row_counts: Sequence[int],
    max_bytes: int,
    backward: bool,
    wall_time: bool,
    log_softmax: bool = False,
) -> Iterator[Case]:
    """Row counts whose logits would pass `max_bytes` are cut down to fit."""
    clock = WallTime(steps=5, rounds=5) if wall_time else KernelTime(steps=5)
    prefix = "sweep" + ("" if backward else "-forward") + ("-wall" if wall_time else "")
    for dtype in (torch.bfloat16, torch.float32):
        edges = [size // dtype.itemsize + side for size in thresholds for side in (0, 1)]
        for classes in sorted({*class_counts, *edges} - {0}):
            most_rows = max_bytes // (classes * dtype.itemsize)
            for rows in sorted({min(rows, most_rows) for rows in row_counts} - {0}):
                workloads: dict[str, Workload] = {
                    "": CrossEntropy((rows, classes), dtype, backward)
                }
                if log_softmax:
                    workloads = {
                        "-log-softmax": LogSoftmax((rows, classes), dtype, backward),
                        "-log-softmax-dim0": LogSoftmax((classes, rows), dtype, backward, dim=0),
                    }
                for name, workload in workloads.items():
                    yield Case(
                        f"{prefix}{name}-{DTYPE_NAMES[dtype]}-{rows}x{classes}",
                        "sweep",
                        workload,
                        clock,
                        baseline="stock",
                        libraries=("stock", OURS),
                    )
