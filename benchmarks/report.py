"""Turns the results into a page with every table, a summary for the README and the manual, and a chart."""

from __future__ import annotations

import re
import statistics
import subprocess
from collections.abc import Collection
from pathlib import Path

from benchmarks import peers
from benchmarks.remote import ROOT
from benchmarks.results import CLIENT_GO, CLOUDCOIL, CONTENDERS, KOPF, OFFICIAL, OURS, Results, Row, Table
from benchmarks.targets import verdicts

_BLOCK = re.compile(r"(?<=<!-- results -->).*(?=<!-- /results -->)", re.DOTALL)
SUMMARY_PAGES = ROOT / "README.md", ROOT / "docs" / "performance.md"
_SUMMARY_COLUMNS = {
    OURS: OURS,
    CLIENT_GO: "client-go",
    OFFICIAL: "Official informer",
    CLOUDCOIL: CLOUDCOIL,
    KOPF: KOPF,
}
# Each row has a label, a unit, and the part and the key under which its samples are saved.
_SUMMARY_ROWS = [
    ("Memory for a cached Pod", "KiB", "pods", "memory"),
    ("CPU to sync a Pod", "µs", "pods", "cpu"),
    ("CPU per event, when many arrive together", "µs", "watch", "burst"),
    ("CPU per event, when each arrives alone", "µs", "watch", "single"),
    ("Time to read a field of a cached Pod", "µs", "scan", "field"),
]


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


def _section(part: str, table: Table) -> str:
    names = [name for name in CONTENDERS if any(name in row.samples for row in table.rows.values())]
    rows = [[row.label, *(_cell(row, name) for name in names)] for row in table.rows.values()]
    note = f"This is the part `{part}`. {table.note}".strip()
    return "\n\n".join([f"## {table.title}", note, _grid(["", *names], rows)])


def _when_and_where(tables: Collection[Table]) -> str:
    dates = sorted({table.date for table in tables})
    when = f"on {dates[0]}" if len(dates) == 1 else f"from {dates[0]} to {dates[-1]}"
    return f"Measured {when}, on {' and on '.join(sorted({table.machine for table in tables}))}."


def _settings(results: Results) -> list[str]:
    """Describe the machine and the versions: once if all parts agree on them, or else for each group.

    Parts agree even if they were measured in separate invocations, on different days, or without the peers.
    """
    groups: list[dict[str, Table]] = []
    for part, table in results.tables.items():
        group = next((each for each in groups if all(map(table.has_setting_of, each.values()))), None)
        if group is None:
            groups.append(group := {})
        group[part] = table
    lines = []
    for group in groups:
        versions = {name: version for table in group.values() for name, version in table.versions.items()}
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        parts = f" Parts: {', '.join(group)}." if len(groups) > 1 else ""
        lines.append(f"{_when_and_where(group.values())} Versions: {listed}.{parts}")
    return lines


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

    blocks = [
        "# Benchmark results",
        "`python -m benchmarks` writes this page from the raw samples in [results.json](results.json). "
        "[The benchmarks' README](README.md) says what each part measures.",
        *_settings(results),
        *(
            f"Some of the peers' figures are from an earlier run, so their ratios are rougher: {run}."
            for run in sorted({table.peers_measured for table in results.tables.values()} - {""})
        ),
        "A cell shows the median, and then the range of the samples. **2x** means that a peer's figure is "
        "twice ours.",
        "## Targets",
        _grid(["", "At most", "Measured", "Verdict"], targets),
        *(_section(part, table) for part, table in results.tables.items()),
    ]
    return "\n\n".join(blocks) + "\n"


def summary(results: Results) -> str:
    """One table of this library beside its peers, and a line on when and where it was measured."""

    def cell(unit: str, part: str, key: str, contender: str = OURS) -> str:
        try:
            return f"{_number(float(f'{results.median(part, key, contender):.2g}'))} {unit}"
        except KeyError:
            return "not measured"

    rows = [[label, *(cell(*row, name) for name in _SUMMARY_COLUMNS)] for label, *row in _SUMMARY_ROWS]
    parts = {"churn", *(part for _, _, part, _ in _SUMMARY_ROWS)}
    tables = [table for part, table in results.tables.items() if part in parts]
    notes = []
    if "churn" in results.tables:
        aged = cell("KiB", "churn", "memory aged")
        notes.append(
            f"Memory is measured after the sync. A Pod that has since been updated takes {aged} in {OURS}."
        )
    if tables:
        notes.append(_when_and_where(tables))
    if any(table.peers_measured for table in tables):
        notes.append("The other libraries were measured in an earlier run, so the comparison is rough.")
    return "\n\n".join([_grid(["", *_SUMMARY_COLUMNS.values()], rows), "\n".join(notes)])


def with_summary(page: Path, results: Results) -> str:
    """Return the text of the page, with the summary of the results in its marked block."""
    text, found = _BLOCK.subn(lambda _: f"\n\n{summary(results)}\n\n", page.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{page} lacks the lines <!-- results --> and <!-- /results -->. Put them back.")
    return text


def write_chart(raw: Path, image: Path) -> None:
    subprocess.run([peers.common(), "-m", "benchmarks.chart", raw, image], cwd=ROOT, check=True)
