"""Finds what is public. The reference and the record of the API are both made from this."""

import ast
import enum
import importlib
import inspect
import itertools
import re
import textwrap
from dataclasses import dataclass

MODULES = (
    "informer",
    "informer.predicates",
    "informer.finalizers",
    "informer.monitoring",
    "informer.testing",
)

# The library makes these, so their constructors are not public.
_HANDED_OUT = {"DeltaStream", "Informer", "InformerSet", "InformerStatus", "Object", "Subscription"}
_OPERATOR = re.compile(r"__(a?enter|a?iter|a?next|len|contains|getitem|call|lt|r?and|r?or|invert)__")


@dataclass(frozen=True)
class Member:
    name: str
    kind: str  # method, async method, classmethod, attribute, value or operator
    signature: inspect.Signature | None = None
    detail: str = ""  # an attribute's type, or an enum's value
    doc: str = ""


def names(module_name):
    module = importlib.import_module(module_name)
    return {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}


def fixtures():
    plugin = importlib.import_module("informer.testing._plugin")
    return {
        node.name: ast.get_docstring(node) or ""
        for node in ast.parse(inspect.getsource(plugin)).body
        if isinstance(node, ast.FunctionDef)
        and not node.name.startswith("_")
        and any("fixture" in ast.unparse(each) for each in node.decorator_list)
    }


def doc_of(thing):
    """Its own docstring. Those that Python makes up or inherits differ between versions."""
    if inspect.isclass(thing):
        doc = vars(thing).get("__doc__") or ""
        return "" if doc.startswith(f"{thing.__name__}(") else inspect.cleandoc(doc)
    return inspect.cleandoc(thing.__doc__ or "")


def doc_of_constant(module_name, name):
    """The string that follows its assignment."""
    body = ast.parse(inspect.getsource(importlib.import_module(module_name))).body
    for node, after in itertools.pairwise(body):
        target = node.target if isinstance(node, ast.AnnAssign) else None
        if target is not None and ast.unparse(target) == name and isinstance(after, ast.Expr):
            return inspect.cleandoc(ast.literal_eval(after.value))
    return ""


def bases(cls):
    """What a user may catch it as, or test it for."""
    public = [thing for module in MODULES for thing in names(module).values()]
    return [
        base.__name__
        for base in cls.__mro__[1:]
        if any(base is thing for thing in public)
        or base.__name__ in ("Exception", "TimeoutError", "Mapping", "StrEnum", "Protocol", "Generic")
    ]


def constructor(cls):
    if cls.__name__ in _HANDED_OUT or issubclass(cls, enum.Enum) or "Protocol" in bases(cls):
        return None
    if hasattr(cls, "__struct_fields__"):
        written = vars(cls)["__annotations__"]
        parameters = inspect.signature(cls).parameters.values()
        return inspect.Signature([each.replace(annotation=written[each.name]) for each in parameters])
    if inspect.isfunction(cls.__init__):
        return _without_self(cls.__init__).replace(return_annotation=inspect.Signature.empty)
    return None


def members(cls):
    """Its own and its inherited members, in the order in which they are written."""
    if issubclass(cls, enum.Enum):
        return [Member(each.name, "value", detail=repr(each.value)) for each in cls]
    found = {}
    for owner in cls.__mro__:
        if owner.__module__.split(".")[0] == "informer":
            for member in _members_of(owner):
                found.setdefault(member.name, member)
    return list(found.values())


def _members_of(cls):
    for name, annotation in vars(cls).get("__annotations__", {}).items():
        if not name.startswith("_"):
            yield Member(name, "attribute", detail=str(annotation))
    if inspect.isfunction(init := vars(cls).get("__init__")) and not hasattr(cls, "__dataclass_fields__"):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and ast.unparse(node.value) == "self" and not node.attr.startswith("_"):
                yield Member(node.attr, "attribute")
    for name, value in vars(cls).items():
        if _OPERATOR.fullmatch(name):
            yield Member(name, "operator")
        elif name.startswith("_"):
            continue
        elif isinstance(value, property):
            # One with no type is there only to raise an error that shows the right spelling.
            if returns := value.fget.__annotations__.get("return"):
                yield Member(name, "attribute", detail=str(returns), doc=doc_of(value))
        elif isinstance(value, classmethod):
            yield Member(name, "classmethod", _without_self(value.__func__), doc=doc_of(value.__func__))
        elif inspect.isfunction(value):
            kind = "async method" if inspect.iscoroutinefunction(value) else "method"
            yield Member(name, kind, _without_self(value), doc=doc_of(value))


def _without_self(function):
    signature = inspect.signature(function)
    return signature.replace(parameters=list(signature.parameters.values())[1:])
