"""`informer watch`: prints what happens to the objects of one kind.

1. The kind is looked up, an informer is started, and its first list is awaited.
2. Each delta is printed as text or as JSON. An update shows the fields that changed.
3. While no delta arrives, the informer's errors are reported on standard error.

A Secret's values are never printed.
"""

from __future__ import annotations

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from informer._cache.reflector_state import State
from informer._cli import terminal
from informer._cli.arguments import Options
from informer._client.client import Client
from informer._informers.factory import InformerFactory
from informer._informers.informer import Informer
from informer._model.delta import Delta
from informer._model.errors import ApiError, Forbidden, NotFound, StreamClosed, SyncError
from informer._model.object import Object, group_kind
from informer._model.rawjson import MISSING, Malformed
from informer._model.resource import Resource, ResourceName
from informer._runtime.retry import is_transient
from informer._transport.channel import BlockingChannel, run_inline

_CHECK_INTERVAL = 0.1  # Seconds between looks at the informer's status, while no delta arrives.
_SHOW_PROGRESS_AFTER = 0.5
_LASTING_FAULT = 2.0  # An informer that has been failing for this many seconds is reported.


def run(options: Options) -> int:
    spelling, client = ResourceName.of(options.resource), options.connect()
    namespaced = _resolve(client, spelling).namespaced
    # The library's warnings are hidden, because _ErrorReporter tells the user about the same failures.
    with terminal.library_log(logging.ERROR), InformerFactory(client) as factory:
        informer = factory.informer(
            options.resource,
            namespace=options.chosen_namespace(client) if namespaced else None,
            label_selector=options.selector or None,
            field_selector=options.field_selector or None,
        )
        errors = _ErrorReporter(informer)
        _wait_for_sync(informer, errors)
        _print_deltas(informer, errors, as_json if options.output else as_text)
    return 0


def _resolve(client: Client, spelling: ResourceName) -> Resource:
    """Look up a kind in discovery. Fail at the first attempt if the server does not answer at all."""
    # If the server answers with an error, resolve() below tries again, with retries.
    with suppress(ApiError):
        client._rest.discovery.refresh()
    return run_inline(client._rest.call(BlockingChannel).resolve(spelling))


def _wait_for_sync(informer: Informer, errors: _ErrorReporter) -> None:
    began = time.monotonic()
    with terminal.StatusLine() as progress:
        while not informer.synced:
            errors.check()
            if time.monotonic() - began > _SHOW_PROGRESS_AFTER:
                received = sum(each.received for each in informer._cache.statuses())
                progress.show(f"Listing {informer.resource}: {received:,} so far")
            with suppress(SyncError):
                informer.wait_for_sync(_CHECK_INTERVAL)
    if sys.stderr.isatty():
        terminal.tell(f"Watching {informer._cache.scope.describe()}: {len(informer):,} now. Ctrl-C ends it.")


def _print_deltas(informer: Informer, errors: _ErrorReporter, render: Callable[[Delta], str]) -> None:
    with informer.deltas() as deltas:
        while True:
            try:
                delta = deltas.get(_CHECK_INTERVAL)
            except StreamClosed:
                raise
            except SyncError:  # No delta arrived in time.
                sys.stdout.flush()
                terminal.check_reader()
                errors.check()
            else:
                print(render(delta), flush=not deltas.backlog)


class _ErrorReporter:
    """Tells the user when the informer is failing.

    If the watch cannot begin, the command ends with an error. After the watch has begun, an error is only a
    warning, and the informer keeps retrying.
    """

    def __init__(self, informer: Informer) -> None:
        self._informer = informer
        self._failing_since: float | None = None
        self._reported: State | None = None

    def check(self) -> None:
        """Raise SyncError if the watch cannot begin, and print a warning if a running watch keeps failing."""
        informer, now = self._informer, time.monotonic()
        status = informer.status
        error = status.last_error
        if status.state is State.ABSENT:
            self._failing_since = None
            self._report(State.ABSENT, f"{informer.resource} is no longer served; waiting for it to return")
        elif error is not None:
            self._failing_since = self._failing_since or now
            lasting = now - self._failing_since > _LASTING_FAULT
            if not informer.synced:
                if lasting or not (is_transient(error) or isinstance(error, NotFound)):
                    raise SyncError(informer._cache.why_behind())
            elif isinstance(error, Forbidden) and self._never_watched():
                raise SyncError(informer._cache.why_behind())
            elif lasting:
                self._report(State.RETRYING, f"{informer._cache.why_behind()} (retrying)")
        elif status.state is State.WATCHING:
            self._failing_since = None
            if self._reported is not None:
                self._reported = None
                terminal.tell(f"Watching {informer._cache.scope.describe()} again.")

    def _never_watched(self) -> bool:
        """Whether the informer has listed once and has not managed to watch since."""
        return all(each.lists == 1 and each.just_listed for each in self._informer._cache.statuses())

    def _report(self, state: State, message: str) -> None:
        """Print a warning, unless the last warning was about the same state."""
        if state is not self._reported:
            self._reported = state
            terminal.tell(f"warning: {message}")


# Printing a delta

_COLOURS = {"ADDED": "green", "MODIFIED": "yellow", "DELETED": "red"}
_LONGEST_VALUE = 100
_CONTEXT_LENGTH = 20  # A shortened value keeps this many characters before the first difference.
_TOO_DEEP = (Malformed, RecursionError)


def type_column(delta: Delta) -> str:
    return terminal.paint(f"{delta.type:8}", _COLOURS[delta.type])


def as_text(delta: Delta) -> str:
    now = terminal.paint(time.strftime("%H:%M:%S"), "dim")
    lines = [f"{now} {type_column(delta)} {terminal.escape(delta.object.key)}"]
    if delta.old is not None:
        try:
            lines += [f"    {line}" for line in map(_describe, _changes(delta.old, delta.object))]
        except _TOO_DEEP:
            lines.append("    (nested too deeply to compare)")
    return "\n".join(lines)


def as_json(delta: Delta) -> str:
    obj = delta.object
    event: dict[str, Any] = {"type": delta.type, "cause": delta.cause}
    try:
        body: dict[str, Any] = {"object": _redacted_body(obj)}
        if delta.old is not None:
            body["changes"] = [
                {name: value for name, value in change._asdict().items() if value is not MISSING}
                for change in _changes(delta.old, obj)
            ]
        return _to_json(event | body)
    except _TOO_DEEP:
        metadata = {"name": obj.name, "namespace": obj.namespace, "uid": obj.uid}
        stub = {"apiVersion": obj.api_version, "kind": obj.kind, "metadata": metadata}
        return _to_json(event | {"object": stub, "error": "nested too deeply to print"})


def _describe(change: _Change) -> str:
    old, new = _shortened(*(_value_text(value) for value in (change.old, change.new)))
    old, new = terminal.paint(terminal.escape(old), "red"), terminal.paint(terminal.escape(new), "green")
    return f"{terminal.escape(change.path)}: {old} -> {new}"


def _value_text(value: object) -> str:
    return "(none)" if value is MISSING else _to_json(value, ascii=False)


def _shortened(old: str, new: str) -> Iterator[str]:
    """Yield `old` and `new`, with long values cut down to the part where the two begin to differ."""
    differing = (index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1])
    start = next(differing, min(len(old), len(new))) - _CONTEXT_LENGTH
    skip = start > 0 and max(len(old), len(new)) > _LONGEST_VALUE
    for text in (old, new):
        rest = f"...{text[start:]}" if skip else text
        yield rest if len(rest) <= _LONGEST_VALUE else f"{rest[:_LONGEST_VALUE]}..."


# Comparing two states of an object

_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


@dataclass(frozen=True, repr=False)
class _Redacted:
    """Wraps a value so that it can be compared, but prints as <hidden>."""

    value: object

    def __repr__(self) -> str:
        return "<hidden>"


class _Change(NamedTuple):
    path: str  # The field's path, in the form that Object.at accepts.
    old: Any  # MISSING if the field was added.
    new: Any  # MISSING if the field was removed.


def _redacted_body(obj: Object) -> dict[str, Any]:
    """Return the object as a dict, in which a Secret's data and annotations are hidden."""
    body = obj.to_dict()
    if group_kind(obj) == ("", "Secret"):
        # Annotations are hidden too, because kubectl apply and other tools keep a copy of the data in them.
        for holder, name in ((body, "data"), (body, "stringData"), (body["metadata"], "annotations")):
            if holder.get(name):
                holder[name] = {key: _Redacted(value) for key, value in holder[name].items()}
    return body


def _to_json(value: object, *, ascii: bool = True) -> str:
    """Encode a value as compact JSON. A hidden value is encoded as its repr."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=ascii, default=repr)


def _changes(old: Object, new: Object) -> list[_Change]:
    """Return the fields in which two states of an object differ, apart from the resourceVersion."""
    found = _compare("", _redacted_body(old), _redacted_body(new))
    return [each for each in found if each.path != "metadata.resourceVersion"]


def _compare(path: str, old: Any, new: Any) -> Iterator[_Change]:
    """Yield the differences below `path`. Lists of different lengths count as one changed value."""
    if _are_maps(old, new):
        before, after = {} if old is MISSING else old, {} if new is MISSING else new
        for key in before | after:
            step = f".{key}" if _PLAIN_KEY.fullmatch(key) else f"[{_to_json(key, ascii=False)}]"
            yield from _compare(
                (path + step).removeprefix("."), before.get(key, MISSING), after.get(key, MISSING)
            )
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _compare(f"{path}[{index}]", *pair)
    elif old != new or isinstance(old, bool) != isinstance(new, bool):  # In Python, True == 1.
        yield _Change(path, old, new)


def _are_maps(old: Any, new: Any) -> bool:
    """Whether two values are to be compared key by key.

    That includes a non-empty map that was added or removed, so that each of its fields is printed on its own
    line.
    """
    if old is MISSING or new is MISSING:
        present = new if old is MISSING else old
        return isinstance(present, dict) and bool(present)
    return isinstance(old, dict) and isinstance(new, dict)
