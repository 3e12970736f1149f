"""Running a training script plain and with the override, and comparing the two runs.

The script takes `--json PATH` and writes there its `losses` (one for each step), its
`median_step_seconds` and its `peak_bytes` (null on the CPU).
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .tables import table

# flashloss is imported only after the script has run, so the environment variable alone must
# have switched it on.
_RUN_THEN_SAVE_STATS = """
import json, os, runpy, sys
stats_path, sys.argv = sys.argv[1], sys.argv[2:]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    import flashloss
    with open(stats_path, "w") as file:
        json.dump(flashloss.stats(), file)
"""


def compare(script: Path, arguments: Sequence[str], switch: str) -> dict[str, Any]:
    plain, fused = _run(script, arguments, None), _run(script, arguments, switch)
    pairs = zip(plain["losses"], fused["losses"], strict=True)
    gaps = [abs(ours - stock) / abs(stock) for stock, ours in pairs]
    return {
        "switch": f"FLASHLOSS_ENABLE={switch}",
        "mean_relative_gap": sum(gaps) / len(gaps),
        "largest_relative_gap": max(gaps),
        "plain": plain,
        "flashloss": fused,
    }


def was_fused(comparison: dict[str, Any]) -> bool:
    return any(counters["fused"] for counters in comparison["flashloss"]["stats"].values())


def summary(comparison: dict[str, Any]) -> str:
    def row(title: str, run: dict[str, Any]) -> list[str]:
        counters = run["stats"].values()
        return [
            title,
            f"{run['losses'][0]:.4f}",
            f"{run['losses'][-1]:.4f}",
            f"{run['median_step_seconds'] * 1e3:.2f}",
            f"{run['peak_bytes'] / 2**30:.2f}" if run["peak_bytes"] else "",
            str(sum(counter["fused"] for counter in counters)),
            str(sum(sum(counter["fallbacks"].values()) for counter in counters)),
        ]

    header = ["", "first loss", "last loss", "median step ms", "peak GiB", "fused", "fallbacks"]
    rows = [row("plain", comparison["plain"]), row(comparison["switch"], comparison["flashloss"])]
    return (
        f"{table(header, rows)}\n\n"
        f"Over {len(comparison['plain']['losses'])} steps the losses differ by "
        f"{comparison['mean_relative_gap']:.4%} on average and "
        f"{comparison['largest_relative_gap']:.4%} at most.\n"
        f"Counters: {json.dumps(comparison['flashloss']['stats'])}"
    )


def _run(script: Path, arguments: Sequence[str], switch: str | None) -> dict[str, Any]:
    environment = {name: value for name, value in os.environ.items() if name != "FLASHLOSS_ENABLE"}
    if switch:
        environment["FLASHLOSS_ENABLE"] = switch
    with tempfile.TemporaryDirectory() as folder:
        report, stats = Path(folder, "report.json"), Path(folder, "stats.json")
        command = [sys.executable, "-c", _RUN_THEN_SAVE_STATS, str(stats), str(script), *arguments]
        # The script's own output goes with the progress, and leaves stdout to the comparison.
        child = subprocess.run([*command, "--json", str(report)], env=environment, stdout=2)
        if child.returncode:
            raise ValueError(f"{script} ended with exit status {child.returncode}")
        if not report.exists():
            raise ValueError(f"{script} wrote nothing to the path given to it as --json")
        return {**json.loads(report.read_text()), "stats": json.loads(stats.read_text())}
