"""`python -m flashloss`: what was built and found, then one loss beside stock."""

import dataclasses
import sys

import torch

from ._runtime import library as _library
from .bench import tables
from .bench.case import OURS, Case, WallTime
from .bench.results import device_name
from .bench.runner import choose_contenders, run_case
from .bench.workloads.cross_entropy import CrossEntropy

_WORKLOADS = {
    "cuda": CrossEntropy((2048, 50257), torch.bfloat16),
    "cpu": CrossEntropy((128, 50257), torch.float32),
}


def main() -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print("Built")
    for name, value in dataclasses.asdict(_library.build_info()).items():
        text = ", ".join(value) if isinstance(value, tuple) else value
        print(f"  {name.replace('_', ' ')}: {text or 'none'}")
    print(f"Found\n  torch: {torch.__version__}\n  device: {device_name(device)}")

    case = Case("check", "check", _WORKLOADS[device.type], WallTime(steps=2, rounds=5), "stock")
    print(f"\nF.cross_entropy and its backward, {case.workload.describe()}\n", flush=True)
    result = run_case(case, choose_contenders(case, [OURS]), device)
    rows = [
        [name, *tables.errors(measurement), tables.microseconds(measurement.seconds)]
        for name, measurement in result.measurements.items()
    ]
    print(tables.printable(tables.table(["", "loss error", "gradient error", "µs"], rows)))
    print("\nErrors are relative, against float64.")

    ours = result.measurements[OURS]
    if ours.status != "ok":
        print(f"flashloss is not working ({ours.status}): {ours.detail}", file=sys.stderr)
        return 1
    speed = f", at {1 / ours.ratio:.1f} times stock's speed" if ours.ratio else ""
    print(f"flashloss served the call and agrees{speed}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
