"""Merge patch and JSON patch, and which patches a kind takes."""

from __future__ import annotations

from typing import Any

from informer._model.errors import ConfigError
from informer.testing._fake.documents import Document, clone, same
from informer.testing._fake.kinds import Kind
from informer.testing._fake.status import Failure
from informer.testing._fake.strategic import strategic_merge

try:
    import jsonpatch
    import jsonpointer
except ImportError as missing:
    raise ConfigError(
        f"FakeCluster needs the package {missing.name}. Run: pip install 'kube-informer[testing]'"
    ) from missing

JSON = "application/json-patch+json"
MERGE = "application/merge-patch+json"
APPLY = "application/apply-patch+yaml"
STRATEGIC = "application/strategic-merge-patch+json"


def patch_types(kind: Kind) -> tuple[str, ...]:
    return (JSON, MERGE, APPLY) if kind.custom else (JSON, MERGE, APPLY, STRATEGIC)


def patched(content_type: str, current: Document, patch: Any) -> Document:
    """The result of any patch but an apply. `current` stays as it is."""
    if content_type == JSON:
        result = _json_patch(current, patch)
    elif not isinstance(patch, dict):
        raise Failure(400, "a merge patch must be an object")
    else:
        result = merge(current, patch) if content_type == MERGE else strategic_merge(current, patch)
    if not isinstance(result, dict):
        raise _rejected()
    return result


def merge(current: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    result = dict(current) if isinstance(current, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge(result.get(key), value)
    return result


def _json_patch(current: Document, operations: Any) -> Any:
    if not isinstance(operations, list) or not all(isinstance(step, dict) for step in operations):
        raise Failure(400, "a JSON patch must be a list of operations")
    document = clone(current)
    try:
        for step in operations:
            document = _operate(document, step)
    except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException, LookupError, TypeError):
        raise _rejected() from None
    return document


def _operate(document: Any, step: Document) -> Any:
    """One operation. The real server is laxer than RFC 6902 about a key that its map lacks."""
    if step["op"] in ("test", "replace") and step["path"]:
        parent, last = jsonpointer.JsonPointer(step["path"]).to_last(document)
        if step["op"] == "test":
            if not same(parent.get(last) if isinstance(parent, dict) else parent[last], step.get("value")):
                raise _rejected()
            return document
        if isinstance(parent, dict):
            step = {**step, "op": "add"}
    return jsonpatch.apply_patch(document, [step], in_place=True)


def _rejected() -> Failure:
    return Failure(422, "the server rejected our request due to an error in our request", details={})
