"""What the async transport does in a way of its own. The other files here test both transports."""

import asyncio
import gzip
import os
import socket
import sys
import threading
import tracemalloc

import pytest
from kubernetes import client

from informer._auth.login import api_client_login
from informer._http.content import PIECE_BYTES
from informer._http.request import Request
from informer._http.transport import Transport
from informer._model.errors import ConfigError, Unreachable
from tests.http.test_transport_fork import child
from tests.support.scripted import CHUNKED, transport_for
from tests.support.twins import loop_on_a_thread, run_on
from tests.support.waiting import eventually

GZIP = [("Content-Encoding", "gzip")]


def fetch(transport, method="GET", path="/x", **options):
    return transport.twin.fetch(Request(method, path, **options))


def until(condition):
    return asyncio.to_thread(eventually, condition)


def test_two_hundred_writes_are_in_flight_at_once_on_no_thread(talk):
    threads = []
    together = threading.Barrier(200, lambda: threads.extend(threading.enumerate()), timeout=60)
    _, transport = talk(lambda call: (together.wait(), call.reply()))

    async def main():
        return await asyncio.gather(*(fetch(transport, "POST", body=b"{}") for _ in range(200)))

    assert asyncio.run(main()) == [b"ok"] * 200
    assert not [each.name for each in threads if each.name.startswith(("informer", "asyncio"))]


def test_a_crowd_leaves_files_for_the_program_and_few_connections_behind(serve, kubeconfig, monkeypatch):
    sysconf, together = os.sysconf, threading.Barrier(210, timeout=60)
    monkeypatch.setattr(os, "sysconf", lambda name: 420 if name == "SC_OPEN_MAX" else sysconf(name))
    monkeypatch.setattr("informer._http.async_pool._MAX_IDLE_LINKS", 5)
    most = []
    server = serve(lambda call: (together.wait(), call.reply()))
    transport = transport_for(kubeconfig(server.url))

    async def main():
        def count():
            most.append(len(transport.twin._pools[loop]._connector._acquired))

        loop = asyncio.get_running_loop()
        await asyncio.gather(*(fetch(transport, before_send=count) for _ in range(420)))
        await until(lambda: len(server.open) == 5)

    asyncio.run(main())

    assert max(most) == 210


def test_requests_share_one_connection_with_keepalive_probes(talk):
    server, transport = talk()

    async def main():
        for _ in range(20):
            await fetch(transport)
        [link] = transport.twin._pools[asyncio.get_running_loop()]._connector.links
        assert link.sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)

    asyncio.run(main())

    assert server.accepted == 1


def test_a_write_avoids_a_connection_that_was_closed_while_the_loop_stood_still(talk):
    server, transport = talk()

    async def main():
        await fetch(transport)
        server.drop_connections()
        eventually(lambda: not server.open)
        return await fetch(transport, "POST", body=b"{}")

    assert asyncio.run(main()) == b"ok"


def test_a_silence_ends_a_download_and_the_connections_kept_beside_it(talk):
    together = threading.Barrier(2, timeout=20)
    server, transport = talk(
        lambda call: call.send(CHUNKED) if call.target == "/slow" else (together.wait(), call.reply())
    )

    async def main():
        await asyncio.gather(fetch(transport), fetch(transport))
        with pytest.raises(Unreachable, match=r"0\.1 s of silence"):
            await fetch(transport, path="/slow", idle_timeout=0.1)
        await until(lambda: not server.open)

    asyncio.run(main())


def test_a_gzip_bomb_costs_little_memory_and_lets_other_tasks_run(talk):
    bomb = gzip.compress(bytes(20_000_000), 3)
    _, transport = talk(lambda call: call.reply(200, bomb, GZIP))
    story = []

    async def main():
        def consume(piece):
            story.append(len(piece))
            asyncio.get_running_loop().call_soon(story.append, 0)

        await fetch(transport)
        tracemalloc.start()
        try:
            await transport.twin.download(Request("GET", "/x"), consume)
            with pytest.raises(Unreachable, match="limit of 1,000,000 bytes"):
                await transport.twin.fetch(Request("GET", "/x"), 1_000_000)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert asyncio.run(main()) < 5_000_000
    assert sum(story) == 20_000_000
    assert max(sum(story[at : at + 3]) for at in range(len(story))) < 3 * PIECE_BYTES


def test_a_slow_plugin_holds_up_neither_the_loop_nor_a_thread_for_each_request(serve, kubeconfig, plugin):
    transport = transport_for(kubeconfig(serve().url, plugin.user))
    plugin.hold.touch()

    async def main():
        tasks = [asyncio.create_task(fetch(transport)) for _ in range(50)]
        await until(lambda: plugin.runs)
        assert sum(each.name.startswith("informer") for each in threading.enumerate()) <= 2
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        plugin.hold.unlink()
        return await fetch(transport)

    assert (asyncio.run(main()), len(plugin.runs)) == (b"ok", 1)


@pytest.mark.parametrize("how", ["hook", "subclass"])
def test_the_users_own_code_for_a_token_runs_off_the_loop(serve, how):
    threads = []

    class Mine(client.Configuration):
        def auth_settings(self):
            threads.append(threading.current_thread())
            return {}

    keys = {"authorization": "a", "BearerToken": "a"}
    configuration = (Mine if how == "subclass" else client.Configuration)(serve().url, keys)
    if how == "hook":
        configuration.refresh_api_key_hook = lambda _: threads.append(threading.current_thread())

    asyncio.run(fetch(Transport(api_client_login(client.ApiClient(configuration)))))

    assert threads and threading.current_thread() not in threads


def test_socks_without_its_package_names_the_package(kubeconfig, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_socks.async_.asyncio", None)
    path = kubeconfig("https://127.0.0.1:1", cluster={"proxy-url": "socks5://127.0.0.1:1"})

    with pytest.raises(ConfigError, match="python-socks"):
        asyncio.run(fetch(transport_for(path)))


@pytest.mark.filterwarnings("ignore:This process.*fork:DeprecationWarning")
def test_a_forked_child_neither_uses_nor_ends_nor_holds_its_parents_connection(talk):
    server, transport = talk()

    def work():
        transport.close()
        assert asyncio.run(fetch(transport, path="/child")) == b"ok"

    with loop_on_a_thread() as loop:
        run_on(loop, fetch)(transport)
        with child(work):
            eventually(lambda: len(server.calls) == 2)
            run_on(loop, fetch)(transport, "POST")
            transport.close()
            eventually(lambda: not server.open)

    before, childs, after = server.calls
    assert before.sock is after.sock is not childs.sock
