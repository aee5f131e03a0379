"""Paths to fields, such as `spec.containers[*].image`, and reading one out of JSON bytes."""

from __future__ import annotations

import functools
import re
from typing import Any, TypeAlias, TypedDict

import msgspec

from informer._model import rawjson

FieldPath: TypeAlias = str | tuple[str | int, ...]

MISSING: Any = object()
_EACH = "[*]"
_MAX_STEPS = 64
_make_typed_dict: Any = TypedDict
_STEP = re.compile(
    r"""\.(?P<key>[^.\[\]]+) | (?P<each>\[\*\])
        | \[ (?: (?P<index>-?[0-9]{1,18}) | "(?P<double>[^"]*)" | '(?P<single>[^']*)' ) \]""",
    re.VERBOSE,
)


class CompiledPath:
    """A parsed path, with a decoder that builds what lies on it and skips the rest."""

    __slots__ = ("_decode", "_only_keys", "steps")

    def __init__(self, steps: tuple[str | int, ...]) -> None:
        self.steps = steps
        self._only_keys = all(isinstance(step, str) and step != _EACH for step in steps)
        shape: Any = Any
        for step in reversed(steps):
            if isinstance(step, int) or step == _EACH:
                shape = list[shape]
            else:
                shape = _make_typed_dict("Step", {step: shape}, total=False)
        self._decode = msgspec.json.Decoder(shape).decode

    def read(self, text: bytes) -> Any:
        """The value at this path, or MISSING."""
        try:
            value = self._decode(text)
        except (msgspec.ValidationError, RecursionError):
            # Something on the way has another type than the path expects, or a neighbour is very deep.
            return self.walk(msgspec.Raw(text))
        if not self._only_keys:
            return _walk(value, self.steps)
        for step in self.steps:  # the decoder has made sure that each is taken from a dict
            if (value := value.get(step, MISSING)) is MISSING:
                break
        return value

    def walk(self, value: Any) -> Any:
        return _walk(value, self.steps)


def _walk(value: Any, steps: tuple[str | int, ...]) -> Any:
    """`value` is decoded, or is Raw, which is opened one level at a time."""
    for taken, step in enumerate(steps, 1):
        if type(value) is msgspec.Raw:
            value = _open(value)
        if isinstance(step, int):
            if not isinstance(value, list) or not -len(value) <= step < len(value):
                return MISSING
            value = value[step]
        elif step == _EACH:
            if not isinstance(value, list):
                return MISSING
            rest = steps[taken:]
            found = [each for item in value if (each := _walk(item, rest)) is not MISSING]
            return [leaf for each in found for leaf in each] if _EACH in rest else found
        elif isinstance(value, dict) and step in value:
            value = value[step]
        else:
            return MISSING
    return rawjson.decode(value) if type(value) is msgspec.Raw else value


def _open(text: msgspec.Raw) -> Any:
    first = bytes(memoryview(text)[:1])
    return rawjson.members(text) if first == b"{" else rawjson.elements(text) if first == b"[" else None


def compile_path(path: FieldPath) -> CompiledPath:
    try:
        return _compile_cached(path)
    except TypeError:
        return _compile(path)  # what cannot be hashed gets the same message as any other wrong type


def _compile(path: FieldPath) -> CompiledPath:
    steps = _parse(path) if isinstance(path, str) else path
    if not isinstance(steps, tuple) or not all(type(step) is int or isinstance(step, str) for step in steps):
        raise TypeError("a path is a string like 'spec.nodeName', or a tuple of keys and list positions")
    if not steps or not isinstance(steps[0], str) or steps[0] == _EACH or len(steps) > _MAX_STEPS:
        raise ValueError(f"a path starts with a field, such as 'spec', and has at most {_MAX_STEPS} steps")
    return CompiledPath(steps)


# This cache has no lock that a fork could leave held.
_compile_cached = functools.lru_cache(maxsize=512)(_compile)


def _parse(path: str) -> tuple[str | int, ...]:
    text = path if path.startswith((".", "[")) else f".{path}"
    steps: list[str | int] = []
    position = 0
    while position < len(text):
        step = _STEP.match(text, position)
        if step is None or step.lastgroup is None:
            raise ValueError(
                f"bad path {path!r}: write it like 'spec.containers[0].image' or "
                """'metadata.labels["a.b/c"]', or as a tuple of keys"""
            )
        steps.append(int(step["index"]) if step["index"] else step[step.lastgroup])
        position = step.end()
    return tuple(steps)
