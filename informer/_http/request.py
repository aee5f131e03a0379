"""One request, and the errors in which it can end. Nothing here opens a socket."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlencode

from informer._auth.credentials import LOGIN_SECONDS, Credentials, Refused
from informer._http.failures import BadReply, blames_credentials, explain, refusal
from informer._http.route import Route
from informer._runtime.cancellation import Cancellation, Cancelled
from informer._runtime.deadline import Deadline

JSON = "application/json"
_SERVER_SECONDS = 60.0  # the API server's own limit for a request


class Setback(NamedTuple):
    error: Exception
    refused: Refused = Refused.NO  # whether the credentials are to blame


@dataclass(repr=False)
class Request:
    """`path` is already quoted.

    `whole` bounds the login and the server together. `server_timeout` begins once there are credentials, as
    a person may take minutes to log in. With neither, the server has a minute.
    """

    method: str
    path: str
    query: Mapping[str, str] | None = None
    body: bytes | None = None
    content_type: str = JSON
    accept: str = JSON
    gzip: bool = True
    cancel: Cancellation | None = None
    whole: Deadline | None = None
    server_timeout: float | None = None
    idle_timeout: float | None = None
    # Called once there are credentials and a connection. It may raise, to keep the request from being sent.
    before_send: Callable[[], object] | None = None
    warnings: bytes = b""  # the server's, for the caller to log: no log handler may run on the I/O thread

    def __str__(self) -> str:
        return f"{self.method} {self.path}"

    def target(self, route: Route) -> str:
        return route.prefix + self.path + (f"?{urlencode(self.query)}" if self.query else "")

    def headers(self) -> dict[str, str]:
        headers = {"accept": self.accept, "accept-encoding": "gzip" if self.gzip else "identity"}
        if self.body is not None:
            headers["content-type"] = self.content_type
        if self.body is not None or self.method in ("POST", "PUT", "PATCH"):
            headers["content-length"] = str(len(self.body or b""))
        return headers

    def login_deadline(self) -> Deadline:
        return self.whole or Deadline(LOGIN_SECONDS, self.cancel)

    def server_deadline(self) -> Deadline:
        if self.whole and self.whole.ends_within(self.server_timeout or math.inf):
            return self.whole
        return Deadline(self.server_timeout or _SERVER_SECONDS, self.cancel)

    def may_resend(self, error: Exception) -> bool:
        """After a kept-alive connection broke before any byte of a reply."""
        return self.method == "GET" and not isinstance(error, TimeoutError | BadReply)

    def broken(self, error: Exception, server: str, *, sent: bool, status: int = 0) -> Exception:
        """What to raise for a connection that failed. `status` is the reply's, if that had begun."""
        if self.cancel is not None and self.cancel.cancelled:
            return Cancelled()
        return explain(
            error, str(self), server, maybe_applied=sent and self.method != "GET", had_begun=status > 0
        )

    def refused(
        self, status: int, headers: Mapping[bytes, bytes], body: bytes, credentials: Credentials
    ) -> Setback:
        if self.cancel is not None and self.cancel.cancelled:
            return Setback(Cancelled())
        error = refusal(status, headers, body, str(self), credentials)
        return Setback(error, blames_credentials(error, credentials))
