"""Keeps default logins away from the developer's own cluster while a test's cluster is the default one.

A default login is one whose cluster the program did not name. A module may have made it long before the test,
so each request asks here. There is no lock: _test_servers is replaced whole, and only by the test's thread.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from informer._auth.address import plain_url
from informer._model.errors import ConfigError

_test_servers: tuple[str, ...] = ()


@contextmanager
def confined_to(server: str) -> Iterator[None]:
    """Within the block, default logins reach only this server, and those of any blocks round it."""
    global _test_servers
    before, _test_servers = _test_servers, (*_test_servers, server)
    try:
        yield
    finally:
        _test_servers = before


def is_off_limits(server: str) -> bool:
    """Whether a default login must stay away from this server now."""
    allowed = _test_servers
    return bool(allowed) and plain_url(server) not in allowed


def refusal(server: str) -> ConfigError:
    return ConfigError(
        f"This client found {server} by default, but that is not the cluster of the running test, so it may "
        "not be used. Make the client or InformerFactory inside the test, after the fixture fake_cluster or "
        "real_cluster has begun, and not at import. To use another cluster on purpose, name it with "
        "Client.from_kubeconfig(path)"
    )
