"""Failures, in the shape of the Status that the real server sends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from informer.testing._fake.documents import Document
from informer.testing._fake.kinds import Kind

REASONS = {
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
    """Ends a request with a Status."""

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
        if reason := REASONS.get(code) if reason is None else reason:
            self.status["reason"] = reason
        if details is not None:
            self.status["details"] = details


class NoSuchPath(Exception):
    """Ends a request with the plain-text 404 of a path that nothing serves."""


class StatusCause(NamedTuple):
    """One reason why an object is invalid."""

    reason: str
    field: str
    message: str


def required(field: str, why: str = "") -> StatusCause:
    return StatusCause("FieldValueRequired", field, f"Required value: {why}" if why else "Required value")


def bad_value(field: str, why: str) -> StatusCause:
    # Unlike the real server's, the message leaves the value out: it might be a Secret's.
    return StatusCause("FieldValueInvalid", field, f"Invalid value: {why}")


def not_allowed(field: str, why: str) -> StatusCause:
    return StatusCause("FieldValueForbidden", field, f"Forbidden: {why}")


def too_long(field: str, limit: int) -> StatusCause:
    return StatusCause("FieldValueTooLong", field, f"Too long: may not be more than {limit} bytes")


def not_one_of(field: str, choices: Sequence[object]) -> StatusCause:
    listed = ", ".join(f'"{choice}"' for choice in choices)
    return StatusCause("FieldValueNotSupported", field, f"Unsupported value: supported values: {listed}")


def about(name: str, group: str, kind: str) -> Document:
    """The details that say which object a Status is about."""
    return {key: value for key, value in (("name", name), ("group", group), ("kind", kind)) if value}


def invalid(group: str, kind: str, name: str, causes: Sequence[StatusCause]) -> Failure:
    problems = ", ".join(f"{cause.field}: {cause.message}" for cause in causes)
    subject = f"{kind}.{group}" if group else kind
    return Failure(
        422,
        f'{subject} "{name}" is invalid: ' + (f"[{problems}]" if len(causes) > 1 else problems),
        details={**about(name, group, kind), "causes": [cause._asdict() for cause in causes]},
    )


def invalid_options(options: str, *causes: StatusCause) -> Failure:
    return invalid("meta.k8s.io", options, "", causes)


def not_found(kind: Kind, name: str) -> Failure:
    return Failure(404, f'{kind.name} "{name}" not found', details=about(name, kind.group, kind.plural))


def already_exists(kind: Kind, name: str, *, deleting: bool) -> Failure:
    message = ("object is being deleted: " if deleting else "") + f'{kind.name} "{name}" already exists'
    return Failure(409, message, reason="AlreadyExists", details=about(name, kind.group, kind.plural))


def conflict(kind: Kind, name: str, why: str) -> Failure:
    message = f'Operation cannot be fulfilled on {kind.name} "{name}": {why}'
    return Failure(409, message, details=about(name, kind.group, kind.plural))


def forbidden(kind: Kind, name: str, why: str, *causes: StatusCause) -> Failure:
    details = about(name, kind.group, kind.plural)
    if causes:
        details["causes"] = [cause._asdict() for cause in causes]
    subject = f'{kind.name} "{name}"' if name else kind.name
    return Failure(403, f"{subject} is forbidden: {why}", details=details)


def cannot_imitate(what: str, remedy: str = "") -> Failure:
    """The answer to whatever the real server would do and the fake would get wrong."""
    advice = f"{remedy}, or use" if remedy else "Use"
    return Failure(
        501, f"FakeCluster cannot imitate {what}. {advice} the real_cluster fixture (ControlPlane)."
    )
