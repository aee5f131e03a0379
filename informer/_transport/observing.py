"""What the library reports about its requests: a count for /metrics.

_lock guards _counts. No other lock is taken under it.
"""

from __future__ import annotations

from collections import Counter
from urllib.parse import urlsplit

from informer._runtime import fork

_lock = fork.lock()
_counts: Counter[tuple[str, str, str]] = Counter()


def host_of(server: str) -> str:
    """Return the host and port in a server's URL. A user name, a password and a path are left out."""
    return urlsplit(server).netloc.rpartition("@")[2]


def count_request(status: int, method: str, server: str) -> None:
    """Count one request. `status` is 0 if no reply came, and is then shown as client-go shows it."""
    labels = str(status or "<error>"), method, host_of(server)
    with _lock:
        _counts[labels] += 1


def request_counts() -> dict[tuple[str, str, str], int]:
    """How many requests this process has made, by status code, method and host."""
    with _lock:
        return dict(_counts)
