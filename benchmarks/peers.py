"""Installs the peers into benchmarks/.peers, so that they never touch the library's own environment."""

from __future__ import annotations

import importlib.metadata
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
    return stamp.exists() and stamp.read_text().splitlines() == requirements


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
    return _from_conda_forge("cloudcoil", "python 3.14.* *_cp314", _CLOUDCOIL, install)


def free_threaded(*, install: bool) -> Path | None:
    """Python with no GIL, and the library's dependencies."""
    needs = [each for each in importlib.metadata.requires("kube-informer") or () if "extra ==" not in each]
    return _from_conda_forge("free-threaded", "python 3.14.* *_cp314t", needs, install)


def _from_conda_forge(name: str, python: str, requirements: list[str], install: bool) -> Path | None:
    """None if it cannot be had."""
    prefix = _HOME / name
    if not install and not _ready(prefix, requirements):
        return None
    try:
        return _install(
            prefix, requirements, [sys.executable, "-P", installer.__file__, str(prefix), python, "pip"]
        )
    except RuntimeError as error:
        say(f"leaving {name} out: {error}")
        return None
