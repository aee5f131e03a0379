"""Paths to fields, such as `spec.containers[*].image`, and reading one out of JSON bytes.

Keys often have dots, as in `data.app.conf`. So where a path that is written with dots finds nothing, the rest
of the path is tried as one key, in each map on the way.
"""

from __future__ import annotations

import functools
import re
from typing import Any, TypeAlias, TypedDict

import msgspec

from informer._model import rawjson
from informer._model.text import printable

FieldPath: TypeAlias = str | tuple[str | int, ...]

MISSING: Any = object()
_EACH = "[*]"
_MAX_STEPS = 64
_STRING_MAPS = (("metadata", "labels"), ("metadata", "annotations"))
_make_typed_dict: Any = TypedDict
_STEP = re.compile(
    r"""\.(?P<key>[^.\[\]]+) | (?P<each>\[\*\])
        | \[ (?: (?P<index>-?[0-9]{1,18}) | "(?P<double>[^"]*)" | '(?P<single>[^']*)' ) \]""",
    re.VERBOSE,
)


class CompiledPath:
    """A parsed path, with a decoder that builds what lies on it and skips the rest."""

    __slots__ = ("_decode", "_last_keys", "_only_keys", "steps")

    def __init__(self, steps: tuple[str | int, ...], last_keys: dict[int, str]) -> None:
        self.steps = steps
        self._last_keys = last_keys  # by position: the key that may stand for all the steps from there on
        self._only_keys = all(isinstance(step, str) and step != _EACH for step in steps)
        shape: Any = Any
        for position, step in reversed(list(enumerate(steps))):
            if isinstance(step, int) or step == _EACH:
                shape = list[shape]
            else:
                last_key = {last_keys[position]: Any} if position in last_keys else {}
                shape = _make_typed_dict("Step", {step: shape, **last_key}, total=False)
        self._decode = msgspec.json.Decoder(shape).decode

    def read(self, text: bytes) -> Any:
        """The value at this path, or MISSING."""
        try:
            value = self._decode(text)
        except (msgspec.ValidationError, RecursionError):
            # Something on the way has another type than the path expects, or a neighbour is very deep.
            return self.walk(msgspec.Raw(text))
        if not self._only_keys:
            return self.walk(value)
        found = value
        for step in self.steps:  # the decoder has made sure that each is taken from a dict
            if (found := found.get(step, MISSING)) is MISSING:
                return self.walk(value) if self._last_keys else MISSING
        return found

    def walk(self, value: Any, start: int = 0) -> Any:
        """Take the steps from `start` on. `value` is decoded, or Raw, which is opened one level at a time."""
        steps, under_last_key = self.steps, MISSING
        for position in range(start, len(steps)):
            step = steps[position]
            if type(value) is msgspec.Raw:
                value = _open(value)
            if isinstance(step, int):
                if not isinstance(value, list) or not -len(value) <= step < len(value):
                    return MISSING
                value = value[step]
            elif step == _EACH:
                if not isinstance(value, list):
                    return MISSING
                found = [each for item in value if (each := self.walk(item, position + 1)) is not MISSING]
                return [leaf for each in found for leaf in each] if _EACH in steps[position + 1 :] else found
            elif isinstance(value, dict):
                if position in self._last_keys:
                    under_last_key = value.get(self._last_keys[position], under_last_key)
                if (value := value.get(step, MISSING)) is MISSING:
                    value = under_last_key
                    break
            else:
                value = under_last_key
                break
        return rawjson.decode(value) if type(value) is msgspec.Raw else value


def _open(text: msgspec.Raw) -> Any:
    first = bytes(memoryview(text)[:1])
    return rawjson.members(text) if first == b"{" else rawjson.elements(text) if first == b"[" else None


def path_text(steps: tuple[object, ...]) -> str:
    """A path as an error shows it, such as `spec.ports[0].name`."""
    text = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return printable(text.removeprefix("."), 300)


def compile_path(path: FieldPath) -> CompiledPath:
    try:
        return _compile_cached(path)
    except TypeError:
        return _compile(path)  # what cannot be hashed gets the same message as any other wrong type


def _compile(path: FieldPath) -> CompiledPath:
    steps, dotted = _parse(path) if isinstance(path, str) else (path, 0)
    if not isinstance(steps, tuple) or not all(type(step) is int or isinstance(step, str) for step in steps):
        raise TypeError("a path is a string like 'spec.nodeName', or a tuple of keys and list positions")
    if not steps or not isinstance(steps[0], str) or steps[0] == _EACH or len(steps) > _MAX_STEPS:
        raise ValueError(f"a path starts with a field, such as 'spec', and has at most {_MAX_STEPS} steps")
    # kubectl's spelling, with a backslash before each dot of a key, is understood too.
    last_keys = {
        position: ".".join(map(str, steps[position:])).replace("\\.", ".")
        for position in range(max(len(steps) - dotted, 1), len(steps) - 1)
    }
    if steps[:2] in _STRING_MAPS and 2 in last_keys:  # These hold only strings, so the rest must be the key.
        return CompiledPath((*steps[:2], last_keys[2]), {})
    return CompiledPath(steps, {} if steps[:2] in _STRING_MAPS else last_keys)


# This cache has no lock that a fork could leave held.
_compile_cached = functools.lru_cache(maxsize=512)(_compile)


def _parse(path: str) -> tuple[tuple[str | int, ...], int]:
    """The steps, and how many at the end are written with dots rather than brackets."""
    text = path if path.startswith((".", "[")) else f".{path}"
    steps: list[str | int] = []
    position = dotted = 0
    while position < len(text):
        step = _STEP.match(text, position)
        if step is None or step.lastgroup is None:
            raise ValueError(
                f"bad path {path!r}: write it like 'spec.containers[0].image' or "
                """'metadata.labels["a.b/c"]', or as a tuple of keys"""
            )
        steps.append(int(step["index"]) if step["index"] else step[step.lastgroup])
        position, dotted = step.end(), dotted + 1 if step["key"] else 0
    return tuple(steps), dotted
