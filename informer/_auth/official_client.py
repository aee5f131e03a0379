"""The ApiClient that a Login offers to the kubernetes package's own API classes."""

from __future__ import annotations

import copy
from typing import Any

from informer._auth.credentials import LOGIN_SECONDS, Credentials, Keeper
from informer._auth.pem import InlineFile, TlsFiles
from informer._auth.proxy import Proxy, proxy_of
from informer._auth.tls import tls_context
from informer._runtime.deadline import Deadline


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
        credentials = keeper.current(Deadline(LOGIN_SECONDS))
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
