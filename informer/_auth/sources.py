"""The three places that credentials come from: a kubeconfig, a service account, the user's own code."""

from __future__ import annotations

import base64
import copy
import math
import os
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from informer._auth.address import plain_url
from informer._auth.credentials import (
    Credentials,
    CredentialSource,
    Refused,
    Stamp,
    monotonic_expiry,
    read_token,
    stamp,
)
from informer._auth.kubeconfig import Context, Entry
from informer._auth.oidc import Oidc
from informer._auth.plugin import Issued, Plugin
from informer._auth.tls import inline_file
from informer._model.errors import ConfigError
from informer._runtime.deadline import Deadline
from informer._runtime.log import log


class ConfigurationSource(CredentialSource):
    """A Configuration that the user fills in. Like the kubernetes package, we consult it for each request."""

    def __init__(self, configuration: Any) -> None:
        self._configuration = configuration

    def fetch(self, deadline: Deadline, *, refused: Refused) -> Credentials:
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
        return Credentials(authorization, ca_file, cert_file, key_file, expires=-math.inf)


class ServiceAccountSource(CredentialSource):
    """A token file that the kubelet replaces."""

    def __init__(self, token_file: str, configuration: Any) -> None:
        self._token_file = token_file
        self._tls_files = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
        self._token = ""

    def fetch(self, deadline: Deadline, *, refused: Refused) -> Credentials:
        files = {self._token_file: stamp(self._token_file)}
        self._token = _token_or_last(self._token_file, "" if refused else self._token)
        return Credentials(f"Bearer {self._token}", *self._tls_files, files=files)


class KubeconfigSource(CredentialSource):
    """One cluster and one user, followed by name in their files, whatever becomes of the contexts.

    `fixed` holds attributes of the Configuration that the user set by hand, and that must not follow.
    With `plugin_first`, a plugin outranks a certificate or password, as in the kubernetes package.
    """

    def __init__(
        self, context: Context, fixed: dict[str, Any] | None = None, *, plugin_first: bool = False
    ) -> None:
        self._plugin_first = plugin_first
        self._cluster, self._user = context.cluster, context.user
        self._server = plain_url(self._cluster.settings()["server"])
        self._fixed = fixed or {}
        self._complaint = ""
        self._file_token = ""
        self._plugin: Plugin | None = None
        # How the server refused a certificate or password that stands before the user's plugin.
        self._first_choice_refused = Refused.NO
        self._oidc = Oidc(self._user) if self._provider() == "oidc" else None
        self._provided: dict[str, Any] | None = None

    def fetch(self, deadline: Deadline, *, refused: Refused) -> Credentials:
        files = {path: stamp(path) for path in (self._cluster.path, self._user.path) if path}
        self._reread()
        loaded = load_settings(self._cluster, self._user)
        for name, value in self._fixed.items():
            setattr(loaded, name, value)
        has_fallback = not self._plugin_first and has_login_before_plugin(self._user, loaded)
        if has_fallback and refused:
            if not self._first_choice_refused:
                log.warning(
                    "The server did not accept the user's certificate or password, so its plugin is used",
                    user=str(self._user),
                )
            self._first_choice_refused = max(self._first_choice_refused, refused)
        has_fallback = has_fallback and not self._first_choice_refused
        issued = Issued(None, None, math.inf) if has_fallback else self._issue(deadline, bool(refused), files)
        cert_file, key_file = loaded.cert_file, loaded.key_file
        if issued.pem:
            cert_file = key_file = issued.pem.path
        elif self._first_choice_refused is Refused.HANDSHAKE:
            # After a 401 the certificate stays, since a gateway may demand it beside the token.
            cert_file = key_file = None
        authorization = f"Bearer {issued.token}" if issued.token else self._basic()
        return Credentials(
            authorization,
            loaded.ssl_ca_cert,
            cert_file,
            key_file,
            issued.expires,
            files,
            issued,
            has_fallback,
        )

    def abandon(self) -> None:
        if self._plugin is not None:
            self._plugin.abandon()

    def _reread(self) -> None:
        cluster, user = self._cluster.reread(), self._user.reread()
        if cluster is None or user is None or (cluster, user) == (self._cluster, self._user):
            return
        try:
            if plain_url(cluster.settings().get("server", "")) != self._server:
                # The new credentials are for that server, and must not be shown to this one.
                raise ConfigError(f"The {cluster} now names another server. Restart to follow it.")
            load_settings(cluster, user)
        except ConfigError as error:
            if self._complaint != str(error):
                self._complaint = str(error)
                log.warning("The changed kubeconfig is ignored", server=self._server, cause=str(error))
            return
        self.abandon()
        self._plugin = self._provided = None
        self._first_choice_refused = Refused.NO
        self._cluster, self._user, self._complaint = cluster, user, ""

    def _provider(self) -> object:
        return self._user.settings().get("auth-provider", {}).get("name")

    def _issue(self, deadline: Deadline, refused: bool, files: dict[str, Stamp]) -> Issued:
        user = self._user.settings()
        if self._provider() == "oidc":
            self._oidc = self._oidc or Oidc(self._user)
            return self._oidc.issue(self._user, deadline, refused=refused)
        if self._provider():
            return self._issue_by_package(refused)
        if path := user.get("tokenFile"):
            files[path] = stamp(path)
            last = "" if refused else self._file_token
            self._file_token = _token_or_last(path, last or user.get("token", ""))
            return Issued(self._file_token, None, math.inf)
        if "exec" in user and "token" not in user:
            self._plugin = self._plugin or Plugin(self._user, self._cluster_info())
            return self._plugin.issue(deadline, refused=refused)
        return Issued(user.get("token", "").strip(), None, math.inf)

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


def has_login_before_plugin(user: Entry, configuration: Any) -> bool:
    """client-go runs no plugin for a user who has a certificate or a password."""
    settings = user.settings()
    if "exec" not in settings or settings.keys() & {"token", "tokenFile"} or settings.get("auth-provider"):
        return False
    return bool(configuration.cert_file or "username" in settings)


def load_settings(cluster: Entry, user: Entry) -> Any:
    """A Configuration with the address and the TLS settings, and with no token."""
    from kubernetes.client import Configuration

    settings, configuration = cluster.settings(), Configuration()
    configuration.host = plain_url(settings.get("server", ""))
    configuration.verify_ssl = not settings.get("insecure-skip-tls-verify")
    configuration.tls_server_name = settings.get("tls-server-name")
    # Checked even where it is not used, so that a mistake shows when the client is made.
    user.settings()
    if configuration.host.startswith("https:"):
        configuration.ssl_ca_cert = _tls_file(cluster, "certificate-authority")
        configuration.cert_file = _tls_file(user, "client-certificate")
        configuration.key_file = _tls_file(user, "client-key")
    return configuration


def _tls_file(entry: Entry, key: str) -> str | None:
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
