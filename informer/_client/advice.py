"""What we can add to a refusal whose message does not name the cause. No I/O."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from typing import Any

from informer._model.errors import ApiError
from informer._model.resource import Resource, Subresource
from informer._model.text import printable


def add(error: ApiError, advice: str) -> None:
    if advice:
        error.args = (f"{error}. {advice}",)


def call_for(subresource: Subresource) -> str:
    """The call that writes a subresource whose body is of another kind than its object."""
    if "patch" not in subresource.verbs:
        return f"client.create(body), where body is the {subresource.kind} and has the object's name"
    patch = '{"spec": {"replicas": 3}}' if subresource.kind == "Scale" else "patch"
    return f'client.patch(obj, {patch}, subresource="{subresource.name}")'


def on_subresource(resource: Resource, name: str, served: Sequence[Subresource], status: int) -> str:
    found = next((each for each in served if each.name == name), None)
    if found is not None:
        is_wrong_call = status != 404 and found.kind != resource.kind and {"create", "patch"} & {*found.verbs}
        return f"The way to write {resource}/{name} is {call_for(found)}" if is_wrong_call else ""
    if status != 404:
        return ""
    cause = f"The object may well exist, but {resource} has no subresource {name!r} in {resource.version}"
    if name == "status":
        return f"{cause}. Leave out `subresource`, or give its CRD `subresources: {{status: {{}}}}`"
    return f"{cause}. It has {', '.join(sorted(each.name for each in served)) or 'none'}"


def on_secret(sent: Any) -> str:
    """Name the keys that the server cannot decode. Its own message gives only an offset, or the values."""
    return printable("; ".join(_faults_of_secret(sent)), 1000) if isinstance(sent, dict) else ""


def _faults_of_secret(sent: dict[str, Any]) -> Iterator[str]:
    for field in ("data", "stringData"):
        values = sent.get(field)
        for key, value in values.items() if isinstance(values, dict) else ():
            if not isinstance(value, str | None):
                yield f"{field}.{key}: must be a string"
            elif field == "data" and value and not _is_base64(value):
                yield f"data.{key}: must be base64, or else go in stringData"


def _is_base64(text: str) -> bool:
    try:
        base64.b64decode(text.replace("\r", "").replace("\n", ""), validate=True)
    except ValueError:
        return False
    return True
