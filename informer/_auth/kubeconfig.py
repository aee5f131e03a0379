"""Reads and merges kubeconfig files as kubectl does.

The kubernetes package's own merger lets the last `current-context` win, refuses empty files, and
quotes whole entries, tokens included, in its errors.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from informer._model.errors import ConfigError

_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_TYPES: dict[str, type] = {
    **dict.fromkeys((*_PATH_KEYS, "server", "proxy-url", "tls-server-name", "cluster", "user"), str),
    **dict.fromkeys(("certificate-authority-data", "client-certificate-data", "client-key-data"), str),
    **dict.fromkeys(("namespace", "token", "username", "password", "as", "as-uid"), str),
    **dict.fromkeys(("insecure-skip-tls-verify", "disable-compression"), bool),
    **dict.fromkeys(("exec", "auth-provider", "as-user-extra"), dict),
    "as-groups": list,
}
_TLS_SETTINGS = {"certificate-authority", "certificate-authority-data", "insecure-skip-tls-verify"}
_WANTED = {str: "text, in quotes", bool: "true or false, unquoted", dict: "a mapping", list: "a list"}
# Booleans to Go's YAML, and text to PyYAML.
_SHORT_BOOLEANS = {"y": True, "Y": True, "n": False, "N": False}


@dataclass(frozen=True)
class Entry:
    """One named cluster, user or context. `path` is its file, if it has one."""

    kind: str
    name: str
    path: str | None
    value: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}" in {self.path or "the kubeconfig"}'

    def settings(self) -> dict[str, Any]:
        """The fields that are set, checked, with paths made absolute."""
        result = {}
        for key, value in self.value.items():
            if value is None or value == "":
                continue
            kind = _TYPES.get(key, object)
            if key in ("cluster", "user"):  # Names only have to match each other.
                value = str(value)
            elif kind is bool and isinstance(value, str):
                value = _SHORT_BOOLEANS.get(value, value)
            if not isinstance(value, kind):
                raise ConfigError(f"The {self} has an unusable {key}: make it {_WANTED[kind]}.")
            result[key] = self.resolve(str(value)) if key in _PATH_KEYS else value
        return result

    def resolve(self, path: str) -> str:
        return os.path.abspath(os.path.join(os.path.dirname(self.path or ""), os.path.expanduser(path)))

    def reread(self) -> Entry | None:
        """As its file has it now. None if it is gone, or the file is half written."""
        if self.path is None:
            return self
        # A pipe, as from a shell's <(...), can be read only once.
        if os.path.isfile(self.path):
            with suppress(ConfigError):
                if entry := Kubeconfig([self.path]).entries[self.kind].get(self.name):
                    entry.settings()
                    return entry
        return None


@dataclass(frozen=True)
class Context:
    namespace: str
    cluster: Entry
    user: Entry


class Kubeconfig:
    """Several files as one. The first to define a name, or `current-context`, wins."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._where = ", ".join(paths)
        self.current = ""
        self.entries: dict[str, dict[str, Entry]] = {"cluster": {}, "user": {}, "context": {}}
        for path in paths:
            document = read_document(path)
            self.current = self.current or str(document.get("current-context") or "")
            for kind, known in self.entries.items():
                for name, entry in _entries(document, kind, path).items():
                    known.setdefault(name, entry)

    def context(self, name: str | None) -> Context:
        if not any(self.entries.values()):
            raise ConfigError(
                f"The kubeconfig {self._where} is empty. Fetch the cluster's credentials again."
            )
        name = name or self.current
        if not name and name not in self.entries["context"]:
            raise ConfigError(
                f"The kubeconfig {self._where} has no current-context. Name a context, or choose one with "
                f"`kubectl config use-context`. {self._known('context')}"
            )
        settings = self._entry("context", name).settings()
        cluster = self._entry("cluster", settings.get("cluster", ""))
        if "server" not in cluster.settings():
            raise ConfigError(f"The {cluster} has no server. Add its address, as https://host:port.")
        server, user_name = cluster.settings()["server"], settings.get("user", "")
        user = Entry("user", "", None, {})
        # kubectl sends no credentials without TLS, so there it does not mind if the user is missing.
        if user_name in self.entries["user"] or (user_name and server.lower().startswith("https:")):
            user = self._entry("user", user_name)
        # To kubectl, `localhost:8001` is plain HTTP. Beside a CA or credentials it is surely a slip.
        if "://" not in server and not user.settings() and not _TLS_SETTINGS & cluster.settings().keys():
            cluster = Entry("cluster", cluster.name, None, cluster.value | {"server": f"http://{server}"})
        return Context(settings.get("namespace", "default"), cluster, user)

    def namespace_only(self, name: str | None) -> str | None:
        """The namespace of a context that names no cluster and no user, "" if it has none. Else None."""
        context = self.entries["context"].get(name or self.current)
        if context is None or {"cluster", "user"} & context.settings().keys():
            return None
        return str(context.settings().get("namespace", ""))

    def _entry(self, kind: str, name: str) -> Entry:
        if name not in self.entries[kind]:
            quoted = json.dumps(name, ensure_ascii=False)
            raise ConfigError(f"The kubeconfig {self._where} has no {kind} {quoted}. {self._known(kind)}")
        return self.entries[kind][name]

    def _known(self, kind: str) -> str:
        names = list(self.entries[kind])
        listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        return f"Its {kind}s are: {listed}." if names else f"It defines no {kind}s."


def default_paths() -> list[str] | None:
    """The existing files that KUBECONFIG names; None if it is not set."""
    named = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    return existing(named) if named else None


def existing(paths: Sequence[str]) -> list[str]:
    absolute = dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths if path)
    return [path for path in absolute if os.path.exists(path)]


def parse_document(text: str) -> Any:
    import yaml

    with suppress(ValueError):
        return json.loads(text)  # Not all JSON is YAML to PyYAML: it refuses tabs.
    return next(yaml.load_all(text, _yaml_loader()), None)


@functools.cache
def _yaml_loader() -> Any:
    """To Go's YAML, `=` and `12:30` are text. PyYAML would refuse the first, and read the second as 750."""
    import yaml

    def number_or_text(loader: Any, node: Any) -> Any:
        return node.value if ":" in node.value else yaml.SafeLoader.yaml_constructors[node.tag](loader, node)

    loader: Any = type("KubeconfigLoader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_constructor("tag:yaml.org,2002:value", yaml.SafeLoader.construct_yaml_str)
    loader.add_constructor("tag:yaml.org,2002:int", number_or_text)
    loader.add_constructor("tag:yaml.org,2002:float", number_or_text)
    return loader


def read_document(path: str) -> dict[str, Any]:
    import yaml

    # No error is chained or quoted: YAML's and the codecs' errors hold the text, and so the tokens.
    try:
        with open(path, "rb") as file:
            data = file.read()
        text = data.decode(json.detect_encoding(data))
        document = parse_document(text)
        if document is None or isinstance(document, dict):
            return document or {}
        problem = "it is not a mapping of clusters, users and contexts"
    except OSError as error:
        problem = str(error.strerror)
    except UnicodeError:
        problem = "it is neither UTF-8 nor UTF-16 text"
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = "it is not valid YAML or JSON"
        if mark := getattr(error, "problem_mark", None):
            problem += f" at line {mark.line + 1}, column {mark.column + 1}"
            character = "".join(text.split("\n")[mark.line : mark.line + 1])[mark.column : mark.column + 1]
            problem += {"\t": " (a tab)", "`": " (a Markdown fence)"}.get(character, "")
    raise ConfigError(f"The kubeconfig {path} cannot be read: {problem}. Correct it, or name another file.")


def _entries(document: dict[str, Any], kind: str, path: str) -> dict[str, Entry]:
    items = document.get(f"{kind}s") or []
    if not isinstance(items, list) or not all(
        isinstance(item, dict) and isinstance(item.get(kind) or {}, dict) for item in filter(None, items)
    ):
        raise ConfigError(
            f"In the kubeconfig {path}, {kind}s must be a list of `name` and `{kind}` mappings."
        )
    entries: dict[str, Entry] = {}
    for item in filter(None, items):
        name = item.get("name")
        entry = Entry(kind, "" if name is None else str(name), path, item.get(kind) or {})
        if entries.setdefault(entry.name, entry) != entry:
            raise ConfigError(f"The {entry} is defined twice, differently. Remove or rename one.")
    return entries
