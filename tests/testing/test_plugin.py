import os
import subprocess
import sys

import pytest

from informer.testing._default_cluster import as_default


def test_loading_the_plugin_imports_only_pytest_and_the_standard_library():
    script = """
import sys, pytest
before = set(sys.modules)
import informer.testing._plugin
print(*sorted(m for m in set(sys.modules) - before if m.partition(".")[0] not in sys.stdlib_module_names))
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert loaded == ["informer", "informer.testing", "informer.testing._plugin"]


@pytest.mark.parametrize(("ci", "outcome"), [("", "skipped"), ("true", "errors")])
def test_without_the_extra_only_tests_of_the_real_cluster_are_affected(pytester, monkeypatch, ci, outcome):
    pytester.makepyfile(
        no_extra="""
        import sys
        sys.modules.update(dict.fromkeys(["rattler", "trustme", "filelock", "platformdirs"]))
        """,
        test_user="""
        def test_plain(): pass
        def test_real(real_cluster): pass
        """,
    )
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    result = pytester.runpytest_subprocess("-p", "no_extra", "-p", "informer", "-rs")

    result.assert_outcomes(passed=1, **{outcome: 1})
    assert "kube-informer[testing]" in result.stdout.str()


def test_every_way_to_the_default_client_leads_to_the_fixture(cluster):
    from kubernetes import client, config

    from informer._client.client import Client

    assert client.CoreV1Api().api_client.configuration.host == cluster.url
    assert config.new_client_from_config().configuration.host == cluster.url
    assert os.environ["KUBECONFIG"] == str(cluster.kubeconfig)
    assert Client().get("namespaces", "default").uid == cluster.client.get("namespaces", "default").uid


def test_the_previous_defaults_come_back_afterwards(real_cluster, proxy, monkeypatch):
    from kubernetes import client, config

    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    environment = dict(os.environ)

    with as_default(proxy.kubeconfig):
        assert "KUBERNETES_SERVICE_HOST" not in os.environ
        assert "127.0.0.1" in os.environ["NO_PROXY"]
        config.load_kube_config()
        assert client.Configuration.get_default_copy().host == proxy.url

    assert dict(os.environ) == environment
    assert client.Configuration.get_default_copy().host == real_cluster.url
    assert config.new_client_from_config().configuration.host == real_cluster.url
