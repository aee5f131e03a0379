"""Writes docs/reference.md from the docstrings."""

import inspect
import re
from pathlib import Path

from tests.docs import surface

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"

_INTRODUCTION = """\
# Reference

Every public name, made from the docstrings by `make docs`. Whatever is not here is private. Times are
seconds. A method that ends in `_async` is the awaitable twin of the one without.

These words in signatures are shorthand. `Body`, `FieldPath`, `Handler`, `IndexBy`, `ResourceLike`,
`Selector`, `Timeout` and `Transform` can be imported from `informer.typing`.

| Word | Stands for |
|---|---|
| `ApiClient` | The kubernetes package's `ApiClient` |
| `Body` | An `Object`, a dict in wire spelling, or a model: official, msgspec, dataclass or pydantic |
| `Collector` | A collector of prometheus-client |
| `Everything` | `EVERYTHING` |
| `FieldPath` | `"spec.containers[0].name"`, or a tuple of keys and positions |
| `Handler` | An `EventHandler`, an `AsyncEventHandler`, or a plain or async function of a `Delta` |
| `IndexBy` | A `FieldPath`, or a function of an `Object` |
| `Key` | Anything hashable |
| `Part` | A factory, informer, controller, elector, `Shards` or other context manager |
| `RequestRecord` | A record with `method`, `path`, `query`, `verb`, `resource` and `status` |
| `ResourceLike` | A name as for kubectl, an official model class, or a `Resource` |
| `Selector` | A string in Kubernetes syntax, or a dict |
| `Setup` | A function of an `Informer` that returns a context manager or None. Both may be async |
| `Sharded` | `Shards` |
| `Timeout` | Seconds, or None for ever. Left out (`...`), it is the factory's `sync_timeout` |
| `Transform` | A function from dict to dict |"""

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
_CONSTANTS = {"EVERYTHING": "For `InformerFactory.informer_set`: every kind that can be watched, but Events."}


class _Written(str):
    __repr__ = str.__str__


def _type(annotation):
    if annotation is inspect.Signature.empty:
        return annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return _Written(re.sub(r"\b(builtins|_\w+)\.", "", text))


def _call(name, signature):
    parameters = [each.replace(annotation=_type(each.annotation)) for each in signature.parameters.values()]
    return f"{name}{inspect.Signature(parameters, return_annotation=_type(signature.return_annotation))}"


def _item(member):
    if member.signature is not None:
        prefix = {"async method": "async ", "classmethod": "classmethod "}.get(member.kind, "")
        head = prefix + _call(member.name, member.signature)
    elif member.kind == "value":
        head = f"{member.name} = {member.detail}"
    else:
        head = f"{member.name}: {_type(member.detail)}" if member.detail else member.name
    return f"- `{head}`" + (f"<br>\n  {' '.join(member.doc.split())}" if member.doc else "")


def _class(name, cls):
    if "ApiError" in surface.bases(cls):  # all its members are in that one's section
        yield surface.doc_of(cls)
        yield "Derives from `ApiError`."
        return
    members = surface.members(cls)
    if (signature := surface.constructor(cls)) is not None:
        yield f"`{_call(name, signature)}`"
    yield surface.doc_of(cls)
    if bases := [base for base in surface.bases(cls) if base != "Generic"]:
        yield f"Derives from {', '.join(f'`{base}`' for base in bases)}."
    if syntax := [f"`{word}`" for method, word in _SYNTAX.items() if method in {m.name for m in members}]:
        yield f"Supports {', '.join(syntax)}."
    yield "\n".join(_item(member) for member in members if member.kind != "operator")


def _paragraphs():
    yield _INTRODUCTION
    for module in surface.MODULES:
        yield f"## Module {module}"
        things = surface.names(module)
        yield ", ".join(f"[{name}](#{name.lower()})" for name in things)
        for name, thing in things.items():
            yield f"### {name}"
            if inspect.isclass(thing):
                yield from _class(name, thing)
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
