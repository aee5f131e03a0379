"""Two controllers of one name are one writer to the server, and would remove each other's work."""

import pytest

from informer import LeaderElector
from tests.support.objects import ManualLeadership
from tests.support.operators import secret

CLASH = "two controllers in this process have the name 'sites'.*name= of its own"


def service(stage, name="a"):
    return stage.client.create(stage.body("Service", name, spec={"clusterIP": "None"}))


def status(type):
    condition = {"type": type, "status": "True", "reason": "Up", "message": ""}
    return {"conditions": [condition | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]}


@pytest.mark.parametrize("sharing", ["an informer", "only the object", "a leader", "no Lease"])
def test_the_second_to_set_a_status_is_refused(stage, sharing):
    obj, leader = service(stage), ManualLeadership()
    electors = [LeaderElector(name, client=stage.client) for name in "ab"]
    leaders = {"a leader": [leader, leader], "no Lease": electors}.get(sharing, [None, None])
    informers = [
        stage.informer("services"),
        stage.informer("services", metadata_only=sharing == "only the object"),
    ]
    first, second = (
        stage.enter_context(stage.way(informer, None, leader=each).running())
        for informer, each in zip(informers, leaders, strict=True)
    )
    leader.win()
    if sharing == "no Lease":
        stage.enter_context(electors[0]).wait_until_leader(20)
    first.call("set_status", obj, status("First"))

    with pytest.raises(ValueError, match=CLASH):
        second.call("set_status", obj, status("Second"))

    assert first.call("set_status", obj, status("First")).at("status.conditions[*].type") == ["First"]


def test_replicas_successors_and_controllers_of_other_objects_may_share_a_name(stage):
    obj, leaders = service(stage), [ManualLeadership(), ManualLeadership()]
    for leader in leaders:
        leader.win()
    with stage.make(of="services").running() as predecessor:
        predecessor.call("set_status", obj, status("Old"))
    for leader in leaders:
        stage.start(of="services", leader=leader).call("set_status", obj, status("Ready"))
    of_others = stage.way(stage.informer("services", field_selector="metadata.name=b"), None)

    written = stage.enter_context(of_others.running()).call(
        "set_status", service(stage, "b"), status("Ready")
    )

    assert written.condition("Ready") and stage.get("services", "a").at("status.conditions[*].type") == [
        "Ready"
    ]


def test_neither_deletes_nor_rewrites_the_others_child(stage):
    owner, first, second = stage.owner(), stage.start(None, "secrets"), stage.start(None, "secrets")
    child = first.call("ensure", secret("x", a="1"), owner)
    second.wait_idle()

    with pytest.raises(ValueError, match=CLASH):
        second.call("prune", owner, keep=[])
    with pytest.raises(ValueError, match=CLASH):
        second.call("ensure", secret("x", b="2"), owner)

    assert stage.get("secrets", "x") == child


@pytest.mark.parametrize("other", ["of another kind", "of other objects"])
def test_controllers_of_other_owners_may_share_a_name_and_an_informer_of_children(stage, other):
    owner, first = stage.owner(), stage.start(None, "secrets")
    of_others = {
        "of another kind": lambda: stage.informer("services"),
        "of other objects": lambda: stage.informer("configmaps", label_selector="other=yes"),
    }[other]()
    stage.enter_context(stage.way(of_others, None).owns(stage.informer("secrets")).running())
    first.call("ensure", secret("x"), owner)
    first.wait_idle()

    first.call("prune", owner, keep=[])

    assert stage.names() == []
