"""Label selectors, field selectors, and the Selection that combines them with namespaces.

A selector is parsed by the API server's rules, so it selects the same objects here as on the server. Its
requirements are sorted, so selectors that differ only in order or spelling are equal and print the same.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from informer._model.object import Object, group_kind
from informer._model.validation import check_namespace, is_label_value, is_qualified_name

Selector: TypeAlias = str | Mapping[str, Any]

_TOKEN = re.compile(r"==|!=|[=!(),<>]|[^ \t\r\n=!(),<>]+")
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", ">": "Gt", "<": "Lt"}
_INTEGER = re.compile(r"[-+]?[0-9]{1,63}")


def _int64(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 else None


# Label selectors


class LabelRequirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...]

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("In", "NotIn"):
            return (value in self.values) == (self.operator == "In")
        if self.operator in ("Exists", "DoesNotExist"):
            return (value is not None) == (self.operator == "Exists")
        number = _int64(str(value))
        if number is None:
            return False
        return number > int(self.values[0]) if self.operator == "Gt" else number < int(self.values[0])

    def __str__(self) -> str:
        if not self.values:
            return self.key if self.operator == "Exists" else f"!{self.key}"
        if len(self.values) > 1:
            return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"
        sign = {"In": "=", "NotIn": "!=", "Gt": ">", "Lt": "<"}[self.operator]
        return f"{self.key}{sign}{self.values[0]}"


@dataclass(frozen=True)
class LabelSelector:
    requirements: tuple[LabelRequirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self.requirements)

    def __str__(self) -> str:
        return ",".join(map(str, self.requirements))


def label_selector(selector: Selector | None) -> LabelSelector:
    """Parse a string, a dict of labels, or a dict with `matchLabels` and `matchExpressions`."""
    if selector is None:
        return LabelSelector()
    if isinstance(selector, str):
        return _parse_labels(selector)
    if not isinstance(selector, Mapping):
        raise TypeError(f"a label selector is a string or a dict, not {type(selector).__name__}")
    requirements = sorted(set(_requirements_of(selector)))
    if not requirements:
        raise ValueError(
            "an empty selector means everything in some parts of Kubernetes and nothing in others: "
            "pass None to select everything"
        )
    return LabelSelector(tuple(requirements))


def _requirements_of(selector: Mapping[str, Any]) -> Iterable[LabelRequirement]:
    labels = selector
    expressions: list[Mapping[str, Any]] = []
    # "matchLabels" with a string as its value is an ordinary label that happens to have that key.
    if any(not isinstance(selector.get(part, ""), str) for part in ("matchLabels", "matchExpressions")):
        if extra := selector.keys() - {"matchLabels", "matchExpressions"}:
            raise ValueError(f"move {sorted(extra)} under matchLabels: a selector cannot mix the two forms")
        labels, expressions = selector.get("matchLabels") or {}, selector.get("matchExpressions") or []
        if not isinstance(labels, Mapping) or not all(isinstance(each, Mapping) for each in expressions):
            raise TypeError("matchLabels is a dict, and matchExpressions is a list of dicts")
    for key, value in labels.items():
        yield _requirement(key, "In", [value])
    for expression in expressions:
        operator, values = expression.get("operator"), expression.get("values") or []
        if operator not in ("In", "NotIn", "Exists", "DoesNotExist"):
            raise ValueError(f"{operator!r} is not an operator: use In, NotIn, Exists or DoesNotExist")
        if isinstance(values, str) or bool(values) != (operator in ("In", "NotIn")):
            raise ValueError("In and NotIn need a list of values, and Exists and DoesNotExist take none")
        yield _requirement(expression.get("key"), operator, values)


def _requirement(key: object, operator: str, values: list[str]) -> LabelRequirement:
    if not isinstance(key, str) or not all(isinstance(value, str) for value in values):
        raise TypeError(f"label keys and values are strings: quote those given for {key!r}")
    if not is_qualified_name(key):
        raise ValueError(f"{key!r} is not a label key: write it like 'app' or 'example.com/app'")
    for value in values:
        if not is_label_value(value):
            raise ValueError(f"{value!r} is not a label value: use up to 63 letters, digits, '-', '_', '.'")
        if operator in ("Gt", "Lt") and _int64(value) is None:
            raise ValueError(f"'<' and '>' compare whole numbers, and {value!r} is not one")
    return LabelRequirement(key, operator, tuple(sorted(set(values))))


@functools.lru_cache(maxsize=256)
def _parse_labels(text: str) -> LabelSelector:
    terms: list[list[str]] = [[]]
    in_list = False
    for token in _TOKEN.findall(text):
        in_list = token == "(" or (in_list and token != ")")
        if token == "," and not in_list:
            terms.append([])
        else:
            terms[-1].append(token)
    try:
        return LabelSelector(() if terms == [[]] else tuple(sorted(set(map(_parse_term, terms)))))
    except ValueError as error:
        raise ValueError(f"bad label selector {text!r}: {error}") from None


def _parse_term(tokens: list[str]) -> LabelRequirement:
    match tokens:
        case [key]:
            return _requirement(key, "Exists", [])
        case ["!", key]:
            return _requirement(key, "DoesNotExist", [])
        case [key, "=" | "==" | "!=" | "<" | ">" as sign, *value] if len(value) <= 1:
            return _requirement(key, _OPERATORS[sign], value or [""])
        case [key, "in" | "notin" as word, "(", *inside, ")"]:
            listed = " ".join(inside)
            if (commas := listed[len(listed.rstrip(", ")) :].count(",")) and commas % 2 == 0:
                raise ValueError("the server refuses a list that ends in ',,': leave out a comma")
            values = [value.strip() for value in listed.split(",")]
            return _requirement(key, _OPERATORS[word], values)
    raise ValueError("write terms like 'a=b', 'a!=b', 'a in (b,c)', 'a' or '!a', with commas between them")


# Field selectors


class FieldRequirement(NamedTuple):
    field: str
    equal: bool
    value: str

    def __str__(self) -> str:
        escaped = re.sub(r"([\\,=])", r"\\\1", self.value)
        return f"{self.field}{'=' if self.equal else '!='}{escaped}"


@dataclass(frozen=True)
class FieldSelector:
    requirements: tuple[FieldRequirement, ...] = ()

    def matches(self, value_of: Callable[[str], str]) -> bool:
        return all((value_of(field) == value) == equal for field, equal, value in self.requirements)

    def __str__(self) -> str:
        return ",".join(map(str, self.requirements))


_FIELD_TERMS = re.compile(r"(?:[^\\,]|\\.?)++", re.DOTALL)
_FIELD_OPERATOR = re.compile(r"!=|==|=")
_FIELD_VALUE = re.compile(r"(?:[^\\,=]|\\[\\,=])*+")


def field_selector(selector: Selector | None) -> FieldSelector:
    """Parse a string, or a dict of the values that fields must have."""
    if selector is None:
        return FieldSelector()
    if isinstance(selector, str):
        terms = _FIELD_TERMS.findall(selector)
    elif not isinstance(selector, Mapping) or not all(isinstance(value, str) for value in selector.values()):
        raise TypeError("a field selector is a string, or a dict whose values are strings")
    elif not selector:
        raise ValueError("an empty field selector is ambiguous: pass None to select everything")
    elif any(not re.fullmatch(r"[^\\,=!]+", field) for field in selector):
        raise ValueError("the keys of a field selector are fields, such as 'spec.nodeName'")
    else:
        terms = [str(FieldRequirement(field, True, value)) for field, value in selector.items()]
    # The server ignores a term with neither field nor value.
    requirements = {each for each in map(_parse_field_term, terms) if each.field or each.value}
    return FieldSelector(tuple(sorted(requirements)))


def _parse_field_term(term: str) -> FieldRequirement:
    operator = _FIELD_OPERATOR.search(term)
    if operator is None or not _FIELD_VALUE.fullmatch(term, operator.end()):
        raise ValueError(
            f"bad field selector term {term!r}: write 'field=value' or 'field!=value', "
            r"with a backslash before any ',', '=' or '\' in the value"
        )
    value = re.sub(r"\\(.)", r"\1", term[operator.end() :])
    return FieldRequirement(term[: operator.start()], operator.group() != "!=", value)


# Selections

# The selectable fields of built-in kinds whose name in a selector differs from their path in the object.
_PATHS = {
    ("", "Pod", "spec.host"): "spec.nodeName",
    ("batch", "Job", "status.successful"): "status.succeeded",
    ("", "Event", "source"): "source.component",
}
# The value that the server gives to these selectable fields when they are absent. For other fields it is "".
_WHEN_ABSENT = {
    ("", "Pod", "spec.hostNetwork"): "false",
    ("", "Node", "spec.unschedulable"): "false",
    ("batch", "Job", "status.successful"): "0",
    ("apps", "ReplicaSet", "status.replicas"): "0",
    ("", "ReplicationController", "status.replicas"): "0",
}


@dataclass(frozen=True)
class Selection:
    """Which objects of a kind a list or an informer covers."""

    namespaces: tuple[str, ...] | None = None  # None means all namespaces.
    labels: LabelSelector = LabelSelector()
    fields: FieldSelector = FieldSelector()

    @classmethod
    def of(
        cls, namespace: str | Iterable[str] | None, labels: Selector | None, fields: Selector | None
    ) -> Selection:
        namespaces = None
        if namespace is not None:
            several = isinstance(namespace, Iterable) and not isinstance(namespace, str)
            namespaces = tuple(sorted(set(map(check_namespace, namespace if several else [namespace]))))
            if not namespaces:
                raise ValueError("an empty list of namespaces could mean all or none: pass None for all")
        return cls(namespaces, label_selector(labels), field_selector(fields))

    def query(self) -> dict[str, str]:
        given = {"labelSelector": str(self.labels), "fieldSelector": str(self.fields)}
        return {name: text for name, text in given.items() if text}

    def includes(self, obj: Object) -> bool:
        """Whether the server would include `obj` in a list with this selection.

        A metadata-only or transformed Object may lack the selected fields, so such an Object is assumed to
        match the field selector.
        """
        if self.namespaces is not None and obj.namespace not in self.namespaces:
            return False
        if not self.labels.matches(obj.labels):
            return False
        return obj.partial or self.fields.matches(lambda field: _field_value(obj, field))


def _field_value(obj: Object, field: str) -> str:
    value = obj.at(_PATHS.get((*group_kind(obj), field), field))
    if value is None:
        return _WHEN_ABSENT.get((*group_kind(obj), field), "")
    return str(value).lower() if isinstance(value, bool) else str(value)
