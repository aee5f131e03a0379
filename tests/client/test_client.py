import kubernetes.client as official
import pytest

from informer import (
    AlreadyExists,
    ApiError,
    Client,
    Conflict,
    Forbidden,
    NotFound,
    Object,
    Resource,
    UnknownResource,
    Unreachable,
)
from informer._client.decoder import ObjectReader
from informer._model import rawjson
from tests.support.objects import Widgets, config_map, new_namespace

pytestmark = pytest.mark.usefixtures("either_client")


@pytest.fixture
def client(cluster):
    return cluster.client


@pytest.fixture
def ns(client):
    return new_namespace(client)


def test_an_object_is_created_read_changed_and_deleted(client, ns):
    created = client.create(config_map("a", ns, labels={"app": "x"}))
    body = created.to_dict()
    body["data"]["n"] = "1"
    updated = client.update(body)
    merged = client.patch(updated, {"data": {"m": "2"}})
    patched = client.patch(merged, [{"op": "remove", "path": "/data/n"}])

    assert "managedFields" not in created["metadata"]
    assert patched["data"] == {"m": "2"}
    assert client.get("configmaps", "a", ns) == patched
    assert client.list("cm", ns, label_selector={"app": "x"}) == [patched]
    assert client.list("cm", ns, field_selector="metadata.name=b") == []
    with pytest.raises(Conflict):
        client.update(body)
    with pytest.raises(AlreadyExists):
        client.create(config_map("a", ns))
    assert client.delete(patched) is None
    with pytest.raises(NotFound) as missing:
        client.delete(patched)
    assert (missing.value.status, missing.value.reason) == (404, "NotFound")
    assert client.delete(patched, missing_ok=True) is None


def test_apply_reports_a_conflict_unless_forced(real_cluster, namespace):
    client = real_cluster.client
    client.apply(config_map("a", namespace), field_manager="one")
    rival = config_map("a", namespace, data={"n": "2"})

    with pytest.raises(Conflict):
        client.apply(rival, field_manager="two")
    assert client.apply(rival, field_manager="two", force=True)["data"] == {"n": "2"}


def test_official_models_are_taken_as_bodies_and_as_resources(client, ns):
    model = official.V1ConfigMap(metadata=official.V1ObjectMeta(name="a", namespace=ns), data={"k": "v"})

    created = client.create(model)

    assert client.get(official.V1ConfigMap, "a", ns) == created
    assert client.update(created.to_model()) == created
    assert client.delete(model) is None


def test_every_spelling_of_kubectl_names_the_same_resource(client, ns):
    labels = {"app": "a"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    metadata = {"name": "a", "namespace": ns}
    created = client.create(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
    )

    for spelling in (
        *("deployments", "deployment", "deploy", "Deployment", "DEPLOYMENTS.APPS", "deployments.v1.apps"),
        official.V1Deployment,
        Resource("apps", "v1", "deployments", "Deployment"),
    ):
        assert client.list(spelling, ns) == [created]


def test_an_unknown_resource_suggests_near_names(client):
    with pytest.raises(UnknownResource, match=r"Did you mean deployments\.apps"):
        client.list("deploymnets")
    with pytest.raises(UnknownResource, match="only in apps/v1"):
        client.list("deployments.v9.apps")


def test_a_body_with_no_namespace_goes_to_the_clients(fake_cluster):
    created = Client().create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"generateName": "a-"}})

    assert created.namespace == "default"
    assert Client(fake_cluster.api_client).get("cm", created.name) == created


def test_patch_and_delete_never_touch_a_successor(client, ns):
    widgets = Widgets().install(client)
    first = client.create(widgets.body("a", ns))
    client.delete(first)
    successor = client.create(widgets.body("a", ns))
    without_version = widgets.body("a", ns, uid=first.uid)

    for stale in (first, without_version):
        for subresource, field in ((None, "spec"), ("status", "status")):
            for patch in ({field: {"size": 9}}, [{"op": "add", "path": f"/{field}", "value": {"size": 9}}]):
                with pytest.raises(Conflict):
                    client.patch(stale, patch, subresource=subresource)
        with pytest.raises(Conflict):
            client.delete(stale)
        assert client.delete(stale, missing_ok=True) is None

    assert client.get(widgets.name, "a", ns) == successor
    client.patch(successor, {"spec": {"size": 2}})
    assert client.patch(successor, {"status": {"ok": True}}, subresource="status")["status"] == {"ok": True}


def test_if_unchanged_refuses_a_stale_copy(client, ns):
    stale = client.create(config_map("a", ns))
    fresh = client.patch(stale, {"data": {"n": "1"}}, if_unchanged=True)

    for patch in ({"data": {"n": "2"}}, [{"op": "add", "path": "/data/n", "value": "2"}]):
        with pytest.raises(Conflict):
            client.patch(stale, patch, if_unchanged=True)
    with pytest.raises(Conflict):
        client.delete(stale, if_unchanged=True, missing_ok=True)
    assert client.delete(fresh, if_unchanged=True) is None


def test_delete_returns_the_object_only_while_something_holds_it(client, ns):
    def make(kind, **fields):
        return client.create(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": "a", "namespace": ns}, **fields}
        )

    held = client.delete(client.create(config_map("a", ns, finalizers=["example.com/f"])))

    assert held.deleting
    # The server answers these two with the object, though it is gone.
    assert client.delete(make("Pod", spec={"containers": [{"name": "c", "image": "i"}]})) is None
    assert client.delete(make("ServiceAccount")) is None
    assert client.delete(client.get("namespaces", ns)).deleting


def test_a_partial_object_is_not_written_back(fake_cluster):
    client = fake_cluster.client
    whole = client.create(config_map("a"))
    reader = ObjectReader(Resource("", "v1", "configmaps", "ConfigMap"), metadata_only=True)
    partial = reader.read(rawjson.members(whole.to_json()))

    for body in (partial, dict(partial), {**partial, "data": {}}):
        with pytest.raises(ValueError, match="would wipe"):
            client.update(body)
    assert client.patch(partial, {"data": {"m": "1"}})["data"] == {"n": "0", "m": "1"}


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.get("cm", "../secrets/a"),
        lambda client: client.get("cm", ""),
        lambda client: client.delete(config_map("kube-system/a", namespace=None)),
        lambda client: client.list("cm", "a/b"),
        lambda client: client.list("cm", label_selector={}),
        lambda client: client.list("cm", label_selector="a in b"),
        lambda client: client.list("pods/log"),
        lambda client: client.create({"metadata": {"name": "a"}}),
        lambda client: client.create({"apiVersion": "v1", "kind": "ConfigMap"}),
        lambda client: client.delete(config_map("a"), propagation="background"),
        lambda client: client.patch(config_map("a"), {}, if_unchanged=True),
        lambda client: client.patch(config_map("a"), "{}"),
        lambda client: client.apply(config_map("a"), field_manager=""),
    ],
)
def test_a_bad_argument_is_refused_before_any_request_for_it(fake_cluster, call):
    with pytest.raises((ValueError, TypeError)):
        call(fake_cluster.client)
    assert [request for request in fake_cluster.requests if request.resource] == []


def test_a_missing_right_is_forbidden_and_a_review_needs_no_name(real_cluster, namespace):
    client = Client.from_kubeconfig(real_cluster.kubeconfig_for(namespace, "nobody"))
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}

    with pytest.raises(Forbidden):
        client.list("secrets")
    answer = client.create(
        {**review, "spec": {"resourceAttributes": {"verb": "list", "resource": "secrets"}}}
    )
    assert answer.at("status.allowed") is False


def test_a_write_is_sent_again_only_if_the_server_turned_it_away(proxy, namespace):
    def is_write(request):
        return request.method == "POST"

    proxy.fail_next(429, match=is_write, headers={"Retry-After": "1"})
    assert isinstance(proxy.client.create(config_map("a", namespace)), Object)
    first, second = filter(is_write, proxy.requests)
    assert second.time - first.time >= 1

    proxy.fail_next(504, match=is_write, headers={"Retry-After": "1"})
    with pytest.raises(ApiError):
        proxy.client.create(config_map("b", namespace))
    assert len(list(filter(is_write, proxy.requests))) == 3


@pytest.mark.parametrize("body", ["<html>Sign in</html>", {}, {"kind": "Status", "metadata": {}}])
def test_a_reply_that_is_not_a_list_does_not_pass_for_an_empty_one(proxy, namespace, body):
    proxy.fail_next(200, match=lambda request: "configmaps" in request.path, body=body)

    with pytest.raises(Unreachable, match="not a Kubernetes list"):
        proxy.client.list("configmaps", namespace)
