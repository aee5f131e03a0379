"""The kubeconfig's `oidc` auth-provider: an ID token, renewed with a refresh token.

The kubernetes package renews it only while loading, and skips TLS checks if no CA is named.
"""

from __future__ import annotations

import base64
import json
import math
import os
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from typing import Any
from urllib.parse import quote_plus, urlencode, urlsplit

from informer._auth.address import plain_url, set_proxy
from informer._auth.credentials import monotonic_expiry
from informer._auth.kubeconfig import Entry, read_document
from informer._auth.plugin import Issued, PemFile
from informer._http.failures import FAILURES, explain
from informer._http.route import Route, shut_down
from informer._http.wire import Exchange, encode_head
from informer._model.errors import ConfigError
from informer._runtime.deadline import Deadline
from informer._runtime.log import log

_MAX_REPLY_BYTES = 1024 * 1024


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
        # The kubernetes package may have renewed them in memory only.
        if _expiry(self._stored[0]) > _expiry(self._id_token):
            self._id_token, self._refresh_token = self._stored

    def issue(self, user: Entry, deadline: Deadline, *, refused: bool) -> Issued:
        if _tokens(user) != self._stored:
            self._stored = _tokens(user)
            # Unless we wrote them, another program has renewed the tokens, and ours are spent.
            refused = refused and self._stored[0] == self._id_token
            self._id_token, self._refresh_token = self._stored
        if (refused and self._refresh_token) or _expiry(self._id_token) <= time.time():
            self._refresh(user, deadline)
        return Issued(self._id_token, None, monotonic_expiry(_expiry(self._id_token)))

    def _refresh(self, user: Entry, deadline: Deadline) -> None:
        config = _config(user.value)
        issuer, client_id = str(config.get("idp-issuer-url") or ""), str(config.get("client-id") or "")
        if not (self._refresh_token and issuer and client_id):
            raise ConfigError(
                f"The id-token of the {user} has expired, and renewing it needs refresh-token, "
                "idp-issuer-url and client-id. Log in again."
            )
        found = _call(user, f"{plain_url(issuer)}/.well-known/openid-configuration", deadline)
        endpoint = str(found.get("token_endpoint"))
        if not endpoint.startswith(("https://", f"{urlsplit(issuer).scheme}://")):
            raise ConfigError(
                f"The OIDC provider of the {user} names no https token_endpoint. Check its URL."
            )
        form = {"grant_type": "refresh_token", "refresh_token": self._refresh_token}
        headers = {"content-type": "application/x-www-form-urlencoded"}
        if secret := config.get("client-secret"):
            login = f"{quote_plus(client_id)}:{quote_plus(str(secret))}"
            headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        else:
            form["client_id"] = client_id
        reply = _call(user, endpoint, deadline, headers, urlencode(form).encode())
        if not isinstance(reply.get("id_token"), str):
            raise ConfigError(f"The OIDC provider of the {user} gave no id_token. Log in again.")
        self._id_token = reply["id_token"]
        if (rotated := reply.get("refresh_token")) and rotated != self._refresh_token:
            self._refresh_token = str(rotated)
            self._store(user)

    def _store(self, user: Entry) -> None:
        """The old refresh token is spent: unless the new one is saved, kubectl is logged out."""
        import yaml

        if user.path is None or not os.path.isfile(user.path):
            return
        path = os.path.realpath(user.path)
        try:
            with ExitStack() as cleanup:
                # kubectl's own lock against other writers.
                open(f"{user.path}.lock", "x").close()
                cleanup.callback(os.remove, f"{user.path}.lock")
                document = read_document(path)
                for item in document.get("users") or ():
                    if str(item.get("name")) == user.name:
                        tokens = {"id-token": self._id_token, "refresh-token": self._refresh_token}
                        _config(item.get("user") or {}).update(tokens)
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(dir=os.path.dirname(path)))
                with open(draft := os.path.join(folder, "config"), "w", encoding="utf-8") as file:
                    yaml.safe_dump(document, file, sort_keys=False)
                os.chmod(draft, os.stat(path).st_mode & 0o777)
                os.replace(draft, path)
        except (OSError, ConfigError) as error:
            log.warning(
                "The new OIDC refresh token was not saved, so other programs must log in again",
                kubeconfig=path,
                error=str(error),
            )


def _call(
    user: Entry,
    url: str,
    deadline: Deadline,
    headers: dict[str, str] | None = None,
    body: bytes | None = None,
) -> dict[str, Any]:
    from kubernetes.client import Configuration

    config, configuration = _config(user.value), Configuration()
    configuration.host = url
    set_proxy(configuration, None)
    if data := config.get("idp-certificate-authority-data"):
        authority = PemFile(_decoded(data))
        configuration.ssl_ca_cert = authority.path
    elif path := config.get("idp-certificate-authority"):
        configuration.ssl_ca_cert = user.resolve(str(path))
    route, parts = Route(configuration), urlsplit(url)
    target = route.prefix + "/" * parts.path.endswith("/") + (f"?{parts.query}" if parts.query else "")
    headers = {
        **route.headers,
        "accept": "application/json",
        "user-agent": "kube-informer",
        **(headers or {}),
    }
    if body:
        headers["content-length"] = str(len(body))
    try:
        with ExitStack() as held:
            sock = held.enter_context(closing(route.connect(deadline)))
            if deadline.cancel is not None:
                held.enter_context(deadline.cancel.on_cancel(lambda: shut_down(sock)))
            exchange = Exchange(sock, deadline)
            held.callback(exchange.finish)
            exchange.begin(encode_head("POST" if body else "GET", target or "/", headers.items()), body)
            text = exchange.read(_MAX_REPLY_BYTES)
    except FAILURES as error:
        deadline.left()
        message = str(explain(error, f"Renewing the OIDC token of the {user}", route.url))
    else:
        with suppress(ValueError, RecursionError):
            if exchange.status == 200 and isinstance(reply := json.loads(text), dict):
                return reply
        message = (
            f"{route.url} did not renew the OIDC token of the {user} (HTTP {exchange.status}). Log in again."
        )
    raise ConfigError(message)


def _decoded(data: object) -> str:
    with suppress(ValueError):
        return base64.b64decode(str(data)).decode()
    raise ConfigError(
        "The kubeconfig's idp-certificate-authority-data is not base64 of PEM. Encode it again."
    )
