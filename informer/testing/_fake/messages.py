"""Requests and replies, apart from how they travel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote

from informer.testing._fake.bodies import from_json, from_yaml
from informer.testing._fake.documents import Document
from informer.testing._fake.query import flag
from informer.testing._fake.status import Failure, cannot_imitate
from informer.testing._fake.watch import Watch

_WRITE_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch"}


class ApiRequest:
    """A request, with its path taken apart. `resource` is None where the path names none."""

    def __init__(
        self, method: str, target: str, *, accept: str, content_type: str, user_agent: str, body: bytes
    ) -> None:
        path, _, query = target.partition("?")
        self.method = method
        self.path = unquote(path)
        self.query = dict(reversed(parse_qsl(query, keep_blank_values=True)))  # the first of a name counts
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
            return "get" if self.name else "watch" if flag(self.query, "watch") else "list"
        if self.method == "DELETE":
            return "delete" if self.name else "deletecollection"
        return _WRITE_VERBS.get(self.method, self.method.lower())

    def decoded(self) -> Any:
        return from_yaml(self.body) if self.content_type.endswith("yaml") else from_json(self.body)

    def document(self) -> Document:
        """The body of a request that is no patch."""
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
        """Pick the first acceptable form that the fake can produce."""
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
    body: Document | bytes | Watch = field(repr=False)
    content_type: str = "application/json"
    headers: tuple[tuple[str, str], ...] = ()
