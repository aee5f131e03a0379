"""The three programs of a control plane: the flags that each gets, and how to tell that it is ready."""

from __future__ import annotations

import base64
import secrets
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import urllib3

from informer._model.errors import InformerError, Unreachable, api_error
from informer.testing._common import kubeconfig_text
from informer.testing._control_plane import programs
from informer.testing._control_plane.programs import Ports, SupervisedProcess, Supervisor, retry_if_port_taken


class JsonEndpoint:
    """Sends the few JSON requests that it takes to run a control plane.

    It does not use the kubernetes package, which takes seconds to import, or this library's client, which may
    be the thing under test.
    """

    def __init__(self, url: str, *, ca_file: Path | None = None, token: str | None = None) -> None:
        self.url = url
        self._ca_file = str(ca_file) if ca_file else None
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def _send(self, method: str, path: str, body: object, timeout: float) -> urllib3.BaseHTTPResponse:
        # Each request gets a new pool, so that no connection is stale after a restart.
        with urllib3.PoolManager(ca_certs=self._ca_file) as pool:
            try:
                return pool.request(
                    method, self.url + path, json=body, headers=self._headers, retries=False, timeout=timeout
                )
            except urllib3.exceptions.HTTPError as error:
                raise Unreachable(f"{method} {self.url}{path} got no answer: {error}") from error

    def call(self, method: str, path: str, body: object = None, *, timeout: float = 60) -> Any:
        response = self._send(method, path, body, timeout)
        try:
            reply = response.json()
        except ValueError:
            raise Unreachable(f"{method} {self.url}{path} gave {response.status} and no JSON.") from None
        if response.status >= 400:
            message = f"{method} {path} failed ({response.status}): {reply.get('message')}"
            raise api_error(message, response.status, reply.get("reason", ""))
        return reply

    def status(self, path: str) -> int | None:
        """Return the HTTP status of a GET, or None if the server does not answer."""
        try:
            return self._send("GET", path, None, timeout=2).status
        except Unreachable:
            return None


class Etcd:
    """One etcd server. It runs from construction until `supervisor`, which owns the process, is closed.

    It is driven through its JSON gateway, so no etcdctl is needed.
    """

    def __init__(self, program: Path, supervisor: Supervisor, ports: Ports) -> None:
        self._program = program
        self._supervisor = supervisor
        self._ports = ports
        self._data = supervisor.folder / "etcd"
        self._name = secrets.token_hex(8)
        retry_if_port_taken(self._start_on_new_ports)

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
            "--election-timeout=250",  # This is short because even a lone member waits for an election.
        ]
        # These settings are passed as variables, because an etcd that does not know a variable ignores it. An
        # unknown flag would be fatal.
        env = {"ETCD_UNSAFE_NO_FSYNC": "true", "ETCD_UNSUPPORTED_ARCH": "arm64"}
        self._process = self._supervisor.spawn(self._program, flags, env)
        self._process.wait_until(self._ready)

    def _ready(self) -> bool:
        # Check the member's name, because the etcd of another test run may have taken the port.
        try:
            reply = self._endpoint.call("POST", "/v3/cluster/member/list", {}, timeout=2)
        except InformerError:
            return False
        return any(member.get("name") == self._name for member in reply.get("members", ()))

    def reports_progress(self) -> bool:
        """Whether this etcd is new enough for streaming lists, which need its progress notifications."""
        version = programs.parse_version(self._endpoint.call("GET", "/version")["etcdserver"])
        return version >= (3, 5, 13) or (3, 4, 31) <= version < (3, 5)

    def compact(self) -> None:
        # Compaction keeps the revision that it is given. So first write a key, to get a revision that belongs
        # to no object.
        key = base64.b64encode(b"/kube-informer/compaction").decode()
        revision = self._endpoint.call("POST", "/v3/kv/put", {"key": key})["header"]["revision"]
        self._endpoint.call("POST", "/v3/kv/compaction", {"revision": revision, "physical": True})


class ApiServer:
    """One kube-apiserver, with its certificates, its administrator's token and its kubeconfigs.

    It is started on construction. Its address and credentials stay the same across stop() and start().
    """

    def __init__(
        self, program: Path, supervisor: Supervisor, ports: Ports, etcd: Etcd, args: Sequence[str]
    ) -> None:
        self._program = program
        self._supervisor = supervisor
        self._ports = ports
        self._etcd = etcd
        self._folder = supervisor.folder
        self._process: SupervisedProcess | None = None
        self.token = secrets.token_hex(24)
        self.ca_file = self._folder / "ca.crt"
        self._write_credentials()
        self._flags = [*self._default_flags(args), *args]
        retry_if_port_taken(self._start_on_new_port)
        self.kubeconfig = self.write_kubeconfig(self.token, "default")

    def _write_credentials(self) -> None:
        import trustme

        # Elliptic keys take no time to make, unlike the RSA ones that the server would make itself.
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        serving = authority.issue_cert("127.0.0.1", "localhost")
        serving.cert_chain_pems[0].write_to_path(self._folder / "serving.crt")
        serving.private_key_pem.write_to_path(self._folder / "serving.key")
        trustme.CA().private_key_pem.write_to_path(self._folder / "accounts.key")
        (self._folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")

    def _default_flags(self, args: Sequence[str]) -> list[str]:
        """Return the flags that go before the user's `args`."""
        flags = [
            f"--etcd-servers={self._etcd.url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={self._folder}",
            f"--tls-cert-file={self._folder / 'serving.crt'}",
            f"--tls-private-key-file={self._folder / 'serving.key'}",
            f"--token-auth-file={self._folder / 'tokens'}",
            f"--service-account-key-file={self._folder / 'accounts.key'}",
            f"--service-account-signing-key-file={self._folder / 'accounts.key'}",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.0.0.0/16",
        ]
        given = " ".join(args)
        # The next two flags add up when they are repeated, so the user could not override them. Each flag is
        # therefore left out if the user's flags mention the same setting.
        if "--authorization-" not in given:
            flags.append("--authorization-mode=RBAC")
        if "ServiceAccount" not in given:
            # This plugin requires a default ServiceAccount for every Pod, and no controller is running that
            # would create one.
            flags.append("--disable-admission-plugins=ServiceAccount")
        if programs.version(self._program) >= (1, 27):
            # Without this flag, one open watch delays a clean exit by a minute.
            flags.append("--shutdown-watch-termination-grace-period=2s")
            # With an older etcd, the WatchList feature breaks even plain watches that give no
            # resourceVersion.
            if "WatchList=" not in given and not self._etcd.reports_progress():
                flags.append("--feature-gates=WatchList=false")
        return flags

    def _start_on_new_port(self) -> None:
        self._port = self._ports.take()
        self.endpoint = JsonEndpoint(
            f"https://127.0.0.1:{self._port}", ca_file=self.ca_file, token=self.token
        )
        self.start()

    def start(self) -> None:
        """Start the process unless it is running, and wait until it is ready."""
        if self._supervisor.inherited and self._ready():
            # A forked child cannot start programs, but the pytest fixture `real_cluster` calls start() before
            # each test, even in a forked child.
            return
        if self._process is None or self._process.poll() is not None:
            flags = [*self._flags, f"--secure-port={self._port}"]
            self._process = self._supervisor.spawn(self._program, flags)
        self._process.wait_until(self._ready)

    def _ready(self) -> bool:
        # The default namespace may be created a moment after /readyz succeeds.
        return all(self.endpoint.status(path) == 200 for path in ("/readyz", "/api/v1/namespaces/default"))

    def stop(self, *, kill: bool) -> None:
        if self._process is not None:
            self._process.stop(kill=kill)

    def write_kubeconfig(self, token: str, namespace: str) -> Path:
        cluster = {"server": self.endpoint.url, "certificate-authority": str(self.ca_file)}
        path = self._folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(mode=0o600)
        path.write_text(kubeconfig_text("control-plane", cluster, {"token": token}, namespace=namespace))
        return path


_PROBE_COLLECTION = "/api/v1/namespaces/kube-system/configmaps"


def start_controllers(program: Path, supervisor: Supervisor, apiserver: ApiServer) -> SupervisedProcess:
    """Start kube-controller-manager with only the garbage collector and the namespace controller.

    To learn that they are working, create a ConfigMap whose owner does not exist, and wait until it is
    collected.
    """
    flags = [
        f"--kubeconfig={apiserver.kubeconfig}",
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=garbagecollector,namespace",  # The short names work in old and new versions.
        "--kube-api-qps=500",
        "--kube-api-burst=1000",
    ]
    process = supervisor.spawn(program, flags)
    absent_owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "absent", "uid": str(uuid.uuid4())}
    probe = {"metadata": {"generateName": "collector-probe-", "ownerReferences": [absent_owner]}}
    name = apiserver.endpoint.call("POST", _PROBE_COLLECTION, probe)["metadata"]["name"]
    process.wait_until(lambda: apiserver.endpoint.status(f"{_PROBE_COLLECTION}/{name}") == 404)
    return process
