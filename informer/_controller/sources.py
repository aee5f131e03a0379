"""The sources of a controller's keys: its informer, and those of `owns`, `watches` and `references`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from informer._cache.index import Index, IndexBy, values_in
from informer._cache.indexer import Indexer
from informer._cache.shared_cache import AnyCache
from informer._model import validation
from informer._model.delta import Delta
from informer._model.object import Object
from informer._model.rawjson import compile_path
from informer._model.validation import object_key

_ANY_NAMESPACE = "*"

_numbers = itertools.count(1)


class References:
    """Finds the controller's objects that refer to a given object, for `Controller.references`.

    It adds an index to the controller's own informer. For each of the controller's objects, the index holds
    every key that the object's references could mean.
    """

    def __init__(self, controller: str, store: Indexer, by: IndexBy) -> None:
        self._names_in: Callable[[Object], Any]
        if callable(by):
            validation.plain_function("by", by)
            self._names_in = by
        else:
            compile_path(by)
            self._names_in = lambda obj: obj.at(by)
        self._store = store
        self._index = f"references {next(_numbers)} of the controller {controller}"
        store.add_index(Index(self._index, self._keys_named_by))

    def keys_of(self, delta: Delta) -> list[str]:
        named = delta.object
        keys = named.key, object_key(_ANY_NAMESPACE, named.name)
        try:
            return list({obj.key: None for key in keys for obj in self._store.by_index(self._index, key)})
        except ValueError:  # The controller has just stopped, and the index is gone.
            return []

    def close(self) -> None:
        """Remove the index, because the informer is shared and may outlive the controller."""
        self._store.remove_index(self._index)

    def _keys_named_by(self, obj: Object) -> Iterator[str]:
        found = self._names_in(obj)
        for name in found if isinstance(found, tuple) else values_in(found):
            if isinstance(name, str):
                yield name  # a key, or the name of something cluster-scoped
                if "/" not in name:
                    yield object_key(obj.namespace or _ANY_NAMESPACE, name)
            elif name is not None:
                raise TypeError(
                    f"references() needs names, or keys like 'namespace/name', not {type(name).__name__}"
                )


@dataclass(frozen=True)
class Source:
    """One informer, and the mapping from its deltas to the keys to reconcile."""

    cache: AnyCache
    keys_of: Callable[[Delta], Iterable[str]]
    predicate: Callable[[Delta], object] | None = None
    resync: float | None = None
    # Whether a new leader is also told of objects that left the cache with their namespace or their kind, and
    # may still exist. The leader can then remove the controller's finalizer from them.
    replay_leaves: bool = False
    close: Callable[[], None] = lambda: None  # called once the controller has stopped
    runs_user_code: bool = False  # True if `keys_of` calls the user's `to_keys`.
    is_own: bool = False  # True for the controller's own informer, in which each object maps to its own key.
