"""Whatever happens to an operator and its objects, it ends with the wanted children and the right status.

Each part in an owner's spec asks for one Secret, and the name of the part says how that Secret is ensured.
"""

import base64
import contextlib
import os
import uuid

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from informer import AlreadyExists, Conflict, InformerFactory, NotFound, NotOwned, adopt
from tests.support.controllers import FINALIZER
from tests.support.objects import ManualLeadership, Widgets, new_namespace
from tests.support.operators import Async, Plain, secret
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

# For each part: whether its child is in another namespace than the owner, and the options for `ensure`.
WAYS = {
    "near": (False, {}),
    "far": (True, {}),
    "password": (True, {"if_exists": "keep"}),
    "frozen": (False, {"if_exists": "recreate"}),
    "far-frozen": (True, {"if_exists": "recreate"}),
    "taken": (True, {"take_over": True}),
}
OWNERS, NAMES = st.sampled_from("ab"), st.sampled_from(list(WAYS))
DATA = st.dictionaries(st.sampled_from("pq"), st.sampled_from("12"))
PARTS = st.dictionaries(NAMES, DATA)
STEPS = st.one_of(
    st.tuples(st.just("specify"), OWNERS, PARTS),
    st.tuples(st.just("replace_owner"), OWNERS, PARTS),
    st.tuples(st.just("crash_in_deletion"), OWNERS, PARTS, st.integers(0, 5), st.booleans()),
    st.tuples(st.just("inherit"), OWNERS, st.sampled_from(["near", "frozen", "taken"]), DATA),
    st.tuples(st.just("edit_child"), OWNERS, st.sampled_from(["near", "far", "taken"])),
    st.tuples(st.just("add_stranger"), OWNERS, NAMES.filter(lambda name: name != "taken")),
    st.tuples(st.sampled_from(["delete_child", "copy_child"]), OWNERS, NAMES),
    st.tuples(st.sampled_from(["restart", "change_leader", "settle"])),
)


def text_of(child):
    return {key: base64.b64decode(value).decode() for key, value in child.get("data", {}).items()}


def owner_uid(child):
    references = child.owner_references
    return references[0]["uid"] if references else child.labels.get("kube-informer/owner-uid")


def sizes(parts):
    return {name: len(data) for name, data in parts.items()}


class World(contextlib.ExitStack):
    def __init__(self, cluster, widgets, way):
        super().__init__()
        self.client, self.widgets, self.way = cluster.client, widgets, way
        self.proxy = self.enter_context(FaultProxy(cluster))
        self.namespace, self.elsewhere = new_namespace(self.client), new_namespace(self.client)
        self.strangers = {}  # The objects that the operator must leave alone, by key.
        self.passwords = set()  # The UID and the value of each password that the operator has been given.
        self.wanted = {owner: {name: {"p": "1"} for name in WAYS} for owner in "ab"}
        for name in self.wanted:
            self.create(name)
        self.replicas = [self.replica(), self.replica()]  # the first leads
        self.replicas[0][1].win()

    def body(self, owner, name, data):
        body = secret(f"{owner}-{name}", **data) | ({"immutable": True} if "frozen" in name else {})
        body["metadata"]["namespace"] = self.elsewhere if WAYS[name][0] else self.namespace
        return body

    def key(self, owner, name):
        return "{namespace}/{name}".format_map(self.body(owner, name, {})["metadata"])

    def secrets(self):
        return {each.key: each for each in self.client.list("secrets", [self.namespace, self.elsewhere])}

    def child(self, owner, name):
        key = self.key(owner, name)
        return None if key in self.strangers else self.secrets().get(key)

    async def publish(self, operator, obj):
        parts, kept = obj.at("spec.parts"), []
        for name, data in parts.items():
            body = self.body(obj.name, name, {"p": uuid.uuid4().hex} if name == "password" else data)
            with contextlib.suppress(NotOwned):
                kept.append(await operator.do("ensure", body, obj, **WAYS[name][1]))
                if name == "password":
                    self.passwords.add((kept[-1].uid, text_of(kept[-1])["p"]))
        await operator.do("prune", obj, keep=kept)
        await operator.do("set_status", obj, {"observedGeneration": obj.generation, "sizes": sizes(parts)})

    def replica(self):
        stack, leader = self.enter_context(contextlib.ExitStack()), ManualLeadership()
        factory = stack.enter_context(InformerFactory(self.proxy.client))
        widgets = factory.informer(self.widgets.name, namespace=self.namespace)
        operator = self.way(widgets, self.publish, leader=leader, workers=2, finalizer=FINALIZER)
        operator.owns(factory.informer("secrets", namespace=[self.namespace, self.elsewhere]))
        return stack.enter_context(operator.running()), leader, stack

    def find(self, owner):
        return next(
            (each for each in self.client.list(self.widgets.name, self.namespace) if each.name == owner), None
        )

    def create(self, owner):
        self.client.create(self.widgets.body(owner, self.namespace, spec={"parts": self.wanted[owner]}))

    def specify(self, owner, parts):
        self.wanted[owner] = parts
        change = [{"op": "replace", "path": "/spec/parts", "value": parts}]
        self.client.patch(self.widgets.body(owner, self.namespace), change)

    def replace_owner(self, owner, parts):
        def delete():  # Without the precondition, the delete could overtake the finalizer.
            with contextlib.suppress(Conflict):
                self.client.delete(old := self.find(owner), if_unchanged=True)
                return old

        self.succeed(eventually(delete), parts)

    def crash_in_deletion(self, owner, parts, writes, reaches_the_server):
        """Delete an owner, and kill the operator after so many writes, while the next is on its way."""
        self.settle()
        old, leader, seen, is_armed = self.find(owner), self.replicas[0][1], [], True

        def is_lost(request):
            if not is_armed or request.method == "GET":
                return False
            seen.append(request)
            if len(seen) == writes + 1:
                leader.lose()
                return not reaches_the_server
            return False

        self.proxy.fail_next(500, match=is_lost)
        self.client.delete(old)
        eventually(lambda: len(seen) > writes or self.find(owner) is None)
        is_armed = False
        self.restart()
        self.succeed(old, parts)

    def succeed(self, old, parts):
        """Wait for the owner `old` to go, and make another of the same name."""
        eventually(lambda: self.find(old.name) is None)
        for key, each in self.secrets().items():
            if owner_uid(each) == old.uid and key not in self.strangers:
                assert each.owner_references, f"{key} has outlived its owner"
                # The real garbage collector learns of a new kind only after half a minute, so do its work.
                self.client.delete(each, missing_ok=True)
        self.wanted[old.name] = parts
        self.create(old.name)

    def inherit(self, owner, name, data):
        """Make a child as a previous operator would have, by a plain create, and then ask for that child."""
        others = {each: value for each, value in self.wanted[owner].items() if each != name}
        self.specify(owner, others)
        self.settle()
        body = self.body(owner, name, dict.fromkeys(data, "old"))
        with contextlib.suppress(AlreadyExists):
            self.client.create(body if name == "taken" else adopt(body, self.find(owner)))
        self.specify(owner, {**others, name: data})
        self.settle()

    def add_stranger(self, owner, name, **metadata):
        body = self.body(owner, name, {"theirs": "1"})
        body["metadata"] |= metadata
        with contextlib.suppress(AlreadyExists):
            made = self.client.create(body)
            self.strangers[made.key] = made

    def copy_child(self, owner, name):
        if child := self.child(owner, name):
            self.add_stranger(f"copy-of-{owner}", name, labels=child.labels, annotations=child.annotations)

    def edit_child(self, owner, name):
        # Only a field that the operator has set: one that we add would rightly stay.
        self.settle()
        if child := self.child(owner, name):
            with contextlib.suppress(NotFound, Conflict):
                self.client.patch(child, {"stringData": dict.fromkeys(child.get("data", {}), "drift")})
            self.settle()

    def delete_child(self, owner, name):
        if child := self.child(owner, name):
            self.client.delete(child, missing_ok=True)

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
        self.settle()
        found, passwords = self.secrets(), dict(self.passwords)
        assert {key: found.pop(key, None) for key in self.strangers} == self.strangers
        assert len(passwords) == len(self.passwords), "a password has changed"
        wanted = {
            key: (self.find(owner).uid, {"p": passwords.get(found[key].uid)} if name == "password" else data)
            for owner, parts in self.wanted.items()
            for name, data in parts.items()
            if (key := self.key(owner, name)) not in self.strangers
        }
        assert {key: (owner_uid(each), text_of(each)) for key, each in found.items()} == wanted
        for each in self.client.list(self.widgets.name, self.namespace):
            status = {"observedGeneration": each.generation, "sizes": sizes(self.wanted[each.name])}
            assert each["status"] == status


WIDGETS = Widgets()


@pytest.mark.parametrize("way", [Plain, Async])
def test_an_operator_ends_with_exactly_the_wanted_children_and_status(cluster, way):
    cluster.install_crd(WIDGETS.crd)
    examples = int(os.environ.get("INFORMER_MODEL_EXAMPLES", 0))

    @settings(
        max_examples=examples or 6, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.lists(STEPS, min_size=8, max_size=16))
    def play(story):
        with World(cluster, WIDGETS, way) as world:
            for name, *args in story:
                getattr(world, name)(*args)
            world.check()

    play()


def test_a_crash_at_each_step_of_a_deletion_leaves_no_child_behind(cluster):
    cluster.install_crd(WIDGETS.crd)
    parts = {"far": {"p": "1"}, "password": {}}
    with World(cluster, WIDGETS, Plain) as world:
        world.specify("a", parts)
        for writes in range(3):  # The operator deletes two children, and then removes the finalizer.
            for reaches_the_server in (False, True):
                world.crash_in_deletion("a", parts, writes, reaches_the_server)
        world.check()
