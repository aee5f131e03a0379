"""Failures that a test has ordered, and the log in which it sees what was asked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from informer.testing._fake.messages import ApiRequest
from informer.testing._fake.status import Failure


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One request that the fake answered. It holds no body and no header."""

    method: str
    path: str
    query: Mapping[str, str]
    verb: str
    resource: str | None
    status: int


@dataclass
class Fault:
    """An order to fail the next `times` matching requests. None matches any."""

    status: int
    times: int
    method: str | None
    resource: str | None
    watch: bool | None
    retry_after: int | None
    reason: str | None

    def matches(self, request: ApiRequest) -> bool:
        return (
            self.method in (None, request.method)
            and self.resource in (None, request.resource)
            and self.watch in (None, request.verb == "watch")
        )

    def failure(self) -> Failure:
        details = None if self.retry_after is None else {"retryAfterSeconds": self.retry_after}
        message = f"FakeCluster.fail_next ordered this {self.status}"
        return Failure(self.status, message, reason=self.reason, details=details)
