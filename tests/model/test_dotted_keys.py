"""A path may end in a key that has dots."""

import pytest

from informer import Controller, InformerFactory, Object, predicates
from tests.support.objects import config_map, new_namespace
from tests.support.waiting import eventually

NAME = "app.kubernetes.io/name"
LABELS = {"app": "short", NAME: "web"}
OBJECT = Object.from_dict(
    {
        "metadata": {"name": "a", "labels": LABELS, "annotations": {"example.com/a.b": "note"}},
        "data": {"app.conf": "text", "tls": None, "tls.crt": "pem"},
        "spec": {
            "selector": {"matchLabels": LABELS},
            "template": {"metadata": {"labels": LABELS}, "spec": {"nodeSelector": {"kubernetes.io/os": "x"}}},
            "containers": [{"limits": {"nvidia.com/gpu": "1"}}, {"limits": {}}],
            "labels": {"team": {"name": "nested"}, "team.name": "flat", "team.size": 2},
        },
    }
)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (f"metadata.labels.{NAME}", "web"),
        (r".metadata.labels.app\.kubernetes\.io/name", "web"),
        ("metadata.annotations.example.com/a.b", "note"),
        (f"spec.template.metadata.labels.{NAME}", "web"),
        (f"spec.selector.matchLabels.{NAME}", "web"),
        ("spec.template.spec.nodeSelector.kubernetes.io/os", "x"),
        ("spec.containers[*].limits.nvidia.com/gpu", ["1"]),
        ("spec.containers[0].limits.nvidia.com/gpu", "1"),
        ("data.app.conf", "text"),
        ("data.tls.crt", "pem"),
        ("spec.labels.team.size", 2),
    ],
)
def test_the_rest_of_a_path_is_tried_as_one_key(path, value):
    assert OBJECT.at(path) == value


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("metadata.labels.app", "short"),
        (f'metadata.labels["{NAME}"]', "web"),
        ("spec.labels.team.name", "nested"),
        ("metadata.labels.app.other.io/name", "default"),
        ("data.app.other", "default"),
        ('data["app"]["conf"]', "default"),
        (("data", "app", "conf"), "default"),
    ],
)
def test_other_paths_keep_their_meaning(path, value):
    assert OBJECT.at(path, "default") == value


def test_indexes_predicates_and_references_take_such_a_path(cluster):
    client, path = cluster.client, f"metadata.labels.{NAME}"
    namespace = new_namespace(client)
    obj = client.create(config_map("a", namespace, labels={NAME: "web"}))
    seen, secrets_seen = [], []

    class Reader(Controller):
        def reconcile(self, key, obj):
            secrets_seen.append(len(secrets))

    with InformerFactory(client) as factory:
        maps, secrets = (factory.informer(kind, namespace=namespace) for kind in ("configmaps", "secrets"))
        maps.add_index("name", path)
        assert maps.by_index("name", "web") == [obj]

        maps.add_handler(lambda delta: seen.append(delta.object.at(path)), predicate=predicates.changed(path))
        eventually(lambda: "web" in seen)
        maps.wait_for_write(client.patch(obj, {"metadata": {"labels": {NAME: "shop"}}}))
        eventually(lambda: "shop" in seen)

        with Reader(maps).references(secrets, path) as controller:
            controller.wait_idle()
            metadata = {"name": "shop", "namespace": namespace}
            client.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
            eventually(lambda: 1 in secrets_seen)
