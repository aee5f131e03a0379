"""Checks on arguments that many calls share."""

from __future__ import annotations

import difflib
import inspect
import math
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any


def seconds(name: str, value: object, *, zero: bool = False) -> float:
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
    """Accept None, or a function that is not async: a coroutine would pass for a true result."""
    if value is not None and (not callable(value) or is_async(value)):
        raise TypeError(f"{name} must be a plain function, not {'async' if callable(value) else repr(value)}")


def callback_names(subclass: type, base: type, callbacks: Mapping[str, str]) -> None:
    """Refuse a method of `subclass` whose name is nearly that of a callback, and which nothing calls.

    `callbacks` maps each spelling to compare with, right or wrong, to the callback of `base` that it means.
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
    return name.lower().removesuffix("_async").replace("_", "")


def _may_call(function: Any, method: str) -> bool:
    """Whether `function` names that method, or may build its name, as in `getattr(self, f"on_{verb}")`."""
    code = function if isinstance(function, CodeType) else getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return False
    prefixes = tuple(each for each in code.co_consts if isinstance(each, str) and each)
    return (
        method in code.co_names
        or ("getattr" in code.co_names and method.startswith(prefixes))
        or any(_may_call(each, method) for each in code.co_consts if isinstance(each, CodeType))
    )
