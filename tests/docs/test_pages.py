import inspect
import re

import pytest

from tests.docs import pages, reference, rights, surface

EVERY_PAGE = [*sorted(pages.ROOT.glob("*.md")), *pages.MANUAL, *sorted(pages.ROOT.glob("examples/**/*.md"))]
EVERY_PAGE += sorted(pages.ROOT.glob("benchmarks/*.md"))
EVERY_PAGE = [page for page in EVERY_PAGE if ".pytest_cache" not in page.parts]


def links(page):
    text = re.sub(r"`[^`\n]*`", "", pages.prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", pages.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: str(page.relative_to(pages.ROOT)))
def test_links_lead_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert [link for link in links(page) if is_broken(link)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in pages.MANUAL} - set(links(pages.README)) == set()


def test_the_reference_is_current():
    assert pages.read(reference.PAGE) == reference.render(), "run `make docs`"


def test_the_reference_shows_each_docstring_whole_with_its_paragraphs():
    things = [thing for module in surface.MODULES for thing in surface.names(module).values()]
    docs = [surface.doc_of(thing) for thing in things if inspect.isclass(thing) or inspect.isfunction(thing)]
    for cls in filter(inspect.isclass, things):
        docs += [member.doc for member in surface.members(cls) if not member.name.endswith("_async")]
    page = reference.render()

    assert [doc for doc in docs if doc not in page] == []


def test_the_table_of_rights_is_current():
    assert pages.read(rights.PAGE) == rights.render(), "run `make docs`"


def test_the_reference_shows_no_private_name():
    assert re.findall(r"(?<![\w`])_[A-Za-z]\w*", reference.render()) == []


def test_each_guarantee_names_tests_that_exist():
    text, test_name = pages.read(pages.ROOT / "docs/guarantees.md"), re.compile(r"`(tests/\S+\.py)::(\w+)`")
    rules = re.findall(r"^## \d+\. .*?(?=^## )", text, re.MULTILINE | re.DOTALL)

    assert [bool(test_name.search(rule)) for rule in rules] == [True] * 10
    missing = [
        f"{file}::{test}"
        for file, test in test_name.findall(text)
        if not (pages.ROOT / file).exists() or f"def {test}(" not in pages.read(pages.ROOT / file)
    ]
    assert missing == []
