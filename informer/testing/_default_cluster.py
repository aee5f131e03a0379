"""Makes a test's cluster the default one, and keeps default logins away from every other cluster.

A default login is one that names no cluster, such as `Client()` or `load_kube_config()`.

1. A default login that is made during the test finds the test's cluster, in this process and in others.
2. A default login from before the test has already found another cluster. Its requests are refused.
3. An informer that runs on such a login is stopped, because its cache holds that cluster's objects.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from informer._config import login as logins
from informer._config.login import Login, chosen_api_clients, default_logins, default_servers
from informer._config.proxy import plain_url
from informer._informers.pool import InformerPool

_PACKAGES = ("kubernetes", "kubernetes.aio", "kubernetes_asyncio")
# Each package copies KUBECONFIG into this variable of its own when it is imported.
_LOCATION = "KUBE_CONFIG_DEFAULT_LOCATION"


@contextmanager
def as_default(kubeconfig: Path) -> Iterator[None]:
    """Inside the block, make clients that name no cluster use that of `kubeconfig`, and no other."""
    from kubernetes import client, config

    loaded = client.Configuration()
    config.load_kube_config(str(kubeconfig), client_configuration=loaded)
    loaded.proxy = None
    imported = [package for package in _PACKAGES if f"{package}.client" in sys.modules]
    own_servers, own_location = _own_servers(imported), os.environ.get("KUBECONFIG", "~/.kube/config")
    with pytest.MonkeyPatch.context() as patch, logins.confined_to(plain_url(loaded.host)):
        _set_variables(patch, kubeconfig)
        for package in imported:
            _set_defaults(patch, package, kubeconfig, loaded)
            _guard_api_clients(patch, sys.modules[f"{package}.client"].ApiClient, own_servers)
        _stop_refused_informers()
        try:
            yield
        finally:
            for package in set(_PACKAGES).difference(imported):
                _forget_test_cluster(package, own_location)


def _own_servers(packages: list[str]) -> set[str]:
    """Return the addresses that may be the developer's own clusters.

    They are the servers in the default kubeconfig, and in the default Configuration of each of `packages`.
    """
    loaded = [sys.modules[f"{package}.client"].Configuration.get_default_copy() for package in packages]
    return default_servers() | set(map(_server_of, loaded))


def _server_of(configuration: Any) -> str:
    return str(configuration.host).rstrip("/")


def _set_variables(patch: pytest.MonkeyPatch, kubeconfig: Path) -> None:
    """Point KUBECONFIG at the test's cluster, hide any in-cluster login, and bypass proxies for loopback."""
    patch.setenv("KUBECONFIG", str(kubeconfig))
    patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    patch.delenv("KUBERNETES_SERVICE_PORT", raising=False)
    if any(name.lower().endswith("_proxy") for name in os.environ):
        bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if bypassed != "*":
            for name in ("no_proxy", "NO_PROXY"):
                patch.setenv(name, f"{bypassed},127.0.0.1" if bypassed else "127.0.0.1")


def _config_modules(package: str) -> list[Any]:
    names = f"{package}.config", f"{package}.config.kube_config"
    return [sys.modules[name] for name in names if name in sys.modules]


def _set_defaults(patch: pytest.MonkeyPatch, package: str, kubeconfig: Path, loaded: Any) -> None:
    """Point the default Configuration and kubeconfig path of a kubernetes package at the test's cluster.

    `loaded` is that cluster's Configuration, as the synchronous `kubernetes` package has loaded it.
    """
    client, configuration = sys.modules[f"{package}.client"], loaded
    # The loaders of the async packages need an event loop, so copy the settings instead.
    if not isinstance(loaded, client.Configuration):
        configuration = client.Configuration()
        for name in ("host", "proxy", "ssl_ca_cert", "cert_file", "key_file"):
            setattr(configuration, name, getattr(loaded, name))
        # Versions of the packages look for the token under different keys.
        for token in loaded.api_key.values():
            configuration.api_key = dict.fromkeys(("authorization", "BearerToken"), token)
    patch.setattr(client.Configuration, "_default", configuration)
    patch.setattr(client.ApiClient, "_default", None, raising=False)
    for module in _config_modules(package):
        patch.setattr(module, _LOCATION, str(kubeconfig), raising=False)


def _forget_test_cluster(package: str, own_location: str) -> None:
    """Reset the defaults of a kubernetes package that was not yet imported when the test began.

    If the test imported the package, the package has read the test's KUBECONFIG and would keep using it.
    """
    for module in _config_modules(package):
        setattr(module, _LOCATION, own_location)
    if client := sys.modules.get(f"{package}.client"):
        client.Configuration.set_default(None)


def _guard_api_clients(patch: pytest.MonkeyPatch, api_client_class: Any, own_servers: set[str]) -> None:
    """Refuse the requests of each ApiClient that was made before the test for one of `own_servers`.

    An ApiClient does not record how it was configured. So its server's address is the only sign that it was
    loaded from the developer's default kubeconfig.
    """
    initialize = api_client_class.__init__

    @functools.wraps(initialize)
    def initialize_and_allow(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        chosen_api_clients.add(self)

    def guarded(method: Any) -> Any:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            hook = getattr(self.configuration, "refresh_api_key_hook", None)
            # This ApiClient is the `api_client` of one of this library's Clients.
            if isinstance(login := getattr(hook, "login", None), Login):
                login.check_allowed()
            elif self not in chosen_api_clients:
                server = _server_of(self.configuration)
                if server in own_servers and logins.is_off_limits(server):
                    raise logins.refusal(plain_url(server))
            return method(self, *args, **kwargs)

        return call

    patch.setattr(api_client_class, "__init__", initialize_and_allow)
    # In newer versions, exec and port-forward replace call_api, and pass only through param_serialize.
    for name in ("call_api", "param_serialize"):
        if method := getattr(api_client_class, name, None):
            patch.setattr(api_client_class, name, guarded(method))


def _stop_refused_informers() -> None:
    """Stop every informer whose client named no cluster, and found one other than the test's."""
    if not any(login.is_refused() for login in default_logins()):
        return
    # Search the heap for the informers of each InformerFactory. The library keeps no list of factories,
    # because only tests would need one.
    for pool in [each for each in gc.get_objects() if type(each) is InformerPool]:
        login = pool.client._rest.login
        if login.is_refused():
            for cache in (*pool.caches(), *(each._cache for each in pool.informers())):
                cache.begin_stop(logins.refusal(login.server))
