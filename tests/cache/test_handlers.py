import random
import threading

import pytest

from informer import EventHandler, InformerFactory, SyncError
from informer.predicates import labels_changed
from tests.support.objects import Gate, Recorder, config_map
from tests.support.waiting import eventually


def test_a_late_handler_receives_cached_objects_as_adds_and_then_each_change(client, config_maps):
    calls = []

    class Handler(EventHandler):
        def on_replay(self):
            calls.append("replay")

        def on_add(self, obj):
            calls.append(("add", obj["data"]["n"]))

        def on_synced(self):
            calls.append("synced")

        def on_update(self, old, new):
            calls.append(("update", old["data"]["n"], new["data"]["n"]))

        def on_delete(self, obj):
            calls.append(("delete", obj["data"]["n"]))

    config_maps.wait_for_write(obj := client.create(config_map("a")))
    config_maps.add_handler(Handler())
    client.delete(client.patch(obj, {"data": {"n": "1"}}))

    eventually(lambda: len(calls) == 5)
    assert calls == ["replay", ("add", "0"), "synced", ("update", "0", "1"), ("delete", "1")]


def test_forty_handlers_added_during_constant_writes_see_no_gap_and_no_duplicate(real_cluster, namespace):
    client, done, versions = real_cluster.client, threading.Event(), []

    def write():
        dice, live = random.Random(1), {}
        while not done.is_set():
            name = f"c{dice.randrange(12)}"
            if name not in live:
                live[name] = client.create(config_map(name, namespace))
            elif dice.random() < 0.2:
                client.delete(live.pop(name))
                continue
            else:
                live[name] = client.patch(live[name], {"data": {"n": str(len(versions) + 1)}})
            versions.append(int(live[name].resource_version))

    with InformerFactory(client, page_size=3) as factory:
        writer = threading.Thread(target=write)
        writer.start()
        informer = factory.informer("configmaps", namespace=namespace)
        recorders, dice = [Recorder() for _ in range(40)], random.Random(2)
        try:
            for recorder in recorders:
                informer.add_handler(recorder)
                enough = len(versions) + dice.randrange(12)
                eventually(lambda enough=enough: len(versions) >= enough)
        finally:
            done.set()
            writer.join()
        client.create(config_map("last", namespace))
        server = {obj.key: obj for obj in client.list("configmaps", namespace)}

        for recorder in recorders:
            eventually(lambda recorder=recorder: recorder.objects == server)
            assert recorder.faults == []
            writes = [d for d in recorder.deltas if d.cause == "watch" and d.type != "DELETED"]
            seen = [int(delta.object.resource_version) for delta in writes if delta.object.name != "last"]
            assert seen == versions[len(versions) - len(seen) :]


def test_wait_for_sync_returns_only_after_the_last_add_has_run(client, config_maps):
    config_maps.add_handler(Recorder()).wait_for_sync()
    for number in range(100):
        config_maps.wait_for_write(client.create(config_map(f"c{number}")))
    gate = Gate()
    subscription = config_maps.add_handler(lambda delta: delta.object.name == "c99" and gate())

    gate.wait_until_reached()
    with pytest.raises(SyncError, match="handler is busy"):
        subscription.wait_for_sync(0)
    gate.open()
    subscription.wait_for_sync()


def test_coming_to_match_where_is_an_add_and_ceasing_to_is_a_leave(client, config_maps):
    calls = []

    class Handler(EventHandler):
        def on_add(self, obj):
            calls.append(("add", obj.name))

        def on_delete(self, obj):
            calls.append(("delete", obj.name))

        def on_leave(self, obj):
            calls.append(("leave", obj.name))

    config_maps.add_handler(Handler(), where=lambda obj: obj["data"]["n"] == "1")
    a = client.create(config_map("a"))
    for n in ("1", "2"):
        client.patch(a, {"data": {"n": n}})
    client.delete(a)
    client.delete(client.create(config_map("b", data={"n": "1"})))

    eventually(lambda: len(calls) == 4)
    assert calls == [("add", "a"), ("leave", "a"), ("add", "b"), ("delete", "b")]


def test_a_failing_where_keeps_its_last_answer_and_a_failing_predicate_hides_nothing(
    client, config_maps, caplog
):
    config_maps.add_handler(
        recorder := Recorder(),
        where=lambda obj: 1 / int(obj["data"]["n"]),
        predicate=lambda delta: delta.nope,
    )
    client.create(config_map("never"))
    client.patch(client.create(config_map("a", data={"n": "1"})), {"data": {"n": "0"}})

    assert recorder.wait_for(2) == [("ADDED", "a", "watch"), ("MODIFIED", "a", "watch")]
    assert "where failed kind=ConfigMap key=default/a" in caplog.text
    assert "predicate failed kind=ConfigMap key=default/a" in caplog.text


def test_a_predicate_hides_only_plain_updates(client, config_maps):
    with config_maps.deltas(predicate=labels_changed) as stream:
        obj = client.create(config_map("a", finalizers=["example.com/f"]))
        client.patch(obj, {"data": {"n": "hidden"}})
        client.patch(obj, {"metadata": {"labels": {"a": "b"}}})
        client.delete(obj)
        client.patch(obj, {"data": {"n": "hidden too"}})
        client.patch(obj, {"metadata": {"finalizers": None}})

        seen = [stream.get() for _ in range(4)]

    assert [(delta.type, delta.object.deleting) for delta in seen] == [
        ("ADDED", False),
        ("MODIFIED", False),
        ("MODIFIED", True),
        ("DELETED", True),
    ]


def test_without_replay_a_cached_object_is_first_seen_by_its_change(client, config_maps):
    a, b = client.create(config_map("a")), client.create(config_map("b"))
    config_maps.wait_for_write(b)
    with config_maps.deltas(replay=False, where=lambda obj: obj["data"]["n"] != "out") as stream:
        client.patch(a, {"data": {"n": "1"}})
        client.patch(b, {"data": {"n": "out"}})

        assert [(d.type, d.object.name, d.cause) for d in (stream.get(), stream.get())] == [
            ("MODIFIED", "a", "watch"),
            ("DELETED", "b", "filter"),
        ]


def test_a_resync_makes_no_request_and_never_delivers_an_older_state(fake_cluster, client, config_maps):
    recorder = Recorder()
    with config_maps.add_handler(recorder, resync=0.001):
        for number in range(60):
            obj = client.create(config_map(f"c{number % 3}"))
            client.delete(client.patch(obj, {"data": {"n": "1"}}))
        client.create(config_map("stays"))
        eventually(lambda: recorder.story.count(("MODIFIED", "stays", "resync")) >= 2)

    assert recorder.faults == []
    assert [request.verb for request in fake_cluster.requests].count("list") == 1
    with config_maps.deltas(resync=0.001, predicate=lambda delta: False) as stream:
        assert [stream.get().cause, stream.get().cause] == ["replay", "resync"]


@pytest.mark.parametrize("max_backlog", [20, None])
def test_a_stuck_handler_delays_nobody_and_catches_up(client, config_maps, max_backlog):
    gate, quick, stuck = Gate(), Recorder(), Recorder()
    stuck.on_synced = gate
    subscription = config_maps.add_handler(stuck, max_backlog=max_backlog)
    config_maps.add_handler(quick)
    gate.wait_until_reached()
    objects = [client.create(config_map(f"c{number}")) for number in range(5)]
    for number in range(100):
        client.patch(objects[number % 5], {"data": {"n": str(number + 1)}})
    client.delete(client.create(config_map("came-and-went")))

    quick.wait_for(107)
    assert subscription.backlog == (7 if max_backlog else 107)
    gate.open()

    assert len(stuck.wait_for(7 if max_backlog else 107)) == (7 if max_backlog else 107)
    assert stuck.objects == quick.objects


def test_merging_keeps_the_delete_before_a_successors_add(client, config_maps):
    first, kept = client.create(config_map("a")), client.create(config_map("b"))
    config_maps.wait_for_write(kept)
    with config_maps.deltas(max_backlog=0) as stream:
        client.delete(client.patch(first, {"data": {"n": "1"}}))
        client.delete(second := client.create(config_map("a")))
        third = client.create(config_map("a"))
        client.patch(kept, {"data": {"n": "1"}})
        config_maps.wait_for_write(last := client.patch(kept, {"data": {"n": "2"}}))

        seen = [stream.get() for _ in range(7)][2:]

        assert stream.backlog == 0
    assert [(delta.type, delta.object.uid) for delta in seen] == [
        ("DELETED", first.uid),
        ("ADDED", second.uid),
        ("DELETED", second.uid),
        ("ADDED", third.uid),
        ("MODIFIED", kept.uid),
    ]
    assert (seen[4].old, seen[4].object) == (kept, last)


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_raising_handler_is_logged_with_the_key_and_goes_on(client, config_maps, caplog, error):
    seen = []

    def handler(delta):
        seen.append(delta.object.name)
        raise error

    config_maps.add_handler(handler)
    client.create(config_map("a"))
    client.create(config_map("b"))

    eventually(lambda: seen == ["a", "b"])
    assert "handler failed kind=ConfigMap key=default/a" in caplog.text


class Typo(EventHandler):
    def on_added(self, obj): ...


class WronglyAsync(EventHandler):
    async def on_add(self, obj): ...


@pytest.mark.parametrize(
    ("handler", "options", "message"),
    [
        (Typo(), {}, "its spelling is on_add"),
        (EventHandler(), {}, "overrides none"),
        (WronglyAsync(), {}, "AsyncEventHandler"),
        (Recorder, {}, "pass an instance"),
        (lambda old, new: None, {}, "one argument"),
        (WronglyAsync().on_add, {}, "from a coroutine"),
        (print, {"where": WronglyAsync().on_add}, "plain function"),
        (print, {"leader": True}, "LeaderElector"),
        (print, {"resync": 0}, "above 0"),
    ],
)
def test_a_mistaken_handler_is_refused_at_the_call(config_maps, handler, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        config_maps.add_handler(handler, **options)


def test_a_stream_times_out_and_ends_when_closed_from_another_thread(client, config_maps):
    with config_maps.deltas() as stream:
        with pytest.raises(TimeoutError):
            stream.get(timeout=0.01)
        client.create(config_map("a"))
        names = []
        for delta in stream:
            names.append(delta.object.name)
            threading.Thread(target=stream.close).start()

    assert names == ["a"]
