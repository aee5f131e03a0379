"""References: which of a controller's objects name an object of another kind."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from informer._model import checks
from informer._model.delta import Delta
from informer._model.names import object_key
from informer._model.object import Object
from informer._model.paths import compile_path
from informer._store.index import Index, IndexBy, values_in
from informer._store.indexer import Indexer

_ANY_NAMESPACE = "*"

_numbers = itertools.count(1)


class References:
    """An index on the controller's own informer, from the keys of what is named."""

    def __init__(self, controller: str, store: Indexer, by: IndexBy) -> None:
        self._names_in: Callable[[Object], Any]
        if callable(by):
            checks.plain_function("by", by)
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
        except ValueError:  # the controller has just stopped, and the index is gone
            return []

    def close(self) -> None:
        """The informer is shared, and may outlive the controller."""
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
