"""Noticing a watch that falls behind because its thread seldom gets the GIL."""

import pytest

from informer._cache.reflector_state import WatchMonitor
from informer._client.list_watch import EventFramer

EVENT = b'{"type":"ADDED","object":{"data":"%b"}}\n' % (b"x" * 5000)


@pytest.mark.parametrize(("events", "gap", "behind"), [(40, 0.05, True), (5, 0.05, False), (40, 3, False)])
def test_full_reads_in_a_row_mean_behind_however_slow_the_reading(frozen_clock, caplog, events, gap, behind):
    monitor = WatchMonitor(dict)

    for _ in range(250):
        (batch,) = EventFramer().feed(EVENT * events)
        frozen_clock.advance(gap)
        monitor.batch_begins(batch)
        frozen_clock.advance(0.002)
        monitor.batch_ends()

    assert (monitor.lag() is not None, caplog.text.count("events come faster")) == (behind, int(behind))


def test_one_pause_of_the_process_in_the_middle_of_a_batch_does_not_mean_behind(frozen_clock, caplog):
    monitor = WatchMonitor(dict)

    for pause in (0, 600, 0, 0):
        (batch,) = EventFramer().feed(EVENT)
        monitor.batch_begins(batch)
        frozen_clock.advance(pause)
        assert monitor.lag() is None
        monitor.batch_ends()

    assert (monitor.lag(), caplog.text) == (None, "")
