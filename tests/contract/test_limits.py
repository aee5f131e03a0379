"""Past the limits on size and nesting: a clear error in `status`, bounded memory, and the cache kept."""

import itertools
import threading
import tracemalloc

import pytest

from informer._client import list_watch
from informer._client.list_watch import ListParser
from informer._model.rawjson import MAX_NESTING
from informer._transport import channel
from tests.contract.player import Player, body, event, page
from tests.support.waiting import eventually

MIB = 1 << 20
TOO_DEEP = b"[" * 500_000 + b"]" * 500_000


@pytest.fixture(autouse=True)
def _small_buffers_that_tracemalloc_sees(monkeypatch):
    monkeypatch.setattr(channel, "READ_AHEAD_BYTES", MIB // 2)
    monkeypatch.setattr(ListParser, "_reserve", staticmethod(bytearray))


@pytest.fixture
def player(tmp_path):
    player = Player(tmp_path)
    player.list = lambda call: [page(1, [body("kept", 1)])]
    return player


def endless(start):
    return itertools.chain([start], itertools.repeat(b"x" * (MIB // 16)))


def first_error(informer, provoke):
    """The error that `status` shows next, however briefly, and the most memory taken until then."""
    errors, shown = [], threading.Event()

    def look():
        if error := informer.status.last_error:
            errors.append(error)
            shown.set()

    tracemalloc.start()
    try:
        with informer._cache.state_changes.listening(look):
            provoke()
            assert shown.wait(60)
        return str(errors[0]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("pieces", "complaint"),
    [
        (lambda: endless(b'{"type":"ADDED","object":{"data":"'), "larger than the limit of 32 MiB"),
        (lambda: [event("ADDED", body("deep", 2, data=TOO_DEEP))], f"the limit of {MAX_NESTING} levels"),
    ],
    ids=["endless", "too deep"],
)
def test_an_event_past_a_limit_is_reported_and_the_informer_goes_on(player, pieces, complaint):
    with player.informer() as informer:
        error, peak = first_error(informer, lambda: player.play(pieces()))

        assert complaint in error
        assert peak < 1.5 * list_watch.MAX_EVENT_BYTES
        assert [obj.name for obj in informer] == ["kept"]
        eventually(lambda: sum("watch=true" in call.target for call in player.calls) > 1)
        player.play([event("ADDED", body("later", 3))])
        assert informer.wait_until("default/later", bool)


@pytest.mark.parametrize(
    ("pieces", "complaint"),
    [
        (lambda: endless(b'{"items":["'), "larger than the limit of 8 MiB"),
        (lambda: [page(2, [body("deep", 2, data=TOO_DEEP)])], f"the limit of {MAX_NESTING} levels"),
    ],
    ids=["endless", "too deep"],
)
def test_a_page_past_a_limit_is_reported_and_the_cache_is_kept(player, monkeypatch, pieces, complaint):
    monkeypatch.setattr(list_watch, "MAX_PAGE_BYTES", 8 * MIB)
    with player.informer() as informer:
        player.list = lambda call: pieces()

        error, peak = first_error(informer, informer.relist)

        assert complaint in error
        assert peak < 1.5 * list_watch.MAX_PAGE_BYTES
        assert [obj.name for obj in informer] == ["kept"]
        player.list = lambda call: [page(3, [body("later", 3)])]
        assert informer.wait_until("default/later", bool)


def test_a_page_that_is_too_large_is_asked_for_in_smaller_ones(player, monkeypatch):
    monkeypatch.setattr(list_watch, "MAX_PAGE_BYTES", MIB)
    player.list = lambda call: endless(b"{") if "limit=500" in call.target else [page(1, [body("small", 1)])]
    with player.informer() as informer:
        assert [obj.name for obj in informer] == ["small"]


def test_an_error_that_is_kept_in_status_does_not_keep_the_page_alive(player, monkeypatch):
    monkeypatch.setattr(list_watch, "MAX_PAGE_BYTES", 8 * MIB)
    with player.informer() as informer:
        replies = iter([endless(b"{")])
        player.list = lambda call: next(replies, None) or call.hang()
        tracemalloc.start()
        try:
            informer.relist()
            eventually(lambda: informer.status.last_error)
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert held < 2 * MIB


def test_the_largest_event_that_a_server_can_send_is_taken(player):
    with player.informer() as informer:
        player.play([event("ADDED", body("large", 2, data=b'{"a":"%b"}' % (rb"\u003c" * 3 * MIB)))])
        assert informer.wait_until("default/large", bool).at("data.a") == "<" * 3 * MIB
