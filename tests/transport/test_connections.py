"""Connections under strain: few files, interrupts, silence, and drops."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import InformerFactory, LeaderElector, Unreachable
from tests.support.objects import config_map
from tests.support.scripted import succeed
from tests.support.waiting import eventually
from tests.transport.calls import get, run_program

FEW_FILES = """
import asyncio, collections, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
from informer import Client, InformerFactory

async def main(kubeconfig, beside):
    clients = [Client.from_kubeconfig(kubeconfig) for _ in range(3 if beside == "other clients" else 1)]
    async with InformerFactory(clients[0]) as factory:
        kinds = ["configmaps", "secrets", "pods", "services"] if beside == "informers that end" else []
        informers = [await factory.informer_async(kind, namespace="kube-public") for kind in kinds]
        await factory.wait_for_sync_async()
        calls = []
        for _ in range(4):
            for number in range(1000):
                client = clients[number % len(clients)]
                calls.append(asyncio.create_task(client.get_async("namespaces", "default")))
            if informers:
                await asyncio.sleep(0)
                await asyncio.to_thread(factory.remove, informers.pop())
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    print(dict(collections.Counter(getattr(each, "name", None) or str(each)[-150:] for each in outcomes)))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("beside", ["informers that end", "other clients"])
def test_four_thousand_waiting_calls_succeed_with_four_hundred_files(real_cluster, beside):
    assert run_program(FEW_FILES, real_cluster.kubeconfig, beside, timeout=120) == "{'default': 4000}"


@pytest.mark.parametrize("ending", ["informer", "factory", "elector"])
def test_only_its_owner_closes_a_clients_connections(api, connect, ending):
    together = threading.Barrier(5, timeout=20)
    server = api(lambda call: (call.path.endswith("/together") and together.wait(), succeed(call)))
    client = connect(server.url)
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(get, [client] * 5, ["together"] * 5))
    kept = [call.sock for call in server.calls]

    if ending == "elector":
        server.answer = lambda call: call.reply(403) if "/leases" in call.path else succeed(call)
        with LeaderElector("a", client=client) as elector:
            eventually(lambda: elector.last_error)
    else:
        with InformerFactory(client) as factory:
            informer = factory.informer("configmaps")
            watch = server.watch()
            if ending == "informer":
                factory.remove(informer)
                eventually(lambda: watch.sock.fileno() == -1)
    get(client)

    assert server.calls[-1].sock in kept


def test_an_idle_connection_is_closed_soon_after_the_last_informer_has_stopped(api, connect):
    server = api()

    with InformerFactory(client := connect(server.url)) as factory:
        factory.informer("configmaps")
        server.watch()
        get(client)

    eventually(lambda: not server.open)  # Beside an informer, the connection would be kept for 50 s.


def test_a_factory_closes_the_client_that_it_made(api, kubeconfig, monkeypatch):
    server = api()
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig(server.url)))

    with InformerFactory() as factory:
        factory.informer("configmaps")
        server.watch()
        get(factory.client)

    eventually(lambda: not server.open)


INTERRUPTED = """
import collections, random, signal, sys, warnings
from informer import Client

def interrupt(*_):
    global fired
    fired = True
    raise KeyboardInterrupt

def note_ignored(_):  # Python itself drops an exception that is raised in a finalizer.
    global ignored
    ignored = True

def call_until_interrupted():  # In Python 3.13.0, a `try` round a loop misses a signal at the loop's end.
    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.005))
    while not fired:
        client.get("configmaps", "a", timeout=10)

# An interrupt can come between the making of a coroutine and its first step.
warnings.filterwarnings("ignore", "coroutine .* was never awaited")
signal.signal(signal.SIGALRM, interrupt)
sys.unraisablehook = note_ignored
wrong = collections.Counter()
with Client.from_kubeconfig(sys.argv[1]) as client:
    client.get("configmaps", "a")
    for _ in range(1500):
        fired = ignored = False
        try:
            call_until_interrupted()
            if not ignored:
                wrong["swallowed"] += 1
        except KeyboardInterrupt:
            pass
        except Exception as error:
            signal.setitimer(signal.ITIMER_REAL, 0)
            wrong[repr(error)] += 1
    print(dict(wrong), client.get("configmaps", "a", timeout=10).name)
"""


def test_ctrl_c_at_any_moment_of_a_blocking_call_is_a_keyboard_interrupt(api, kubeconfig):
    # A real server is so slow that nearly every interrupt would arrive while the call merely waits.
    server = api(lambda call: succeed(call, [(f"X-{number}", "a") for number in range(20)]))

    assert run_program(INTERRUPTED, kubeconfig(server.url)) == "{} a"


@pytest.mark.parametrize("limit", ["asyncio.timeout", "timeout="])
def test_one_failure_retires_the_connections_that_have_gone_silent(real_cluster, link_to, limit):
    link, client = link_to(real_cluster)

    async def fails():
        try:
            async with asyncio.timeout(1 if limit == "asyncio.timeout" else None):
                await client.get_async("namespaces", "default", timeout=1 if limit == "timeout=" else None)
        except TimeoutError:
            return True
        return False

    async def main():
        while len(link.open) < 15:
            await asyncio.gather(*(client.get_async("namespaces", "default") for _ in range(30)))
        link.silence()
        return [await fails() for _ in range(15)]

    assert not any(asyncio.run(main())[1:])


@pytest.mark.parametrize("verb", ["create", "update", "patch", "delete"])
def test_no_write_is_sent_twice_when_its_pooled_connection_drops(proxy, namespace, either_client, verb):
    client, body = proxy.client, config_map("a", namespace)
    client.create(body)
    proxy.before_next(lambda request: request.method != "GET", proxy.cut)
    proxy.requests.clear()

    with pytest.raises(Unreachable, match="may have been applied"):
        getattr(client, verb)(*([body, {}] if verb == "patch" else [body]))

    assert len([request for request in proxy.requests if request.method != "GET"]) == 1


@pytest.mark.parametrize("watch_timeout", [1, 2])
def test_a_short_watch_timeout_is_refused_or_still_gets_bookmarks(real_cluster, namespace, watch_timeout):
    """Without bookmarks, a selective watch resumes from a version that ages until it forces a relist."""
    client = real_cluster.client
    try:
        factory = InformerFactory(client, watch_timeout=watch_timeout)
    except ValueError as error:
        least = re.search(r"at least (\d+(\.\d+)?)", str(error))[1]
        factory = InformerFactory(client, watch_timeout=float(least))

    with factory:
        informer = factory.informer("configmaps", namespace=namespace, label_selector="picked=yes")
        informer.wait_for_sync()
        unseen = client.create(config_map("other", namespace))

        eventually(lambda: int(informer.status.resource_version) >= int(unseen.resource_version), 15)
