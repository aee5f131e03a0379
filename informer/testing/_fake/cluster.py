"""FakeCluster: the API server's life cycle, the ways to reach it, and the controls that a test has."""

from __future__ import annotations

import contextlib
import json
import tempfile
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from informer._model.body import Body, wire_dict
from informer._model.errors import ConfigError, api_error
from informer._runtime.fronts import inner
from informer.testing._fake.api import Api
from informer.testing._fake.documents import Document
from informer.testing._fake.faults import Fault, RequestRecord
from informer.testing._fake.schema import UNCHECKED_RULES, has_unchecked_rules
from informer.testing._fake.server import Server
from informer.testing._fake.status import Failure

if TYPE_CHECKING:
    from informer._client.client import Client


class FakeCluster:
    """An API server in this process, on loopback HTTP, that honours finalizers and owner references.

    It runs no workload controllers, defaulting or admission. What it cannot imitate it refuses with 501.
    Use it in a `with` block, or call `start()` and `stop()`. It can be started once.
    """

    def __init__(self) -> None:
        self._api = Api()
        self._lock = threading.RLock()  # guards the fields below; no request takes it
        self._server: Server | None = None
        self._stopped = False
        self._cleanup = contextlib.ExitStack()
        self._kubeconfig: Path | None = None
        self._api_client: Any = None
        self._client: Client | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        server = self._server
        return f"<FakeCluster {server.url if server else 'stopped' if self._stopped else 'not started'}>"

    def start(self) -> Self:
        """Listen on a free port. It answers as soon as this returns."""
        with self._lock:
            if self._stopped:
                raise ConfigError("This FakeCluster has been stopped and cannot start again. Make a new one.")
            if self._server is None:
                self._server = Server(self._api.answer)
                self._cleanup.callback(self._server.stop)
        return self

    def stop(self) -> None:
        """Cut every connection, end every thread and delete the kubeconfig. Can be called twice."""
        with self._lock:
            self._stopped = self._stopped or self._server is not None
            self._server = None
            self._cleanup.close()

    @property
    def url(self) -> str:
        """Where it listens, such as `http://127.0.0.1:40123`."""
        with self._lock:
            if self._server is None:
                raise ConfigError(
                    "This FakeCluster is not running. Use it inside `with FakeCluster() as ...`."
                )
            return self._server.url

    @property
    def kubeconfig(self) -> Path:
        """A kubeconfig file that points here, for kubectl and other processes."""
        with self._lock:
            if self._kubeconfig is None:
                config = _kubeconfig_for(self.url)
                directory = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fake-cluster-"))
                self._kubeconfig = Path(directory, "kubeconfig")
                self._kubeconfig.write_text(json.dumps(config, indent=2))
            return self._kubeconfig

    @property
    def api_client(self) -> Any:
        """An `ApiClient` of the kubernetes package. That package's default configuration is left alone."""
        with self._lock:
            if self._api_client is None:
                url = self.url
                from kubernetes.client import ApiClient, Configuration

                configuration = Configuration(host=url)
                configuration.proxy = None  # one from the environment could not reach our loopback
                self._api_client = ApiClient(configuration)
                self._cleanup.callback(self._api_client.rest_client.pool_manager.clear)
            return self._api_client

    @property
    def client(self) -> Client:
        """A `Client` of this library."""
        with self._lock:
            if self._client is None:
                from informer._client.client import Client

                self._client = Client(self.api_client)
                self._cleanup.callback(inner(self._client).transport.close_idle)
            return self._client

    @property
    def requests(self) -> list[RequestRecord]:
        """Every request so far, in order. The list itself, so `clear()` starts afresh.

        A record has `method`, `path`, `query` (a mapping), `verb`, `resource` (the plural, or None for
        discovery) and `status`. It is there before its reply leaves; for a watch, from when it opens.
        """
        return self._api.requests

    def install_crd(self, crd: Body) -> None:
        """Create or replace a CustomResourceDefinition, which is established on return.

        `crd` is a dict, an Object or an official model. No request is made, so none is logged or failed.
        """
        manifest = wire_dict(crd)
        try:
            self._api.install(manifest)
        except Failure as failure:
            status = failure.status
            raise api_error(
                f"The CRD was not installed: {failure}",
                failure.code,
                status.get("reason", ""),
                details=status.get("details"),
            ) from None
        if has_unchecked_rules(manifest):
            warnings.warn(UNCHECKED_RULES, stacklevel=2)

    def settle(self) -> None:
        """Return when garbage collection is done. Watchers may not have read its events yet."""
        self._api.settle()

    def drop_watches(self) -> None:
        """Cut every open watch as a network fault would. None of them delivers a later write."""
        self._api.drop_watches()

    def expire_history(self) -> None:
        """Answer 410 to a watch or continue token from any resource version so far. Open watches go on."""
        self._api.expire_history()

    def fail_next(
        self,
        status: int,
        *,
        times: int = 1,
        method: str | None = None,
        resource: str | None = None,
        watch: bool | None = None,
        retry_after: int | None = None,
        reason: str | None = None,
    ) -> None:
        """Answer the next `times` matching requests with this HTTP status, and do not carry them out.

        `method` is an HTTP method, `resource` a plural such as "pods", and `watch` whether the request is
        a watch; None matches any request, discovery included. `retry_after` is in whole seconds, and
        `reason` replaces the Status's usual one. Where several orders match, the oldest is used.
        """
        if not isinstance(status, int) or not 400 <= status <= 599:
            raise ValueError(f"status must be an HTTP error code from 400 to 599, not {status!r}")
        if not isinstance(times, int) or times < 1:
            raise ValueError(f"times must be a whole number of at least 1, not {times!r}")
        if method is not None and (method := method.upper()) not in ("GET", "POST", "PUT", "PATCH", "DELETE"):
            raise ValueError(f"method must be GET, POST, PUT, PATCH or DELETE, not {method!r}")
        if resource is not None and not resource.replace("-", "").isalnum():
            raise ValueError(f'resource must be a plural without its group, such as "jobs", not {resource!r}')
        if retry_after is not None and (retry_after < 0 or retry_after != int(retry_after)):
            raise ValueError(f"retry_after must be whole seconds, as HTTP has it, not {retry_after!r}")
        wait = None if retry_after is None else int(retry_after)
        self._api.add_fault(Fault(status, times, method, resource and resource.lower(), watch, wait, reason))


def _kubeconfig_for(url: str) -> Document:
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "fake",
        "clusters": [{"name": "fake", "cluster": {"server": url}}],
        "contexts": [{"name": "fake", "context": {"cluster": "fake", "user": "fake"}}],
        "users": [{"name": "fake", "user": {}}],
    }
