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
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote

from informer._model.errors import ConfigError
from informer._runtime.log import log

_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_TYPES: dict[str, type] = {
    **dict.fromkeys((*_PATH_KEYS, "server", "proxy-url", "tls-server-name", "cluster", "user"), str),
    **dict.fromkeys(("certificate-authority-data", "client-certificate-data", "client-key-data"), str),
    **dict.fromkeys(("namespace", "token", "username", "password", "as", "as-uid"), str),
    **dict.fromkeys(("insecure-skip-tls-verify", "disable-compression"), bool),
    **dict.fromkeys(("exec", "auth-provider", "as-user-extra"), dict),
    "as-groups": list,
}
_IMPERSONATION_KEYS = ("as", "as-uid", "as-groups", "as-user-extra")
# The pairs of fields that kubectl refuses together.
_CONFLICTING_KEYS = (
    *((key, f"{key}-data") for key in ("certificate-authority", "client-certificate", "client-key")),
    ("token", "username"),
    ("token", "password"),
    ("tokenFile", "username"),
    ("exec", "auth-provider"),
)
_TYPE_DESCRIPTIONS = {
    str: "text, in quotes",
    bool: "true or false, unquoted",
    dict: "a mapping",
    list: "a list",
}
# kubectl's YAML parser reads these as booleans, but PyYAML reads them as text.
_SHORT_BOOLEANS = {"y": True, "Y": True, "n": False, "N": False}


@dataclass(frozen=True)
class Entry:
    """One named cluster, user or context of a kubeconfig. `path` is the file that defines it, if any."""

    kind: str
    name: str
    path: str | None
    value: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}" in {self.path or "the kubeconfig"}'

    def settings(self) -> dict[str, Any]:
        """The fields that are set, with paths made absolute. Raises if a field has the wrong type."""
        result = {}
        for key, value in self.value.items():
            if value is None or value == "":
                continue
            kind = _TYPES.get(key, object)
            if key in ("cluster", "user"):  # YAML may have read a name as a number, which is harmless.
                value = str(value)
            elif kind is bool and isinstance(value, str):
                value = _SHORT_BOOLEANS.get(value, value)
            if not isinstance(value, kind):
                raise ConfigError(f"The {self} has an unusable {key}: make it {_TYPE_DESCRIPTIONS[kind]}.")
            if key == "server" and "://" not in str(value):  # To kubectl, `localhost:8001` is plain HTTP.
                value = f"http://{value}"
            result[key] = self.resolve(str(value)) if key in _PATH_KEYS else value
        return result

    def check_unambiguous(self) -> None:
        """Raise if two fields contradict each other, such as a token and a password."""
        settings = self.settings()
        for one, other in _CONFLICTING_KEYS:
            if one in settings and other in settings:
                raise ConfigError(f"The {self} has both {one} and {other}. Remove one of them.")

    def impersonation(self) -> list[tuple[str, str]]:
        """The Impersonate-* request headers for a user's `as` fields."""
        settings = replace(self, value={key: self.value.get(key) for key in _IMPERSONATION_KEYS}).settings()
        if "as" not in settings and (given := [key for key in settings if settings[key]]):
            raise ConfigError(f"The {self} has {given[0]} but no `as`. Name the user to impersonate.")
        names = {"as": "Impersonate-User", "as-uid": "Impersonate-Uid"}
        headers = [(header, settings[key]) for key, header in names.items() if key in settings]
        headers += [("Impersonate-Group", str(group)) for group in settings.get("as-groups", ())]
        for key, values in settings.get("as-user-extra", {}).items():
            for value in values if isinstance(values, list) else [values]:
                headers.append((f"Impersonate-Extra-{quote(str(key), safe='')}", str(value)))
        return headers

    def resolve(self, path: str) -> str:
        """Make a path absolute. A relative path starts from the folder of this entry's kubeconfig."""
        return os.path.abspath(os.path.join(os.path.dirname(self.path or ""), os.path.expanduser(path)))

    def reread(self) -> Entry | None:
        """Read this entry from its file again. Returns None if the entry is gone or is unusable now."""
        if self.path is None:
            return self
        # Only a regular file is read again. A pipe, as from a shell's <(...), can be read only once.
        if os.path.isfile(self.path):
            with suppress(ConfigError):
                if entry := Kubeconfig([self.path]).entries[self.kind].get(self.name):
                    entry.settings()  # This raises if a field is unusable.
                    return entry
        return None


@dataclass(frozen=True)
class Context:
    name: str
    namespace: str  # empty if the context names none
    cluster: Entry
    user: Entry


class Kubeconfig:
    """Several kubeconfig files, merged. For each name, and for `current-context`, the first file counts."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = ", ".join(paths)
        self.current = ""
        self.entries: dict[str, dict[str, Entry]] = {"cluster": {}, "user": {}, "context": {}}
        for path in paths:
            document = read_document(path)
            self.current = self.current or str(document.get("current-context") or "")
            for kind, known in self.entries.items():
                for name, entry in _entries(document, kind, path).items():
                    known.setdefault(name, entry)

    def context(self, name: str | None) -> Context:
        """The context of this name, or else the current context, with its cluster and its user."""
        if not any(self.entries.values()):
            raise ConfigError(
                f"The kubeconfig {self._paths} is empty. Fetch the cluster's credentials again."
            )
        name = name or self.current
        if not name and name not in self.entries["context"]:
            raise ConfigError(
                f"The kubeconfig {self._paths} has no current-context. Name a context, or choose one with "
                f"`kubectl config use-context`. {self._describe_names('context')}"
            )
        settings = self._entry("context", name).settings()
        cluster = self._entry("cluster", settings.get("cluster", ""))
        if "server" not in cluster.settings():
            raise ConfigError(f"The {cluster} has no server. Add its address, as https://host:port.")
        server, user_name = cluster.settings()["server"], settings.get("user", "")
        user = Entry("user", "", None, {})
        # A user that is named but not defined is an error only for an https server. This follows kubectl,
        # which sends no credentials over plain HTTP.
        if user_name in self.entries["user"] or (user_name and server.lower().startswith("https:")):
            user = self._entry("user", user_name)
        return Context(name, settings.get("namespace", ""), cluster, user)

    def context_names(self, wanted: list[str] | None) -> list[str]:
        """Return `wanted`, or the names of all contexts. Raises if a context is missing, or there is none."""
        if wanted is not None:
            return [self._entry("context", name).name for name in wanted]
        names = []
        for name in self.entries["context"]:
            if name and name.isprintable():
                names.append(name)
            else:
                log.warning("A context whose name is empty or not printable is left out", context=repr(name))
        if not names:
            raise ConfigError(f"The kubeconfig {self._paths} has no contexts. Add one for each cluster.")
        return names

    def namespace_only(self, name: str | None) -> str | None:
        """If the context names no cluster and no user, return its namespace, which may be "".

        Return None for any other context, and for a context that does not exist.
        """
        context = self.entries["context"].get(name or self.current)
        if context is None or {"cluster", "user"} & context.settings().keys():
            return None
        return str(context.settings().get("namespace", ""))

    def chooses_no_context(self) -> bool:
        """Whether `current-context` is unset, and no context has the empty name that it would match."""
        return not self.current and "" not in self.entries["context"]

    def _entry(self, kind: str, name: str) -> Entry:
        if name not in self.entries[kind]:
            quoted = json.dumps(name, ensure_ascii=False)
            raise ConfigError(
                f"The kubeconfig {self._paths} has no {kind} {quoted}. {self._describe_names(kind)}"
            )
        return self.entries[kind][name]

    def _describe_names(self, kind: str) -> str:
        names = list(self.entries[kind])
        listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        return f"Its {kind}s are: {listed}." if names else f"It defines no {kind}s."


def default_paths() -> list[str] | None:
    """The existing files that KUBECONFIG names, or None if that variable is not set."""
    named = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    return existing_paths(named) if named else None


def existing_paths(paths: Sequence[str]) -> list[str]:
    """Those of `paths` that exist, made absolute and without repeats."""
    absolute = dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths if path)
    return [path for path in absolute if os.path.exists(path)]


def parse_document(data: bytes) -> Any:
    """Parse JSON, or the first document of YAML."""
    import yaml

    with suppress(ValueError):
        return json.loads(data)  # JSON is tried first, because PyYAML may refuse JSON with tabs.
    return next(yaml.load_all(data, _yaml_loader()), None)


@functools.cache
def _yaml_loader() -> Any:
    """A YAML loader that reads values as kubectl does.

    Dates, `=`, `12:30` and values with an unknown tag stay text. PyYAML would convert or refuse them.
    """
    import yaml

    def untagged(loader: Any, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        return (
            loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value
        )

    def number_or_text(loader: Any, node: Any) -> Any:
        return node.value if ":" in node.value else yaml.SafeLoader.yaml_constructors[node.tag](loader, node)

    loader: Any = type("KubeconfigLoader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_constructor(None, untagged)
    loader.add_constructor("tag:yaml.org,2002:timestamp", untagged)
    loader.add_constructor("tag:yaml.org,2002:int", number_or_text)
    loader.add_constructor("tag:yaml.org,2002:float", number_or_text)
    loader.add_constructor(
        "tag:yaml.org,2002:binary", lambda loader, node: loader.construct_yaml_binary(node).decode()
    )
    return loader


def read_document(path: str) -> dict[str, Any]:
    import yaml

    # PyYAML's errors quote the file, which holds tokens. So they are neither chained nor quoted here.
    try:
        with open(path, "rb") as file:
            data = file.read()
        document = parse_document(data)
        if document is None:
            return {}
        if not isinstance(document, dict):
            problem = "it is not a mapping of clusters, users and contexts"
        elif document.get("kind") not in (None, "", "Config"):
            problem = "its kind is not Config"
        elif document.get("apiVersion") not in (None, "", "v1"):
            problem = "its apiVersion is not v1"
        else:
            return document
    except OSError as error:
        problem = str(error.strerror)
    except yaml.reader.ReaderError as error:
        problem = f"it has a character that YAML forbids near byte {error.position}, so save it as UTF-8 text"
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = "it is not valid YAML or JSON"
        if mark := getattr(error, "problem_mark", None):
            problem += f" at line {mark.line + 1}, column {mark.column + 1}"
            line = b"".join(data.splitlines()[mark.line : mark.line + 1])
            hints = {b"\t": " (a tab)", b"`": " (a Markdown fence)"}
            problem += hints.get(line[mark.column : mark.column + 1], "")
    raise ConfigError(f"The kubeconfig {path} cannot be read: {problem}. Correct it, or name another file.")


def _entries(document: dict[str, Any], kind: str, path: str) -> dict[str, Entry]:
    """The clusters, users or contexts of one file, by name. `kind` says which of the three."""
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
