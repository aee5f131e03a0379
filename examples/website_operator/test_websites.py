"""The operator's own tests. `fake_cluster` comes with kube-informer[testing]."""

from pathlib import Path

import pytest
import yaml
from websites import MANAGED, NAME, Websites

from informer import InformerFactory, LeaderElector, Shards, monitoring

HERE = Path(__file__).parent


@pytest.fixture
def client(fake_cluster):
    fake_cluster.install_crd(HERE / "crd.yaml")
    fake_cluster.client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}})
    return fake_cluster.client


@pytest.fixture
def factory(client):
    # The factory makes a client of its own, so the tests' calls do not count towards the operator's rights.
    with InformerFactory() as factory:
        yield factory


@pytest.fixture
def operator(factory):
    with Websites(factory) as operator:
        yield operator


@pytest.fixture
def site(client, operator):
    site = client.create(website("hello"))
    operator.wait_idle()
    return site


def website(name):
    body = yaml.safe_load((HERE / "website.yaml").read_text())
    return {**body, "metadata": {"name": name, "namespace": "shop"}}


def web(client):
    return client.get("deployments", "hello", "shop")


def directory(client):
    entries = client.list("configmaps", client.namespace, label_selector=MANAGED)
    return {entry.name: entry.at("data.website") for entry in entries}


def reason(client, name="hello"):
    return client.get("websites", name, "shop").condition("Ready")["reason"]


def finish_rollout(client, operator):
    """Does the work of Kubernetes' Deployment controller, which the fake lacks."""
    counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), 1)
    status = {"observedGeneration": web(client).generation, **counts}
    client.patch(web(client), {"status": status}, subresource="status")
    operator.wait_idle()


def test_a_website_gets_its_children_and_is_ready_once_its_pods_are(client, operator, site):
    assert client.get("configmaps", "hello-page", "shop")["data"] == {"index.html": "<h1>Hello</h1>"}
    selector = client.get("services", "hello", "shop").at("spec.selector")
    assert selector == web(client).at("spec.template.metadata.labels")
    assert directory(client) == {"hello.example.com": "shop/hello"}
    assert reason(client) == "RollingOut"

    finish_rollout(client, operator)

    assert reason(client) == "Reconciled"
    assert client.get("websites", "hello", "shop").at("status.availableReplicas") == 1


def test_a_new_page_rolls_the_pods(client, operator, site):
    finish_rollout(client, operator)
    old_template = web(client).at("spec.template")

    client.patch(site, {"spec": {"html": "new"}})
    operator.wait_idle()

    assert client.get("configmaps", "hello-page", "shop")["data"] == {"index.html": "new"}
    assert web(client).at("spec.template") != old_template
    assert reason(client) == "RollingOut"


def test_a_deleted_child_is_made_again(client, operator, site):
    old = web(client)
    client.delete(old)
    operator.wait_idle()

    assert web(client).uid != old.uid


def test_a_host_name_belongs_to_one_website_until_that_gives_it_up(client, operator, site):
    rival = client.create(website("rival"))
    operator.wait_idle()
    assert (reason(client, "rival"), directory(client)) == ("HostTaken", {"hello.example.com": "shop/hello"})

    client.patch(site, {"spec": {"host": "new.example.com"}})
    operator.wait_idle()
    operator.enqueue(rival)  # Do not wait 30 s for its next try.
    operator.wait_idle()

    assert directory(client) == {"hello.example.com": "shop/rival", "new.example.com": "shop/hello"}


def test_a_deleted_website_leaves_nothing_even_if_the_clean_up_fails_at_first(
    fake_cluster, client, operator, site
):
    fake_cluster.fail_next(500, times=2, method="DELETE", resource="configmaps")

    client.delete(site)
    operator.wait_idle()
    fake_cluster.settle()

    assert directory(client) == {}
    for kind in ("websites", "configmaps", "deployments", "services"):
        assert client.list(kind, "shop") == []


def rights(rules):
    """Lists each right in `rules` by itself, so that their order and grouping do not matter."""
    return {
        (group, resource, name, verb)
        for rule in rules
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", ["*"])
        for verb in rule["verbs"]
    }


def test_the_manifest_grants_exactly_the_rights_that_the_operator_needs(factory, site):
    manifests = yaml.safe_load_all((HERE / "rbac.yaml").read_text())
    granted = rights(rule for each in manifests for rule in each.get("rules", ()))

    with_a_leader = rights(monitoring.rbac_rules(factory, LeaderElector(NAME)))
    with_shards = rights(monitoring.rbac_rules(factory, Shards(NAME, count=16)))

    assert granted == with_a_leader | with_shards
