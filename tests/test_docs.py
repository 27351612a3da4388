import re

import pytest

from .support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_examples_run_and_their_assertions_hold(example):
    assert "assert" in EXAMPLES[example]
    exec(EXAMPLES[example], {})


@pytest.mark.parametrize("name", ["lns.py", "second_largest.py"])
def test_the_worked_examples_are_the_files(name):
    _docstring, code = (ROOT / "examples/formats" / name).read_text("utf-8").split("\n\n", 1)
    assert code in (ROOT / "docs/extending.md").read_text("utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {"", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
