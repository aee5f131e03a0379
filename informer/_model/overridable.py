"""A property for a name that a user's subclass may have taken first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

Value = TypeVar("Value")


class overridable(Generic[Value]):
    """A read-only property, but for a subclass that was using the name before the library did.

    Unlike `property`, it gives way to an attribute that is assigned on the instance.
    """

    def __init__(self, fget: Callable[[Any], Value]) -> None:
        self.fget = fget
        self.__doc__ = fget.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> Value: ...
    def __get__(self, instance: object, owner: type) -> Value | Self:
        return self if instance is None else self.fget(instance)
