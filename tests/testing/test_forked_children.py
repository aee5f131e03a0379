"""A forked child may use its parent's test cluster, but cannot stop or disturb it."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, socket, sys
from http.client import HTTPConnection, IncompleteRead
from informer import ConfigError
from informer.testing import ControlPlane, FakeCluster

signal.alarm(150)

def wait_for(child):
    assert os.waitpid(child, 0)[1] == 0, "the child failed"

def refuses(control, *args):
    try:
        control(*args)
    except ConfigError as error:
        return "fork" in str(error)

def open_watch(cluster):
    http = HTTPConnection(cluster.url.removeprefix("http://"), timeout=20)
    http.request("GET", "/api/v1/configmaps?watch=1")
    return http.getresponse()

CONFIG_MAP = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": "default"}}
"""


def run(script):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_child_that_leaves_the_with_block_and_exits_leaves_the_fake_serving():
    run("""
        with FakeCluster() as cluster:
            kubeconfig, watch = cluster.kubeconfig, open_watch(cluster)
            if (child := os.fork()) == 0:
                signal.alarm(20)
                sys.exit()
            wait_for(child)
            assert kubeconfig.exists()
            cluster.client.create(CONFIG_MAP)
            assert b"ADDED" in watch.readline()
        assert not kubeconfig.parent.exists()
    """)


def test_a_child_can_send_requests_to_the_fake_but_is_refused_its_controls():
    run("""
        from kubernetes.client import CoreV1Api

        with FakeCluster() as cluster:
            core = CoreV1Api(cluster.api_client)
            core.list_namespace()
            pools = cluster.api_client.rest_client.pool_manager
            if (child := os.fork()) == 0:
                assert not len(cluster.api_client.rest_client.pool_manager.pools), "it shares a connection"
                core.create_namespaced_config_map("default", CONFIG_MAP)
                assert refuses(cluster.drop_watches) and refuses(cluster.expire_history)
                assert refuses(cluster.fail_next, 500) and refuses(cluster.install_crd, {})
                assert refuses(lambda: cluster.requests)
                cluster.settle()
                sys.exit()
            wait_for(child)
            assert cluster.api_client.rest_client.pool_manager is pools
            assert core.read_namespaced_config_map("a", "default").metadata.name == "a"
    """)


def test_a_living_child_keeps_neither_a_dropped_watch_nor_a_stopped_fake_open():
    run("""
        with FakeCluster() as cluster:
            watch, port = open_watch(cluster), int(cluster.url.rpartition(":")[2])
            wait, release = os.pipe()
            if (child := os.fork()) == 0:
                os.close(release)
                os._exit(len(os.read(wait, 1)))
            cluster.drop_watches()
            try:
                watch.read()
            except IncompleteRead:
                pass
        assert socket.socket().connect_ex(("127.0.0.1", port)) != 0
    """)


@pytest.mark.usefixtures("real_cluster")  # For its rule on skipping.
def test_a_child_can_use_a_control_plane_but_neither_stop_nor_restart_it():
    run("""
        with ControlPlane(controller_manager=False) as cluster:
            cluster.api_client.rest_client.pool_manager.request("GET", cluster.url + "/readyz")
            if (child := os.fork()) == 0:
                assert not len(cluster.api_client.rest_client.pool_manager.pools), "it shares a connection"
                cluster.start_apiserver()  # which the fixture calls before each test
                cluster.client.create(CONFIG_MAP)
                assert refuses(cluster.stop_apiserver) and refuses(cluster.restart)
                sys.exit()
            wait_for(child)
            assert cluster.client.get("configmaps", "a").name == "a"
            cluster.stop_apiserver(kill=True)
    """)
