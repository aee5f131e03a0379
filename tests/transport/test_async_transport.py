"""What async calls promise beyond their blocking twins. The other files here test both."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubernetes.client import ApiClient, Configuration

from informer import Client
from informer._transport.connections import IO_THREAD
from tests.support.objects import config_map
from tests.support.scripted import succeed
from tests.support.waiting import eventually
from tests.transport.calls import get, run_program


def library_threads(threads):
    return [each.name for each in threads if each.name.startswith(("informer", "asyncio"))]


def test_two_hundred_writes_are_in_flight_at_once_without_a_thread_for_each(talk):
    threads = []
    together = threading.Barrier(200, lambda: threads.extend(threading.enumerate()), timeout=60)
    _, client = talk(lambda call: (together.wait(), succeed(call)))

    async def main():
        return await asyncio.gather(*(client.create_async(config_map("a")) for _ in range(200)))

    assert [obj.name for obj in asyncio.run(main())] == ["a"] * 200
    assert len(library_threads(threads)) <= 3


CROWD = """
import asyncio, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (420, 420))
from informer import Client

async def main():
    async with Client.from_kubeconfig(sys.argv[1]) as client:
        calls = asyncio.gather(*(client.get_async("configmaps", "a") for _ in range(800)))
        while not calls.done():
            for file in [open("/dev/null") for _ in range(100)]:
                file.close()
            await asyncio.sleep(0.01)
        print(len(calls.result()))

asyncio.run(main())
"""


def test_a_crowd_of_calls_leaves_files_for_the_program(api, kubeconfig):
    server = api(lambda call: (threading.Event().wait(0.2), succeed(call)))

    assert run_program(CROWD, kubeconfig(server.url)) == "800"


def test_a_write_avoids_a_connection_that_was_closed_while_the_loop_stood_still(talk):
    server, client = talk()

    async def main():
        await client.get_async("configmaps", "a")
        server.drop_connections()
        eventually(lambda: not server.open)
        return await client.create_async(config_map("a"))

    assert asyncio.run(main()).name == "a"


def test_a_slow_plugin_takes_no_thread_for_each_call_and_cancelled_writes_are_not_sent(
    api, connect, ca, plugin
):
    server = api(ca=ca)
    client = connect(server.url, plugin.user, ca=ca)
    plugin.hold.touch()

    async def main():
        tasks = [asyncio.create_task(client.create_async(config_map("a"))) for _ in range(50)]
        await asyncio.to_thread(eventually, lambda: plugin.runs)
        assert sum(each.name.startswith("informer") for each in threading.enumerate()) <= 4
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        plugin.hold.unlink()
        return await client.get_async("configmaps", "a")

    assert (asyncio.run(main()).name, len(plugin.runs)) == ("a", 1)
    assert [call.method for call in server.calls] == ["GET"]


@pytest.mark.parametrize("how", ["hook", "subclass"])
def test_the_users_own_code_for_a_token_runs_on_no_event_loop(api, how):
    loops = []

    def note_the_loop(*_):
        loops.append(asyncio._get_running_loop())
        return {}

    class Mine(Configuration):
        auth_settings = note_the_loop

    keys = {"authorization": "a", "BearerToken": "a"}
    configuration = (Mine if how == "subclass" else Configuration)(api().url, keys)
    if how == "hook":
        configuration.refresh_api_key_hook = note_the_loop

    with Client(ApiClient(configuration)) as client:
        asyncio.run(client.get_async("configmaps", "a"))

    assert set(loops) == {None}


def test_a_call_that_is_garbage_collected_takes_no_lock_and_gives_up_its_connection(api, connect):
    server = api()
    client = connect(server.url)
    get(client)
    server.answer = lambda call: call.sock.recv(1)
    call, context = client.get_async("configmaps", "unanswered"), contextvars.copy_context()

    async def begin():
        context.run(call.send, None)

    asyncio.run(begin())
    eventually(lambda: len(server.calls) == 2)

    # The collector closes a coroutine at any allocation, even on a thread that is holding this lock.
    with ThreadPoolExecutor() as pool, IO_THREAD._lock:
        pool.submit(context.run, call.close).result(5)

    eventually(lambda: not server.open)
