"""What travels between a client and the fake: requests, replies, and the Status of a failure.

Bodies are parsed as Go parses them. No failure quotes a value from a body, which may be a Secret.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec
import yaml

from informer.testing._common import GoLoader
from informer.testing._fake.kinds import Document, Kind

_WRITE_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch"}


class ApiRequest:
    """A request with its path taken apart. `resource` is None if the path names none, as in discovery."""

    def __init__(
        self, method: str, target: str, *, accept: str, content_type: str, user_agent: str, body: bytes
    ) -> None:
        path, _, query = target.partition("?")
        self.method = method
        self.path = unquote(path)
        # If a parameter is repeated, its first value counts.
        self.query = dict(reversed(parse_qsl(query, keep_blank_values=True)))
        self.accept = accept
        self.content_type = content_type.partition(";")[0].strip().lower()
        self.body = body
        # A write that names no field manager is recorded under the name of the client's program.
        self.field_manager = self.query.get("fieldManager") or user_agent.partition("/")[0][:128] or "unknown"

        parts = self.path.strip("/").split("/")
        end = {"api": 2, "apis": 3}.get(parts[0], len(parts))
        self.api_version, rest = "/".join(parts[1:end]), parts[end:]
        self.namespace: str | None = None
        if len(rest) > 2 and rest[0] == "namespaces" and rest[2] not in ("status", "finalize"):
            self.namespace, rest = rest[1], rest[2:]
        self.resource = rest[0] if rest else None
        self.name = rest[1] if len(rest) > 1 else ""
        self.subresource = "/".join(rest[2:])

    @property
    def verb(self) -> str:
        if self.resource is None:
            return self.method.lower()
        if self.method == "GET":
            return "get" if self.name else "watch" if query_flag(self.query, "watch") else "list"
        if self.method == "DELETE":
            return "delete" if self.name else "deletecollection"
        return _WRITE_VERBS.get(self.method, self.method.lower())

    def decoded(self) -> Any:
        return from_yaml(self.body) if self.content_type.endswith("yaml") else from_json(self.body)

    def document(self) -> Document:
        """Parse the body of a request other than a patch. The body must be an object."""
        if "protobuf" in self.content_type:
            raise cannot_imitate("protobuf bodies", "Send JSON, as `kubectl create -f` does")
        if self.content_type not in ("", "application/json", "application/yaml"):
            raise Failure(
                415, f"a body must be application/json or application/yaml, not {self.content_type}"
            )
        body = self.decoded()
        if not isinstance(body, dict):
            raise Failure(400, "the body must be an object")
        return body

    def wants_metadata_only(self) -> bool:
        """Whether the first servable type in the Accept header is PartialObjectMetadata.

        Raises a Failure if the fake can serve none of the accepted types.
        """
        partial = "PartialObjectMetadata" + ("List" if self.verb in ("list", "deletecollection") else "")
        for option in (self.accept or "*/*").replace(" ", "").split(","):
            media_type, *parameters = option.split(";")
            form = next((parameter[3:] for parameter in parameters if parameter.startswith("as=")), None)
            if media_type in ("application/json", "application/*", "*/*") and form in (None, partial):
                return form == partial
        if any(word in self.accept for word in ("protobuf", "yaml", "as=Table")):
            raise cannot_imitate(f"replies of type {self.accept}", "Accept application/json")
        message = f"only application/json is served, plain or as={partial}"
        raise Failure(406, message, details=None if "as=" in self.accept else {})


@dataclass(frozen=True)
class ApiReply:
    code: int
    body: object = field(repr=False)  # A Document to encode as JSON, bytes to send as they are, or a Watch.
    content_type: str = "application/json"
    headers: tuple[tuple[str, str], ...] = ()


# Query parameters


def query_flag(query: Mapping[str, str], name: str) -> bool:
    return query.get(name, "false").lower() not in ("false", "0")


def query_integer(query: Mapping[str, str], name: str) -> int:
    try:
        return int(query.get(name) or 0)
    except ValueError:
        raise Failure(400, f'{name} must be an integer, not "{query[name]}"') from None


def requested_version(query: Mapping[str, str]) -> int:
    """Return the resourceVersion parameter as a number, or 0 if there is none."""
    text = query.get("resourceVersion") or "0"
    if not (text.isascii() and text.isdigit()):
        message = f'invalid resource version "{text}": it must be an unsigned integer'
        raise Failure(500, message, reason="") if query_flag(query, "watch") else Failure(400, message)
    return int(text)


# Bodies


def from_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError as error:
        why = str(error)
    try:
        # Go accepts bytes that are not UTF-8, and halves of surrogate pairs. It replaces each with U+FFFD.
        text = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
        return msgspec.json.decode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except ValueError:
        raise Failure(400, f"the body is not valid JSON: {why}") from None


def from_yaml(body: bytes) -> Any:
    """Parse the first YAML document of a body.

    A JSON body is read as YAML too, as on the real server. So some characters that JSON allows are changed or
    refused.
    """
    try:
        if b"\\/" in body:
            # Go refuses an escaped slash in a double-quoted string, but PyYAML accepts it. PyYAML does
            # refuse an escaped "q". So parse a copy with "q" in the slash's place, to fail where Go would.
            next(yaml.load_all(body.replace(b"\\/", b"\\q"), GoLoader), None)
        document = next(yaml.load_all(body, GoLoader), None)
        return msgspec.json.decode(json.dumps(document, ensure_ascii=False))
    except (yaml.YAMLError, TypeError, ValueError):
        # The parser's own message would quote the body, which may be a Secret.
        raise Failure(400, "the body is not valid YAML, which is how even JSON is read in an apply") from None


# Failures

_REASONS = {
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    406: "NotAcceptable",
    409: "Conflict",
    410: "Expired",
    413: "RequestEntityTooLarge",
    415: "UnsupportedMediaType",
    422: "Invalid",
    429: "TooManyRequests",
    500: "InternalError",
    501: "NotImplemented",
    503: "ServiceUnavailable",
    504: "Timeout",
}


class Failure(Exception):
    """Raised to end a request. `status` is the Status object that the client receives.

    `reason` defaults to the usual reason for the code. The empty string leaves the reason out.
    """

    def __init__(
        self,
        code: int,
        message: str,
        *,
        reason: str | None = None,
        details: Document | None = None,
        metadata: Document | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status: Document = {
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": metadata or {},
            "status": "Failure",
            "message": message,
            "code": code,
        }
        if reason := _REASONS.get(code) if reason is None else reason:
            self.status["reason"] = reason
        if details is not None:
            self.status["details"] = details


class NoSuchPath(Exception):
    """Raised to answer with the plain-text 404 that the real server gives for an unknown path."""


class StatusCause(NamedTuple):
    """One reason why an object is invalid."""

    reason: str
    field: str
    message: str


def required(field: str, why: str = "") -> StatusCause:
    return StatusCause("FieldValueRequired", field, f"Required value: {why}" if why else "Required value")


def bad_value(field: str, why: str) -> StatusCause:
    # The real server quotes the value. The fake does not, because it might be Secret data.
    return StatusCause("FieldValueInvalid", field, f"Invalid value: {why}")


def not_allowed(field: str, why: str) -> StatusCause:
    return StatusCause("FieldValueForbidden", field, f"Forbidden: {why}")


def too_long(field: str, limit: int) -> StatusCause:
    return StatusCause("FieldValueTooLong", field, f"Too long: may not be more than {limit} bytes")


def not_one_of(field: str, choices: Sequence[object]) -> StatusCause:
    listed = ", ".join(f'"{choice}"' for choice in choices)
    return StatusCause("FieldValueNotSupported", field, f"Unsupported value: supported values: {listed}")


def status_details(name: str, group: str, kind: str) -> Document:
    """Build the `details` of a Status, which name the object. Empty values are left out."""
    return {key: value for key, value in (("name", name), ("group", group), ("kind", kind)) if value}


def invalid(group: str, kind: str, name: str, causes: Sequence[StatusCause]) -> Failure:
    problems = ", ".join(f"{cause.field}: {cause.message}" for cause in causes)
    subject = f"{kind}.{group}" if group else kind
    return Failure(
        422,
        f'{subject} "{name}" is invalid: ' + (f"[{problems}]" if len(causes) > 1 else problems),
        details={**status_details(name, group, kind), "causes": [cause._asdict() for cause in causes]},
    )


def invalid_options(options: str, *causes: StatusCause) -> Failure:
    return invalid("meta.k8s.io", options, "", causes)


def not_found(kind: Kind, name: str) -> Failure:
    return Failure(
        404, f'{kind.name} "{name}" not found', details=status_details(name, kind.group, kind.plural)
    )


def already_exists(kind: Kind, name: str, *, deleting: bool) -> Failure:
    message = ("object is being deleted: " if deleting else "") + f'{kind.name} "{name}" already exists'
    return Failure(
        409, message, reason="AlreadyExists", details=status_details(name, kind.group, kind.plural)
    )


def conflict(kind: Kind, name: str, why: str) -> Failure:
    message = f'Operation cannot be fulfilled on {kind.name} "{name}": {why}'
    return Failure(409, message, details=status_details(name, kind.group, kind.plural))


def forbidden(kind: Kind, name: str, why: str, *causes: StatusCause) -> Failure:
    details = status_details(name, kind.group, kind.plural)
    if causes:
        details["causes"] = [cause._asdict() for cause in causes]
    subject = f'{kind.name} "{name}"' if name else kind.name
    return Failure(403, f"{subject} is forbidden: {why}", details=details)


def cannot_imitate(what: str, remedy: str = "") -> Failure:
    """Build the 501 for a request that the real server handles and the fake would get wrong."""
    advice = f"{remedy}, or use" if remedy else "Use"
    return Failure(
        501, f"FakeCluster cannot imitate {what}. {advice} the real_cluster fixture (ControlPlane)."
    )
