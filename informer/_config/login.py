"""Finds the cluster and the credentials for it. Nothing here changes the kubernetes package's default.

Keeps default logins away from the developer's own cluster while a test's cluster is the default one.

A default login is one whose cluster the program did not name. A module may have made it long before the test,
so each request asks here. There is no lock: _test_servers is replaced whole, and only by the test's thread.
"""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from informer._config import kubernetes_package
from informer._config.credentials import Keeper, read_token
from informer._config.kubeconfig import Context, Kubeconfig, default_paths, existing
from informer._config.kubernetes_package import official_client, plain_client
from informer._config.proxy import credentials_in_clear, is_private, plain_url, set_proxy
from informer._config.sources import (
    ConfigurationSource,
    KubeconfigSource,
    ServiceAccountSource,
    check_verification,
    tls_files,
)
from informer._config.tls import TlsFiles
from informer._model.errors import ConfigError
from informer._runtime import fork
from informer._runtime.log import log

_test_servers: tuple[str, ...] = ()


@contextmanager
def confined_to(server: str) -> Iterator[None]:
    """Within the block, default logins reach only this server, and those of any blocks round it."""
    global _test_servers
    before, _test_servers = _test_servers, (*_test_servers, server)
    try:
        yield
    finally:
        _test_servers = before


def is_off_limits(server: str) -> bool:
    """Whether a default login must stay away from this server now."""
    allowed = _test_servers
    return bool(allowed) and plain_url(server) not in allowed


def refusal(server: str) -> ConfigError:
    return ConfigError(
        f"This client found {server} by default, but that is not the cluster of the running test, so it may "
        "not be used. Make the client or InformerFactory inside the test, after the fixture fake_cluster or "
        "real_cluster has begun, and not at import. To use another cluster on purpose, name it with "
        "Client.from_kubeconfig(path)"
    )


_HOME_KUBECONFIG = "~/.kube/config"
_api_client_lock = fork.lock()  # guards the making of each Login's ApiClient


@dataclass(repr=False, eq=False)
class Login:
    namespace: str
    configuration: Any  # A private copy: the address, proxy and TLS options, which never change.
    keeper: Keeper
    impersonation: Sequence[tuple[str, str]] = ()
    compression: bool = True
    is_default: bool = False  # the program did not name the cluster
    # The program's own ApiClient, or ours once the program has asked for it.
    known_api_client: Any = None
    first_tls_files: TlsFiles = field(default_factory=TlsFiles)  # what our ApiClient begins with

    def __post_init__(self) -> None:
        self._is_private = is_private(self.configuration)

    @property
    def api_client(self) -> Any:
        """It is made at first use, because the kubernetes package needs inline keys to be on disk."""
        with _api_client_lock:
            if self.known_api_client is None:
                api_client = official_client(self.configuration, self.keeper, self.first_tls_files)
                api_client.default_headers.update(self.impersonation)
                # So that a Client made from it, or from a copy of its Configuration, finds this Login.
                api_client.configuration.refresh_api_key_hook.login = self
                self.known_api_client = api_client
            return self.known_api_client

    def extra_headers(self) -> dict[str, str]:
        """The headers and the cookie that are set on the ApiClient, named in lower case. It never waits."""
        if (api_client := self.known_api_client) is None:
            return {}
        headers = {name.lower(): str(value) for name, value in api_client.default_headers.copy().items()}
        if headers.get("user-agent", "").startswith("OpenAPI-Generator"):  # the package's, not the program's
            del headers["user-agent"]
        if api_client.cookie:
            headers["cookie"] = api_client.cookie
        if "authorization" in headers and not self._is_private:
            raise credentials_in_clear(self.server)
        return headers

    @property
    def server(self) -> str:
        return plain_url(self.configuration.host)

    def is_refused(self) -> bool:
        return self.is_default and is_off_limits(self.configuration.host)

    def check_allowed(self) -> None:
        """Call before each request. It raises if a test is running, and this login leads out of it."""
        if self.is_refused():
            raise refusal(self.server)


_defaults_lock = fork.lock()  # guards _defaults
_defaults: weakref.WeakSet[Login] = weakref.WeakSet()
# The ApiClients that a program has pointed at a cluster, as far as that is known. Tests may use them.
chosen_api_clients: weakref.WeakSet[Any] = weakref.WeakSet()


def default_logins() -> list[Login]:
    with _defaults_lock:
        return list(_defaults)


def _as_default(login: Login) -> Login:
    login.is_default = True
    with _defaults_lock:
        _defaults.add(login)
    return login


def default_servers() -> set[str]:
    """The server of each cluster in the default kubeconfig."""
    servers = set()
    with suppress(ConfigError):
        for cluster in Kubeconfig(_paths(None)).entries["cluster"].values():
            servers.add(str(cluster.value.get("server", "")).rstrip("/"))
    return servers


def default_login() -> Login:
    return _as_default(_find_login())


def _find_login() -> Login:
    if loaded := kubernetes_package.loaded_default("kubernetes"):
        login = _login_of(plain_client(loaded))
        login.api_client.default_headers.update(login.impersonation)
        return login
    if loaded_async := kubernetes_package.async_default():
        return _login_like(*loaded_async)
    if default_paths() is not None or existing([_HOME_KUBECONFIG]):
        return _read_kubeconfig(None, None)
    if _in_pod():
        return _in_cluster_login()
    raise ConfigError(
        f"No cluster is configured: KUBECONFIG is not set, this is not a Pod, and {_HOME_KUBECONFIG} does "
        "not exist. Set KUBECONFIG, or use Client.from_kubeconfig(path)."
    )


def _login_like(package: str, loaded: Any) -> Login:
    """The login of an async package. Its Configuration needs an event loop, so we go back to its origin."""
    from kubernetes.config.incluster_config import SERVICE_CERT_FILENAME

    if _has_service_account() and loaded.ssl_ca_cert == SERVICE_CERT_FILENAME:
        login = _in_cluster_login()
        if login.server == plain_url(loaded.host):
            return login
    contexts, current = _default_contexts_like(loaded)
    if contexts and (contexts[0].name == current or all(each.user == contexts[0].user for each in contexts)):
        kubernetes_package.check_same_impersonation(contexts[0], contexts)
        return _context_login(contexts[0])
    raise ConfigError(
        f"{package} has been configured for {plain_url(loaded.host)}, but no one context of the default "
        "kubeconfig is known to have that server and those credentials. Say which cluster to use, with "
        "Client.from_kubeconfig(path, context)."
    )


def kubeconfig_login(path: str | os.PathLike[str] | None, context: str | None) -> Login:
    """With no path: KUBECONFIG, else ~/.kube/config. A path may list several files, as KUBECONFIG does."""
    login = _read_kubeconfig(path, context)
    return _as_default(login) if path is None else login


def _read_kubeconfig(path: str | os.PathLike[str] | None, context: str | None) -> Login:
    kubeconfig = Kubeconfig(_paths(path))
    if _has_service_account():
        if (namespace := kubeconfig.namespace_only(context)) is not None:
            return _in_cluster_login(namespace)
        # A file that the program names is meant for some cluster, which the Pod's must not stand in for.
        if path is None and not context and kubeconfig.chooses_no_context():
            return _in_cluster_login()
    return _context_login(kubeconfig.context(context))


def _context_login(context: Context) -> Login:
    from kubernetes.client import Configuration

    cluster, configuration = context.cluster.settings(), Configuration()
    configuration.host = plain_url(cluster["server"])
    configuration.verify_ssl = not cluster.get("insecure-skip-tls-verify")
    configuration.tls_server_name = cluster.get("tls-server-name")
    set_proxy(configuration, cluster.get("proxy-url"))
    login = Login(
        context.namespace or (_pods_namespace() if _has_service_account() else "default"),
        configuration,
        Keeper(KubeconfigSource(context, configuration)),
        context.user.impersonation(),
        compression=not cluster.get("disable-compression"),
        first_tls_files=tls_files(context.cluster, context.user),
    )
    if not configuration.verify_ssl:
        log.warning("The kubeconfig turns TLS verification off", server=login.server)
    return login


def api_client_login(api_client: Any) -> Login:
    """Use the caller's ApiClient without changing it."""
    login = _login_of(api_client)
    if login.is_default or (api_client not in chosen_api_clients and _has_default_login(api_client)):
        return _as_default(login)
    chosen_api_clients.add(api_client)
    return login


def _has_default_login(api_client: Any) -> bool:
    """Whether it is the ApiClient of a default Client, or has the credentials of the package's default."""
    from kubernetes.client import Configuration

    if any(login.known_api_client is api_client for login in default_logins()):
        return True
    theirs, loaded = (
        (each.host, each.refresh_api_key_hook, each.cert_file)
        for each in (api_client.configuration, Configuration.get_default_copy())
    )
    return theirs == loaded and any(loaded[1:])


def _login_of(api_client: Any) -> Login:
    """The package's loaders leave a hook on the Configuration, through which we learn where the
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
        return replace(ours, known_api_client=api_client, configuration=configuration)

    if any(theirs.api_key.values()) and not is_private(configuration):
        raise credentials_in_clear(configuration.host)

    if token_file := kubernetes_package.token_file_behind(theirs):
        keeper = Keeper(ServiceAccountSource(token_file, configuration))
        return Login(_pods_namespace(token_file), configuration, keeper, known_api_client=api_client)

    context, fixed = kubernetes_package.context_behind(theirs)
    if hook is None and not theirs.api_key:
        context, fixed = _context_with_no_token(theirs)
    if context is not None:
        return _loaded_context_login(api_client, configuration, context, fixed)

    in_cluster = theirs.ssl_ca_cert == incluster_config.SERVICE_CERT_FILENAME
    namespace = _pods_namespace() if in_cluster else "default"
    return Login(namespace, configuration, Keeper(ConfigurationSource(theirs)), known_api_client=api_client)


def _loaded_context_login(
    api_client: Any, configuration: Any, context: Context, fixed: dict[str, Any]
) -> Login:
    cluster = context.cluster.value
    if not configuration.proxy and cluster.get("proxy-url"):
        set_proxy(configuration, cluster["proxy-url"])
    if configuration.ssl_ca_cert and not configuration.verify_ssl:
        check_verification(context.cluster)
    try:
        keeper = Keeper(KubeconfigSource(context, configuration, fixed))
    except ConfigError:
        # The package accepts some files that kubectl does not. What works for it must work here.
        keeper = Keeper(ConfigurationSource(api_client.configuration))
    compression = cluster.get("disable-compression") is not True
    login = Login(
        context.namespace or "default", configuration, keeper, (), compression, known_api_client=api_client
    )
    # The package ignores the `as` fields, and would act with the user's own, wider rights.
    if "impersonate-user" not in login.extra_headers():
        login.impersonation = context.user.impersonation()
    return login


def _context_with_no_token(configuration: Any) -> tuple[Context | None, dict[str, Any]]:
    """The context that a Configuration with no hook came from, and the TLS files that differ from its own."""
    contexts, _ = _default_contexts_like(configuration)
    # A certificate that a plugin may have given could as well be the program's own.
    certain = [each for each in contexts if not each.user.value.get("exec")]
    chosen = certain[0] if certain else None
    kubernetes_package.check_same_impersonation(chosen, certain or contexts)
    if chosen is None or not (configuration.cert_file or chosen.user.impersonation()):
        return None, {}
    return chosen, kubernetes_package.files_set_by_hand(configuration, chosen)


def _default_contexts_like(configuration: Any) -> tuple[list[Context], str]:
    """The contexts that it may have been loaded from, and the name of the current context."""
    with suppress(ConfigError):
        kubeconfig = Kubeconfig(_paths(None))
        return kubernetes_package.contexts_like(configuration, kubeconfig), kubeconfig.current
    return [], ""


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
    files = TlsFiles(configuration.ssl_ca_cert)
    return Login(namespace or _pods_namespace(), configuration, keeper, first_tls_files=files)


def _pods_namespace(token_file: str = "") -> str:
    from kubernetes.config.incluster_config import SERVICE_TOKEN_FILENAME

    folder = os.path.dirname(token_file or SERVICE_TOKEN_FILENAME)
    with suppress(ConfigError):
        return os.environ.get("POD_NAMESPACE") or read_token(os.path.join(folder, "namespace"))
    return "default"
