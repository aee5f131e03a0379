"""The three places that credentials come from: a kubeconfig, a service account, the user's own code."""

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
    Refused,
    Stamp,
    monotonic_expiry,
    read_token,
    stamp,
)
from informer._config.exec_plugin import Issued, Plugin
from informer._config.kubeconfig import Context, Entry
from informer._config.oidc import Oidc
from informer._config.proxy import credentials_in_clear, is_private, plain_url
from informer._config.tls import PemFile, TlsFiles, inline_file
from informer._model.errors import ConfigError
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log

_CERTIFICATE_KEYS = {"client-certificate", "client-certificate-data"}
_CREDENTIAL_KEYS = {"token", "tokenFile", "username", "exec", "auth-provider", *_CERTIFICATE_KEYS}


class ConfigurationSource(CredentialSource):
    """A Configuration that the user fills in. Like the kubernetes package, we consult it for each request."""

    def __init__(self, configuration: Any) -> None:
        self._configuration = configuration
        self._server, self._is_private = configuration.host, is_private(configuration)

    def fetch(self, deadline: CancelScope, *, refused: Refused) -> Credentials:
        return self._consult()

    def at_hand(self) -> Credentials | None:
        from kubernetes.client import Configuration

        # A hook, or a subclass's method, may well go to the network for a token.
        configuration = self._configuration
        is_plain = type(configuration) is Configuration and configuration.refresh_api_key_hook is None
        return self._consult() if is_plain else None

    def _consult(self) -> Credentials:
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
        if authorization and not self._is_private:
            raise credentials_in_clear(self._server)
        return Credentials(authorization, ca_file, cert_file, key_file, expires=-math.inf)


class ServiceAccountSource(CredentialSource):
    """A token file that the kubelet replaces."""

    def __init__(self, token_file: str, configuration: Any) -> None:
        self._token_file = token_file
        self._tls_files = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
        self._token = ""

    def fetch(self, deadline: CancelScope, *, refused: Refused) -> Credentials:
        files = {self._token_file: stamp(self._token_file)}
        self._token = _token_or_last(self._token_file, "" if refused else self._token)
        return Credentials(f"Bearer {self._token}", *self._tls_files, files=files)


class KubeconfigSource(CredentialSource):
    """One cluster and one user, followed by name in their files, whatever becomes of the contexts.

    `fixed` holds the TLS files that the user set by hand, and that must not follow.
    `configuration` has the address and the proxy that the client uses.
    """

    def __init__(self, context: Context, configuration: Any, fixed: dict[str, Any] | None = None) -> None:
        self._is_private = is_private(configuration)
        self._cluster, self._user = context.cluster, context.user
        self._server = plain_url(self._cluster.settings()["server"])
        self._fixed = fixed or {}
        self._complaint = ""
        self._file_token = ""
        self._plugin: Plugin | None = None
        self._oidc = Oidc(self._user) if self._provider() == "oidc" else None
        self._provided: dict[str, Any] | None = None
        self._check(self._cluster, self._user)  # so that a mistake shows when the client is made

    def fetch(self, deadline: CancelScope, *, refused: Refused) -> Credentials:
        files = {path: stamp(path) for path in (self._cluster.path, self._user.path) if path}
        self._reread()
        ca_file, cert_file, key_file = tls_files(self._cluster, self._user)._replace(**self._fixed)
        issued = self._issue(deadline, bool(refused), files, has_certificate=bool(cert_file))
        if issued.pem:
            cert_file = key_file = issued.pem
        authorization = f"Bearer {issued.token}" if issued.token else self._basic()
        return Credentials(authorization, ca_file, cert_file, key_file, issued.expires, files)

    def abandon(self) -> None:
        if self._plugin is not None:
            self._plugin.abandon()

    def _check(self, cluster: Entry, user: Entry) -> None:
        cluster.check_unambiguous()
        user.check_unambiguous()
        if _CREDENTIAL_KEYS & user.settings().keys() and not self._is_private:
            raise credentials_in_clear(self._server)
        tls_files(cluster, user)

    def _reread(self) -> None:
        cluster, user = self._cluster.reread(), self._user.reread()
        if cluster is None or user is None or (cluster, user) == (self._cluster, self._user):
            return
        try:
            if plain_url(cluster.settings().get("server", "")) != self._server:
                # The new credentials are for that server, and must not be shown to this one.
                raise ConfigError(f"The {cluster} now names another server. Restart to follow it.")
            if user.impersonation() != self._user.impersonation():
                # The new credentials may have wider rights, which only the impersonation holds back.
                raise ConfigError(f"The {user} now impersonates somebody else. Restart to follow it.")
            self._check(cluster, user)
        except ConfigError as error:
            if self._complaint != str(error):
                self._complaint = str(error)
                log.warning("The changed kubeconfig is ignored", server=self._server, cause=str(error))
            return
        self.abandon()
        self._plugin = self._provided = None
        self._cluster, self._user, self._complaint = cluster, user, ""

    def _provider(self) -> object:
        return self._user.settings().get("auth-provider", {}).get("name")

    def _issue(
        self, deadline: CancelScope, refused: bool, files: dict[str, Stamp], *, has_certificate: bool
    ) -> Issued:
        """In client-go's order: a token file, a token, a password, and only then a provider or a plugin."""
        user = self._user.settings()
        if path := user.get("tokenFile"):
            files[path] = stamp(path)
            last = "" if refused else self._file_token
            self._file_token = _token_or_last(path, last or user.get("token", ""))
            return Issued(self._file_token, None, math.inf)
        if "token" in user or "username" in user:
            return Issued(user.get("token", "").strip(), None, math.inf)
        if self._provider() == "oidc":
            self._oidc = self._oidc or Oidc(self._user)
            return self._oidc.issue(self._user, deadline, refused=refused)
        if self._provider():
            return self._issue_by_package(refused)
        if "exec" in user and not has_certificate:
            self._plugin = self._plugin or Plugin(self._user, self._cluster_info())
            return self._plugin.issue(deadline, refused=refused)
        return Issued(None, None, math.inf)

    def _issue_by_package(self, refused: bool) -> Issued:
        """The gcp and azure providers, which kubectl itself has dropped for plugins."""
        provider = self._provided = self._provided or copy.deepcopy(self._user.value["auth-provider"])
        failure = "is not supported by this version of the kubernetes package"
        try:
            if refused and provider["name"] == "gcp":
                provider.get("config", {})["expiry"] = "1970-01-01T00:00:00Z"
            loader = _load_provider(self._server, provider)
            if token := getattr(loader, "token", None):
                expiry = getattr(loader, "expiry", None)
                expires = monotonic_expiry(expiry.timestamp()) if expiry else math.inf
                if expires_on := provider["config"].get("expires-on"):
                    with suppress(ValueError):
                        expires = monotonic_expiry(float(expires_on))
                return Issued(token.removeprefix("Bearer "), None, expires)
        except Exception as error:
            failure = f"gave no token ({type(error).__name__})"
        raise ConfigError(
            f"The auth-provider {provider['name']} of the {self._user} {failure}. "
            "Log in again, or change to the provider's exec plugin."
        )

    def _basic(self) -> str | None:
        user = self._user.settings()
        if "username" in user:
            login = f"{user['username']}:{user.get('password', '')}"
        elif (url := urlsplit(self._cluster.settings()["server"])).username:
            login = unquote(f"{url.username}:{url.password or ''}")
        else:
            return None
        return "Basic " + base64.b64encode(login.encode()).decode()

    def _cluster_info(self) -> dict[str, Any]:
        """The cluster, as an ExecCredential describes it to a plugin."""
        info = self._cluster.settings()
        if path := info.pop("certificate-authority", None):
            with suppress(OSError), open(path, "rb") as file:
                info.setdefault("certificate-authority-data", base64.b64encode(file.read()).decode())
        for item in info.pop("extensions", None) or ():
            if isinstance(item, dict) and item.get("name") == "client.authentication.k8s.io/exec":
                info["config"] = item.get("extension")
        return info


def tls_files(cluster: Entry, user: Entry) -> TlsFiles:
    if not plain_url(cluster.settings()["server"]).startswith("https:"):
        return TlsFiles()
    check_verification(cluster)
    ca_file, cert_file = tls_file(cluster, "certificate-authority"), tls_file(user, "client-certificate")
    key_file = tls_file(user, "client-key") if cert_file else None
    if cert_file and not key_file:
        raise ConfigError(f"The {user} has a client certificate but no client-key. Add its key.")
    return TlsFiles(ca_file, cert_file, key_file)


def check_verification(cluster: Entry) -> None:
    has_ca = cluster.value.get("certificate-authority") or cluster.value.get("certificate-authority-data")
    if has_ca and cluster.settings().get("insecure-skip-tls-verify"):
        raise ConfigError(
            f"The {cluster} has both a certificate-authority and insecure-skip-tls-verify. Remove "
            "insecure-skip-tls-verify to have the server verified, or else remove the certificate-authority."
        )


def tls_file(entry: Entry, key: str) -> PemFile | None:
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


def _token_or_last(path: str, last: str) -> str:
    """A file that is being rewritten is empty or missing for a moment."""
    try:
        return read_token(path)
    except ConfigError:
        if not last:
            raise
        return last
