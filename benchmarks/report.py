"""Turns the results into Markdown and a chart."""

from __future__ import annotations

import re
import statistics
import subprocess
from pathlib import Path

from benchmarks import peers
from benchmarks.remote import ROOT
from benchmarks.results import CONTENDERS, OURS, Results, Row, Table
from benchmarks.targets import verdicts

_BLOCK = re.compile(r"(?<=<!-- results -->).*(?=<!-- /results -->)", re.DOTALL)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cell(row: Row, name: str) -> str:
    if not (samples := row.samples.get(name)):
        return ""
    median = statistics.median(samples)
    text = _number(median)
    if min(samples) != max(samples):
        text += f" ({_number(min(samples))} to {_number(max(samples))})"
    if name != OURS and median > 0 and (ours := statistics.median(row.samples.get(OURS, [0]))) > 0:
        text += f" **{_number(float(f'{median / ours:.2g}'))}x**"
    return text


def _grid(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])


def _section(table: Table) -> str:
    names = [name for name in CONTENDERS if any(name in row.samples for row in table.rows.values())]
    rows = [[row.label, *(_cell(row, name) for name in names)] for row in table.rows.values()]
    return "\n\n".join(filter(None, [f"### {table.title}", table.note, _grid(["", *names], rows)]))


def markdown(results: Results, *, judge: bool) -> str:
    """`judge` is false for a quick run, whose sizes are too small for its figures to mean anything."""
    targets = []
    for verdict in verdicts(results):
        if verdict.figure is None:
            figure, outcome = "", "not measured"
        else:
            figure, outcome = (
                _number(verdict.figure),
                "met" if verdict.figure <= verdict.limit else "**missed**",
            )
        targets.append([verdict.label, _number(verdict.limit), figure, outcome if judge else "not judged"])

    runs: dict[str, list[str]] = {}
    for name, table in results.tables.items():
        runs.setdefault(f"{table.date} on {table.setting}", []).append(name)
    blocks = [
        "![CPU and memory beside the peers](performance.png)",
        *(
            f"Measured {run}" + (f" Parts: {', '.join(parts)}." if len(runs) > 1 else "")
            for run, parts in runs.items()
        ),
        *(
            f"The peers' figures are from an earlier run, so their ratios are rougher: {run}"
            for run in sorted({table.peers_measured for table in results.tables.values()} - {""})
        ),
        "A cell is the median, then the least and the most. **2x** means that a peer's figure is twice ours, "
        "so below 1x the peer wins.",
        "### Targets",
        _grid(["", "At most", "Measured", "Verdict"], targets),
        *map(_section, results.tables.values()),
    ]
    return "\n\n".join(blocks)


def write_page(page: Path, text: str) -> None:
    """Replace the marked block of the page, or make a page of only that block."""
    old = page.read_text() if page.exists() else "<!-- results --><!-- /results -->\n"
    new, found = _BLOCK.subn(lambda _: f"\n\n{text}\n\n", old)
    if not found:
        raise SystemExit(f"{page} lacks the lines <!-- results --> and <!-- /results -->. Put them back.")
    page.write_text(new)


def write_chart(raw: Path, image: Path) -> None:
    subprocess.run([peers.common(), "-m", "benchmarks.chart", raw, image], cwd=ROOT, check=True)
