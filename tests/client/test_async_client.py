"""What only the async twins have to get right: loops, tasks, forks and exits."""

import asyncio
import gc
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import Client, NotFound, finalizers
from informer._client.guarded import read_again
from informer._runtime.cancelling import Cancelled, CancelScope
from informer._transport.channel import AsyncChannel
from tests.client.test_call_options import generated, observed
from tests.support.objects import config_map
from tests.support.twins import VERBS, loop_on_a_thread, run_on
from tests.support.waiting import eventually


def posts(proxy):
    return [request for request in proxy.requests if request.method == "POST"]


def test_twins_take_the_same_arguments():
    for owner, name in [*((Client, verb) for verb in VERBS), (finalizers, "add"), (finalizers, "remove")]:
        assert inspect.signature(getattr(owner, name)) == inspect.signature(getattr(owner, f"{name}_async"))


def test_two_hundred_first_calls_read_discovery_once(proxy, namespace):
    async def main():
        calls = [proxy.client.get_async("cm", "a", namespace) for _ in range(200)]
        return await asyncio.gather(*calls, return_exceptions=True)

    proxy.fail_next(
        404,
        times=200,
        match=lambda request: "configmaps" in request.path,
        body={"kind": "Status", "details": {"name": "a"}},
    )

    assert {type(each) for each in asyncio.run(main())} == {NotFound}
    assert [request.path for request in proxy.requests if "configmaps" not in request.path] == [
        "/api",
        "/apis",
    ]


def test_a_cancelled_create_counts_as_unanswered_and_its_connection_is_closed(proxy, namespace):
    client, observer = observed(proxy.client)

    async def main():
        await client.list_async("cm", namespace)
        proxy.partition()
        task = asyncio.create_task(client.create_async(generated(namespace)))
        await asyncio.to_thread(eventually, lambda: posts(proxy))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(eventually, lambda: not proxy._connections)

    asyncio.run(main())

    assert observer.told == ["POST", "POST", ("configmaps", namespace)]


def test_a_stop_ends_the_lookups_of_the_layers_above(proxy, namespace):
    obj = proxy.client.create(config_map("a", namespace))
    client, _ = observed(proxy.client, cancel := CancelScope())
    proxy.partition()
    before = len(proxy.requests)

    async def main():
        both = asyncio.gather(
            # Tests share the cluster, so only a kind that no test installs is sure to need discovery.
            client.list_async("neverinstalled"),
            read_again(client._rest.call(AsyncChannel), obj),
            return_exceptions=True,
        )
        await asyncio.to_thread(
            lambda: (eventually(lambda: len(proxy.requests) == before + 2), cancel.cancel())
        )
        return await asyncio.wait_for(both, 5)

    assert [type(each) for each in asyncio.run(main())] == [Cancelled, Cancelled]
    assert "/api" in [request.path for request in proxy.requests[before:]]


def test_one_client_serves_several_loops_at_once_and_in_turn(real_cluster, namespace):
    client, together = Client.from_kubeconfig(real_cluster.kubeconfig), threading.Barrier(3, timeout=20)

    async def main():
        await client.create_async(generated(namespace))
        together.wait()
        await client.create_async(generated(namespace))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: asyncio.run(main()), range(6)))

    assert len(client.list("cm", namespace)) == 12


@pytest.mark.parametrize("end", ["async with", "the client is dropped", "the loop ends"])
def test_connections_end_with_the_client_or_the_loop(proxy, namespace, end):
    clients = [Client.from_kubeconfig(proxy.kubeconfig)]

    async def main():
        await clients[0].list_async("cm", namespace)
        assert proxy._connections
        if end == "async with":
            async with clients[0]:
                pass
            eventually(lambda: not proxy._connections)
        elif end == "the client is dropped":
            clients.clear()
            await asyncio.to_thread(eventually, lambda: (gc.collect(), not proxy._connections)[1])

    asyncio.run(main())

    eventually(lambda: not proxy._connections)


def test_a_list_is_read_in_pages_and_again_when_its_token_expires(proxy, namespace, monkeypatch):
    monkeypatch.setattr("informer._client.api_call._PAGE_SIZE", 2)
    created = [proxy.client.create(config_map(name, namespace)) for name in "abcde"]

    with loop_on_a_thread() as loop:
        for status in (503, 410):
            proxy.fail_next(status, match=lambda request: "continue" in request.query)
            assert run_on(loop, proxy.client.list_async)("cm", namespace) == created


ENDINGS = {
    "run": "asyncio.run(work())",
    "closed by hand": "used_loop().close(); used_loop().close()",
    "closed and dropped": "used_loop().close(); del client",
    "stopped": "atexit.register(lambda: loop.close()); loop = used_loop()",
    "forked": """
loop = used_loop()
warnings.filterwarnings("ignore", "This process")
if (pid := os.fork()) == 0:
    client.close()
    asyncio.run(work())
    warnings.filterwarnings("ignore", "unclosed event loop|unclosed <socket.*(AF_UNIX|family=1)")
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
loop.run_until_complete(work())
loop.close()
""",
}
PROGRAM = """
import asyncio, atexit, gc, os, selectors, sys, warnings
from informer import Client
client = Client.from_kubeconfig(sys.argv[1])
async def work():
    await client.get_async("namespaces", "default", timeout=20)
def used_loop():
    # A forked child would share an epoll set, and take the parent's wake-up pipe out of it at exit.
    (loop := asyncio.SelectorEventLoop(selectors.PollSelector())).run_until_complete(work())
    return loop
"""


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_that_never_closes_its_client_gets_no_warning(real_cluster, ending):
    program = f"{PROGRAM}\n{ENDINGS[ending]}\ngc.collect()"
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", program, real_cluster.kubeconfig]

    done = subprocess.run(command, capture_output=True, text=True, timeout=100)

    assert (done.returncode, done.stderr) == (0, "")


def test_an_exit_with_a_plain_connection_on_a_closed_loop_gives_no_warning(fake_cluster):
    program = (
        "import asyncio, sys, informer; client = informer.Client.from_kubeconfig(sys.argv[1]);"
        "loop = asyncio.new_event_loop(); loop.run_until_complete(client.list_async('cm')); loop.close()"
    )
    command = [sys.executable, "-X", "dev", "-c", program, fake_cluster.kubeconfig]

    done = subprocess.run(command, capture_output=True, text=True, timeout=100)

    assert (done.returncode, done.stderr) == (0, "")


def test_a_first_call_opens_no_file_on_the_loop(real_cluster):
    program = f"""{PROGRAM}
async def main():
    opened, loop = [], asyncio.get_running_loop()
    sys.addaudithook(lambda event, args: event == "open" and asyncio._get_running_loop() is loop
                     and opened.append(args[0]))
    await work()
    await client.list_async("namespaces")
    print(opened)
asyncio.run(main())
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program, real_cluster.kubeconfig], text=True) == "[]\n"
    )
