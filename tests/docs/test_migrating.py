"""What docs/migrating.md says about kopf holds for objects that kopf 1.45 left on a real cluster."""

import json

import pytest

from informer import Controller, InformerFactory, NotOwned, finalizers
from tests.docs import pages
from tests.docs.programs import code_under, running

KOPF = pages.ROOT / "tests/fixtures/kopf"
KOPF_FINALIZER = "kopf.zalando.org/KopfFinalizerMarker"
SHOPS = code_under("migrating.md", "From kopf")


@pytest.fixture
def left(real_cluster, namespace):
    """Restores what kopf left into `namespace`, field managers included. Returns a function that reads it."""
    real_cluster.install_crd(KOPF / "crd.yaml")
    client, text = real_cluster.client, (KOPF / "left.json").read_text()
    for index in range(len(json.loads(text))):  # Owners come first, and their new UIDs replace the old.
        body = json.loads(text)[index]
        metadata = body["metadata"]
        uid, managers = metadata.pop("uid"), metadata.pop("managedFields")
        del metadata["resourceVersion"]
        metadata["namespace"] = namespace
        for allocated in ("clusterIP", "clusterIPs"):
            body.get("spec", {}).pop(allocated, None)
        obj = client.create(body)
        if obj.kind == "Shop" and "status" in body:
            client.patch(obj, {"status": body["status"]}, subresource="status")
        client.patch(obj, {"metadata": {"managedFields": managers}})
        text = text.replace(uid, obj.uid)
    yield lambda kind, name="books": client.get(kind, name, namespace)
    for shop in client.list("shops", namespace):
        client.delete(shop)
        for name in shop.finalizers:
            finalizers.remove(client, shop, name)


class Manual(Controller):
    """A controller whose writes the test makes itself."""

    def reconcile(self, key, shop):
        pass


@pytest.fixture
def controller(left, namespace):
    with InformerFactory() as factory:
        controller = Manual(factory.informer("shops", namespace=namespace), name="shops")
        for kind in ("configmaps", "secrets", "services"):
            controller.owns(factory.informer(kind, namespace=namespace))
        with controller:
            controller.wait_idle()
            yield controller


def test_the_program_takes_over_without_replacing_a_pod(real_cluster, namespace, left):
    before, web = left("shops"), left("deployments")

    with running(SHOPS) as program:
        program.settle()

    after = left("deployments")
    assert (after.uid, after["spec"], after.owner_references) == (web.uid, web["spec"], web.owner_references)
    for path in ("status", "metadata.annotations", "metadata.finalizers"):
        assert left("shops").at(path) == before.at(path)
    managers = real_cluster.kubectl(
        "get", "deployment/books", "-n", namespace, "-o=jsonpath={.metadata.managedFields[*].manager}"
    )
    assert sorted(managers.split()) == ["OpenAPI-Generator", "shops"]


def test_an_edit_during_the_switch_and_a_creation_that_kopf_had_not_finished_are_handled(real_cluster, left):
    real_cluster.client.patch(left("shops"), {"spec": {"image": "shop:3"}})

    with running(SHOPS) as program:
        program.settle()

    container = left("deployments").at("spec.template.spec.containers[0]")
    assert container["image"] == left("shops").at("status.image") == "shop:3"
    assert [each["name"] for each in container["env"]] == ["MODE", "LEGACY"]  # The new body lacks these.
    assert left("deployments", "toys").owner_references[0]["uid"] == left("shops", "toys").uid


def test_an_object_deleted_during_the_switch_goes_only_under_kopfs_finalizer_name(
    real_cluster, namespace, left, capsys
):
    real_cluster.client.delete(left("shops"))

    with running(SHOPS.replace(KOPF_FINALIZER, "example.com/shops")) as program:
        program.settle()
    assert left("shops").deleting
    assert "closing" not in capsys.readouterr().out

    with running(SHOPS) as program:
        program.settle()
    assert [shop.name for shop in real_cluster.client.list("shops", namespace)] == ["toys"]
    assert capsys.readouterr().out == f"closing {namespace}/books\n"


def test_kopfs_finalizer_comes_off_when_it_is_no_longer_needed(left):
    code = SHOPS.replace("(Controller):\n", "(Controller):\n    needs_finalizer = lambda self, shop: False\n")

    with running(code) as program:
        program.settle()

    assert not left("shops").finalizers and not left("shops", "toys").finalizers


def test_set_status_removes_its_own_fields_and_a_patch_removes_kopfs(left, controller):
    shop = left("shops")

    controller.set_status(shop, {"phase": "Created", "image": "shop:9", "visitors": 1})
    assert left("shops").at("status.image") == "shop:9"
    controller.set_status(shop, {"open": True})
    assert left("shops")["status"] == {"create": {"deployment": "books"}, "phase": "Created", "open": True}

    controller.client.patch(shop, {"status": {"create": None, "phase": None}}, subresource="status")
    assert left("shops")["status"] == {"open": True}


def test_each_kind_of_child_is_taken_over_as_the_page_says(left, controller):
    def body(kind, name="books", **fields):
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}

    shop, secret, service = left("shops"), left("secrets"), left("services")

    assert controller.ensure(body("Secret", stringData={"password": "new"}), shop, if_exists="keep") == secret

    wanted = body("Service", spec={"selector": {"app": "books"}, "ports": [{"port": 80}]})
    with pytest.raises(NotOwned):
        controller.ensure(wanted, shop)
    adopted = controller.ensure(wanted, shop, take_over=True)
    assert (adopted.uid, adopted["spec"]) == (service.uid, service["spec"])

    [settings] = controller.children(shop, "configmaps")
    assert controller.prune(shop, keep=[], resource="configmaps") == []
    controller.ensure(body("ConfigMap", settings.name), shop)
    controller.wait_idle()
    assert [each.uid for each in controller.prune(shop, keep=[], resource="configmaps")] == [settings.uid]
