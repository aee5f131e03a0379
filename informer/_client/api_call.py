"""ApiCall: the requests that one call of a Client makes, for a resource that is known. No I/O of its own.

The bytes of a request's body, written so that the server reads exactly what was meant. No I/O.
"""

from __future__ import annotations

import base64
import builtins
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from informer._client import rest_mapper
from informer._client.decoder import ObjectReader
from informer._client.discovery import Discovery
from informer._client.list_watch import ListerWatcher, Pager, Take
from informer._model import rawjson
from informer._model.body import Write
from informer._model.errors import ApiError, ConfigError, NotFound, NotLeader, Unreachable
from informer._model.object import Object, to_wire_json
from informer._model.rawjson import Members
from informer._model.resource import Resource, ResourceName, url_path
from informer._model.selectors import Selection
from informer._runtime import clock
from informer._runtime.retry import retry_after
from informer._runtime.term import Fence
from informer._transport.channel import Channel
from informer._transport.request import JSON, Request

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

# YAML refuses these, or folds them as line breaks, unless they are escaped.
_SPECIAL_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_ESCAPED_BY_GO = re.compile("[<>&\u2028\u2029]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"(:?)')
_LONGEST_PLAIN_KEY = 1000  # YAML looks 1024 characters ahead for a key's colon


def encode(body: Any, content_type: str) -> bytes:
    if content_type == APPLY_PATCH:
        # The server reads an apply as YAML, of which JSON is only nearly a part.
        text = _SPECIAL_IN_YAML.sub(_escape, to_wire_json(body).decode())
        return _STRING.sub(_mark_long_key, text).encode()
    if content_type == JSON_PATCH:
        return b"[%b]" % b",".join(map(_encode_operation, body))
    return to_wire_json(body)


def _encode_operation(operation: Any) -> bytes:
    text = to_wire_json(operation)
    if isinstance(operation, dict) and operation.get("op") == "test":
        # The server compares strings as they are spelled in JSON, so spell them as it does.
        return _ESCAPED_BY_GO.sub(_escape, text.decode()).encode()
    return text


def _escape(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def _mark_long_key(string: re.Match[str]) -> str:
    return f"? {string[0]}" if string[1] and len(string[0]) > _LONGEST_PLAIN_KEY else string[0]


def fold_string_data(secret: dict[str, Any]) -> None:
    """Move a Secret's `stringData` into its `data`, for an apply.

    The server does the same, but records the applier as the owner of `stringData`, which is never stored.
    A key that a later apply leaves out would then stay.
    """
    strings, data = secret.get("stringData"), secret.get("data") or {}
    if not isinstance(strings, dict) or not isinstance(data, dict):
        return
    for key in [key for key, value in strings.items() if isinstance(value, str)]:
        secret["data"] = data
        data[key] = base64.b64encode(strings.pop(key).encode()).decode()
    if not strings:  # anything else is left for the server to refuse
        del secret["stringData"]


def guards(uid: str, version: str | None) -> dict[str, str]:
    return {name: value for name, value in (("uid", uid), ("resourceVersion", version)) if value}


def guarded(change: dict[str, Any] | list[Any], uid: str, version: str | None) -> object:
    """The patch, made to fail unless the object has this UID and, if one is given, this resourceVersion."""
    wanted = guards(uid, version)
    if isinstance(change, dict):
        return {**change, "metadata": {**change.get("metadata", {}), **wanted}} if wanted else change
    # A failed test is a bare 422, whereas a stale resourceVersion that is put in is a 409.
    operations = {"uid": "test", "resourceVersion": "replace"}
    return [
        {"op": operations[name], "path": f"/metadata/{name}", "value": wanted[name]} for name in wanted
    ] + change


_PAGE_SIZE = 500
_RECENT_DISCOVERY = 10.0  # seconds for which a reading is believed when a subresource gives 404


def _do_nothing() -> None:
    pass


@dataclass(eq=False, repr=False)
class ApiCall:
    channel: Channel
    discovery: Discovery
    namespace: str  # for what names none
    fence: Fence | None = None
    dry_run: bool = False
    strict: bool = True  # whether the server is to refuse unknown fields, rather than drop them
    field_manager: str | None = None  # for the writes that name none themselves
    written_metadata: Any = (
        None  # of the last write's reply, as JSON; it has the managedFields that Objects lack
    )

    async def resolve(self, spelling: ResourceName) -> Resource:
        return await self.discovery.resolve_through(self.channel, spelling)

    async def get(self, resource: Resource, name: str, namespace: str | None) -> Object:
        path = url_path(resource, self.namespace if namespace is None else namespace, name)
        return self.read(resource, await self.send("GET", resource, path))

    async def list(
        self, reader: ObjectReader, selection: Selection, keep: Callable[[Object], bool] = bool
    ) -> builtins.list[Object]:
        channel = self.channel

        async def read_namespace(namespace: str | None) -> builtins.list[Object]:
            objects: builtins.list[Object] = []

            def start() -> Take:
                objects.clear()
                return lambda item: objects.extend(filter(keep, [reader.read(item)]))

            path, query = url_path(reader.resource, namespace), selection.query()
            # The caller's timeout replaces the usual patience.
            patience = None if channel.deadline else ListerWatcher.idle_timeout
            lister = ListerWatcher(channel, path, query, reader.metadata_only, patience)
            await channel.with_retries(
                lambda: Pager(_PAGE_SIZE).read_all(lister, start),
                when=is_worth_repeating,
                tries=4,
            )
            return objects

        def is_worth_repeating(error: BaseException) -> bool:
            self._doubt_discovery(error)
            return isinstance(error, ApiError) and (error.status == 410 or retry_after(error) > 0)

        namespaces = (reader.resource.namespaced and selection.namespaces) or [None]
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
        unanswered: Callable[[], object] = _do_nothing
        if self.fence and method == "POST" and not body["metadata"].get("name"):
            namespace = body["metadata"].get("namespace") or self.namespace
            unanswered = partial(
                self.fence.may_have_created,
                self.channel.transport.host,
                resource,
                namespace if resource.namespaced else None,
            )
        try:
            reply = await self.send(method, resource, path, body, content_type, query, unanswered)
        except ApiError as error:
            await self._explain(error, resource, subresource, body)
            raise
        self.written_metadata = reply.get("metadata")
        try:
            written = self.read(resource, reply)
        except Unreachable:
            unanswered()
            raise
        self.wrote(Write(resource, written, sent=body))
        return written

    def wrote(self, write: Write) -> None:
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
        unanswered: Callable[[], object] = _do_nothing,
    ) -> Members:
        """`unanswered` is called when the server may have acted on the request, but we cannot tell."""
        text = None if body is None else encode(body, content_type)
        if self.dry_run and method != "GET":
            query = {**(query or {}), "dryRun": "All"}
        if method in ("POST", "PUT", "PATCH"):
            if self.strict:
                query = {**(query or {}), "fieldValidation": "Strict"}
            if self.field_manager:
                query = {"fieldManager": self.field_manager, **(query or {})}

        async def attempt() -> Members:
            request = Request(method, path, query, text, content_type)
            if self.fence is not None and method != "GET":
                self.fence.before_write(str(request))
                request.before_send = partial(self.fence.before_send, str(request))
            try:
                reply = await self.channel.fetch(request)
                try:
                    return rawjson.members(reply)
                except rawjson.Malformed as error:
                    raise self._bad_reply(resource, error) from None
            except BaseException as error:  # a cancelled task too
                refused = isinstance(error, ApiError) and error.status < 500
                if not refused and not isinstance(error, ConfigError | NotLeader):
                    unanswered()
                raise

        def was_turned_away(error: BaseException) -> bool:
            self._doubt_discovery(error)
            # After a 5xx, a write may have happened.
            return (
                isinstance(error, ApiError)
                and retry_after(error) > 0
                and (error.status == 429 or text is None)
            )

        return await self.channel.with_retries(attempt, when=was_turned_away, tries=5)

    def read(self, resource: Resource, fields: Members) -> Object:
        try:
            return ObjectReader(resource).read(fields)
        except rawjson.Malformed as error:
            raise self._bad_reply(resource, error) from None

    async def _explain(self, error: ApiError, resource: Resource, subresource: str | None, body: Any) -> None:
        if str(resource) == "secrets" and error.status in (400, 422, 500):
            rest_mapper.add(error, rest_mapper.on_secret(body))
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
                mapper = await self.discovery.refresh_through(self.channel)
            if resource in mapper.resources:
                served = mapper.subresources_of(resource)
                rest_mapper.add(
                    error, rest_mapper.on_subresource(resource, subresource, served, error.status)
                )

    def _doubt_discovery(self, error: BaseException) -> None:
        if isinstance(error, NotFound) and not error.details:  # it is the path that is unknown, not an object
            self.discovery.forget()

    def _bad_reply(self, resource: Resource, error: Exception) -> Unreachable:
        return Unreachable(
            f"the reply about {resource} is not a Kubernetes object: {error}. "
            f"Check what stands between here and {self.channel.transport.host}"
        )
