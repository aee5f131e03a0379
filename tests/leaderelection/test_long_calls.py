"""A shard that is to move while a long call runs in it goes on working, and moves when it can."""

import asyncio
import contextlib
import itertools
import threading

import pytest

from informer import Controller, EventHandler, InformerFactory, Shards
from tests.support.objects import Gate, config_map
from tests.support.waiting import eventually

# The tests move the clock, and no jump may cost a term or a membership.
TIMINGS = {"lease_duration": 1500, "renew_deadline": 1000, "retry_period": 0.1}


class Scene(contextlib.ExitStack):
    """A holder of two shards, and a newcomer that is owed one of them."""

    def __init__(self, clock, client, namespace):
        super().__init__()
        self.clock, self.client, self.namespace = clock, client, namespace
        self.maps = self.enter_context(InformerFactory(client)).informer(
            "configmaps", namespace=namespace, label_selector="mine"
        )
        self.holder, self.newcomer = (
            Shards("app", count=2, namespace=namespace, client=client, **TIMINGS) for _ in range(2)
        )
        self.callback(self.newcomer.stop)
        self.enter_context(self.holder)
        eventually(lambda: self.holder.held == {0, 1})
        self.calls, self.gates = [], {}

    def __exit__(self, *exc_info):
        for gate in self.gates.values():
            gate.open()
        return super().__exit__(*exc_info)

    def create(self, prefix, shard):
        names = (f"{prefix}-{number}" for number in itertools.count())
        name = next(each for each in names if self.holder.shard_of(f"{self.namespace}/{each}") == shard)
        if prefix.startswith("slow"):
            self.gates[name] = Gate()
        return self.client.create(config_map(name, self.namespace, labels={"mine": "yes"}))

    def begin_long_call(self, shard, prefix="slow"):
        gate = self.gates[self.create(prefix, shard).name]
        gate.wait_until_reached()
        return gate

    def work(self, key):
        name = key.partition("/")[2]
        self.calls.append(name)
        if name in self.gates:
            self.gates[name]()

    def start_controller(self, style="threads"):
        work = self.work

        class Plain(Controller):
            def reconcile(self, key, obj):
                work(key)

        class Async(Controller):
            async def reconcile(self, key, obj):
                await asyncio.to_thread(work, key)

        if style == "threads":
            return self.enter_context(Plain(self.maps, leader=self.holder, workers=5))
        controller, finished = Async(self.maps, leader=self.holder, workers=5), threading.Event()

        async def main():
            async with controller:
                await asyncio.to_thread(finished.wait)

        thread = threading.Thread(target=asyncio.run, args=(main(),))
        thread.start()
        self.callback(thread.join)
        self.callback(finished.set)
        return controller

    def member_lease(self, shards):
        members = (each for each in self.client.list("leases", self.namespace) if "-member-" in each.name)
        return next((each for each in members if each.at("spec.holderIdentity") == shards.identity), None)

    def let_the_holder_decide(self):
        renewals = set()
        eventually(lambda: renewals.add(self.member_lease(self.holder).resource_version) or len(renewals) > 3)

    def join(self):
        self.newcomer.start()
        eventually(
            lambda: (it := self.member_lease(self.newcomer)) and it.annotations["kube-informer/asks"] != "0"
        )
        self.let_the_holder_decide()

    def pass_time(self, seconds):
        self.clock.advance(seconds)
        self.let_the_holder_decide()

    def expect_work_within_ten_seconds(self, prefix):
        """One new key in each shard. The real time of the wait counts towards the ten seconds."""
        objects = [self.create(prefix, shard) for shard in (0, 1)]
        self.maps.wait_for_write(objects[-1])
        self.clock.advance(7)
        eventually(lambda: all(each.name in self.calls for each in objects), timeout=3)

    def wait_for_the_move(self):
        eventually(lambda: (len(self.holder.held), len(self.newcomer.held)) == (1, 1))


@pytest.fixture
def scene(clock, real_cluster, namespace):
    with Scene(clock, real_cluster.client, namespace) as scene:
        yield scene


@pytest.mark.parametrize("style", ["threads", "asyncio"])
@pytest.mark.parametrize("first_to_end", [0, 1])
def test_other_keys_wait_ten_seconds_at_most_and_the_shard_whose_call_ends_first_moves(
    scene, style, first_to_end
):
    scene.start_controller(style)
    gates = [scene.begin_long_call(shard) for shard in (0, 1)]
    scene.join()

    scene.expect_work_within_ten_seconds("other")
    assert scene.newcomer.held == set()

    gates[first_to_end].open()
    scene.wait_for_the_move()
    assert scene.newcomer.held == {first_to_end}
    assert len(scene.calls) == len(set(scene.calls)), "going back to work reconciled a key again"


def test_the_other_keys_do_not_wait_again_however_long_the_call_lasts(scene):
    scene.start_controller()
    for shard in (0, 1):
        scene.begin_long_call(shard)
    scene.join()
    scene.expect_work_within_ten_seconds("first")

    for number in range(6):
        scene.pass_time(6)
        names = {scene.create(f"later{number}", shard).name for shard in (0, 1)}
        eventually(lambda names=names: names <= set(scene.calls), timeout=3)


def test_a_shard_that_is_never_idle_moves_once_its_long_call_has_ended(scene):
    scene.start_controller()
    long_calls = [scene.begin_long_call(shard) for shard in (0, 1)]
    scene.join()
    scene.expect_work_within_ten_seconds("other")
    scene.pass_time(30)
    short_call = scene.begin_long_call(0, "slow-but-young")

    long_calls[0].open()
    scene.let_the_holder_decide()
    next_in_line = scene.create("slow-and-next", 0)
    unaffected = scene.create("unaffected", 1)
    eventually(lambda: unaffected.name in scene.calls)
    short_call.open()

    scene.wait_for_the_move()
    assert next_in_line.name not in scene.calls


def test_a_shard_stays_if_the_newcomer_has_left_meanwhile(scene):
    controller = scene.start_controller()
    gates = [scene.begin_long_call(shard) for shard in (0, 1)]
    terms = [scene.holder.term_of(f"{scene.namespace}/{name}") for name in scene.gates]
    scene.join()
    others = {scene.create("other", shard).name for shard in (0, 1)}

    scene.newcomer.stop()

    eventually(lambda: others <= set(scene.calls), timeout=3)
    for gate in gates:
        gate.open()
    controller.wait_idle()
    scene.let_the_holder_decide()
    assert [term.active for term in terms] == [True, True]


class Diary(EventHandler):
    def __init__(self):
        self.calls = []

    def on_delta(self, delta):
        self.calls.append((delta.type.value, delta.object.name, delta.object.at("data.n")))

    def on_shard_gained(self, shard):
        self.calls.append(("gained", shard))

    def on_shard_lost(self, shard):
        self.calls.append(("lost", shard))


@pytest.mark.parametrize("reader", ["handler", "async handler", "stream", "async stream"])
def test_handlers_and_streams_get_each_delta_once_and_in_order_with_no_loss_and_no_replay(scene, reader):
    diary, finished = Diary(), threading.Event()
    # `where` keeps track of what has matched, so a delta that it judged twice would change its type.
    options = {"leader": scene.holder, "where": lambda obj: obj.name.startswith("other")}

    async def note(delta):
        diary.on_delta(delta)

    async def read_on_a_loop():
        if reader == "async handler":
            async with scene.maps.add_handler(note, **options):
                await asyncio.to_thread(finished.wait)
        else:
            async for delta in stream:
                diary.on_delta(delta)

    def read():
        if reader == "stream":
            for delta in stream:
                diary.on_delta(delta)
        else:
            asyncio.run(read_on_a_loop())

    if reader == "handler":
        scene.maps.add_handler(diary, **options).wait_for_sync()
    else:
        stream = scene.maps.deltas(**options) if "stream" in reader else contextlib.ExitStack()
        (thread := threading.Thread(target=read)).start()
        scene.callback(thread.join)
        scene.callback(finished.set)
        scene.callback(stream.close)
    for shard in (0, 1):
        name = scene.create("other-before", shard).name
        eventually(lambda name=name: ("ADDED", name, "0") in diary.calls)
    for shard in (0, 1):  # each of these handlers is busy with one shard
        slow = scene.maps.add_handler(
            lambda delta: scene.work(delta.object.key),
            leader=scene.holder,
            where=lambda obj, shard=shard: obj.name.startswith(f"slow{shard}"),
        )
        slow.wait_for_sync()
        scene.begin_long_call(shard, f"slow{shard}")
    diary.calls.clear()
    scene.join()

    objects = [scene.create("other", shard) for shard in (0, 1)]
    for obj in objects:
        scene.client.patch(obj, {"data": {"n": "1"}})
        scene.client.delete(obj)
    scene.clock.advance(7)

    eventually(lambda: len(diary.calls) >= 6, timeout=3)
    assert sorted(diary.calls, key=lambda call: str(call[1])) == [
        (change, name, value)
        for name in sorted(each.name for each in objects)
        for change, value in (("ADDED", "0"), ("MODIFIED", "1"), ("DELETED", "1"))
    ]


def test_deletes_that_waited_behind_a_long_call_are_delivered_before_the_shard_moves(scene):
    deleted = []

    def handle(delta):
        if delta.type == "DELETED":
            deleted.append(delta.object.name)
        else:
            scene.work(delta.object.key)

    doomed = [scene.create("doomed", shard) for shard in (0, 1)]
    for shard in (0, 1):  # a handler for each, so that each shard can have a long call
        scene.maps.add_handler(
            handle, leader=scene.holder, where=lambda obj, shard=shard: scene.holder.shard_of(obj) == shard
        ).wait_for_sync()
    gates = [scene.begin_long_call(shard) for shard in (0, 1)]
    scene.join()
    for obj in doomed:
        scene.client.delete(obj)
        scene.maps.wait_for_delete(obj)
    scene.pass_time(100)  # the newcomer remembers a delete for 60 s
    scene.pass_time(100)

    for gate in gates:
        gate.open()

    scene.wait_for_the_move()
    eventually(lambda: sorted(deleted) == sorted(obj.name for obj in doomed), timeout=3)


def test_work_of_the_programs_own_is_admitted_for_as_long_as_the_shard_may_stay(scene):
    scene.start_controller()
    for shard in (0, 1):
        scene.begin_long_call(shard)
    scene.join()

    for name in scene.gates:
        term = scene.holder.term_of(f"{scene.namespace}/{name}")
        assert term.enter()
        term.leave()
