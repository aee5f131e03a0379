"""How the layers above get at what stands behind a public class.

A public class is a thin front: it has only the manual's names, and keeps the object that does the work in
`_inner_`, a name that no user's subclass is likely to take.
"""

from __future__ import annotations

from typing import Protocol, TypeVar

from informer._model.overridable import overridable as overridable

Inner = TypeVar("Inner", covariant=True)


class Front(Protocol[Inner]):
    @property
    def _inner_(self) -> Inner: ...


def inner(front: Front[Inner]) -> Inner:
    return front._inner_
