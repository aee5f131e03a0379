"""references(): reconciling the objects that name one which changes."""

import pytest

from tests.support.controllers import Scripted
from tests.support.objects import config_map, new_namespace


def secret(name, namespace="default"):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": namespace}}


def woken_by(controller, change):
    controller.wait_idle()
    controller.calls.clear()
    change()
    controller.wait_idle()
    return sorted({key for key, _ in controller.calls})


BY = {
    "a path": "data.uses",
    "a list": lambda obj: [obj.at("data.uses"), None],
    "a tuple": lambda obj: (obj.at("data.uses"), "another"),
}


@pytest.mark.parametrize("by", BY)
def test_a_bare_name_is_in_the_objects_namespace_and_a_key_anywhere(client, factory, maps, by, caplog):
    other = new_namespace(client)
    for name, namespace, uses in [("a", "default", "tls"), ("b", other, "tls"), ("c", other, "default/tls")]:
        client.create(config_map(name, namespace, data={"uses": uses}))
    client.create(config_map("unrelated"))
    with Scripted(maps).references(factory.informer("secrets", metadata_only=True), BY[by]) as controller:
        both = ["default/a", f"{other}/c"]
        assert woken_by(controller, lambda: client.create(secret("tls"))) == both
        assert woken_by(controller, lambda: client.patch(secret("tls"), {"stringData": {"a": "b"}})) == both
        assert woken_by(controller, lambda: client.create(secret("tls", other))) == [f"{other}/b"]

        client.patch(config_map("a"), {"data": {"uses": "else"}})
        assert woken_by(controller, lambda: client.delete(secret("tls"))) == [f"{other}/c"]
    assert not caplog.records


def test_a_bare_name_of_a_cluster_scoped_kind_has_no_namespace_also_in_a_set(client, factory, maps):
    client.create(config_map("a", data={"uses": "shop"}))
    shop = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}
    with Scripted(maps) as controller:
        controller.references(factory.informer_set(["namespaces", "secrets"]), "data.uses")
        assert woken_by(controller, lambda: client.create(shop)) == ["default/a"]
        assert woken_by(controller, lambda: client.create(secret("shop", "shop"))) == []


def test_a_cluster_scoped_object_that_gives_a_bare_name_hears_of_it_in_any_namespace(client, factory):
    spaces = factory.informer("namespaces", field_selector="metadata.name=default")
    with Scripted(spaces).references(factory.informer("secrets"), lambda obj: "tls") as controller:
        assert woken_by(controller, lambda: client.create(secret("tls", "kube-system"))) == ["default"]


def test_the_predicate_hides_updates_and_the_index_goes_with_the_controller(client, factory, maps):
    client.create(config_map("a", data={"uses": "tls"}))
    tls = client.create(secret("tls"))
    with Scripted(maps).references(
        factory.informer("secrets"), "data.uses", predicate=lambda _: False
    ) as each:
        assert woken_by(each, lambda: client.patch(tls, {"stringData": {"a": "b"}})) == []
    assert maps._cache.store._indexes == {}


def test_what_is_no_name_is_logged_and_bad_arguments_are_refused(client, factory, maps, caplog):
    client.create(config_map("a"))
    secrets = factory.informer("secrets")
    with Scripted(maps).references(secrets, lambda obj: [{"name": "tls"}]) as controller:
        controller.wait_idle()
        assert "references() needs names" in caplog.text
        with pytest.raises(ValueError, match="bad path"):
            controller.references(secrets, "spec..name")
        with pytest.raises(TypeError, match=r"factory\.informer"):
            controller.references("secrets", "spec.name")
