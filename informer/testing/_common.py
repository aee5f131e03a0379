"""What FakeCluster and ControlPlane share: their `api_client`, their kubeconfig, and reading manifests."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from informer._config.login import chosen_api_clients
from informer._model.body import Body, wire_dict
from informer._runtime import fork


class OfficialClient:
    """Holds an ApiClient of the kubernetes package, and gives a forked child connections of its own."""

    def __init__(self, configuration: Any) -> None:
        from kubernetes.client import ApiClient

        configuration.proxy = None  # A proxy from the environment could not reach a cluster on loopback.
        self.api_client = ApiClient(configuration)
        chosen_api_clients.add(self.api_client)
        fork.register(self)

    def after_fork(self) -> None:
        # Two processes on one kept-alive connection would read each other's replies.
        client = self.api_client
        client.rest_client = type(client.rest_client)(client.configuration)

    def close(self) -> None:
        self.api_client.close()
        self.api_client.rest_client.pool_manager.clear()


def kubeconfig_text(name: str, cluster: dict[str, str], user: dict[str, str], **context: str) -> str:
    """Return a kubeconfig that has one cluster, one user and one context, all called `name`."""
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
    }
    return json.dumps(config, indent=2)


_SUFFIXES = (".yaml", ".yml", ".json")  # kubectl reads the files with these suffixes in a folder.


def manifests_in(source: Body | str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Return the CRDs that `install_crd` was given: one body, or all CRDs in a file or folder."""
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
    # A document may be a List with the objects in its items, as `kubectl get -o yaml` writes it.
    return [
        each
        for document in documents
        for each in document.get("items") or [document]
        if isinstance(each, dict)
    ]


# Reading YAML as Kubernetes does

# The unquoted words that Go reads as true, false or null.
_YAML_WORDS = {
    spelling: value
    for words, value in (("y yes true on", True), ("n no false off", False), ("null ~", None))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|(?P<octal>0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


def _unquoted(loader: Any, node: yaml.Node) -> Any:
    """Give an unquoted YAML scalar the type that Go's parser gives it."""
    text = node.value
    digits = text if text.startswith("_") else text.replace("_", "")
    if text in _YAML_WORDS:
        return _YAML_WORDS[text]
    if found := _INTEGER.fullmatch(digits):
        return int(digits, 8 if found["octal"] else 0)
    if _NOT_FINITE.fullmatch(text):
        raise ValueError
    return float(digits) if _FLOAT.fullmatch(digits) else text


# Go's YAML parser is a port of libyaml. So use PyYAML's libyaml loader, if it has one.
class GoLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Gives unquoted scalars the types that Go does: `1e3` is a number, `y` is true, and a date is text."""

    yaml_implicit_resolvers: Any = {}  # noqa: RUF012  (PyYAML's way to start from none)


GoLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"<<\Z"), ["<"])
GoLoader.add_implicit_resolver("!unquoted", re.compile(""), None)
GoLoader.add_constructor("!unquoted", _unquoted)
