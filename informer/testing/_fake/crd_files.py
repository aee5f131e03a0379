"""What `install_crd` takes: one CustomResourceDefinition, or the path of files with some."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import yaml

from informer._model.body import Body, wire_dict
from informer.testing._fake.bodies import GoLoader

_SUFFIXES = (".yaml", ".yml", ".json")  # those that kubectl reads in a folder


def manifests_in(source: Body | str | os.PathLike[str]) -> list[dict[str, Any]]:
    if not isinstance(source, str | os.PathLike):
        return [wire_dict(source)]
    path = Path(source)
    files = [each for each in sorted(path.iterdir()) if each.suffix in _SUFFIXES] if path.is_dir() else [path]
    found = [
        each for file in files for each in _objects_in(file) if each.get("kind") == "CustomResourceDefinition"
    ]
    if not found:
        hint = f": only its own {', '.join(_SUFFIXES)} files are read" if path.is_dir() else ""
        raise ValueError(f"{path} holds no CustomResourceDefinition{hint}")
    return [wire_dict(each) for each in found]


def _objects_in(file: Path) -> list[dict[str, Any]]:
    try:
        with file.open("rb") as stream:
            documents = [each for each in yaml.load_all(stream, GoLoader) if isinstance(each, dict)]
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{file} is not YAML; if it is a template, render it first: {error}") from None
    # `kubectl get -o yaml` writes a List.
    return [
        each
        for document in documents
        for each in document.get("items") or [document]
        if isinstance(each, dict)
    ]
