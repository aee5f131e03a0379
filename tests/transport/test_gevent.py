"""Programs that gevent has patched, and gunicorn's workers."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from informer import LeaderElector
from tests.support.objects import config_map
from tests.support.waiting import eventually
from tests.transport.calls import run_program

PATCH = "from gevent import monkey; monkey.patch_all()\n"
IMPORT = "from informer import Client, InformerFactory, LeaderElector\n"
CONNECT = "client = Client.from_kubeconfig(sys.argv[1]); client.get('namespaces', 'default')\n"
# gevent warns that ssl was imported before the patch.
PRELUDE = "import os, sys, time, warnings; warnings.simplefilter('ignore')\n"

WORK = """
import gevent

namespace, ticks = sys.argv[2], []
gevent.spawn(lambda: [(ticks.append(1), gevent.sleep(0.001)) for _ in range(100_000)])
with InformerFactory(client) as factory, LeaderElector("a", client=client, namespace=namespace) as elector:
    informer = factory.informer("configmaps", namespace=namespace)
    informer.wait_for_sync(10)
    elector.wait_until_leader(10)

    def write(number):
        metadata = {"name": f"c{number}", "namespace": namespace}
        written = client.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
        informer.wait_for_write(written)

    gevent.joinall([gevent.spawn(write, number) for number in range(10)], raise_error=True)
    ticks.clear()
    for _ in range(20):
        client.get("namespaces", "default")
    print(len(informer), "other greenlets ran" if ticks else "a call blocked every greenlet")
"""
ORDERS = {
    "before the import": PATCH + IMPORT + CONNECT,
    "after the import": IMPORT + PATCH + CONNECT,
    "after a call": IMPORT + CONNECT + PATCH,
}


@pytest.mark.parametrize("when", ORDERS)
def test_a_program_works_whenever_gevent_patches_it(real_cluster, namespace, when):
    printed = run_program(PRELUDE + ORDERS[when] + WORK, real_cluster.kubeconfig, namespace, timeout=25)

    assert printed == "10 other greenlets ran"


def test_a_thread_that_began_before_the_patch_ends_quietly(fake_cluster):
    before = (
        "import threading; (io,) = (each for each in threading.enumerate() if 'io' in each.name.split())\n"
    )
    after = "client.close()\nwhile len(sys._current_frames()) > 1: time.sleep(0.01)\nprint(io.name)"

    printed = run_program(
        PRELUDE + IMPORT + CONNECT + before + PATCH + after, fake_cluster.kubeconfig, timeout=25
    )

    assert printed == "informer io"


@contextlib.contextmanager
def running(*arguments, **options):
    """A Python process, which is killed at the end together with its children."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


TIMINGS = {"lease_duration": 3, "renew_deadline": 2, "retry_period": 0.3}
FORK_AND_DIE = f"""
elector = LeaderElector("a", client=client, namespace=sys.argv[2], **{TIMINGS})
elector.start()
elector.wait_until_leader(20)
if os.fork():
    os._exit(0)
time.sleep(0.5)
print(elector.is_leader, client.get("namespaces", "default").name, flush=True)
time.sleep(120)
"""


def test_the_child_of_a_leader_that_died_does_not_renew_its_lease(real_cluster, namespace):
    program = PRELUDE + ORDERS["before the import"] + FORK_AND_DIE

    with running("-c", program, real_cluster.kubeconfig, namespace, stdout=subprocess.PIPE) as leader:
        assert leader.wait(30) == 0
        with LeaderElector("a", client=real_cluster.client, namespace=namespace, **TIMINGS) as standby:
            eventually(lambda: standby.is_leader, 15)

        assert leader.stdout.readline() == b"False default\n"


APP = """
import os
from informer import Client, InformerFactory

NAMESPACE = os.environ["NAMESPACE"]
client = Client()
factory = InformerFactory(client)
if os.environ["PRELOADED"] == "an informer":
    factory.informer("configmaps", namespace=NAMESPACE).wait_for_sync()

def app(environ, start_response):
    informer = factory.informer("configmaps", namespace=NAMESPACE)
    written = client.patch(informer.get("a", NAMESPACE), {"data": {"n": environ["PATH_INFO"]}})
    informer.wait_for_write(written, 10)
    start_response("200 OK", [])
    return [informer.get("a", NAMESPACE)["data"]["n"].encode()]
"""


@pytest.mark.parametrize("preloaded", ["a client", "an informer"])
@pytest.mark.parametrize("worker", ["sync", "gevent"])
def test_gunicorn_serves_from_a_preloaded_app_and_stops(real_cluster, namespace, tmp_path, worker, preloaded):
    real_cluster.client.create(config_map("a", namespace))
    (tmp_path / "service.py").write_text(APP)
    (tmp_path / "hooks.py").write_text("def post_worker_init(worker): worker.log.info('has booted')")
    variables = {"KUBECONFIG": str(real_cluster.kubeconfig), "NAMESPACE": namespace, "PRELOADED": preloaded}
    log = tmp_path / "log"

    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as stderr:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        flags = [
            "--preload",
            f"--config={tmp_path}/hooks.py",
            "--workers=2",
            f"--worker-class={worker}",
            f"--bind=fd://{fd}",
        ]
        options = {"env": os.environ | variables, "pass_fds": [fd], "stderr": stderr}
        with running(
            "-m", "gunicorn", *flags, f"--pythonpath={tmp_path}", "service:app", **options
        ) as server:
            try:
                # A worker that is still booting would miss the signal to stop.
                eventually(lambda: log.read_text().count("has booted") == 2)
                for number in range(6):
                    with urllib.request.urlopen(f"{url}/{number}", timeout=20) as reply:
                        assert reply.read() == b"/%d" % number
                server.terminate()

                assert server.wait(15) == 0
            finally:
                print(log.read_text())

    assert "Traceback" not in log.read_text()
