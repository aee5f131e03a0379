"""How the layers above get at what stands behind a public class.

A public class is a thin front: it has only the manual's names, and keeps the object that does the work in
`_inner_`, a name that no user's subclass is likely to take.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeVar, overload

Inner = TypeVar("Inner", covariant=True)
Value = TypeVar("Value")


class Front(Protocol[Inner]):
    @property
    def _inner_(self) -> Inner: ...


def inner(front: Front[Inner]) -> Inner:
    return front._inner_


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
