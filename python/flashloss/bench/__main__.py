"""`python -m flashloss.bench`. It fails if flashloss fails or is wrong, never for being slow."""

import faulthandler
import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch

import torch
from tqdm import tqdm

from . import arguments, chart, script, tables, warm
from .case import LIBRARIES, Case, KernelTime, library_of
from .catalog import Catalog
from .results import Results, merge
from .runner import choose_contenders, run_case, run_once
from .sweep import sweep_cases
from .workloads.base import Contender

Plan = list[tuple[Case, list[Contender]]]

_CPU_SHRINK = 16


def main(argv: Sequence[str]) -> int:
    options = arguments.parse(argv)
    commands = {
        "run": lambda options: _measure(_select(options), options),
        "list": _list,
        "warm": _warm,
        "sweep": _sweep,
        "report": lambda options: _report(merge([*map(Results.load, options.files)]), options),
        "script": _script,
    }
    try:
        return commands[options.command](options)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _shrink(options: Namespace) -> int:
    return int(options.shrink or (_CPU_SHRINK if options.device == "cpu" else 1))


def _device(options: Namespace) -> torch.device:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA device; try --device cpu")
    return torch.device(options.device)


def _matches(patterns: Iterable[str], *names: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns for name in names)


def _select(options: Namespace) -> Plan:
    cases = Catalog(_shrink(options)).cases()
    for pattern in options.cases:
        if not any(_matches([pattern], case.name, case.group) for case in cases):
            raise ValueError(f"no case or group matches {pattern!r}; the command `list` names them")
    plan = []
    for case in cases:
        names = case.name, case.group
        contenders = [
            contender
            for contender in choose_contenders(case, options.contenders)
            if not _matches(options.skip, *names, f"{case.name}/{contender.name}")
        ]
        if contenders and _matches(options.cases, *names):
            plan.append((case, contenders))
    if not plan:
        raise ValueError("these filters leave nothing to run")
    return plan


def _list(options: Namespace) -> int:
    rows = [[case.name, case.group, case.workload.describe()] for case, _ in _select(options)]
    print(tables.table(["case", "group", "workload"], rows))
    return 0


def _warm(options: Namespace) -> int:
    device = _device(options)
    work = [
        (case, contender)
        for case, contenders in _select(options)
        for contender in contenders
        # The model shares its kernels with the linear cases, and needs much of the GPU's memory.
        if library_of(contender.name) in options.contenders and case.group != "model"
    ]
    if options.jobs == 1:
        for case, contender in work:
            outcome = run_once(case, contender, torch.device(case.device or device))
            print(f"{case.name}/{contender.name}: {outcome.status} {outcome.detail}", flush=True)
        return 0
    names = {
        library: [*dict.fromkeys(case.name for case, c in work if library_of(c.name) == library)]
        for library in options.contenders
    }
    passed_on = ["--device", options.device, "--shrink", str(_shrink(options))]
    warm.warm(names, passed_on + (["--skip", *options.skip] if options.skip else []), options.jobs)
    return 0


def _sweep(options: Namespace) -> int:
    cases = sweep_cases(
        [*options.classes, *options.extra_classes],
        options.thresholds,
        options.rows,
        max_bytes=options.max_mib * 2**20 // _shrink(options) ** 2,
        backward=not options.forward_only,
        wall_time=options.wall_time,
        log_softmax=options.log_softmax,
    )
    return _measure([(case, choose_contenders(case, LIBRARIES)) for case in cases], options)


def _measure(plan: Plan, options: Namespace) -> int:
    device, shrink = _device(options), _shrink(options)
    results = Results.start(device, shrink)
    start = time.monotonic()
    # A profiler slows every later launch of its process, so the cases that need one come last.
    plan = sorted(plan, key=lambda item: isinstance(item[0].clock, KernelTime))
    with tqdm(plan, unit="case", mininterval=1, ncols=80) as progress:
        for case, contenders in progress:
            if options.time_limit is not None and time.monotonic() - start > options.time_limit:
                left = len(plan) - len(results.cases)
                progress.write(f"The time limit left {left} cases unmeasured.", file=sys.stderr)
                break
            progress.set_postfix_str(case.name, refresh=case.group not in ("sweep", "accuracy"))
            results.cases[case.name] = run_case(case, contenders, device, shrink)
            if options.json:
                results.save(options.json)
    return _report(results, options)


def _report(results: Results, options: Namespace) -> int:
    text = tables.markdown(results, options.kernels)
    print(tables.printable(text), end="")
    if options.json:
        results.save(options.json)
    if options.markdown:
        options.markdown.write_text(text, encoding="utf-8")
    if options.chart:
        chart.draw(results, options.chart_cases, options.chart)
    return int(any(case.faulty() for case in results.cases.values()))


def _script(options: Namespace) -> int:
    comparison = script.compare(options.script, options.arguments, options.switch)
    print(script.summary(comparison))
    if options.json:
        options.json.write_text(json.dumps(comparison) + "\n")
    if not script.was_fused(comparison):
        raise ValueError(
            f"{comparison['switch']} fused no call. It needs flashloss installed, not just on the "
            "path, and a loss on a device that it switches on."
        )
    return 0


if __name__ == "__main__":
    faulthandler.enable()  # names the contender if native code takes the process down
    sys.exit(main(sys.argv[1:]))
