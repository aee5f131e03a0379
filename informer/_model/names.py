"""Kubernetes's rules for names, and the order of resourceVersions."""

from __future__ import annotations

import re
from urllib.parse import quote

_NAME_PART = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_SUBDOMAIN_PART = re.compile(r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?")


def is_label_value(text: str) -> bool:
    return text == "" or _NAME_PART.fullmatch(text) is not None


def is_subdomain(text: str) -> bool:
    return len(text) <= 253 and all(_SUBDOMAIN_PART.fullmatch(part) for part in text.split("."))


def is_qualified_name(text: str) -> bool:
    """Whether `text` can be a label key, an annotation key or a finalizer."""
    prefix, slash, name = text.rpartition("/")
    return _NAME_PART.fullmatch(name) is not None and (not slash or is_subdomain(prefix))


def check_namespace(namespace: object) -> str:
    if not isinstance(namespace, str):
        raise TypeError(f"a namespace is a string, not {type(namespace).__name__}")
    if len(namespace) > 63 or not _SUBDOMAIN_PART.fullmatch(namespace):
        raise ValueError(
            f"{namespace!r} is not the name of a namespace: use up to 63 lower-case letters, digits and '-'"
        )
    return namespace


def path_segment(text: object, what: str) -> str:
    """`text` as one segment of a URL path, from which it cannot escape."""
    if not isinstance(text, str):
        raise TypeError(f"a {what} is a string, not {type(text).__name__}")
    if text in ("", ".", "..") or "/" in text or "%" in text:
        raise ValueError(f"{text!r} cannot be a {what}: it may not be empty, '.' or '..', or hold '/' or '%'")
    return quote(text, safe=":")


def object_key(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name


def split_api_version(api_version: str) -> tuple[str, str]:
    group, _, version = api_version.rpartition("/")
    return group, version


def version_order(version: str) -> tuple[int, str]:
    """A key that sorts resourceVersions as the numbers that they are."""
    return len(version), version


def is_at_least(version: str | None, other: str) -> bool:
    """Whether one resourceVersion is `other` or later. Those that are not numbers have no order."""
    if version is None:
        return False
    if version.isdecimal() and other.isdecimal():
        return version_order(version) >= version_order(other)
    return version == other


def is_before(version: str, other: str) -> bool:
    """Whether one resourceVersion is known to be earlier than `other`."""
    return version != other and is_at_least(other, version)
