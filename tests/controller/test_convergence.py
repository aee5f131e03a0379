"""Whatever happens to an operator and its objects, it ends with the wanted children and the right status."""

import base64
import contextlib
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from informer import Conflict, InformerFactory, NotFound
from tests.support.objects import ManualLeadership, Widgets, new_namespace
from tests.support.operators import Async, Plain, secret
from tests.support.waiting import eventually

OWNERS, NAMES = st.sampled_from("ab"), st.sampled_from("xyz")
PARTS = st.dictionaries(NAMES, st.dictionaries(st.sampled_from("pq"), st.sampled_from("12")))
STEPS = st.one_of(
    st.tuples(st.just("specify"), OWNERS, PARTS),
    st.tuples(st.just("replace_owner"), OWNERS, PARTS),
    st.tuples(st.sampled_from(["edit_child", "delete_child"]), OWNERS, NAMES),
    st.tuples(st.sampled_from(["restart", "change_leader", "settle"])),
)


async def publish(self, obj):
    parts = obj.at("spec.parts")
    kept = [await self.do("ensure", secret(f"{obj.name}-{name}", **parts[name]), obj) for name in parts]
    await self.do("prune", obj, keep=kept)
    await self.do("set_status", obj, {"observedGeneration": obj.generation, "sizes": sizes(parts)})


def sizes(parts):
    return {name: len(data) for name, data in parts.items()}


class World(contextlib.ExitStack):
    def __init__(self, client, widgets, way):
        super().__init__()
        self.client, self.widgets, self.way = client, widgets, way
        self.namespace = new_namespace(client)
        self.wanted = {name: {"x": {"p": "1"}} for name in "ab"}
        for name in self.wanted:
            self.create(name)
        self.replicas = [self.replica(), self.replica()]  # the first leads
        self.replicas[0][1].win()

    def replica(self):
        stack, leader = self.enter_context(contextlib.ExitStack()), ManualLeadership()
        factory = stack.enter_context(InformerFactory(self.client))
        widgets, secrets = (
            factory.informer(each, namespace=self.namespace) for each in (self.widgets.name, "secrets")
        )
        operator = self.way(widgets, publish, leader=leader, workers=2).owns(secrets)
        return stack.enter_context(operator.running()), leader, stack

    def create(self, owner):
        self.client.create(self.widgets.body(owner, self.namespace, spec={"parts": self.wanted[owner]}))

    def specify(self, owner, parts):
        self.wanted[owner] = parts
        change = [{"op": "replace", "path": "/spec/parts", "value": parts}]
        self.client.patch(self.widgets.body(owner, self.namespace), change)

    def replace_owner(self, owner, parts):
        self.wanted[owner] = parts
        self.client.delete(self.widgets.body(owner, self.namespace))
        self.create(owner)

    def edit_child(self, owner, name):
        # Only a field that the operator has set: one that we add would rightly stay.
        with contextlib.suppress(NotFound, Conflict):
            self.settle()
            child = self.client.get("secrets", f"{owner}-{name}", self.namespace)
            self.client.patch(child, {"stringData": dict.fromkeys(child.get("data", {}), "drift")})
            self.settle()

    def delete_child(self, owner, name):
        with contextlib.suppress(NotFound):
            self.client.delete(self.client.get("secrets", f"{owner}-{name}", self.namespace), missing_ok=True)

    def restart(self):
        self.replicas[0][2].close()
        self.replicas[0] = self.replica()
        self.replicas[0][1].win()

    def change_leader(self):
        term = self.replicas[0][1].term
        self.replicas[0][1].lose()
        assert term.wait_idle(30)  # as a Lease's duration would see to
        self.replicas.reverse()
        self.replicas[0][1].win()

    def settle(self):
        self.replicas[0][0].wait_idle()

    def check(self):
        def children():
            self.settle()
            return {
                (each.name, each.owner_references[0]["uid"]): {
                    key: base64.b64decode(value).decode() for key, value in each.get("data", {}).items()
                }
                for each in self.client.list("secrets", self.namespace)
            }

        self.settle()
        owners = self.client.list(self.widgets.name, self.namespace)
        wanted = {
            (f"{each.name}-{name}", each.uid): data
            for each in owners
            for name, data in self.wanted[each.name].items()
        }
        # The garbage collector takes a moment over an earlier owner's children.
        eventually(lambda: children().keys() == wanted.keys(), 60)
        assert children() == wanted
        for each in self.client.list(self.widgets.name, self.namespace):
            status = {"observedGeneration": each.generation, "sizes": sizes(self.wanted[each.name])}
            assert each["status"] == status


WIDGETS = Widgets()


@pytest.mark.parametrize("way", [Plain, Async])
def test_an_operator_ends_with_exactly_the_wanted_children_and_status(cluster, way):
    cluster.install_crd(WIDGETS.crd)
    # The real garbage collector learns of a new kind only after half a minute, so that is left to long runs.
    examples = int(os.environ.get("INFORMER_MODEL_EXAMPLES", 0))
    steps = (
        STEPS
        if examples or hasattr(cluster, "settle")
        else STEPS.filter(lambda step: step[0] != "replace_owner")
    )

    @settings(
        max_examples=examples or 6, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.lists(steps, min_size=8, max_size=16))
    def play(story):
        with World(cluster.client, WIDGETS, way) as world:
            for name, *args in story:
                getattr(world, name)(*args)
            world.check()

    play()
