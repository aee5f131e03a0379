"""Fights: notices that a key makes the same change to one object over and over, since somebody undoes it.

It goes by the echoes of the key's writes, which show what each really changed. A write that changes nothing,
or sets a new value each time, is no round of a fight. In a fight, news of that object reaches the key later
and later, while news of anything else comes at once.

_lock guards _tallies, their contents and _sweep_at. No other lock is taken under it.
"""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from informer._client.client import Client
from informer._model import rawjson
from informer._model.delta import DELETED, Cause, Delta
from informer._model.errors import InformerError
from informer._model.object import Object, group_kind
from informer._model.ownership import controller_of
from informer._model.resource import Resource, url_path
from informer._model.write import Write, echo_mark
from informer._runtime import clock, fork
from informer._runtime.cancellation import Cancelled
from informer._runtime.fronts import inner
from informer._runtime.log import log
from informer._runtime.threads import OnDemandThreads

Path: TypeAlias = tuple[str | int, ...]
Change: TypeAlias = tuple[Path, int]  # a field, and the hash of its new value, which may be Secret data

_ROUNDS = 10  # so many make a fight
_GAP = 2.0  # seconds; rounds that are further apart are no hot loop
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 60.0
_UNEXAMINED = 2  # most objects are written once or twice, and comparing states costs more than counting
_MOST_TALLIES, _MOST_AWAITED = 4096, 8
_NOT_CONTENT = ("apiVersion", "kind", "metadata")
_BOOKKEEPING = {("metadata", name) for name in ("resourceVersion", "generation", "managedFields")}

_all_lock = fork.lock()  # guards _all
_all: weakref.WeakSet[Fights] = weakref.WeakSet()


@dataclass
class _Tally:
    """Of one key's writes to one object."""

    resource: Resource
    expires: float = math.inf
    writes: int = 0
    awaited: dict[Hashable, Write] = field(default_factory=dict)  # by their echoes' marks
    contested: set[Change] = field(default_factory=set)  # what every round so far has changed
    rounds: int = 0
    hold_until: float = 0.0
    reported: bool = False

    @property
    def delay(self) -> float:
        past = self.rounds - _ROUNDS
        return 0.0 if past < 0 else min(_FIRST_DELAY * 2.0 ** min(past, 32), _LONGEST_DELAY)


class Fights:
    def __init__(self, controller: str, client: Client, debounce: float, wake: Callable[[], object]) -> None:
        """`wake` asks for a call of `sweep`."""
        self._wake, self._sweep_at = wake, math.inf
        self.controller = controller
        self._client = client
        self._gap = _GAP + 2 * debounce
        self._threads = OnDemandThreads("fights", 1)
        self._lock = fork.lock()
        self._tallies: OrderedDict[tuple[str, tuple[str, str], str], _Tally] = OrderedDict()
        with _all_lock:
            _all.add(self)

    def close(self) -> None:
        with _all_lock:
            _all.discard(self)

    def is_running(self) -> bool:
        return self._threads.is_running()

    def wrote(self, key: str, writes: Iterable[Write]) -> None:
        now = clock.now()
        with self._lock:
            for write in writes:
                place = key, group_kind(write.object), write.object.key
                tally = self._tallies.pop(place, None)
                if tally is None or tally.expires < now:
                    tally = _Tally(write.resource)
                self._tallies[place] = tally
                tally.writes += 1
                tally.expires = now + self._gap + 4 * tally.delay  # the other side may be backing off too
                if tally.writes > _UNEXAMINED:
                    tally.awaited = dict(list(tally.awaited.items())[-_MOST_AWAITED:]) | {write.mark: write}
                    if tally.expires < self._sweep_at:
                        self._sweep_at = tally.expires
                        self._wake()
            while self._tallies and (
                len(self._tallies) > _MOST_TALLIES or next(iter(self._tallies.values())).expires < now
            ):
                self._tallies.popitem(last=False)

    def sweep(self) -> float:
        """Drop the writes whose echoes never came, which may hold Secret data. Returns when to call again."""
        with self._lock:
            if (now := clock.now()) >= self._sweep_at:
                self._tallies = OrderedDict(each for each in self._tallies.items() if each[1].expires > now)
                due = [tally.expires for tally in self._tallies.values() if tally.awaited]
                self._sweep_at = max(min(due, default=math.inf), now + _GAP)
            return self._sweep_at

    def hold_until(self, key: str, delta: Delta, *, is_own: bool) -> float:
        """The moment before which `delta` must not bring `key` on. `is_own`: it is about the key's object."""
        obj = delta.object
        if not self._tallies or delta.cause is not Cause.WATCH:
            return 0.0
        with self._lock:
            if (tally := self._tallies.get((key, group_kind(obj), obj.key))) is None:
                return 0.0
            if (write := tally.awaited.pop(echo_mark(obj, delta.type is DELETED), None)) is not None:
                _count_round(tally, _changes_by(write, delta))
            if tally.rounds < _ROUNDS or clock.now() > tally.expires:
                return 0.0
            paths = {path for path, _ in tally.contested}
            undoes = write is None and (obj.partial or _touches(delta, paths))
            if is_own and write is None and (not undoes or obj.deleting or delta.type is DELETED):
                return 0.0  # it may be the very change that ends the fight
            must_report, tally.reported = undoes and not tally.reported, tally.reported or undoes
            moment = tally.hold_until
        if must_report:
            self._threads.submit(lambda: self._report(key, tally, obj, paths))
        return moment

    def keys_that_rewrite(self, obj: Object) -> list[str]:
        with self._lock:
            return [
                key
                for (key, *place), tally in self._tallies.items()
                if place == [group_kind(obj), obj.key] and tally.rounds > 1 and tally.expires > clock.now()
            ]

    def _report(self, key: str, tally: _Tally, obj: Object, paths: set[Path]) -> None:
        # The cache has no managedFields. While we hold back, the server's show who wrote last.
        live: dict[str, Any] = {}
        with suppress(InformerError, Cancelled):
            path = url_path(tally.resource, obj.namespace, obj.name)
            live = rawjson.decode(inner(self._client).send("GET", tally.resource, path)["metadata"])
        with self._lock:
            # A write of ours was still under way, so the next round will tell more.
            if live and live["resourceVersion"] != obj.resource_version and tally.rounds < _ROUNDS + 3:
                tally.reported = False
                return
        rivals = [*self._rivals_here(key, obj), *_managers_of(paths, live.get("managedFields") or [])]
        if (owner := controller_of(obj)) and any(
            each[:2] == ("metadata", "ownerReferences") for each in paths
        ):
            rivals.insert(0, f"its owner {owner.get('kind')} {owner.get('name')}")
        log.warning(
            "another writer keeps undoing this controller's change; backing off. Only one should set it",
            controller=self.controller,
            key=key,
            object=f"{obj.kind} {obj.key}",
            fields=", ".join(sorted(".".join(map(str, each)) or "all" for each in paths)[:5]),
            other_writer=", ".join(rivals) or "unknown; see the audit log",
        )

    def _rivals_here(self, key: str, obj: Object) -> list[str]:
        with _all_lock:
            everyone = list(_all)
        return [
            f"the controller {each.controller} for {other}"
            for each in everyone
            for other in each.keys_that_rewrite(obj)
            if (each, other) != (self, key)
        ]


def _count_round(tally: _Tally, changes: set[Change]) -> None:
    if again := changes & tally.contested:
        tally.contested, tally.rounds = again, tally.rounds + 1
        tally.hold_until = clock.after(tally.delay)
    elif changes:
        tally.contested, tally.rounds, tally.reported = changes, 1, False


def _changes_by(write: Write, delta: Delta) -> set[Change]:
    """A write that changes nothing is answered with the last change's version, whoever made that."""
    sent, changes = write.sent, _changes(delta)
    if delta.old is None:
        return changes
    if not isinstance(sent, Mapping):  # a JSON patch, or a delete that a finalizer holds
        parts = {each["path"].split("/")[1] for each in sent or () if each["op"] != "test" and each["path"]}
        return {change for change in changes if change[0][0] in parts}
    if not (version := (sent.get("metadata") or {}).get("resourceVersion")):
        return {change for change in changes if _mentions(sent, change[0])}
    if version == write.object.resource_version:
        return set()
    if not changes and delta.object.partial:  # the cache does not hold the fields
        return {((name,), hash(repr(value))) for name, value in sent.items() if name not in _NOT_CONTENT}
    return changes


def _changes(delta: Delta) -> set[Change]:
    if delta.old is None:
        return {((), hash(delta.type))}
    return set(_differences(delta.old.to_dict(partial=True), delta.object.to_dict(partial=True), ()))


def _differences(old: Any, new: Any, path: Path) -> Iterator[Change]:
    if old == new or path in _BOOKKEEPING:
        return
    before, after = _parts(old), _parts(new)
    if not after and (new is not None or not before):
        yield path, hash(repr(new))
    for step in before.keys() | after.keys():
        yield from _differences(before.get(step), after.get(step), (*path, step))


def _parts(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}


def _touches(delta: Delta, paths: set[Path]) -> bool:
    return delta.old is None or any(path in paths for path, _ in _changes(delta))


def _mentions(sent: Any, path: Path) -> bool:
    for step in path:
        if not isinstance(sent, Mapping):
            break
        if step not in sent:
            return False
        sent = sent[step]
    return True


def _managers_of(paths: set[Path], managed_fields: list[dict[str, Any]]) -> list[str]:
    """Those who own the fields, or else what is nearest round them, such as a whole list."""
    depths = [(_depth(each.get("fieldsV1") or {}, path), each) for each in managed_fields for path in paths]
    deepest = max((depth for depth, _ in depths), default=0)
    return sorted(
        {f"the field manager {each.get('manager')}" for depth, each in depths if depth == deepest > 0}
    )


def _depth(fields: Mapping[str, Any], path: Path) -> int:
    """How many steps of `path` lead to a leaf of a fieldsV1, in which any item of a list may be the one."""
    inside = [each for name, each in fields.items() if path and (name == f"f:{path[0]}" or name[0] in "kvi")]
    below = [_depth(each, path[1:]) if each and path[1:] else None for each in inside]
    return max((1 if depth is None else depth + 1 for depth in below if depth != 0), default=0)
