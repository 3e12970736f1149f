"""The manual: its examples run, its links and tables hold, and it leaves no public name out."""

import math
import re
from pathlib import Path

import pytest

import flashloss
from flashloss.bench import tables
from flashloss.bench.case import PEERS, library_of
from flashloss.bench.results import Results
from tools.codegen.parse import parse_manifest

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BESIDE_THE_CODE = sorted([*ROOT.glob("native/**/README.md"), *ROOT.glob("python/**/README.md")])
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *BESIDE_THE_CODE]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FOLDERS = ("docs", "examples", "native", "python", "test", "tools")
FROM_THE_ROOT = re.compile(rf"(?<![\w/.$])(?:{'|'.join(FOLDERS)})/[\w/.-]*[\w/]")
SOURCE_FILE = re.compile(r"`([\w/]+\.(?:h|cuh|cu|cpp|py))`")


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    """Each block, padded so that an error in it gives the page's line number."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in FENCE.finditer(text)
        if block[1] == language
    ]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """What GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def table_rows(text):
    """Each row of each table, by the names of its columns."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        yield from (dict(zip(header, row, strict=True)) for row in rows)


def cell_to_show(row, column):
    """A peer's column shows the fastest of its settings."""
    if column not in PEERS:
        return row.get(column, "")
    names = [name for name in row if name and library_of(name) == column and "µs" not in name]
    cells = filter(None, map(row.get, names))
    return min(cells, key=lambda c: float(c.split()[0]) if c[0].isdigit() else math.inf, default="")


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "python")], ids=name_of)
def test_examples_run(page):
    namespace = {}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_named_paths_exist(page):
    text = page.read_text()
    assert [path for path in FROM_THE_ROOT.findall(text) if not (ROOT / path).exists()] == []
    # A shorter name must be the end of some file's path.
    files = [path.as_posix() for folder in FOLDERS for path in (ROOT / folder).rglob("*.*")]
    names = set(SOURCE_FILE.findall(prose(page))) - {"pseudo_huber_loss.h"}  # the reader writes it
    assert {name for name in names if not any(f.endswith(f"/{name}") for f in files)} == set()


def test_the_manual_has_every_public_name():
    words = {word for page in MANUAL for word in re.findall(r"\w+", page.read_text())}
    assert {*flashloss.__all__, *flashloss.nn.__all__, *flashloss.settings()} - words == set()


def test_the_changelog_begins_with_this_version():
    version = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert re.findall(r"^## (.+)", prose(ROOT / "CHANGELOG.md"), re.MULTILINE)[0] == version[1]


def test_generator_accepts_the_contributors_entries():
    entries = "".join(blocks(ROOT / "docs/contributing.md", "yaml"))
    (loss,) = parse_manifest(entries).pointwise_losses
    assert f"struct {loss.functor} " in "".join(blocks(ROOT / "docs/contributing.md", "cpp"))


@pytest.mark.parametrize("results, page", [("results", "benchmarks"), ("accuracy", "accuracy")])
def test_tables_show_the_committed_results(results, page):
    report = tables.markdown(Results.load(ROOT / f"docs/benchmarks/{results}.json"))
    saved = [*table_rows(report)]
    shown = [*table_rows(prose(ROOT / f"docs/{page}.md"))]
    figures = [row for row in shown if "workload" in row or "step ms" in row]
    assert figures
    for row in figures:
        key, name = next(iter(row.items()))
        namesakes = [each for each in saved if each.get(key) == name]
        assert row in [{column: cell_to_show(each, column) for column in row} for each in namesakes]


def test_the_trainers_table_shows_the_committed_results():
    cases = Results.load(ROOT / "docs/benchmarks/results.json").cases
    shown = [row for row in table_rows(prose(ROOT / "docs/benchmarks.md")) if "stock ms" in row]
    assert [row["case"] for row in shown] == [name for name in cases if name.startswith("trainer-")]
    for row in shown:
        stock, ours = map(cases[row["case"]].measurements.get, ("stock", "flashloss switch"))
        assert row["stock ms"] == f"{stock.seconds * 1e3:.1f}"
        assert row["time over stock's"] == f"{ours.ratio:.3f}"
        assert row["stock's peak GiB"] == f"{stock.total_bytes / 2**30:.1f}"
        assert row["our peak GiB"] == f"{ours.total_bytes / 2**30:.1f}"
