"""ControlPlane: puts etcd, the API server and the controllers together."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from informer._model.errors import AlreadyExists, ConfigError, InformerError
from informer.testing._control_plane import definitions, programs
from informer.testing._control_plane.apiserver import ApiServer
from informer.testing._control_plane.controllers import start_controllers
from informer.testing._control_plane.etcd import Etcd
from informer.testing._control_plane.ports import Ports
from informer.testing._control_plane.processes import SupervisedProcess, Supervisor, clean_environment
from informer.testing._official_client import OfficialClient

if TYPE_CHECKING:
    from kubernetes.client import ApiClient

    from informer._client.client import Client
    from informer._model.body import Body

_TOKEN_LIFETIME = 24 * 3600  # Longer than any test run.


class _KubectlFailed(InformerError, subprocess.CalledProcessError):
    def __str__(self) -> str:
        # The arguments are left out: they can hold a token or a Secret's data.
        return f"kubectl exited with status {self.returncode}: {self.stderr.strip()}"


class _Running:
    """What exists only between start() and stop()."""

    supervisor: Supervisor
    etcd: Etcd
    apiserver: ApiServer
    controllers: SupervisedProcess | None = None
    official: OfficialClient | None = None
    client: Client | None = None

    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()


class ControlPlane:
    """A real etcd, kube-apiserver and kube-controller-manager on free loopback ports.

    The programs come from KUBEBUILDER_ASSETS or PATH. Failing that, pinned conda-forge builds are installed
    once into the user's cache folder. No process or temporary file outlives this process, even if it is
    killed. A forked child can send it requests, but cannot stop or restart it.

    Of the controllers, only the garbage collector and the namespace controller run, and
    `controller_manager=False` leaves out those too. There are no nodes, so Pods never start.
    `apiserver_args` are added to the API server's flags, such as `--client-ca-file=...`.
    """

    def __init__(self, *, controller_manager: bool = True, apiserver_args: Sequence[str] = ()) -> None:
        if isinstance(apiserver_args, str):
            raise TypeError(f"apiserver_args is a list of flags: write [{apiserver_args!r}].")
        self._controller_manager = controller_manager
        self._apiserver_args = tuple(apiserver_args)
        self._state: _Running | None = None

    def __repr__(self) -> str:
        return f"<ControlPlane {self.url if self._state else 'stopped'}>"

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Start an empty cluster, unless it is running. Raises ConfigError with the log if a part fails."""
        if self._state is not None:
            return self
        programs.require("trustme")
        apiserver, etcd = self._program("kube-apiserver"), self._program("etcd")
        controllers = self._program("kube-controller-manager") if self._controller_manager else None

        state = _Running()
        try:
            ports = state.cleanup.enter_context(contextlib.closing(Ports()))
            state.supervisor = state.cleanup.enter_context(contextlib.closing(Supervisor()))
            state.etcd = Etcd(etcd, state.supervisor, ports)
            state.apiserver = ApiServer(apiserver, state.supervisor, ports, state.etcd, self._apiserver_args)
            if controllers:
                state.controllers = start_controllers(controllers, state.supervisor, state.apiserver)
        except BaseException:
            state.cleanup.close()
            raise
        self._state = state
        return self

    def stop(self) -> None:
        """End every process and delete the data. It can be called twice."""
        state, self._state = self._state, None
        if state is not None and not state.supervisor.inherited:
            if state.client is not None:
                state.client.close()
            state.cleanup.close()

    @property
    def url(self) -> str:
        """The API server's address. It stays the same across restarts."""
        return self._running.apiserver.endpoint.url

    @property
    def kubeconfig(self) -> Path:
        """An administrator's kubeconfig, with the namespace `default`."""
        return self._running.apiserver.kubeconfig

    @property
    def api_client(self) -> ApiClient:
        """An administrator's ApiClient. The kubernetes package's default configuration is left alone."""
        state = self._running
        if state.official is None:
            from kubernetes import client, config

            configuration = client.Configuration()
            config.load_kube_config(str(self.kubeconfig), client_configuration=configuration)
            state.official = state.cleanup.enter_context(contextlib.closing(OfficialClient(configuration)))
        return state.official.api_client

    @property
    def client(self) -> Client:
        """An administrator's Client."""
        state = self._running
        if state.client is None:
            from informer._client.client import Client

            state.client = Client(self.api_client)
        return state.client

    def install_crd(self, crd: Body | str | os.PathLike[str]) -> None:
        """Create or replace a CustomResourceDefinition, which is established on return.

        `crd` is a body, or the path of a YAML file or of a folder of them, whose other objects are left out.
        """
        from informer.testing._fake.crd_files import manifests_in  # here, to keep the pytest plugin light

        for manifest in manifests_in(crd):
            definitions.install(self._running.apiserver.endpoint, manifest)

    def kubectl(self, *args: str, input: str | None = None) -> str:
        """Run kubectl as the administrator and return what it prints.

        A failure raises an InformerError with kubectl's message. It is also a CalledProcessError.
        """
        cache = self._running.supervisor.folder / "kubectl-cache"
        env = clean_environment() | {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(cache)}
        command = [str(self._program("kubectl")), *args]
        done = subprocess.run(command, input=input or "", env=env, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise _KubectlFailed(done.returncode, "kubectl", done.stdout, done.stderr)
        return done.stdout

    def kubeconfig_for(self, namespace: str, service_account: str) -> Path:
        """A kubeconfig that logs in as a ServiceAccount, which is created if need be, to test RBAC rules.

        The namespace must exist, and becomes the context's. The account has only the rights bound to it.
        """
        apiserver = self._running.apiserver
        accounts = f"/api/v1/namespaces/{quote(namespace, safe='')}/serviceaccounts"
        with contextlib.suppress(AlreadyExists):
            apiserver.endpoint.call("POST", accounts, {"metadata": {"name": service_account}})
        request = {"spec": {"expirationSeconds": _TOKEN_LIFETIME}}
        reply = apiserver.endpoint.call("POST", f"{accounts}/{service_account}/token", request)
        return apiserver.write_kubeconfig(reply["status"]["token"], namespace)

    def restart(self, *, kill: bool = False) -> None:
        """Stop the API server and start it again. The objects stay; its history of changes does not."""
        self.stop_apiserver(kill=kill)
        self.start_apiserver()

    def stop_apiserver(self, *, kill: bool = False) -> None:
        """Take the API server down: cleanly, so that watches end, or with `kill` as in a crash."""
        self._running.apiserver.stop(kill=kill)

    def start_apiserver(self) -> None:
        """Bring the API server back at the same address, and return when it is ready."""
        self._running.apiserver.start()

    def compact(self) -> None:
        """Discard etcd's history.

        The API server's watch cache keeps a history of its own. For an old watch to get 410 Gone, restart()
        too, or run with `apiserver_args=["--watch-cache=false"]`.
        """
        self._running.etcd.compact()

    @property
    def _running(self) -> _Running:
        if self._state is None:
            raise ConfigError("This ControlPlane is not running. Use it in a `with` block, or call start().")
        return self._state

    @property
    def _token(self) -> str:
        return self._running.apiserver.token

    @property
    def _ca_file(self) -> Path:
        return self._running.apiserver.ca_file

    def _program(self, name: str) -> Path:
        return programs.find(name)

    def _spawn(self, name: str, args: Sequence[str]) -> SupervisedProcess:
        """Run one more program, which ends with the cluster at the latest."""
        return self._running.supervisor.spawn(self._program(name), args)

    def _restart_with(self, apiserver_args: Sequence[str]) -> None:
        """Serve the same objects under other flags."""
        self._running.apiserver.configure(apiserver_args)
        self.restart(kill=True)

    def _snapshot(self) -> Path:
        """Save etcd's state for _restore(), without disturbing any connection."""
        return self._running.etcd.snapshot()

    def _restore(self, snapshot: Path) -> None:
        """Go back to a snapshot, resourceVersions included, as after a restore from backup."""
        state = self._running
        state.apiserver.stop(kill=True)
        if state.controllers:
            state.controllers.stop(kill=True)  # Its caches are now from a future that never was.
        state.etcd.restore(snapshot)
        state.apiserver.start()
        if state.controllers:
            program = self._program("kube-controller-manager")
            state.controllers = start_controllers(program, state.supervisor, state.apiserver)
