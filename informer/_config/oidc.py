"""The kubeconfig's `oidc` auth-provider: an ID token that is renewed with a refresh token.

1. The ID token is used until it expires, or until the API server refuses it.
2. The identity provider is then asked for a new ID token, in exchange for the refresh token.
3. If the provider also replaces the refresh token, both tokens are saved in the kubeconfig.

A renewal is never cancelled, because the provider may have made the old refresh token invalid already. No
error quotes a request or a reply, because both hold tokens.

The kubernetes package's own code is not used. It renews only while loading, and it skips TLS verification if
the kubeconfig names no CA for the provider.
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
from urllib.parse import quote_plus, urlencode, urlsplit

import urllib3

from informer._config.credentials import Issued, monotonic_expiry
from informer._config.kubeconfig import Entry, read_document
from informer._config.proxy import Proxy, plain_url, proxy_from_variables
from informer._config.tls import PemFile, inline_file, tls_context
from informer._model.errors import ConfigError
from informer._runtime.log import log

_MAX_REPLY_BYTES = 1024 * 1024
_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_ONLY_REDIRECTS = urllib3.Retry(connect=False, read=False, other=0, respect_retry_after_header=False)
# Text that PyYAML would write without quotes, and that kubectl would then read as a number or a boolean.
_NEEDS_QUOTES = re.compile(r"([yYnN]|[-+.\d][-+.\d_eEoO]*)$")


class Oidc:
    """The OIDC tokens of one kubeconfig user. It is not thread-safe."""

    def __init__(self, user: Entry) -> None:
        self._id_token, self._refresh_token = _tokens(user)
        self._tokens_in_file = _tokens(user.reread() or user)
        # If the kubernetes package loaded `user`, it may have renewed the tokens without saving them. So the
        # file's tokens are used only if they are the newer ones.
        if _expiry(self._tokens_in_file[0]) > _expiry(self._id_token):
            self._id_token, self._refresh_token = self._tokens_in_file

    def issue(self, user: Entry, *, refused: bool) -> Issued:
        """Return the ID token, and renew it first if need be. `user` is the entry as its file has it now."""
        if _tokens(user) != self._tokens_in_file:
            # The file has new tokens. If another program wrote them, our own refresh token no longer works,
            # and the new ID token is not the one that the server refused.
            self._tokens_in_file = _tokens(user)
            refused = refused and self._tokens_in_file[0] == self._id_token
            self._id_token, self._refresh_token = self._tokens_in_file
        if (refused and self._refresh_token) or _expiry(self._id_token) <= time.time():
            self._renew(user)
        return Issued(self._id_token, expires=monotonic_expiry(_expiry(self._id_token)))

    def _renew(self, user: Entry) -> None:
        config, old_refresh_token = _config(user.value), self._refresh_token
        if not (old_refresh_token and config.get("idp-issuer-url") and config.get("client-id")):
            raise ConfigError(
                f"The id-token of the {user} has expired, and renewing it needs refresh-token, "
                "idp-issuer-url and client-id. Log in again."
            )
        self._id_token, self._refresh_token = _IdentityProvider(user).refresh(old_refresh_token)
        if self._refresh_token != old_refresh_token:
            _save_tokens(user, self._id_token, self._refresh_token)


class _IdentityProvider:
    """Makes the HTTP requests to the provider that a kubeconfig user names."""

    def __init__(self, user: Entry) -> None:
        self._user, self._config = user, _config(user.value)
        self._issuer = plain_url(str(self._config["idp-issuer-url"]))
        self._context = tls_context(self._issuer, self._ca_file())

    def refresh(self, refresh_token: str) -> tuple[str, str]:
        """Return a new ID token, and the refresh token to use next time."""
        status, reply = self._call(f"{self._issuer}/.well-known/openid-configuration")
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
        # Some providers want the client's ID and secret in a header, and others want them in the form. Like
        # client-go, try one place and then the other.
        in_header = grant, f"{quote_plus(client_id)}:{quote_plus(secret)}"
        in_form = grant | {"client_id": client_id} | ({"client_secret": secret} if secret else {}), None
        first, second = (in_header, in_form) if secret else (in_form, in_header)
        status, reply = self._call(endpoint, *first)
        if status != 200 or "error" in reply:
            return self._call(endpoint, *second)
        return status, reply

    def _call(
        self, url: str, form: dict[str, str] | None = None, basic_auth: str | None = None
    ) -> tuple[int, dict[str, Any]]:
        """POST `form` to `url`, or GET `url` if there is no form. Only a GET follows redirects.

        Returns the status code and the reply. A reply that is not a JSON object becomes an empty dict.
        """
        server = plain_url(url)
        headers = urllib3.make_headers(user_agent="kube-informer", basic_auth=basic_auth)
        headers["accept"] = "application/json"
        if form:
            headers["content-type"] = "application/x-www-form-urlencoded"
        try:
            with (
                self._pool_for(server) as pool,
                pool.request(
                    "POST" if form else "GET",
                    url,
                    body=urlencode(form) if form else None,
                    headers=headers,
                    timeout=_TIMEOUT,
                    retries=_ONLY_REDIRECTS,
                    redirect=not form,
                    preload_content=False,
                ) as response,
            ):
                text = response.read(_MAX_REPLY_BYTES)
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            cause = _cause_and_remedy(error)
        else:
            with suppress(ValueError, RecursionError):
                if isinstance(reply := json.loads(text), dict):
                    return response.status, reply
            return response.status, {}
        raise ConfigError(f"Renewing the OIDC token of the {self._user}: no answer from {server}: {cause}.")

    def _pool_for(self, server: str) -> urllib3.PoolManager:
        """Connections to `server`, through the proxy that the environment names for it, if any."""
        if proxy_url := proxy_from_variables(server):
            proxy = Proxy.parse(proxy_url)
            if proxy.is_socks:
                return proxy.socks_pool(ssl_context=self._context)
            return urllib3.ProxyManager(
                f"{proxy.scheme}://{proxy.address}",
                proxy_headers=proxy.headers,
                proxy_ssl_context=self._context if proxy.scheme == "https" else None,
                ssl_context=self._context,
            )
        return urllib3.PoolManager(ssl_context=self._context)

    def _ca_file(self) -> PemFile | None:
        if data := self._config.get("idp-certificate-authority-data"):
            with suppress(ValueError):
                return inline_file(base64.b64decode(str(data)))
            raise ConfigError(
                "The kubeconfig's idp-certificate-authority-data is not base64 of PEM. Encode it again."
            )
        path = self._config.get("idp-certificate-authority")
        return self._user.resolve(str(path)) if path else None


def _cause_and_remedy(error: BaseException) -> str:
    """Describe a failed connection to the provider, by the root cause in the chain of `error`."""
    while (earlier := error.__cause__ or error.__context__) is not None:
        error = earlier
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its TLS certificate is not trusted ({error.verify_message}). Check idp-certificate-authority"
    reason = getattr(error, "strerror", None) or type(error).__name__
    return f"{reason}. Check idp-issuer-url, the network and any proxy"


def _config(user: dict[str, Any]) -> dict[str, Any]:
    config = (user.get("auth-provider") or {}).get("config")
    return config if isinstance(config, dict) else {}


def _tokens(user: Entry) -> tuple[str, str]:
    config = _config(user.value)
    return str(config.get("id-token") or ""), str(config.get("refresh-token") or "")


def _expiry(id_token: str) -> float:
    """The Unix time in a JWT's `exp`. An unreadable token never expires, and an empty one has expired."""
    with suppress(ValueError, IndexError, KeyError, TypeError):
        return float(json.loads(base64.urlsafe_b64decode(id_token.split(".")[1] + "=="))["exp"])
    return math.inf if id_token else 0


def _save_tokens(user: Entry, id_token: str, refresh_token: str) -> None:
    """Write new tokens into the user's kubeconfig, or log a warning if that fails.

    The old refresh token no longer works. So kubectl is logged out unless the new one is saved.
    """
    import yaml

    if user.path is None or not os.path.isfile(user.path):
        return
    dumper: Any = type("KubeconfigDumper", (yaml.SafeDumper,), {})
    dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NEEDS_QUOTES, None)
    path = os.path.realpath(user.path)
    try:
        with ExitStack() as cleanup:
            # kubectl creates this same lock file while it writes, so the two never write at once.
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
