"""Installs the peers into benchmarks/.peers, so that they never touch the library's own environment."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.progress import say
from informer.testing._control_plane import installer

_HOME = Path(__file__).parent / ".peers"
_COMMON = ["kubernetes==37.*", "kopf==1.45.*", "lightkube", "kubernetes_asyncio", "matplotlib"]
_CLOUDCOIL = ["cloudcoil[kubernetes]==0.8.*"]


def _ready(prefix: Path, requirements: list[str]) -> bool:
    stamp = prefix / "requirements.txt"
    return stamp.exists() and stamp.read_text().split() == requirements


def _install(prefix: Path, requirements: list[str], make_python: list[str]) -> Path:
    python = prefix / "bin" / "python"
    if not _ready(prefix, requirements):
        say(f"installing {', '.join(requirements)}")
        shutil.rmtree(prefix, ignore_errors=True)
        for command in (make_python, [str(python), "-m", "pip", "install", "--quiet", *requirements]):
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"could not install into {prefix}: {done.stderr[-1000:]}")
        (prefix / "requirements.txt").write_text("\n".join(requirements))
    return python


def common() -> Path:
    """The library's own version of Python, with the other peers and matplotlib."""
    prefix = _HOME / f"python{sys.version_info.major}.{sys.version_info.minor}"
    return _install(prefix, _COMMON, [sys.executable, "-m", "venv", str(prefix)])


def cloudcoil(*, install: bool) -> Path | None:
    """Python 3.14 from conda-forge with cloudcoil, or None if it cannot be had."""
    prefix = _HOME / "cloudcoil"
    if not install and not _ready(prefix, _CLOUDCOIL):
        return None
    make_python = [sys.executable, "-P", installer.__file__, str(prefix), "python 3.14.* *_cp314", "pip"]
    try:
        return _install(prefix, _CLOUDCOIL, make_python)
    except RuntimeError as error:
        say(f"leaving cloudcoil out: {error}")
        return None
