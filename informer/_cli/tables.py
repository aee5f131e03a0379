"""Tables and ages, as kubectl prints them."""

from __future__ import annotations

from informer._cli import terminal
from informer._cli.arguments import SECONDS_IN


def table(rows: list[list[str]]) -> str:
    rows = [[terminal.escape(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def age(seconds: int) -> str:
    parts: list[str] = []
    for unit, size in SECONDS_IN.items():
        count, seconds = divmod(seconds, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
