"""The few JSON requests that running a control plane takes.

They use neither the kubernetes package, which takes seconds to import, nor the client that is under test.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import urllib3

from informer._model.errors import Unreachable, api_error


class JsonEndpoint:
    def __init__(self, url: str, *, ca_file: Path | None = None, token: str | None = None) -> None:
        self.url = url
        self._ca_file = str(ca_file) if ca_file else None
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def _send(self, method: str, path: str, body: object, timeout: float) -> urllib3.BaseHTTPResponse:
        # A pool for each request, so that no connection is stale after a restart.
        with urllib3.PoolManager(ca_certs=self._ca_file) as pool:
            try:
                return pool.request(
                    method, self.url + path, json=body, headers=self._headers, retries=False, timeout=timeout
                )
            except urllib3.exceptions.HTTPError as error:
                raise Unreachable(f"{method} {self.url}{path} got no answer: {error}") from error

    def call(self, method: str, path: str, body: object = None, *, timeout: float = 60) -> Any:
        response = self._send(method, path, body, timeout)
        try:
            reply = response.json()
        except ValueError:
            raise Unreachable(f"{method} {self.url}{path} gave {response.status} and no JSON.") from None
        if response.status >= 400:
            message = f"{method} {path} failed ({response.status}): {reply.get('message')}"
            raise api_error(message, response.status, reply.get("reason", ""))
        return reply

    def status(self, path: str) -> int | None:
        """The HTTP status of a GET, or None if there is no answer yet."""
        try:
            return self._send("GET", path, None, timeout=2).status
        except Unreachable:
            return None
