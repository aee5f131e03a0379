"""`where` and `predicate`: what one subscription sees of the cache's deltas."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import reduce
from itertools import groupby

from informer._cache.delta_queue import MergedSteps, merge
from informer._cache.index import attempt
from informer._cache.indexer import Identity
from informer._client.decoder import as_if_transform_failed, transform_failed
from informer._model.delta import ADDED, DELETED, MODIFIED, Cause, Delta
from informer._model.object import Object
from informer._runtime.log import log_user_error


class Filter:
    """Applies one subscription's `where` and `predicate` to its deltas.

    It remembers which objects match `where`. An update that makes an object start or stop matching is
    delivered as an add or a delete.
    """

    def __init__(
        self,
        identity: Identity,
        where: Callable[[Object], object] | None,
        predicate: Callable[[Delta], object] | None,
    ) -> None:
        self._identity = identity
        self._where = where
        self._predicate = predicate
        self._matching: set[Hashable] = set()

    def apply(self, delta: Delta) -> Delta | None:
        seen = delta if self._where is None else self._through_where(self._where, delta)
        if seen is None or self._predicate is None or not _may_be_hidden(seen):
            return seen
        return seen if _ask(self._predicate, seen, "predicate", seen.object, otherwise=True) else None

    def merge_between_turning_points(self, steps: MergedSteps) -> list[Delta]:
        """Merge each run of steps for which `where` gives the same answer into one delta."""
        where = self._where
        assert where is not None

        def answer(step: Delta) -> tuple[bool | None, bool]:
            return _answer(where, step.object), transform_failed(step.object)

        return [reduce(merge, alike) for _, alike in groupby(steps.deltas, answer)]

    def _through_where(self, where: Callable[[Object], object], delta: Delta) -> Delta | None:
        obj = delta.object
        key = self._identity(obj)
        matched = key in self._matching
        if delta.type is DELETED:
            self._matching.discard(key)
            # The delete happened before this replica began to lead, so the object is not in _matching.
            if delta.cause is Cause.REPLAY:
                matched = _ask(where, obj, "where", obj, otherwise=False)
            return delta if matched else None
        if transform_failed(obj) and _is_misled(where, delta.old, matched):
            matches = matched
        else:
            matches = _ask(where, obj, "where", obj, otherwise=matched)
        if matches:
            self._matching.add(key)
            return delta if matched or delta.type is ADDED else Delta(ADDED, obj, None, Cause.FILTER)
        self._matching.discard(key)
        return Delta(DELETED, obj, None, Cause.FILTER) if matched else None


def _answer(where: Callable[[Object], object], obj: Object) -> bool | None:
    return attempt(lambda each: bool(where(each)), obj)


def _is_misled(where: Callable[[Object], object], old: Object | None, matched: bool) -> bool:
    """Whether `where` depends on fields that an object loses when its transform fails.

    That is so if `where` changes its answer about `old`, the object's previous state, once those fields are
    taken away. The caller then keeps the earlier answer, `matched`, so that a failed transform does not look
    like a delete.
    """
    return old is not None and _answer(where, as_if_transform_failed(old)) is (not matched)


def _may_be_hidden(delta: Delta) -> bool:
    """Whether a predicate may hide this delta.

    A predicate may hide only an update, and never a resync or the update that sets deletionTimestamp.
    """
    starts_deletion = delta.object.deleting and not (delta.old is not None and delta.old.deleting)
    return delta.type is MODIFIED and delta.cause is not Cause.RESYNC and not starts_deletion


def _ask(test: Callable[..., object], argument: object, name: str, obj: Object, *, otherwise: bool) -> bool:
    """Call the user's `test`. If that raises, log the error and return `otherwise`."""
    try:
        return bool(test(argument))
    except BaseException:
        log_user_error(f"{name} failed", kind=obj.kind, key=obj.key, cluster=obj.cluster)
        return otherwise
