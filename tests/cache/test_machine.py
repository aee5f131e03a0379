"""The reflector's decisions, with no socket or thread."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from informer import ApiError, Unreachable
from informer._cache.reflector_state import (
    Failed,
    Happened,
    Phase,
    ReflectorState,
    RestoreCheck,
    WatchEnded,
    step,
)
from informer._client.list_watch import NotKubernetes

CUT, JUNK = Unreachable("cut"), NotKubernetes("junk")
EXPIRED, THROTTLED, BROKEN = (ApiError("refused", status) for status in (410, 429, 500))
FUTURE = ApiError("Too large resource version", 504)
GOOD_WATCH = WatchEnded(open_for=60, made_progress=True)


def after(*outcomes):
    return functools.reduce(step, outcomes, ReflectorState())


@pytest.mark.parametrize(
    ("ending", "phase", "must_list", "restore_check"),
    [
        (WatchEnded(open_for=60), Phase.WATCHING, False, RestoreCheck.NONE),
        (WatchEnded(open_for=0.1, interrupted=True), Phase.WATCHING, False, RestoreCheck.NONE),
        (WatchEnded(CUT, open_for=5), Phase.WATCHING, False, RestoreCheck.IF_SILENT),
        (WatchEnded(CUT, open_for=0.1, made_progress=True), Phase.WATCHING, False, RestoreCheck.IF_SILENT),
        (WatchEnded(CUT, open_for=0.1), Phase.BACKING_OFF, False, RestoreCheck.IF_SILENT),
        (WatchEnded(CUT), Phase.BACKING_OFF, False, RestoreCheck.REQUIRED),
        (WatchEnded(BROKEN), Phase.BACKING_OFF, False, RestoreCheck.REQUIRED),
        (WatchEnded(THROTTLED), Phase.BACKING_OFF, False, RestoreCheck.IF_SILENT),
        (WatchEnded(EXPIRED, open_for=0), Phase.LISTING, True, RestoreCheck.IF_SILENT),
    ],
)
def test_what_follows_a_watch(ending, phase, must_list, restore_check):
    state = after(Happened.LISTED, GOOD_WATCH, ending)

    assert (state.phase, state.must_list, state.restore_check) == (phase, must_list, restore_check)


def test_a_list_that_has_expired_at_once_is_not_repeated_without_a_pause():
    state = after(Happened.LISTED, WatchEnded(EXPIRED))

    assert (state.phase, step(state, Happened.BACKOFF_OVER).phase) == (Phase.BACKING_OFF, Phase.LISTING)


def test_the_third_break_at_one_event_brings_a_list_and_progress_begins_the_count_again():
    twice = [Happened.LISTED, *[WatchEnded(JUNK, open_for=0), Happened.BACKOFF_OVER] * 2]

    assert after(*twice, WatchEnded(JUNK, open_for=0)).must_list
    assert not after(*twice, WatchEnded(JUNK, open_for=0, made_progress=True)).must_list


def test_a_silent_watch_after_a_break_requires_a_check_for_a_restore():
    silent_after_a_break = [Happened.LISTED, WatchEnded(CUT, open_for=5), WatchEnded(open_for=5)]

    assert after(*silent_after_a_break).restore_check is RestoreCheck.REQUIRED
    assert (
        after(*silent_after_a_break, WatchEnded(open_for=60, checked=True)).restore_check is RestoreCheck.NONE
    )


@pytest.mark.parametrize("sign", [Happened.SERVER_WENT_BACK, WatchEnded(FUTURE)])
def test_after_a_restore_versions_are_distrusted_until_a_list_has_worked(sign):
    restored = [Happened.LISTED, GOOD_WATCH, sign, Failed(CUT), Happened.RELIST_ASKED, Happened.BACKOFF_OVER]

    assert (after(*restored).phase, after(*restored).trust_versions) == (Phase.LISTING, False)
    assert after(*restored, Happened.LISTED).trust_versions


def test_without_a_version_to_resume_from_each_watch_is_followed_by_a_list():
    assert after(Happened.LISTED_WITHOUT_VERSION, WatchEnded(open_for=60)).phase is Phase.LISTING


errors = st.sampled_from([CUT, JUNK, EXPIRED, THROTTLED, BROKEN, FUTURE])
outcomes = st.one_of(
    st.sampled_from(Happened),
    st.builds(Failed, errors),
    st.builds(WatchEnded, st.none() | errors, st.sampled_from([None, 0, 5]), *[st.booleans()] * 3),
)


@given(st.lists(outcomes))
def test_it_never_watches_while_a_list_is_due_and_only_a_list_ends_that(story):
    state = ReflectorState()
    for outcome in story:
        before, state = state, step(state, outcome)
        assert not (state.phase is Phase.WATCHING and state.must_list)
        assert state.must_list or not before.must_list or "LISTED" in getattr(outcome, "name", "")
