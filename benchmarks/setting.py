"""Says on what a run was made."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

from benchmarks.lab import Lab
from benchmarks.results import CLOUDCOIL, FREE_THREADED, KOPF, OFFICIAL, OURS
from informer.testing._control_plane import programs

_PACKAGES = {OURS: "kube-informer", OFFICIAL: "kubernetes", KOPF: "kopf", CLOUDCOIL: "cloudcoil"}


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, Linux"


def versions(lab: Lab) -> dict[str, str]:
    found = {
        name: ".".join(map(str, programs.version(programs.find(name))))
        for name in ("kube-apiserver", "kube-controller-manager", "etcd")
    }
    for name, package in _PACKAGES.items():
        if name in lab.pythons:
            script = f"import importlib.metadata as m, sys; print(m.version({package!r}), sys.version)"
            version, python, *_ = lab.output(name, script).split()
            found[package] = f"{version} (Python {python})"
    if lab.free_threaded:
        found["free-threaded Python"] = lab.output(FREE_THREADED, "import sys; print(sys.version)").split()[0]
    return found
