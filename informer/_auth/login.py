"""Finds the cluster and the credentials for it. Nothing here changes the kubernetes package's default."""

from __future__ import annotations

import copy
import filecmp
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from informer._auth.address import plain_url
from informer._auth.credentials import Keeper, read_token
from informer._auth.kubeconfig import Context, Entry, Kubeconfig, default_paths, existing
from informer._auth.official_client import official_client, plain_client
from informer._auth.package_loaders import TLS_FILES, context_behind, token_file_behind
from informer._auth.proxy import set_proxy
from informer._auth.sources import (
    ConfigurationSource,
    KubeconfigSource,
    ServiceAccountSource,
    has_login_before_plugin,
    load_settings,
)
from informer._model.errors import ConfigError
from informer._runtime.log import log

_HOME_KUBECONFIG = "~/.kube/config"


@dataclass(repr=False, eq=False)
class Login:
    api_client: Any
    namespace: str
    configuration: Any  # A private copy: the address, proxy and TLS options, which never change.
    keeper: Keeper
    impersonation: Sequence[tuple[str, str]] = ()
    compression: bool = True


def default_login() -> Login:
    from kubernetes.client import Configuration

    # Merely asking the package for its default can create one, with this placeholder for an address.
    loaded = Configuration.get_default_copy()
    if loaded.host and loaded.host != "http://localhost":
        return api_client_login(plain_client(loaded))
    if default_paths() is not None:
        return kubeconfig_login(None, None)
    at_home = existing([_HOME_KUBECONFIG])
    # A Pod with no service account token may well bring a kubeconfig instead.
    if _has_service_account() or (_in_pod() and not at_home):
        login = _in_cluster_login()
        with suppress(ConfigError):
            if Kubeconfig(at_home).namespace_only(None) not in (None, "", login.namespace):
                log.warning(
                    f"Unlike kubectl, this client ignores the namespace in {_HOME_KUBECONFIG}. "
                    "Name that file in KUBECONFIG to use it",
                    namespace=login.namespace,
                )
        return login
    if at_home:
        return kubeconfig_login(None, None)
    raise ConfigError(
        f"No cluster is configured: KUBECONFIG is not set, this is not a Pod, and {_HOME_KUBECONFIG} does "
        "not exist. Set KUBECONFIG, or use Client.from_kubeconfig(path)."
    )


def kubeconfig_login(path: str | os.PathLike[str] | None, context: str | None) -> Login:
    """With no path: KUBECONFIG, else ~/.kube/config. A path may list several files, as KUBECONFIG does."""
    kubeconfig = Kubeconfig(_paths(path))
    if _has_service_account() and (namespace := kubeconfig.namespace_only(context)) is not None:
        return _in_cluster_login(namespace)
    chosen = kubeconfig.context(context)
    cluster = chosen.cluster.settings()
    configuration = load_settings(chosen.cluster, chosen.user)
    set_proxy(configuration, cluster.get("proxy-url"))
    if not configuration.verify_ssl:
        _warn_of_no_verification(configuration)
    keeper = for_api_client = Keeper(KubeconfigSource(chosen))
    if has_login_before_plugin(chosen.user, configuration):
        # We never see the replies to the official API classes, so they could not fall back to the plugin.
        for_api_client = Keeper(KubeconfigSource(chosen, plugin_first=True))
    login = _own_login(configuration, chosen.namespace, keeper, for_api_client)
    login.compression = not cluster.get("disable-compression")
    login.impersonation = _impersonation(chosen.user)
    login.api_client.default_headers.update(login.impersonation)
    return login


def api_client_login(api_client: Any) -> Login:
    """Use the caller's ApiClient without changing it.

    The package's loaders leave a hook on the Configuration, through which we learn where the
    credentials came from. We then follow that origin ourselves, which the hook does only in part.
    """
    from kubernetes.client import ApiClient
    from kubernetes.config import incluster_config

    if not isinstance(api_client, ApiClient):
        kind = type(api_client)
        raise TypeError(f"Expected a kubernetes.client.ApiClient, not {kind.__module__}.{kind.__qualname__}")
    theirs = api_client.configuration
    configuration, hook = copy.copy(theirs), theirs.refresh_api_key_hook
    plain_url(configuration.host or "")
    if isinstance(ours := getattr(hook, "login", None), Login):
        return Login(
            api_client, ours.namespace, configuration, ours.keeper, ours.impersonation, ours.compression
        )

    if token_file := token_file_behind(theirs):
        source = ServiceAccountSource(token_file, configuration)
        return Login(api_client, _namespace_beside(token_file), configuration, Keeper(source))

    context, fixed = context_behind(theirs)
    if hook is None and theirs.cert_file and not theirs.api_key:
        context, fixed = _context_with_certificate(theirs)
    if context is not None:
        if (
            context.cluster.value.get("insecure-skip-tls-verify")
            and not theirs.verify_ssl
            and theirs.ssl_ca_cert
        ):
            _warn_of_no_verification(theirs)
        if not configuration.proxy and (proxy_url := context.cluster.value.get("proxy-url")):
            set_proxy(configuration, proxy_url)
        try:
            load_settings(context.cluster, context.user)
            keeper = Keeper(KubeconfigSource(context, fixed))
        except ConfigError:
            # The package accepts some files that kubectl does not. What works for it must work here.
            keeper = Keeper(ConfigurationSource(theirs))
        return Login(api_client, context.namespace, configuration, keeper)

    in_cluster = theirs.ssl_ca_cert == incluster_config.SERVICE_CERT_FILENAME
    namespace = _namespace_beside(theirs.ssl_ca_cert) if in_cluster else "default"
    return Login(api_client, namespace, configuration, Keeper(ConfigurationSource(theirs)))


def _paths(path: str | os.PathLike[str] | None) -> list[str]:
    if path is None and (paths := default_paths()) is not None:
        if not paths:
            named = os.environ["KUBECONFIG"]
            shown = "text that is not a path" if "\n" in named or len(named) > 1000 else named
            raise ConfigError(
                f"KUBECONFIG names no existing file: it is set to {shown}. Correct or unset it."
            )
        return paths
    named = _HOME_KUBECONFIG if path is None else os.fsdecode(path)
    if paths := existing([named]) or existing(named.split(os.pathsep)):
        return paths
    if "\n" in named or len(named) > 1000:
        raise ConfigError("The kubeconfig was given as text. Write it to a file, and give the path.")
    raise ConfigError(f"The kubeconfig {named} does not exist. Correct the path.")


def _warn_of_no_verification(configuration: Any) -> None:
    message = "The kubeconfig turns TLS verification off"
    if configuration.ssl_ca_cert:
        message += (
            ": insecure-skip-tls-verify applies, and the certificate-authority beside it is ignored. "
            "kubectl refuses the two together, so remove one"
        )
    log.warning(message, server=plain_url(configuration.host))


def _in_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST") and os.environ.get("KUBERNETES_SERVICE_PORT"))


def _has_service_account() -> bool:
    from kubernetes.config.incluster_config import SERVICE_TOKEN_FILENAME

    return _in_pod() and os.path.exists(SERVICE_TOKEN_FILENAME)


def _in_cluster_login(namespace: str = "") -> Login:
    from kubernetes.client import Configuration
    from kubernetes.config import ConfigException, incluster_config

    configuration = Configuration()
    try:
        incluster_config.load_incluster_config(configuration, try_refresh_token=False)
    except (ConfigException, OSError) as error:
        raise ConfigError(
            f"This is a Pod, but its service account cannot be used: {str(error).rstrip('.')}. "
            "Set automountServiceAccountToken to true, or set KUBECONFIG."
        ) from None
    set_proxy(configuration, None)
    token_file = incluster_config.SERVICE_TOKEN_FILENAME
    keeper = Keeper(ServiceAccountSource(token_file, configuration))
    return _own_login(configuration, namespace or _namespace_beside(token_file), keeper, keeper)


def _own_login(configuration: Any, namespace: str, keeper: Keeper, for_api_client: Keeper) -> Login:
    login = Login(official_client(configuration, for_api_client), namespace, configuration, keeper)
    # So that a Client made from this ApiClient, or from a copy of its Configuration, finds this Login.
    login.api_client.configuration.refresh_api_key_hook.login = login
    return login


def _impersonation(user: Entry) -> list[tuple[str, str]]:
    """The kubernetes package ignores these fields, and would act with the user's own, wider rights."""
    settings = user.settings()
    names = {"as": "Impersonate-User", "as-uid": "Impersonate-Uid"}
    headers = [(header, settings[key]) for key, header in names.items() if key in settings]
    headers += [("Impersonate-Group", str(group)) for group in settings.get("as-groups", ())]
    for key, values in settings.get("as-user-extra", {}).items():
        for value in values if isinstance(values, list) else [values]:
            headers.append((f"Impersonate-Extra-{quote(str(key), safe='')}", str(value)))
    return headers


def _namespace_beside(service_account_file: str) -> str:
    with suppress(ConfigError):
        return read_token(os.path.join(os.path.dirname(service_account_file), "namespace"))
    return "default"


def _context_with_certificate(configuration: Any) -> tuple[Context | None, dict[str, Any]]:
    """The package leaves no hook for a client certificate, so look for a context with this very one."""
    with suppress(ConfigError):
        kubeconfig = Kubeconfig(_paths(None))
        for name in dict.fromkeys([kubeconfig.current, *kubeconfig.entries["context"]]):
            with suppress(ConfigError):
                context = kubeconfig.context(name)
                if plain_url(context.cluster.settings()["server"]) != plain_url(configuration.host):
                    continue
                if not all(str(key).startswith("client-") for key in context.user.settings()):
                    continue
                loaded = load_settings(context.cluster, context.user)
                other = [n for n in TLS_FILES if not _same(getattr(configuration, n), getattr(loaded, n))]
                if "cert_file" not in other:
                    return context, {name: getattr(configuration, name) for name in other}
    return None, {}


def _same(path: str | None, other: str | None) -> bool:
    with suppress(OSError):
        return path == other or bool(path and other and filecmp.cmp(path, other, shallow=False))
    return False
