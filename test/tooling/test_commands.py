"""`python -m flashloss`, `python -m flashloss.bench` and the training example."""

import io
import json
import math
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from flashloss.bench import chart, meters, tables
from flashloss.bench.__main__ import main as bench
from flashloss.bench.case import OURS, Case, KernelTime, WallTime
from flashloss.bench.catalog import Catalog
from flashloss.bench.results import CaseResult, Measurement, Results, merge
from flashloss.bench.runner import run_case
from flashloss.bench.workloads.base import Contender
from flashloss.bench.workloads.cross_entropy import CrossEntropy

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_language_model.py"
OLD_RESULTS = sorted((Path(__file__).parents[1] / "programs" / "stored").glob("*/benchmark.json"))
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TINY = ["--device", DEVICE.type, "--shrink", "256"]
CASES = {case.name: case for case in Catalog().cases()}
SMALL_CASE = Case("small", "losses", CrossEntropy((16, 100), torch.float32), KernelTime(steps=2))


def run_bench(tmp_path, *arguments):
    path = tmp_path / "results.json"
    assert bench([*arguments, *TINY, "--json", str(path)]) == 0
    return Results.load(path)


def results_with(seconds, baseline_seconds=1.0, device="a GPU"):
    measurements = {
        name: Measurement(seconds=value, baseline_seconds=baseline_seconds)
        for name, value in seconds.items()
    }
    case = CaseResult("losses", "CE 8 x 9 bf16", "floor", measurements=measurements)
    return Results(device, 1, {}, {"ce-128k": replace(case, floor_seconds=baseline_seconds)})


def test_self_check_reports_the_build_and_agreement():
    command = [sys.executable, "-m", "flashloss"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output(command, env=ascii_only, text=True)
    assert "cuda architectures" in output
    assert f"torch: {torch.__version__}" in output
    assert "flashloss served the call and agrees" in output


# test_bench_compiled.py runs that group without waiting for Inductor.
@pytest.mark.parametrize("group", sorted({case.group for case in CASES.values()} - {"compiled"}))
def test_every_case_is_right_and_measured(group, tmp_path, capsys):
    results = run_bench(tmp_path, group, "--contenders", "stock", OURS)
    assert set(results.cases) == {name for name, case in CASES.items() if case.group == group}
    printed = capsys.readouterr().out
    for name, case in results.cases.items():
        assert case.ours()
        for measurement in case.ours().values():
            assert measurement.status == "ok", (name, measurement.detail)
            assert measurement.errors
            assert (measurement.ratio is None) == (group == "accuracy")
        assert case.description in printed


def test_compiled_contender_is_right(tmp_path):
    results = run_bench(tmp_path, "forward-1000", "--contenders", "compile")
    ((name, measurement),) = results.cases["forward-1000"].measurements.items()
    assert (name, measurement.status) == ("compile", "ok")


@pytest.mark.parametrize(
    "name, floor_microseconds",
    [
        ("ce-128k", 1398),
        ("ce-ignored", 874),
        ("ce-10", 123),
        ("ce-pixels", 234),
        ("ce-probabilities", 131),
        ("nll", 195),
        ("bce-fp32", 268),
        ("bce-bool-labels-bf16", 112),
        ("forward-50k", 274),
    ],
)
def test_floors_count_the_bytes_that_must_move(name, floor_microseconds):
    bytes_per_microsecond = 3.006e6
    floor = CASES[name].workload.floor_bytes() / bytes_per_microsecond
    assert floor == pytest.approx(floor_microseconds, abs=1)


@pytest.mark.parametrize("clock", [KernelTime(steps=2), WallTime(steps=1, rounds=2)])
def test_bad_contenders_are_reported_and_stop_nothing(clock):
    def raises(logits, target):
        raise RuntimeError("unsupported width")

    def drops_small_gradients(logits, target):
        chosen = F.one_hot(target, logits.shape[1]).bool()
        return F.cross_entropy(torch.where(chosen, logits, logits.detach()), target)

    contenders = [
        Contender("absent", lambda: __import__("a_library_that_is_not_installed")),
        Contender("raises", lambda: raises),
        Contender("wrong-loss", lambda: lambda x, t: F.cross_entropy(x, t) + 1),
        Contender("wrong-gradient", lambda: drops_small_gradients),
        Contender("not-fused", lambda: lambda x, t: x.sum(), "cross_entropy_loss"),
        Contender(OURS, lambda: F.cross_entropy, "cross_entropy_loss"),
    ]
    found = run_case(replace(SMALL_CASE, clock=clock), contenders, DEVICE, 256).measurements
    statuses = [measurement.status for measurement in found.values()]
    assert statuses == ["missing", "failed", "wrong", "wrong", "failed", "ok"]
    assert "unsupported width" in found["raises"].detail
    assert "did not serve cross_entropy_loss" in found["not-fused"].detail
    assert found["raises"].seconds is None and found[OURS].seconds > 0


def test_an_error_counts_against_us_only_if_we_served_the_call():
    losses = {"served": lambda x, t: F.cross_entropy(x, t) + 1, "left": lambda x, t: x.sum()}
    contenders = [
        Contender(name, lambda loss=loss: loss, "cross_entropy_loss", may_fall_back=True)
        for name, loss in losses.items()
    ]
    found = run_case(SMALL_CASE, contenders, DEVICE, 256).measurements
    assert [measurement.status for measurement in found.values()] == ["wrong", "ok"]


def test_relative_error_sees_one_bad_row_of_tiny_values():
    exact = torch.full((1000, 4), 1e-9, dtype=torch.float64)
    actual = exact.clone()
    actual[-1] = 0
    assert meters.relative_error(actual, exact) == pytest.approx(1)
    actual[-1] = math.nan
    assert meters.relative_error(actual, exact) is None


def test_results_survive_a_crash_and_no_profiler_precedes_wall_times(tmp_path, monkeypatch):
    def crash(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(meters, "kernel_seconds", crash)
    timed_by_clock = ["small-forward", "small-step"]
    with pytest.raises(KeyboardInterrupt):
        run_bench(tmp_path, "ce-128k", *timed_by_clock, "--contenders", OURS)
    assert list(Results.load(tmp_path / "results.json").cases) == timed_by_clock


def test_skip_leaves_out_cases_and_contenders(tmp_path):
    skip = ["--skip", "forward-50k", "*-fp32", "*-probabilities", "*-1000/stock"]
    cases = run_bench(tmp_path, "forward", *skip, "--contenders", "stock", OURS).cases
    measured = {name: list(case.measurements) for name, case in cases.items()}
    assert measured == {"forward-128k": ["stock", OURS], "forward-1000": [OURS]}


def test_sweep_runs_both_sides_of_a_threshold_within_its_cap(tmp_path, capsys):
    grid = ["--classes", "3", "--thresholds", "320", "--rows", "1", "1000000", "--max-mib", "256"]
    cases = run_bench(tmp_path, "sweep", *grid).cases  # the cap shrinks to 4096 bytes
    assert {"sweep-bf16-12x160", "sweep-bf16-12x161", "sweep-fp32-1x81"} <= set(cases)
    assert len(cases) == 12
    assert all(case.measurements[OURS].ratio for case in cases.values())
    assert "The median of 12 shapes is" in capsys.readouterr().out


def test_sweep_of_log_softmax_runs_our_kernels_along_both_dimensions(tmp_path):
    grid = ["--log-softmax", "--classes", "30", "--thresholds", "--rows", "4"]
    cases = run_bench(tmp_path, "sweep", *grid).cases
    assert {"sweep-log-softmax-bf16-4x30", "sweep-log-softmax-dim0-fp32-4x30"} <= set(cases)
    assert all(case.measurements["flashloss everywhere"].ratio for case in cases.values())


def test_warm_runs_each_contender_in_a_process_of_its_own(capfd):
    assert bench(["warm", "ce-128k", *TINY, "--contenders", "stock", OURS, "--jobs", "2"]) == 0
    lines = {line.strip() for line in capfd.readouterr().out.splitlines()}
    assert lines == {"ce-128k/stock: ok", "ce-128k/flashloss: ok"}


def test_merged_figures_keep_the_floor_of_their_own_run():
    first = results_with({"stock": 4.0, OURS: 1.5})
    second = results_with({OURS: 2.1}, baseline_seconds=2.0)
    merged = merge([first, second])
    ratios = {name: m.ratio for name, m in merged.cases["ce-128k"].measurements.items()}
    assert ratios == {"stock": 4.0, OURS: 1.05}
    assert "| 4.00  | 1.050 " in tables.markdown(merged)
    with pytest.raises(ValueError, match="cannot merge"):
        merge([first, results_with({OURS: 1.0}, device="another GPU")])


def test_report_redraws_from_json(tmp_path):
    saved, text, image = tmp_path / "in.json", tmp_path / "out.md", tmp_path / "out.svg"
    results = results_with({"stock": 4.4, OURS: 1.07})
    results.save(saved)
    assert bench(["report", str(saved), "--markdown", str(text), "--chart", str(image)]) == 0
    assert "| 4.40  | 1.070 " in text.read_text()
    assert "1.07" in image.read_text()
    chart.draw(results, chart.HEADLINE_CASES, tmp_path / "again.svg")
    assert (tmp_path / "again.svg").read_bytes() == image.read_bytes()


@pytest.mark.parametrize("path", OLD_RESULTS, ids=lambda path: path.parent.name)
def test_an_old_file_loses_only_its_targets(path, tmp_path, capsys):
    expected = json.loads(path.read_text())
    for case in expected["cases"].values():
        del case["target"], case["target_bytes"]
    assert bench(["report", str(path), "--json", str(tmp_path / "new.json")]) == 0
    assert json.loads((tmp_path / "new.json").read_text()) == expected
    printed = capsys.readouterr().out
    assert all(case["description"] in printed for case in expected["cases"].values())
    assert "MISSED" not in printed


def test_a_wrong_result_of_ours_fails_the_command(tmp_path):
    results = results_with({OURS: 1.0})
    results.cases["ce-128k"].measurements[OURS].status = "wrong"
    results.save(tmp_path / "wrong.json")
    assert bench(["report", str(tmp_path / "wrong.json")]) == 1


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["no-such-case"], "no case or group matches 'no-such-case'"),
        (["nll", "--contenders", "quack"], "nothing to run"),
        (["report", __file__], "does not hold benchmark results"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, message, capsys):
    assert bench(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_are_read_as_an_editor_saves_them(encoding, tmp_path):
    results, path = results_with({OURS: 1.0}, device="GPU \N{MICRO SIGN}"), tmp_path / "in.json"
    path.write_text(json.dumps(asdict(results), ensure_ascii=False), encoding=encoding)
    assert Results.load(path) == results


def test_report_in_an_ascii_locale(tmp_path, monkeypatch):
    path, output = tmp_path / "in.json", io.BytesIO()
    results_with({OURS: 1.0}, device="GPU \N{TRADE MARK SIGN}").save(path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, "ascii", write_through=True))
    assert bench(["report", str(path)]) == 0
    assert b"GPU ?" in output.getvalue() and b"floor us" in output.getvalue()


@pytest.mark.parametrize(
    "old, new, message",
    [
        (
            '"seconds": 1.5',
            '"seconds": "1.5"',
            'flashloss/seconds must be a number or null, not "1',
        ),
        ('"status": "ok"', '"status": "OK"', 'status must be "ok" or "wrong"'),
        ('"errors": []', '"errors": null', "errors must be a list"),
        ('"shrink": 1,', "", "/shrink is missing"),
        ('"group"', '"Group"', "ce-128k/Group is not one of group, "),
    ],
)
def test_a_wrong_field_of_saved_results_is_named(old, new, message, tmp_path, capsys):
    path = tmp_path / "in.json"
    results_with({OURS: 1.5}).save(path)
    path.write_text(path.read_text().replace(old, new))
    assert bench(["report", str(path)]) == 2
    assert message in capsys.readouterr().err


def test_example_trains_alike_with_the_override(tmp_path):
    assert "flashloss" not in EXAMPLE.read_text()
    path = tmp_path / "runs.json"
    tiny = "--steps 12 --batch 2 --sequence 16 --width 64 --layers 1 --vocabulary 999 --words 9000"
    options = ["--switch", DEVICE.type, "--json", str(path)]
    assert bench(["script", *options, str(EXAMPLE), *tiny.split()]) == 0
    runs = json.loads(path.read_text())
    assert runs[OURS]["stats"]["cross_entropy_loss"] == {"fused": 12, "fallbacks": {}}
    assert not any(counters["fused"] for counters in runs["plain"]["stats"].values())
    assert runs["largest_relative_gap"] < 5e-3
    assert runs[OURS]["losses"][-1] < runs[OURS]["losses"][0]
