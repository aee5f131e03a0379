"""The released library, taken from the repository's history, for tests of a rolling update."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

RELEASED = "d234a3f"
ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def unpacked():
    """A folder that holds the released package, or None where the history is missing."""
    with tempfile.TemporaryDirectory() as folder:
        archive, found = Path(folder, "release.tar"), Path(folder)
        try:
            for command in (
                ["git", "-C", ROOT, "archive", "--output", archive, RELEASED, "informer"],
                ["tar", "-xf", archive, "-C", folder],
            ):
                subprocess.run(command, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            found = None
        yield found
