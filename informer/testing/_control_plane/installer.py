"""Installs conda-forge packages once: `python installer.py PREFIX SPEC...`.

This is a script so that py-rattler's event loop and native threads stay out of the test process. A lock file
beside PREFIX guards PREFIX, so test processes that start together install only once.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import sys
from pathlib import Path

# This file is written last. An installation folder that lacks it is left over from an interrupted install.
COMPLETE = ".complete"


async def _install(prefix: Path, specs: list[str]) -> None:
    import rattler

    downloads = prefix.parent / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def main(prefix: Path, specs: list[str]) -> None:
    from filelock import FileLock

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.parent / f"{prefix.name}.lock"):
        if not (prefix / COMPLETE).exists():
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_install(prefix, specs))
            (prefix / COMPLETE).touch()


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2:])
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    os._exit(0)  # Skip the interpreter's shutdown, which py-rattler's threads can crash.
