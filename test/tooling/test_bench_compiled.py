"""The benchmark's workloads of unchanged compiled code, shrunk, over a stand-in for Inductor."""

# ruff: noqa: F401, F811  (fixtures are imported, and then named as arguments)
import pytest
import torch

from compiling import compiler, tiny_losses_count
from flashloss.bench.case import OURS, Case, WallTime
from flashloss.bench.runner import choose_contenders, run_case
from flashloss.bench.workloads.compiled import (
    COMPILE_ALONE,
    CompiledGptStep,
    CompiledHead,
    CompiledLoss,
)


@pytest.mark.parametrize(
    "workload",
    [
        CompiledLoss((32, 501), torch.bfloat16, is_shrunk=True),
        CompiledHead(64, 8, 501, ignored_share=0.75, is_shrunk=True),
        CompiledHead(64, 8, 501, returns_logits=True, is_shrunk=True),
        CompiledGptStep(8, 8, 1, 8, 196, is_shrunk=True),
        CompiledGptStep(8, 8, 1, 8, 196, returns_logits=True, is_shrunk=True),
    ],
    ids=lambda workload: workload.describe(),
)
def test_only_our_contender_is_rewritten_and_both_are_right(device, compiler, workload):
    case = Case("case", "compiled", workload, WallTime(steps=1, rounds=1), COMPILE_ALONE)
    result = run_case(case, choose_contenders(case, [OURS]), torch.device(device))
    statuses = {name: (m.status, m.detail) for name, m in result.measurements.items()}
    assert statuses == {COMPILE_ALONE: ("ok", ""), OURS: ("ok", "")}
    assert sum("aten._log_softmax.default" in graph for graph in compiler.graphs) == 1
