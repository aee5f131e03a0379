"""Shards: the public class, and the threads and watches that run the shard protocol of replica.py."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal

from informer._client import rights
from informer._client.client import ApiClient, Client
from informer._leaderelection import shard_leases
from informer._leaderelection.candidate import Campaign, Candidate, LeaseHolder
from informer._leaderelection.replica import Replica
from informer._leaderelection.shard_leases import ShardsConfig
from informer._model import validation
from informer._model.body import Body, as_object
from informer._model.errors import Forbidden
from informer._model.selectors import Selection
from informer._runtime.leadership import Sharding
from informer._runtime.log import log
from informer._runtime.runnable import STOP_TIMEOUT, may_block
from informer._runtime.term import ShardTerm, Term
from informer._runtime.threads import Executor, this_thread

# The requests for the shards' Leases are sent from this many threads. From one thread, 256 renewals could
# take longer than a Term lasts, if the server is distant or other threads keep the GIL busy.
_REQUEST_THREADS = 4


class ShardCampaign(Campaign):
    thread_name = "shards"

    def __init__(self, candidate: ShardCandidate) -> None:
        config = candidate.config
        super().__init__(config)
        self.replica = Replica(
            config, self._run_all, self._wakeup.wake, candidate.announce, candidate.deletes_pending_in
        )
        self.errors = self.replica.errors
        self.has_tried = False  # whether the replica has made its first attempt to get shards
        self._announce = candidate.announce
        self._has_warned_of_the_watch = False
        self._executor = Executor(
            f"shard Leases {config.name}", _REQUEST_THREADS, idle_seconds=3600, must_not_block=True
        )

    def terms(self) -> Mapping[int, ShardTerm]:
        return self.replica.terms

    def _open(self) -> None:
        self._resources.callback(self._executor.close)
        self._executor.start_threads()
        # The Lease that all replicas hold together needs a watch of its own, because it lacks the label that
        # the other Leases have.
        self._watch_main_lease(self.replica.view.on_event)
        labelled = Selection.of(self._config.namespace, shard_leases.group_selector(self._config.name), None)
        self._labelled_leases = self._watch(labelled, self.replica.view.on_event)

    def _run_protocol(self) -> None:
        while True:
            next_sync = self.replica.sync()
            if self.replica.has_stopped:
                return
            if not self.has_tried:
                self.has_tried = True
                self._announce()
            self._warn_if_the_watch_is_refused()
            self._wakeup.wait_until(next_sync)

    def _on_stop(self, stop_by: float) -> None:
        self.replica.begin_stop(stop_by)

    def _end_terms(self) -> None:
        self.has_tried = True
        self.replica.end_terms()

    def _release(self) -> None:
        if not self.replica.has_stopped:  # After an orderly stop, the replica has released its Leases.
            self.replica.finish_stop()

    def _run_all(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Run the jobs concurrently. If any job raises, the first error is raised once all have ended."""
        futures = [self._executor.submit_or_run(job) for job in jobs]
        for future in futures:
            future.wait().block()
        for future in futures:
            future.result()

    def _warn_if_the_watch_is_refused(self) -> None:
        if self._has_warned_of_the_watch or not self.replica.has_rights:
            return
        if isinstance(error := self._labelled_leases.status().last_error, Forbidden):
            self._has_warned_of_the_watch = True
            log.warning(
                "the shards' Leases cannot be watched, so they are polled and handovers are slow",
                lease=self._config.key,
                remedy=self.errors.remedy(error),
            )


class ShardCandidate(Candidate, Sharding):
    """The state behind Shards. As a Sharding, it tells handlers and controllers which shards are held."""

    public_name = "Shards"
    feature = rights.SHARDS
    not_running_message = "the shards of the Lease {} are not running"
    not_started_warning = (
        "something waits for Shards that have not been started, and can do no work until they are; "
        "use `with shards:` or shards.start(), or pass them to run()"
    )
    config: ShardsConfig
    campaign: ShardCampaign | None

    def __init__(self, config: ShardsConfig) -> None:
        Sharding.__init__(self, config.count)
        Candidate.__init__(self, config)

    def _new_campaign(self) -> ShardCampaign:
        return ShardCampaign(self)

    def terms(self) -> Mapping[int, ShardTerm]:
        campaign = self.campaign
        return {} if campaign is None else campaign.terms()

    def shard_of(self, key: str) -> int:
        return shard_leases.shard_of(key, self.config.count, self.config.by)

    def held(self) -> frozenset[int]:
        return frozenset(shard for shard, term in self.terms().items() if term.active)

    def members(self) -> list[str]:
        campaign = self.campaign
        return [] if campaign is None else list(campaign.replica.members)

    def is_starting(self) -> bool:
        campaign = self.campaign
        return campaign is not None and not campaign.has_tried

    def has_tried(self) -> bool:
        campaign = self.campaign
        return campaign is not None and campaign.has_tried

    def problem(self) -> str | None:
        """Why the Shards make this process unready, or None.

        Besides the reasons of any Candidate, they do so until the account's rights to the Leases are checked.
        """
        problem, campaign = super().problem(), self.campaign
        if problem is not None or campaign is None or campaign.replica.has_rights:
            return problem
        cause = "" if (error := campaign.errors.last) is None else f": {campaign.errors.with_remedy(error)}"
        return f"the rights to the Leases of {self.config.key} are not proved yet{cause}"

    def deletes_pending_in(self, shard: int) -> set[Hashable]:
        """The deletes in that shard which handlers and controllers have yet to handle.

        Each delete is paired with the function that reported it, so that it counts once for each handler.
        """
        return {(source, delete) for source in self.pending_deletes.copy() for delete in source(shard)}

    def announce(self) -> None:
        self._campaign_after_start()  # Wait until `self.campaign` is set, because listeners call `terms()`.
        self.changes.notify()


class Shards(LeaseHolder):
    """Spreads the keys over all replicas. Pass it as `leader=`, and start it like a `LeaderElector`.

    A key belongs to one of `count` shards, by a hash of the key. With `by="namespace"`, the namespace is
    hashed instead, or the name if the object is cluster-scoped. Each shard has a Lease, with the rules and
    timings of `LeaderElector`. The replicas' shares differ by at most one shard. If there are more replicas
    than shards, the spare replicas stand by.

    Replicas can work together only if their `count` and `by` agree. One extra Lease, whose name is the `name`
    argument, records the `count` and `by` in use. A replica with different values takes no shards until every
    replica with the recorded values has stopped. A `LeaderElector` of the same name competes for that Lease
    too, so it never works at the same time as the shards.

    A replica checks its rights with dry runs before it takes any shard. If it lacks only the right to watch
    Leases, it logs a warning and polls. If another live replica has the same `identity`, the newer replica
    takes no shards and is not ready.

    To move a shard, a replica asks for it, the holder releases it, and the replica then acquires its Lease.
    These rules apply:

    - A new replica asks for its share after two `retry_period`s. The others give it idle shards in preference
      to busy ones.
    - To hand over a busy shard, its holder pauses it: the holder starts no new reconciles or handler calls
      for that shard's keys, and waits up to 7 s for the running calls to end. If they do not end, the shard
      resumes in the same term, and is not paused again for 10 s. The holder does not begin a pause if a call
      has already been running for more than 7 s.
    - The holder puts off a handover for up to 60 s while that shard's delete deltas are still waiting to be
      handled. It does so because the next holder may never have cached those objects.
    - After a crash, a restarted replica waits before it asks for shards. The wait is twice as long as its
      previous run, but at most 8 times `lease_duration`. A replica in a crash loop therefore usually crashes
      again before it gets any shards. There is no delay if no other replica is working. A restart is
      recognised by the `identity` that you passed, or by the host name if you passed none.
    - A replica has two `retry_period`s to acquire a shard that was released for it. After that, the other
      replicas take the shard back. The replica asks again after about `lease_duration`, and then at growing
      intervals.

    A handler's deltas keep their order within a shard, but not between shards. `max_backlog` applies to each
    shard. The handover does not wait for `on_shard_lost`, so the next holder may already have started.
    Writes from `on_shard_lost` are never refused. `add_handler` raises TypeError for a handler that overrides
    `on_replay`, because resetting all state there would also lose the state of the other shards.
    """

    _candidate: ShardCandidate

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
        if isinstance(name, str) and len(name) > shard_leases.LONGEST_NAME:
            raise ValueError(
                f"the name has {len(name)} characters, which leaves no room for the suffixes of its Leases: "
                f"use at most {shard_leases.LONGEST_NAME}"
            )
        if validation.count("count", count) > shard_leases.MOST_SHARDS:
            raise ValueError(f"count must be at most {shard_leases.MOST_SHARDS}, not {count}")
        if by not in ("key", "namespace"):
            raise ValueError(f"by is 'key' or 'namespace', not {by!r}")
        timings = lease_duration, renew_deadline, retry_period
        config = ShardsConfig.from_arguments(name, namespace, identity, client, *timings, count=count, by=by)
        super().__init__(ShardCandidate(config))

    @property
    def held(self) -> frozenset[int]:
        """The shards that this replica holds. A shard drops out at its deadline, even if a request hangs."""
        return self._candidate.held()

    @property
    def members(self) -> list[str]:
        """The identities of the replicas that share the work, sorted.

        The list is empty while this replica cannot join, for example because its `count` differs from the
        others'.
        """
        return self._candidate.members()

    def shard_of(self, key_or_obj: str | Body) -> int:
        """The shard of a key such as "namespace/name", or of an object. It is the same in every replica."""
        return self._candidate.shard_of(_key_of(key_or_obj))

    def term_of(self, key_or_obj: str | Body) -> Term | None:
        """The Term in which this replica holds the shard of that key or object, or None."""
        term = self._candidate.terms().get(self._candidate.shard_of(_key_of(key_or_obj)))
        return term if term is not None and term.active else None

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more work, and hand over each shard as soon as the work that runs in it has finished.

        A shard whose work outlasts `timeout` is left to expire.
        """
        super().stop(timeout)
        if not may_block():
            this_thread.unawaited_stops.add(self._candidate)


def _key_of(key_or_obj: str | Body) -> str:
    if key := key_or_obj if isinstance(key_or_obj, str) else as_object(key_or_obj).key:
        return key
    raise ValueError("pass a key such as 'namespace/name', or an object that has a name")
