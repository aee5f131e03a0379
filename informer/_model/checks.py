"""Checks on arguments that many calls share."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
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
