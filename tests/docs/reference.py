"""Writes docs/reference.md from the docstrings."""

import enum
import inspect
import re
from pathlib import Path

from tests.docs import surface

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"

_INTRODUCTION = """\
# Reference

This page describes every public name. A name that is not here is private. `make docs` writes the page from
the docstrings. All durations are in seconds. [Concepts](concepts.md) explains words such as replay, term and
catch-up.

The signatures use the type names below. You can import `Body`, `FieldPath`, `Handler`, `IndexBy`,
`Reconcile`, `ResourceLike`, `Selector`, `Timeout` and `Transform` from `informer.typing`.

| Type | Meaning |
|---|---|
| `ApiClient` | The `ApiClient` of the official `kubernetes` package |
| `Body` | An `Object`, a dict like a manifest, or a model (official, msgspec, dataclass or pydantic) |
| `Collector` | A collector of prometheus-client |
| `Everything` | The type of the constant `EVERYTHING` |
| `FieldPath` | A path such as `"spec.containers[0].name"`, or a tuple of keys and list positions |
| `Handler` | An `EventHandler`, an `AsyncEventHandler`, or a plain or async function that takes a `Delta` |
| `IndexBy` | A `FieldPath`, or a function that takes an `Object` |
| `Key` | Any hashable value except None |
| `Part` | Anything that `run` accepts: an informer, or a context manager such as a factory or a controller |
| `Reconcile` | The result of `current_reconcile()`, with `controller`, `key`, `failures` and `reasons` |
| `RequestRecord` | A record with `method`, `path`, `query`, `verb`, `resource` and `status` |
| `ResourceLike` | A kind's name as kubectl accepts it, an official model class, or a `Resource` |
| `Selector` | A string in Kubernetes' selector syntax, or a dict |
| `Setup` | A plain or async function that takes an `Informer` and returns a context manager or None |
| `Timeout` | Seconds, or None for no limit. `...` (Ellipsis) means the factory's `sync_timeout` |
| `Transform` | A function that takes a dict and returns a dict |"""

_SYNTAX = {
    "__enter__": "with",
    "__aenter__": "async with",
    "__iter__": "for",
    "__aiter__": "async for",
    "__len__": "len()",
    "__contains__": "in",
    "__getitem__": "[]",
    "__call__": "()",
    "__lt__": "<",
    "__and__": "&",
    "__or__": "|",
    "__invert__": "~",
}
_CONSTANTS = {"EVERYTHING": "Pass this to `InformerFactory.informer_set` to watch every kind, except Events."}
# The sentence with which the docstring of an async method points to the blocking method.
_POINTER_TO_BLOCKING = re.compile(r"^(The async version of `\w+`|`\w+` for a coroutine)\.\s*")


class _Written(str):
    __repr__ = str.__str__


def _type(annotation):
    if annotation is inspect.Signature.empty:
        return annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = text.replace("Sharded", "Shards")  # Shards is the only class with that protocol.
    return _Written(re.sub(r"\b(builtins|rawjson|_\w+)\.", "", text))


def _default(value):
    if isinstance(value, enum.StrEnum):
        return _Written(f"{type(value).__name__}.{value.name}")
    return value


def _call(name, signature):
    parameters = [
        each.replace(annotation=_type(each.annotation), default=_default(each.default))
        for each in signature.parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters, return_annotation=_type(signature.return_annotation))}"


def _declaration(member):
    if member.signature is not None:
        prefix = {"async method": "async ", "classmethod": "classmethod "}.get(member.kind, "")
        return f"`{prefix}{_call(member.name, member.signature)}`"
    if member.kind == "value":
        return f"`{member.name} = {member.detail}`"
    return f"`{member.name}: {_type(member.detail)}`" if member.detail else f"`{member.name}`"


def _async_versions(members):
    """Map the name of a method to its `_async` version, if that version takes the same arguments."""
    by_name = {member.name: member for member in members}
    return {
        member.name: other
        for member in members
        if (other := by_name.get(f"{member.name}_async"))
        and other.signature.parameters == member.signature.parameters
    }


def _members(class_name, members, described):
    """Yield a list of the members that need no text here, and then a section for each other member.

    `described` holds each member that has a section already, with the name of its class. A member that two
    classes share gets a section in the first class, and a link in the second.
    """
    async_versions = _async_versions(members)
    listed, sections = [], []
    for member in members:
        if member.kind == "operator" or member in async_versions.values():
            continue
        other = async_versions.get(member.name)
        if owner := next((name for name, earlier in described if earlier == member), None):
            target = f"[`{owner}.{member.name}`](#{owner.lower()}{member.name})"
            listed.append(f"- `{member.name}` is the same as {target}.")
        elif member.doc or other:
            described.append((class_name, member))
            sections += [f"#### {class_name}.{member.name}", _declaration(member), member.doc]
            if other:
                more = _POINTER_TO_BLOCKING.sub("", other.doc)
                sections.append(f"The async version is `{other.name}`. {more}".strip())
        else:
            listed.append(f"- {_declaration(member)}")
    if listed:
        yield "Members, besides those with a section below:" if sections else "Members:"
        yield "\n".join(listed)
    yield from sections


def _class(name, cls, described):
    if "ApiError" in surface.bases(cls):  # The section on ApiError has all the members of such a class.
        yield surface.doc_of(cls)
        yield f"Derives from `{surface.bases(cls)[0]}`."
        return
    members = surface.members(cls)
    if (signature := surface.constructor(cls)) is not None:
        yield f"`{_call(name, signature)}`"
    yield surface.doc_of(cls)
    if bases := [base for base in surface.bases(cls) if base != "Generic"]:
        yield f"Derives from {', '.join(f'`{base}`' for base in bases)}."
    if syntax := [f"`{word}`" for method, word in _SYNTAX.items() if method in {m.name for m in members}]:
        yield f"Supports {', '.join(syntax)}."
    yield from _members(name, members, described)


def _paragraphs():
    yield _INTRODUCTION
    described = []
    for module in surface.MODULES:
        yield f"## Module {module}"
        things = surface.names(module)
        yield ", ".join(f"[{name}](#{name.lower()})" for name in things)
        for name, thing in things.items():
            yield f"### {name}"
            if inspect.isclass(thing):
                yield from _class(name, thing, described)
            elif inspect.isfunction(thing):
                prefix = "async " if inspect.iscoroutinefunction(thing) else ""
                yield f"`{prefix}{_call(name, inspect.signature(thing))}`"
                yield surface.doc_of(thing)
            else:
                yield _CONSTANTS.get(name) or surface.doc_of_constant(module, name)
    yield "## pytest fixtures"
    for name, doc in surface.fixtures().items():
        yield f"### {name}"
        yield doc


def render():
    return "\n\n".join(filter(None, _paragraphs())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
