"""No kind's name is mistaken for another's, or for a message of the protocol."""

import contextlib

import pytest

from informer import Client, InformerFactory, Object, Resource, UnknownResource
from informer._client.rest_mapper import RESTMapper
from informer._informers.kinds import EVERYTHING, KindChoice
from informer._model.resource import ResourceName
from informer._model.selectors import Selection
from tests.support import scripted
from tests.support.objects import Widgets
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("either_client")


def install(client, group, kind, plural, singular):
    crd = Widgets().crd
    crd["metadata"]["name"] = f"{plural}.{group}"
    crd["spec"].update(group=group, names={"kind": kind, "plural": plural, "singular": singular})
    client.create(crd)

    def is_served():
        with contextlib.suppress(UnknownResource):
            return client.list(f"{plural}.{group}") == []

    eventually(is_served)


def body(group, kind, namespace, **metadata):
    metadata = {"name": "a", "namespace": namespace, **metadata}
    return {"apiVersion": f"{group}/v1", "kind": kind, "metadata": metadata}


def test_a_bodys_kind_is_never_taken_for_another_kinds_plural(real_cluster, namespace):
    client, group = real_cluster.client, Widgets().group
    install(client, group, "Setting", "settings", "setting")
    one = client.create(body(group, "Setting", namespace))

    with pytest.raises(UnknownResource):
        client.delete(body(group, "Settings", namespace))
    install(client, group, "Settings", "settingsets", "settingset")
    many = client.create(body(group, "Settings", namespace))

    assert client.list(f"settings.{group}", namespace) == [one]
    assert client.list(f"settingsets.{group}", namespace) == [many]
    with pytest.raises(UnknownResource):
        client.list(Resource(group, "v1", "setting", "Other"))


def test_a_kind_named_as_a_message_of_the_protocol_is_a_kind_like_any_other(real_cluster, namespace):
    client = real_cluster.client
    groups = {kind: Widgets().group for kind in ("Status", "PartialObjectMetadata", "List", "Scale")}
    for kind, group in groups.items():
        install(client, group, kind, "things", "thing")
    with InformerFactory(client) as factory:
        for kind, group in groups.items():
            things = factory.informer(f"things.{group}")
            held = client.delete(client.create(body(group, kind, namespace, finalizers=["example.com/f"])))

            assert (held.kind, held.deleting, held.partial) == (kind, True, False)
            assert things.wait_until(held.key, lambda obj: obj and obj.deleting) == held
            client.patch(held, {"metadata": {"finalizers": None}})
            assert client.delete(client.create(body(group, kind, namespace))) is None


def test_a_custom_kind_does_not_get_the_selectable_fields_of_its_built_in_namesake():
    job = Object.from_dict({**body("example.com", "Job", "shop"), "status": {"successful": "yes"}})
    assert Selection.of(None, None, "status.successful=yes").includes(job)


@pytest.mark.parametrize("step", [1, -1])
def test_of_two_resources_of_one_kind_the_one_that_stores_objects_is_meant(tmp_path, step):
    template = body("template.openshift.io", "Template", "shop")
    common = {"kind": "Template", "namespaced": True}
    resources = [
        {**common, "name": "processedtemplates", "verbs": ["create"]},
        {**common, "name": "templates", "verbs": ["create", "get", "list"]},
    ]
    documents = {
        "/api": {"kind": "APIVersions", "versions": []},
        "/apis": {
            "kind": "APIGroupList",
            "groups": [{"name": "template.openshift.io", "versions": [{"version": "v1"}]}],
        },
        "/apis/template.openshift.io/v1": {"resources": resources[::step]},
    }
    server = scripted.Server(lambda call: call.reply(body=documents.get(call.target, template)))
    with contextlib.closing(server):
        client = Client.from_kubeconfig(scripted.replace(tmp_path / "config", scripted.document(server.url)))
        client.create(template)
        client.get("template", "a")
        client.get("processedtemplates", "a")

    paths = [call.target.partition("/shop/")[2] for call in server.calls[-3:]]
    assert [path.partition("?")[0] for path in paths] == ["templates", "templates/a", "processedtemplates/a"]


def test_a_groups_prefix_names_the_same_informer_and_fixes_no_version(real_cluster):
    with InformerFactory(real_cluster.client) as factory:
        assert factory.informer("roles.rbac") is factory.informer("roles")
        assert factory.informer("sc.storage") is factory.informer("storageclasses.storage.k8s.io")


@pytest.mark.parametrize(
    ("excluded", "left"),
    [("services.", ["a.io", "a.io.au"]), ("services.a.io", ["", "a.io.au"]), ("services.a", [""])],
)
def test_an_exclusion_reaches_other_groups_only_if_it_names_none_exactly(excluded, left):
    kinds = [
        Resource(group, "v1", "services", "Service", verbs=("list", "watch"))
        for group in ("", "a.io", "a.io.au")
    ]

    wanted = KindChoice(EVERYTHING, None, [excluded]).matching(RESTMapper(0, kinds), [], {})

    assert [kind.group for _, kind in wanted.values()] == left


@pytest.mark.parametrize("step", [1, -1])
def test_a_group_whose_name_begins_like_a_version_is_not_taken_for_one(step):
    kinds = [Resource(group, "v1", "things", "Thing") for group in ("v1.zoo.io", "zoo.io")]
    mapper = RESTMapper(0, kinds[::step])

    for kind in kinds:
        assert mapper.find(ResourceName.of_kind(kind.api_version, "Thing")) == kind
        assert mapper.find(ResourceName.of(kind)) == mapper.find(ResourceName("things", kind.group)) == kind
