"""FakeCluster, and the HTTP/1.1 server on loopback through which clients reach it.

One thread accepts connections, and each connection gets a thread that passes its requests to `Api.answer`.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import shutil
import socket
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from informer._model.body import Body
from informer._model.errors import ConfigError, api_error
from informer._runtime import fork
from informer.testing._common import OfficialClient, kubeconfig_text, manifests_in
from informer.testing._fake.api import Api, Fault, RequestRecord
from informer.testing._fake.messages import ApiReply, ApiRequest, Failure
from informer.testing._fake.reads import Watch
from informer.testing._fake.schema import UNCHECKED_RULES, has_unchecked_rules

if TYPE_CHECKING:
    from informer._client.client import Client


class FakeCluster:
    """An imitation of the API server. It runs in this process, and serves HTTP on a loopback address.

    Use it in a `with` block, or call `start()` and `stop()`. It can be started only once. It starts with the
    four system namespaces, which are empty. A forked child can send it requests, but only the process that
    started the cluster can control or stop it.

    **Served kinds.** The fake serves CRDs, all kinds of the groups `apps`, `batch` and
    `rbac.authorization.k8s.io`, and these kinds: ConfigMap, Endpoints, EndpointSlice, Event (in both groups),
    HorizontalPodAutoscaler (`v2`), Ingress, IngressClass, Lease, LimitRange, Namespace, NetworkPolicy, Node,
    PersistentVolume, PersistentVolumeClaim, Pod, PodDisruptionBudget, PodTemplate, ReplicationController,
    ResourceQuota, Secret, Service, ServiceAccount and StorageClass.

    **What works as on a real cluster.** The following subjects work as on a real cluster, except as noted
    further down. The tests in `tests/conformance` check that.

    - finalizers, owner references and the three propagation policies
    - server-side apply, including its preconditions, `null` values and YAML parsing
    - field managers and `managedFields`
    - unknown fields, and dry runs
    - the defaults and the pruning of a CRD's schema
    - the `scale` subresource of workloads and of custom objects
    - the size and format limits on names, labels, annotations, the data of ConfigMaps and Secrets, custom
      objects, Events and conditions
    - the immutable fields of StatefulSets, PersistentVolumeClaims, StorageClasses and role bindings
    - the immutability of a workload's selector, a Job's template and a Service's cluster IP

    As on a real cluster, a Job that is deleted with no propagation policy orphans its children.
    `Client.delete` and kubectl send the policy `Background`, but the official client sends none by default.

    **What is refused with status 501.** Use `ControlPlane` for these requests:

    - a request for any other built-in kind
    - any subresource other than `status`, `scale` and a Namespace's `finalize`
    - protobuf, which commands such as `kubectl create namespace` send (`kubectl create -f` works)
    - an apply without force that would change another writer's field, which a real cluster answers with 409
    - a CRD that has a conversion webhook, or whose kind or short name another CRD already uses

    **What differs with no error.**

    - RBAC is not enforced. No webhook is called, no quota is enforced, and volumes get no protection
      finalizers.
    - No workload controller or kubelet runs. A deleted Pod that is assigned to a node stays Terminating,
      until you delete it with a grace period of 0.
    - Built-in kinds get no defaults. `spec.replicas` stays absent, a Service gets no cluster IP, and a Job
      gets no selector.
    - Quantities are not normalised, so replacing `1Gi` with `1024Mi` counts as a change.
    - Zero values such as `paused: false` are kept in a built-in kind's spec or status. A real cluster drops
      most of them.
    - Built-in kinds are validated only in part. The fake checks metadata, data keys, and the limits and
      immutable fields that are listed under "What works as on a real cluster". It also validates Leases and
      Events. A value of the wrong type in a spec is stored. The size of the whole object is not checked.
    - The known fields of a built-in kind are those of the installed kubernetes package, which may be newer or
      older than your cluster.
    - A CRD's CEL rules are not run, and installing such a CRD gives a warning. The only `format` that is
      checked is `date-time`. A `pattern` that Python cannot compile is skipped.
    - Because built-in kinds get no defaults, their `managedFields` have no entries for defaults. The fake may
      also track a map or a list as a whole where a real cluster tracks each entry, or the reverse. A real
      cluster merges the oldest entries once more than ten managers have updated an object, and the fake never
      does.
    - `kubectl apply --server-side` does not take over the fields of a client-side apply.
    - A ControllerRevision's `data` is parsed like any other field, so its exact bytes are not kept.
    - `kubectl get` prints only names and ages, and `kubectl explain` does not work.
    - Garbage collection, the emptying of a namespace, and the installation or removal of a CRD finish before
      the reply is sent. A real cluster takes up to seconds. A real cluster also does not garbage-collect the
      objects of a new CRD for the first half minute.
    - Reads are never stale. A watch can resume from any of the last 10,000 changes of its kind.
    - An error has the real status code, reason and fields, but its message may differ.
    """

    def __init__(self) -> None:
        self._api = Api()
        self._lock = fork.lock()  # Guards the fields below. Serving a request never takes it.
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
        """Listen on a free port. The cluster answers requests as soon as this returns."""
        with self._lock:
            if self._stopped:
                raise ConfigError("This FakeCluster has been stopped and cannot start again. Make a new one.")
            if self._server is None:
                self._server = FakeServer(self._api.answer)
                self._cleanup.callback(self._server.stop)
        return self

    def stop(self) -> None:
        """Cut every connection, end every thread and delete the kubeconfig. A second call does nothing."""
        with self._lock:
            self._stopped = self._stopped or self._server is not None
            if _is_inherited(self._server):
                # The server and the files belong to the parent process, so skip their clean-up.
                self._cleanup.pop_all()
            self._server = None
            self._cleanup.close()

    @property
    def url(self) -> str:
        """The cluster's address, such as `http://127.0.0.1:40123`."""
        if (server := self._server) is None:
            raise ConfigError("This FakeCluster is not running. Use it inside `with FakeCluster() as ...`.")
        return server.url

    @property
    def kubeconfig(self) -> Path:
        """A kubeconfig file for this cluster, for kubectl and other processes."""
        with self._lock:
            if self._kubeconfig is None:
                text = kubeconfig_text("fake", {"server": self.url}, {})
                directory = tempfile.mkdtemp(prefix="fake-cluster-")
                # A TemporaryDirectory is not used, because a forked child would delete it on exit.
                self._cleanup.callback(weakref.finalize(self, _remove, directory, os.getpid()))
                self._kubeconfig = Path(directory, "kubeconfig")
                self._kubeconfig.write_text(text)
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
        """A `Client` of this library for this cluster. It is closed when the cluster stops."""
        api_client = self.api_client
        with self._lock:
            if self._client is None:
                from informer._client.client import Client

                self._client = Client(api_client)
                self._cleanup.callback(self._client.close)
            return self._client

    @property
    def requests(self) -> list[RequestRecord]:
        """Every request so far, in order. This is the cluster's own list, so `clear()` empties the record.

        Each entry has `method`, `path`, `query`, `verb`, `resource` and `status`, but no body. `query` is a
        mapping. `resource` is the kind's plural, or None for a discovery request. A request is recorded
        before its reply is sent. A watch is recorded when it opens.
        """
        _refuse_in_a_fork(self._server)
        return self._api.requests

    def install_crd(self, crd: Body | str | os.PathLike[str]) -> None:
        """Create or replace a CustomResourceDefinition, which is established on return.

        `crd` is a body, or the path of a YAML file or of a folder of such files. Objects of other kinds in
        the files are ignored. No request is made, so `requests` and `fail_next` do not see the call.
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
        """Wait until the fake has finished any garbage collection that another thread's delete has started.

        Your own deletes need no such wait. This does not wait for informers to see the deletes.
        """
        # A forked child has nothing to wait for, because the parent collects garbage before each reply.
        if not _is_inherited(self._server):
            self._api.settle()

    def drop_watches(self) -> None:
        """Cut every open watch as a network fault would. Later writes never arrive on those watches."""
        _refuse_in_a_fork(self._server)
        self._api.drop_watches()

    def expire_history(self) -> None:
        """Expire all existing resourceVersions.

        A watch from such a version, or a list with an earlier continue token, gets a 410. Open watches go on.
        """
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

        Three arguments choose the requests. `method` is an HTTP method, `resource` is a plural such as
        "pods", and `watch` says whether the request is a watch. An argument that is None matches every
        request, including discovery requests.

        `retry_after` adds a `Retry-After` header, in whole seconds. `reason` replaces the usual reason in the
        reply. If a request matches several calls of `fail_next`, the earliest call applies.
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
    """Whether this process is a forked child of the process that runs `server`."""
    return server is not None and server.pid != os.getpid()


def _refuse_in_a_fork(server: FakeServer | None) -> None:
    """Raise in a forked child, where `fail_next` and the like would act only on a copy of the state."""
    if _is_inherited(server):
        raise ConfigError(
            "This FakeCluster runs in the process that this one was forked from. Use its controls there, or "
            "start another FakeCluster here."
        )


def _remove(directory: str, owner_pid: int) -> None:
    """Delete the directory, unless this process is a forked child of the process that made it."""
    if os.getpid() == owner_pid:
        shutil.rmtree(directory, ignore_errors=True)


# The HTTP server

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class FakeServer:
    """Serves HTTP on a free loopback port, from construction until `stop()`."""

    def __init__(self, answer: Callable[[ApiRequest], ApiReply]) -> None:
        self.answer = answer
        self.pid = os.getpid()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self._listener.setblocking(False)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        # Guards _connections, so that stop() never shuts down a socket that is being closed.
        self._lock = threading.Lock()
        self._connections: set[socket.socket] = set()
        # Only the accepting thread uses this list, until that thread has ended.
        self._threads: list[threading.Thread] = []
        self._acceptor = threading.Thread(target=self._accept, name="fake-cluster-accept", daemon=True)
        self._acceptor.start()

    def stop(self) -> None:
        self._wakeup_writer.send(b"!")
        self._acceptor.join()
        _shut_down(self._listener)
        for sock in (self._listener, self._wakeup_reader, self._wakeup_writer):
            sock.close()
        with self._lock:
            for connection in self._connections:
                _shut_down(connection)
        for thread in self._threads:
            thread.join()

    def _accept(self) -> None:
        """Start a thread for each new connection, until `stop()` writes to the wake-up socket."""
        with selectors.DefaultSelector() as waiting:
            waiting.register(self._listener, selectors.EVENT_READ)
            waiting.register(self._wakeup_reader, selectors.EVENT_READ)
            while all(ready.fileobj is self._listener for ready, _ in waiting.select()):
                try:
                    connection, address = self._listener.accept()
                except OSError:  # The client hung up before its connection was accepted.
                    continue
                with self._lock:
                    self._connections.add(connection)
                thread = threading.Thread(
                    target=self._serve, args=(connection, address), name="fake-cluster-serve", daemon=True
                )
                thread.start()
                self._threads = [thread, *(other for other in self._threads if other.is_alive())]

    def _serve(self, connection: socket.socket, address: tuple[str, int]) -> None:
        try:
            with contextlib.suppress(OSError):  # A client may hang up at any moment.
                connection.setblocking(True)
                _RequestHandler(connection, address, self)  # type: ignore[arg-type]
        finally:
            with self._lock:
                self._connections.discard(connection)
                _shut_down(connection)
                connection.close()


def _shut_down(sock: socket.socket) -> None:
    """End a socket for all processes. close() alone leaves it open while a forked child has a copy."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FakeServer  # type: ignore[assignment]

    def log_message(self, format: str, *args: Any) -> None:
        """Print nothing. Requests are logged in `FakeCluster.requests` instead."""

    def _handle(self) -> None:
        try:
            body = self._read_body()
        except ValueError:
            self.send_error(400, "The body does not have the length that the request states")
            return
        reply = self.server.answer(
            ApiRequest(
                self.command,
                self.path,
                accept=self.headers.get("Accept", ""),
                content_type=self.headers.get("Content-Type", ""),
                user_agent=self.headers.get("User-Agent", ""),
                body=body,
            )
        )
        if isinstance(reply.body, Watch):
            with contextlib.closing(reply.body):
                self._stream(reply, reply.body)
        else:
            content = reply.body if isinstance(reply.body, bytes) else msgspec.json.encode(reply.body) + b"\n"
            head = _head(reply, f"Content-Length: {len(content)}")
            self.connection.sendall(head if self.command == "HEAD" else head + content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = do_OPTIONS = _handle

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self._read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            chunks.append(self._read(size))
            self.rfile.readline()
        while self.rfile.readline().strip():  # Skip the trailers, which end with an empty line.
            pass
        return b"".join(chunks)

    def _read(self, size: int) -> bytes:
        data = self.rfile.read(max(size, 0))
        if len(data) != size:
            raise ValueError
        return data

    def _stream(self, reply: ApiReply, watch: Watch) -> None:
        self.connection.sendall(_head(reply, "Transfer-Encoding: chunked"))
        for chunk in watch.chunks(self.connection):
            self.connection.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if watch.cut:
            self.close_connection = True
        else:
            self.connection.sendall(b"0\r\n\r\n")


def _head(reply: ApiReply, framing: str) -> bytes:
    """Encode a reply's status line and headers. `framing` is the header that says where the body ends."""
    lines = [
        f"HTTP/1.1 {reply.code} {_PHRASES.get(reply.code, 'Failed')}",
        f"Content-Type: {reply.content_type}",
        *(f"{name}: {value}" for name, value in reply.headers),
        framing,
    ]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()
