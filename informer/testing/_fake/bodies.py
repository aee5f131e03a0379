"""From the bytes of a body to a JSON value, as the real server's two parsers read them."""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec
import yaml

from informer.testing._fake.status import Failure

_WORDS = {
    spelling: value
    for words, value in (("y yes true on", True), ("n no false off", False), ("null ~", None))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|(?P<octal>0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_ESCAPED_SLASH = re.compile(r"(?<!\\)(\\\\)*\\/")


def from_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError as error:
        why = str(error)
    try:
        # Go puts U+FFFD in place of a byte that is not UTF-8, and of half a surrogate pair.
        text = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
        return msgspec.json.decode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except ValueError:
        raise Failure(400, f"the body is not valid JSON: {why}") from None


def from_yaml(body: bytes) -> Any:
    """The first document. JSON gets no special treatment, so YAML folds or refuses some of its characters."""
    try:
        if b"\\/" in body and _has_escaped_slash(body.decode()):
            raise ValueError
        document = next(yaml.load_all(body, GoLoader), None)
        return msgspec.json.decode(json.dumps(document, ensure_ascii=False))
    except (yaml.YAMLError, TypeError, ValueError):
        # The parser's own message would quote the body, which may be a Secret.
        raise Failure(400, "the body is not valid YAML, which is how even JSON is read in an apply") from None


def _has_escaped_slash(text: str) -> bool:
    """JSON and PyYAML know the escape \\/, but Go's YAML parser does not."""
    quoted = (token for token in yaml.scan(text, GoLoader) if getattr(token, "style", "") == '"')
    return any(_ESCAPED_SLASH.search(text, token.start_mark.index, token.end_mark.index) for token in quoted)


def _unquoted(loader: Any, node: yaml.Node) -> Any:
    text = node.value
    digits = text if text.startswith("_") else text.replace("_", "")
    if text in _WORDS:
        return _WORDS[text]
    if found := _INTEGER.fullmatch(digits):
        return int(digits, 8 if found["octal"] else 0)
    if _NOT_FINITE.fullmatch(text):
        raise ValueError
    return float(digits) if _FLOAT.fullmatch(digits) else text


# Go's parser is a port of libyaml, which PyYAML uses where it was built with it.
class GoLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Gives unquoted scalars the types that Go does: `1e3` is a number, `y` is true, and a date is text."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012  (PyYAML's way to start from none)


GoLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"<<\Z"), ["<"])
GoLoader.add_implicit_resolver("!unquoted", re.compile(""), None)
GoLoader.add_constructor("!unquoted", _unquoted)
