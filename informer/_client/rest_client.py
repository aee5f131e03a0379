"""RestClient: what stands behind a Client, and lasts from one call to the next."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from informer._client.api_call import ApiCall
from informer._client.discovery import Discovery
from informer._config.login import Login
from informer._model import validation
from informer._model.body import Write
from informer._model.rawjson import Members
from informer._model.resource import Resource
from informer._runtime.cancelling import CancelScope
from informer._runtime.term import Fence, current_fence
from informer._transport.channel import BlockingChannel, Channel, run_inline
from informer._transport.request import JSON
from informer._transport.transport import Transport


@dataclass(frozen=True, eq=False, repr=False)
class RestClient:
    login: Login
    transport: Transport
    discovery: Discovery
    cancel: CancelScope | None = None
    fence: Fence | None = None  # a controller's client has one, which stands before the caller's own
    strict: bool = True
    field_manager: str | None = None

    @classmethod
    def of(cls, login: Login, strict: bool = True) -> Self:
        transport = Transport(login)
        return cls(login, transport, Discovery(transport), strict=strict)

    def sibling(self, *, for_leases: bool = False) -> Self:
        """For a factory or an elector, which must leave the connections of its given client alone."""
        return replace(self, transport=self.transport.sibling(for_leases=for_leases), fence=None)

    def call(
        self,
        way: type[Channel],
        timeout: float | None = None,
        dry_run: bool = False,
        namespace: str | None = None,
    ) -> ApiCall:
        """Begin one call, whose `timeout` counts from now."""
        timeout = validation.optional_seconds("timeout", timeout)
        fence = self.fence or current_fence.get()
        if fence is not None and (left := fence.time_left()) is not None:
            timeout = min(timeout or left, left)
        channel = way(self.transport, self.cancel, timeout)
        namespace = namespace or self.login.namespace
        return ApiCall(
            channel,
            self.discovery,
            namespace,
            None if dry_run else fence,
            dry_run,
            self.strict,
            self.field_manager,
        )

    def send(
        self, method: str, resource: Resource, path: str, body: object = None, content_type: str = JSON
    ) -> Members:
        return run_inline(self.call(BlockingChannel).send(method, resource, path, body, content_type))

    def wrote(self, write: Write) -> None:
        if (fence := self.fence or current_fence.get()) is not None:
            fence.wrote(self.transport.host, write)
