"""One etcd member, driven through its JSON gateway so that no etcdctl is needed."""

from __future__ import annotations

import base64
import secrets
import shutil
import signal
from pathlib import Path

from informer._model.errors import InformerError
from informer.testing._control_plane import programs
from informer.testing._control_plane.endpoint import JsonEndpoint
from informer.testing._control_plane.ports import Ports, despite_races
from informer.testing._control_plane.processes import Supervisor


class Etcd:
    """Running from construction until its supervisor closes."""

    def __init__(self, program: Path, supervisor: Supervisor, ports: Ports) -> None:
        self._program = program
        self._supervisor = supervisor
        self._ports = ports
        self._data = supervisor.folder / "etcd"
        self._name = secrets.token_hex(8)
        despite_races(self._start_on_new_ports)

    def _start_on_new_ports(self) -> None:
        self.url = f"http://127.0.0.1:{self._ports.take()}"
        self._peer_url = f"http://127.0.0.1:{self._ports.take()}"
        self._endpoint = JsonEndpoint(self.url)
        self._start()

    def _start(self) -> None:
        flags = [
            f"--name={self._name}",
            f"--data-dir={self._data}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={self._peer_url}",
            f"--initial-advertise-peer-urls={self._peer_url}",
            f"--initial-cluster={self._name}={self._peer_url}",
            "--heartbeat-interval=50",
            "--election-timeout=250",  # A lone member still waits for its own election.
        ]
        # As variables, because a version that does not know one ignores it, where a flag would be fatal.
        env = {"ETCD_UNSAFE_NO_FSYNC": "true", "ETCD_UNSUPPORTED_ARCH": "arm64"}
        self._process = self._supervisor.spawn(self._program, flags, env)
        self._process.wait_until(self._ready)

    def _ready(self) -> bool:
        # The name shows that it is ours, and not another test run's that won the port.
        try:
            reply = self._endpoint.call("POST", "/v3/cluster/member/list", {}, timeout=2)
        except InformerError:
            return False
        return any(member.get("name") == self._name for member in reply.get("members", ()))

    def reports_progress(self) -> bool:
        """Whether kube-apiserver trusts this version's progress notifications, which streaming lists need."""
        version = programs.parse_version(self._endpoint.call("GET", "/version")["etcdserver"])
        return version >= (3, 5, 13) or (3, 4, 31) <= version < (3, 5)

    def compact(self) -> None:
        # Compaction keeps the revision that it is given, so make one that belongs to no object.
        key = base64.b64encode(b"/kube-informer/compaction").decode()
        revision = self._endpoint.call("POST", "/v3/kv/put", {"key": key})["header"]["revision"]
        self._endpoint.call("POST", "/v3/kv/compaction", {"revision": revision, "physical": True})

    def snapshot(self) -> Path:
        copy = self._supervisor.folder / f"snapshot-{secrets.token_hex(4)}"
        # The files of a paused etcd are what a crash would leave, and it recovers from that.
        self._process.send_signal(signal.SIGSTOP)
        try:
            shutil.copytree(self._data, copy, ignore=shutil.ignore_patterns("*.tmp"))
        finally:
            self._process.send_signal(signal.SIGCONT)
        return copy

    def restore(self, snapshot: Path) -> None:
        self._process.stop(kill=True)
        shutil.rmtree(self._data)
        shutil.copytree(snapshot, self._data)
        self._start()
