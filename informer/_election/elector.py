"""LeaderElector: leadership from a Lease."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from informer._client.client import ApiClient, Client, as_client
from informer._election.campaign import ElectionConfig
from informer._election.candidate import Candidate
from informer._election.config import TIME_TO_RELEASE, check_candidacy
from informer._model import checks
from informer._model.names import check_namespace
from informer._runtime.fronts import inner, overridable
from informer._runtime.stopping import STOP_TIMEOUT, Stoppable, join, may_block
from informer._runtime.term import Term


class LeaderElector(Stoppable):
    """Stands for a `coordination.k8s.io` Lease, which client-go candidates can share. `with` starts it.

    The leader renews every `retry_period`, and steps down if it has not managed to for `renew_deadline`.
    Others take over once the Lease has not changed for `lease_duration`. After a loss it stands again.
    The two callbacks take no arguments and run on threads of their own.
    """

    _inner_: Candidate

    def __init__(
        self,
        name: str,
        *,
        namespace: str | None = None,
        identity: str | None = None,
        client: Client | ApiClient | None = None,
        lease_duration: float = 15,
        renew_deadline: float = 10,
        retry_period: float = 2,
        on_started_leading: Callable[[], object] | None = None,
        on_stopped_leading: Callable[[], object] | None = None,
    ) -> None:
        check_candidacy(name, identity, lease_duration, renew_deadline, retry_period)
        checks.plain_function("on_started_leading", on_started_leading)
        checks.plain_function("on_stopped_leading", on_stopped_leading)
        api = as_client(client)
        config = ElectionConfig(
            inner(api).sibling(for_leases=True),
            check_namespace(api.namespace if namespace is None else namespace),
            name,
            identity or "",
            lease_duration,
            renew_deadline,
            retry_period,
            on_started_leading,
            on_stopped_leading,
        )
        self._inner_ = Candidate(config)

    @property
    def identity(self) -> str:
        """What this candidate writes as the holder."""
        return self._inner_.config.identity

    @property
    def is_leader(self) -> bool:
        """A deadline on the monotonic clock: it turns false on time even while a request hangs."""
        return self.current() is not None

    @property
    def leader(self) -> str | None:
        """The identity of the leader as last seen, or None if there is none or it is not known."""
        campaign = self._inner_.campaign
        if self.is_leader:
            return self.identity
        return None if campaign is None or campaign.lease.ours else campaign.lease.holder

    @overridable
    def last_error(self) -> Exception | None:
        """Why its last try to read, take or renew the Lease failed. None if that worked."""
        return self._inner_.last_error()

    def current(self) -> Term | None:
        """The Term that this process leads in, or None."""
        return self._inner_.current()

    def subscribe(self, callback: Callable[[Term | None], None], /) -> Callable[[], None]:
        """Call `callback(term or None)` after each change, and return what unsubscribes.

        An elector's subscribers run one at a time, on a thread that does not renew the Lease.
        """
        checks.plain_function("callback", callback)
        return self._inner_.subscribe(callback)

    def start(self) -> None:
        """Stand for election, in the background. After `stop()` it can be started again."""
        self._inner_.start()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more leader-only work, renew while what runs finishes, and then release the Lease.

        If the work outlasts `timeout`, the Lease is left to expire.
        """
        checks.optional_seconds("timeout", timeout, zero=True)
        self._inner_.begin_stop(timeout)
        if may_block():
            join(self._inner_, None if timeout is None else timeout + TIME_TO_RELEASE)

    def wait_until_leader(self, timeout: float | None = None) -> bool:
        """True once leading; False if the time runs out or the elector stops."""
        self._inner_.win(timeout).block()
        return self.is_leader

    async def wait_until_leader_async(self, timeout: float | None = None) -> bool:
        await self._inner_.win(timeout).suspend()
        return self.is_leader

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return repr(self._inner_)
