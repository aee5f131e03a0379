"""The API server without its sockets: it routes a request, and runs the controllers after it."""

from __future__ import annotations

import traceback
from types import MappingProxyType

from informer.testing._fake import ownership, writes
from informer.testing._fake.decoding import decode
from informer.testing._fake.definitions import DefinitionController
from informer.testing._fake.discovery import describe, subresources
from informer.testing._fake.documents import Document, dig, with_metadata
from informer.testing._fake.endpoints import ResourceHandler
from informer.testing._fake.faults import Fault, RequestRecord
from informer.testing._fake.garbage import GarbageCollector
from informer.testing._fake.kinds import BUILT_IN, DEFINITIONS, NAME_LABEL, NAMESPACES, Kind, is_lacking
from informer.testing._fake.messages import ApiReply, ApiRequest
from informer.testing._fake.namespaces import NamespaceController
from informer.testing._fake.status import Failure, NoSuchPath, cannot_imitate, not_found
from informer.testing._fake.storage import Store

_MAX_BODY = 3 * 1024 * 1024
_BUILT_IN_APIS = {kind.api_version for kind in BUILT_IN}
_LACKING_SUBRESOURCES = {
    *("scale", "binding", "eviction", "ephemeralcontainers", "resize", "token"),
    *("log", "exec", "attach", "portforward", "proxy"),
}


class Api:
    """Each public method takes the store's lock, which guards this object's state as well."""

    def __init__(self) -> None:
        self.requests: list[RequestRecord] = []
        self._store = store = Store()
        self._faults: list[Fault] = []
        # In order of precedence: a later one acts only while the earlier ones are idle.
        self._controllers = (GarbageCollector(store), NamespaceController(store), DefinitionController(store))
        for name in ("default", "kube-node-lease", "kube-public", "kube-system"):
            # Not through `decode`, which imports the kubernetes package and would slow the start.
            metadata = {"name": name, "labels": {NAME_LABEL: name}}
            namespace = {"metadata": metadata, "spec": {}, "status": {}}
            writes.create(
                store, NAMESPACES, ownership.record_update(NAMESPACES, None, namespace, "kube-apiserver")
            )

    def answer(self, request: ApiRequest) -> ApiReply:
        with self._store.lock:
            try:
                reply = self._route(request)
                self._settle()
            except NoSuchPath:
                reply = ApiReply(404, b"404 page not found\n", "text/plain; charset=utf-8")
            except Failure as failure:
                reply = _failed(failure)
            except Exception as error:
                # Its message stays out, for it might quote a Secret.
                place = traceback.extract_tb(error.__traceback__)[-1]
                what = f"this request ({type(error).__name__} in {place.name}, line {place.lineno})"
                reply = _failed(cannot_imitate(what, "Check that each field has the right type"))
            query = MappingProxyType(request.query)
            self.requests.append(
                RequestRecord(request.method, request.path, query, request.verb, request.resource, reply.code)
            )
            return reply

    def install(self, manifest: Document) -> None:
        with self._store.lock:
            crd = with_metadata(decode(DEFINITIONS, manifest, []), uid=None, resourceVersion=None)
            old = self._store.find(DEFINITIONS, None, crd["metadata"].get("name", ""))
            crd = ownership.record_update(DEFINITIONS, old, crd, "kube-informer")
            if old:
                if "deletionTimestamp" in old["metadata"]:
                    raise Failure(409, "it is still being deleted. Remove the finalizers that hold it")
                crd = with_metadata(crd, resourceVersion=old["metadata"]["resourceVersion"])
                writes.update(self._store, DEFINITIONS, old, crd)
            else:
                writes.create(self._store, DEFINITIONS, crd)
            self._settle()

    def settle(self) -> None:
        with self._store.lock:
            self._settle()

    def drop_watches(self) -> None:
        with self._store.lock:
            for table in self._store.tables.values():
                table.end_watches(cut=True)

    def expire_history(self) -> None:
        with self._store.lock:
            self._store.expire_history()

    def add_fault(self, fault: Fault) -> None:
        with self._store.lock:
            self._faults.append(fault)

    def _settle(self) -> None:
        while any(controller.step() for controller in self._controllers):
            pass

    def _route(self, request: ApiRequest) -> ApiReply:
        if fault := next((fault for fault in self._faults if fault.matches(request)), None):
            fault.times -= 1
            self._faults = [other for other in self._faults if other.times]
            raise fault.failure()
        if request.resource is None:
            return describe(request, self._store.served.values())
        kind = self._kind_at(request, request.resource)
        if not _allows(kind, request):
            raise Failure(405, "the server does not allow this method on the requested resource", details={})
        if len(request.body) > _MAX_BODY:
            raise Failure(413, f"Request entity too large: limit is {_MAX_BODY}")
        reply: ApiReply = getattr(ResourceHandler(self._store, kind, request), request.verb)()
        return reply

    def _kind_at(self, request: ApiRequest, resource: str) -> Kind:
        kind = self._store.served.get((request.api_version, resource))
        if resource == "watch":
            raise cannot_imitate("the deprecated /watch/ paths", "List with watch=true")
        if kind is None and is_lacking(request.api_version, resource):
            raise cannot_imitate(f"{resource} in {request.api_version}")
        if kind is not None:
            if request.subresource.partition("/")[0] in _LACKING_SUBRESOURCES:
                raise cannot_imitate(f"the subresource {resource}/{request.subresource}")
            in_scope = kind.namespaced if request.namespace else not (kind.namespaced and request.name)
            if in_scope and request.subresource in ("", *subresources(kind)):
                return kind
        if request.api_version in _BUILT_IN_APIS:
            raise Failure(404, "the server could not find the requested resource", details={})
        if kind is not None and request.subresource:
            raise not_found(kind, request.name)
        raise NoSuchPath


def _allows(kind: Kind, request: ApiRequest) -> bool:
    if request.subresource:
        return request.verb in subresources(kind)[request.subresource]
    if request.name:
        return request.verb in ("get", "update", "patch", "delete")
    if kind.namespaced and not request.namespace:
        return request.verb in ("list", "watch")
    return request.verb in ("list", "watch", "create") or (
        request.verb == "deletecollection" and kind is not NAMESPACES
    )


def _failed(failure: Failure) -> ApiReply:
    wait = dig(failure.status, "details", "retryAfterSeconds")
    return ApiReply(
        failure.code, failure.status, headers=() if wait is None else (("Retry-After", str(wait)),)
    )
