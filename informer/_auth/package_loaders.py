"""Learns where the kubernetes package got a Configuration's credentials from.

This is the one place that reads the package's private parts. Its refresh hook does not follow a changed
kubeconfig or certificate, or a 401, and only the loader inside that hook knows the files. If a version
keeps them elsewhere, the answer is None, and the hook is used as it is.
"""

from __future__ import annotations

import copy
import inspect
import os
from contextlib import suppress
from typing import Any

from informer._auth.kubeconfig import Context, Entry

TLS_FILES = ("ssl_ca_cert", "cert_file", "key_file")


def token_file_behind(configuration: Any) -> str | None:
    """After `load_incluster_config()`, the service account's token file."""
    with suppress(AttributeError):
        return str(_loader(configuration)._token_filename)  # noqa: SLF001 - no public name has the path
    return None


def context_behind(configuration: Any) -> tuple[Context | None, dict[str, Any]]:
    """After `load_kube_config()`, the context, and the TLS files that have since been set by hand."""
    with suppress(AttributeError, KeyError):
        loader = _loader(configuration)
        names = loader.current_context["context"]
        cluster = _entry("cluster", names, loader._cluster)  # noqa: SLF001 - only this knows its file
        user = _entry("user", names, loader._user)  # noqa: SLF001 - only this knows its file
        files = {name: getattr(configuration, name) for name in TLS_FILES}
        by_hand = {name: path for name, path in files.items() if path != getattr(loader, name, None)}
        return Context(str(names.get("namespace") or "default"), cluster, user), by_hand
    return None, {}


def _loader(configuration: Any) -> Any:
    hook = configuration.refresh_api_key_hook
    if inspect.isfunction(hook) and (hook.__module__ or "").startswith("kubernetes.config."):
        return inspect.getclosurevars(hook).nonlocals.get("self")
    return None


def _entry(kind: str, names: dict[str, Any], node: Any) -> Entry:
    path = os.path.abspath(node.path) if node.path else None
    return Entry(kind, str(names[kind]), path, copy.deepcopy(node.value))
