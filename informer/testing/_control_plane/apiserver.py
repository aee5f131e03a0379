"""One kube-apiserver, with its certificates, its administrator's token and its kubeconfigs."""

from __future__ import annotations

import json
import secrets
from collections.abc import Sequence
from pathlib import Path

from informer.testing._control_plane import programs
from informer.testing._control_plane.endpoint import JsonEndpoint
from informer.testing._control_plane.etcd import Etcd
from informer.testing._control_plane.ports import Ports, despite_races
from informer.testing._control_plane.processes import SupervisedProcess, Supervisor


class ApiServer:
    """Running from construction. Its address and credentials stay the same across stop() and start()."""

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
        self.configure(args)
        despite_races(self._start_on_new_port)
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

    def configure(self, args: Sequence[str]) -> None:
        """Set the extra flags for the next start."""
        self._flags = [*self._default_flags(args), *args]

    def _default_flags(self, args: Sequence[str]) -> list[str]:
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
        # These two add up when repeated, so the caller's could not override ours.
        if "--authorization-" not in given:
            flags.append("--authorization-mode=RBAC")
        if "ServiceAccount" not in given:
            # No controller makes the default ServiceAccount that this plugin wants for every Pod.
            flags.append("--disable-admission-plugins=ServiceAccount")
        version = programs.version(self._program)
        if () < version < (1, 20):
            flags.append("--insecure-port=0")  # These also serve port 8080, with no login.
        if version >= (1, 27):
            # Without it, one open watch holds up a clean exit for a minute.
            flags.append("--shutdown-watch-termination-grace-period=2s")
            # With an older etcd this gate breaks even plain watches that name no resourceVersion.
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
        if self._supervisor.inherited and self._ready():
            return  # The fixture asks before each test, in a forked worker too.
        if self._process is None or self._process.poll() is not None:
            flags = [*self._flags, f"--secure-port={self._port}"]
            self._process = self._supervisor.spawn(self._program, flags)
        self._process.wait_until(self._ready)

    def _ready(self) -> bool:
        # The default namespace can come a moment after readiness.
        return all(self.endpoint.status(path) == 200 for path in ("/readyz", "/api/v1/namespaces/default"))

    def stop(self, *, kill: bool) -> None:
        if self._process is not None:
            self._process.stop(kill=kill)

    def write_kubeconfig(self, token: str, namespace: str) -> Path:
        name = "control-plane"
        cluster = {"server": self.endpoint.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
            "current-context": name,
        }
        path = self._folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.touch(mode=0o600)
        path.write_text(json.dumps(config, indent=2))
        return path
