"""Lists that are long, large or interrupted."""

import asyncio
import contextlib
import json
import subprocess
import sys
from collections import Counter
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from informer import ApiError
from informer._client import list_parser, lister_watcher
from informer._client.list_parser import ListParser
from informer._client.lister_watcher import ListerWatcher, Pager
from informer._http.channel import AsyncChannel
from informer._model.object import read_head
from informer._runtime.cancellation import Cancellation
from informer._runtime.fronts import inner
from tests.contract.player import Player, body, page
from tests.fuzz.test_parsers import documents, steady
from tests.support.objects import config_map

NAMES = [f"c{number}" for number in range(6)]


def is_later_page(request):
    return "continue" in request.query


def lister_of(client, namespace="default", **options):
    return ListerWatcher(inner(client).transport, f"/api/v1/namespaces/{namespace}/configmaps", {}, **options)


def names_in(lister, page_size=2):
    names = []

    def start():
        names.clear()
        return lambda item: names.append(read_head(item).name)

    Pager(page_size).read_all(lister, start)
    return names


@pytest.fixture
def filled(real_cluster, namespace):
    for name in NAMES:
        real_cluster.client.create(config_map(name, namespace, data={"k": "x" * 3000}))
    return namespace


@pytest.mark.parametrize("metadata_only", [False, True])
def test_when_tokens_expire_the_list_is_read_in_one_reply_larger_than_the_limit(
    proxy, filled, monkeypatch, metadata_only
):
    monkeypatch.setattr(lister_watcher, "MAX_PAGE_BYTES", 10_000)
    lister = lister_of(proxy.client, filled, metadata_only=metadata_only)
    stream = lister.transport.pieces

    @contextlib.contextmanager
    def in_small_pieces(*args, **options):
        with stream(*args, **options) as pieces:
            yield (piece[at : at + 500] for piece in pieces for at in range(0, len(piece), 500))

    monkeypatch.setattr(lister.transport, "pieces", in_small_pieces)
    proxy.fail_next(410, times=1000, match=is_later_page)

    assert names_in(lister) == NAMES
    assert [request.query.get("limit") for request in proxy.requests] == ["2", "2", None]


@pytest.mark.parametrize("fault", [429, 500, 503, "cut"])
def test_a_page_that_fails_passingly_is_asked_for_again_with_its_token(proxy, filled, fault):
    if fault == "cut":
        proxy.cut_next(100, is_later_page)
    else:
        proxy.fail_next(fault, match=is_later_page)

    assert names_in(lister_of(proxy.client, filled)) == NAMES
    first, failed, again, _ = (request.query.get("continue") for request in proxy.requests)
    assert first is None and failed == again


def test_a_page_that_keeps_failing_ends_the_list(proxy, filled):
    proxy.fail_next(500, times=1000, match=is_later_page)
    with pytest.raises(ApiError, match="500"):
        names_in(lister_of(proxy.client, filled))


def test_items_taken_before_a_page_broke_are_not_taken_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(list_parser, "WINDOW_BYTES", 1000)
    names = [f"n{number}" for number in range(400)]
    later = page(1, [body(name, 1, data=b'"%b"' % (b"x" * 3000)) for name in names])

    def reply(call):
        if "continue" not in call.target:
            yield b'{"metadata":{"continue":"t"},"items":[]}'
        elif len(player.calls) == 2:
            yield later[:-5000]
            call.hang_up()
        else:
            yield later

    with contextlib.closing(player := Player(tmp_path)):
        player.list = reply
        assert names_in(lister_of(player.client)) == names


def test_other_tasks_get_turns_while_a_large_page_is_read_on_a_loop(tmp_path):
    text = page(1, [body(f"n{number}", 1, data=b'"%b"' % (b"x" * 6000)) for number in range(1000)])
    turn, taken_in = [0], Counter()

    async def count_turns():
        while True:
            turn[0] += 1
            await asyncio.sleep(0)

    async def main(lister):
        counting = asyncio.create_task(count_turns())
        await lister.read_pages(AsyncChannel(lister.transport), None, lambda item: taken_in.update(turn))
        counting.cancel()

    with contextlib.closing(player := Player(tmp_path)):
        player.list = lambda call: [text]
        asyncio.run(main(lister_of(player.client)))

    assert taken_in.total() == 1000 and max(taken_in.values()) < 200


def test_a_list_with_no_version_gives_none_and_its_watch_names_none(tmp_path):
    with contextlib.closing(player := Player(tmp_path)):
        player.list = lambda call: [b'{"metadata":{},"items":[%b]}' % body("a", 1)]
        lister = lister_of(player.client)

        assert Pager(5).read_all(lister, lambda: read_head) == ""
        with lister.watch("", 5, Cancellation()):
            query = parse_qs(urlsplit(player.calls[-1].target).query, keep_blank_values=True)
        assert "watch" in query and "resourceVersion" not in query


@steady
@given(
    st.lists(documents | st.just({"x": [{}, {"metadata": 1}], "items": [{}, {}]}), max_size=12),
    st.sampled_from([{"separators": (",", ":")}, {"indent": 1}, {"sort_keys": True}]),
    st.integers(1, 300),
    st.integers(1, 50),
)
def test_items_come_out_whole_wherever_the_window_ends(contents, style, window, step):
    items = [{"metadata": {"name": "a"}, **each} for each in contents]
    text = json.dumps({"metadata": {"resourceVersion": "7"}, "items": items, "z": [{}, {}]}, **style).encode()
    taken = []

    def take(item):
        taken.append({name: json.loads(bytes(value)) for name, value in item.items()})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(list_parser, "WINDOW_BYTES", window)
        parser = ListParser(1 << 20)
        for at in range(0, len(text), step):
            parser.feed(text[at : at + step], take)

        assert parser.finish(take).resource_version == "7"
    assert taken == items


UNDER_A_CAP = """
import resource, sys, psutil
from informer import Client, InformerFactory

with InformerFactory(Client.from_kubeconfig(sys.argv[1])) as factory:
    factory.client.list("configmaps", label_selector="warm=up")
    cap = psutil.Process().memory_info().data + (128 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    informer = factory.informer("configmaps", transform=lambda body: {"size": len(body["data"]["k"])})
    informer.wait_for_sync(30)
    print(sum(obj["size"] for obj in informer))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mapped memory against the cap")
def test_a_page_of_300_mb_is_read_with_128_mb_to_spare(tmp_path):
    def reply(call):
        yield b'{"metadata":{"resourceVersion":"1"},"items":['
        for number in range(0 if "warm" in call.target else 200):
            yield b"," * bool(number) + body(f"n{number}", 1, data=b'{"k":"%b"}' % (b"x" * 1_500_000))
        yield b"]}"

    with contextlib.closing(player := Player(tmp_path)):
        player.list = reply
        command = [sys.executable, "-c", UNDER_A_CAP, tmp_path / "kubeconfig"]
        assert int(subprocess.check_output(command, cwd=tmp_path)) == 200 * 1_500_000
