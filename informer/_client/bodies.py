"""The bytes of a request's body, written so that the server reads exactly what was meant. No I/O."""

from __future__ import annotations

import base64
import re
from typing import Any

from informer._model.object import to_wire_json

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

# YAML refuses these, or folds them as line breaks, unless they are escaped.
_SPECIAL_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_ESCAPED_BY_GO = re.compile("[<>&\u2028\u2029]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"(:?)')
_LONGEST_PLAIN_KEY = 1000  # YAML looks 1024 characters ahead for a key's colon


def encode(body: Any, content_type: str) -> bytes:
    if content_type == APPLY_PATCH:
        # The server reads an apply as YAML, of which JSON is only nearly a part.
        text = _SPECIAL_IN_YAML.sub(_escape, to_wire_json(body).decode())
        return _STRING.sub(_mark_long_key, text).encode()
    if content_type == JSON_PATCH:
        return b"[%b]" % b",".join(map(_encode_operation, body))
    return to_wire_json(body)


def _encode_operation(operation: Any) -> bytes:
    text = to_wire_json(operation)
    if isinstance(operation, dict) and operation.get("op") == "test":
        # The server compares strings as they are spelled in JSON, so spell them as it does.
        return _ESCAPED_BY_GO.sub(_escape, text.decode()).encode()
    return text


def _escape(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"


def _mark_long_key(string: re.Match[str]) -> str:
    return f"? {string[0]}" if string[1] and len(string[0]) > _LONGEST_PLAIN_KEY else string[0]


def fold_string_data(secret: dict[str, Any]) -> None:
    """Move a Secret's `stringData` into its `data`, for an apply.

    The server does the same, but records the applier as the owner of `stringData`, which is never stored.
    A key that a later apply leaves out would then stay.
    """
    strings, data = secret.get("stringData"), secret.get("data") or {}
    if not isinstance(strings, dict) or not isinstance(data, dict):
        return
    for key in [key for key, value in strings.items() if isinstance(value, str)]:
        secret["data"] = data
        data[key] = base64.b64encode(strings.pop(key).encode()).decode()
    if not strings:  # anything else is left for the server to refuse
        del secret["stringData"]


def guards(uid: str, version: str | None) -> dict[str, str]:
    return {name: value for name, value in (("uid", uid), ("resourceVersion", version)) if value}


def guarded(change: dict[str, Any] | list[Any], uid: str, version: str | None) -> object:
    """The patch, made to fail unless the object has this UID and, if one is given, this resourceVersion."""
    wanted = guards(uid, version)
    if isinstance(change, dict):
        return {**change, "metadata": {**change.get("metadata", {}), **wanted}} if wanted else change
    # A failed test is a bare 422, whereas a stale resourceVersion that is put in is a 409.
    operations = {"uid": "test", "resourceVersion": "replace"}
    return [
        {"op": operations[name], "path": f"/metadata/{name}", "value": wanted[name]} for name in wanted
    ] + change
