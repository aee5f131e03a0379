"""The three sources of credentials: the program's own Configuration, a service account, and a kubeconfig.

A CredentialCache calls a source's `fetch` when it needs new credentials, on one thread at a time.
"""

from __future__ import annotations

import base64
import copy
import math
import os
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from informer._config.credentials import (
    Credentials,
    CredentialSource,
    FileStamp,
    Issued,
    file_stamp,
    monotonic_expiry,
    read_token,
)
from informer._config.exec_plugin import Plugin
from informer._config.kubeconfig import Context, Entry
from informer._config.oidc import Oidc
from informer._config.proxy import credentials_in_clear, is_safe_for_credentials, plain_url
from informer._config.tls import PemFile, TlsFiles, inline_file
from informer._model.errors import ConfigError
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log

_CERTIFICATE_KEYS = {"client-certificate", "client-certificate-data"}
_CREDENTIAL_KEYS = {"token", "tokenFile", "username", "exec", "auth-provider", *_CERTIFICATE_KEYS}


class ConfigurationSource(CredentialSource):
    """A Configuration that the program fills in. It is read anew for each request."""

    def __init__(self, configuration: Any) -> None:
        self._configuration = configuration
        self._server = configuration.host
        self._is_safe_for_credentials = is_safe_for_credentials(configuration)

    def fetch(self, scope: CancelScope, *, refused: bool) -> Credentials:
        return self._read_configuration()

    def fetch_without_blocking(self) -> Credentials | None:
        from kubernetes.client import Configuration

        # A refresh hook, or a subclass's auth_settings(), might block while it fetches a token.
        configuration = self._configuration
        is_plain = type(configuration) is Configuration and configuration.refresh_api_key_hook is None
        return self._read_configuration() if is_plain else None

    def _read_configuration(self) -> Credentials:
        configuration = self._configuration
        try:
            values = [setting["value"] for setting in configuration.auth_settings().values()]
        except Exception as error:
            raise ConfigError(
                f"The Configuration's refresh_api_key_hook raised {type(error).__name__}. "
                "Call its auth_settings() to see the whole error."
            ) from None
        paths = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
        ca_file, cert_file, key_file = (path and os.fspath(path) for path in paths)
        authorization = next((value.strip() for value in values if value), None)
        if authorization and not self._is_safe_for_credentials:
            raise credentials_in_clear(self._server)
        return Credentials(authorization, ca_file, cert_file, key_file, expires=-math.inf)


class BrokenSource(CredentialSource):
    """Stands in for a context that is defined wrongly, so that each request fails with the reason."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def fetch(self, scope: CancelScope, *, refused: bool) -> Credentials:
        raise ConfigError(self._reason)


class ServiceAccountSource(CredentialSource):
    """The token file of a Pod's service account, which the kubelet replaces from time to time."""

    def __init__(self, token_file: str, configuration: Any) -> None:
        self._token_file = token_file
        self._tls_files = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
        self._token = ""

    def fetch(self, scope: CancelScope, *, refused: bool) -> Credentials:
        stamps = {self._token_file: file_stamp(self._token_file)}
        self._token = read_token(self._token_file, "" if refused else self._token)
        return Credentials(f"Bearer {self._token}", *self._tls_files, stamps=stamps)


class KubeconfigSource(CredentialSource):
    """One cluster and one user of a kubeconfig. Each fetch reads their entries again, by name.

    A change to the contexts has no effect. `configuration` has the client's address and proxy.
    `tls_overrides` holds the TLS files that the program set itself, which replace those of the kubeconfig.
    """

    def __init__(
        self, context: Context, configuration: Any, tls_overrides: dict[str, Any] | None = None
    ) -> None:
        self._is_safe_for_credentials = is_safe_for_credentials(configuration)
        self._cluster, self._user = context.cluster, context.user
        self._server = plain_url(self._cluster.settings()["server"])
        self._tls_overrides = tls_overrides or {}
        self._last_warning = ""  # why the changed file is being ignored, as it was last logged
        self._file_token = ""  # the last token that was read from `tokenFile`
        self._plugin: Plugin | None = None
        self._oidc = Oidc(self._user) if self._provider_name() == "oidc" else None
        # A copy of the `auth-provider` section, in which the kubernetes package keeps a gcp or azure token.
        self._provider_state: dict[str, Any] | None = None
        # Check now, so that a mistake is raised when the client is made and not at its first request.
        self._check(self._cluster, self._user)

    def fetch(self, scope: CancelScope, *, refused: bool) -> Credentials:
        stamps = {path: file_stamp(path) for path in (self._cluster.path, self._user.path) if path}
        self._reread()
        ca_file, cert_file, key_file = tls_files(self._cluster, self._user)._replace(**self._tls_overrides)
        issued = self._issue(scope, refused, stamps, has_certificate=bool(cert_file))
        if issued.pem:
            cert_file = key_file = issued.pem
        authorization = f"Bearer {issued.token}" if issued.token else self._basic_authorization()
        return Credentials(authorization, ca_file, cert_file, key_file, issued.expires, stamps)

    def _check(self, cluster: Entry, user: Entry) -> None:
        """Raise a ConfigError if these entries cannot be used, or not safely."""
        cluster.check_unambiguous()
        user.check_unambiguous()
        if _CREDENTIAL_KEYS & user.settings().keys() and not self._is_safe_for_credentials:
            raise credentials_in_clear(self._server)
        tls_files(cluster, user)

    def _reread(self) -> None:
        """Read the cluster's and the user's entries again, and use them. Log and ignore an unsafe change."""
        cluster, user = self._cluster.reread(), self._user.reread()
        if cluster is None or user is None or (cluster, user) == (self._cluster, self._user):
            return
        try:
            if plain_url(cluster.settings().get("server", "")) != self._server:
                # The file's credentials are now for another server, and must not be sent to the old server.
                raise ConfigError(f"The {cluster} now names another server. Restart to follow it.")
            if user.impersonation() != self._user.impersonation():
                # The new credentials may have wider rights, which only the new `as` fields would limit.
                # A running client keeps its old `as` fields, so it must not use those credentials.
                raise ConfigError(f"The {user} now impersonates somebody else. Restart to follow it.")
            self._check(cluster, user)
        except ConfigError as error:
            if self._last_warning != str(error):
                self._last_warning = str(error)
                log.warning("The changed kubeconfig is ignored", server=self._server, cause=str(error))
            return
        self._plugin = self._provider_state = None
        self._cluster, self._user, self._last_warning = cluster, user, ""

    def _provider_name(self) -> object:
        return self._user.settings().get("auth-provider", {}).get("name")

    def _issue(
        self, scope: CancelScope, refused: bool, stamps: dict[str, FileStamp], *, has_certificate: bool
    ) -> Issued:
        """Get a token or a certificate from the first kind of login that the user has.

        The order is client-go's: a token file, a token or a password, an auth-provider, a plugin. If a token
        file is read, its `file_stamp` is added to `stamps`, so that a later change to the file is noticed.
        """
        user = self._user.settings()
        if path := user.get("tokenFile"):
            stamps[path] = file_stamp(path)
            last = "" if refused else self._file_token
            self._file_token = read_token(path, last or user.get("token", ""))
            return Issued(self._file_token)
        if "token" in user or "username" in user:
            return Issued(user.get("token", "").strip())
        if self._provider_name() == "oidc":
            self._oidc = self._oidc or Oidc(self._user)
            return self._oidc.issue(self._user, refused=refused)
        if self._provider_name():
            return self._issue_by_package(refused)
        if "exec" in user and not has_certificate:
            self._plugin = self._plugin or Plugin(self._user, self._cluster)
            return self._plugin.issue(scope, refused=refused)
        return Issued()

    def _issue_by_package(self, refused: bool) -> Issued:
        """Have the kubernetes package get a token from the `gcp` or `azure` auth-provider."""
        provider = self._provider_state or copy.deepcopy(self._user.value["auth-provider"])
        self._provider_state = provider
        failure = "is not supported by this version of the kubernetes package"
        try:
            if refused and provider["name"] == "gcp":
                # The package renews only an expired token, so mark the refused token as expired.
                provider.get("config", {})["expiry"] = "1970-01-01T00:00:00Z"
            loader = _load_provider(self._server, provider)
            if token := getattr(loader, "token", None):
                expiry = getattr(loader, "expiry", None)
                expires = monotonic_expiry(expiry.timestamp()) if expiry else math.inf
                if expires_on := provider["config"].get("expires-on"):
                    with suppress(ValueError):
                        expires = monotonic_expiry(float(expires_on))
                return Issued(token.removeprefix("Bearer "), expires=expires)
        except Exception as error:
            failure = f"gave no token ({type(error).__name__})"
        raise ConfigError(
            f"The auth-provider {provider['name']} of the {self._user} {failure}. "
            "Log in again, or change to the provider's exec plugin."
        )

    def _basic_authorization(self) -> str | None:
        """The Authorization header for a name and password in the user's entry or the server's URL."""
        user = self._user.settings()
        if "username" in user:
            login = f"{user['username']}:{user.get('password', '')}"
        elif (url := urlsplit(self._cluster.settings()["server"])).username:
            login = unquote(f"{url.username}:{url.password or ''}")
        else:
            return None
        return "Basic " + base64.b64encode(login.encode()).decode()


def tls_files(cluster: Entry, user: Entry) -> TlsFiles:
    """The CA, client certificate and key that these entries name. A plain HTTP server has none."""
    if not plain_url(cluster.settings()["server"]).startswith("https:"):
        return TlsFiles()
    check_verification(cluster)
    ca_file, cert_file = tls_file(cluster, "certificate-authority"), tls_file(user, "client-certificate")
    key_file = tls_file(user, "client-key") if cert_file else None
    if cert_file and not key_file:
        raise ConfigError(f"The {user} has a client certificate but no client-key. Add its key.")
    return TlsFiles(ca_file, cert_file, key_file)


def check_verification(cluster: Entry) -> None:
    """Raise if the cluster names a CA and also turns verification off. kubectl refuses that too."""
    has_ca = cluster.value.get("certificate-authority") or cluster.value.get("certificate-authority-data")
    if has_ca and cluster.settings().get("insecure-skip-tls-verify"):
        raise ConfigError(
            f"The {cluster} has both a certificate-authority and insecure-skip-tls-verify. Remove "
            "insecure-skip-tls-verify to have the server verified, or else remove the certificate-authority."
        )


def tls_file(entry: Entry, key: str) -> PemFile | None:
    """The PEM file in the entry's field `key`, or inline in `<key>-data`. None if neither is set."""
    settings = entry.settings()
    if f"{key}-data" in settings:
        with suppress(ValueError):
            if b"-----BEGIN" in (data := base64.b64decode(settings[f"{key}-data"])):
                return inline_file(data)
        raise ConfigError(f"The {key}-data of the {entry} is not base64 of PEM. Encode it again.")
    path: str | None = settings.get(key)
    if path and not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ConfigError(
            f"The {key} of the {entry} is {path}, which is missing or not readable. "
            "A relative path starts from the kubeconfig's folder."
        )
    return path


def _load_provider(server: str, provider: dict[str, Any]) -> Any:
    """Run an auth-provider in the kubernetes package, and return the loader that holds its token."""
    from kubernetes.client import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader

    document = {
        "clusters": [{"name": "only", "cluster": {"server": server}}],
        "users": [{"name": "only", "user": {"auth-provider": provider}}],
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
    }
    loader = KubeConfigLoader(document, active_context="only")
    loader.load_and_set(Configuration())
    return loader
