"""The kubeconfig's `oidc` auth-provider: an ID token, renewed with a refresh token.

The kubernetes package renews it only while loading, and skips TLS checks if no CA is named.

Asks an OIDC provider for new tokens. No error quotes a request or a reply, as both hold tokens.
"""

from __future__ import annotations

import base64
import json
import math
import os
import re
import ssl
import tempfile
import time
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote_plus, urlsplit

import requests
from requests.adapters import HTTPAdapter

from informer._config.credentials import monotonic_expiry
from informer._config.exec_plugin import Issued
from informer._config.kubeconfig import Entry, read_document
from informer._config.proxy import Proxy, plain_url, proxy_from_variables
from informer._config.tls import PemFile, inline_file, tls_context
from informer._model.errors import ConfigError
from informer._runtime.cancelling import CancelScope
from informer._runtime.log import log
from informer._runtime.threads import Executor, Future

_MAX_REPLY_BYTES = 1024 * 1024
# For connecting, and for each read. The request that needs the token waits only until its own deadline.
_TIMEOUTS = (10.0, 30.0)


class _ContextAdapter(HTTPAdapter):
    """Makes requests verify with our TLS context, and add no roots of its own to it."""

    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self._context = context

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        address, _ = super().build_connection_pool_key_attributes(request, verify, cert)
        return address, {"ssl_context": self._context, "cert_reqs": "CERT_REQUIRED"}

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        if proxy.startswith("https:"):
            options["proxy_ssl_context"] = self._context
        return super().proxy_manager_for(proxy, **options)  # type: ignore[no-untyped-call,unused-ignore]

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        pass


class OidcProvider:
    def __init__(self, user: Entry, config: dict[str, Any]) -> None:
        self._user, self._config = user, config
        self._issuer = plain_url(str(config["idp-issuer-url"]))
        self._context = tls_context(self._issuer, self._ca_file())

    def refresh(self, refresh_token: str) -> tuple[str, str]:
        """The new ID token, and the refresh token to use next."""
        status, reply = self._call("GET", f"{self._issuer}/.well-known/openid-configuration")
        if status == 200:
            status, reply = self._ask_for_tokens(str(reply.get("token_endpoint")), refresh_token)
        if status != 200:
            raise ConfigError(
                f"{self._issuer} did not renew the OIDC token of the {self._user} (HTTP {status}). "
                "Log in again."
            )
        if not isinstance(reply.get("id_token"), str):
            raise ConfigError(f"The OIDC provider of the {self._user} gave no id_token. Log in again.")
        return reply["id_token"], str(reply.get("refresh_token") or refresh_token)

    def _ask_for_tokens(self, endpoint: str, refresh_token: str) -> tuple[int, dict[str, Any]]:
        if not endpoint.startswith(("https://", f"{urlsplit(self._issuer).scheme}://")):
            raise ConfigError(
                f"The OIDC provider of the {self._user} names no https token_endpoint. Check its URL."
            )
        client_id, secret = str(self._config["client-id"]), str(self._config.get("client-secret") or "")
        grant = {"grant_type": "refresh_token", "refresh_token": refresh_token}
        in_header = {"data": grant, "auth": (quote_plus(client_id), quote_plus(secret))}
        in_form = {"data": grant | {"client_id": client_id, "client_secret": secret or None}}
        # Providers want the client named in one place or the other, so client-go tries both.
        first, second = (in_header, in_form) if secret else (in_form, in_header)
        status, reply = self._call("POST", endpoint, **first)
        if status != 200 or "error" in reply:
            return self._call("POST", endpoint, **second)
        return status, reply

    def _call(self, method: str, url: str, **options: Any) -> tuple[int, dict[str, Any]]:
        """The status, and the reply if it is a JSON object."""
        server = plain_url(url)
        proxy = proxy_from_variables(server)
        try:
            with requests.Session() as session:
                session.trust_env = False  # or it would send a password from ~/.netrc
                session.proxies = {"all": Proxy.parse(proxy).url} if proxy else {}
                session.headers.update({"accept": "application/json", "user-agent": "kube-informer"})
                session.mount("https://", _ContextAdapter(self._context))
                with session.request(
                    method, url, timeout=_TIMEOUTS, stream=True, allow_redirects=method == "GET", **options
                ) as response:
                    text = b""
                    for piece in response.iter_content(64 * 1024):
                        if len(text := text + piece) > _MAX_REPLY_BYTES:
                            break
        except (OSError, ValueError) as error:
            cause = _cause(error)
        else:
            with suppress(ValueError, RecursionError):
                if isinstance(reply := json.loads(text), dict):
                    return response.status_code, reply
            return response.status_code, {}
        raise ConfigError(f"Renewing the OIDC token of the {self._user}: no answer from {server}: {cause}.")

    def _ca_file(self) -> PemFile | None:
        if data := self._config.get("idp-certificate-authority-data"):
            with suppress(ValueError):
                return inline_file(base64.b64decode(str(data)))
            raise ConfigError(
                "The kubeconfig's idp-certificate-authority-data is not base64 of PEM. Encode it again."
            )
        path = self._config.get("idp-certificate-authority")
        return self._user.resolve(str(path)) if path else None


def _cause(error: BaseException) -> str:
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its TLS certificate is not trusted ({error.verify_message}). Check idp-certificate-authority"
    reason = getattr(error, "strerror", None) or type(error).__name__
    return f"{reason}. Check idp-issuer-url, the network and any proxy"


# Text that PyYAML would write without quotes, and kubectl would then read as a number or a boolean.
_NEEDS_QUOTES = re.compile(r"([yYnN]|[-+.\d][-+.\d_eEoO]*)$")


def _config(user: dict[str, Any]) -> dict[str, Any]:
    config = (user.get("auth-provider") or {}).get("config")
    return config if isinstance(config, dict) else {}


def _tokens(user: Entry) -> tuple[str, str]:
    config = _config(user.value)
    return str(config.get("id-token") or ""), str(config.get("refresh-token") or "")


def _expiry(id_token: str) -> float:
    with suppress(ValueError, IndexError, KeyError, TypeError):
        return float(json.loads(base64.urlsafe_b64decode(id_token.split(".")[1] + "=="))["exp"])
    return math.inf if id_token else 0


class Oidc:
    """Not thread-safe: the Keeper's lock guards it."""

    def __init__(self, user: Entry) -> None:
        self._id_token, self._refresh_token = _tokens(user)
        self._stored = _tokens(user.reread() or user)
        self._executor = Executor("login")  # A renewal outlasts the request that began it.
        self._renewal: Future[tuple[str, str]] | None = None
        # The kubernetes package may have renewed them in memory only.
        if _expiry(self._stored[0]) > _expiry(self._id_token):
            self._id_token, self._refresh_token = self._stored

    def issue(self, user: Entry, deadline: CancelScope, *, refused: bool) -> Issued:
        if self._renewal is None or self._renewal.is_inherited:
            self._renewal = self._begin_renewal(user, deadline, refused)
        if (renewal := self._renewal) is not None:
            deadline.wait_for(lambda: renewal.done, renewal.finished)
            self._executor.close(0.5)
            self._renewal = None
            self._id_token, self._refresh_token = renewal.result()
        return Issued(self._id_token, None, monotonic_expiry(_expiry(self._id_token)))

    def _begin_renewal(
        self, user: Entry, deadline: CancelScope, refused: bool
    ) -> Future[tuple[str, str]] | None:
        """None if the ID token will do. A renewal is never cut off, as that could lose the new tokens."""
        if _tokens(user) != self._stored:
            self._stored = _tokens(user)
            # Unless we wrote them, another program has renewed the tokens, and ours are spent.
            refused = refused and self._stored[0] == self._id_token
            self._id_token, self._refresh_token = self._stored
        refresh_token = self._refresh_token
        if not (refused and refresh_token) and _expiry(self._id_token) > time.time():
            return None
        deadline.left()
        return self._executor.submit_or_run(lambda: _renew(user, refresh_token))


def _renew(user: Entry, refresh_token: str) -> tuple[str, str]:
    from informer._config.oidc import OidcProvider  # requests is slow to import

    config = _config(user.value)
    if not (refresh_token and config.get("idp-issuer-url") and config.get("client-id")):
        raise ConfigError(
            f"The id-token of the {user} has expired, and renewing it needs refresh-token, "
            "idp-issuer-url and client-id. Log in again."
        )
    tokens = OidcProvider(user, config).refresh(refresh_token)
    if tokens[1] != refresh_token:
        _store(user, *tokens)
    return tokens


def _store(user: Entry, id_token: str, refresh_token: str) -> None:
    """The old refresh token is spent: unless the new one is saved, kubectl is logged out."""
    import yaml

    if user.path is None or not os.path.isfile(user.path):
        return
    dumper: Any = type("KubeconfigDumper", (yaml.SafeDumper,), {})
    dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NEEDS_QUOTES, None)
    path = os.path.realpath(user.path)
    try:
        with ExitStack() as cleanup:
            # kubectl's own lock against other writers.
            open(f"{user.path}.lock", "x").close()
            cleanup.callback(os.remove, f"{user.path}.lock")
            document = read_document(path)
            for item in filter(None, document.get("users") or ()):
                if str(item.get("name")) == user.name:
                    tokens = {"id-token": id_token, "refresh-token": refresh_token}
                    _config(item.get("user") or {}).update(tokens)
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir=os.path.dirname(path)))
            with open(draft := os.path.join(folder, "config"), "w", encoding="utf-8") as file:
                yaml.dump(document, file, dumper, sort_keys=False)
            os.chmod(draft, os.stat(path).st_mode & 0o777)
            os.replace(draft, path)
    except (OSError, ConfigError) as error:
        log.warning(
            "The new OIDC refresh token was not saved, so other programs must log in again",
            kubeconfig=path,
            error=str(error),
        )
