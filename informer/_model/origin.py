"""Where a body came from, so that a write can refuse a body that would lose data.

A mark on a dict has to survive `dict(body)`, `{**body}`, `copy` and `deepcopy`, at any level. The body also
has to stay made of plain dicts and strings, which `yaml.safe_dump` and msgspec insist on. So the mark is the
identity of a key: a string that equals "uid", say, but is an object that only this module hands out. A copy
of a dict holds the same key objects, and assigning to a key keeps the key. Only a trip through text or a
pickle loses the mark.

A mark on an official model is an entry in the instance's `__dict__`, which copies and pickles keep. A user's
pydantic model might take such an entry for a field, so its `__dict__` is marked like any other dict.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from informer._model import official, own_models

_READ_AS_PARTIAL = "_informer_partial"  # True, False, or absent if the model is not from to_model


class _KeyMark:
    """Marks a dict by replacing some of its keys with equal strings of our own."""

    def __init__(self, *keys: str) -> None:
        self._keys = {key: "".join(list(key)) for key in keys}  # join makes a new string object
        self._ids = set(map(id, self._keys.values()))

    def keys(self, keys: Iterable[str]) -> list[str]:
        return [self._keys.get(key, key) for key in keys]

    def put_on(self, fields: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.keys(fields), fields.values(), strict=True))

    def is_on(self, fields: object) -> bool:
        return isinstance(fields, Mapping) and not self._ids.isdisjoint(map(id, fields))


PARTIAL_BODY = _KeyMark("metadata")
PARTIAL_METADATA = _KeyMark("name", "uid", "resourceVersion")
_READ_WHOLE = _KeyMark("metadata")
ADOPTED = _KeyMark("controller", "blockOwnerDeletion")  # on the owner reference that `adopt` has added


def mark_model(model: object, *, partial: bool) -> None:
    """Note that `to_model` made this model. A Struct or dataclass has no place for a mark."""
    if official.is_model(type(model)):
        for each in (model, getattr(model, "metadata", None)):
            if hasattr(each, "__dict__"):
                vars(each)[_READ_AS_PARTIAL] = partial
    elif own_models.is_pydantic(type(model)):
        object.__setattr__(model, "__dict__", (PARTIAL_BODY if partial else _READ_WHOLE).put_on(vars(model)))


def is_from_to_model(model: object) -> bool:
    fields = getattr(model, "__dict__", {})
    return _READ_AS_PARTIAL in fields or _READ_WHOLE.is_on(fields) or PARTIAL_BODY.is_on(fields)


def mark_partial(body: dict[str, Any]) -> dict[str, Any]:
    return PARTIAL_BODY.put_on({**body, "metadata": PARTIAL_METADATA.put_on(body["metadata"])})


def has_partial_source(body: object) -> bool:
    """Whether the body or its metadata was taken from a partial Object."""
    return _is_marked(body, PARTIAL_BODY) or _is_marked(_metadata_of(body), PARTIAL_METADATA)


def is_partial_copy(body: object) -> bool:
    """Whether both were, so that the body is that Object, and not a new one that borrows a part of it."""
    return _is_marked(body, PARTIAL_BODY) and _is_marked(_metadata_of(body), PARTIAL_METADATA)


def is_adopted(body: object) -> bool:
    """Whether the body has an owner reference that `adopt` made."""
    return any(map(ADOPTED.is_on, _references_of(body)))


def with_marks_of(source: object, copy: dict[str, Any]) -> dict[str, Any]:
    """`copy`, which was made from `source` by way of JSON, with the marks that it lost on the way."""
    if _is_partial_model(source):
        return mark_partial(copy)
    if _is_marked(_metadata_of(source), PARTIAL_METADATA):
        copy["metadata"] = PARTIAL_METADATA.put_on(copy["metadata"])
    for place, reference in enumerate(_references_of(source)):
        if ADOPTED.is_on(reference):
            references = copy["metadata"]["ownerReferences"]
            references[place] = ADOPTED.put_on(references[place])
    return PARTIAL_BODY.put_on(copy) if PARTIAL_BODY.is_on(source) else copy


def _is_marked(part: object, mark: _KeyMark) -> bool:
    return mark.is_on(part) or _is_partial_model(part)


def _is_partial_model(part: object) -> bool:
    fields = getattr(part, "__dict__", None)
    return fields is not None and (bool(fields.get(_READ_AS_PARTIAL)) or PARTIAL_BODY.is_on(fields))


def _metadata_of(body: object) -> object:
    return body.get("metadata") if isinstance(body, Mapping) else getattr(body, "metadata", None)


def _references_of(body: object) -> Iterable[object]:
    metadata = _metadata_of(body) if isinstance(body, Mapping) else None
    references = metadata.get("ownerReferences") if isinstance(metadata, Mapping) else None
    return references if isinstance(references, list | tuple) else ()
