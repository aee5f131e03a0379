"""A program with every part running: while it is idle, and as it ends."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.objects import config_map
from tests.support.waiting import eventually

EVERYTHING = """
import signal, sys, threading
from informer import Client, Controller, InformerFactory, LeaderElector, run

client = Client.from_kubeconfig(sys.argv[1])
factory = InformerFactory(client, watch_timeout=3600)
elector = LeaderElector("lock", client=client, lease_duration=9000, renew_deadline=6000, retry_period=3000)
maps, kinds = factory.informer("configmaps"), factory.informer_set(["secrets"])
kinds.for_each(lambda informer: None)
tenants = factory.informer("secrets", namespace_selector="kubernetes.io/metadata.name")
reconciled = threading.Event()

class Chatty(Controller):
    def reconcile(self, key, obj):
        reconciled.set()
"""

IDLE = """
def tell():
    reconciled.wait()
    print("idle", flush=True)
    sys.stdin.readline()
    signal.raise_signal(signal.SIGTERM)  # it lands on this thread, and not on the one that sleeps in run()

threading.Thread(target=tell, daemon=True).start()
run(factory, Chatty(maps, leader=elector, workers=3), port=0, host="127.0.0.1")
"""

ABRUPT = """
maps.add_handler(lambda delta: print("x" * 10_000, flush=True), resync=0.0001)
maps.add_handler(lambda delta: threading.Event().wait())
Chatty(maps, leader=elector, resync=0.0001).start()
elector.start()
reconciled.wait()
"""


def start(cluster, script):
    cluster.client.create(config_map("a"))
    command = [sys.executable, "-c", EVERYTHING + script, str(cluster.kubeconfig)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="counts each thread's wake-ups in /proc")
def test_an_idle_program_does_not_wake_and_still_hears_a_signal_on_any_thread(fake_cluster):
    with start(fake_cluster, IDLE) as program:
        try:
            assert program.stdout.readline() == "idle\n"
            process, first_seen = psutil.Process(program.pid), {}

            def has_slept_for_three_seconds():
                threads = [psutil.Process(each.id) for each in process.threads()]
                reading = tuple((sum(each.num_ctx_switches()), sum(each.cpu_times())) for each in threads)
                return time.monotonic() - first_seen.setdefault(reading, time.monotonic()) > 3

            eventually(lambda: _unless_a_thread_ended(has_slept_for_three_seconds))
            assert program.communicate("\n", timeout=20) == ("", "") and program.returncode == 0
        finally:
            program.send_signal(signal.SIGKILL)


def _unless_a_thread_ended(look):
    try:
        return look()
    except psutil.NoSuchProcess:
        return False


def test_a_program_that_ends_with_everything_running_exits_cleanly(fake_cluster):
    with start(fake_cluster, ABRUPT) as program:
        _, errors = program.communicate(timeout=60)

    assert (program.returncode, errors) == (0, "")
