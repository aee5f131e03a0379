"""Credentials, and the cache that decides when they are fetched again.

1. Before each request, `CredentialCache.cached()` gives the last credentials if they are still current.
2. If they are not, or the server has refused them, the cache asks its CredentialSource on a `login` thread.
   All the requests that need credentials at that time share the one fetch.
3. A fetch goes on if its requests time out. Stopping an informer or closing a Client cancels the fetch,
   unless another request is waiting for it.

There is no lock. Fetches run one at a time, and only a fetch uses the source or writes _current and _failure.
"""

from __future__ import annotations

import math
import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from informer._config.tls import InlineFile, PemFile, TlsFiles
from informer._model.errors import ConfigError
from informer._runtime import clock
from informer._runtime.cancelling import CancelScope
from informer._runtime.single_flight import SingleFlight

# How long a credential plugin may run. It is enough for a person to log in with a browser.
PLUGIN_SECONDS = 300.0
# How long a request waits for credentials. This is longer than a credential plugin may run, so that the
# plugin's own error is raised.
LOGIN_SECONDS = PLUGIN_SECONDS + 10
# No fetch of credentials begins for this long after a fetch has failed, or after the server has refused the
# new credentials too. Otherwise every request would run the credential plugin again.
_PAUSE_SECONDS = 1.0

FileStamp = tuple[int, int, int] | None


def file_stamp(path: str) -> FileStamp:
    """A value that changes when the file does. Get it before reading the file, or a change can be missed."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def monotonic_expiry(timestamp: float) -> float:
    """Convert the Unix time at which credentials expire to a moment on the library's clock.

    Credentials that have expired already are kept for 10 s, because this machine's clock may be wrong.
    """
    lifetime = timestamp - time.time()
    return clock.now() + (lifetime if lifetime > 0 else 10)


def read_token(path: str, fallback: str = "") -> str:
    """Read a token file. If the file is unusable, return `fallback`, or raise if there is no fallback.

    Callers pass the last token as the fallback, because a file is empty for a moment while it is rewritten.
    """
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
    if fallback:
        return fallback
    raise ConfigError(f"The token file {path} cannot be used: {problem}. Restore it, or log in again.")


class Issued(NamedTuple):
    """A token, or a client certificate with its key, and the moment on the clock at which it expires."""

    token: str | None = None
    pem: InlineFile | None = None
    expires: float = math.inf

    def __repr__(self) -> str:
        return "<Issued>"


@dataclass(repr=False, eq=False)
class Credentials:
    """The Authorization header and the TLS files for a request.

    They are current until `expires`, or until a TLS file or a file in `stamps` changes.
    """

    authorization: str | None = None
    ca_file: PemFile | None = None
    cert_file: PemFile | None = None
    key_file: PemFile | None = None
    expires: float = math.inf
    stamps: dict[str, FileStamp] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tls_files = TlsFiles(self.ca_file, self.cert_file, self.key_file)
        tls_stamps = {path: file_stamp(path) for path in self.tls_files if path and isinstance(path, str)}
        self.stamps.update(tls_stamps)
        # Credentials with an equal `tls_key` can use the same TLS context and the same connections.
        self.tls_key = (self.tls_files, tuple(tls_stamps.values()))

    def is_current(self) -> bool:
        return clock.now() < self.expires and all(file_stamp(p) == s for p, s in self.stamps.items())

    def same_as(self, other: Credentials) -> bool:
        return self.authorization == other.authorization and self.tls_key == other.tls_key


class CredentialSource(ABC):
    """Where credentials come from. A CredentialCache never calls `fetch` from two threads at once."""

    @abstractmethod
    def fetch(self, scope: CancelScope, *, refused: bool) -> Credentials:
        """Get credentials, blocking if need be. `refused` says that the server has refused the last ones."""

    def fetch_without_blocking(self) -> Credentials | None:
        """Get credentials on an event loop. A source that might block returns None, and `fetch` is used."""
        return None


class CredentialCache:
    """Keeps the current credentials of one login, for all threads and event loops."""

    def __init__(self, source: CredentialSource) -> None:
        self._source = source
        self._fetches: SingleFlight[Credentials] = SingleFlight("login", max_threads=1)
        self._current: Credentials | None = None
        # The message of the last failed fetch, and the time until which it is raised without a new fetch.
        self._failure = ("", -math.inf)
        self._no_renewal_before = -math.inf

    def cached(self) -> Credentials | None:
        """The current credentials, or None if getting them means reading a file or running other code."""
        current = self._current
        if current is not None and current.is_current():
            return current
        return self._source.fetch_without_blocking()

    async def fetch(self, scope: CancelScope, refused: Credentials | None = None) -> Credentials:
        """Wait for credentials, within the time limit of `scope`.

        Pass as `refused` the credentials that the server has just refused. The result may be the same ones.
        """
        key = refused and (refused.authorization, refused.tls_key)
        try:
            async with scope.enforced():
                return await self._fetches.run(key, partial(self._fetch_from_source, refused))
        except TimeoutError:
            pass  # The error is raised below, so that it has no chained exception.
        finally:
            if scope.cancelled:  # Only a cancel of `scope` ends a credential plugin. A timeout does not.
                self.cancel_unwanted_fetch()
        raise _no_credentials(scope.seconds)

    def get_blocking(self) -> Credentials:
        """The current credentials. If they have to be fetched, the calling thread waits for that."""
        try:
            return self.cached() or self._fetches.run_blocking(
                None, partial(self._fetch_from_source, None), CancelScope(LOGIN_SECONDS)
            )
        except TimeoutError:
            raise _no_credentials(LOGIN_SECONDS) from None
        except KeyboardInterrupt:
            self.cancel_unwanted_fetch()
            raise

    def pause_renewals(self) -> None:
        """For the next second, do not fetch new credentials just because the server refuses the current ones.

        Call this when the server has refused a request even after a try to renew the credentials.
        """
        now = clock.now()
        if now >= self._no_renewal_before:
            self._no_renewal_before = now + _PAUSE_SECONDS

    def cancel_unwanted_fetch(self) -> None:
        """End a running credential plugin, unless a request is waiting for credentials."""
        self._fetches.cancel_if_unwanted()

    def _fetch_from_source(self, refused: Credentials | None, scope: CancelScope) -> Credentials:
        scope.check()
        current, now = self._current, clock.now()
        # If the refused credentials are no longer the current ones, an earlier fetch has replaced them.
        must_renew = bool(current and refused and current.same_as(refused) and now >= self._no_renewal_before)
        if current is not None and not must_renew and current.is_current():
            return current
        message, until = self._failure
        if now >= until:
            try:
                self._current = self._source.fetch(scope, refused=must_renew)
                return self._current
            except ConfigError as error:
                message = str(error)
            self._failure = (message, clock.after(_PAUSE_SECONDS))
        raise ConfigError(message)


def _no_credentials(seconds: float) -> ConfigError:
    return ConfigError(
        f"No credentials came within {seconds:g} s, so the request timed out. If the kubeconfig names a "
        "credential plugin, run it by hand: it may be waiting for you to log in."
    )
