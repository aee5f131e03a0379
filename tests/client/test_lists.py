"""Lists that are long, large or interrupted."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from informer import Client, InformerFactory
from informer._client import list_watch
from informer._client.list_watch import ListParser
from tests.contract.player import Player, body, page
from tests.fuzz.test_parsers import documents, steady
from tests.support.objects import config_map
from tests.support.scripted import CHUNKED, ApiServer, chunk, document, replace, succeed
from tests.support.waiting import eventually

NAMES = [f"c{number}" for number in range(6)]


def is_later_page(request):
    return "continue" in request.query


def names_in(client, namespace="default", **options):
    with InformerFactory(client, page_size=2) as factory:
        informer = factory.informer("configmaps", namespace=namespace, **options)
        informer.wait_for_sync(20)
        return [obj.name for obj in informer.list()]


def pages_asked(proxy):
    return [each.query for each in proxy.requests if each.path.endswith("/configmaps") and not each.is_watch]


@pytest.fixture
def filled(real_cluster, namespace):
    for name in NAMES:
        real_cluster.client.create(config_map(name, namespace, data={"k": "x" * 3000}))
    return namespace


@pytest.mark.parametrize("metadata_only", [False, True])
def test_when_tokens_expire_the_list_is_read_in_one_reply(proxy, filled, metadata_only):
    proxy.fail_next(410, times=1000, match=is_later_page)

    assert names_in(proxy.client, filled, metadata_only=metadata_only) == NAMES
    assert [query.get("limit") for query in pages_asked(proxy)] == ["2", "2", None]


@pytest.mark.parametrize("fault", [429, 500, 503, "cut"])
def test_a_page_that_fails_passingly_is_asked_for_again_with_its_token(proxy, filled, fault):
    if fault == "cut":
        proxy.cut_next(100, is_later_page)
    else:
        proxy.fail_next(fault, match=is_later_page)

    assert names_in(proxy.client, filled) == NAMES
    first, failed, again, *_ = (query.get("continue") for query in pages_asked(proxy))
    assert first is None and failed == again


def test_a_page_that_keeps_failing_ends_the_list(proxy, filled):
    proxy.fail_next(500, times=1000, match=is_later_page)

    with InformerFactory(proxy.client, page_size=2) as factory:
        informer = factory.informer("configmaps", namespace=filled)

        assert eventually(lambda: informer.status.last_error).status == 500
        assert not informer.synced


def test_items_taken_before_a_page_broke_are_not_taken_twice(tmp_path, either_client):
    names = [f"n{number}" for number in range(2000)]
    later = page(1, [body(name, 1, data=b'"%b"' % (b"x" * 3000)) for name in names])
    broken = []

    def reply(call):
        if "continue" not in call.query:
            yield b'{"metadata":{"continue":"t"},"items":[]}'
        elif not broken:
            broken.append(call)
            yield later[:-5000]
            call.hang_up()
        else:
            yield later

    with contextlib.closing(player := Player(tmp_path)):
        player.list = reply
        assert [obj.name for obj in player.client.list("configmaps")] == names


@pytest.mark.parametrize("method", ["list", "informer"])
def test_a_list_in_one_reply_may_be_larger_than_the_limit_for_a_page(tmp_path, method):
    def reply(call):
        if "limit" in call.query:
            yield b'{"metadata":{"continue":"t"},"items":[]}'
            return
        yield b'{"metadata":{"resourceVersion":"1"},"items":['
        for number in range(280):  # Clients drop managedFields, so little of this is kept.
            fields = b'"managedFields":[{"manager":"%b"}],"name"' % (b"x" * 1_000_000)
            yield b"," * bool(number) + body(f"n{number}", 1).replace(b'"name"', fields)
        yield b"]}"

    def answer(call):
        if "continue" in call.query:
            return call.reply(410, {"kind": "Status", "reason": "Expired"})
        if call.is_watch:
            return succeed(call)
        call.send(CHUNKED)
        for piece in reply(call):
            call.send(chunk(piece))
        return call.send(chunk(b""))

    with contextlib.closing(ApiServer(answer)) as server:
        client = Client.from_kubeconfig(replace(tmp_path / "config", document(server.url)))

        assert len(client.list("configmaps") if method == "list" else names_in(client)) == 280


@pytest.mark.usefixtures("no_collections")
def test_other_tasks_run_while_list_async_reads_a_large_page(tmp_path):
    text = page(1, [body(f"n{number}", 1, data=b'"%b"' % (b"x" * 600)) for number in range(30_000)])

    async def main(client):
        await client.list_async("configmaps", label_selector="warm=up")
        # The loop's own CPU time does not depend on how busy the machine is.
        listing, moments = asyncio.create_task(client.list_async("configmaps")), [time.thread_time()]
        began = time.process_time()
        while not listing.done():
            await asyncio.sleep(0.001)
            moments.append(time.thread_time())
        longest = max(after - before for before, after in itertools.pairwise(moments))
        return len(listing.result()), longest / (time.process_time() - began)

    with contextlib.closing(player := Player(tmp_path)):
        player.list = lambda call: [page(1, []) if "warm" in call.target else text]
        count, longest_share = asyncio.run(main(player.client))

    assert count == 30_000 and longest_share < 0.25


def test_after_a_list_with_no_version_the_watch_names_none(tmp_path):
    player = Player(tmp_path)
    player.list = lambda call: [b'{"metadata":{},"items":[%b]}' % body("a", 1)]

    with player.informer() as informer:
        watch, *_ = eventually(lambda: [call for call in player.calls if call.is_watch])

        assert len(informer) == 1 and "resourceVersion" not in watch.query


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
        patch.setattr(list_watch, "WINDOW_BYTES", window)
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
