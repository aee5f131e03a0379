"""For the full million: INFORMER_STUCK_EVENTS=1000000 pytest -s tests/contract/test_stuck_handler.py"""

import gc
import os
import sys
import time

import psutil
import pytest

from tests.contract.player import Player, body, event, in_pieces, page
from tests.support.objects import Gate, Recorder
from tests.support.waiting import eventually

EVENTS = int(os.environ.get("INFORMER_STUCK_EVENTS", 60_000))
OBJECTS = 1000
STAGES = 5


class Churn:
    """Mostly updates. Some names are reused under a new UID, and some objects come and go for good."""

    def __init__(self):
        self.version = 1
        self.came_and_went = 0  # objects that were both added and deleted after the list
        self.objects = {f"object-{number}": ("first", 1) for number in range(OBJECTS)}

    def events(self, count):
        end = self.version + count
        while self.version < end:
            name = f"object-{self.version * 7919 % OBJECTS}"
            if self.version % 97 == 0:
                yield self._event("DELETED", name, self.objects[name][0])
                yield self._event("ADDED", name, f"uid-{self.version}")
            elif self.version % 7 == 0:
                passing = f"passing-{self.version}"
                yield self._event("ADDED", passing, passing)
                yield self._event("DELETED", passing, passing)
            else:
                yield self._event("MODIFIED", name, self.objects[name][0])
        yield self._event("MODIFIED", "object-0", self.objects["object-0"][0])

    def _event(self, kind, name, uid):
        self.version += 1
        self.objects[name] = uid, self.version
        if kind == "DELETED":
            del self.objects[name]
            self.came_and_went += uid != "first"
        return event(kind, body(name, self.version, uid=uid, data=b'{"n":"%0200d"}' % self.version))


class Stuck(Recorder):
    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def on_synced(self):
        self.gate()


@pytest.mark.parametrize("most_kept", [100_000, 500], ids=["the real limit", "a limit that is reached"])
def test_a_stuck_handler_holds_memory_flat_and_then_reaches_the_right_state(tmp_path, monkeypatch, most_kept):
    if most_kept != 100_000:
        monkeypatch.setattr("informer._cache.delta_queue._MOST_DELTAS", most_kept)
    player, churn, handler = Player(tmp_path), Churn(), Stuck()
    player.list = lambda call: [page(1, (body(name, 1, uid="first") for name in churn.objects))]
    blocks, kept, began = [], [], time.monotonic()
    with player.informer() as informer:
        subscription = informer.add_handler(handler)
        handler.gate.wait_until_reached()
        for _ in range(STAGES):
            goal = churn.version + EVENTS // STAGES
            player.play(in_pieces(churn.events(EVENTS // STAGES), 200))
            informer.wait_until(
                "default/object-0", lambda obj, goal=goal: int(obj.resource_version) == churn.version > goal
            )
            gc.collect()
            kept.append(min(churn.came_and_went, most_kept))
            blocks.append(sys.getallocatedblocks())
            print(
                f"{churn.version} events, {time.monotonic() - began:.1f} s: backlog {subscription.backlog}, "
                f"{blocks[-1]} heap blocks, {psutil.Process().memory_info().rss >> 10} KiB resident"
            )
            assert subscription.backlog <= 2 * OBJECTS + 2 * kept[-1]

        handler.gate.open()

        eventually(lambda: subscription.backlog == 0)
        subscription.cancel()

    # An event that is kept costs about seven blocks. What may grow is a delete for each name, once, and
    # the add and delete of each object that came and went, up to the limit.
    for now, kept_now in zip(blocks, kept, strict=True):
        assert now - blocks[0] < 15 * OBJECTS + 20 * (kept_now - kept[0])
    assert handler.faults == []
    assert {
        obj.name: (obj.uid, int(obj.resource_version)) for obj in handler.objects.values()
    } == churn.objects
    deleted = [delta for delta in handler.deltas if delta.type == "DELETED" and delta.object.uid != "first"]
    assert len(deleted) == kept[-1]
    assert len(handler.deltas) <= 3 * OBJECTS + 2 * kept[-1]
    assert len(handler.deltas) - OBJECTS + subscription.merged == churn.version - 1
