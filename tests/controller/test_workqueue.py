import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import WorkQueue
from tests.support.waiting import eventually


@pytest.fixture
def clock(frozen_clock):
    return frozen_clock


@pytest.fixture
def queue(clock):
    return WorkQueue()


def drain(queue):
    keys = []
    while (key := queue.get(0)) is not None:
        keys.append(key)
        queue.done(key)
    return keys


def room(queue):
    return sum(
        sys.getsizeof(each)
        for each in [*vars(queue).values(), *queue._by_priority]
        if isinstance(each, dict | list)
    )


def test_a_key_has_one_entry_and_keeps_its_place(queue):
    for key in "abab":
        queue.add(key)

    assert len(queue) == 2
    assert drain(queue) == ["a", "b"]


def test_a_key_added_while_in_a_worker_comes_out_once_more_after_done(queue):
    queue.add("a")
    queue.get()
    queue.add("a")
    queue.add("a")

    assert queue.get(0) is None
    queue.done("a")
    assert drain(queue) == ["a"]


def test_a_delay_that_ends_while_the_key_is_in_a_worker_waits_for_done(queue, clock):
    queue.add("a")
    queue.get()
    queue.add_after("a", 1)
    clock.advance(1)

    assert queue.get(0) is None
    queue.done("a")
    assert drain(queue) == ["a"]


@pytest.mark.parametrize("delays", [(5, 9), (9, 5)])
def test_the_sooner_of_two_delays_wins_and_the_other_is_dropped(queue, clock, delays):
    for delay in delays:
        queue.add_after("a", delay)

    clock.advance(4.5)
    assert drain(queue) == []
    clock.advance(0.5)
    assert drain(queue) == ["a"]
    clock.advance(100)
    assert drain(queue) == []


def test_an_add_overtakes_a_delay(queue, clock):
    queue.add_after("a", 5)
    queue.add("a")

    assert drain(queue) == ["a"]
    clock.advance(100)
    assert drain(queue) == []


def test_backoff_doubles_from_5_ms_for_each_key_up_to_a_limit_until_forgotten(queue):
    delays = [queue.retry("a") for _ in range(2000)]

    assert delays[:4] == [0.005, 0.01, 0.02, 0.04]
    assert delays[-1] == 300
    assert (queue.failures("a"), queue.retry("b")) == (2000, 0.005)
    queue.forget("a")
    assert queue.retry("a") == 0.005


def test_a_fresh_key_does_not_wait_for_a_resync_of_ten_thousand(queue):
    for number in range(10_000):
        queue.add(number, fresh=False)
    queue.add("new")
    queue.add(9_999)

    assert drain(queue)[:3] == ["new", 9_999, 0]


def test_a_resync_does_not_demote_a_fresh_key(queue):
    queue.add("old", fresh=False)
    queue.add("new")
    queue.add("new", fresh=False)

    assert drain(queue) == ["new", "old"]


def test_keys_that_change_without_pause_do_not_starve_a_replay(queue):
    for number in range(100):
        queue.add(number, fresh=False)
    seen = set()
    for _ in range(100 * 11):
        for busy in range(5):
            queue.add(busy)
        seen.add(key := queue.get(0))
        queue.done(key)

    assert seen == set(range(100))


def test_shutdown_frees_every_waiting_worker_and_lets_a_busy_one_finish():
    queue = WorkQueue()
    queue.add("busy")
    queue.get()
    with ThreadPoolExecutor() as pool:
        gets = [pool.submit(queue.get) for _ in range(3)]
        eventually(lambda: len(queue._idle_workers) == 3)
        queue.shutdown()
        queue.shutdown()

    assert [each.result() for each in gets] == [None] * 3
    queue.add("busy")
    queue.done("busy")
    assert (len(queue), queue.get()) == (0, None)


def test_delays_wake_workers_that_were_already_waiting():
    queue = WorkQueue()
    with ThreadPoolExecutor() as pool:
        gets = [pool.submit(queue.get) for _ in range(3)]
        eventually(lambda: len(queue._idle_workers) == 3)
        for key, delay in (("never", 1e6), ("c", 0.03), ("b", 0.02), ("a", 0.01)):
            queue.add_after(key, delay)
        try:
            assert sorted(each.result(20) for each in gets) == ["a", "b", "c"]
        finally:
            queue.shutdown()


def test_under_many_threads_no_key_is_in_two_workers_and_no_add_is_lost():
    queue, wanted, seen, overlaps = WorkQueue(), Counter(), Counter(), []
    in_use = [threading.Lock() for _ in range(5)]

    def work():
        while (key := queue.get()) is not None:
            if in_use[key].acquire(blocking=False):
                seen[key] = wanted[key]
                queue.add(key, fresh=False) if seen[key] % 3 == 1 else None
                len(queue)  # a chance for another thread to take the key
                in_use[key].release()
            else:
                overlaps.append(key)
            queue.done(key)

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work) for _ in range(4)]
        try:
            for number in range(15_000):
                wanted[number % 5] += 1
                queue.add(number % 5)
            eventually(lambda: seen == wanted)
        finally:
            queue.shutdown()

    assert (overlaps, [each.result() for each in workers]) == ([], [None] * 4)


def test_memory_returns_once_nothing_is_pending(queue, clock):
    empty = room(queue)
    for number in range(3_000):
        queue.add(("fresh", number))
        queue.add(("replay", number), fresh=False)
        queue.retry(("failed", number))
    clock.advance(1)
    for key in drain(queue):
        queue.forget(key)

    assert room(queue) < empty + 2_000


def test_delays_that_were_overtaken_do_not_pile_up(queue):
    empty = room(queue)
    queue.add_after("sooner", 10)
    for _ in range(5_000):
        queue.add_after("a", 3600)
        queue.add("a")
        drain(queue)

    assert room(queue) < empty + 3_000


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda queue: queue.add(None), ValueError),
        (lambda queue: queue.add([]), TypeError),
        (lambda queue: queue.add_after("a", -1), ValueError),
        (lambda queue: queue.add_after("a", float("nan")), ValueError),
        (lambda queue: queue.get("1"), TypeError),
        (lambda queue: queue.done("never taken"), ValueError),
        (lambda queue: WorkQueue(first_delay=0), ValueError),
    ],
)
def test_misuse_raises_at_the_call(queue, misuse, error):
    with pytest.raises(error):
        misuse(queue)
