"""While a cluster fixture is active, no default login reaches the developer's own cluster.

That cluster is a second FakeCluster here. What a test does before it asks for the fixture stands for what a
module does at import.
"""

import asyncio
import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from informer import Client, ConfigError, InformerFactory, SyncError
from informer.testing import FakeCluster
from tests.support.objects import Recorder, config_map

ASYNC_PACKAGES = ["kubernetes_asyncio", "kubernetes.aio"]


@pytest.fixture
def own(monkeypatch):
    """The developer's cluster, which ~/.kube/config names. It has the ConfigMap `precious`."""
    with FakeCluster() as cluster:
        at_home = Path.home() / ".kube" / "config"
        at_home.parent.mkdir()
        kubeconfig = json.loads(cluster.kubeconfig.read_text())
        kubeconfig["users"][0]["user"]["token"] = "developer"
        at_home.write_text(json.dumps(kubeconfig))
        cluster.client.create(config_map("precious"))
        cluster.requests.clear()
        yield cluster


@pytest.fixture(params=["fake_cluster", "real_cluster"])
def activate(request, own):
    return lambda: request.getfixturevalue(request.param)


@pytest.fixture(params=ASYNC_PACKAGES)
def async_package(request, own, monkeypatch):
    client = pytest.importorskip(f"{request.param}.client")
    monkeypatch.setattr(client.Configuration, "_default", None)
    location = f"{request.param}.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION"
    monkeypatch.setattr(location, str(own.kubeconfig))
    return client, import_module(f"{request.param}.config")


def after_load_kube_config():
    from kubernetes import config

    config.load_kube_config()
    return Client()


def on_the_default_api_client():
    from kubernetes import client, config

    config.load_kube_config()
    return Client(client.ApiClient())


@pytest.mark.parametrize(
    "make",
    [
        Client,
        Client.from_kubeconfig,
        lambda: Client.from_kubeconfig(context="fake"),
        lambda: InformerFactory().client,
        lambda: Client(Client().api_client),
        after_load_kube_config,
        on_the_default_api_client,
    ],
)
def test_a_default_client_from_before_the_test_is_refused(own, activate, make):
    from kubernetes.client import CoreV1Api

    client = make()
    precious = client.get("configmaps", "precious")
    activate()
    own.requests.clear()

    for call in (
        lambda: client.delete(precious),
        lambda: client.list("configmaps"),
        lambda: asyncio.run(client.delete_async(precious)),
        lambda: CoreV1Api(client.api_client).delete_namespaced_config_map("precious", "default"),
    ):
        with pytest.raises(ConfigError, match="inside the test"):
            call()
    assert own.requests == []


def test_informers_from_before_the_test_neither_serve_nor_deliver_the_developers_objects(own, activate):
    with InformerFactory() as factory:
        informer, informer_set = factory.informer("configmaps"), factory.informer_set(["configmaps"])
        informer.add_handler(recorder := Recorder()).wait_for_sync()
        stream = informer.deltas(replay=False)
        factory.wait_for_sync()
        activate()
        own.client.create(config_map("later"))

        for read in (informer.list, informer_set.list, lambda: informer.get("default/precious")):
            with pytest.raises(SyncError, match="inside the test"):
                read()
        with pytest.raises(ConfigError, match="inside the test"):
            factory.informer("secrets")
        assert list(stream) == []
        assert list(recorder.objects) == ["default/precious"]


def test_a_test_that_undoes_the_fixtures_variables_is_refused(own, activate, monkeypatch):
    activate()
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="from_kubeconfig"):
        patch.delenv("KUBECONFIG")
        Client.from_kubeconfig().list("configmaps")
    assert own.requests == []


def test_clients_that_were_pointed_at_a_cluster_keep_working(own, activate):
    from kubernetes import client, config

    config.load_kube_config()
    by_path = Client.from_kubeconfig(own.kubeconfig)
    clients = [by_path, own.client, Client(config.new_client_from_config(str(own.kubeconfig)))]
    with InformerFactory(by_path) as factory:
        informer = factory.informer("configmaps")
        activate()
        clients += [Client.from_kubeconfig(own.kubeconfig), Client(own.api_client)]
        api_clients = [each.api_client for each in clients]
        api_clients += [config.new_client_from_config(str(own.kubeconfig))]

        for each in clients:
            assert each.get("configmaps", "precious")
        for each in api_clients:
            assert client.CoreV1Api(each).read_namespaced_config_map("precious", "default")
        informer.wait_for_write(own.client.create(config_map("later")))


def test_the_official_package_cannot_reach_the_developers_cluster(own, activate, monkeypatch):
    from kubernetes import client, config, stream

    config.load_kube_config()
    earlier = [client.CoreV1Api(), client.CoreV1Api(config.new_client_from_config())]
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", own.url.rpartition(":")[2])
    cluster = activate()

    for api in earlier:
        with pytest.raises(ConfigError, match="inside the test"):
            api.delete_namespaced_config_map("precious", "default")
        with pytest.raises(ConfigError, match="inside the test"):
            stream.stream(api.connect_get_namespaced_pod_exec, "web", "default", command=["true"])
    with pytest.raises(config.ConfigException, match="host/port is not set"):
        config.load_incluster_config()
    config.load_kube_config()
    for api in (client.CoreV1Api(), client.CoreV1Api(config.new_client_from_config())):
        assert api.read_namespace("default").metadata.uid == cluster.client.get("namespaces", "default").uid
    assert own.requests == []


def test_the_async_packages_cannot_reach_the_developers_cluster(own, async_package, activate):
    client, config = async_package

    async def default_namespace(api_client):
        async with api_client:
            return (await client.CoreV1Api(api_client).read_namespace("default")).metadata.uid

    async def main():
        await config.load_kube_config()
        earlier = client.ApiClient()
        uid = activate().client.get("namespaces", "default").uid

        assert await default_namespace(client.ApiClient()) == uid
        await config.load_kube_config()
        assert await default_namespace(client.ApiClient()) == uid
        assert await default_namespace(await config.new_client_from_config()) == uid
        with pytest.raises(ConfigError, match="inside the test"):
            await default_namespace(earlier)

    asyncio.run(main())
    assert own.requests == []


def test_another_process_finds_the_tests_cluster(own, fake_cluster):
    script = "from informer import Client; print(Client())"
    assert fake_cluster.url in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_after_the_test_default_logins_are_as_they_were(own, pytester, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(own.kubeconfig))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(
        test_user=f"""
        import asyncio, pytest
        from informer import Client, ConfigError, InformerFactory

        factory, clients = InformerFactory(), []

        def async_host():
            from kubernetes_asyncio import client, config

            asyncio.run(config.load_kube_config())
            return client.Configuration.get_default_copy().host

        def test_first(fake_cluster):
            clients.append(Client())
            assert async_host() == fake_cluster.url
            with pytest.raises(ConfigError):
                factory.client.delete(factory.client.get("configmaps", "precious"))

        def test_without_a_fixture():
            assert factory.client.get("configmaps", "precious")
            assert async_host() == {own.url!r}
        """
    )

    pytester.runpytest_subprocess("-p", "informer").assert_outcomes(passed=2)
