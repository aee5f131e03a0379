"""Login: a cluster's address, with the credentials for it. This module finds the Login of a Client.

- `default_login()` is for `Client()`. It tries the places that docs/login.md lists, in that order.
- `kubeconfig_login()` is for `Client.from_kubeconfig()`.
- `context_logins()` is for `Fleet.from_kubeconfig()`.
- `api_client_login()` is for `Client(api_client)`.

None of them changes the kubernetes package's default Configuration.

A default login is one whose cluster the program did not name. While a pytest fixture's cluster is running,
default logins may reach only that cluster, so that a test cannot touch the developer's own. A module may have
made its client long before the test began, so this is checked at each request.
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
from informer._config.credentials import CredentialCache, read_token
from informer._config.kubeconfig import Context, Kubeconfig, default_paths, existing_paths
from informer._config.proxy import credentials_in_clear, is_safe_for_credentials, plain_url, set_proxy
from informer._config.sources import (
    BrokenSource,
    ConfigurationSource,
    KubeconfigSource,
    ServiceAccountSource,
    check_verification,
    tls_files,
)
from informer._config.tls import TlsFiles
from informer._model.errors import ConfigError
from informer._runtime import fork
from informer._runtime.log import about_cluster, log

_HOME_KUBECONFIG = "~/.kube/config"

_api_client_lock = fork.lock()  # guards the making of each Login's ApiClient
_defaults_lock = fork.lock()  # guards _defaults
_defaults: weakref.WeakSet[Login] = weakref.WeakSet()
# The ApiClients whose cluster the program is known to have named. They may be used during a test.
chosen_api_clients: weakref.WeakSet[Any] = weakref.WeakSet()
# The API servers of the pytest fixtures that are running. No lock is needed, because only the test's thread
# replaces the tuple.
_test_servers: tuple[str, ...] = ()


@dataclass(repr=False, eq=False)
class Login:
    """Everything that a request needs to reach one cluster as one user."""

    namespace: str
    configuration: Any  # our own copy of a Configuration, for the address, the proxy and the TLS options
    credentials: CredentialCache
    impersonation: Sequence[tuple[str, str]] = ()  # the Impersonate-* headers
    compression: bool = True
    is_default: bool = False  # True if the program did not name the cluster, as with `Client()`.
    # The ApiClient that the program gave, or the one that `api_client` has made. Until then it is None.
    known_api_client: Any = None
    # The TLS files of the ApiClient that `api_client` makes, until its first request fetches credentials.
    first_tls_files: TlsFiles = field(default_factory=TlsFiles)

    def __post_init__(self) -> None:
        self._is_safe_for_credentials = is_safe_for_credentials(self.configuration)

    @property
    def api_client(self) -> Any:
        """An ApiClient with this login, for the kubernetes package's API classes.

        It is made only at first use, because making it writes inline keys to disk.
        """
        with _api_client_lock:
            if self.known_api_client is None:
                api_client = kubernetes_package.rotating_api_client(
                    self.configuration, self.credentials, self.first_tls_files
                )
                api_client.default_headers.update(self.impersonation)
                # A Client that is made from this ApiClient, or from a copy of its Configuration, finds this
                # Login through the hook, and shares its credentials.
                api_client.configuration.refresh_api_key_hook.login = self
                self.known_api_client = api_client
            return self.known_api_client

    def extra_headers(self) -> dict[str, str]:
        """The headers and the cookie that are set on the ApiClient, with lower-case names.

        This takes no lock, so it may be called on an event loop.
        """
        if (api_client := self.known_api_client) is None:
            return {}
        headers = {name.lower(): str(value) for name, value in api_client.default_headers.copy().items()}
        # Drop the kubernetes package's default User-Agent, but keep one that the program has set.
        if headers.get("user-agent", "").startswith("OpenAPI-Generator"):
            del headers["user-agent"]
        if api_client.cookie:
            headers["cookie"] = api_client.cookie
        if "authorization" in headers and not self._is_safe_for_credentials:
            raise credentials_in_clear(self.server)
        return headers

    @property
    def server(self) -> str:
        return plain_url(self.configuration.host)

    def is_refused(self) -> bool:
        """Whether this login is refused, to keep a running test away from the developer's own cluster.

        That is so if the program named no cluster, and the cluster that was found is not the test's.
        """
        return self.is_default and is_off_limits(self.configuration.host)

    def check_allowed(self) -> None:
        """During a test, raise if the program named no cluster and the cluster found is not the test's."""
        if self.is_refused():
            raise refusal(self.server)


def default_login() -> Login:
    return _as_default(_find_login())


def _find_login() -> Login:
    if loaded := kubernetes_package.loaded_default("kubernetes"):
        login = _login_of(kubernetes_package.plain_api_client(loaded))
        login.api_client.default_headers.update(login.impersonation)
        return login
    if loaded_async := kubernetes_package.async_default():
        return _async_package_login(*loaded_async)
    if default_paths() is not None or existing_paths([_HOME_KUBECONFIG]):
        return _read_kubeconfig(None, None)
    if _in_pod():
        return _in_cluster_login()
    raise ConfigError(
        f"No cluster is configured: KUBECONFIG is not set, this is not a Pod, and {_HOME_KUBECONFIG} does "
        "not exist. Set KUBECONFIG, or use Client.from_kubeconfig(path)."
    )


def _async_package_login(package: str, loaded: Any) -> Login:
    """Make a login that matches `loaded`, the default Configuration of an async kubernetes package.

    That Configuration can be refreshed only on the program's event loop. So the login is made from the
    service account or the kubeconfig context that the Configuration was loaded from.
    """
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
    """Log in with a kubeconfig. `path` may list several files, as KUBECONFIG does.

    With no path, the files in KUBECONFIG are used, or else ~/.kube/config.
    """
    login = _read_kubeconfig(path, context)
    return _as_default(login) if path is None else login


def context_logins(path: str | os.PathLike[str] | None, contexts: list[str] | None) -> dict[str, Login]:
    """Return a login for each of these contexts of a kubeconfig, or for all its contexts.

    A context that is defined wrongly gets a login that raises the ConfigError at each request.
    """
    kubeconfig, logins = Kubeconfig(_kubeconfig_paths(path)), {}
    for name in kubeconfig.context_names(contexts):
        try:
            with about_cluster(name):
                login = _login_from(kubeconfig, name, is_default_path=path is None)
        except ConfigError as error:
            logins[name] = _broken_login(str(error))
        else:
            logins[name] = _as_default(login) if path is None else login
    return logins


def _broken_login(reason: str) -> Login:
    from kubernetes.client import Configuration

    # A request needs credentials before it connects, so this address is never used.
    return Login(
        "default", Configuration(host="https://unknown.invalid"), CredentialCache(BrokenSource(reason))
    )


def _read_kubeconfig(path: str | os.PathLike[str] | None, context: str | None) -> Login:
    return _login_from(Kubeconfig(_kubeconfig_paths(path)), context, is_default_path=path is None)


def _login_from(kubeconfig: Kubeconfig, context: str | None, *, is_default_path: bool) -> Login:
    if _has_service_account():
        if (namespace := kubeconfig.namespace_only(context)) is not None:
            return _in_cluster_login(namespace)
        # Only the default kubeconfig falls back to the Pod's service account. A file that the program names
        # is meant for a particular cluster, which may not be the Pod's.
        if is_default_path and not context and kubeconfig.chooses_no_context():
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
        CredentialCache(KubeconfigSource(context, configuration)),
        context.user.impersonation(),
        compression=not cluster.get("disable-compression"),
        first_tls_files=tls_files(context.cluster, context.user),
    )
    if not configuration.verify_ssl:
        log.warning("The kubeconfig turns TLS verification off", server=login.server)
    return login


def api_client_login(api_client: Any) -> Login:
    """Log in with the settings of the program's own ApiClient, which is not changed."""
    login = _login_of(api_client)
    if login.is_default or (api_client not in chosen_api_clients and _has_default_login(api_client)):
        return _as_default(login)
    chosen_api_clients.add(api_client)
    return login


def _has_default_login(api_client: Any) -> bool:
    """Whether this ApiClient's cluster was found by default, and not named by the program.

    That is so if the ApiClient belongs to a Client that named no cluster, or if it has the server and the
    credentials of the kubernetes package's default Configuration.
    """
    from kubernetes.client import Configuration

    if any(login.known_api_client is api_client for login in default_logins()):
        return True
    theirs, loaded = (
        (each.host, each.refresh_api_key_hook, each.cert_file)
        for each in (api_client.configuration, Configuration.get_default_copy())
    )
    return theirs == loaded and any(loaded[1:])


def _login_of(api_client: Any) -> Login:
    """Make a login from an ApiClient.

    If the ApiClient's credentials can be traced to a service account or a kubeconfig, the login follows those
    files itself. Otherwise the login reads the ApiClient's Configuration for each request.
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

    if any(theirs.api_key.values()) and not is_safe_for_credentials(configuration):
        raise credentials_in_clear(configuration.host)

    if token_file := kubernetes_package.token_file_behind(theirs):
        credentials = CredentialCache(ServiceAccountSource(token_file, configuration))
        return Login(_pods_namespace(token_file), configuration, credentials, known_api_client=api_client)

    context, tls_overrides = kubernetes_package.context_behind(theirs)
    if hook is None and not theirs.api_key:
        context, tls_overrides = _context_with_no_token(theirs)
    if context is not None:
        return _loaded_context_login(api_client, configuration, context, tls_overrides)

    in_cluster = theirs.ssl_ca_cert == incluster_config.SERVICE_CERT_FILENAME
    namespace = _pods_namespace() if in_cluster else "default"
    return Login(
        namespace, configuration, CredentialCache(ConfigurationSource(theirs)), known_api_client=api_client
    )


def _loaded_context_login(
    api_client: Any, configuration: Any, context: Context, tls_overrides: dict[str, Any]
) -> Login:
    """Make a login from an ApiClient that the kubernetes package has loaded from `context`."""
    cluster = context.cluster.value
    if not configuration.proxy and cluster.get("proxy-url"):
        set_proxy(configuration, cluster["proxy-url"])
    if configuration.ssl_ca_cert and not configuration.verify_ssl:
        check_verification(context.cluster)
    try:
        credentials = CredentialCache(KubeconfigSource(context, configuration, tls_overrides))
    except ConfigError:
        # The kubernetes package accepts some files that we and kubectl refuse. It has loaded this file
        # already, so use the credentials that it loaded.
        credentials = CredentialCache(ConfigurationSource(api_client.configuration))
    compression = cluster.get("disable-compression") is not True
    login = Login(
        context.namespace or "default",
        configuration,
        credentials,
        (),
        compression,
        known_api_client=api_client,
    )
    # The kubernetes package ignores the `as` fields, so apply them here, or requests would have the user's
    # own, wider rights. An Impersonate-User header that the program has set takes precedence.
    if "impersonate-user" not in login.extra_headers():
        login.impersonation = context.user.impersonation()
    return login


def _context_with_no_token(configuration: Any) -> tuple[Context | None, dict[str, Any]]:
    """Find the context of the default kubeconfig from which a Configuration with no token was loaded.

    Returns that context or None, and the Configuration's TLS files that differ from the context's.
    """
    contexts, _ = _default_contexts_like(configuration)
    # A context with an exec plugin is never chosen. The plugin's certificate is not in the kubeconfig, so we
    # cannot tell whether the Configuration's certificate came from the plugin or from the program.
    certain = [each for each in contexts if not each.user.value.get("exec")]
    chosen = certain[0] if certain else None
    kubernetes_package.check_same_impersonation(chosen, certain or contexts)
    if chosen is None or not (configuration.cert_file or chosen.user.impersonation()):
        return None, {}
    return chosen, kubernetes_package.files_set_by_hand(configuration, chosen)


def _default_contexts_like(configuration: Any) -> tuple[list[Context], str]:
    """The default kubeconfig's contexts that match the Configuration, and its `current-context`."""
    with suppress(ConfigError):
        kubeconfig = Kubeconfig(_kubeconfig_paths(None))
        return kubernetes_package.contexts_like(configuration, kubeconfig), kubeconfig.current
    return [], ""


def _kubeconfig_paths(path: str | os.PathLike[str] | None) -> list[str]:
    """The existing files that `path` names. None means the default kubeconfig. Raises if no file exists."""
    if path is None and (paths := default_paths()) is not None:
        if not paths:
            named = os.environ["KUBECONFIG"]
            shown = "text that is not a path" if "\n" in named or len(named) > 1000 else named
            raise ConfigError(
                f"KUBECONFIG names no existing file: it is set to {shown}. Correct or unset it."
            )
        return paths
    named = _HOME_KUBECONFIG if path is None else os.fsdecode(path)
    if paths := existing_paths([named]) or existing_paths(named.split(os.pathsep)):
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
    credentials = CredentialCache(ServiceAccountSource(token_file, configuration))
    files = TlsFiles(configuration.ssl_ca_cert)
    return Login(namespace or _pods_namespace(), configuration, credentials, first_tls_files=files)


def _pods_namespace(token_file: str = "") -> str:
    """POD_NAMESPACE, or else the file `namespace` beside the service account's token, or else "default"."""
    from kubernetes.config.incluster_config import SERVICE_TOKEN_FILENAME

    folder = os.path.dirname(token_file or SERVICE_TOKEN_FILENAME)
    with suppress(ConfigError):
        return os.environ.get("POD_NAMESPACE") or read_token(os.path.join(folder, "namespace"))
    return "default"


# Keeping tests away from the developer's own cluster


@contextmanager
def confined_to(server: str) -> Iterator[None]:
    """Within the block, let clients that named no cluster reach only `server`.

    If such blocks are nested, the servers of the enclosing blocks stay allowed too.
    """
    global _test_servers
    before, _test_servers = _test_servers, (*_test_servers, server)
    try:
        yield
    finally:
        _test_servers = before


def is_off_limits(server: str) -> bool:
    """Whether a test's cluster is running, and `server` is some other cluster."""
    allowed = _test_servers
    return bool(allowed) and plain_url(server) not in allowed


def refusal(server: str) -> ConfigError:
    """The error for a client that named no cluster, and would reach `server` in place of the test's."""
    return ConfigError(
        f"This client found {server} by default, but that is not the cluster of the running test, so it may "
        "not be used. Make the client or InformerFactory inside the test, after the fixture fake_cluster or "
        "real_cluster has begun, and not at import. To use another cluster on purpose, name it with "
        "Client.from_kubeconfig(path)"
    )


def default_logins() -> list[Login]:
    with _defaults_lock:
        return list(_defaults)


def _as_default(login: Login) -> Login:
    """Mark a login as one whose cluster the program did not name, and add it to `default_logins()`."""
    login.is_default = True
    with _defaults_lock:
        _defaults.add(login)
    return login


def default_servers() -> set[str]:
    """The server of each cluster in the default kubeconfig."""
    servers = set()
    with suppress(ConfigError):
        for cluster in Kubeconfig(_kubeconfig_paths(None)).entries["cluster"].values():
            servers.add(str(cluster.value.get("server", "")).rstrip("/"))
    return servers
