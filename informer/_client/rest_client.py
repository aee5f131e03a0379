"""RestClient: what stands behind a Client, and lasts from one call to the next."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from informer._auth.login import Login
from informer._client.api_call import ApiCall
from informer._client.api_call import WriteObserver as WriteObserver
from informer._client.api_call import on_any_write as on_any_write
from informer._client.discovery import Discovery
from informer._http.channel import BlockingChannel, Channel
from informer._http.inline import run_inline
from informer._http.request import JSON
from informer._http.transport import Transport
from informer._model import checks
from informer._model.rawjson import Members
from informer._model.resource import Resource
from informer._model.write import Write
from informer._runtime.cancellation import Cancellation


@dataclass(frozen=True, eq=False, repr=False)
class RestClient:
    login: Login
    transport: Transport
    discovery: Discovery
    cancel: Cancellation | None = None
    observer: WriteObserver | None = None

    @classmethod
    def of(cls, login: Login) -> Self:
        transport = Transport(login)
        return cls(login, transport, Discovery(transport))

    def call(
        self,
        way: type[Channel],
        timeout: float | None = None,
        dry_run: bool = False,
        namespace: str | None = None,
    ) -> ApiCall:
        """Begin one call, whose `timeout` counts from now."""
        timeout = checks.optional_seconds("timeout", timeout)
        if self.observer is not None and (left := self.observer.time_left()) is not None:
            timeout = min(timeout or left, left)
        channel = way(self.transport, self.cancel, timeout)
        observer = None if dry_run else self.observer
        return ApiCall(channel, self.discovery, namespace or self.login.namespace, observer, dry_run)

    def send(
        self, method: str, resource: Resource, path: str, body: object = None, content_type: str = JSON
    ) -> Members:
        return run_inline(self.call(BlockingChannel).send(method, resource, path, body, content_type))

    def wrote(self, write: Write) -> None:
        # Not through `call`: a write that has happened is noted even if the time for calls is over.
        channel = BlockingChannel(self.transport)
        ApiCall(channel, self.discovery, self.login.namespace, self.observer).wrote(write)
