import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import trustme
import urllib3

from informer._model.errors import ApiError, ConfigError, InformerError
from informer.testing import ControlPlane
from informer.testing._control_plane import programs
from informer.testing._control_plane.programs import Ports, Supervisor
from tests.support.control_plane import ca_path, restore_etcd, snapshot_etcd, spawn_program
from tests.support.waiting import eventually

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_garbage_collector_deletes_what_an_owner_leaves(real_cluster, namespace):
    created = real_cluster.kubectl("create", "configmap", "owner", "-n", namespace, "-o", "json")
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner"}
    owner["uid"] = json.loads(created)["metadata"]["uid"]
    child = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "child", "ownerReferences": [owner]}}
    assert "created" in real_cluster.kubectl("create", "-n", namespace, "-f", "-", input=json.dumps(child))

    real_cluster.kubectl("delete", "configmap", "owner", "-n", namespace)

    eventually(lambda: not real_cluster.kubectl("get", "secrets", "-n", namespace, "-o", "name"))


def test_a_service_accounts_kubeconfig_has_only_that_accounts_rights(real_cluster, namespace):
    real_cluster.kubeconfig_for(namespace, "reader")
    kubeconfig = real_cluster.kubeconfig_for(namespace, "reader")

    with pytest.raises(InformerError, match=f'{namespace}:reader" cannot list .* namespace "{namespace}"'):
        real_cluster.kubectl("--kubeconfig", str(kubeconfig), "get", "secrets")


def test_a_spawned_program_can_be_stopped_twice(real_cluster):
    flags = [f"--kubeconfig={real_cluster.kubeconfig}", "--secure-port=0", "--controllers=ttl"]
    rival = spawn_program(real_cluster, "kube-controller-manager", [*flags, "--leader-elect=false"])
    process = psutil.Process(rival.pid)
    assert alive(process)

    rival.stop()
    rival.stop()

    assert not alive(process)


def test_a_private_cluster_survives_lost_ports_a_restore_and_compaction(own_cluster, monkeypatch, tmp_path):
    """One test, because each start of an API server takes seconds."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    certificate = authority.issue_cert("user.test", common_name="ada", organization_name="system:masters")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "ada.pem")
    with socket.create_server(("127.0.0.1", 0)) as rival:
        # etcd takes two ports a try, and then the API server one.
        lost, take = iter([False, True, False, False, True, False]), Ports.take
        monkeypatch.setattr(Ports, "take", lambda self: rival.getsockname()[1] if next(lost) else take(self))
        cluster = own_cluster(apiserver_args=[f"--client-ca-file={tmp_path}/ca.crt", "--watch-cache=false"])
    assert next(lost, None) is None

    with urllib3.PoolManager(ca_certs=str(ca_path(cluster)), cert_file=str(tmp_path / "ada.pem")) as pool:
        assert pool.request("GET", cluster.url + CONFIG_MAPS).status == 200

    call, url = cluster._running.apiserver.endpoint.call, cluster.url
    kept = call("POST", CONFIG_MAPS, {"metadata": {"name": "kept"}})
    snapshot = snapshot_etcd(cluster)
    call("POST", CONFIG_MAPS, {"metadata": {"name": "undone"}})
    cluster.stop_apiserver(kill=True)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(url).port))
    restore_etcd(cluster, snapshot)
    assert cluster.url == url
    assert [item["metadata"]["name"] for item in call("GET", CONFIG_MAPS)["items"]] == ["kept"]

    version = kept["metadata"]["resourceVersion"]
    as_it_was = f"{CONFIG_MAPS}?resourceVersionMatch=Exact&resourceVersion={version}"
    call("GET", as_it_was)
    cluster.compact()
    with pytest.raises(ApiError, match="410"):
        call("GET", as_it_was)

    folder = cluster.kubeconfig.parent
    processes = psutil.Process(cluster._running.supervisor._warden.pid).children()
    cluster.stop()
    cluster.stop()
    assert [alive(process) for process in processes] == [False, False]
    assert not folder.exists()


def test_a_failed_start_shows_the_log_and_leaves_nothing(own_cluster, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = psutil.Process().children(recursive=True)

    with pytest.raises(ConfigError, match=r"(?s)kube-apiserver exited.*unknown flag: --no-such-flag"):
        own_cluster(apiserver_args=["--no-such-flag"])

    assert set(psutil.Process().children(recursive=True)) <= set(before)
    assert not list(tmp_path.iterdir())


OWNER = """
import os, sys, threading
from informer.testing import ControlPlane

cluster = ControlPlane(controller_manager=False)
starter = threading.Thread(target=cluster.start)
starter.start()
starter.join()
cluster.kubectl("get", "--raw", "/readyz")
if (fork := os.fork()) == 0:  # Holds every pipe open, as a multiprocessing worker would.
    os.setsid()
else:
    print(fork, cluster.kubeconfig.parent, flush=True)
sys.stdin.read()
"""


@pytest.mark.usefixtures("real_cluster")  # For its rule on skipping.
def test_killing_the_test_run_leaves_no_process_and_no_folder():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], start_new_session=True, **pipes) as owner:
        fork, folder = owner.stdout.readline().split()
        processes = [p for p in psutil.Process(owner.pid).children(recursive=True) if p.pid != int(fork)]
        assert {"etcd", "kube-apiserver"} <= {process.name() for process in processes}

        os.killpg(owner.pid, signal.SIGKILL)

        eventually(lambda: not any(map(alive, processes)))
        assert not Path(folder).exists()


def test_a_cluster_that_is_not_running_says_so():
    with pytest.raises(ConfigError, match="not running"):
        ControlPlane().kubectl("version")


def test_one_flag_given_as_a_string_is_refused():
    with pytest.raises(TypeError, match="list of flags"):
        ControlPlane(apiserver_args="--v=4")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(programs, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"kube-informer\[testing\]"):
        ControlPlane().start()


def test_only_the_secure_port_is_open(real_cluster):
    running = real_cluster._running
    processes = [psutil.Process(each.pid) for each in (running.apiserver._process, running.controllers)]

    listening = [each.laddr for p in processes for each in p.net_connections() if each.status == "LISTEN"]

    assert listening == [("127.0.0.1", urlsplit(real_cluster.url).port)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a process's sleeps")
def test_the_process_that_guards_a_control_plane_sleeps_while_nothing_is_asked():
    with contextlib.closing(Supervisor()) as supervisor:
        sleeper = supervisor.spawn(Path(sys.executable), ["-c", "import time; time.sleep(1.2)"])
        process = psutil.Process(sleeper.pid)
        warden = process.parent()
        eventually(lambda: warden.status() == psutil.STATUS_SLEEPING)
        before = warden.num_ctx_switches().voluntary

        eventually(lambda: not alive(process))

        assert warden.num_ctx_switches().voluntary == before


def test_real_cluster_runs_on_a_mac_with_only_what_setup_envtest_installs(
    real_cluster, pytester, monkeypatch
):
    assets = pytester.mkdir("envtest")
    for name in ("etcd", "kube-apiserver", "kubectl"):
        (assets / name).symlink_to(programs.find(name))
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(assets))
    monkeypatch.setenv("PATH", str(assets))
    monkeypatch.setenv("XDG_CACHE_HOME", str(pytester.mkdir("cache")))
    pytester.makepyfile(rattler="raise ImportError('nothing may be downloaded')")
    pytester.makeconftest("import platform; platform.system = lambda: 'Darwin'")
    pytester.makepyfile("def test_it(real_cluster): assert real_cluster.client.list('namespaces')")

    result = pytester.runpytest_subprocess()

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*no garbage collect*"])
