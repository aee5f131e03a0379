"""Finds the control plane's programs, and runs them so that they cannot outlive this process.

A program that the machine lacks is installed from conda-forge, by the script `installer.py`.

The programs are children of a helper process, the script `warden.py`, and not of this process. `Supervisor`
sends the warden one JSON request a line, to start a program or to signal one. When this process ends in any
way, the warden's input closes. The warden then kills the programs and deletes their folder.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from informer._model.errors import ConfigError
from informer._runtime import fork
from informer._runtime.log import log
from informer.testing._control_plane import installer, warden

KUBERNETES_VERSION = "1.34.3"
ETCD_VERSION = "3.4.16"
_INSTALL_TIMEOUT = 900  # In seconds. This allows for a download of about 160 MB on a slow line.
_HOW_TO_PROVIDE = "put etcd, kube-apiserver and kube-controller-manager on PATH or in KUBEBUILDER_ASSETS"


class Unavailable(ConfigError):
    """This machine cannot run a control plane. A control plane that fails to start raises another error."""


class NoControllerManager(Unavailable):
    """Only kube-controller-manager is missing. setup-envtest does not install that program."""


def require(*modules: str) -> None:
    """Raise unless these modules of the `testing` extra are installed."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise Unavailable(
            f"ControlPlane needs {', '.join(missing)}, which this Python lacks. "
            "Run: pip install 'kube-informer[testing]'"
        )


def find(name: str) -> Path:
    """Return a program's path: from KUBEBUILDER_ASSETS, or else from PATH, or else from conda-forge."""
    if os.name != "posix":
        raise Unavailable("ControlPlane runs on Linux and macOS only. Use FakeCluster, or WSL.")
    if assets := os.environ.get("KUBEBUILDER_ASSETS"):
        if found := shutil.which(name, path=assets):
            return Path(found).absolute()
        # Using another API server would silently test a version that the user did not ask for.
        if name == "kube-apiserver":
            raise Unavailable(f"KUBEBUILDER_ASSETS is {assets!r}, which has no {name}. Correct or unset it.")
    # Prefer the program in the API server's folder, which has the same version. The one on PATH is often
    # another version, or a wrapper.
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
    """Return the folder of the control plane's conda-forge packages, and install them first if need be.

    `name` is the program that is needed. It is only used in error messages.
    """
    require("platformdirs")
    import platformdirs

    # XDG_CACHE_HOME is read here because some versions of platformdirs ignore it on macOS.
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
            f"Check the network, or {_HOW_TO_PROVIDE}."
        )
    return prefix


def _no_build(name: str) -> Unavailable:
    """Build the error for a missing program on a platform for which conda-forge has no control plane."""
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
    """Return the first x.y.z in the text as numbers, or () if there is none."""
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


@functools.cache
def version(program: Path) -> tuple[int, ...]:
    """Return the version that a program reports, or () if the program cannot be run."""
    try:
        done = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return parse_version(done.stdout)


# Running programs

_START_TIMEOUT = 120  # A start usually takes seconds, but a busy CI machine can be many times slower.
_STOP_TIMEOUT = 10
_POLL_INTERVAL = 0.05


class PortTaken(ConfigError):
    """Another program bound the port first."""


def clean_environment() -> dict[str, str]:
    """Return the environment without the variables for proxies, other clusters and etcd's settings."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().endswith("_PROXY") and not name.startswith(("ETCD", "KUBERNETES_", "KUBECONFIG"))
    }


class Supervisor:
    """A temporary folder, and the programs that work in it.

    On close(), or when this process dies, the programs are killed and the folder is deleted.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="kube-informer-"))
        self._lock = fork.lock()  # Guards the pipes to warden.py: one request and reply at a time.
        self._ids = itertools.count()
        self.inherited = False  # True in a forked child, where the processes are the parent's.
        self._warden = subprocess.Popen(
            [sys.executable, "-I", "-S", warden.__file__, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # warden.py must outlive a signal to the test run's process group.
        )
        fork.register(self)

    def after_fork(self) -> None:
        # The process warden.py kills the programs when its input closes, which shows that the test process
        # has ended. So a forked child must not keep a copy of that pipe open.
        self.inherited = True
        assert isinstance(self._warden.stdin, io.BufferedWriter)
        self._warden.stdin.raw.close()

    def spawn(
        self, program: Path, args: Sequence[str], env: Mapping[str, str] | None = None
    ) -> SupervisedProcess:
        log = self.folder / f"{program.name}-{next(self._ids)}.log"
        pid = self.ask(command=[str(program), *args], log=str(log), env=clean_environment() | dict(env or {}))
        if pid is None:
            raise ConfigError(f"Cannot start {program.name}: the control plane has stopped.")
        return SupervisedProcess(self, program.name, pid, log)

    def ask(self, **request: Any) -> int | None:
        """Send a request to the warden, the process that is the programs' parent, and return its answer.

        A request with `command` starts a program and returns its PID. A request with `pid` sends `signal`,
        unless that is 0, and returns the program's exit status or None while it runs. If the warden is gone,
        a start returns None and every program is reported as killed.
        """
        if self.inherited:
            raise ConfigError(
                "This ControlPlane belongs to the process that this one was forked from. Stop and start its "
                "programs there, or start another ControlPlane here."
            )
        assert self._warden.stdin and self._warden.stdout
        with self._lock, contextlib.suppress(BrokenPipeError):
            if self._warden.poll() is None:
                request["id"] = next(self._ids)
                self._warden.stdin.write(json.dumps(request).encode() + b"\n")
                self._warden.stdin.flush()
                for reply in map(json.loads, self._warden.stdout):
                    if reply["id"] != request["id"]:
                        continue  # This is the reply to an earlier request that Ctrl-C interrupted.
                    if "error" in reply:
                        raise ConfigError(f"Cannot run a program of the control plane: {reply['error']}")
                    value: int | None = reply["value"]
                    return value
        return -signal.SIGKILL if "pid" in request else None

    def close(self) -> None:
        if self.inherited:
            return
        with self._lock, contextlib.suppress(BrokenPipeError), self._warden:
            self._warden.terminate()
        shutil.rmtree(self.folder, ignore_errors=True)


class SupervisedProcess:
    """One supervised program, with its output in the file `log`."""

    def __init__(self, supervisor: Supervisor, name: str, pid: int, log: Path) -> None:
        self._supervisor = supervisor
        self.name = name
        self.pid = pid
        self.log = log

    def poll(self) -> int | None:
        """Return the program's exit status, or None while it runs."""
        return self._supervisor.ask(pid=self.pid, signal=0)

    def send_signal(self, number: int) -> None:
        self._supervisor.ask(pid=self.pid, signal=number)

    def stop(self, *, kill: bool = False) -> None:
        """Send SIGTERM, or SIGKILL with `kill`, and return once the program has exited.

        A program that is slow to exit after SIGTERM is killed.
        """
        deadline = time.monotonic() + _STOP_TIMEOUT
        self.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
        while self.poll() is None:
            if time.monotonic() > deadline:
                self.send_signal(signal.SIGKILL)
            time.sleep(_POLL_INTERVAL / 5)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Poll until `ready()` is true.

        If the program exits or takes too long, raise ConfigError with the end of its log.
        """
        deadline = time.monotonic() + _START_TIMEOUT
        while not ready():
            if (status := self.poll()) is not None:
                tail = self._tail()
                error = PortTaken if "address already in use" in tail else ConfigError
                raise error(f"{self.name} exited with status {status} while starting. Its log ends:\n{tail}")
            if time.monotonic() > deadline:
                self.stop(kill=True)
                raise ConfigError(
                    f"{self.name} was not ready within {_START_TIMEOUT} s. Its log ends:\n{self._tail()}"
                )
            time.sleep(_POLL_INTERVAL)

    def _tail(self) -> str:
        try:
            lines = self.log.read_text(errors="replace").splitlines()
        except OSError as error:
            return f"(unreadable: {error})"
        return "\n".join(line[:400] for line in lines[-20:])


# Ports

_PORT_ATTEMPTS = 5


class Ports:
    """Hands out free loopback ports. On Linux it also reserves them until close().

    A port is reserved by a socket that is bound but not listening. Linux then gives the port to no other
    program that asks for a free one, but still lets our server bind it. Connections are refused while that
    server is down for a restart.
    """

    def __init__(self) -> None:
        self._held: list[socket.socket] = []

    def take(self) -> int:
        holder = socket.socket()
        self._held.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port: int = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        return port

    def close(self) -> None:
        while self._held:
            self._held.pop().close()


def retry_if_port_taken(start_on_new_ports: Callable[[], None]) -> None:
    """Call a function that starts a server, and call it again if another program took its port."""
    for _ in range(_PORT_ATTEMPTS - 1):
        try:
            return start_on_new_ports()
        except PortTaken:
            continue
    return start_on_new_ports()
