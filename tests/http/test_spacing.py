"""The gaps between TLS records, on a clock that moves a µs each time that it is read."""

import sys

import pytest

from informer._http import spacing

TURN = sys.getswitchinterval()


@pytest.fixture
def gaps(monkeypatch):
    """Gives the gap after each of some decryptions, for the seconds that they take."""
    now = [1.0]

    def monotonic():
        now[0] += 1e-6
        return now[0]

    def gaps(decryptions):
        found = []
        spacer.begin()
        for seconds in decryptions:
            now[0] = began = now[0] + seconds
            spacer.before_next()
            found.append(now[0] - began)
        return found

    monkeypatch.setattr(spacing, "monotonic", monotonic)
    spacer = spacing.Spacing()
    return gaps


def test_there_are_none_unless_another_thread_has_just_had_the_gil(gaps):
    gaps([TURN] * 10)

    assert max(gaps([5e-6] * 1000)) < 2e-6


def test_they_take_no_longer_than_the_other_thread_had(gaps):
    spaced = [gap for gap in gaps([TURN] + [5e-6] * 1000) if gap > 2e-6]

    assert TURN / 2 < sum(spaced) < TURN * 1.1


def test_they_grow_to_a_limit_while_the_gil_is_lost_and_shrink_again(gaps):
    first, second, *_, last = gaps([TURN] * 20)
    for _ in range(100):
        gaps([5e-6])

    assert [second, last, *gaps([TURN])] == pytest.approx([2 * first, TURN / 5, first], rel=0.1)
