"""ApiCall: the requests that one call of a Client makes, and what all of those requests have in common.

A request goes through these steps in `send`:

1. The body is encoded, and the options of the call, such as a dry run, are added to the query.
2. If the request is a write, the call's Fence is asked whether the caller is still the leader. A Fence is the
   object that guards the writes of one reconcile, or of a leader's handler.
3. The Channel sends the request. If the server answers with `Retry-After`, steps 2 and 3 are repeated.
4. For a write, `write` then reports the result to the Fence, or adds advice to the server's error.

An ApiCall belongs to one thread or task, so there is no lock.
"""

from __future__ import annotations

import base64
import builtins
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from informer._client.decoder import ObjectReader
from informer._client.discovery import Discovery
from informer._client.list_watch import ListerWatcher, Pager, Take
from informer._client.rights import RightsRecord
from informer._model import rawjson
from informer._model.body import Write
from informer._model.errors import (
    ApiError,
    ConfigError,
    Conflict,
    NotFound,
    NotLeader,
    Unreachable,
    printable,
)
from informer._model.object import Object, to_wire_json
from informer._model.rawjson import Members
from informer._model.resource import Resource, ResourceName, url_path
from informer._model.selectors import Selection
from informer._runtime import clock
from informer._runtime.log import about_cluster
from informer._runtime.retry import retry_after
from informer._runtime.term import Fence
from informer._transport.channel import Channel
from informer._transport.request import JSON, Request

T = TypeVar("T")

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

_PAGE_SIZE = 500
# To explain a failed write to a subresource, discovery is read again if it is older than this many seconds.
_RECENT_DISCOVERY = 10.0


class Outdated(Exception):
    """A write was based on a state of the object that the server no longer has. Users never see this."""


@dataclass(eq=False, repr=False)
class ApiCall:
    channel: Channel
    discovery: Discovery
    rights: RightsRecord
    namespace: str  # The namespace to use if an object or a request names none.
    fence: Fence | None = None
    dry_run: bool = False
    strict: bool = True  # If true, the server refuses unknown fields. Otherwise it drops them.
    field_manager: str | None = None  # The default for a write that names no field manager.
    cluster: str | None = None  # The name that the returned Objects get as their `cluster`.
    # The raw metadata in the reply to the latest `write`. Unlike the returned Object, it has managedFields.
    written_metadata: Any = None

    async def resolve(self, spelling: ResourceName) -> Resource:
        return await self.discovery.resolve_through(self.channel, spelling)

    def reader(
        self, resource: Resource, *, metadata_only: bool = False, keep_managed_fields: bool = False
    ) -> ObjectReader:
        return ObjectReader(
            resource,
            metadata_only=metadata_only,
            keep_managed_fields=keep_managed_fields,
            cluster=self.cluster,
        )

    async def get(
        self, resource: Resource, name: str, namespace: str | None, reader: ObjectReader | None = None
    ) -> Object:
        path = url_path(resource, self.namespace if namespace is None else namespace, name)
        return self.decode(resource, await self.send("GET", resource, path), reader)

    async def find(self, resource: Resource, key: str) -> Object | None:
        """Read the object with this key from the server. Return None if there is no such object."""
        namespace, _, name = key.rpartition("/")
        try:
            return await self.get(resource, name, namespace or None)
        except NotFound:
            return None

    async def list(
        self, reader: ObjectReader, selection: Selection, keep: Callable[[Object], bool] = bool
    ) -> builtins.list[Object]:
        """List the selected objects, one namespace after another, and return those that pass `keep`."""
        channel = self.channel

        async def read_namespace(namespace: str | None) -> builtins.list[Object]:
            objects: builtins.list[Object] = []

            def start() -> Take:
                objects.clear()
                return lambda item: objects.extend(filter(keep, [reader.read(item)]))

            path, query = url_path(reader.resource, namespace), selection.query()
            # If the caller gave a timeout, the server may stay silent for all of that time.
            idle_timeout = ListerWatcher.idle_timeout if channel.timeout is None else None
            lister = ListerWatcher(channel, path, query, reader.metadata_only, idle_timeout)
            await channel.with_retries(
                lambda: Pager(_PAGE_SIZE).read_all(lister, start), when=should_retry, tries=4
            )
            return objects

        def should_retry(error: BaseException) -> bool:
            self._forget_discovery_if_path_is_unknown(error)
            return isinstance(error, ApiError) and (error.status == 410 or retry_after(error) > 0)

        namespaces = (reader.resource.namespaced and selection.namespaces) or [None]
        with about_cluster(self.cluster):
            return [obj for namespace in namespaces for obj in await read_namespace(namespace)]

    async def write(
        self,
        method: str,
        resource: Resource,
        path: str,
        body: Any,
        content_type: str = JSON,
        query: Mapping[str, str] | None = None,
        subresource: str | None = None,
    ) -> Object:
        """Send a create, an update or a patch, and return the stored object.

        During a reconcile, the write is reported to the controller through `self.fence`.
        """

        def on_unknown_outcome() -> None:
            # A create with generateName may have made an object whose name we will never be told.
            if self.fence and method == "POST" and not body["metadata"].get("name"):
                namespace = body["metadata"].get("namespace") or self.namespace
                host = self.channel.transport.host
                self.fence.may_have_created(host, resource, namespace if resource.namespaced else None)

        try:
            reply = await self.send(method, resource, path, body, content_type, query, on_unknown_outcome)
        except ApiError as error:
            if str(resource) == "secrets" and error.status in (400, 422, 500) and isinstance(body, dict):
                _add_advice(error, printable("; ".join(_invalid_secret_keys(body)), 1000))
            if subresource is not None and error.status in (400, 404, 405):
                with suppress(ApiError, Unreachable):
                    _add_advice(error, await self._advice_on_subresource(resource, subresource, error.status))
            raise
        self.written_metadata = reply.get("metadata")
        try:
            written = self.decode(resource, reply)
        except Unreachable:
            on_unknown_outcome()
            raise
        self.wrote(Write(resource, written, sent=body))
        return written

    def wrote(self, write: Write) -> None:
        """Report an accepted write to the controller that made it, if any, through `self.fence`.

        The controller can then wait until its caches show the write.
        """
        if self.fence is not None:
            self.fence.wrote(self.channel.transport.host, write)

    async def send(
        self,
        method: str,
        resource: Resource,
        path: str,
        body: object = None,
        content_type: str = JSON,
        query: Mapping[str, str] | None = None,
        on_unknown_outcome: Callable[[], object] = lambda: None,
    ) -> Members:
        """Send one request, and return the top-level fields of the reply, still as JSON.

        `on_unknown_outcome` is called if the request fails in a way that leaves open whether the server
        carried it out.
        """
        text = None if body is None else _encode(body, content_type)
        query = dict(query or {})
        if self.dry_run and method != "GET":
            query["dryRun"] = "All"
        if method in ("POST", "PUT", "PATCH"):
            if self.strict:
                query["fieldValidation"] = "Strict"
            if self.field_manager:
                query.setdefault("fieldManager", self.field_manager)

        async def attempt() -> Members:
            request = Request(method, path, query or None, text, content_type)
            if self.fence is not None and method != "GET":
                self.fence.before_write(str(request))
                # The I/O thread calls `before_send`. That call runs in a copy of our context variables, which
                # tell it which reconcile is writing.
                request.before_send = partial(copy_context().run, self.fence.before_send, str(request))
            try:
                reply = await self.channel.fetch(request)
                try:
                    return rawjson.members(reply)
                except rawjson.Malformed as error:
                    raise self._bad_reply(resource, error) from None
            except BaseException as error:  # The request of a cancelled task may also have been sent.
                was_refused = isinstance(error, ApiError) and error.status < 500
                if not was_refused and not isinstance(error, ConfigError | NotLeader):
                    on_unknown_outcome()
                raise

        def should_retry(error: BaseException) -> bool:
            self._forget_discovery_if_path_is_unknown(error)
            # A request with a body is repeated only after a 429. After a 5xx, the write may have happened.
            return (
                isinstance(error, ApiError)
                and retry_after(error) > 0
                and (error.status == 429 or text is None)
            )

        with about_cluster(self.cluster):
            return await self.channel.with_retries(attempt, when=should_retry, tries=5)

    async def retry_while_outdated(self, attempt: Callable[[], Awaitable[T]], failure: str) -> T:
        """Call `attempt`, and again each time that it raises Outdated, like client-go's RetryOnConflict.

        If every try raises Outdated, raise a Conflict whose message begins with `failure`.
        """
        try:
            return await self.channel.with_retries(
                attempt, when=lambda error: isinstance(error, Outdated), tries=40, first=0.002, longest=0.1
            )
        except Outdated as error:
            raise Conflict(f"{failure}: {error}", 409, "Conflict") from None

    def decode(self, resource: Resource, reply: Members, reader: ObjectReader | None = None) -> Object:
        try:
            return (reader or self.reader(resource)).read(reply)
        except rawjson.Malformed as error:
            raise self._bad_reply(resource, error) from None

    async def _advice_on_subresource(self, resource: Resource, name: str, status: int) -> str:
        """Explain why a write to the subresource `name` failed, or return "" if we know no more.

        The server sends the same 404 for a missing subresource as for a missing object. Discovery shows
        which of the two is missing.
        """
        mapper = self.discovery.cached()
        if (
            mapper is None
            or clock.now() - mapper.read_at > _RECENT_DISCOVERY
            or name not in mapper.subresources_of(resource)
        ):
            mapper = await self.discovery.refresh_through(self.channel)
        served = mapper.subresources_of(resource)
        if (found := served.get(name)) is not None:
            if status != 404 and found.kind != resource.kind and {"create", "patch"} & {*found.verbs}:
                return f"The way to write {resource}/{name} is {found.how_to_write()}"
            return ""
        if status != 404 or resource not in mapper.resources:
            return ""
        cause = f"The object may well exist, but {resource} has no subresource {name!r} in {resource.version}"
        if name == "status":
            return f"{cause}. Leave out `subresource`, or give its CRD `subresources: {{status: {{}}}}`"
        return f"{cause}. It has {', '.join(sorted(served)) or 'none'}"

    def _forget_discovery_if_path_is_unknown(self, error: BaseException) -> None:
        """A 404 without details means that the resource is no longer served, so discovery is out of date."""
        if isinstance(error, NotFound) and not error.details:
            self.discovery.forget()

    def _bad_reply(self, resource: Resource, error: Exception) -> Unreachable:
        return Unreachable(
            f"the reply about {resource} is not a Kubernetes object: {error}. "
            f"Check what stands between here and {self.channel.transport.host}"
        )


# Advice for errors


def _add_advice(error: ApiError, advice: str) -> None:
    if advice:
        error.args = (f"{error}. {advice}",)


def _invalid_secret_keys(secret: dict[str, Any]) -> Iterator[str]:
    """Name each key of the Secret whose value the server cannot decode.

    The server's own error does not name the key. That error gives only a byte offset, or quotes the secret
    values.
    """
    for part in ("data", "stringData"):
        values = secret.get(part)
        for key, value in values.items() if isinstance(values, dict) else ():
            if not isinstance(value, str | None):
                yield f"{part}.{key}: must be a string"
            elif part == "data" and value and not _is_base64(value):
                yield f"data.{key}: must be base64, or else go in stringData"


def _is_base64(text: str) -> bool:
    try:
        base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        return False
    return True


# Encoding a body

# YAML refuses these characters, or takes them for line breaks, unless they are escaped.
_SPECIAL_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_ESCAPED_BY_GO = re.compile("[<>&\u2028\u2029]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"(:?)')  # Group 1 is the colon, if the string is a key.
_LONGEST_PLAIN_KEY = 1000


def _encode(body: Any, content_type: str) -> bytes:
    if content_type == APPLY_PATCH:
        # The server parses an apply as YAML. JSON is valid YAML, except for some characters and long keys.
        text = _SPECIAL_IN_YAML.sub(_escape, to_wire_json(body).decode())
        return _STRING.sub(_mark_long_key, text).encode()
    if content_type == JSON_PATCH:
        return b"[%b]" % b",".join(map(_encode_operation, body))
    return to_wire_json(body)


def _encode_operation(operation: Any) -> bytes:
    text = to_wire_json(operation)
    if isinstance(operation, dict) and operation.get("op") == "test":
        # In a JSON patch's `test`, the server compares the JSON text of strings, escapes included.
        # So escape the same characters that the server's own encoder escapes.
        return _ESCAPED_BY_GO.sub(_escape, text.decode()).encode()
    return text


def _escape(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def _mark_long_key(string: re.Match[str]) -> str:
    """Put YAML's explicit "? " before a long key. Without that, YAML limits a key to 1024 characters."""
    return f"? {string[0]}" if string[1] and len(string[0]) > _LONGEST_PLAIN_KEY else string[0]
