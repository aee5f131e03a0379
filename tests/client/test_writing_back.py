"""Writing back what was read erases nothing, loses no edit and takes over no stranger's object."""

import copy
import pickle

import msgspec
import pydantic
import pytest
import yaml
from kubernetes import client as official
from kubernetes_asyncio import client as asyncio_models

from informer import Client, Conflict, InformerFactory, Object, adopt
from tests.support.kinds import Account
from tests.support.objects import config_map, new_namespace
from tests.support.operators import Plain, Stage

pytestmark = pytest.mark.usefixtures("either_client")

COPIES = (
    lambda body: body,
    dict,
    lambda body: {**body},
    lambda body: body.copy(),
    copy.copy,
    copy.deepcopy,
    lambda body: {**body, "metadata": {**body["metadata"], "labels": {"a": "b"}}},
    lambda body: copy.deepcopy({**body, "metadata": dict(body["metadata"])}),
)
OWNER = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a", "uid": "1"}}


def without_data(body):
    return {key: value for key, value in body.items() if key != "data"}


@pytest.fixture(params=[{"metadata_only": True}, {"transform": without_data}], ids=["metadata", "transform"])
def partial(request, cluster):
    """A partial Object of a ConfigMap that was applied, and whose data has to outlast the test."""
    client = cluster.client
    whole = client.apply(config_map("a", new_namespace(client)), field_manager="test")
    with InformerFactory(client) as factory:
        yield factory.informer("configmaps", namespace=whole.namespace, **request.param).get("a")
    assert client.get("configmaps", "a", whole.namespace).get("data") == whole["data"]


def assert_no_write_takes(client, body):
    for write in (client.update, client.create, lambda body: client.apply(body, field_manager="test")):
        with pytest.raises(ValueError, match="would wipe"):
            write(body)


def test_a_partial_dict_is_refused_however_it_was_copied(cluster, partial):
    for body in (partial.to_dict(partial=True), dict(partial)):
        for make_copy in (*COPIES, Object.from_dict):
            assert_no_write_takes(cluster.client, make_copy(body))
        for borrowed in (adopt(body, OWNER), {**body, "metadata": {"name": "a"}}):
            with pytest.raises(ValueError, match="would wipe"):
                cluster.client.update(borrowed)


def test_a_partial_model_is_refused_however_it_was_copied(cluster, partial):
    for cls in (official.V1ConfigMap, asyncio_models.V1ConfigMap):
        model = partial.to_model(cls, partial=True)
        model.metadata.labels = {"a": "b"}
        model.immutable = False
        for each in (model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_no_write_takes(cluster.client, each)
        with pytest.raises(ValueError, match="would wipe"):
            cluster.client.update(cls(metadata=model.metadata))


def test_a_partial_pydantic_model_is_not_applied_and_gains_no_field(cluster, partial):
    class Settings(pydantic.BaseModel, extra="allow", validate_assignment=True):
        metadata: dict
        data: dict = {}

    model = partial.to_model(Settings, partial=True)
    with pytest.raises(ValueError, match="would wipe"):
        cluster.client.apply(model.model_copy(update={"data": {"m": "1"}}, deep=True), field_manager="test")

    model.data = {"m": "1"}
    assert model.model_dump() == {**partial, "data": {"m": "1"}}


def test_a_partial_dict_is_plain_and_can_lend_its_parts(cluster, partial):
    client, body = cluster.client, partial.to_dict(partial=True)

    assert yaml.safe_load(yaml.safe_dump(body)) == msgspec.json.decode(msgspec.json.encode(body)) == body
    client.create({**body, "metadata": {"name": "b", "namespace": partial.namespace}})
    assert client.patch(body, {"metadata": {"labels": {"a": "b"}}}).labels == {"a": "b"}
    whole = client.get("configmaps", body["metadata"]["name"], partial.namespace)
    assert client.update(whole.to_dict(partial=True)).labels == {"a": "b"}


def test_ensure_refuses_a_partial_child_but_takes_the_metadata_of_a_partial_owner(cluster):
    with Stage(cluster, Plain) as stage:
        stage.owner()
        owner, operator = stage.informer("configmaps", metadata_only=True).get("owner"), stage.start()
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": owner["metadata"], "data": {"a": "MQ=="}}
        stage.informer("secrets", metadata_only=True).wait_for_write(operator.call("ensure", body, owner))
        child = stage.informer("secrets", metadata_only=True).get("owner")

        with pytest.raises(ValueError, match="would wipe"):
            operator.call("ensure", child.to_dict(partial=True), owner)

        assert stage.get("secrets", "owner")["data"] == {"a": "MQ=="}


@pytest.fixture
def service(cluster, monkeypatch):
    """A Service, and a kubernetes_asyncio that is too old to know `appProtocol` and `conditions`."""
    for cls, name in (("V1ServicePort", "app_protocol"), ("V1ServiceStatus", "conditions")):
        for table in ("attribute_map", "openapi_types"):
            monkeypatch.delitem(getattr(getattr(asyncio_models, cls), table), name)
    ports = [{"name": "a", "port": 80}, {"name": "b", "port": 81, "appProtocol": "http"}]
    metadata = {"name": "a", "namespace": new_namespace(cluster.client)}
    spec = {"clusterIP": "None", "ports": ports}
    return cluster.client.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})


def as_the_package_reads(obj):
    client = asyncio_models.ApiClient.__new__(asyncio_models.ApiClient)  # with no connections to close
    client.configuration = asyncio_models.Configuration()
    return client.deserialize(type("Reply", (), {"data": obj.to_json()}), "V1Service")


def test_an_old_model_carries_the_fields_that_it_lacks(cluster, service):
    model = copy.deepcopy(service.to_model(asyncio_models.V1Service))
    del model.spec.ports[0]

    assert cluster.client.update(model).at("spec.ports[*].appProtocol") == ["http"]


def test_a_model_of_the_kubernetes_package_carries_them_through_edits_and_copies():
    spec = {"containers": [{"name": "a", "newer": [1]}]}
    body = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec, "newest": False}
    model = Object.from_dict(body).to_model()
    model.spec.containers[0].name = "b"

    written = adopt(copy.deepcopy(model), OWNER)

    assert (written["spec"], written["newest"]) == ({"containers": [{"name": "b", "newer": [1]}]}, False)


def test_an_old_model_from_the_official_client_is_refused_only_if_it_would_erase_a_field(cluster, service):
    client = cluster.client
    with pytest.raises(ValueError, match=r"would erase spec\.ports\[1\]\.appProtocol"):
        client.update(as_the_package_reads(service))

    client.patch(service, [{"op": "remove", "path": "/spec/ports/1/appProtocol"}])
    with pytest.raises(Conflict):
        client.update(as_the_package_reads(service))

    condition = {"type": "A", "status": "True", "reason": "A", "message": ""}
    status = {"conditions": [{**condition, "lastTransitionTime": "2026-01-01T00:00:00Z"}]}
    model = as_the_package_reads(client.patch(service, {"status": status}, subresource="status"))
    with pytest.raises(ValueError, match=r"would erase status\.conditions"):
        client.update(model, subresource="status")
    model.metadata.labels = {"a": "b"}
    assert client.update(model).labels == {"a": "b"}


@pytest.mark.parametrize("cluster", ["real"], indirect=True)
def test_an_account_needs_no_right_to_get_in_order_to_update_a_model(cluster, service):
    lister, writer = Account(cluster), Account(cluster)
    lister.grant("services", service.namespace, ("list", "update"))
    writer.grant("services", service.namespace, ("update",))

    with lister.client as client, pytest.raises(ValueError, match="would erase"):
        client.update(as_the_package_reads(service))
    with Client.from_kubeconfig(writer.kubeconfig) as client:
        assert client.update(as_the_package_reads(service)).uid == service.uid


def test_an_object_that_was_read_is_not_written_back(cluster):
    client = cluster.client
    created = client.create(config_map("a", new_namespace(client)))
    with InformerFactory(client) as factory:
        cached = factory.informer("configmaps", namespace=created.namespace).get("a")
    listed = client.list("configmaps", created.namespace)[0]
    copies = copy.deepcopy(cached), pickle.loads(pickle.dumps(cached)), Object.from_dict(cached)

    for obj in (created, cached, listed, *copies):
        obj["data"]["n"] = "lost"
        for write in (client.update, lambda body: client.apply(body, field_manager="test")):
            with pytest.raises(ValueError, match=r"to_dict\(\)"):
                write(obj)
    with pytest.raises(ValueError, match=r"to_dict\(\)"):
        client.update(client.get("namespaces", created.namespace), subresource="status")


def test_an_edited_copy_of_an_object_is_written(cluster):
    client = cluster.client
    obj = client.create(config_map("a", new_namespace(client)))
    assert Object.from_dict(obj.to_dict()) == obj

    for number, wrap in enumerate((dict, Object.from_dict, lambda body: copy.copy(Object.from_dict(body)))):
        body = dict(obj)
        body["data"]["n"] = f"edit {number}"
        obj = client.update(wrap(body))
        assert obj["data"] == {"n": f"edit {number}"}


def test_apply_refuses_an_adopted_body_however_it_was_copied(cluster):
    client = cluster.client
    namespace = new_namespace(client)
    owner, stranger = (client.create(config_map(name, namespace)) for name in ("owner", "taken"))
    body = adopt(config_map("taken", namespace), owner)
    references = [dict(each) for each in body["metadata"]["ownerReferences"]]

    for each in (
        *(make(body) for make in COPIES),
        config_map("taken", namespace, ownerReferences=references),
    ):
        with pytest.raises(ValueError, match="ensure"):
            client.apply(each, field_manager="test", force=True)

    assert client.get("configmaps", "taken", namespace) == stranger


def test_apply_takes_an_adopted_body_that_names_its_object_by_uid(cluster):
    client = cluster.client
    namespace = new_namespace(client)
    owner, child = (client.create(config_map(name, namespace)) for name in ("owner", "child"))

    adopted = client.apply(adopt(child, owner), field_manager="test")

    assert [each["uid"] for each in adopted.owner_references] == [owner.uid]
