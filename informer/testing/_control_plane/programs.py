"""Finds the control plane's programs, and installs them if the machine has none."""

from __future__ import annotations

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from informer._model.errors import ConfigError
from informer._runtime.log import log
from informer.testing._control_plane import installer

KUBERNETES_VERSION = "1.34.3"
ETCD_VERSION = "3.4.16"
_INSTALL_TIMEOUT = 900  # About 160 MB, on a slow line.
_OWN_PROGRAMS = "put etcd, kube-apiserver and kube-controller-manager on PATH or in KUBEBUILDER_ASSETS"


class Unavailable(ConfigError):
    """This machine cannot run a control plane, as opposed to one that was tried and failed."""


class NoControllerManager(Unavailable):
    """Only kube-controller-manager is missing, as it is from what setup-envtest installs."""


def require(*modules: str) -> None:
    """Raise unless these modules of the `testing` extra are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise Unavailable(
            f"ControlPlane needs {', '.join(missing)}, which this Python lacks. "
            "Run: pip install 'kube-informer[testing]'"
        )


def find(name: str) -> Path:
    """The program from KUBEBUILDER_ASSETS, else PATH, else the pinned build."""
    if os.name != "posix":
        raise Unavailable("ControlPlane runs on Linux and macOS only. Use FakeCluster, or WSL.")
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        if found := shutil.which(name, path=assets):
            return Path(found).absolute()
        # Falling back would quietly test another version than the one asked for.
        if name == "kube-apiserver":
            raise Unavailable(f"KUBEBUILDER_ASSETS is {assets!r}, which has no {name}. Correct or unset it.")
    # The one beside the API server is of its version; the one on PATH is often another, or a wrapper.
    beside = name in ("kubectl", "kube-controller-manager")
    if beside and (found := shutil.which(name, path=find("kube-apiserver").parent)):
        return Path(found)
    if found := shutil.which(name):
        return Path(found).absolute()
    program = _installed(name) / "bin" / name
    if not program.exists():
        raise Unavailable(f"{program} does not exist. Delete {program.parents[1]} to install afresh.")
    return program


def _installed(name: str) -> Path:
    require("platformdirs")
    import platformdirs

    # platformdirs has not always honoured the variable on macOS.
    home = os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir()
    prefix = Path(home).absolute() / "kube-informer" / f"kubernetes-{KUBERNETES_VERSION}-etcd-{ETCD_VERSION}"
    if (prefix / installer.COMPLETE).exists():
        return prefix

    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise _no_build(name)
    require("rattler", "filelock")
    log.info("installing the control plane from conda-forge", folder=str(prefix))
    specs = [
        f"kubernetes-server=={KUBERNETES_VERSION}",
        f"kubernetes-client=={KUBERNETES_VERSION}",
        f"etcd=={ETCD_VERSION}",
    ]
    command = [sys.executable, "-P", installer.__file__, str(prefix), *specs]
    try:
        cause = subprocess.run(command, capture_output=True, text=True, timeout=_INSTALL_TIMEOUT).stderr
    except subprocess.TimeoutExpired:
        cause = f"not done after {_INSTALL_TIMEOUT} s"
    if not (prefix / installer.COMPLETE).exists():
        raise Unavailable(
            f"Could not install the control plane from conda-forge into {prefix}: {cause.strip()[-1000:]}\n"
            f"Check the network, or {_OWN_PROGRAMS}."
        )
    return prefix


def _no_build(name: str) -> Unavailable:
    cause = (
        f"{name} was not found, and conda-forge has the control plane only for Linux on x86-64, not for "
        f"{platform.system()} on {platform.machine()}."
    )
    if name == "kube-controller-manager":
        return NoControllerManager(
            f"{cause} Put it on PATH or in KUBEBUILDER_ASSETS, or use ControlPlane(controller_manager=False)."
        )
    return Unavailable(
        f"{cause} Install setup-envtest, from controller-runtime, and run: "
        'export KUBEBUILDER_ASSETS="$(setup-envtest use -p path)"'
    )


def parse_version(text: str) -> tuple[int, ...]:
    """The first x.y.z in the text, or () if there is none."""
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


@functools.cache
def version(program: Path) -> tuple[int, ...]:
    """The version that the program reports. One that cannot run gives (), and its start will say why."""
    try:
        done = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return parse_version(done.stdout)
