"""Results as Markdown, padded so that it also reads well in a terminal."""

import sys
from collections.abc import Iterable, Sequence
from statistics import median

from .case import FLOOR, LIBRARIES, OURS, library_of
from .results import CaseResult, Measurement, Results

Cases = dict[str, CaseResult]

_TITLES = {
    "losses": "Forward + backward: kernel time over the floor",
    "forward": "Forward only: kernel time over the floor",
    "variants": "Upstream gradients and options: kernel time over the floor",
    "memory": "Kernel time over the floor (peak GiB above the inputs)",
    "primitive": "Loss with gradient in one call: kernel time over the floor",
    "small": "Small eager calls: wall time over stock's",
    "cpu": "On the CPU: wall time over stock's",
    "linear": "Linear + cross entropy: wall time over the bare GEMMs (peak GiB above the inputs)",
    "narrow": "Narrow heads: wall time over two attention forwards (peak GiB above the inputs)",
    "log-probs": "Log-probabilities: wall time over the bare GEMMs (peak GiB above the inputs)",
    "distillation": "Distillation and log_softmax: kernel time over the floor",
    "two-heads": "Distillation heads: wall time over the bare GEMMs (peak GiB above the inputs)",
    "hugging-face": "Hugging Face loss: kernel time over the floor (peak GiB above the logits)",
    "compiled": "Unchanged compiled code: wall time over Inductor's (peak GiB above the inputs)",
    "fused-linear": "A fused nn.Linear: wall time over the direct call (peak GiB above the inputs)",
    "model": "A whole training step",
    "accuracy": "Relative error against float64",
    "sweep": "Sweep against stock",
}
_GROUPS_WITH_MEMORY = (
    "memory",
    "linear",
    "narrow",
    "log-probs",
    "two-heads",
    "compiled",
    "hugging-face",
    "fused-linear",
)
_WORST_SHOWN = 12
_GIB = 2**30


def printable(text: str) -> str:
    """The text as far as standard output can encode it, which in an ASCII locale has no µ."""
    encoding = sys.stdout.encoding or "utf-8"
    if not "µ".encode(encoding, "ignore"):
        text = text.replace("µ", "u")
    return text.encode(encoding, "replace").decode(encoding)


def markdown(results: Results, kernels: bool = False) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    shrunk = f" Shapes are shrunk {results.shrink} times." if results.shrink != 1 else ""
    parts = [f"{results.device}; {versions}.{shrunk}"]
    special = {"model": _throughput, "accuracy": _accuracy, "sweep": _sweep}
    for group, title in _TITLES.items():
        if cases := {name: c for name, c in results.cases.items() if c.group == group}:
            parts += [f"### {title}", special.get(group, _ratios)(cases)]
    if problems := _problems(results.cases):
        parts += ["### Wrong, failed or missing", problems]
    if kernels:
        parts += ["### flashloss's kernels", _kernels(results.cases)]
    return "\n\n".join(parts) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def microseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.{0 if seconds >= 1e-4 else 1}f}"


def errors(measurement: Measurement) -> list[str]:
    """The error of the loss, and that of the worst gradient."""

    def worst(values: list[float | None]) -> str:
        finite = [value for value in values if value is not None]
        if len(finite) < len(values):
            return "not finite"
        return f"{max(finite):.1e}" if finite else measurement.status

    return [worst(measurement.errors[:1]), worst(measurement.errors[1:])]


def _ratios(cases: Cases) -> str:
    first = next(iter(cases.values()))
    names = _contenders(cases)
    with_memory = first.group in _GROUPS_WITH_MEMORY
    rows = []
    for name, case in cases.items():
        baseline = case.measurements.get(case.baseline)
        seconds = baseline.seconds if baseline else case.floor_seconds
        cells = [_ratio_cell(case.measurements.get(n), with_memory) for n in names]
        rows.append([name, case.description, microseconds(seconds), *cells])
    return table(["case", "workload", f"{first.baseline} µs", *names], rows)


def _contenders(cases: Cases) -> list[str]:
    names = dict.fromkeys(n for c in cases.values() for n in c.measurements if n != c.baseline)
    return sorted(names, key=lambda name: LIBRARIES.index(library_of(name)))


def _ratio_cell(measurement: Measurement | None, with_memory: bool = False) -> str:
    if measurement is None:
        return ""
    if measurement.ratio is None:
        return "no baseline" if measurement.seconds else measurement.status
    cell = f"{measurement.ratio:.{3 if measurement.ratio < 2 else 2}f}"
    if with_memory and measurement.peak_bytes is not None:
        cell += f" ({measurement.peak_bytes / _GIB:.2f})"
    return cell + (" wrong" if measurement.status == "wrong" else "")


def _throughput(cases: Cases) -> str:
    parts = []
    for case in cases.values():
        rows = [
            [
                name,
                f"{m.seconds * 1e3:.1f}" if m.seconds else "",
                f"{case.tokens / m.seconds:.0f}" if m.seconds and case.tokens else "",
                _ratio_cell(m),
                f"{m.total_bytes / _GIB:.1f}" if m.total_bytes else "",
            ]
            for name, m in case.measurements.items()
        ]
        header = ["", "step ms", "tokens/s", "time over stock's", "peak GiB in all"]
        parts += [f"{case.description}.", table(header, rows)]
    return "\n\n".join(parts)


def _accuracy(cases: Cases) -> str:
    names = _contenders(cases)
    rows = []
    for case in cases.values():
        pairs = [
            errors(case.measurements[n]) if n in case.measurements else ["", ""] for n in names
        ]
        rows.append([case.description, *(pair[output] for output in (0, 1) for pair in pairs)])
    return table(["workload", *(f"{o}, {n}" for o in ("loss", "gradient") for n in names)], rows)


def _sweep(cases: Cases) -> str:
    over_stock, over_floor = {}, {}
    largest_floor = max(case.floor_seconds or 0.0 for case in cases.values())
    for name, case in cases.items():
        ours = case.measurements.get(OURS)
        if ours and ours.seconds and ours.ratio:
            over_stock[name] = ours.ratio
            # Smaller shapes take a launch's latency however little they move.
            if case.floor_seconds and case.floor_seconds >= largest_floor / 8:
                over_floor[name] = ours.seconds / case.floor_seconds

    def row(name: str) -> list[str]:
        case = cases[name]
        ours = case.measurements[OURS]
        times = map(microseconds, (case.floor_seconds, ours.baseline_seconds, ours.seconds))
        floor = f"{over_floor[name]:.2f}" if name in over_floor else ""
        return [name, *times, _ratio_cell(ours), floor]

    def worst(ratios: dict[str, float]) -> str:
        header = ["case", f"{FLOOR} µs", "stock µs", f"{OURS} µs", "over stock", "over floor"]
        names = sorted(ratios, key=ratios.__getitem__, reverse=True)[:_WORST_SHOWN]
        return table(header, map(row, names))

    if not over_stock:
        return "No shape has a time."
    slower = sum(ratio > 1 for ratio in over_stock.values())
    parts = [
        f"The median of {len(over_stock)} shapes is {median(over_stock.values()):.2f} of stock's "
        f"time, and {slower} take longer than stock. The worst beside stock:",
        worst(over_stock),
    ]
    if over_floor:
        parts += ["The worst beside the floor, of the large shapes:", worst(over_floor)]
    return "\n\n".join(parts)


def _problems(cases: Cases) -> str:
    """One line for each kind of problem, which names the first cases that had it."""
    found: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for name, case in cases.items():
        for contender, m in case.measurements.items():
            # The accuracy table shows stock's errors already.
            if m.status != "ok" and (case.group != "accuracy" or case.faulty()):
                found.setdefault((contender, m.status), []).append((name, m.detail))
    lines = []
    for (contender, status), occurrences in found.items():
        shown = occurrences[: 1 if status == "missing" else _WORST_SHOWN]
        lines.append(f"- {contender}: {status} in {len(occurrences)} of the cases")
        lines += [f"  - {name}: {detail}" for name, detail in shown]
    return "\n".join(lines)


def _kernels(cases: Cases) -> str:
    rows = [
        [name, microseconds(seconds), _short_kernel_name(kernel)]
        for name, case in cases.items()
        for measurement in case.ours().values()
        for kernel, seconds in measurement.kernels.items()
    ]
    return table(["case", "µs a step", "kernel"], rows)


def _short_kernel_name(name: str) -> str:
    for noise in ("void ", "(anonymous namespace)::", "flashloss::", "at::native::", "c10::"):
        name = name.replace(noise, "")
    return name[:100]
