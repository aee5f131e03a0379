"""The operator's own tests. `fake_cluster` comes with kube-informer[testing]."""

from pathlib import Path

import pytest
import yaml
from websites import FINALIZER, MANAGED, Websites, config_map

from informer import InformerFactory

HERE = Path(__file__).parent


@pytest.fixture
def client(fake_cluster):
    fake_cluster.install_crd(HERE / "crd.yaml")
    fake_cluster.client.create(config_map({}, name="website-directory"))
    return fake_cluster.client


@pytest.fixture
def operator(client):
    with InformerFactory(client) as factory, Websites(factory) as operator:
        yield operator


@pytest.fixture
def site(client, operator):
    client.create(yaml.safe_load((HERE / "website.yaml").read_text()))
    operator.wait_idle()
    return client.get("websites", "hello")


def pages(client):
    return client.list("configmaps", label_selector=MANAGED)


def directory(client):
    return client.get("configmaps", "website-directory").get("data", {})


def test_a_website_gets_a_page_an_entry_and_a_status(client, site):
    [page] = pages(client)

    assert page["data"] == {"index.html": "<h1>Hello</h1>"}
    assert directory(client) == {"default.hello": "hello.example.com"}
    assert site.at("status.page") == page.name
    assert site.at("status.conditions[0].status") == "True"
    assert list(site.finalizers) == [FINALIZER]


def test_a_changed_website_keeps_its_page(client, operator, site):
    client.patch(site, {"spec": {"html": "new"}})
    operator.wait_idle()

    assert [(page.name, page["data"]) for page in pages(client)] == [
        (site.at("status.page"), {"index.html": "new"})
    ]
    assert client.get("websites", "hello").at("status.observedGeneration") == 2


def test_a_deleted_page_is_made_again(client, operator, site):
    [old] = pages(client)
    client.delete(old)
    operator.wait_idle()

    [page] = pages(client)
    assert (page.name, page["data"]) == (old.name, old["data"])
    assert page.uid != old.uid


def test_a_deleted_website_leaves_nothing_even_if_the_clean_up_fails_at_first(
    fake_cluster, client, operator, site
):
    fake_cluster.fail_next(500, times=2, method="PATCH", resource="configmaps")

    client.delete(site)
    operator.wait_idle()
    fake_cluster.settle()

    assert (client.list("websites"), pages(client), directory(client)) == ([], [], {})
