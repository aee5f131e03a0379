"""The released library, taken from the repository's history, and the judgement of today's beside it."""

from __future__ import annotations

import compileall
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.progress import say
from benchmarks.remote import ROOT
from benchmarks.results import OURS, RELEASED, Results

ALLOWED = 0.1  # How much worse than the release a row may be, beyond its noise.


@contextmanager
def unpacked(repository: Path = ROOT) -> Iterator[Path | None]:
    """A folder that holds the released package, or None where the history is missing."""
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "release.tar")
        try:
            for command in (
                ["git", "-C", repository, "archive", "--output", archive, RELEASED, "informer"],
                ["tar", "-xf", archive, "-C", folder],
            ):
                subprocess.run(command, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            why = getattr(error, "stderr", str(error)).strip()
            say(
                f"leaving the release out: it takes git and a clone with the commit {RELEASED}. "
                f"In a shallow clone, run `git fetch --unshallow`. ({why})"
            )
            found = None
        else:
            compileall.compile_dir(folder, quiet=1)
            found = Path(folder)
        yield found


@dataclass(frozen=True)
class Comparison:
    """One row's medians. `noise` is the range of the release's rounds."""

    part: str
    label: str
    ours: float
    released: float
    noise: float
    more_is_better: bool
    allowed: float = ALLOWED

    @property
    def limit(self) -> float:
        margin = self.allowed * abs(self.released) + self.noise
        return self.released - margin if self.more_is_better else self.released + margin

    @property
    def met(self) -> bool:
        return self.ours >= self.limit if self.more_is_better else self.ours <= self.limit


def comparisons(results: Results) -> Iterator[Comparison]:
    for part, table in results.tables.items():
        for row in table.rows.values():
            if (ours := row.samples.get(OURS)) and (released := row.samples.get(RELEASED)):
                medians = statistics.median(ours), statistics.median(released)
                noise, allowed = max(released) - min(released), row.allowed or ALLOWED
                yield Comparison(part, row.label, *medians, noise, row.more_is_better, allowed)
