import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from informer._model.errors import ConfigError
from informer.testing import FakeCluster
from tests.conformance.harness import Api, named, version_of
from tests.support.waiting import eventually


def fake_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("fake-cluster")}


def port_of(cluster):
    return int(cluster.url.rpartition(":")[2])


def sockets_on(port):
    return [c for c in psutil.Process().net_connections("tcp") if c.laddr.port == port]


def connect(cluster):
    return closing(HTTPConnection("127.0.0.1", port_of(cluster), timeout=30))


def test_stop_leaves_no_thread_socket_or_file_whatever_the_clients_are_doing():
    before = fake_threads()
    with FakeCluster() as cluster, Api(cluster, "stop") as api, connect(cluster) as half_sent:
        port, kubeconfig = port_of(cluster), cluster.kubeconfig
        api.watch(api.path("secrets"))  # idle
        api.watch(api.config_maps)  # never read, so the fake blocks while writing to it
        for index in range(20):
            api.send("POST", api.config_maps, {**named(f"big-{index}"), "data": {"k": "x" * 900_000}})
        half_sent.request("POST", api.config_maps, headers={"Content-Length": "10"})

        cluster.stop()

        assert (fake_threads() - before, sockets_on(port), kubeconfig.exists()) == (set(), [], False)


def test_a_client_that_hangs_up_frees_its_idle_watch(fake_cluster):
    before = fake_threads()
    with connect(fake_cluster) as http:
        http.request("GET", "/api/v1/pods?watch=1")
        with http.getresponse():
            assert fake_threads() - before
    eventually(lambda: not fake_threads() - before)
    assert len(sockets_on(port_of(fake_cluster))) == 1


def test_one_connection_serves_chunked_bodies_and_goes_on_after_a_watch(fake_cluster):
    with connect(fake_cluster) as http:
        http.request("POST", "/api/v1/namespaces", iter([b'{"metadata":', b'{"name":"a"}}']))
        assert b'"name":"a"' in http.getresponse().read()
        first = http.sock
        http.request("GET", "/api/v1/namespaces?watch=1&timeoutSeconds=1&fieldSelector=metadata.name%3Da")
        assert http.getresponse().read().count(b"ADDED") == 1
        http.request("GET", "/readyz")
        assert (http.getresponse().read(), http.sock) == (b"ok", first)


@pytest.mark.parametrize(
    "text", [b"GET / x HTTP/1.1\r\n\r\n", b"POST / HTTP/1.1\r\nContent-Length: x\r\n\r\n"]
)
def test_broken_http_gets_400(fake_cluster, text):
    with socket.create_connection(("127.0.0.1", port_of(fake_cluster)), timeout=30) as client:
        client.sendall(text)
        with client.makefile("rb") as reply:
            assert reply.readline().startswith(b"HTTP/1.1 400")


def test_concurrent_writers_lose_no_update_and_a_watch_sees_each_once_in_order(fake_cluster):
    with Api(fake_cluster, "race") as api:
        path = f"{api.config_maps}/count"
        api.post(api.config_maps, {**named("count"), "data": {"n": "0"}})
        watch = api.watch(api.config_maps)

        def increment(_):
            while True:
                obj = api.send("GET", path).body
                if api.send("PUT", path, {**obj, "data": {"n": str(int(obj["data"]["n"]) + 1)}}).code != 409:
                    return

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(increment, range(60)))
        watch.expect(*["MODIFIED count"] * 60)
        assert [int(obj["data"]["n"]) for obj in watch.events] == list(range(1, 61))
        assert version_of(api.get(path)) == version_of(watch.events[-1])


def test_it_starts_once_and_says_so_when_it_is_not_running():
    cluster = FakeCluster()
    with pytest.raises(ConfigError, match="not running"):
        _ = cluster.client
    with cluster:
        url = cluster.url
        assert cluster.start().url == url
    cluster.stop()
    with pytest.raises(ConfigError, match="Make a new one"):
        cluster.start()


def test_two_fakes_share_nothing_and_leave_the_default_configuration_alone():
    from kubernetes.client import Configuration, CoreV1Api

    default = Configuration._default
    with FakeCluster() as one, FakeCluster() as other:
        CoreV1Api(one.api_client).create_namespaced_config_map("default", named("a"))
        assert [len(cluster.client.list("configmaps")) for cluster in (one, other)] == [1, 0]
    assert Configuration._default is default


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_starting_does_not_import_the_kubernetes_package():
    done = python(
        "import sys; from informer.testing import FakeCluster\n"
        "with FakeCluster() as cluster: cluster.kubeconfig\n"
        "print('kubernetes' in sys.modules)"
    )
    assert (done.stdout, done.stderr) == ("False\n", "")
