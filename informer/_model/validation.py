"""Checks on names and arguments, and the comparison of resourceVersions.

Each check raises a ValueError or a TypeError that says how to put the argument right.
"""

from __future__ import annotations

import difflib
import inspect
import math
import re
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any
from urllib.parse import quote

_NAME_PART = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_SUBDOMAIN_PART = re.compile(r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?")


# Kubernetes' rules for names


def is_label_value(text: str) -> bool:
    return text == "" or _NAME_PART.fullmatch(text) is not None


def is_subdomain(text: str) -> bool:
    return len(text) <= 253 and all(_SUBDOMAIN_PART.fullmatch(part) for part in text.split("."))


def is_qualified_name(text: str) -> bool:
    """Whether `text` can be a label key, an annotation key or a finalizer."""
    prefix, slash, name = text.rpartition("/")
    return _NAME_PART.fullmatch(name) is not None and (not slash or is_subdomain(prefix))


def cluster_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a cluster's name is a string such as 'europe', not {type(name).__name__}")
    if not name or not name.isprintable():
        raise ValueError(f"a cluster's name is printable text such as 'europe', not {name!r}")


def check_namespace(namespace: object) -> str:
    if not isinstance(namespace, str):
        raise TypeError(f"a namespace is a string, not {type(namespace).__name__}")
    if len(namespace) > 63 or not _SUBDOMAIN_PART.fullmatch(namespace):
        raise ValueError(
            f"{namespace!r} is not the name of a namespace: use up to 63 lower-case letters, digits and '-'"
        )
    return namespace


def check_finalizer(name: object) -> str:
    if not isinstance(name, str) or not is_qualified_name(name):
        raise ValueError(f"{name!r} is not a finalizer's name: write it like 'example.com/cleanup'")
    return name


def path_segment(text: object, what: str) -> str:
    """Quote `text` as one segment of a URL path. Refuse text that could lead to a different path."""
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


# The order of resourceVersions


def version_order(version: str) -> tuple[int, str]:
    """Return a sort key that puts resourceVersions in numeric order, without converting them to ints."""
    return len(version), version


def is_at_least(version: str | None, other: str) -> bool:
    """Whether the resourceVersion `version` is the same as `other`, or later.

    Versions that are not numbers have no order, so they are only tested for being equal.
    """
    if version is None:
        return False
    if version.isdecimal() and other.isdecimal():
        return version_order(version) >= version_order(other)
    return version == other


def is_before(version: str, other: str) -> bool:
    """Whether the resourceVersion `version` is known to be earlier than `other`."""
    return version != other and is_at_least(other, version)


# Arguments


def seconds(name: str, value: object, *, zero: bool = False) -> float:
    """Check that the argument `name` is a finite, positive duration. With `zero`, 0 is allowed too."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is a number of seconds, not {type(value).__name__}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'above 0'} and finite, not {value}")
    return value


def optional_seconds(name: str, value: object, *, zero: bool = False) -> float | None:
    return None if value is None else seconds(name, value, zero=zero)


def count(name: str, value: object, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is a whole number, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def plain_function(name: str, value: object) -> None:
    """Check that the argument `name` is None, or a function that is not async.

    Calling an async function only returns a coroutine, which the library would take for a true result.
    """
    if value is not None and (not callable(value) or is_async(value)):
        raise TypeError(f"{name} must be a plain function, not {'async' if callable(value) else repr(value)}")


def callback_names(subclass: type, base: type, callbacks: Mapping[str, str]) -> None:
    """Raise TypeError if a method of `subclass` looks like a misspelled callback of `base`.

    A method is accepted if the real callback is overridden too, or if another method may call it.
    `callbacks` maps method names, both right ones and common wrong ones, to the callbacks that they mean.
    """
    meanings = {_bare(spelling): callback for spelling, callback in callbacks.items()}
    members = [
        (name, member)
        for each in subclass.__mro__
        if each not in base.__mro__
        for name, member in vars(each).items()
        if inspect.isroutine(member)
    ]
    for name, _ in members:
        if name.startswith("_") or hasattr(base, name):
            continue
        for spelling in difflib.get_close_matches(_bare(name), meanings, n=1, cutoff=0.82):
            callback = meanings[spelling]
            is_overridden = getattr(subclass, callback) is not getattr(base, callback)
            if not is_overridden and not any(_may_call(member, name) for _, member in members):
                raise TypeError(
                    f"{subclass.__name__}.{name} would never be called: its spelling is {callback}. If it is "
                    "not meant as that callback, begin its name with an underscore"
                )


def _bare(name: str) -> str:
    """Drop case, underscores and the suffix "_async" from a method's name, so that names can be compared."""
    return name.lower().removesuffix("_async").replace("_", "")


def _may_call(function: Any, method: str) -> bool:
    """Whether the code of `function` mentions `method`, or may build its name for a `getattr`.

    An example of building the name is `getattr(self, f"on_{verb}")`.
    """
    code = function if isinstance(function, CodeType) else getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return False
    prefixes = tuple(each for each in code.co_consts if isinstance(each, str) and each)
    return (
        method in code.co_names
        or ("getattr" in code.co_names and method.startswith(prefixes))
        or any(_may_call(each, method) for each in code.co_consts if isinstance(each, CodeType))
    )
