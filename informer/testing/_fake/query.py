"""Typed values from a request's query."""

from __future__ import annotations

from collections.abc import Mapping

from informer.testing._fake.status import Failure


def flag(query: Mapping[str, str], name: str) -> bool:
    return query.get(name, "false").lower() not in ("false", "0")


def integer(query: Mapping[str, str], name: str) -> int:
    try:
        return int(query.get(name) or 0)
    except ValueError:
        raise Failure(400, f'{name} must be an integer, not "{query[name]}"') from None


def requested_version(query: Mapping[str, str]) -> int:
    """The resourceVersion parameter; 0 if there is none."""
    text = query.get("resourceVersion") or "0"
    if not (text.isascii() and text.isdigit()):
        message = f'invalid resource version "{text}": it must be an unsigned integer'
        raise Failure(500, message, reason="") if flag(query, "watch") else Failure(400, message)
    return int(text)
