"""Works out what an apply would make of an object, for when the server refuses to store that result.

No schema is needed. The object's managedFields show which lists are merged item by item, by which keys, and
which maps and lists are replaced whole.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

from informer._controller.applied import FieldSet, is_apply_by, item_matcher
from informer._controller.ownership import Document, ownable_part
from informer._model import rawjson

# The names and list positions that lead to one value, such as ("spec", "ports", 0).
Path: TypeAlias = tuple[str | int, ...]


class Merge:
    """The result of applying `body` to `live`, whose managedFields are `entries`."""

    def __init__(self, live: Document, entries: list[Document], body: Document, manager: str) -> None:
        ours = _union(each.get("fieldsV1") or {} for each in entries if is_apply_by(each, manager))
        theirs = _union(each.get("fieldsV1") or {} for each in entries if not is_apply_by(each, manager))
        # The places in the result that the body does not set. Other writers set them, or they are defaults.
        self.extras: list[Path] = []
        self._result = self._merge_maps(ownable_part(live), ownable_part(body), ours, theirs, ())

    def without(self, removed: Collection[Path]) -> Document:
        """Return the result without the values at these paths."""
        result: Document = _without(self._result, removed)
        return result

    def parts_of(self, path: Path) -> list[Path]:
        """Return the paths inside the value at `path` that can be removed by themselves.

        A list item's plain fields are not among them, because a port without its name is another port.
        """
        value: Any = self._result
        for step in path:
            value = value[step]
        is_item = isinstance(path[-1], int)
        return [
            (*path, step) for step, each in _members(value) if not is_item or isinstance(each, dict | list)
        ]

    def _merge(
        self, stored: Any, wanted: Any, ours: FieldSet | None, theirs: FieldSet | None, at: Path
    ) -> Any:
        """Merge one value. `ours` and `theirs` are the fields owned inside it, or None for no owner."""
        is_owned_whole = {} in (ours, theirs) and not ours and not theirs
        if isinstance(stored, dict) and isinstance(wanted, dict) and not (is_owned_whole and wanted):
            return self._merge_maps(stored, wanted, ours or {}, theirs or {}, at)
        if isinstance(stored, list) and isinstance(wanted, list) and not is_owned_whole:
            return self._merge_lists(stored, wanted, ours or {}, theirs or {}, at)
        return wanted

    def _merge_maps(
        self, stored: Document, wanted: Document, ours: FieldSet, theirs: FieldSet, at: Path
    ) -> Any:
        merged = dict(wanted)
        for name, value in stored.items():
            our_part, their_part, path = ours.get(f"f:{name}"), theirs.get(f"f:{name}"), (*at, name)
            if name in wanted:
                merged[name] = self._merge(value, wanted[name], our_part, their_part, path)
            elif our_part is None or their_part is not None:  # Otherwise the apply removes the value.
                self.extras.append(path)
                merged[name] = value
                if our_part and isinstance(value, dict | list):  # The apply removes only our members.
                    merged[name] = self._merge(value, type(value)(), our_part, their_part, path)
        return merged

    def _merge_lists(
        self, stored: list[Any], wanted: list[Any], ours: FieldSet, theirs: FieldSet, at: Path
    ) -> Any:
        matchers = {step: item_matcher(step) for step in (*ours, *theirs) if step != "."}
        steps = [
            next((step for step, matches in matchers.items() if matches(position, item)), "")
            for position, item in enumerate(stored)
        ]
        keys = {
            key for step in matchers if step.startswith("k:") for key in rawjson.decode(step[2:].encode())
        }
        partners = _pair_items(stored, wanted, keys, [step in ours for step in steps])
        merged: list[Any] = []
        unplaced = iter(range(len(wanted)))

        def place(index: int) -> None:
            item = wanted[index]
            if keys and (position := partners.get(index)) is not None:
                # A key that the body omits is left out, so that the server gives the key its default.
                old = {name: each for name, each in stored[position].items() if name not in keys}
                step = steps[position]
                item = self._merge_maps(
                    old, item, ours.get(step, {}), theirs.get(step, {}), (*at, len(merged))
                )
            merged.append(item)

        # The body's items go in the body's order. The other items keep their positions.
        paired = set(partners.values())
        for position, step in enumerate(steps):
            if position in paired:
                place(next(unplaced))
            elif step not in ours or step in theirs:
                self.extras.append((*at, len(merged)))
                merged.append(stored[position])
        for index in unplaced:
            place(index)
        return merged


def _pair_items(stored: list[Any], wanted: list[Any], keys: set[str], is_ours: list[bool]) -> dict[int, int]:
    """Map the position of each wanted item to the position of the same item in `stored`, if it is there."""

    def likeness(new: Any, position: int) -> int:
        old = stored[position]
        if not keys:
            return int(old == new)
        if not isinstance(new, dict) or any(old.get(key) != new[key] for key in keys & new.keys()):
            return 0
        if keys & old.keys() <= new.keys():
            return 4
        # The wanted item omits a key whose default we do not know, such as a port's protocol. So prefer the
        # item that we applied before, and then an item that has the same values.
        return 2 * is_ours[position] + all(old.get(name, value) == value for name, value in new.items())

    candidates = [
        (-score, index, position)
        for index, item in enumerate(wanted)
        for position in range(len(stored))
        if (score := likeness(item, position))
    ]
    partners: dict[int, int] = {}
    for _, index, position in sorted(candidates):
        if index not in partners and position not in partners.values():
            partners[index] = position
    return partners


def _union(field_sets: Iterable[FieldSet]) -> FieldSet:
    union: FieldSet = {}
    for fields in field_sets:
        for step, inside in fields.items():
            union[step] = _union([union[step], inside]) if step in union else inside
    return union


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def _without(value: Any, removed: Collection[Path]) -> Any:
    if not removed:
        return value
    inside: dict[str | int, list[Path]] = {}
    for path in removed:
        inside.setdefault(path[0], []).append(path[1:])
    kept = {
        step: _without(each, inside.get(step, ()))
        for step, each in _members(value)
        if () not in inside.get(step, ())
    }
    return kept if isinstance(value, dict) else list(kept.values())
