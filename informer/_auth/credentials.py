"""Credentials, and the rule for when they are fetched again.

Keeper._lock is held while a source runs, so that one thread fetches for all. It guards the source and
every write to _current and _failure. Waiting for it obeys the waiter's own deadline and cancel.
"""

from __future__ import annotations

import copy
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from informer._model.errors import ConfigError
from informer._runtime.deadline import Deadline

# After a failed or useless fetch, requests share its outcome for this long, and start no plugin each.
_PAUSE = 1.0

Stamp = tuple[int, int, int] | None


def stamp(path: str) -> Stamp:
    """Changes when the file does. Take it before reading, so that no change is missed."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def monotonic_expiry(timestamp: float) -> float:
    """When to fetch again. One that is born expired, by a wrong clock perhaps, still serves a while."""
    lifetime = timestamp - time.time()
    return time.monotonic() + (lifetime if lifetime > 0 else 10)


def read_token(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        if token := data.decode(encoding).strip():
            return token
        problem = "it is empty"
    except OSError as error:
        problem = str(error.strerror)
    except ValueError:
        problem = "it is not text"
    raise ConfigError(f"The token file {path} cannot be used: {problem}. Restore it, or log in again.")


@dataclass(repr=False, eq=False)
class Credentials:
    """What a request presents and trusts. It holds until `expires`, or until one of `files` changes."""

    authorization: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    expires: float = math.inf
    files: dict[str, Stamp] = field(default_factory=dict)
    owner: object = None  # A temporary file among the above lasts as long as this does.

    def __post_init__(self) -> None:
        paths = (self.ca_file, self.cert_file, self.key_file)
        stamps = {path: stamp(path) for path in paths if path}
        self.files.update(stamps)
        self.tls = (paths, stamps)

    def hold(self) -> bool:
        return time.monotonic() < self.expires and all(stamp(p) == s for p, s in self.files.items())

    def same_as(self, other: Credentials) -> bool:
        return self.authorization == other.authorization and self.tls == other.tls

    def applied_to(self, configuration: Any) -> Any:
        result = copy.copy(configuration)
        result.ssl_ca_cert, result.cert_file, result.key_file = self.tls[0]
        return result


class CredentialSource(ABC):
    """Where credentials come from."""

    @abstractmethod
    def fetch(self, deadline: Deadline, *, refused: bool) -> Credentials:
        """The present credentials. With `refused`, those last given got a 401."""

    def rest(self) -> None:  # noqa: B027 - most have nothing to give up
        """Give up a fetch that outlasted its request."""


class Keeper:
    def __init__(self, source: CredentialSource) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._current: Credentials | None = None
        self._failure = ("", -math.inf)
        self._no_renewal_before = -math.inf

    def current(self, deadline: Deadline) -> Credentials:
        current = self._current
        if current is not None and current.hold():
            return current
        return self._fetch(deadline, None)

    def renew(self, refused: Credentials, deadline: Deadline) -> Credentials:
        """The credentials to try after a 401. They may be the same."""
        return self._fetch(deadline, refused)

    def hold_off(self) -> None:
        """Renewing did not cure a 401."""
        now = time.monotonic()
        if now >= self._no_renewal_before:
            self._no_renewal_before = now + _PAUSE

    def rest(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._source.rest()
            finally:
                self._lock.release()

    def _fetch(self, deadline: Deadline, refused: Credentials | None) -> Credentials:
        try:
            locked = self._lock.acquire(blocking=False)
            while not locked:
                locked = self._lock.acquire(timeout=deadline.step())
            try:
                return self._fetch_locked(deadline, refused)
            finally:
                self._lock.release()
        except TimeoutError:
            pass
        raise ConfigError(
            f"No credentials came within {deadline.seconds:g} s. If the kubeconfig names a credential "
            "plugin, run it by hand: it may be waiting for you to log in."
        )

    def _fetch_locked(self, deadline: Deadline, refused: Credentials | None) -> Credentials:
        current, now = self._current, time.monotonic()
        renew = current is not None and refused is not None and current.same_as(refused)
        renew = renew and now >= self._no_renewal_before
        if current is not None and not renew and current.hold():
            return current
        message, until = self._failure
        if now < until:
            raise ConfigError(message)
        try:
            self._current = self._source.fetch(deadline, refused=renew)
            return self._current
        except ConfigError as error:
            message = str(error)
        self._failure = (message, time.monotonic() + _PAUSE)
        raise ConfigError(message)
