"""The repository's Markdown, and the Python blocks in it."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language="python"):
    return [textwrap.dedent(code) for _, tag, code in _FENCED.findall(read(page)) if tag == language]


def prose(page):
    return _FENCED.sub("", read(page))
