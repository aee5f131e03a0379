"""Asks an OIDC provider for new tokens. No error quotes a request or a reply, as both hold tokens."""

from __future__ import annotations

import base64
import json
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus, urlsplit

import requests
from requests.adapters import HTTPAdapter

from informer._auth.address import plain_url
from informer._auth.kubeconfig import Entry
from informer._auth.pem import PemFile, inline_file
from informer._auth.proxy import Proxy, proxy_from_variables
from informer._auth.tls import tls_context
from informer._model.errors import ConfigError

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
