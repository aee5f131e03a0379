"""Works with the kubernetes package: finds where its logins came from, and makes ApiClients for ours.

The package's refresh hook does not react to a changed kubeconfig, a changed certificate or a 401. So when a
program has used the package to log in, we find the files behind its Configuration, and follow them ourselves.

- A login with a token has a refresh hook, and the loader in the hook's closure knows the files. This is the
  one place that reads private parts of the package. If a version of the package keeps them elsewhere, the
  answer is None, and the hook is used as it is.
- A login with no token has no hook, and neither has a login of an async package. For those, the default
  kubeconfig is searched for the contexts that would have given the same Configuration.

The package is slow to import, so it is imported only inside functions.
"""

from __future__ import annotations

import copy
import inspect
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from informer._config.credentials import CredentialCache, Credentials
from informer._config.kubeconfig import Context, Entry, Kubeconfig
from informer._config.proxy import Proxy, plain_url, proxy_of
from informer._config.sources import tls_file, tls_files
from informer._config.tls import InlineFile, PemFile, TlsFiles, content, tls_context
from informer._model.errors import ConfigError

_ASYNC_PACKAGES = ("kubernetes.aio", "kubernetes_asyncio")


def loaded_default(package: str) -> Any:
    """A copy of the default Configuration of `package`, such as "kubernetes", or None if none is loaded."""
    if client := sys.modules.get(f"{package}.client"):
        loaded = client.Configuration.get_default_copy()
        # Merely asking a package for its default can create one, with this placeholder for an address.
        if loaded.host and loaded.host != "http://localhost":
            return loaded
    return None


def async_default() -> tuple[str, Any] | None:
    """The name and default Configuration of the first async kubernetes package that is configured, if any."""
    return next(((name, loaded) for name in _ASYNC_PACKAGES if (loaded := loaded_default(name))), None)


def token_file_behind(configuration: Any) -> str | None:
    """The token file, if `load_incluster_config()` filled in this Configuration. Otherwise None."""
    with suppress(AttributeError):
        return str(_loader(configuration)._token_filename)  # noqa: SLF001 - no public name has the path
    return None


def context_behind(configuration: Any) -> tuple[Context | None, dict[str, Any]]:
    """The context that `load_kube_config()` loaded into this Configuration, or None if that is unknown.

    The second result holds the TLS files that the program has set on the Configuration after that load. Its
    keys are the Configuration's field names, such as `cert_file`.
    """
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
            if _could_have_given(context := kubeconfig.context(name), configuration):
                found.append(context)
    return found


def check_same_impersonation(chosen: Context | None, candidates: Sequence[Context]) -> None:
    """Raise unless every candidate has the same `as` fields as `chosen`, or none if `chosen` is None.

    The candidates are the contexts that a Configuration may have been loaded from.
    """
    expected = chosen.user.impersonation() if chosen else []
    if any(context.user.impersonation() != expected for context in candidates):
        names = ", ".join(context.name for context in candidates)
        raise ConfigError(
            "It is not known whom to impersonate, because load_kube_config() does not record which context "
            f"it loaded. It may have been: {names}. Use Client.from_kubeconfig(path, context)."
        )


def files_set_by_hand(configuration: Any, context: Context) -> dict[str, Any]:
    """The Configuration's TLS files that differ from the context's, by their field names."""
    theirs = {name: getattr(configuration, name) for name in TlsFiles._fields}
    with suppress(ConfigError):
        files = tls_files(context.cluster, context.user)._asdict()
        return {name: path for name, path in theirs.items() if not _same_content(path, files[name])}
    return theirs


def _could_have_given(context: Context, configuration: Any) -> bool:
    """Whether loading this context could have given the Configuration's server and credentials."""
    if plain_url(context.cluster.settings()["server"]) != plain_url(configuration.host):
        return False
    user, header = context.user.settings(), next(iter(configuration.api_key.values()), "")
    if user.keys() & {"exec", "auth-provider", "tokenFile"}:  # Such tokens change, so any token matches.
        return bool(header or ("exec" in user and configuration.cert_file))
    if "token" in user:
        return bool(header == f"Bearer {user['token']}")
    if "username" in user:
        return str(header).startswith("Basic ")
    return not header and _same_content(configuration.cert_file, tls_file(context.user, "client-certificate"))


def _same_content(path: Any, other: PemFile | None) -> bool:
    with suppress(OSError):
        return path == other or bool(path and other and content(path) == content(other))
    return False


def _loader(configuration: Any) -> Any:
    """The kubernetes package's loader object behind a Configuration's refresh hook, or None."""
    hook = configuration.refresh_api_key_hook
    if inspect.isfunction(hook) and (hook.__module__ or "").startswith("kubernetes.config."):
        return inspect.getclosurevars(hook).nonlocals.get("self")
    return None


def _entry(kind: str, names: dict[str, Any], node: Any) -> Entry:
    """Convert the kubernetes package's ConfigNode for a cluster or a user into an Entry.

    `names` holds the fields of the context, which give the name of that cluster or user.
    """
    path = os.path.abspath(node.path) if node.path else None
    return Entry(kind, str(names[kind]), path, copy.deepcopy(node.value))


def plain_api_client(configuration: Any) -> Any:
    """Make an ApiClient on a copy of `configuration`. Unlike an ordinary ApiClient, it can use SOCKS."""
    from kubernetes.client import ApiClient

    proxy = proxy_of(configuration)
    api_client = ApiClient(_with_proxy(configuration, proxy))
    api_client.configuration.proxy = configuration.proxy
    _add_socks(api_client.rest_client, proxy)
    return api_client


def rotating_api_client(configuration: Any, cache: CredentialCache, files: TlsFiles) -> Any:
    """Make an ApiClient that takes its credentials from `cache` before each request.

    It verifies the server by the same rules as the library's own connections.
    """
    configuration = copy.copy(configuration)
    _set_paths(configuration, files)
    api_client = plain_api_client(configuration)
    in_use: Credentials | None = None

    def refresh(target: Any) -> None:
        nonlocal in_use
        credentials = cache.get_blocking()
        # Versions of the kubernetes package look for the header under different keys, so both are set.
        # Version 37 fails on an empty value, so a login with no header gets a space.
        target.api_key = dict.fromkeys(("authorization", "BearerToken"), credentials.authorization or " ")
        if target is not api_client.configuration:
            return  # `target` is a copy of the Configuration, which some other ApiClient uses.
        _set_paths(target, credentials.tls_files)
        if in_use is None or in_use.tls_key != credentials.tls_key:
            api_client.rest_client = _rest_client(target)
            in_use = credentials

    api_client.configuration.api_key = {"authorization": "", "BearerToken": ""}
    api_client.configuration.refresh_api_key_hook = refresh
    return api_client


def _set_paths(configuration: Any, files: TlsFiles) -> None:
    """Set a Configuration's TLS files.

    Inline data is written to disk, because the kubernetes package opens these paths itself for exec and
    port-forward.
    """
    for name, file in files._asdict().items():
        setattr(configuration, name, file.lasting_path() if isinstance(file, InlineFile) else file)


def _rest_client(configuration: Any) -> Any:
    """Make the kubernetes package's HTTP client, but with this library's TLS context and SOCKS support."""
    from kubernetes.client.rest import RESTClientObject

    proxy = proxy_of(configuration)
    rest = RESTClientObject(_with_proxy(configuration, proxy))
    options = rest.pool_manager.connection_pool_kw
    if configuration.host.startswith("https:"):
        # Take the files out of urllib3's options, or it would load them into our context again for each
        # connection. The CA stays if the proxy is https, because urllib3 verifies the proxy with it.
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
    """Copy a Configuration and set its proxy.

    A SOCKS proxy is left out, because older versions of the kubernetes package refuse it.
    """
    result = copy.copy(configuration)
    result.proxy = proxy.url if proxy and not proxy.is_socks else None
    return result


def _add_socks(rest: Any, proxy: Proxy | None) -> None:
    """If `proxy` is a SOCKS proxy, make the kubernetes package's HTTP client connect through it."""
    if proxy and proxy.is_socks:
        rest.pool_manager = proxy.socks_pool(**rest.pool_manager.connection_pool_kw)
