"""Runs a kubeconfig's exec credential plugin.

The kubernetes package's runner cannot be cancelled or given a deadline, and puts the plugin's output in
its errors. Here the plugin's stderr is the process's own, as under kubectl, so that prompts are seen.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from informer._auth.credentials import monotonic_expiry
from informer._auth.kubeconfig import Entry
from informer._model.errors import ConfigError
from informer._model.text import printable
from informer._runtime.deadline import Deadline

# Time enough for a person to log in with a browser.
_MAX_RUN_SECONDS = 300.0


class PemFile:
    """A certificate and its key, on disk because `ssl` reads only files. It goes with this object."""

    def __init__(self, text: str) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="informer-", suffix=".pem")
        weakref.finalize(self, _remove, self.path, os.getpid())
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.remove(path)


@dataclass(repr=False)
class Issued:
    token: str | None
    pem: PemFile | None
    expires: float


class _Run:
    """A child process. It is killed by `end`, or when this object goes."""

    def __init__(self, command: list[str], env: dict[str, str], interactive: bool) -> None:
        # A session of its own lets us end its children too, but would cut it off from a terminal.
        group = os.name == "posix" and not os.isatty(0)
        self.started = time.monotonic()
        self.process = subprocess.Popen(
            command,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=env,
            start_new_session=group,
        )
        self.end = weakref.finalize(self, _end, self.process, group, os.getpid())


def _end(process: subprocess.Popen[bytes], group: bool, owner: int) -> None:
    if process.returncode is None and os.getpid() == owner:
        with suppress(OSError):
            if group:
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()
            process.wait()
    if process.stdout is not None:
        process.stdout.close()


class Plugin:
    """Not thread-safe: the Keeper's lock guards it."""

    def __init__(self, user: Entry, cluster_info: dict[str, Any]) -> None:
        self._user = user
        self._spec = user.value["exec"]
        self._cluster_info = cluster_info
        self._issued: Issued | None = None
        self._run: _Run | None = None

    def issue(self, deadline: Deadline, *, refused: bool) -> Issued:
        issued = self._issued
        lost = issued is not None and issued.pem is not None and not os.path.exists(issued.pem.path)
        if issued is None or refused or lost or time.monotonic() >= issued.expires:
            issued = self._issued = self._parse(self._output(deadline))
        return issued

    def rest(self) -> None:
        if self._run is not None:
            self._run.end()
            self._run = None

    def _output(self, deadline: Deadline) -> bytes:
        run = self._run = self._run or self._start()
        output = None
        try:
            while output is None:
                with suppress(subprocess.TimeoutExpired):
                    output = run.process.communicate(timeout=deadline.step())[0]
                if output is None and time.monotonic() - run.started > _MAX_RUN_SECONDS:
                    raise self._error(f"did not finish in {_MAX_RUN_SECONDS:g} s")
        except TimeoutError:
            # It runs on for the next request. Otherwise short requests would never outlast a slow plugin.
            raise
        except BaseException:
            self.rest()
            raise
        self.rest()
        if run.process.returncode:
            raise self._error(f"exited with status {run.process.returncode}")
        return output

    def _start(self) -> _Run:
        spec = self._spec
        command = spec.get("command")
        if not command or not isinstance(command, str) or not spec.get("apiVersion"):
            raise ConfigError(f"The {self._user} has an incomplete exec section: set command and apiVersion.")
        if os.path.dirname(command):
            command = self._user.resolve(command)
        interactive = spec.get("interactiveMode") != "Never" and os.isatty(0)
        if spec.get("interactiveMode") == "Always" and not interactive:
            raise self._error("needs a terminal, and there is none", "Use a login that asks no questions.")
        info: dict[str, Any] = {"interactive": interactive}
        if spec.get("provideClusterInfo"):
            info["cluster"] = self._cluster_info
        request = {"apiVersion": spec["apiVersion"], "kind": "ExecCredential", "spec": info}
        try:
            env = os.environ | {item["name"]: item.get("value", "") for item in spec.get("env") or ()}
            env["KUBERNETES_EXEC_INFO"] = json.dumps(request, default=str)
            # `which` also finds Windows' .cmd files, such as gcloud's.
            arguments = [shutil.which(command) or command] + (spec.get("args") or [])
            return _Run(arguments, env, interactive)
        except OSError as error:
            hint = printable(str(spec.get("installHint") or "Install it, or correct the command."), 500)
            failure = self._error(f"cannot be started: {error.strerror}", hint)
        except (TypeError, KeyError, ValueError, AttributeError):
            failure = self._error("has unusable args or env", "Make each a list, and put numbers in quotes.")
        raise failure

    def _parse(self, output: bytes) -> Issued:
        problem = "printed something other than an ExecCredential"
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            reply = json.loads(output)
            status = reply["status"]
            token, cert, key = (
                (status.get(name) or "").strip()
                for name in ("token", "clientCertificateData", "clientKeyData")
            )
            expires = math.inf
            if timestamp := status.get("expirationTimestamp"):
                expires = monotonic_expiry(datetime.fromisoformat(timestamp).timestamp())
            if reply["apiVersion"] != self._spec["apiVersion"]:
                problem = f"did not answer with apiVersion {self._spec['apiVersion']}"
            elif bool(cert) != bool(key) or not (token or cert):
                problem = "gave neither a token nor a certificate with its key"
            else:
                return Issued(token or None, PemFile(f"{cert}\n{key}\n") if cert else None, expires)
        raise self._error(problem)

    def _error(
        self, problem: str, remedy: str = "Run it by hand to see why, or log in again."
    ) -> ConfigError:
        return ConfigError(
            f"The credential plugin {self._spec['command']} of the {self._user} {problem}. {remedy}"
        )
