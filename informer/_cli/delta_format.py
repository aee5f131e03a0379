"""How `informer watch` prints a Delta."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from informer._cli.changes import Change, changes, to_json, visible
from informer._cli.terminal import escape, paint
from informer._model.delta import Delta
from informer._model.rawjson import MISSING, Malformed

_COLOURS = {"ADDED": "green", "MODIFIED": "yellow", "DELETED": "red"}
_LONGEST_VALUE = 100
_LEAD_IN = 20  # how much is kept of what two long values have in common
_TOO_DEEP = (Malformed, RecursionError)


def type_column(delta: Delta) -> str:
    return paint(f"{delta.type:8}", _COLOURS[delta.type])


def as_text(delta: Delta) -> str:
    lines = [f"{paint(time.strftime('%H:%M:%S'), 'dim')} {type_column(delta)} {escape(delta.object.key)}"]
    if delta.old is not None:
        try:
            lines += [f"    {line}" for line in map(_describe, changes(delta.old, delta.object))]
        except _TOO_DEEP:
            lines.append("    (nested too deeply to compare)")
    return "\n".join(lines)


def as_json(delta: Delta) -> str:
    obj = delta.object
    event: dict[str, Any] = {"type": delta.type, "cause": delta.cause}
    try:
        body: dict[str, Any] = {"object": visible(obj)}
        if delta.old is not None:
            body["changes"] = [
                {name: value for name, value in change._asdict().items() if value is not MISSING}
                for change in changes(delta.old, obj)
            ]
        return to_json(event | body)
    except _TOO_DEEP:
        metadata = {"name": obj.name, "namespace": obj.namespace, "uid": obj.uid}
        stub = {"apiVersion": obj.api_version, "kind": obj.kind, "metadata": metadata}
        return to_json(event | {"object": stub, "error": "nested too deeply to print"})


def _describe(change: Change) -> str:
    old, new = _shortened(*(_spell(value) for value in (change.old, change.new)))
    return f"{escape(change.path)}: {paint(escape(old), 'red')} -> {paint(escape(new), 'green')}"


def _spell(value: object) -> str:
    return "(none)" if value is MISSING else to_json(value, ascii=False)


def _shortened(old: str, new: str) -> Iterator[str]:
    """Long values are cut down to the place where they begin to differ."""
    differing = (index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1])
    start = next(differing, min(len(old), len(new))) - _LEAD_IN
    skip = start > 0 and max(len(old), len(new)) > _LONGEST_VALUE
    for text in (old, new):
        rest = f"...{text[start:]}" if skip else text
        yield rest if len(rest) <= _LONGEST_VALUE else f"{rest[:_LONGEST_VALUE]}..."
