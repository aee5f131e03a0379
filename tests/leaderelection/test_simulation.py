"""Safety and balance, on simulated replicas. INFORMER_SHARD_SEEDS=1000 makes it a long run."""

import itertools
import logging
import math
import os

import pytest

from informer._leaderelection.layout import Layout
from informer._leaderelection.lease import Lease
from informer._leaderelection.lease_view import LeaseView
from informer._leaderelection.shard import Shard
from tests.leaderelection.simulation import Unsafe, World, run_chaos

SEEDS = int(os.environ.get("INFORMER_SHARD_SEEDS", 8))


@pytest.fixture
def world():
    with World(seed=1) as world:
        yield world


def settled(world, replicas):
    nodes = [world.join() for _ in range(replicas)]
    world.run(20)
    assert world.is_even()
    return nodes


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_shard_has_two_terms_and_shares_end_even_whatever_happens(seed):
    run_chaos(seed, replicas=2 + seed % 5, count=[1, 3, 12, 16][seed % 4], strikes=40)


def test_that_holds_for_twenty_replicas_and_64_shards():
    """`make chaos` runs this with 100 replicas and 256 shards."""
    run_chaos(0, replicas=20, count=64, strikes=8, stall_chance=0.00005, retry_period=4)


# Each of these is a race that one guard is there for.


def a_claim_comes_between_the_list_and_the_release(world):
    world.layout = 1, "key"
    leaving, staying = settled(world, 2)
    if staying.held:
        leaving, staying = staying, leaving
    world.layout = 2, "key"
    world.join()
    world.run(5)
    staying.paused_until = world.time + 0.5
    listed, relist = [], leaving.replica.view.relist
    leaving.replica.view.relist = lambda *arguments: (relist(*arguments), listed.append(True))

    def stall_after_the_list(node):
        if node is leaving and listed:
            listed.clear()
            world.run(0.6)
            staying.link.cut_until = math.inf

    staying.replica._layout.keep = lambda *arguments, **options: None  # its round is not due just then
    world.on_linger = stall_after_the_list
    leaving.stop()
    world.run(30)


def one_of_two_stops_while_another_layout_stands_by(world):
    leaving, staying = settled(world, 2)
    world.layout = 32, "key"
    world.join()
    world.run(5)
    staying.link.cut_until = math.inf
    leaving.stop()
    world.run(30)


def a_replica_reaches_its_shards_but_not_the_layout(world):
    (node,) = settled(world, 1)
    world.layout = 32, "key"
    world.join()
    node.replica._layout.keep = lambda *arguments, **options: None
    world.run(60)


def a_member_with_short_timings_renews_last(world):
    slow = world.join(timings=(30, 25, 2))
    quick = world.join(timings=(3, 2, 0.5))
    world.run(20)
    world.layout = 32, "key"
    world.join()
    world.run(5)
    slow.link.cut_until = math.inf
    world.run(1)
    quick.crash()
    world.run(60)


def a_read_shows_a_renewal_from_long_ago(world):
    node = world.join(timings=(15, 14, 2))
    other = world.join(timings=(15, 14, 2))
    world.run(20)
    world.layout = 32, "key"
    world.join()
    node.paused_until = world.time + 9
    world.run(4.5)
    other.crash()
    node.link.refuses = lambda method, name: (method, name) == ("PUT", "app")
    world.run(60)


def a_holder_is_cut_off(world):
    node, _ = settled(world, 2)
    node.link.cut_until = math.inf
    world.run(60)


def a_busy_replica_stops(world):
    node, _ = settled(world, 2)
    node.begin_work(min(node.held), 10)
    node.stop()
    world.run(60)


def without_own_write(patch):
    patch.setattr(Layout, "write", lambda self, cancel, working: self.lease.ours)


def without_the_list(patch):
    patch.setattr(LeaseView, "no_shard_is_held", lambda self, deadline: True)


def without_the_layouts_deadline(patch):
    patch.setattr(
        Layout, "held_until", property(lambda self: math.inf, lambda self, value: None), raising=False
    )


def with_a_duration_that_can_be_lowered(patch):
    write = Lease._write
    patch.setattr(
        Lease,
        "_write",
        lambda self, record, *rest: write(self, record | {"leaseDurationSeconds": self._duration}, *rest),
    )


def counting_from_the_read_that_shows_the_renewal(patch):
    read = Layout._read

    def hasty(self, cancel, working):
        self._last_seen = (
            self._last_seen[0],
            self._config.request_deadline() - self._config.renew_deadline / 3,
        )
        read(self, cancel, working)

    patch.setattr(Layout, "_read", hasty)


def with_an_early_expiry(patch):
    patch.setattr(Lease, "expires_at", property(lambda self: self._changed_at + 5))


def without_waiting_for_work(patch):
    patch.setattr(Shard, "is_idle", True)


RACES = {
    a_claim_comes_between_the_list_and_the_release: without_own_write,
    one_of_two_stops_while_another_layout_stands_by: without_the_list,
    a_replica_reaches_its_shards_but_not_the_layout: without_the_layouts_deadline,
    a_member_with_short_timings_renews_last: with_a_duration_that_can_be_lowered,
    a_read_shows_a_renewal_from_long_ago: counting_from_the_read_that_shows_the_renewal,
    a_holder_is_cut_off: with_an_early_expiry,
    a_busy_replica_stops: without_waiting_for_work,
}


@pytest.mark.parametrize("race", RACES)
def test_it_is_safe_when(race, world):
    race(world)


@pytest.mark.parametrize(("race", "take_out"), RACES.items())
def test_the_simulation_fails_when_a_guard_is_taken_out(race, take_out, world, monkeypatch):
    take_out(monkeypatch)

    with pytest.raises(Unsafe):
        race(world)


@pytest.mark.parametrize("take_out", [without_the_list, with_an_early_expiry, without_waiting_for_work])
def test_random_faults_find_a_missing_guard_too(take_out, monkeypatch):
    take_out(monkeypatch)

    with pytest.raises(Unsafe):
        for seed in range(200):
            run_chaos(seed, replicas=3, count=6, strikes=40)


# Balance


@pytest.mark.parametrize(("count", "replicas"), [(16, 3), (12, 3), (17, 4), (64, 7), (5, 4)])
def test_a_join_and_a_leave_move_one_share_and_no_more(count, replicas):
    with World(seed=count, count=count) as world:
        first, *_ = settled(world, replicas)

        newcomer = world.join()
        assert world.moves_in(20) == len(newcomer.held) == count // (replicas + 1)
        assert world.is_even()

        share = len(first.held)
        first.stop()
        assert world.moves_in(0.5) == share
        assert world.is_even()
        assert world.moves_in(60) == 0


def test_a_crashed_replicas_shards_are_taken_when_they_expire_and_its_lease_is_deleted_long_after(world):
    node, *_ = settled(world, 3)
    share = len(node.held)

    node.crash()

    assert world.moves_in(12.5) == 0
    assert world.moves_in(3) == share
    assert sum("member" in name for name in world.server.leases) == 3
    assert world.moves_in(400) == 0
    assert sum("member" in name for name in world.server.leases) == 2


def test_spare_replicas_hold_nothing_and_one_steps_in():
    with World(seed=1, count=2) as world:
        nodes = settled(world, 5)
        next(node for node in nodes if node.held).stop()

        assert world.moves_in(300) == 1
        assert world.shares() == [0, 0, 1, 1]


@pytest.mark.parametrize("identity", ["web-0", "web-0_{:012x}"], ids=["given", "made up"])
@pytest.mark.parametrize("life", [1, 7, 25, 60])
def test_a_replica_in_a_crash_loop_does_not_keep_the_rest_moving(world, life, identity):
    settled(world, 3)
    moves = []
    for restart in range(8):
        node = world.join(identity.format(restart))
        moves.append(world.moves_in(life))
        node.crash()
        moves[-1] += world.moves_in(20)

    assert sum(map(bool, moves)) <= 2, moves
    world.join(identity.format(99))
    world.run(150)
    assert world.shares() == [4, 4, 4, 4]


def test_a_member_that_renews_but_takes_nothing_starves_no_key_and_keeps_nothing_moving(world):
    settled(world, 2)
    idler = world.join()
    world.run(1)
    idler.link.refuses = lambda method, name: method != "GET" and "shard" in name
    world.run(15)
    assert world.shares() == [0, 8, 8]

    assert world.moves_in(200) == 0

    idler.link.refuses = lambda method, name: False
    world.run(300)
    assert world.shares() == [5, 5, 6]


def test_two_members_that_have_passed_each_other_over_still_reach_even_shares():
    with World(seed=1, count=8) as world:
        first, second, leaving = (world.join(identity) for identity in "abc")
        world.run(20)
        assert [len(each.held) for each in world.nodes] == [3, 3, 2]
        # The first member is late for a fourth shard. Then two others join, so it never asks for that again.
        first.paused_until = world.time + 7
        leaving.stop()
        world.run(8)
        world.join("d"), world.join("e")
        world.run(20)
        assert world.shares() == [2, 2, 2, 2]
        # The second member loses a shard, and is late to take it back.
        lost = f"app-shard-{min(second.held)}"
        second.link.refuses = lambda method, name: name == lost
        world.run(22)
        assert (len(first.held), len(second.held)) == (3, 1)

        second.link.refuses = lambda method, name: False

        world.run(60)
        assert world.shares() == [2, 2, 2, 2]


@pytest.mark.parametrize(("dry_runs_fail", "seconds"), [(True, 30), (False, 260)])
def test_a_member_that_was_long_unable_to_claim_gets_its_share_soon_after(world, dry_runs_fail, seconds):
    settled(world, 2)
    member = world.join()
    world.run(1)
    # The dry runs are made on shard 0, which the holders give up last.
    spared = () if dry_runs_fail else ("app-shard-0",)
    member.link.refuses = lambda method, name: method != "GET" and "shard" in name and name not in spared
    world.run(1100)
    assert world.shares() == [0, 8, 8]

    member.link.refuses = lambda method, name: False

    world.run(seconds)
    assert world.shares() == [5, 5, 6]


def test_slow_work_holds_up_the_handover_of_its_own_shard_only(world):
    node, other = settled(world, 2)
    busy = min(node.held)
    node.begin_work(busy, 25)

    node.stop()

    world.run(0.5)
    assert (node.held, len(other.held)) == ({busy}, 15)
    world.run(24)
    assert node.held == {busy}
    world.run(1)
    assert len(other.held) == 16


@pytest.mark.parametrize("part", ["app", "app-shard-", "app-member-", "all"])
def test_deleted_leases_are_made_again_and_nothing_moves(world, part):
    settled(world, 3)
    names = set(world.server.leases)

    for name in sorted(names):
        if part in (name, "all") or (part != "app" and name.startswith(part)):
            world.server.delete(name)

    assert world.moves_in(60) == 0
    assert world.is_even()
    assert set(world.server.leases) == names


def test_with_no_watch_it_still_balances(world):
    for _ in range(3):
        world.join().link.silent_until = math.inf
    world.run(30)
    assert world.shares() == [5, 5, 6]

    assert world.moves_in(300) == 0


def test_it_recovers_when_the_server_is_restored_from_a_backup(world):
    node, *_ = settled(world, 3)
    backup = dict(world.server.leases), world.server.version
    world.run(100)

    world.server.leases, world.server.version = backup
    world.run(40)
    assert world.is_even()

    world.join()
    node.stop()
    world.run(30)
    assert world.shares() == [5, 5, 6]


def test_a_second_replica_with_the_same_identity_takes_nothing_until_the_first_has_gone(world):
    first, _ = settled(world, 2)
    twin = world.join(first.identity)

    assert world.moves_in(60) == 0
    assert "has the identity" in twin.replica.errors.problem()
    assert first.replica.errors.last is None

    first.stop()
    world.run(20)
    assert (world.shares(), twin.replica.errors.problem()) == ([8, 8], None)


@pytest.mark.parametrize(("replicas", "count", "most"), [(3, 16, 13), (20, 64, 55)])
def test_idle_replicas_renew_each_lease_once_a_period_and_little_more(replicas, count, most):
    with World(seed=1, count=count) as world:
        settled(world, replicas)
        before = world.server.requests

        world.run(20)

        assert (world.server.requests - before) / 20 < most


def test_a_shard_whose_deletes_are_never_dealt_with_moves_after_a_minute_with_a_warning(world, caplog):
    (first,) = settled(world, 1)
    first.pending_deletes.add("a delete")
    world.join()

    world.run(55)
    assert world.shares() == [0, 16]

    logging.disable(logging.NOTSET)
    world.run(20)
    assert (world.shares(), caplog.text.count("a shard moves with deletes")) == ([8, 8], 8)


@pytest.mark.parametrize(("seconds", "moves"), [(3, True), (6.5, True), (9, False), (40, False)])
def test_shards_whose_calls_always_overlap_keep_working_and_move_unless_the_calls_are_long(seconds, moves):
    with World(seed=1, count=2) as world:
        (holder,) = settled(world, 1)
        starts = {0: [], 1: []}
        for tick in range(400):
            if tick == 100:
                newcomer = world.join()
            for node in world.nodes:
                for shard in node.held:
                    running = len(node.work)
                    node.begin_work(shard, seconds)
                    starts[shard] += [world.time] * (len(node.work) - running)
            world.run(0.5)

        assert (len(holder.held), len(newcomer.held)) == ((1, 1) if moves else (2, 0))
        for times in starts.values():
            assert max(later - earlier for earlier, later in itertools.pairwise([*times, world.time])) <= 10
            assert len(times) > 350
        world.run(seconds + 5)
        assert world.is_even()
