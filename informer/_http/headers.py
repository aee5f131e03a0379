"""The headers of a request, and the warnings among those of a reply. Nothing here opens a socket."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Iterable

from cachetools import LRUCache

from informer._auth.credentials import Credentials
from informer._auth.login import Login
from informer._http.route import Route
from informer._http.status import is_about_secrets
from informer._model.errors import ConfigError
from informer._model.text import printable
from informer._runtime import fork
from informer._runtime.log import log

_WARNING = re.compile(r'\d{3} \S+ "((?:[^"\\]|\\.)*)"')
_is_target = re.compile(r"[!-~]+").fullmatch
_is_header_name = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_find_control = re.compile(r"[\0-\x08\n-\x1f\x7f]").search


def check_head(method: str, target: str, headers: Iterable[tuple[str, str]]) -> None:
    if not method.isalpha() or not _is_target(target):
        raise ValueError(f"{method!r} {target!r} is not a method and a quoted path")
    for name, value in headers:
        if not _is_header_name(name) or (not value.isprintable() and _find_control(value)):
            raise ConfigError(
                f"The request header {name[:40]!r} holds a line break or another character that HTTP "
                "forbids. Correct the token or the header where it is configured."
            )


def request_headers(
    login: Login, route: Route, credentials: Credentials, own: dict[str, str]
) -> list[tuple[str, str]]:
    """A list, because Impersonate-Group may come more than once."""
    headers = {**route.headers, "user-agent": user_agent(), **login.extra_headers()}
    if credentials.authorization:
        headers["authorization"] = credentials.authorization
    headers.update(own)
    if not login.compression:
        headers["accept-encoding"] = "identity"
    for name, _ in login.impersonation:
        headers.pop(name.lower(), None)
    return [*headers.items(), *login.impersonation]


@functools.cache
def user_agent() -> str:
    from importlib import metadata

    try:
        return f"kube-informer/{metadata.version('kube-informer')}"
    except metadata.PackageNotFoundError:
        return "kube-informer/unknown"


class ServerWarnings:
    """Logs each of the server's warnings once. _lock guards _logged."""

    def __init__(self) -> None:
        self.after_fork()
        fork.tell(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._logged: LRUCache[str, bool] = LRUCache(1000)

    def report(self, header: bytes, context: str) -> None:
        for quoted in _WARNING.findall(header[:16384].decode("utf-8", "replace")):
            text = printable(re.sub(r"\\(.)", r"\1", quoted), 500)
            if is_about_secrets(context) and not text.startswith(("unknown field", "duplicate field")):
                text = "withheld, as it can quote Secret data"
            with self._lock:
                known = self._logged.get(text)
                self._logged[text] = True
            if not known:
                log.warning("The API server sent a warning", warning=text, request=context)
