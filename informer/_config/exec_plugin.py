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
import weakref
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from informer._config.credentials import PLUGIN_SECONDS, monotonic_expiry
from informer._config.kubeconfig import Entry, parse_document
from informer._config.tls import InlineFile
from informer._model.errors import ConfigError, printable
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log
from informer._runtime.threads import Executor, Future

_WARN_AFTER_SECONDS = 30.0


@dataclass(repr=False)
class Issued:
    token: str | None
    pem: InlineFile | None
    expires: float


class _PluginProcess:
    """It is killed by `end`, or when the interpreter exits."""

    def __init__(self, command: list[str], env: dict[str, str], interactive: bool) -> None:
        # A session of its own lets us end its children too, but would cut it off from a terminal.
        group = os.name == "posix" and not _has_terminal()
        self.process = subprocess.Popen(
            command,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=env,
            start_new_session=group,
        )
        self.end = weakref.finalize(self, _end, self.process, group, os.getpid())


def _has_terminal() -> bool:
    """Even with stdin redirected, a plugin can open /dev/tty to ask for a password."""
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        return True
    return os.isatty(0)


def _end(process: subprocess.Popen[bytes], group: bool, owner: int) -> None:
    if process.returncode is None and os.getpid() == owner:
        with suppress(OSError):
            if group:
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()
            process.wait()


class Plugin:
    """Not thread-safe: the Keeper's lock guards it."""

    def __init__(self, user: Entry, cluster_info: dict[str, Any]) -> None:
        self._user = user
        self._spec = user.value["exec"]
        self._cluster_info = cluster_info
        self._executor = Executor("login")  # A login outlasts the request that began it.
        self._issued: Issued | None = None
        self._running: tuple[_PluginProcess, Future[Issued]] | None = None

    def issue(self, deadline: CancelScope, *, refused: bool) -> Issued:
        if self._running is not None and self._running[1].is_inherited:
            self._running = None
        if self._running is None:
            issued = self._issued
            if issued is not None and not refused and clock.now() < issued.expires:
                return issued
            run = self._start()
            self._running = run, self._executor.submit_or_run(lambda: self._parse(self._output(run)))
        login = self._running[1]
        deadline.wait_for(lambda: login.done, login.finished)
        self._executor.close(0.5)
        self._running = None
        self._issued = login.result()
        return self._issued

    def abandon(self) -> None:
        if self._running is not None:
            (run, _), self._running = self._running, None
            run.end()
            self._executor.close(0.5)

    def _output(self, run: _PluginProcess) -> bytes:
        with run.process as process:
            try:
                try:
                    output = process.communicate(timeout=_WARN_AFTER_SECONDS)[0]
                except subprocess.TimeoutExpired:
                    log.warning("Requests are waiting for a credential plugin", command=self._spec["command"])
                    output = process.communicate(timeout=PLUGIN_SECONDS - _WARN_AFTER_SECONDS)[0]
            except subprocess.TimeoutExpired:
                output = None
            finally:
                run.end()
        if output is None:
            raise self._error(f"did not finish in {PLUGIN_SECONDS:g} s")
        if process.returncode:
            raise self._error(f"exited with status {process.returncode}")
        return output

    def _start(self) -> _PluginProcess:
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
            env = os.environ | {item["name"]: _text(item.get("value")) for item in spec.get("env") or ()}
            env["KUBERNETES_EXEC_INFO"] = json.dumps(request, default=str)
            # `which` also finds Windows' .cmd files, such as gcloud's.
            arguments = [shutil.which(command) or command] + (spec.get("args") or [])
            return _PluginProcess([_text(argument) for argument in arguments], env, interactive)
        except OSError as error:
            hint = printable(str(spec.get("installHint") or "Install it, or correct the command."), 500)
            failure = self._error(f"cannot be started: {error.strerror}", hint)
        except (TypeError, KeyError, ValueError, AttributeError):
            failure = self._error("has unusable args or env", "Make each a list, and put numbers in quotes.")
        raise failure

    def _parse(self, output: bytes) -> Issued:
        import yaml

        problem = "printed something other than an ExecCredential"
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError, yaml.YAMLError):
            reply = parse_document(output)
            status = reply["status"]
            token, cert, key = (
                (status.get(name) or "").strip()
                for name in ("token", "clientCertificateData", "clientKeyData")
            )
            expires = math.inf
            if timestamp := status.get("expirationTimestamp"):
                expires = monotonic_expiry(datetime.fromisoformat(str(timestamp)).timestamp())
            if reply["apiVersion"] != self._spec["apiVersion"]:
                problem = f"did not answer with apiVersion {self._spec['apiVersion']}"
            elif bool(cert) != bool(key) or not (token or cert):
                problem = "gave neither a token nor a certificate with its key"
            else:
                return Issued(
                    token or None, InlineFile(f"{cert}\n{key}\n".encode()) if cert else None, expires
                )
        raise self._error(problem)

    def _error(
        self, problem: str, remedy: str = "Run it by hand to see why, or log in again."
    ) -> ConfigError:
        return ConfigError(
            f"The credential plugin {self._spec['command']} of the {self._user} {problem}. {remedy}"
        )


def _text(value: Any) -> Any:
    """Go reads `null` as an empty string."""
    return "" if value is None else value
