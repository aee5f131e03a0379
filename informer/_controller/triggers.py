"""Triggers: turns deltas into queued keys, and tells others' changes from the echoes of a key's own writes.

Only somebody else's change is fresh work, and only that cuts a failure's backoff short. An echo can arrive
before the reply to its write, so what arrives during a reconcile is judged when that ends.

_lock guards the other fields. The queue's lock is taken under it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

from informer._controller.key_queue import KeyQueue, Lane
from informer._controller.work import Work
from informer._model.delta import DELETED, Cause, Delta
from informer._model.object import Object, ends_deletion
from informer._model.write import Write
from informer._runtime import fork

# Past these bounds an echo passes for somebody else's change, which costs one early reconcile.
_MOST_DURING_A_RECONCILE = 1000
_MOST_OF_A_FAILING_KEY = 64
_MOST_OF_THE_REST = 4096


class Triggers:
    def __init__(self, queue: KeyQueue[str]) -> None:
        self._queue = queue
        self._lock = fork.lock()
        self._arrived: dict[str, list[Delta]] = {}  # for each key that is being reconciled
        self._failing: dict[str, dict[Hashable, Write]] = {}  # the latest writes of each key in backoff
        self._succeeded: OrderedDict[int, None] = OrderedDict()  # hashes, so that no body is kept

    def on_delta(self, key: str, delta: Delta) -> None:
        with self._lock:
            arrived = self._arrived.get(key)
            if arrived is not None and len(arrived) < _MOST_DURING_A_RECONCILE:
                arrived.append(delta)
            else:
                self._judge(key, delta)

    def begin(self, key: str) -> None:
        with self._lock:
            self._arrived[key] = []

    def end(self, work: Work, *, failed: bool) -> None:
        key = work.key
        own = {
            _mark(each.object, each.gone or ends_deletion(each.object)): each
            for each in (*work.writes, *work.any_writes)
        }
        with self._lock:
            earlier = self._failing.pop(key, None) or {}
            if failed:
                self._failing[key] = dict(list(earlier.items())[-_MOST_OF_A_FAILING_KEY:]) | own
            elif own or earlier:
                self._succeeded.update(dict.fromkeys(hash((key, mark)) for mark in (*earlier, *own)))
                while len(self._succeeded) > _MOST_OF_THE_REST:
                    self._succeeded.popitem(last=False)
            for delta in self._arrived.pop(key):
                self._judge(key, delta)

    def _judge(self, key: str, delta: Delta) -> None:
        own_writes = self._failing.get(key)
        if delta.cause is Cause.REPLAY:
            self._queue.add(key, Lane.BACKGROUND)
        elif delta.cause is Cause.RESYNC:
            if own_writes is None:
                self._queue.add(key, Lane.BACKGROUND)
        elif delta.cause is not Cause.WATCH:  # after a relist, one delta may stand for several writes
            self._queue.add(key, Lane.FRESH)
        elif (write := (own_writes or {}).get(mark := _mark(delta.object, delta.type is DELETED))) is None:
            self._queue.add(key, Lane.AGAIN if hash((key, mark)) in self._succeeded else Lane.FRESH)
        elif _changed_nothing(write, delta.old):
            self._queue.add(key, Lane.FRESH)


def _mark(obj: Object, gone: bool) -> Hashable:
    """What a write and its echo have in common. A delete's reply need not have the final resourceVersion."""
    return obj.uid, None if gone else obj.resource_version


def _changed_nothing(write: Write, old: Object | None) -> bool:
    """The reply to a write that changes nothing has the version of the last change, whoever made that."""
    sent = write.sent
    if old is None or old.partial or not isinstance(sent, Mapping):
        return False
    if version := (sent.get("metadata") or {}).get("resourceVersion"):
        return bool(version == write.object.resource_version)
    return _holds(old.to_dict(), sent)


def _holds(have: Any, patch: Any) -> bool:
    if isinstance(patch, Mapping):
        return isinstance(have, dict) and all(_holds(have.get(name), value) for name, value in patch.items())
    return bool(have == patch)
