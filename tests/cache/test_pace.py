"""Noticing a watch that falls behind because its thread seldom gets the GIL."""

import pytest

from informer._cache.reflector_state import Pace
from informer._client.list_watch import EventFramer

EVENT = b'{"type":"ADDED","object":{"data":"%b"}}\n' % (b"x" * 5000)


@pytest.mark.parametrize(("events", "gap", "behind"), [(40, 0.05, True), (5, 0.05, False), (40, 3, False)])
def test_full_reads_in_a_row_mean_behind_however_slow_the_reading(frozen_clock, caplog, events, gap, behind):
    pace = Pace(dict)

    for _ in range(250):
        (batch,) = EventFramer().feed(EVENT * events)
        frozen_clock.advance(gap)
        pace.batch_begins(batch)
        frozen_clock.advance(0.002)
        pace.batch_ends()

    assert (pace.lag() is not None, caplog.text.count("events come faster")) == (behind, int(behind))
