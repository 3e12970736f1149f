"""Seeded random problems against the float64 reference. `--draws N` sets how many a device gets.

A failure names its seed, and `draw_and_check(seed, device)` repeats it.
"""

import pytest

from draws import Draw

BATCHES = 48


def draw_and_check(seed, device):
    draw = Draw(seed, device)
    try:
        draw.check()
    except Exception as error:
        raise AssertionError(f"seed {seed}: {draw.choices}\n{error}") from error


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_problems(device, batch, pytestconfig):
    failures = []
    seeds = range(batch, pytestconfig.getoption("draws"), BATCHES)
    for seed in seeds:
        try:
            draw_and_check(seed, device)
        except AssertionError as failure:
            failures.append(str(failure))
    if failures:
        summary = f"{len(failures)} of {len(seeds)} draws failed"
        pytest.fail("\n\n".join([summary, *failures[:3]]), pytrace=False)
