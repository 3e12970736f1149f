"""The manual: its examples run, its links and tables hold, and it leaves no public name out."""

import inspect
import re
from pathlib import Path

import pytest

import flashloss
from flashloss.bench import tables
from flashloss.bench.results import Results
from tools.codegen.parse import parse_manifest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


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


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples_run(page):
    namespace = {}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_api_page_has_every_name_and_argument():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    names = {*flashloss.__all__, *flashloss.nn.__all__}
    for function in filter(inspect.isfunction, vars(flashloss).values()):
        names.update(inspect.signature(function).parameters)
    assert names - words == set()


def test_generator_accepts_the_contributors_entries():
    entries = "".join(blocks(ROOT / "docs/contributing.md", "yaml"))
    (loss,) = parse_manifest(entries).pointwise_losses
    assert f"struct {loss.functor} " in "".join(blocks(ROOT / "docs/contributing.md", "cpp"))


@pytest.mark.parametrize(
    "results, page",
    [("results", "benchmarks"), ("sweep", "benchmarks"), ("accuracy", "accuracy")],
)
def test_tables_show_the_committed_results(results, page):
    report = tables.markdown(Results.load(ROOT / f"docs/benchmarks/{results}.json"))
    rows = {line for line in report.splitlines() if line.startswith("|")}
    assert rows
    assert rows - set((ROOT / f"docs/{page}.md").read_text().splitlines()) == set()
