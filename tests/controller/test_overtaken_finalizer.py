"""The server can delete an object in spite of its finalizer, if that was added while the delete was running.

The server looks for finalizers when a delete begins, and not again. A webhook delays the delete after that.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import InformerFactory
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.login_fixtures import ca, serve  # noqa: F401 - fixtures
from tests.support.objects import config_map, new_namespace
from tests.support.operators import secret
from tests.support.waiting import eventually
from tests.support.webhooks import allow, webhook_for


class HeldDeletes:
    """A webhook that holds the deletes of ConfigMaps in one namespace, until `may_go_on` is set."""

    def __init__(self):
        self.was_asked, self.is_holding, self.may_go_on = (threading.Event() for _ in range(3))

    def review(self, call):
        self.was_asked.set()
        if not json.loads(call.body)["request"]["dryRun"]:
            self.is_holding.set()
            self.may_go_on.wait(30)
        allow(call)


@pytest.fixture
def held(real_cluster, namespace, serve, ca):  # noqa: F811
    held = HeldDeletes()
    server, here = serve(held.review, ca=ca), {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    webhook = webhook_for("DELETE", namespace, server, ca, namespaceSelector=here, timeoutSeconds=30)
    installed = real_cluster.client.create(webhook)
    yield held
    held.may_go_on.set()
    real_cluster.client.delete(installed)


@pytest.mark.parametrize("case", ["plain", "with a selector", "name reused", "finalize writes"])
def test_an_object_is_cleaned_up_though_its_delete_overtook_the_finalizer(
    real_cluster, namespace, held, case, caplog
):
    client, elsewhere = real_cluster.client, new_namespace(real_cluster.client)
    owner = client.create(config_map("a", namespace))
    eventually(lambda: client.delete(owner, dry_run=True) or held.was_asked.is_set())
    may_return, is_replaced = threading.Event(), case == "name reused"
    selector = "!ignored" if case == "with a selector" else None

    def reconcile(self, key, obj):
        if obj is not None and obj.uid == owner.uid:
            self.ensure({**secret("far"), "metadata": {"name": "far", "namespace": elsewhere}}, obj)
            may_return.wait(30)

    def finalize(self, obj):
        if case == "finalize writes":
            self.client.patch(obj, {"data": {"n": "1"}})

    with InformerFactory(client) as factory, ThreadPoolExecutor() as threads:
        owners = factory.informer("configmaps", namespace=namespace, label_selector=selector)
        controller = Scripted(owners, reconcile, finalize=finalize, finalizer=FINALIZER, name="far")
        controller.owns(children := factory.informer("secrets", namespace=elsewhere))
        deleting = threads.submit(client.delete, owner)
        assert held.is_holding.wait(30)
        with controller:
            children.wait_until(f"{elsewhere}/far", bool)
            held.may_go_on.set()
            assert deleting.result() is None
            if is_replaced:
                owners.wait_for_write(client.create(config_map("a", namespace)))
            may_return.set()
            controller.wait_idle()

    assert client.list("secrets", elsewhere) == []
    # A clean-up by name must not harm the object that has the name now.
    assert [each.uid for each in controller.finalized] == ([] if is_replaced else [owner.uid])
    assert ["already gone" in each for each in problems(caplog)] == [True] * (case == "finalize writes")
