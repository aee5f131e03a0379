"""Writes for people: messages, colours, tables and ages.

Text from a cluster may hold control characters, so it must pass through `escape` before it is printed.
"""

from __future__ import annotations

import io
import logging
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_STYLE_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36, "magenta": 35}


def prepare() -> None:
    """Make standard output escape the characters that its encoding lacks, in place of raising."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def escape(text: str) -> str:
    """Replace unprintable characters with backslash escapes.

    Such characters could move the cursor, start a line or reverse the direction of writing.
    """
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def paint(text: str, style: str) -> str:
    """Return `text` in a colour or style, if standard output is a terminal that wants colours.

    The caller must have escaped `text`.
    """
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{_STYLE_CODES[style]}m{text}\x1b[0m" if wanted else text


def tell(message: str) -> None:
    """Print a message on standard error, escaped and as one line."""
    print(escape(" ".join(message.split())), file=sys.stderr, flush=True)


def check_reader() -> None:
    """Raise BrokenPipeError if the reader of standard output has gone.

    Otherwise a command would notice the closed pipe only when it next has something to print.
    """
    if hasattr(select, "poll"):
        poll = select.poll()
        poll.register(sys.stdout, 0)
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
            raise BrokenPipeError


class StatusLine:
    """A line on standard error that is rewritten in place. It is shown only on a terminal."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, text: str) -> None:
        if text != self._shown and sys.stderr.isatty():
            # Cut the text to the terminal's width, because a line that has wrapped cannot be overwritten.
            line = escape(text)[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            print(f"\r{' ' * len(self._shown)}\r{line}", end="", file=sys.stderr, flush=True)
            self._shown = line

    def __enter__(self) -> StatusLine:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.show("")


class _OneLineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        tell(f"{record.levelname.lower()}: {record.getMessage()}{cause}")


@contextmanager
def library_log(level: int) -> Iterator[None]:
    """Inside the block, print the library's log records of `level` and above on standard error."""
    logger, handler = logging.getLogger("informer"), _OneLineHandler(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def table(rows: list[list[str]]) -> str:
    """Lay out rows in aligned columns, as kubectl does. The cells are escaped."""
    rows = [[escape(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def age(seconds: int) -> str:
    """Format a duration with its largest unit and the next smaller one, such as 2d3h, 5m or 40s."""
    parts: list[str] = []
    for unit, size in SECONDS_IN.items():
        count, seconds = divmod(seconds, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
