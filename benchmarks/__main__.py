"""Measures the library beside its peers, and writes the tables and the chart."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import sys
import traceback
from pathlib import Path

from benchmarks import report, setting
from benchmarks.lab import Lab
from benchmarks.parts import PARTS, PEERS_ONLY
from benchmarks.progress import say
from benchmarks.remote import ROOT
from benchmarks.results import Results
from benchmarks.sizes import FULL, QUICK


def _part_names(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in PARTS]:
        raise argparse.ArgumentTypeError(f"no part {unknown[0]!r}; there are: {', '.join(PARTS)}")
    return [name for name in PARTS if name in names]


def _measure(names: list[str], results: Results, raw: Path, *, quick: bool, with_peers: bool) -> list[str]:
    """Save after each part, so that a failure costs only that part. Returns those that failed."""
    failed = []
    names = [name for name in names if with_peers or name not in PEERS_ONLY]
    with contextlib.closing(Lab(QUICK if quick else FULL, quick=quick, with_peers=with_peers)) as lab:
        machine, versions = setting.machine(), setting.versions(lab)
        for number, name in enumerate(names, 1):
            say(f"{name} ({number} of {len(names)})")
            try:
                table = PARTS[name](lab)
            except Exception:
                traceback.print_exc()
                failed.append(name)
                continue
            table.machine, table.versions, table.date = machine, versions, datetime.date.today().isoformat()
            if not with_peers and name in results.tables:
                table.keep_peers_of(results.tables[name])
            tables = results.tables | {name: table}
            results.tables = {part: tables[part] for part in PARTS if part in tables}
            results.save(raw)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="tiny sizes, to see that it works; writes to build/"
    )
    parser.add_argument(
        "--no-peers",
        action="store_true",
        help="measure only this library; the peers keep their saved figures",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", type=_part_names, metavar="NAME,...", help=f"of: {', '.join(PARTS)}")
    which.add_argument("--render", action="store_true", help="measure nothing; redraw from the saved results")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the suite reads CPU time and memory in a way that only Linux offers")

    folder = ROOT / "build" / "benchmarks" if options.quick else ROOT / "benchmarks"
    raw, page = folder / "results.json", folder / "results.md"
    results = Results.load(raw) if options.only or options.render or options.no_peers else Results()
    failed = []
    if not options.render:
        names = options.only or list(PARTS)
        failed = _measure(names, results, raw, quick=options.quick, with_peers=not options.no_peers)
    if results.tables:
        text = report.markdown(results, judge=not options.quick)
        page.write_text(text, encoding="utf-8")
        print(text)
        summary_pages = () if options.quick else report.SUMMARY_PAGES
        for each in summary_pages:
            each.write_text(report.with_summary(each, results), encoding="utf-8")
        chart = (folder if options.quick else ROOT / "docs") / "performance.png"
        report.write_chart(raw, chart)
        say(f"wrote {', '.join(str(each.relative_to(ROOT)) for each in (page, *summary_pages, chart))}")
    if failed:
        sys.exit(f"These parts failed: {','.join(failed)}")


if __name__ == "__main__":
    main()
