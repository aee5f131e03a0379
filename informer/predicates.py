"""Functions for `predicate=`, which choose the updates to deliver. Combine them with `&`, `|` and `~`.

A predicate only hides updates: adds, deletes, resyncs and the update that starts a deletion always pass.
"""

from __future__ import annotations

from collections.abc import Callable

from informer._model import rawjson, validation
from informer._model.delta import Delta
from informer._model.object import Object

__all__ = ["Predicate", "annotations_changed", "changed", "generation_changed", "labels_changed"]


class Predicate:
    """A test of a Delta, for the `predicate=` option.

    `&`, `|` and `~` combine a Predicate with other Predicates, or with plain functions. A predicate can hide
    only updates. It never hides a resync, or the update that starts a deletion.
    """

    def __init__(self, test: Callable[[Delta], object]) -> None:
        validation.plain_function("a predicate", test)
        self._test = test

    def __call__(self, delta: Delta) -> bool:
        return bool(self._test(delta))

    def __and__(self, other: Callable[[Delta], object]) -> Predicate:
        second = Predicate(other)
        return Predicate(lambda delta: self(delta) and second(delta))

    def __or__(self, other: Callable[[Delta], object]) -> Predicate:
        second = Predicate(other)
        return Predicate(lambda delta: self(delta) or second(delta))

    def __rand__(self, other: Callable[[Delta], object]) -> Predicate:
        return Predicate(other) & self

    def __ror__(self, other: Callable[[Delta], object]) -> Predicate:
        return Predicate(other) | self

    def __invert__(self) -> Predicate:
        return Predicate(lambda delta: not self(delta))

    def __bool__(self) -> bool:
        raise TypeError("combine predicates with &, | and ~: `and`, `or` and `not` would drop one silently")


def _differs(value_of: Callable[[Object], object]) -> Predicate:
    return Predicate(lambda delta: delta.old is None or value_of(delta.old) != value_of(delta.object))


def changed(path: rawjson.FieldPath) -> Predicate:
    """True when the field at `path`, as `Object.at` reads it, has changed."""
    rawjson.compile_path(path)  # Refuse a bad path now, and not at the first update.
    return _differs(lambda obj: obj.at(path))


generation_changed: Predicate = _differs(lambda obj: obj.generation) | (
    lambda delta: not delta.object.generation
)
"""True when `metadata.generation` has changed, and always for kinds that have no generation."""

labels_changed: Predicate = _differs(lambda obj: obj.labels)
"""True when a label has changed."""

annotations_changed: Predicate = _differs(lambda obj: obj.annotations)
"""True when an annotation has changed."""
