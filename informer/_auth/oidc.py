"""The kubeconfig's `oidc` auth-provider: an ID token, renewed with a refresh token.

The kubernetes package renews it only while loading, and skips TLS checks if no CA is named.
"""

from __future__ import annotations

import base64
import json
import math
import os
import re
import tempfile
import time
from contextlib import ExitStack, suppress
from typing import Any

from informer._auth.background import Background
from informer._auth.credentials import monotonic_expiry
from informer._auth.kubeconfig import Entry, read_document
from informer._auth.plugin import Issued
from informer._model.errors import ConfigError
from informer._runtime.deadline import Deadline
from informer._runtime.log import log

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
        self._renewal: Background[tuple[str, str]] | None = None
        # The kubernetes package may have renewed them in memory only.
        if _expiry(self._stored[0]) > _expiry(self._id_token):
            self._id_token, self._refresh_token = self._stored

    def issue(self, user: Entry, deadline: Deadline, *, refused: bool) -> Issued:
        if self._renewal is None or self._renewal.lost:
            self._renewal = self._begin_renewal(user, deadline, refused)
        if (renewal := self._renewal) is not None:
            renewal.wait(deadline)
            self._renewal = None
            self._id_token, self._refresh_token = renewal.result()
        return Issued(self._id_token, None, monotonic_expiry(_expiry(self._id_token)))

    def _begin_renewal(
        self, user: Entry, deadline: Deadline, refused: bool
    ) -> Background[tuple[str, str]] | None:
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
        return Background("login", lambda: _renew(user, refresh_token))


def _renew(user: Entry, refresh_token: str) -> tuple[str, str]:
    from informer._auth.oidc_provider import OidcProvider  # requests is slow to import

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
