"""Credentials, and the rule for when they are fetched again.

Keeper._lock is held while a source runs, so that one thread fetches for all. It guards the source and
every write to _current and _failure. Nobody blocks on it: they wait for _released, within their deadline.
"""

from __future__ import annotations

import math
import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import IntEnum

from informer._config.tls import PemFile, TlsFiles
from informer._model.errors import ConfigError
from informer._runtime import clock, fork
from informer._runtime.cancelling import CancelScope
from informer._runtime.waiting import Notifier

# Time enough for a person to log in with a browser.
PLUGIN_SECONDS = 300.0
# A little longer, so that a request hears why the plugin failed.
LOGIN_SECONDS = PLUGIN_SECONDS + 10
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
    """When to fetch again. Credentials that arrive expired, as with a wrong clock, are kept for 10 s."""
    lifetime = timestamp - time.time()
    return clock.now() + (lifetime if lifetime > 0 else 10)


def read_token(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            token = file.read().strip()
        if token:
            return token
        problem = "it is empty"
    except OSError as error:
        problem = str(error.strerror)
    except ValueError:
        problem = "it is not UTF-8 text"
    raise ConfigError(f"The token file {path} cannot be used: {problem}. Restore it, or log in again.")


def no_credentials(seconds: float) -> ConfigError:
    return ConfigError(
        f"No credentials came within {seconds:g} s. If the kubeconfig names a credential "
        "plugin, run it by hand: it may be waiting for you to log in."
    )


class Refused(IntEnum):
    """Whether the server has refused the credentials that were last given, and at which step."""

    NO = 0
    REQUEST = 1
    HANDSHAKE = 2


@dataclass(repr=False, eq=False)
class Credentials:
    """What a request presents and trusts. It holds until `expires`, or until one of `files` changes."""

    authorization: str | None = None
    ca_file: PemFile | None = None
    cert_file: PemFile | None = None
    key_file: PemFile | None = None
    expires: float = math.inf
    files: dict[str, Stamp] = field(default_factory=dict)

    def __post_init__(self) -> None:
        tls_files = TlsFiles(self.ca_file, self.cert_file, self.key_file)
        stamps = {path: stamp(path) for path in tls_files if path and isinstance(path, str)}
        self.files.update(stamps)
        self.tls = (tls_files, stamps)

    def hold(self) -> bool:
        return clock.now() < self.expires and all(stamp(p) == s for p, s in self.files.items())

    def same_as(self, other: Credentials) -> bool:
        return self.authorization == other.authorization and self.tls == other.tls


class CredentialSource(ABC):
    """Where credentials come from."""

    @abstractmethod
    def fetch(self, deadline: CancelScope, *, refused: Refused) -> Credentials:
        """The present credentials."""

    def at_hand(self) -> Credentials | None:
        """The present credentials, from a source that needs no lock and never waits."""
        return None

    def abandon(self) -> None:  # noqa: B027 - most have nothing to end
        """End a fetch that has outlasted its request."""


class Keeper:
    """Holds the current credentials for all threads."""

    def __init__(self, source: CredentialSource) -> None:
        self._source = source
        self._lock = fork.lock()
        self._released = Notifier()
        self._waiting: set[CancelScope] = set()  # one for each request in _fetch; each use is one atomic step
        self._current: Credentials | None = None
        self._failure = ("", -math.inf)
        self._no_renewal_before = -math.inf
        fork.register(self)

    def after_fork(self) -> None:
        self._released, self._waiting = Notifier(), set()

    def at_hand(self) -> Credentials | None:
        """The current credentials, if that reads no file and runs no plugin or code of the user's."""
        current = self._current
        return current if current is not None and current.hold() else self._source.at_hand()

    def current(self, deadline: CancelScope) -> Credentials:
        current = self._current
        if current is not None and current.hold():
            return current
        return self._fetch(deadline, None, Refused.NO)

    def renew(self, refused: Credentials, how: Refused, deadline: CancelScope) -> Credentials:
        """The credentials to try after a refusal. They may be the same."""
        return self._fetch(deadline, refused, how)

    def hold_off(self) -> None:
        """Renewing did not help, so pause before it is tried again."""
        now = clock.now()
        if now >= self._no_renewal_before:
            self._no_renewal_before = now + _PAUSE

    def abandon(self) -> None:
        """End a running plugin, unless a request is waiting for it."""
        if not self._waiting and self._try_lock():
            try:
                self._source.abandon()
            finally:
                self._unlock()

    def _try_lock(self) -> bool:
        return self._lock.acquire(blocking=False)

    def _unlock(self) -> None:
        self._lock.release()
        self._released.notify()

    def _fetch(self, deadline: CancelScope, refused: Credentials | None, how: Refused) -> Credentials:
        self._waiting.add(deadline)
        try:
            if not self._try_lock():
                deadline.wait_for(self._try_lock, self._released)
            try:
                return self._fetch_locked(deadline, refused, how)
            finally:
                self._unlock()
        except TimeoutError:
            pass  # A plugin runs on for the next request, or short requests would never see it finish.
        except ConfigError:
            raise
        except BaseException:  # a cancel, or Ctrl-C
            self._waiting.discard(deadline)
            self.abandon()
            raise
        finally:
            self._waiting.discard(deadline)
        raise no_credentials(deadline.seconds)

    def _fetch_locked(self, deadline: CancelScope, refused: Credentials | None, how: Refused) -> Credentials:
        current, now = self._current, clock.now()
        # If the refused credentials are no longer the current ones, another thread has renewed them.
        if not (current and refused and current.same_as(refused) and now >= self._no_renewal_before):
            how = Refused.NO
        if current is not None and not how and current.hold():
            return current
        message, until = self._failure
        if now < until:
            raise ConfigError(message)
        try:
            self._current = self._source.fetch(deadline, refused=how)
            return self._current
        except ConfigError as error:
            message = str(error)
        self._failure = (message, clock.after(_PAUSE))
        raise ConfigError(message)
