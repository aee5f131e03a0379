"""The library's threads: how many there are, what can hold them up, and when they start and end."""

import contextlib
import select
import socket
import threading

import pytest

from informer import InformerFactory, LeaderElector
from tests.support.objects import config_map
from tests.support.scripted import added, chunk
from tests.support.waiting import eventually
from tests.transport.calls import run_program
from tests.transport.test_transport_fork import child

PRELUDE = """
import asyncio, atexit, contextlib, gc, logging, sys, threading, time, psutil
from informer import EVERYTHING, Client, InformerFactory, LeaderElector

logging.getLogger("informer").setLevel(logging.ERROR)  # The server warns of deprecated kinds.
threads = psutil.Process().num_threads

def connect():
    return Client.from_kubeconfig(sys.argv[1])
"""

MANY = {
    "200 namespaces": "[factory().informer('configmaps', namespace=[f'n{n}' for n in range(200)])]",
    "every kind": "[factory().informer_set(EVERYTHING)]",
    "40 informers": "[f.informer('pods', label_selector=f'n={n}') for f in [factory()] for n in range(40)]",
    "20 clusters": "[factory().informer('configmaps') for _ in range(20)]",
}
COUNT = """
with contextlib.ExitStack() as stack:
    factory = lambda: stack.enter_context(InformerFactory(connect()))
    for each in %s:
        each.wait_for_sync()
    print(threads())
"""


@pytest.mark.parametrize("watched", MANY)
def test_a_process_has_at_most_ten_threads_however_much_it_watches(real_cluster, watched):
    assert int(run_program(PRELUDE + COUNT % MANY[watched], real_cluster.kubeconfig)) <= 10


@pytest.mark.parametrize("stage", ["list", "watch"])
@pytest.mark.parametrize("function", ["transform", "index"])
def test_slow_functions_delay_only_their_own_informers(proxy, namespace, function, stage):
    client, blocked, resume = proxy.client, set(), threading.Event()

    def informer_with(factory, number, wait):
        def transform(body):
            wait()
            return body

        options = {"namespace": namespace, "label_selector": f"n!={number}"}
        if function == "transform":
            return factory.informer("configmaps", transform=transform, **options)
        informer = factory.informer("configmaps", **options)
        informer.add_index("slow", lambda obj: (wait(), [obj.name])[1])
        return informer

    with InformerFactory(client) as factory, contextlib.ExitStack() as stack:
        stack.callback(resume.set)
        # There are more of them than a small pool has threads.
        slow = [informer_with(factory, n, lambda n=n: (blocked.add(n), resume.wait(60))) for n in range(12)]
        factory.wait_for_sync()
        if stage == "list":
            proxy.hold_watches()
        client.create(config_map("first", namespace))
        if stage == "list":
            for informer in slow:
                informer.relist()
        eventually(lambda: len(blocked) == 12)
        proxy.heal()

        others = [
            factory.informer("configmaps", namespace=namespace),
            informer_with(factory, 99, lambda: None),
        ]
        for informer in others:
            informer.wait_for_sync(20)
        second = client.create(config_map("second", namespace))
        for informer in others:
            informer.wait_for_write(second, 20)

        resume.set()
        for informer in slow:
            informer.wait_for_write(second, 20)


def test_a_watch_is_no_longer_read_while_its_transform_is_stuck(api, connect):
    server, resume = api(), threading.Event()
    event, sent = chunk(added("a", k="x" * 50_000)), 0

    with InformerFactory(connect(server.url)) as factory, contextlib.ExitStack() as stack:
        stack.callback(resume.set)
        factory.informer("configmaps", transform=lambda body: (resume.wait(60), body)[1])
        sock = server.watch().sock
        while sent < 100_000_000 and select.select([], [sock], [], 2)[1]:
            sent += sock.send(event[sent % len(event) :], socket.MSG_DONTWAIT)

        assert sent < 60_000_000  # The kernel's buffers take up to about 40 MB.


LATE = """
when, style, used = sys.argv[2:]
client = connect()
if used == "used before":
    client.get("configmaps", "a")
    client.close()  # The late call has to look the name up again.

def call():
    if when == "thread":
        threading.main_thread().join()
    if style == "blocking":
        print(client.get("configmaps", "a").name)
    else:
        print(asyncio.run(client.get_async("configmaps", "a")).name)

atexit.register(call) if when == "atexit" else threading.Thread(target=call).start()
"""


@pytest.mark.parametrize("used", ["used before", "never used"])
@pytest.mark.parametrize("style", ["blocking", "async"])
@pytest.mark.parametrize("when", ["thread", "atexit"])
def test_calls_by_host_name_work_after_the_main_thread_has_returned(api, kubeconfig, ca, when, style, used):
    path = kubeconfig(api(ca=ca, name="localhost").url.replace("127.0.0.1", "localhost"), ca=ca)

    assert run_program(PRELUDE + LATE, path, when, style, used) == "a"


def test_a_program_that_stops_nothing_exits_cleanly(real_cluster, namespace):
    program = """
client = connect()
InformerFactory(client).informer("configmaps").wait_for_sync()
(elector := LeaderElector("a", client=client, namespace=sys.argv[2])).start()
elector.wait_until_leader(20)
print(asyncio.run(client.get_async("namespaces", "default")).name)
"""

    assert run_program(PRELUDE + program, real_cluster.kubeconfig, namespace, timeout=30) == "default"


LAST_USER = """
def report_threads():
    deadline = time.monotonic() + 10
    while threads() > 1 and time.monotonic() < deadline:
        time.sleep(0.01)
    print(threads())

client = connect()
print(threads())
for _ in range(2):
    with client:
        client.get("namespaces", "default")
        asyncio.run(client.get_async("namespaces", "default"))
    report_threads()

with connect() as client, InformerFactory(client) as factory:
    informer = factory.informer("configmaps", namespace=sys.argv[2])
    with connect() as other, InformerFactory(other) as short_lived:
        short_lived.informer("secrets").wait_for_sync()
        with LeaderElector("a", client=other, namespace=sys.argv[2]) as elector:
            elector.wait_until_leader(20)
    body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": sys.argv[2]}}
    informer.wait_for_write(client.create(body), 20)
report_threads()

connect().get("namespaces", "default")  # Nobody closes this client.
gc.collect()
report_threads()
"""


def test_the_threads_start_at_first_use_and_end_with_their_last_user(real_cluster, namespace):
    assert run_program(PRELUDE + LAST_USER, real_cluster.kubeconfig, namespace).split() == ["1"] * 5


@pytest.mark.filterwarnings("ignore:This process.*fork:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own(real_cluster, namespace):
    client = real_cluster.client

    def work():
        with LeaderElector("child", client=client, namespace=namespace) as elector:
            elector.wait_until_leader(15)
            own = factory.informer("configmaps", namespace=namespace)
            own.wait_for_sync(15)
            own.wait_for_write(client.create(config_map("childs", namespace)), 15)

    with (
        InformerFactory(client) as factory,
        LeaderElector("a", client=client, namespace=namespace) as elector,
    ):
        informer = factory.informer("configmaps", namespace=namespace)
        informer.wait_for_sync()
        elector.wait_until_leader(20)

        with child(work):
            informer.wait_until(f"{namespace}/childs", bool, 20)

        informer.wait_for_write(client.create(config_map("parents", namespace)), 20)
        assert elector.is_leader
