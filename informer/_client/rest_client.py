"""RestClient: the requests behind a Client, for callers that already know the resource."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, Self

from informer._auth.login import Login
from informer._client import advice, bodies
from informer._client.discovery import Discovery
from informer._client.lister_watcher import ListerWatcher, Pager, Take
from informer._client.reader import ObjectReader
from informer._http.transport import Transport
from informer._model import rawjson
from informer._model.errors import ApiError, NotFound, Unreachable
from informer._model.object import Object
from informer._model.rawjson import Members
from informer._model.resource import Resource, ResourceName, url_path
from informer._model.selection import Selection
from informer._model.write import Write
from informer._runtime import clock
from informer._runtime.cancellation import Cancellation
from informer._runtime.retry import retry_after, with_retries

_PAGE_SIZE = 500
_RECENT_DISCOVERY = 10.0  # seconds for which a reading is believed when a subresource gives 404

# Told of each write in this context, through whichever client. A reconcile sets it.
on_any_write: ContextVar[Callable[[Write], None] | None] = ContextVar("informer_on_write", default=None)


class WriteObserver(Protocol):
    """How a controller fences the writes of its own client, and keeps track of them."""

    def before_write(self, request: str) -> None:
        """Raise to keep the request from being sent."""

    def wrote(self, write: Write) -> None: ...

    def may_have_created(self, resource: Resource, namespace: str | None) -> None:
        """A create with `generateName` got no answer, so an object may exist whose name we do not know."""


@dataclass(frozen=True, eq=False, repr=False)
class RestClient:
    login: Login
    transport: Transport
    discovery: Discovery
    cancel: Cancellation | None = None
    observer: WriteObserver | None = None

    @classmethod
    def of(cls, login: Login) -> Self:
        transport = Transport(login)
        return cls(login, transport, Discovery(transport))

    def resolve(self, spelling: ResourceName) -> Resource:
        return self.discovery.resolve(spelling, self.cancel)

    def get(self, resource: Resource, name: str, namespace: str | None) -> Object:
        path = url_path(resource, self.login.namespace if namespace is None else namespace, name)
        return self.read(resource, self.send("GET", resource, path))

    def list(
        self, reader: ObjectReader, selection: Selection, keep: Callable[[Object], bool] = bool
    ) -> builtins.list[Object]:
        def read_namespace(namespace: str | None) -> builtins.list[Object]:
            objects: builtins.list[Object] = []

            def start() -> Take:
                objects.clear()
                return lambda item: objects.extend(filter(keep, [reader.read(item)]))

            path, query = url_path(reader.resource, namespace), selection.query()
            lister = ListerWatcher(self.transport, path, query, reader.metadata_only, self.cancel)
            with_retries(
                lambda: Pager(_PAGE_SIZE).read_all(lister, start),
                when=is_worth_repeating,
                tries=4,
                cancel=self.cancel,
            )
            return objects

        def is_worth_repeating(error: BaseException) -> bool:
            self._doubt_discovery(error)
            return isinstance(error, ApiError) and (error.status == 410 or retry_after(error) > 0)

        namespaces = (reader.resource.namespaced and selection.namespaces) or [None]
        return [obj for namespace in namespaces for obj in read_namespace(namespace)]

    def write(
        self,
        method: str,
        resource: Resource,
        path: str,
        body: Any,
        content_type: str = "application/json",
        query: Mapping[str, str] | None = None,
        subresource: str | None = None,
    ) -> Object:
        try:
            reply = self.send(method, resource, path, body, content_type=content_type, query=query)
            written = self.read(resource, reply)
        except (Unreachable, ApiError) as error:
            refused = isinstance(error, ApiError) and error.status < 500
            if self.observer and method == "POST" and not refused and not body["metadata"].get("name"):
                namespace = body["metadata"].get("namespace") or self.login.namespace
                self.observer.may_have_created(resource, namespace if resource.namespaced else None)
            if isinstance(error, ApiError):
                self._explain(error, resource, subresource, body)
            raise
        self.wrote(Write(resource, written, sent=body))
        return written

    def _explain(self, error: ApiError, resource: Resource, subresource: str | None, body: Any) -> None:
        if str(resource) == "secrets" and error.status in (400, 422, 500):
            advice.add(error, advice.on_secret(body))
        if subresource is None or error.status not in (400, 404, 405):
            return
        # The server's 404 is the same for a missing subresource as for a missing object. Discovery can tell.
        mapper = self.discovery.cached()
        with suppress(ApiError, Unreachable):
            if (
                mapper is None
                or clock.now() - mapper.read_at > _RECENT_DISCOVERY
                or all(each.name != subresource for each in mapper.subresources_of(resource))
            ):
                mapper = self.discovery.refresh(self.cancel)
            if resource in mapper.resources:
                served = mapper.subresources_of(resource)
                advice.add(error, advice.on_subresource(resource, subresource, served, error.status))

    def wrote(self, write: Write) -> None:
        if self.observer is not None:
            self.observer.wrote(write)
        if (note := on_any_write.get()) is not None:
            note(write)

    def send(
        self, method: str, resource: Resource, path: str, body: object = None, **options: Any
    ) -> Members:
        text = None if body is None else bodies.encode(body, options.get("content_type", ""))

        def attempt() -> bytes:
            if self.observer is not None and method != "GET":
                self.observer.before_write(f"{method} {path}")
            return self.transport.request(method, path, body=text, cancel=self.cancel, **options)

        def was_turned_away(error: BaseException) -> bool:
            self._doubt_discovery(error)
            # After a 5xx, a write may have happened.
            return (
                isinstance(error, ApiError)
                and retry_after(error) > 0
                and (error.status == 429 or text is None)
            )

        reply = with_retries(attempt, when=was_turned_away, tries=5, cancel=self.cancel)
        try:
            return rawjson.members(reply)
        except rawjson.Malformed as error:
            raise self._bad_reply(resource, error) from None

    def read(self, resource: Resource, fields: Members) -> Object:
        try:
            return ObjectReader(resource).read(fields)
        except rawjson.Malformed as error:
            raise self._bad_reply(resource, error) from None

    def _doubt_discovery(self, error: BaseException) -> None:
        if isinstance(error, NotFound) and not error.details:  # it is the path that is unknown, not an object
            self.discovery.forget()

    def _bad_reply(self, resource: Resource, error: Exception) -> Unreachable:
        return Unreachable(
            f"the reply about {resource} is not a Kubernetes object: {error}. "
            f"Check what stands between here and {self.transport.host}"
        )
