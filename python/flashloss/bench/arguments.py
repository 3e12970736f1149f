"""The benchmark's command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch

from . import sweep
from .case import LIBRARIES, ONLY_WHEN_NAMED, PEERS
from .chart import HEADLINE_CASES


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m flashloss.bench",
        description="Check and time flashloss beside PyTorch, torch.compile and other libraries.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    run = add("run", "check and time cases (the default command)")
    _add_selection(run, LIBRARIES)
    _add_measuring(run)
    _add_chart(run)

    _add_selection(add("list", "name the cases"), LIBRARIES)

    warm = add("warm", "fill the peers' compile caches, from several processes")
    _add_selection(warm, PEERS)
    warm.add_argument("--jobs", type=_positive, default=8, help="each holds up to 12 GiB of a GPU")

    grid = add("sweep", "compare the override with stock over many shapes")
    _add_device(grid)
    _add_measuring(grid)
    for flag, default, text in [
        ("--classes", sweep.CLASS_COUNTS, "class counts"),
        ("--extra-classes", (), "class counts besides those"),
        ("--thresholds", sweep.THRESHOLDS, "row sizes in bytes, each run with one class more too"),
        ("--rows", sweep.ROW_COUNTS, "row counts"),
    ]:
        grid.add_argument(flag, type=_positive, nargs="*", default=default, metavar="N", help=text)
    grid.add_argument("--max-mib", type=_positive, default=512, help="the largest logits")
    grid.add_argument("--log-softmax", action="store_true", help="in place of cross entropy")
    grid.add_argument("--forward-only", action="store_true")
    grid.add_argument("--wall-time", action="store_true", help="count the host's time too")

    report = add("report", "merge saved results, and redraw their tables and chart")
    report.add_argument("files", type=Path, nargs="+", help="later files replace earlier figures")
    _add_outputs(report)
    _add_chart(report)

    script = add("script", "run a training script plain and with FLASHLOSS_ENABLE, and compare")
    script.add_argument("--switch", default="1", help="FLASHLOSS_ENABLE's value; cpu for a CPU")
    script.add_argument("--json", type=_output, help="save both runs here")
    script.add_argument(
        "script", type=Path, help="takes --json PATH, as examples/train_language_model.py does"
    )
    script.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")

    named = arguments and arguments[0] in (*commands.choices, "-h", "--help")
    return parser.parse_args(arguments if named else ["run", *arguments])


def _add_device(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=default)
    parser.add_argument(
        "--shrink", type=_positive, help="divide the sizes by this (default: 1, on the CPU 16)"
    )


def _add_selection(parser: argparse.ArgumentParser, libraries: Sequence[str]) -> None:
    parser.add_argument(
        "cases", nargs="*", default=["*"], help="names of cases or groups, with wildcards"
    )
    parser.add_argument(
        "--skip", nargs="+", default=[], metavar="PATTERN", help="CASE, GROUP or CASE/CONTENDER"
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=LIBRARIES,
        default=[name for name in libraries if name not in ONLY_WHEN_NAMED],
        help="a case's baseline is always measured too",
    )
    _add_device(parser)


def _add_measuring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="start no case later")
    _add_outputs(parser)


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=_output, help="save the results here")
    parser.add_argument("--markdown", type=_output, help="save the tables here")
    parser.add_argument("--kernels", action="store_true", help="list flashloss's kernel times")
    parser.set_defaults(chart=None)


def _add_chart(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chart", type=_image, help="draw the chart here, as .svg or .png")
    parser.add_argument("--chart-cases", nargs="+", default=HEADLINE_CASES, metavar="CASE")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def _output(text: str) -> Path:
    # Checked now, not after minutes of measuring.
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {Path(text).parent}")
    return Path(text)


def _image(text: str) -> Path:
    if Path(text).suffix not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"{text} ends in neither .svg nor .png")
    return _output(text)
