"""Runs compute-sanitizer's four tools over a workload that reaches every CUDA kernel.

    python -m tools.sanitize [TOOL ...]

Needs a GPU, flashloss installed, and compute-sanitizer on the PATH. Exits with 1 on a report
against our kernels.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OUR_KERNELS = ("--kernel-name", "kns=flashloss")
TOOLS = {
    # torch probes the driver with calls that are meant to fail.
    "memcheck": (*OUR_KERNELS, "--report-api-errors", "no"),
    "racecheck": (),  # with a filter, it crashes in some of cuBLAS's kernels
    "synccheck": OUR_KERNELS,
    # It has to see torch's kernels write our inputs. It misses cuBLAS's bulk stores into its own
    # workspace, which this kernel then reads.
    "initcheck": ("--kernel-name-exclude", "kns=splitKreduce"),
}
WORKLOAD = Path(__file__).with_name("sanitizer_workload.py")
# The workload's last line, without which a clean report proves nothing.
FINISHED = "workload finished"
MOST_PROCESSES = 12


def our_races(report: str) -> list[str]:
    """racecheck also watches cuBLAS, and finds hazards there that are not ours to judge."""
    return re.findall(r"access at .*flashloss.*", report)


def sanitize(tool: str, share: int, shares: int) -> bool:
    command = ["compute-sanitizer", "--tool", tool, *TOOLS[tool]]
    command += ["--error-exitcode", "1", "--print-limit", "100", "--show-backtrace", "device"]
    started = time.monotonic()
    result = subprocess.run(
        [*command, sys.executable, "-X", "faulthandler", WORKLOAD, "cuda", str(share), str(shares)],
        # Each tensor gets an allocation of its own, whose bounds the tools can see.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if tool == "racecheck":
        clean = FINISHED in result.stdout and not our_races(result.stdout)
    else:
        clean = result.returncode == 0 and FINISHED in result.stdout
    verdict = "clean" if clean else "FAILED"
    seconds = time.monotonic() - started
    print(f"{result.stdout}{tool}, share {share}: {verdict} in {seconds:.0f} s\n", flush=True)
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs compute-sanitizer over every CUDA kernel.")
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"any of {', '.join(TOOLS)}")
    tools = parser.parse_args().tools or list(TOOLS)
    if unknown := set(tools) - set(TOOLS):
        parser.error(f"unknown tool: {', '.join(sorted(unknown))}")
    if not shutil.which("compute-sanitizer"):
        parser.error("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    # The tools are bound by the host, above all racecheck.
    shares = max(min(len(os.sched_getaffinity(0)), MOST_PROCESSES) // len(tools), 1)
    with ThreadPoolExecutor(len(tools) * shares) as pool:
        runs = [pool.submit(sanitize, tool, i, shares) for tool in tools for i in range(shares)]
    return 0 if all(run.result() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
