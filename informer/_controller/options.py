"""What a Controller was given: its options, and the sources of its keys.

References: which of a controller's objects name an object of another kind.
"""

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
from informer._model.validation import check_finalizer, object_key
from informer._runtime.leadership import Leadership, Sharded, check_leadership

_ANY_NAMESPACE = "*"

_numbers = itertools.count(1)


class References:
    """An index on the controller's own informer, from the keys of what is named."""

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


@dataclass(frozen=True)
class ControllerOptions:
    workers: int
    leader: Leadership | Sharded | None
    finalizer: str | None
    restore_finalizer: bool
    reconcile_timeout: float | None
    debounce: float
    max_per_second: float | None

    def __post_init__(self) -> None:
        validation.count("workers", self.workers)
        check_leadership(self.leader)
        if self.finalizer is not None:
            check_finalizer(self.finalizer)
        validation.optional_seconds("reconcile_timeout", self.reconcile_timeout)
        validation.seconds("debounce", self.debounce, zero=True)
        rate = self.max_per_second
        if isinstance(rate, bool) or not isinstance(rate, int | float | None):
            raise TypeError(f"max_per_second is a number, or None for no limit, not {type(rate).__name__}")
        if rate is not None and not rate > 0:
            raise ValueError(f"max_per_second must be above 0, or None for no limit, not {rate}")

    @property
    def interval(self) -> float:
        """The least time between the starts of two reconciles."""
        return 1 / self.max_per_second if self.max_per_second else 0


@dataclass(frozen=True)
class Source:
    cache: AnyCache
    keys_of: Callable[[Delta], Iterable[str]]
    predicate: Callable[[Delta], object] | None = None
    resync: float | None = None
    replay_leaves: bool = False
    close: Callable[[], None] = lambda: None  # called once the controller has stopped
    is_own: bool = False  # each object maps to its own key
