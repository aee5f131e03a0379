"""FakeCluster: the API server's life cycle, the ways to reach it, and the controls that a test has."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from informer._model.body import Body
from informer._model.errors import ConfigError, api_error
from informer._runtime import fork
from informer.testing._fake.api import Api
from informer.testing._fake.crd_files import manifests_in
from informer.testing._fake.documents import Document
from informer.testing._fake.faults import Fault, RequestRecord
from informer.testing._fake.schema import UNCHECKED_RULES, has_unchecked_rules
from informer.testing._fake.server import FakeServer
from informer.testing._fake.status import Failure
from informer.testing._official_client import OfficialClient

if TYPE_CHECKING:
    from informer._client.client import Client


class FakeCluster:
    """An API server in this process, on loopback HTTP, that honours finalizers and owner references.

    It runs no workload controllers, defaulting or admission. What it cannot imitate it refuses with 501.
    Use it in a `with` block, or call `start()` and `stop()`. It can be started once. A forked child can
    send it requests, but only the process that started it can control or stop it.
    """

    def __init__(self) -> None:
        self._api = Api()
        self._lock = fork.lock()  # guards the fields below; no request takes it
        self._server: FakeServer | None = None
        self._stopped = False
        self._cleanup = contextlib.ExitStack()
        self._kubeconfig: Path | None = None
        self._api_client: OfficialClient | None = None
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
                self._server = FakeServer(self._api.answer)
                self._cleanup.callback(self._server.stop)
        return self

    def stop(self) -> None:
        """Cut every connection, end every thread and delete the kubeconfig. Can be called twice."""
        with self._lock:
            self._stopped = self._stopped or self._server is not None
            if _is_inherited(self._server):
                self._cleanup.pop_all()  # all of it is the parent's
            self._server = None
            self._cleanup.close()

    @property
    def url(self) -> str:
        """Where it listens, such as `http://127.0.0.1:40123`."""
        if (server := self._server) is None:
            raise ConfigError("This FakeCluster is not running. Use it inside `with FakeCluster() as ...`.")
        return server.url

    @property
    def kubeconfig(self) -> Path:
        """A kubeconfig file that points here, for kubectl and other processes."""
        with self._lock:
            if self._kubeconfig is None:
                config = _kubeconfig_for(self.url)
                directory = tempfile.mkdtemp(prefix="fake-cluster-")
                # Not a TemporaryDirectory, which a forked child would delete as it exits.
                self._cleanup.callback(weakref.finalize(self, _remove, directory, os.getpid()))
                self._kubeconfig = Path(directory, "kubeconfig")
                self._kubeconfig.write_text(json.dumps(config, indent=2))
            return self._kubeconfig

    @property
    def api_client(self) -> Any:
        """An `ApiClient` of the kubernetes package. That package's default configuration is left alone."""
        with self._lock:
            if self._api_client is None:
                url = self.url
                from kubernetes.client import Configuration

                self._api_client = OfficialClient(Configuration(host=url))
                self._cleanup.callback(self._api_client.close)
            return self._api_client.api_client

    @property
    def client(self) -> Client:
        """A `Client` of this library."""
        api_client = self.api_client
        with self._lock:
            if self._client is None:
                from informer._client.client import Client

                self._client = Client(api_client)
                self._cleanup.callback(self._client.close)
            return self._client

    @property
    def requests(self) -> list[RequestRecord]:
        """Every request so far, in order. The list itself, so `clear()` starts afresh.

        A record has `method`, `path`, `query` (a mapping), `verb`, `resource` (the plural, or None for
        discovery) and `status`. It is there before its reply leaves; for a watch, from when it opens.
        """
        _refuse_in_a_fork(self._server)
        return self._api.requests

    def install_crd(self, crd: Body | str | os.PathLike[str]) -> None:
        """Create or replace a CustomResourceDefinition, which is established on return.

        `crd` is a body, or the path of a YAML file or of a folder of them, whose other objects are left out.
        No request is made, so none is logged or failed.
        """
        _refuse_in_a_fork(self._server)
        for manifest in manifests_in(crd):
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
        if not _is_inherited(self._server):  # the parent settles before each reply anyway
            self._api.settle()

    def drop_watches(self) -> None:
        """Cut every open watch as a network fault would. None of them delivers a later write."""
        _refuse_in_a_fork(self._server)
        self._api.drop_watches()

    def expire_history(self) -> None:
        """Answer 410 to a watch or continue token from any resource version so far. Open watches go on."""
        _refuse_in_a_fork(self._server)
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
        fault = Fault(status, times, method, resource and resource.lower(), watch, wait, reason)
        _refuse_in_a_fork(self._server)
        self._api.add_fault(fault)


def _is_inherited(server: FakeServer | None) -> bool:
    return server is not None and server.pid != os.getpid()


def _refuse_in_a_fork(server: FakeServer | None) -> None:
    """A child has only a copy of the fake's state, so a control would silently do nothing there."""
    if _is_inherited(server):
        raise ConfigError(
            "This FakeCluster runs in the process that this one was forked from. Use its controls there, or "
            "start another FakeCluster here."
        )


def _remove(directory: str, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(directory, ignore_errors=True)


def _kubeconfig_for(url: str) -> Document:
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "fake",
        "clusters": [{"name": "fake", "cluster": {"server": url}}],
        "contexts": [{"name": "fake", "context": {"cluster": "fake", "user": "fake"}}],
        "users": [{"name": "fake", "user": {}}],
    }
