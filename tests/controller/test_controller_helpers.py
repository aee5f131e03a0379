"""adopt() and set_condition()."""

import copy

import pytest

from informer import Object, adopt, set_condition
from tests.support.objects import config_map, new_namespace
from tests.support.waiting import eventually

OWNER = Object.from_dict(config_map("owner", "shop", uid="u1"))
NODE = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n", "uid": "u2"}}
LONG_AGO = "2020-01-01T00:00:00Z"


def child(**metadata):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "child", **metadata}}


def test_adopt_gives_a_copy_with_a_controller_reference_and_the_owners_namespace():
    body = child()
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": "u1"}

    assert adopt(body, OWNER) == child(
        namespace="shop", ownerReferences=[{**reference, "controller": True, "blockOwnerDeletion": True}]
    )
    assert body == child()


def test_adopting_twice_changes_nothing_and_other_owners_stay():
    other = {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "u3"}
    once = adopt(child(ownerReferences=[other]), OWNER)

    assert adopt(once, OWNER) == once
    assert once["metadata"]["ownerReferences"][0] == other


def test_a_cluster_scoped_owner_can_own_in_any_namespace():
    assert adopt(child(namespace="other"), NODE)["metadata"]["namespace"] == "other"
    assert "namespace" not in adopt(child(), NODE)["metadata"]


@pytest.mark.parametrize(
    ("body", "owner", "words"),
    [
        (child(namespace="other"), OWNER, "another namespace"),
        (adopt(child(), NODE), OWNER, "only one controller"),
        (child(), config_map("unsaved"), "no UID"),
        (child(), {"metadata": {"name": "a", "uid": "u"}}, "apiVersion and kind"),
        (NODE, OWNER, "cluster-scoped"),
    ],
)
def test_a_reference_that_kubernetes_would_not_honour_is_refused(body, owner, words):
    with pytest.raises(ValueError, match=words):
        adopt(body, owner)


def test_a_new_cluster_scoped_child_of_a_namespaced_owner_is_refused_at_the_write(fake_cluster):
    with pytest.raises(ValueError, match="cluster-scoped"):
        fake_cluster.client.create(adopt({**NODE, "metadata": {"name": "new"}}, OWNER))


def test_an_adopted_child_goes_with_its_owner(cluster):
    namespace = new_namespace(cluster.client)
    owner = cluster.client.create(config_map("owner", namespace))
    cluster.client.create(adopt(child(), owner))

    cluster.client.delete(owner)

    assert eventually(lambda: cluster.client.list("secrets", namespace) == [])


def test_the_transition_time_moves_only_when_the_status_changes():
    ready = {"type": "Ready", "status": "True", "reason": "A", "message": "", "lastTransitionTime": LONG_AGO}
    conditions = [ready, {"type": "Other", "status": "False"}]
    before = copy.deepcopy(conditions)

    assert set_condition(conditions, "Ready", True, "A") == before
    assert set_condition(conditions, "Ready", "True", "B", "why")[0] == ready | {
        "reason": "B",
        "message": "why",
    }
    changed, other = set_condition(conditions, "Ready", False, "A", observed_generation=3)
    assert (changed["status"], changed["observedGeneration"], other) == ("False", 3, before[1])
    assert changed["lastTransitionTime"] > LONG_AGO
    assert conditions == before


def test_a_new_condition_is_stored_as_it_was_made(real_cluster, namespace):
    client = real_cluster.client
    metadata, spec = {"name": "s", "namespace": namespace}, {"type": "ExternalName", "externalName": "a.test"}
    service = client.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    conditions = set_condition(None, "Ready", "Unknown", "Starting")

    stored = client.patch(service, {"status": {"conditions": conditions}}, subresource="status")

    assert stored.at("status.conditions") == conditions


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (([], "Ready", "yes", "A"), ValueError),
        (([], "Ready", None, "A"), ValueError),
        (([], "Ready", True, ""), ValueError),
        (({"conditions": []}, "Ready", True, "A"), TypeError),
    ],
)
def test_a_bad_condition_is_refused(arguments, error):
    with pytest.raises(error):
        set_condition(*arguments)
