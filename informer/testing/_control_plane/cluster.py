"""ControlPlane: starts etcd, the API server and the controller manager, and gives a test access to them."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from informer._model.errors import AlreadyExists, ApiError, ConfigError, Conflict, InformerError, Unreachable
from informer._model.validation import path_segment
from informer.testing._common import OfficialClient, manifests_in
from informer.testing._control_plane import programs
from informer.testing._control_plane.components import ApiServer, Etcd, JsonEndpoint, start_controllers
from informer.testing._control_plane.programs import Ports, SupervisedProcess, Supervisor, clean_environment

if TYPE_CHECKING:
    from kubernetes.client import ApiClient

    from informer._client.client import Client
    from informer._model.body import Body

_TOKEN_LIFETIME = 24 * 3600  # In seconds. This is longer than any test run.


class _KubectlFailed(InformerError, subprocess.CalledProcessError):
    def __str__(self) -> str:
        # The arguments are left out: they can hold a token or a Secret's data.
        return f"kubectl exited with status {self.returncode}: {self.stderr.strip()}"


class _Running:
    """The parts of a ControlPlane that exist only between start() and stop()."""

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

    The programs come from KUBEBUILDER_ASSETS or PATH. If they are not there, Kubernetes 1.34.3 is installed
    once from conda-forge into the user's cache folder. That installation works only on Linux on x86-64.

    Only the garbage collector and the namespace controller run. There are no nodes, so Pods never start.
    `controller_manager=False` runs no controllers at all, and does not need kube-controller-manager.
    `apiserver_args` are extra flags for the API server, such as `--client-ca-file=...`.

    No process or temporary file outlives this process, even if this process is killed. A forked child can
    send requests to the cluster, but cannot stop or restart the cluster.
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
        """Start an empty cluster, unless this one is running already.

        If a program fails to start, this raises ConfigError with the end of the program's log.
        """
        if self._state is not None:
            return self
        programs.require("trustme")
        apiserver, etcd = programs.find("kube-apiserver"), programs.find("etcd")
        controllers = programs.find("kube-controller-manager") if self._controller_manager else None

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
        """End every process and delete the data. A second call does nothing."""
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

        `crd` is a body, or the path of a YAML file or of a folder of such files. Objects of other kinds in
        the files are ignored.
        """
        for manifest in manifests_in(crd):
            _install_crd(self._running.apiserver.endpoint, manifest)

    def kubectl(self, *args: str, input: str | None = None) -> str:
        """Run kubectl as the administrator and return what it prints.

        A failure raises an InformerError with kubectl's message. It is also a CalledProcessError.
        """
        cache = self._running.supervisor.folder / "kubectl-cache"
        env = clean_environment() | {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(cache)}
        command = [str(programs.find("kubectl")), *args]
        done = subprocess.run(command, input=input or "", env=env, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise _KubectlFailed(done.returncode, "kubectl", done.stdout, done.stderr)
        return done.stdout

    def kubeconfig_for(self, namespace: str, service_account: str) -> Path:
        """Return a kubeconfig that logs in as a ServiceAccount, to test RBAC rules.

        The account is created if it does not exist, and has only the rights that are bound to it. The
        namespace must exist, and becomes the kubeconfig's default namespace.
        """
        apiserver = self._running.apiserver
        accounts = f"/api/v1/namespaces/{quote(namespace, safe='')}/serviceaccounts"
        with contextlib.suppress(AlreadyExists):
            apiserver.endpoint.call("POST", accounts, {"metadata": {"name": service_account}})
        request = {"spec": {"expirationSeconds": _TOKEN_LIFETIME}}
        reply = apiserver.endpoint.call("POST", f"{accounts}/{service_account}/token", request)
        return apiserver.write_kubeconfig(reply["status"]["token"], namespace)

    def restart(self, *, kill: bool = False) -> None:
        """Stop the API server and start it again. The objects stay, but the server's watch cache is lost."""
        self.stop_apiserver(kill=kill)
        self.start_apiserver()

    def stop_apiserver(self, *, kill: bool = False) -> None:
        """Stop the API server. It ends its watches cleanly, unless `kill` imitates a crash."""
        self._running.apiserver.stop(kill=kill)

    def start_apiserver(self) -> None:
        """Bring the API server back at the same address, and return when it is ready."""
        self._running.apiserver.start()

    def compact(self) -> None:
        """Discard etcd's history.

        The API server's watch cache keeps a history of its own. To make an old watch get 410 Gone, also call
        `restart()`, or create the cluster with `apiserver_args=["--watch-cache=false"]`.
        """
        self._running.etcd.compact()

    @property
    def _running(self) -> _Running:
        if self._state is None:
            raise ConfigError("This ControlPlane is not running. Use it in a `with` block, or call start().")
        return self._state


_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_CRD_TIMEOUT, _POLL_INTERVAL = 60.0, 0.02


def _install_crd(endpoint: JsonEndpoint, manifest: dict[str, Any]) -> None:
    """Create or replace a CRD, and wait until discovery lists each of its served versions."""
    metadata = {
        key: value for key, value in manifest["metadata"].items() if key not in ("uid", "resourceVersion")
    }
    path = f"{_CRDS}/{path_segment(metadata.get('name', ''), 'name')}"

    def read() -> Any:
        crd = endpoint.call("GET", path)
        if "deletionTimestamp" in crd["metadata"]:
            raise Conflict(
                f"{metadata['name']} is still being deleted. Remove the finalizers that hold it", 409
            )
        return crd

    def is_replaced() -> bool:
        version = {"resourceVersion": read()["metadata"]["resourceVersion"]}
        with contextlib.suppress(Conflict):  # The server may have written the CRD's status since the read.
            return bool(endpoint.call("PUT", path, {**manifest, "metadata": metadata | version}))
        return False

    def is_established() -> bool:
        conditions = {each["type"]: each for each in read()["status"].get("conditions") or ()}
        if (names := conditions.get("NamesAccepted", {})).get("status") == "False":
            raise Conflict(f"{metadata['name']} is not served: {names.get('message')}", 409)
        return bool(conditions.get("Established", {}).get("status") == "True")

    def is_discovered(version: str) -> bool:
        # A version that is not served yet gives a 404 that is not JSON, which raises Unreachable.
        with contextlib.suppress(ApiError, Unreachable):
            listed = endpoint.call("GET", f"/apis/{spec['group']}/{version}")["resources"]
            return any(each["name"] == spec["names"]["plural"] for each in listed)
        return False

    def wait_until(done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _CRD_TIMEOUT
        while not done():
            if time.monotonic() > deadline:
                raise InformerError(
                    f"{metadata['name']} was not served within {_CRD_TIMEOUT:g} s: see its status"
                )
            time.sleep(_POLL_INTERVAL)

    try:
        endpoint.call("POST", _CRDS, {**manifest, "metadata": metadata})
    except AlreadyExists:
        wait_until(is_replaced)
    spec = manifest["spec"]
    served = [each["name"] for each in spec["versions"] if each.get("served")]
    wait_until(lambda: is_established() and all(map(is_discovered, served)))
