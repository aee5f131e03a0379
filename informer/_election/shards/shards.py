"""Shards: the public front of a Sharder."""

from __future__ import annotations

from typing import Literal, Self

from informer._client.client import ApiClient, Client, as_client
from informer._election.config import TIME_TO_RELEASE, check_candidacy
from informer._election.shards import formats
from informer._election.shards.settings import ShardsConfig
from informer._election.shards.sharder import Sharder
from informer._model import checks
from informer._model.body import Body, as_object
from informer._model.names import check_namespace
from informer._runtime.fronts import inner
from informer._runtime.stopping import STOP_TIMEOUT, Stoppable, join, may_block, unawaited
from informer._runtime.term import Term


class Shards(Stoppable):
    """Spreads the keys over all replicas. Pass it as `leader=` in place of a LeaderElector. `with` starts it.

    A key belongs to one of `count` shards, by a hash of the key or, with `by="namespace"`, of its namespace.
    Each shard is a Lease, under the rules and timings of `LeaderElector`, and replicas hold even shares.
    """

    _inner_: Sharder

    def __init__(
        self,
        name: str,
        *,
        count: int = 16,
        by: Literal["key", "namespace"] = "key",
        namespace: str | None = None,
        identity: str | None = None,
        client: Client | ApiClient | None = None,
        lease_duration: float = 15,
        renew_deadline: float = 10,
        retry_period: float = 2,
    ) -> None:
        check_candidacy(name, identity, lease_duration, renew_deadline, retry_period)
        if len(name) > formats.LONGEST_NAME:
            raise ValueError(
                f"the name has {len(name)} characters, which leaves no room for the suffixes of its Leases: "
                f"use at most {formats.LONGEST_NAME}"
            )
        if checks.count("count", count) > formats.MOST_SHARDS:
            raise ValueError(f"count must be at most {formats.MOST_SHARDS}, not {count}")
        if by not in ("key", "namespace"):
            raise ValueError(f"by is 'key' or 'namespace', not {by!r}")
        api = as_client(client)
        config = ShardsConfig(
            inner(api).sibling(for_leases=True),
            check_namespace(api.namespace if namespace is None else namespace),
            name,
            identity or "",
            lease_duration,
            renew_deadline,
            retry_period,
            count,
            by,
        )
        self._inner_ = Sharder(config)

    @property
    def identity(self) -> str:
        """What this replica writes as the holder."""
        return self._inner_.config.identity

    @property
    def held(self) -> frozenset[int]:
        """The shards whose Terms are active here. It shrinks on time even while a request hangs."""
        return self._inner_.held()

    @property
    def members(self) -> list[str]:
        """The identities of the replicas that share the work, sorted. Empty while standing by."""
        return self._inner_.members()

    @property
    def last_error(self) -> Exception | None:
        """Why its last try to read, take or renew the Leases failed. None if that worked."""
        return self._inner_.last_error()

    def shard_of(self, key_or_obj: str | Body) -> int:
        """The shard of a key such as "namespace/name", or of an object. It is the same in every replica."""
        return self._inner_.shard_of(_key_of(key_or_obj))

    def term_of(self, key_or_obj: str | Body) -> Term | None:
        """The Term in which this replica holds the shard of that key or object, or None."""
        term = self._inner_.terms().get(self._inner_.shard_of(_key_of(key_or_obj)))
        return term if term is not None and term.active else None

    def start(self) -> None:
        """Join the other replicas, in the background. After `stop()` it can be started again."""
        self._inner_.start()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more work, and hand over each shard as soon as what runs in it has finished.

        A shard whose work outlasts `timeout` is left to expire.
        """
        checks.optional_seconds("timeout", timeout, zero=True)
        self._inner_.begin_stop(timeout)
        if may_block():
            join(self._inner_, None if timeout is None else timeout + TIME_TO_RELEASE)
        else:
            unawaited.parts.add(self._inner_)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return repr(self._inner_)


def _key_of(key_or_obj: str | Body) -> str:
    if key := key_or_obj if isinstance(key_or_obj, str) else as_object(key_or_obj).key:
        return key
    raise ValueError("pass a key such as 'namespace/name', or an object that has a name")
