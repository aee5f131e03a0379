"""What of an object may be shown, and the fields in which two of its states differ."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from informer._model.object import Object, group_kind
from informer._model.rawjson import MISSING

_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


@dataclass(frozen=True, repr=False)
class _Redacted:
    """A value that can be compared, but not printed."""

    value: object

    def __repr__(self) -> str:
        return "<hidden>"


class Change(NamedTuple):
    path: str  # as for Object.at
    old: Any  # MISSING if the field is new
    new: Any  # MISSING if it was removed


def visible(obj: Object) -> dict[str, Any]:
    body = obj.to_dict()
    if group_kind(obj) == ("", "Secret"):
        # kubectl apply keeps a copy of the data in an annotation, and so do other tools, under other names.
        for holder, name in ((body, "data"), (body, "stringData"), (body["metadata"], "annotations")):
            if holder.get(name):
                holder[name] = {key: _Redacted(value) for key, value in holder[name].items()}
    return body


def to_json(value: object, *, ascii: bool = True) -> str:
    """Compact JSON of what `visible` gave, or of a part of it."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=ascii, default=repr)


def changes(old: Object, new: Object) -> list[Change]:
    found = _compare("", visible(old), visible(new))
    return [each for each in found if each.path != "metadata.resourceVersion"]


def _compare(path: str, old: Any, new: Any) -> Iterator[Change]:
    if _are_maps(old, new):
        before, after = {} if old is MISSING else old, {} if new is MISSING else new
        for key in before | after:
            step = f".{key}" if _PLAIN_KEY.fullmatch(key) else f"[{to_json(key, ascii=False)}]"
            yield from _compare(
                (path + step).removeprefix("."), before.get(key, MISSING), after.get(key, MISSING)
            )
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _compare(f"{path}[{index}]", *pair)
    elif old != new or isinstance(old, bool) != isinstance(new, bool):  # to Python, True is 1
        yield Change(path, old, new)


def _are_maps(old: Any, new: Any) -> bool:
    """A map that comes or goes is compared with an empty one, so that each of its fields gets a line."""
    if old is MISSING or new is MISSING:
        present = new if old is MISSING else old
        return isinstance(present, dict) and bool(present)
    return isinstance(old, dict) and isinstance(new, dict)
