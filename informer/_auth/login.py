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

from informer._auth.address import plain_url, rest_client, set_proxy
from informer._auth.credentials import Keeper, read_token
from informer._auth.kubeconfig import Context, Entry, Kubeconfig, default_paths, existing
from informer._auth.sources import ConfigurationSource, KubeconfigSource, ServiceAccountSource, load_settings
from informer._model.errors import ConfigError
from informer._runtime.deadline import Deadline
from informer._runtime.log import log

_HOME_KUBECONFIG = "~/.kube/config"
_TLS_FILES = ("ssl_ca_cert", "cert_file", "key_file")


@dataclass(repr=False, eq=False)
class Login:
    api_client: Any
    namespace: str
    configuration: Any  # A private copy: the address, proxy and TLS options, which never change.
    keeper: Keeper
    impersonation: Sequence[tuple[str, str]] = ()
    compression: bool = True


def default_login() -> Login:
    from kubernetes.client import ApiClient, Configuration

    # Merely asking the package for its default can create one, with this placeholder for an address.
    loaded = Configuration.get_default_copy()
    if loaded.host and loaded.host != "http://localhost":
        rest_client(loaded)
        return api_client_login(ApiClient(loaded))
    if default_paths() is not None:
        return kubeconfig_login(None, None)
    at_home = existing([_HOME_KUBECONFIG])
    if os.environ.get("KUBERNETES_SERVICE_HOST") and os.environ.get("KUBERNETES_SERVICE_PORT"):
        from kubernetes.config.incluster_config import SERVICE_TOKEN_FILENAME

        # A Pod with no service account token may well bring a kubeconfig instead.
        if os.path.exists(SERVICE_TOKEN_FILENAME) or not at_home:
            return _in_cluster_login()
    if at_home:
        return kubeconfig_login(None, None)
    raise ConfigError(
        f"No cluster is configured: KUBECONFIG is not set, this is not a Pod, and {_HOME_KUBECONFIG} does "
        "not exist. Set KUBECONFIG, or use Client.from_kubeconfig(path)."
    )


def kubeconfig_login(path: str | os.PathLike[str] | None, context: str | None) -> Login:
    """With no path: KUBECONFIG, else ~/.kube/config. A path may list several files, as KUBECONFIG does."""
    chosen = Kubeconfig(_paths(path)).context(context)
    cluster = chosen.cluster.settings()
    configuration = load_settings(chosen.cluster, chosen.user)
    set_proxy(configuration, cluster.get("proxy-url"))
    if not configuration.verify_ssl:
        log.warning("The kubeconfig turns TLS verification off", server=configuration.host)
    login = _own_login(configuration, chosen.namespace, Keeper(KubeconfigSource(chosen)))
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
    from kubernetes.config import incluster_config, kube_config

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

    loader = _loader_behind(hook)
    if isinstance(loader, incluster_config.InClusterConfigLoader):
        source = ServiceAccountSource(loader._token_filename, configuration)
        return Login(api_client, _namespace_beside(loader._token_filename), configuration, Keeper(source))

    context, fixed = None, {}
    if isinstance(loader, kube_config.KubeConfigLoader):
        context = _context_of(loader)
        fixed = {n: getattr(theirs, n) for n in _TLS_FILES if getattr(theirs, n) != getattr(loader, n, None)}
    elif hook is None and theirs.cert_file and not theirs.api_key:
        context, fixed = _context_with_certificate(theirs)
    if context is not None:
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


def _in_cluster_login() -> Login:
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
    return _own_login(configuration, _namespace_beside(token_file), keeper)


def _own_login(configuration: Any, namespace: str, keeper: Keeper) -> Login:
    """A Login whose ApiClient, for the official API classes, shares its credentials as they rotate."""
    from kubernetes.client import ApiClient

    rest_client(configuration)  # Turns an unusable proxy into a ConfigError.
    api_client = ApiClient(copy.copy(configuration))
    login = Login(api_client, namespace, configuration, keeper)
    in_use = None

    def refresh(target: Any) -> None:
        nonlocal in_use
        credentials = keeper.current(Deadline(300))
        # The key's name differs between versions of the package, and 37 fails on an empty value.
        target.api_key = dict.fromkeys(("authorization", "BearerToken"), credentials.authorization or " ")
        if target is api_client.configuration and (in_use is None or in_use.tls != credentials.tls):
            target.ssl_ca_cert, target.cert_file, target.key_file = credentials.tls[0]
            api_client.rest_client = rest_client(target)
            in_use = credentials

    refresh.login = login  # type: ignore[attr-defined]
    api_client.configuration.api_key = {"authorization": "", "BearerToken": ""}
    api_client.configuration.refresh_api_key_hook = refresh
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


def _loader_behind(hook: Any) -> Any:
    if not (getattr(hook, "__module__", None) or "").startswith("kubernetes.config."):
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return cells["self"].cell_contents if "self" in cells else None


def _context_of(loader: Any) -> Context | None:
    """None if this version of the package keeps them elsewhere; its hook then serves as it is."""
    with suppress(AttributeError, KeyError):
        names = loader.current_context["context"]
        cluster, user = (
            Entry(kind, str(names[kind]), _absolute(node.path), copy.deepcopy(node.value))
            for kind, node in (("cluster", loader._cluster), ("user", loader._user))
        )
        return Context(str(names.get("namespace") or "default"), cluster, user)
    return None


def _absolute(path: str | None) -> str | None:
    return os.path.abspath(path) if path else None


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
                other = [n for n in _TLS_FILES if not _same(getattr(configuration, n), getattr(loaded, n))]
                if "cert_file" not in other:
                    return context, {name: getattr(configuration, name) for name in other}
    return None, {}


def _same(path: str | None, other: str | None) -> bool:
    with suppress(OSError):
        return path == other or bool(path and other and filecmp.cmp(path, other, shallow=False))
    return False
