"""To and from the models of the kubernetes package, which is imported only when one is asked for."""

from __future__ import annotations

import functools
import re
from types import SimpleNamespace
from typing import Any

import msgspec

from informer._model.names import split_api_version

_MODEL_NAME = re.compile(r"(?P<prefix>[A-Z][a-z]+)?(?P<version>V\d+(?:(?:alpha|beta)\d+)?)(?P<kind>[A-Z]\w*)")


def is_built_in_group(group: str) -> bool:
    return "." not in group or group.endswith(".k8s.io")


def is_model(cls: type) -> bool:
    return hasattr(cls, "openapi_types") and hasattr(cls, "attribute_map")


def kind_of_model(cls: type) -> tuple[str, str, str]:
    """The group's prefix (mostly ""), version and kind in a model's name."""
    for base in cls.__mro__:
        if is_model(base) and (name := _MODEL_NAME.fullmatch(base.__name__)):
            return name["prefix"] or "", name["version"].lower(), name["kind"]
    raise TypeError(f"{cls.__name__} is not a model of the kubernetes package, such as V1Pod")


def model_for(api_version: str, kind: str) -> type:
    from kubernetes.client import models

    group, version = split_api_version(api_version)
    name = f"{version.capitalize()}{kind}"
    prefix = (group or "core").partition(".")[0].capitalize()
    found: type | None = getattr(models, prefix + name, None) or getattr(models, name, None)
    if found is None or not is_built_in_group(group):
        raise TypeError(
            f"the kubernetes package has no model for {kind} of {api_version}: "
            "pass to_model() a dataclass, msgspec Struct or pydantic model, or use to_dict()"
        )
    return found


@functools.cache
def _converter() -> Any:
    from kubernetes.client import ApiClient, Configuration

    return ApiClient(Configuration())


def build_model(cls: type, text: bytes) -> Any:
    if is_model(cls):
        if hasattr(cls, "from_dict"):
            return cls.from_dict(msgspec.json.decode(text))
        return _converter().deserialize(SimpleNamespace(data=text), cls)
    if hasattr(cls, "model_validate_json"):
        return cls.model_validate_json(text)
    return msgspec.json.decode(text, type=cls)


def model_to_wire(model: object) -> Any:
    return _converter().sanitize_for_serialization(model)
