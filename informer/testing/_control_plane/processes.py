"""Runs programs that cannot outlive this process. See warden.py for the other end."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from informer._model.errors import ConfigError
from informer._runtime import fork
from informer.testing._control_plane import warden

_START_TIMEOUT = 120  # Seconds are usual, but a busy CI machine can be many times slower.
_STOP_TIMEOUT = 10
_POLL_INTERVAL = 0.05


class PortTaken(ConfigError):
    """Another program bound the port first."""


def clean_environment() -> dict[str, str]:
    """The environment without what would point a program at a proxy, another cluster or other settings."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().endswith("_PROXY") and not name.startswith(("ETCD", "KUBERNETES_", "KUBECONFIG"))
    }


class Supervisor:
    """A temporary folder and the processes that work in it. Both go on close(), or when this process dies."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="kube-informer-"))
        self._lock = fork.lock()  # Guards the warden's pipes: one request and its reply at a time.
        self._ids = itertools.count()
        self.inherited = False  # True in a forked child, where the processes are the parent's.
        self._warden = subprocess.Popen(
            [sys.executable, "-I", "-S", warden.__file__, str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Out of reach of a signal to the test run's process group.
        )
        fork.register(self)

    def after_fork(self) -> None:
        # The warden learns of its owner's death when the pipe closes, so no child may keep a copy open.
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
        """The warden's answer. Once it is gone, so is every child: they all read as killed."""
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
                        continue  # Left over from a request that Ctrl-C interrupted.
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
        """The exit status, or None while it runs."""
        return self._supervisor.ask(pid=self.pid, signal=0)

    def send_signal(self, number: int) -> None:
        self._supervisor.ask(pid=self.pid, signal=number)

    def stop(self, *, kill: bool = False) -> None:
        """Return once it has exited: after SIGTERM, or SIGKILL if asked for or if it lingers."""
        deadline = time.monotonic() + _STOP_TIMEOUT
        self.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
        while self.poll() is None:
            if time.monotonic() > deadline:
                self.send_signal(signal.SIGKILL)
            time.sleep(_POLL_INTERVAL / 5)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Wait for it to come up. If it exits or takes too long, raise with the end of its log."""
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
