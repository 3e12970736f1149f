"""The bar chart of time over the floor."""

from collections.abc import Sequence
from pathlib import Path

from .case import FLOOR, OURS
from .results import CaseResult, Results

HEADLINE_CASES = ("ce-128k", "ce-50k", "ce-ignored", "ce-1000", "ce-pixels", "bce-logits-bf16")
_STYLES = {
    "stock": ("PyTorch", "#b4b9c1"),
    "compile": ("torch.compile", "#737b87"),
    "liger": ("Liger", "#8fb8de"),
    "quack": ("quack", "#3d76b0"),
    OURS: ("flashloss", "#e8590c"),
}
_TALLEST_BAR = 7.5  # taller ones are cut, and keep their figure
_BAR_WIDTH = 1.0
_GAP = 1.3
_NARROWEST_GROUP = 4.5  # leaves room for the label


def draw(results: Results, names: Sequence[str], path: Path) -> None:
    """Draw the named cases or, if none of them ran, the first that have a floor."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    drawable = {n: c for n, c in results.cases.items() if c.baseline == FLOOR and c.floor_seconds}
    cases = [drawable[name] for name in names if name in drawable]
    cases = cases or list(drawable.values())[: len(HEADLINE_CASES)]
    if not cases:
        raise ValueError("no case in these results is measured against the floor: nothing to draw")

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes = figure.subplots()
    left, centres, drawn, tallest = 0.0, [], set(), 1.0
    for case in cases:
        bars = {
            name: measurement
            for name in _STYLES
            if (measurement := case.measurements.get(name)) and measurement.status != "missing"
        }
        width = max(len(bars) * _BAR_WIDTH, _NARROWEST_GROUP)
        centres.append(left + width / 2)
        left += width + _GAP
        for index, (name, measurement) in enumerate(bars.items()):
            x = centres[-1] + (index - (len(bars) - 1) / 2) * _BAR_WIDTH
            colour, ratio = _STYLES[name][1], measurement.ratio
            drawn.add(name)
            if ratio is None:
                axes.text(x, 0.1, "fails", rotation=90, ha="center", size=8, color=colour)
                continue
            tallest = max(tallest, height := min(ratio, _TALLEST_BAR))
            bar = axes.bar(x, height, 0.92 * _BAR_WIDTH, color=colour, zorder=2)
            label = f"{ratio:.{2 if ratio < 2 else 1 if ratio < 100 else 0}f}"
            label += "*" * (measurement.status == "wrong")
            label = "↑\n" * (ratio > height) + label
            weight, ink = ("bold", colour) if name == OURS else ("normal", "black")
            axes.bar_label(bar, [label], padding=2, size=8, weight=weight, color=ink)

    axes.axhline(1, color="#212529", linewidth=0.8, linestyle=(0, (4, 3)), zorder=3)
    axes.text(left - _GAP + 0.2, 1.08, "floor", size=9)
    axes.set(xlim=(-0.5, left + 0.3), ylim=(0, tallest * 1.13))
    axes.set_xticks(centres, [_label(case) for case in cases], size=9)
    axes.set_ylabel("time ÷ memory floor")
    axes.tick_params(axis="x", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Loss kernels on {results.device}, lower is better", loc="left", size=11, pad=8)
    legend = [Patch(color=c, label=label) for n, (label, c) in _STYLES.items() if n in drawn]
    axes.legend(
        handles=legend,
        ncols=len(legend) or 1,
        loc="lower right",
        bbox_to_anchor=(1, 0.99),
        frameon=False,
        fontsize=9,
        handlelength=1,
        columnspacing=1.2,
    )
    note = "Forward + backward unless stated. The floor reads each input and writes each output"
    note += " at the speed of a device copy."
    if any(m.status == "wrong" for case in cases for m in case.measurements.values()):
        note += " * Wrong result."
    figure.supxlabel(note, size=8, color="#495057")
    # Without a date and with fixed ids, the same results give the same file.
    with rc_context({"svg.hashsalt": OURS}):
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _label(case: CaseResult) -> str:
    """The loss, its shape and its remarks, on a line each."""
    main, *remarks = case.description.split(", ")
    words = main.split()
    first_size = next(index for index, word in enumerate(words) if word.isdigit())
    loss = "Cross entropy" if words[0] == "CE" else " ".join(words[:first_size])
    shape = " ".join(words[first_size:-1]).replace(" x ", " × ")
    shape += " elements" * shape.isdigit()
    return "\n".join([f"{loss}, {words[-1]}", shape, *remarks])
