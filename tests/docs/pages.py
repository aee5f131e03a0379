"""The repository's Markdown, and the fenced blocks in it."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    code: str
    heading: str  # The nearest heading above the block.
    lead: str  # The last line above the block that is not empty.


def read(page):
    return page.read_text(encoding="utf-8")


def every_block(page):
    text = read(page)
    for found in _FENCED.finditer(text):
        above = _FENCED.sub("```", text[: found.start()]).strip()
        heading = re.findall(r"^#+ (.*)$", above, re.MULTILINE)[-1]
        yield Block(found[2], textwrap.dedent(found[3]), heading, above.splitlines()[-1])


def blocks(page, language="python"):
    return [block.code for block in every_block(page) if block.language == language]


def prose(page):
    return _FENCED.sub("", read(page))
