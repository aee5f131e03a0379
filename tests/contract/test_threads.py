"""Many threads at one informer while events pour in. The model test has breadth; these have collisions."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.contract.player import Player, body, event, page
from tests.contract.witness import version
from tests.support.objects import ManualLeadership, Recorder
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("_either_switch_interval")

NAMES = 5


def churn(versions):
    """Each name is added, changed twice and deleted, again and again. The versions have no gaps."""
    for life in itertools.count():
        for kind in ("ADDED", "MODIFIED", "MODIFIED", "DELETED"):
            for name in range(NAMES):
                yield event(kind, body(f"object-{name}", next(versions), uid=f"{name}-{life}"))


@contextlib.contextmanager
def under_churn(folder):
    """An informer whose cache changes until the block ends. `steady` is there throughout."""
    player, done, versions = Player(folder), threading.Event(), itertools.count(2)
    player.list = lambda call: [page(1, [body("steady", 1)])]

    def events():
        for piece in churn(versions):
            yield piece
            if (number := next(versions)) % 50 == 1:  # so that events do not pile up in the socket
                eventually(lambda n=number: done.is_set() or int(informer.status.resource_version) > n - 50)
            if done.is_set():
                return
            yield event("MODIFIED", body("steady", number))

    with player.informer() as informer:
        player.play(events())
        try:
            yield informer
        finally:
            done.set()


def after_yielding(value):
    """For user code that lets another thread in."""
    time.sleep(1e-6)
    return value


def at_once(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def test_handlers_that_join_in_mid_stream_get_no_gap_and_no_duplicate(tmp_path):
    def join_again_and_again():
        for _ in range(25):
            recorder = Recorder()
            with informer.add_handler(recorder, max_backlog=None):
                recorder.wait_for(30)
            assert recorder.faults == []
            replayed = [version(delta.object) for delta in recorder.deltas if delta.cause == "replay"]
            live = [version(delta.object) for delta in recorder.deltas if delta.cause == "watch"]
            assert live == list(range(live[0], live[0] + len(live)))
            assert live[0] - max(replayed) in (1, 2)  # the last change before it may have been a delete

    with under_churn(tmp_path) as informer:
        at_once(*[join_again_and_again] * 3)


def test_merging_resyncs_and_a_cancel_never_upset_the_order(tmp_path):
    def follow(max_backlog):
        for _ in range(15):
            recorder = Recorder()
            with informer.add_handler(recorder, max_backlog=max_backlog, resync=0.0001):
                recorder.wait_for(100)
            assert recorder.faults == []
            updates = [delta for delta in recorder.deltas if delta.type == "MODIFIED"]
            assert all(version(delta.old) <= version(delta.object) for delta in updates)

    with under_churn(tmp_path) as informer:
        at_once(lambda: follow(0), lambda: follow(3), lambda: follow(None))


def test_indexes_added_in_mid_stream_always_show_a_steady_object_once(tmp_path):
    def add_and_read(prefix):
        for number in range(5):
            informer.add_index(name := f"{prefix}-{number}", lambda obj: after_yielding([obj.uid, "all"]))
            start = version(informer.get("default/steady"))
            while version(informer.get("default/steady")) < start + 40:
                names = [obj.name for obj in informer.by_index(name, "all")]
                assert "steady" in names
                assert len(names) == len(set(names))
                assert len(informer.by_index(name, "steady")) == 1
                assert len(informer.index_values(name)) <= NAMES + 2

    with under_churn(tmp_path) as informer:
        at_once(lambda: add_and_read("a"), lambda: add_and_read("b"))


def test_each_of_many_quick_terms_starts_afresh_and_keeps_the_order(tmp_path):
    leadership, recorders = ManualLeadership(), [Recorder() for _ in range(3)]
    with under_churn(tmp_path) as informer:
        subscriptions = [
            informer.add_handler(recorder, leader=leadership, catch_up=False, max_backlog=max_backlog)
            for recorder, max_backlog in zip(recorders, (0, 3, None), strict=True)
        ]
        for number in range(100):
            leadership.win()
            subscriptions[number % 3].wait_for_sync()
            if number % 2:
                term = leadership.term
                leadership.lose()
                assert term.wait_idle(20)
                assert [subscription.backlog for subscription in subscriptions] == [0, 0, 0]

    assert [recorder.faults for recorder in recorders] == [[], [], []]
    assert all(33 <= recorder.syncs <= recorder.replays <= 100 for recorder in recorders)


def test_readers_of_one_stream_get_each_delta_once(tmp_path):
    seen, options = [], {"replay": False, "max_backlog": None, "where": after_yielding}
    with under_churn(tmp_path) as informer, informer.deltas(**options) as stream:
        at_once(*[lambda: seen.extend([version(stream.get().object) for _ in range(300)])] * 3)

    assert sorted(seen) == list(range(min(seen), min(seen) + 900))


def test_a_reader_sees_all_of_one_list_or_all_of_the_next(tmp_path):
    player, lists = Player(tmp_path), itertools.count(1)

    def next_list(call):
        number = next(lists)
        return [page(number, (body(f"object-{number * 1000 + name}", number) for name in range(2000)))]

    player.list = next_list
    with player.informer() as informer:
        informer.add_index("kind", "kind")
        for _ in range(5):
            before = version(informer.list()[0])
            informer.relist()
            shown = {before}
            while shown == {before}:
                for objects in (informer.list(), informer.by_index("kind", "ConfigMap")):
                    shown = set(map(version, objects))
                    assert (len(objects), len(shown)) == (2000, 1)
