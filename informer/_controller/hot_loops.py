"""HotLoops: slows down a key that its own writes keep waking.

A write wakes its key again in one of two ways.

    An echo     The write's own event arrives. If each reconcile writes something new, such as the time, that
                never ends. A round is a reconcile that only echoes have caused.
    A fight     Another writer undoes the write. A round is a write that makes the same change to one object
                as the last did.

Either way a LoopRounds counts the rounds. Past its limit, the events that feed the loop queue the key after
growing delays, and one warning is logged. Any other event, and a Requeue, still queues the key at once.

The functions at the top compare two states of an object. An object can be nested too deeply to compare, or
hold a number that Python cannot read. `changes_by` and `touches` then raise one of UNCOMPARABLE.

_lock guards _fights, their fields, and _sweep_at. No other lock is taken under it. The lock of Triggers
guards _warned_of_echoes and the KeyRecords.
"""

from __future__ import annotations

import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cachetools import LRUCache

from informer._client.client import Client
from informer._client.decoder import ObjectReader
from informer._controller.key_record import Delay, KeyRecord, LoopRounds
from informer._model.body import Write, controller_of, echo_mark
from informer._model.delta import DELETED, Cause, Delta
from informer._model.errors import InformerError
from informer._model.object import Object, group_kind
from informer._model.resource import Resource
from informer._model.selectors import Selection
from informer._runtime import clock, fork
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log
from informer._runtime.threads import Executor
from informer._transport.channel import BlockingChannel, run_inline

Path: TypeAlias = tuple[str | int, ...]
Change: TypeAlias = tuple[Path, int]  # a field, and the hash of its new value, which may be Secret data

UNCOMPARABLE = (ValueError, RecursionError)

_NOT_CONTENT = ("apiVersion", "kind", "metadata")
_BOOKKEEPING = {("metadata", name) for name in ("resourceVersion", "generation", "managedFields")}


def changed_nothing(write: Write, old: Object | None) -> bool:
    """Whether `write` left the object as it was.

    The server answers such a write with the resourceVersion of the last change, whoever made that change. So
    the watch event with that resourceVersion only seems to come from `write`. `old` is the object's state
    before that event.
    """
    sent = write.sent
    if old is None or not isinstance(sent, Mapping):
        return False
    if version := (sent.get("metadata") or {}).get("resourceVersion"):
        return bool(version == write.object.resource_version)
    try:
        return not old.partial and _holds(old.to_dict(), sent)
    except UNCOMPARABLE:
        return False


def _holds(have: Any, patch: Any) -> bool:
    """Whether `have` already has every value that `patch` sets."""
    if isinstance(patch, Mapping):
        return isinstance(have, dict) and all(_holds(have.get(name), value) for name, value in patch.items())
    return bool(have == patch)


def changes_by(write: Write, delta: Delta) -> set[Change]:
    """Return the changes in `delta` that `write` made.

    The delta has the same resourceVersion as the reply to `write`. That does not prove that `write` caused
    the delta, because a write that changes nothing is answered with the version of the last change.
    """
    sent, changes = write.sent, _changes(delta)
    if delta.old is None:
        return changes
    # The write was a JSON patch, or a delete of an object that a finalizer keeps in existence.
    if not isinstance(sent, Mapping):
        parts = {each["path"].split("/")[1] for each in sent or () if each["op"] != "test" and each["path"]}
        return {change for change in changes if change[0][0] in parts}
    if not (version := (sent.get("metadata") or {}).get("resourceVersion")):
        return {change for change in changes if _mentions(sent, change[0])}
    if version == write.object.resource_version:
        return set()
    # The cached object lacks the changed fields, so take the changes from the body that was sent.
    if not changes and delta.object.partial:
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


def touches(delta: Delta, paths: set[Path]) -> bool:
    return delta.old is None or any(path in paths for path, _ in _changes(delta))


def _mentions(sent: Any, path: Path) -> bool:
    for step in path:
        if not isinstance(sent, Mapping):
            break
        if step not in sent:
            return False
        sent = sent[step]
    return True


def managers_of(paths: set[Path], managed_fields: list[dict[str, Any]]) -> list[str]:
    """Name the field managers that own the fields in `paths`.

    If no manager owns those fields, name the owners of their closest parent, such as a whole list.
    """
    depths = [(_depth(each.get("fieldsV1") or {}, path), each) for each in managed_fields for path in paths]
    deepest = max((depth for depth, _ in depths), default=0)
    return sorted(
        {f"the field manager {each.get('manager')}" for depth, each in depths if depth == deepest > 0}
    )


def _depth(fields: Mapping[str, Any], path: Path) -> int:
    """How many steps of `path` it takes to reach a field that this `fieldsV1` owns. 0 if it owns none.

    A path gives list items by position and `fieldsV1` gives them by key, so any item counts as a match.
    """
    inside = [each for name, each in fields.items() if path and (name == f"f:{path[0]}" or name[0] in "kvi")]
    below = [_depth(each, path[1:]) if each and path[1:] else None for each in inside]
    return max((1 if depth is None else depth + 1 for depth in below if depth != 0), default=0)


# A key that loops is first delayed after this many repeats. _ECHO_LIMIT is for a key that its own writes keep
# waking. _FIGHT_LIMIT is for a key whose change another writer keeps undoing.
_ECHO_LIMIT, _FIGHT_LIMIT = 26, 10
# Two writes to one object that are more than this many seconds apart do not count as repeats of one change.
_GAP = 2.0
# This many of a key's first writes to an object are only counted. Later writes are compared, to find a
# repeated change, which is costly.
_UNEXAMINED = 2
_MOST_FIGHTS, _MOST_AWAITED, _MOST_WARNED = 4096, 8, 10_000

_all_lock = fork.lock()  # guards _all
_all: weakref.WeakSet[HotLoops] = weakref.WeakSet()


@dataclass
class _Fight:
    """One key's recent writes to one object, kept to find out whether another writer keeps undoing them."""

    resource: Resource
    loop: LoopRounds = field(default_factory=lambda: LoopRounds(_FIGHT_LIMIT))
    expires: float = math.inf
    writes: int = 0
    # The writes whose watch events have yet to arrive, by the `echo_mark` that matches a write to its event.
    awaited: dict[Hashable, Write] = field(default_factory=dict)
    # The changes that every one of the repeated writes has made so far.
    contested: set[Change] = field(default_factory=set)
    reported: bool = False


def _fight_id(key: str, obj: Object) -> tuple[str, Hashable]:
    """Return the value under which the writes of the reconciled `key` to `obj` are recorded."""
    return key, (obj.cluster, group_kind(obj), obj.key)


class HotLoops:
    def __init__(self, controller: str, client: Client, debounce: float, wake: Callable[[], object]) -> None:
        """`wake` asks the owner to call `sweep` soon."""
        self._wake, self._sweep_at = wake, math.inf
        self.controller = controller
        self._client = client
        self._gap = _GAP + 2 * debounce
        self._threads = Executor("fights", 1)
        self._lock = fork.lock()
        self._fights: OrderedDict[tuple[str, Hashable], _Fight] = OrderedDict()
        self._warned_of_echoes: LRUCache[str, bool] = LRUCache(_MOST_WARNED)
        with _all_lock:
            _all.add(self)

    def close(self) -> None:
        with _all_lock:
            _all.discard(self)

    def is_running(self) -> bool:
        return self._threads.is_running()

    def delay_for(
        self, key: str, record: KeyRecord, delta: Delta, *, is_own: bool, echo_round: int
    ) -> Delay | None:
        """Return how long `delta` must wait before it queues `key`, or None if the key is in no loop.

        `is_own` says that the delta is about the key's own object. `echo_round` is 0 unless the delta is the
        event of a write by the key's own reconcile. Then it counts how many times in a row such events will
        have woken the key.
        """
        moment = self._after_echo(key, record, delta, echo_round) if echo_round else 0.0
        if self._fights and delta.cause is Cause.WATCH:
            with suppress(*UNCOMPARABLE):  # a fight over such an object goes unnoticed
                if (until := self._in_fight(key, delta, is_own)) > moment:
                    return Delay(until, "another writer keeps undoing its change")
        return Delay(moment, "its own writes keep waking it") if moment else None

    def _after_echo(self, key: str, record: KeyRecord, delta: Delta, echo_round: int) -> float:
        if echo_round >= _ECHO_LIMIT and self._only_looks_like_an_echo(key, delta):
            record.echo_loop = None
            return 0.0
        loop = record.echo_loop = record.echo_loop or LoopRounds(_ECHO_LIMIT)
        if echo_round > loop.rounds:  # One reconcile may have made several writes, which count as one round.
            loop.reach(echo_round)
        if loop.is_hot:
            if key not in self._warned_of_echoes:
                log.warning(
                    "a key keeps waking itself with its own writes; backing off. Write only what has "
                    "changed, and not the time. For a workflow of many steps, `return Requeue()` after each",
                    controller=self.controller,
                    key=key,
                    object=f"{delta.object.kind} {delta.object.key}",
                )
            self._warned_of_echoes[key] = True
        return loop.hold_until

    def _only_looks_like_an_echo(self, key: str, delta: Delta) -> bool:
        """Whether `delta` is somebody else's change, although our write's reply had the same resourceVersion.

        That happens when our write changed nothing, because the server then replies with the stored object.
        """
        obj = delta.object
        with self._lock:
            fight = self._fights.get(_fight_id(key, obj))
            write = None if fight is None else fight.awaited.get(echo_mark(obj, delta.type is DELETED))
        return write is not None and changed_nothing(write, delta.old)

    def wrote(self, key: str, writes: Iterable[Write]) -> None:
        now = clock.now()
        with self._lock:
            for write in writes:
                place = _fight_id(key, write.object)
                fight = self._fights.pop(place, None)
                if fight is None or fight.expires < now:
                    fight = _Fight(write.resource)
                self._fights[place] = fight
                fight.writes += 1
                # Allow for several delays, because the other writer may be backing off too.
                fight.expires = now + self._gap + 4 * fight.loop.delay
                if fight.writes > _UNEXAMINED:
                    fight.awaited = dict(list(fight.awaited.items())[-_MOST_AWAITED:]) | {write.mark: write}
                    if fight.expires < self._sweep_at:
                        self._sweep_at = fight.expires
                        self._wake()
            while self._fights and (
                len(self._fights) > _MOST_FIGHTS or next(iter(self._fights.values())).expires < now
            ):
                self._fights.popitem(last=False)

    def sweep(self) -> float:
        """Drop the expired records of writes whose watch events never came, as they may hold Secret data.

        Returns the moment for the next call.
        """
        with self._lock:
            if (now := clock.now()) >= self._sweep_at:
                self._fights = OrderedDict(each for each in self._fights.items() if each[1].expires > now)
                due = [fight.expires for fight in self._fights.values() if fight.awaited]
                self._sweep_at = max(min(due, default=math.inf), now + _GAP)
            return self._sweep_at

    def _in_fight(self, key: str, delta: Delta, is_own: bool) -> float:
        """Return the moment until which `key` is delayed because another writer keeps undoing its change.

        The result is 0 if there is no delay. If `delta` is the event of the key's own write, this also counts
        whether that write has repeated the previous change.
        """
        obj = delta.object
        with self._lock:
            if (fight := self._fights.get(_fight_id(key, obj))) is None:
                return 0.0
            if (write := fight.awaited.pop(echo_mark(obj, delta.type is DELETED), None)) is not None:
                _count_round(fight, changes_by(write, delta))
            if not fight.loop.is_hot or clock.now() > fight.expires:
                return 0.0
            paths = {path for path, _ in fight.contested}
            undoes = write is None and (obj.partial or touches(delta, paths))
            if is_own and write is None and (not undoes or obj.deleting or delta.type is DELETED):
                return 0.0  # Never delay this change to the key's own object, as it may settle the conflict.
            must_report, fight.reported = undoes and not fight.reported, fight.reported or undoes
            moment = fight.loop.hold_until
        if must_report:
            # If no thread can be started, the warning is lost, but the key is still delayed.
            with suppress(RuntimeError):
                self._threads.run_in_background(lambda: self._report(key, fight, obj, paths))
        return moment

    def keys_that_rewrite(self, obj: Object) -> list[str]:
        """The keys of this controller that keep making the same change to `obj`."""
        with self._lock:
            return [
                key
                for (key, place), fight in self._fights.items()
                if (key, place) == _fight_id(key, obj)
                and fight.loop.rounds > 1
                and fight.expires > clock.now()
            ]

    def _report(self, key: str, fight: _Fight, obj: Object, paths: set[Path]) -> None:
        # Read managedFields from the server, as the cache drops them. Our own next write is being delayed, so
        # managedFields should name the other writer.
        live: dict[str, Any] = {}
        with suppress(InformerError, Cancelled):
            # This is a list and not a get, because an account that watches a kind may always list it.
            reader = ObjectReader(fight.resource, metadata_only=True, keep_managed_fields=True)
            by_name = Selection.of(obj.namespace, None, {"metadata.name": obj.name})
            for each in run_inline(self._client._rest.call(BlockingChannel).list(reader, by_name)):
                live = each["metadata"]
        with self._lock:
            # If the object has changed again, managedFields may name us as the last writer. So put the
            # warning off until the other writer next undoes our change.
            if (
                live
                and live["resourceVersion"] != obj.resource_version
                and fight.loop.rounds < _FIGHT_LIMIT + 3
            ):
                fight.reported = False
                return
        rivals = [*self._rivals_here(key, obj), *managers_of(paths, live.get("managedFields") or [])]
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


def _count_round(fight: _Fight, changes: set[Change]) -> None:
    if again := changes & fight.contested:
        fight.contested = again
        fight.loop.reach(fight.loop.rounds + 1)
    elif changes:
        fight.contested, fight.reported = changes, False
        fight.loop.reach(1)
