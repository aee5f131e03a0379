"""Writing for people: safely, and in colour only where that is wanted."""

from __future__ import annotations

import io
import logging
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36, "magenta": 35}


def prepare() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def escape(text: str) -> str:
    """Spell out whatever could move the cursor, start a line or turn the direction of writing."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def paint(text: str, style: str) -> str:
    """For standard output. `text` must have been escaped."""
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if wanted else text


def tell(message: str) -> None:
    """One line on standard error."""
    print(escape(" ".join(message.split())), file=sys.stderr, flush=True)


def check_reader() -> None:
    """Raise if nobody reads the output any more. A quiet watch would not find out by writing."""
    if hasattr(select, "poll"):
        poll = select.poll()
        poll.register(sys.stdout, 0)
        if any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
            raise BrokenPipeError


class StatusLine:
    """A line on standard error that is rewritten in place, if that is a terminal."""

    def __init__(self) -> None:
        self._shown = ""

    def show(self, text: str) -> None:
        if text != self._shown and sys.stderr.isatty():
            # A line that wrapped could not be taken back.
            line = escape(text)[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1]
            print(f"\r{' ' * len(self._shown)}\r{line}", end="", file=sys.stderr, flush=True)
            self._shown = line

    def __enter__(self) -> StatusLine:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.show("")


class _OneLine(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        tell(f"{record.levelname.lower()}: {record.getMessage()}{cause}")


@contextmanager
def library_log(level: int) -> Iterator[None]:
    """Show what the library logs at `level` and above."""
    logger, handler = logging.getLogger("informer"), _OneLine(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
