"""Many Replicas, the very class that production runs, on one thread and the injected clock.

Replicas sync in the order in which they are due. One may stall on either side of any request,
and the others go on meanwhile, so that what it has just read is stale by the time it acts on it.
"""

import heapq
import itertools
import logging
import math
import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from informer._leaderelection import lease
from informer._leaderelection.replica import Replica
from informer._leaderelection.shard_leases import ShardsConfig
from informer._runtime import clock
from tests.leaderelection.simulated_server import LeaseServer, Link

_DEEPEST = 6  # stalls within stalls


class Unsafe(BaseException):
    """Not an Exception, which a replica would take for a failed request."""


class Node:
    """One simulated process."""

    def __init__(self, world, identity, count, by, timings):
        self.world, self.identity, self.layout = world, identity, (count, by)
        self.link = Link(world.server, lambda: world.linger(self))
        self.due, self.paused_until, self.in_sync, self.is_alive = math.inf, 0.0, False, True
        self.work = []  # the shard and the Term of each piece of work that is running
        self.pending_deletes = set()  # the same in each shard
        config = ShardsConfig(
            SimpleNamespace(transport=self.link), "ns", "app", identity, *timings, count, by
        )
        self.replica = Replica(
            config,
            self._run_all,
            self.wake,
            lambda: world.note_terms(self),
            lambda shard: set(self.pending_deletes),
        )
        self.link.deliver = self.replica.view.on_event
        world.server.watchers.append(self.link.on_event)
        self.wake()

    def _run_all(self, jobs):
        for job in self.world.random.sample(jobs, len(jobs)):
            job()

    @property
    def held(self):
        return (
            {shard for shard, term in self.replica.terms.items() if term.active} if self.is_alive else set()
        )

    def wake(self, at=None):
        at = max(
            self.world.time + self.world.random.uniform(0, 0.02) if at is None else at, self.paused_until
        )
        if at < self.due:
            self.due = at
            self.world.schedule(at, lambda: self._sync(at))

    def _sync(self, at):
        if at != self.due or self.in_sync or not self.is_alive:
            return
        self.due = math.inf
        if self.world.time < self.paused_until:
            self.wake()
            return
        self.in_sync = True
        due = self.replica.sync()
        self.in_sync = False
        was_woken, self.due = self.due < math.inf, math.inf
        if self.replica.has_stopped:
            self.crash()
        else:
            self.wake(None if was_woken else max(due, self.world.time + 0.001))

    def begin_work(self, shard, seconds):
        term = self.replica.terms.get(shard)
        if term is None or self.world.time < self.paused_until:
            return
        call = SimpleNamespace(began=self.world.time, finished=False)

        def finish():
            call.finished = True
            self.work.remove((shard, term))
            term.leave()

        if term.begin_call(call):
            self.work.append((shard, term))
            self.world.schedule(self.world.time + seconds, finish)

    def stop(self):
        self.replica.begin_stop(self.world.time + 30)

    def crash(self):
        if self.is_alive:
            self.is_alive, self.link.cut_until = False, math.inf
            self.world.server.watchers.remove(self.link.on_event)
            self.world.nodes.remove(self)


class World(ExitStack):
    def __init__(self, seed, count=16):
        super().__init__()
        self.random = random.Random(seed)
        self.time, self.layout = 1000.0, (count, "key")
        self.timings = 15, 10, 2
        self.server, self.nodes = LeaseServer(), []
        self.server.watchers.append(self._note_lease)
        self._holders = {}
        self.stall_chance = 0.0
        self.on_linger = lambda node: None
        self.gains = Counter()  # how many Terms each shard has had
        self.terms = {}  # for each shard, the node and the Term that began last
        self._agenda, self._order, self._depth = [], itertools.count(), 0

    def __enter__(self):
        self.enter_context(clock.replaced_by(self))
        self.enter_context(mock.patch.object(lease, "_micro_time", self._micro_time))
        self.enter_context(mock.patch.object(lease, "_fetch", Link.fetch))
        logging.disable(logging.WARNING)
        self.callback(logging.disable, logging.NOTSET)
        return self

    def now(self):
        return self.time

    def alarm(self, moment, ring):
        raise Unsafe("a replica must not wait")

    def _micro_time(self):
        self.time += 1e-6
        hours, minutes, seconds = int(self.time // 3600), int(self.time // 60 % 60), self.time % 60
        return f"2030-01-01T{hours:02}:{minutes:02}:{min(seconds, 59.999999):09.6f}Z"

    def join(self, identity=None, timings=None):
        node = Node(self, identity or f"replica-{next(self._order)}", *self.layout, timings or self.timings)
        self.nodes.append(node)
        return node

    def schedule(self, at, action):
        heapq.heappush(self._agenda, (at, next(self._order), action))

    def run(self, seconds):
        end = self.time + seconds
        while self._agenda and self._agenda[0][0] <= end:
            at, _, action = heapq.heappop(self._agenda)
            self.time = max(self.time, at)
            action()
        self.time = max(self.time, end)

    def linger(self, node):
        self.on_linger(node)
        if self._depth < _DEEPEST and self.random.random() < self.stall_chance:
            self._depth += 1
            self.run(self.random.choice([0.05, 0.05, 0.3, 1, 3, 12, 20]))
            self._depth -= 1

    def note_terms(self, node):
        """Only the beginning of a Term can break a rule, as one that is over never becomes active again."""
        for shard, term in node.replica.terms.items():
            other, before = self.terms.get(shard, (None, None))
            if term is before or not term.active:
                continue
            if before is not None and before.active:
                raise Unsafe(f"shard {shard} is active in both {other.identity} and {node.identity}")
            for other, before in self.terms.values():
                if other.layout != node.layout and before.active:
                    raise Unsafe(f"the layouts {other.layout} and {node.layout} are both at work")
            self.terms[shard] = node, term
            self.gains[shard] += 1

    def _note_lease(self, lease, gone):
        name, holder = lease["metadata"]["name"], lease["spec"]["holderIdentity"]
        before, self._holders[name] = self._holders.get(name), holder
        for node in self.nodes if not holder else ():
            if node.identity == before and any(name == f"app-shard-{shard}" for shard, _ in node.work):
                raise Unsafe(f"{before} released {name} while its work was running")

    def shares(self):
        return sorted(len(node.held) for node in self.nodes)

    def is_even(self):
        shares = self.shares()
        return sum(shares) == self.layout[0] and shares[-1] - shares[0] <= 1

    def moves_in(self, seconds):
        before = self.gains.total()
        self.run(seconds)
        return self.gains.total() - before


def strike(world, most):
    """One fault or change, chosen by the seed."""
    choose, now = world.random, world.time
    node = choose.choice(world.nodes) if world.nodes else world.join()
    seconds = choose.choice([1, 4, 9, 14, 17, 40])
    match choose.choice(
        ["join"] * 4
        + ["stop", "crash", "restart", "cut", "outage", "pause", "silence", "lose", "work", "roll"]
    ):
        case "join" if len(world.nodes) < most:
            world.join(timings=choose.choice([None, None, (6, 4, 1), (30, 25, 2)]))
        case "stop":
            node.stop()
        case "crash":
            node.crash()
        case "restart":
            node.crash()
            world.join(node.identity)
        case "cut":
            node.link.cut_until = now + seconds
        case "outage":
            for each in world.nodes:
                each.link.cut_until = now + seconds * choose.uniform(0.5, 1)
        case "pause":
            node.paused_until = now + seconds
        case "silence":
            node.link.silent_until = now + 3 * seconds
        case "lose":
            node.link.replies_lost_until = now + seconds
        case "work":
            for shard in node.held:
                node.begin_work(shard, choose.uniform(0, seconds))
        case "roll":
            old = list(world.nodes)
            world.layout = (
                choose.choice([world.layout[0], max(world.layout[0] - 1, 1)]),
                choose.choice(["key", "namespace"]),
            )
            for each in old:
                world.join()
                world.schedule(
                    now + choose.uniform(0, seconds), choose.choice([each.stop, each.stop, each.crash])
                )


def run_chaos(seed, *, replicas, count, strikes, stall_chance=0.002, retry_period=2):
    with World(seed, count) as world:
        world.timings = 15, 10, retry_period
        for _ in range(replicas):
            world.join()
        world.stall_chance = stall_chance
        for _ in range(strikes):
            world.run(world.random.choice([0.1, 1, 3, 8]))
            strike(world, most=max(replicas, 6))
        world.stall_chance = 0
        world.run(20)
        for node in world.nodes:
            node.link.silent_until = 0
        for _ in range(40):
            if not world.nodes:
                world.join()
            if world.is_even() and not world.moves_in(20) and world.is_even():
                return
            world.run(10)
        raise AssertionError(f"seed {seed} did not settle: {world.shares()}")
