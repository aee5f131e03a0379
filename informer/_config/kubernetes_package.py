"""Learns where the kubernetes package got a Configuration's credentials from.

This is the one place that reads the package's private parts. Its refresh hook does not follow a changed
kubeconfig or certificate, or a 401, and only the loader inside that hook knows the files. If a version
keeps them elsewhere, the answer is None, and the hook is used as it is.

A login with no token has no hook, and neither have the async packages' logins. For those, the default
kubeconfig is searched for the contexts that would have given the same Configuration.

The ApiClient that a Login offers to the kubernetes package's own API classes.
"""

from __future__ import annotations

import copy
import inspect
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from informer._config.credentials import LOGIN_SECONDS, Credentials, Keeper
from informer._config.kubeconfig import Context, Entry, Kubeconfig
from informer._config.proxy import Proxy, plain_url, proxy_of
from informer._config.sources import tls_file, tls_files
from informer._config.tls import InlineFile, PemFile, TlsFiles, content, tls_context
from informer._model.errors import ConfigError
from informer._runtime.cancelling import CancelScope

_ASYNC_PACKAGES = ("kubernetes.aio", "kubernetes_asyncio")


def loaded_default(package: str) -> Any:
    """A copy of the Configuration that has been loaded into this package, or None."""
    if client := sys.modules.get(f"{package}.client"):
        loaded = client.Configuration.get_default_copy()
        # Merely asking a package for its default can create one, with this placeholder for an address.
        if loaded.host and loaded.host != "http://localhost":
            return loaded
    return None


def async_default() -> tuple[str, Any] | None:
    """The name and the Configuration of an async package that has been configured."""
    return next(((name, loaded) for name in _ASYNC_PACKAGES if (loaded := loaded_default(name))), None)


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
        files = {name: getattr(configuration, name) for name in TlsFiles._fields}
        by_hand = {name: path for name, path in files.items() if path != getattr(loader, name, None)}
        name = str(loader.current_context.get("name"))
        return Context(name, str(names.get("namespace") or ""), cluster, user), by_hand
    return None, {}


def contexts_like(configuration: Any, kubeconfig: Kubeconfig) -> list[Context]:
    """The contexts that this Configuration may have been loaded from, with the current one first."""
    found = []
    for name in dict.fromkeys([kubeconfig.current, *kubeconfig.entries["context"]]):
        with suppress(ConfigError):
            if _would_give(context := kubeconfig.context(name), configuration):
                found.append(context)
    return found


def check_same_impersonation(chosen: Context | None, candidates: Sequence[Context]) -> None:
    """Raise if one of the contexts that may have been loaded impersonates otherwise than the chosen one."""
    expected = chosen.user.impersonation() if chosen else []
    if any(context.user.impersonation() != expected for context in candidates):
        names = ", ".join(context.name for context in candidates)
        raise ConfigError(
            "It is not known whom to impersonate, because load_kube_config() does not record which context "
            f"it loaded. It may have been: {names}. Use Client.from_kubeconfig(path, context)."
        )


def files_set_by_hand(configuration: Any, context: Context) -> dict[str, Any]:
    theirs = {name: getattr(configuration, name) for name in TlsFiles._fields}
    with suppress(ConfigError):
        files = tls_files(context.cluster, context.user)._asdict()
        return {name: path for name, path in theirs.items() if not _same(path, files[name])}
    return theirs


def _would_give(context: Context, configuration: Any) -> bool:
    if plain_url(context.cluster.settings()["server"]) != plain_url(configuration.host):
        return False
    user, header = context.user.settings(), next(iter(configuration.api_key.values()), "")
    if user.keys() & {"exec", "auth-provider", "tokenFile"}:  # What these gave cannot be compared.
        return bool(header or ("exec" in user and configuration.cert_file))
    if "token" in user:
        return bool(header == f"Bearer {user['token']}")
    if "username" in user:
        return str(header).startswith("Basic ")
    return not header and _same(configuration.cert_file, tls_file(context.user, "client-certificate"))


def _same(path: Any, other: PemFile | None) -> bool:
    with suppress(OSError):
        return path == other or bool(path and other and content(path) == content(other))
    return False


def _loader(configuration: Any) -> Any:
    hook = configuration.refresh_api_key_hook
    if inspect.isfunction(hook) and (hook.__module__ or "").startswith("kubernetes.config."):
        return inspect.getclosurevars(hook).nonlocals.get("self")
    return None


def _entry(kind: str, names: dict[str, Any], node: Any) -> Entry:
    path = os.path.abspath(node.path) if node.path else None
    return Entry(kind, str(names[kind]), path, copy.deepcopy(node.value))


def plain_client(configuration: Any) -> Any:
    """An ApiClient on a copy of `configuration`, whose proxy may be SOCKS."""
    from kubernetes.client import ApiClient

    proxy = proxy_of(configuration)
    api_client = ApiClient(_with_proxy(configuration, proxy))
    api_client.configuration.proxy = configuration.proxy
    _add_socks(api_client.rest_client, proxy)
    return api_client


def official_client(configuration: Any, keeper: Keeper, files: TlsFiles) -> Any:
    """It shares the Keeper's credentials as they rotate, and trusts what our own connections trust."""
    configuration = copy.copy(configuration)
    _set_paths(configuration, files)
    api_client = plain_client(configuration)
    in_use: Credentials | None = None

    def refresh(target: Any) -> None:
        nonlocal in_use
        credentials = keeper.current(CancelScope(LOGIN_SECONDS))
        # The key's name differs between versions of the package, and 37 fails on an empty value.
        target.api_key = dict.fromkeys(("authorization", "BearerToken"), credentials.authorization or " ")
        if target is not api_client.configuration:
            return
        _set_paths(target, credentials.tls[0])
        if in_use is None or in_use.tls != credentials.tls:
            api_client.rest_client = _rest_client(target)
            in_use = credentials

    api_client.configuration.api_key = {"authorization": "", "BearerToken": ""}
    api_client.configuration.refresh_api_key_hook = refresh
    return api_client


def _set_paths(configuration: Any, files: TlsFiles) -> None:
    """The package reads these itself for exec and port-forward, so inline data has to be on disk."""
    for name, file in files._asdict().items():
        setattr(configuration, name, file.lasting_path() if isinstance(file, InlineFile) else file)


def _rest_client(configuration: Any) -> Any:
    from kubernetes.client.rest import RESTClientObject

    proxy = proxy_of(configuration)
    rest = RESTClientObject(_with_proxy(configuration, proxy))
    options = rest.pool_manager.connection_pool_kw
    if configuration.host.startswith("https:"):
        # urllib3 would load these into the context again for each connection. An https proxy needs the CA.
        ca_file = configuration.ssl_ca_cert if proxy and proxy.scheme == "https" else None
        options.update(ca_certs=ca_file, cert_file=None, key_file=None)
        options["ssl_context"] = tls_context(
            configuration.host,
            configuration.ssl_ca_cert,
            configuration.cert_file,
            configuration.key_file,
            ca_data=getattr(configuration, "ca_cert_data", None),
            verify=configuration.verify_ssl,
        )
    _add_socks(rest, proxy)
    return rest


def _with_proxy(configuration: Any, proxy: Proxy | None) -> Any:
    """A copy that every version of the package accepts: older ones refuse a SOCKS proxy."""
    result = copy.copy(configuration)
    result.proxy = proxy.url if proxy and not proxy.is_socks else None
    return result


def _add_socks(rest: Any, proxy: Proxy | None) -> None:
    if proxy and proxy.is_socks:
        from urllib3.contrib.socks import SOCKSProxyManager

        name, password = proxy.name_and_password
        rest.pool_manager = SOCKSProxyManager(
            proxy.url, name, password, **rest.pool_manager.connection_pool_kw
        )
