"""Runs a kubeconfig's `exec` credential plugin, and reads the ExecCredential that the plugin prints.

The kubernetes package has a runner too, but that one cannot be cancelled, has no time limit, and quotes the
plugin's output in its errors. As under kubectl, the plugin shares this process's stderr, so prompts are seen.
"""

from __future__ import annotations

import base64
import json
import math
import os
import shutil
import signal
import subprocess
import weakref
from contextlib import suppress
from datetime import datetime
from typing import Any

from informer._config.credentials import PLUGIN_SECONDS, Issued, monotonic_expiry
from informer._config.kubeconfig import Entry, parse_document
from informer._config.tls import InlineFile
from informer._model.errors import ConfigError, printable
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log
from informer._runtime.threads import Executor

_WARN_AFTER_SECONDS = 30.0


class _PluginProcess:
    """A running plugin. It is killed by `kill()`, or at the latest when the interpreter exits."""

    def __init__(self, command: list[str], env: dict[str, str], interactive: bool) -> None:
        # In a POSIX session of its own, the plugin can be killed together with its children. But such a
        # session has no terminal to prompt on. So the plugin gets one only if this process has no terminal.
        group = os.name == "posix" and not _has_terminal()
        self.process = subprocess.Popen(
            command,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=env,
            start_new_session=group,
        )
        self.kill = weakref.finalize(self, _kill, self.process, group, os.getpid())


def _has_terminal() -> bool:
    """Whether a plugin could ask a person for input. It can open /dev/tty even if stdin is redirected."""
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        return True
    return os.isatty(0)


def _kill(process: subprocess.Popen[bytes], group: bool, owner: int) -> None:
    """Kill a plugin that is still running. In a forked child of the process `owner`, do nothing."""
    if process.returncode is None and os.getpid() == owner:
        with suppress(OSError):
            if group:
                os.killpg(process.pid, signal.SIGKILL)
            else:
                process.kill()
            process.wait()


class Plugin:
    """The plugin of one kubeconfig user. It is not thread-safe."""

    def __init__(self, user: Entry, cluster: Entry) -> None:
        self._user = user
        self._cluster = cluster
        self._spec = user.value["exec"]
        self._issued: Issued | None = None

    def issue(self, scope: CancelScope, *, refused: bool) -> Issued:
        """Return the plugin's last credentials, or run it again if they have expired or were refused."""
        if refused or self._issued is None or clock.now() >= self._issued.expires:
            self._issued = self._parse(self._run(scope))
        return self._issued

    def _run(self, scope: CancelScope) -> bytes:
        """Run the plugin and return what it printed. A cancel of `scope` kills the plugin."""
        run, reader = self._start(), Executor("login")
        try:
            # Another thread reads the output, so that a cancel can end this wait. Killing the plugin is not
            # enough for that, because a child of the plugin may keep the pipe open.
            output = reader.submit_or_run(lambda: self._output(run))
            scope.wait_for(lambda: output.done, output.finished)
            return output.result()
        finally:
            run.kill()
            reader.close(0.5)

    def _output(self, run: _PluginProcess) -> bytes:
        """Wait for the plugin to exit, and return its stdout. Raise if it fails or takes too long."""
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
                run.kill()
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
            info["cluster"] = _cluster_info(self._cluster)
        request = {"apiVersion": spec["apiVersion"], "kind": "ExecCredential", "spec": info}
        try:
            env = os.environ | {item["name"]: _text(item.get("value")) for item in spec.get("env") or ()}
            env["KUBERNETES_EXEC_INFO"] = json.dumps(request, default=str)
            # On Windows, `which` finds .cmd files such as gcloud's, and Popen alone does not.
            arguments = [shutil.which(command) or command] + (spec.get("args") or [])
            return _PluginProcess([_text(argument) for argument in arguments], env, interactive)
        except OSError as error:
            hint = printable(str(spec.get("installHint") or "Install it, or correct the command."), 500)
            failure = self._error(f"cannot be started: {error.strerror}", hint)
        except (TypeError, KeyError, ValueError, AttributeError):
            failure = self._error("has unusable args or env", "Make each a list, and put numbers in quotes.")
        raise failure

    def _parse(self, output: bytes) -> Issued:
        """Read an ExecCredential. No error quotes the output, which may hold a token."""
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


def _cluster_info(cluster: Entry) -> dict[str, Any]:
    """The `spec.cluster` of the ExecCredential that is passed to a plugin with `provideClusterInfo`."""
    info = cluster.settings()
    if path := info.pop("certificate-authority", None):
        with suppress(OSError), open(path, "rb") as file:
            info.setdefault("certificate-authority-data", base64.b64encode(file.read()).decode())
    for item in info.pop("extensions", None) or ():
        if isinstance(item, dict) and item.get("name") == "client.authentication.k8s.io/exec":
            info["config"] = item.get("extension")
    return info


def _text(value: Any) -> Any:
    """Turn a YAML `null` into an empty string, as kubectl does for arguments and variables."""
    return "" if value is None else value
