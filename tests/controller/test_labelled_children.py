"""Children that no owner reference can reach: those in another namespace, and cluster-scoped ones."""

import json

import pytest

from informer import Controller, NotFound, NotOwned, Requeue, Shards, adopt, finalizers
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import new_namespace
from tests.support.operators import Plain, Stage, secret
from tests.support.waiting import eventually

LABEL, ANNOTATION = "kube-informer/owner-uid", "kube-informer/owner"


class Abroad:
    """A second namespace, into which the operator of a Stage puts a Secret for each key of an owner."""

    def __init__(self, stage):
        self.stage, self.client = stage, stage.client
        self.namespace = new_namespace(stage.client)

    def secret(self, name, **data):
        body = secret(name, {"app": "site"}, **data)
        body["metadata"]["namespace"] = self.namespace
        return body

    def informer(self, **options):
        return self.stage.factory.informer("secrets", namespace=self.namespace, **options)

    async def publish(self, operator, obj):
        kept = [await operator.do("ensure", self.secret(name, a="1"), obj) for name in obj.get("data", {})]
        await operator.do("prune", obj, keep=kept)

    def start(self, script=None, informer=None, **options):
        return self.stage.start(script, informer or self.informer(), finalizer=FINALIZER, **options)

    def get(self, name):
        return self.client.get("secrets", name, self.namespace)

    def names(self):
        return [each.name for each in self.client.list("secrets", self.namespace)]


@pytest.fixture
def abroad(stage):
    return Abroad(stage)


@pytest.fixture
def simple(fake_cluster):
    with Stage(fake_cluster, Plain) as stage:
        yield Abroad(stage)


def bare(obj):
    return {**obj, "metadata": {}}


@pytest.mark.parametrize("view", ["whole", "metadata", "transformed", "in a set"])
def test_a_child_in_another_namespace_is_restored_pruned_and_deleted_with_its_owner(abroad, view, caplog):
    stage, client = abroad.stage, abroad.client
    informer = {
        "whole": abroad.informer,
        "metadata": lambda: abroad.informer(metadata_only=True),
        "transformed": lambda: abroad.informer(transform=bare),
        "in a set": lambda: stage.factory.informer_set(["secrets"], namespace=abroad.namespace),
    }[view]()
    owner = stage.owner(x="", y="")
    operator = abroad.start(abroad.publish, informer)
    child = abroad.get("x")
    assert (child.labels[LABEL], child.owner_references) == (owner.uid, [])
    assert json.loads(child.annotations[ANNOTATION])["key"] == owner.key

    copied = {
        "name": "copy",
        "namespace": abroad.namespace,
        "labels": child.labels,
        "annotations": child.annotations,
    }
    copy = client.create({**secret("copy"), "metadata": copied})
    client.delete(child)
    operator.wait_idle()
    assert [each.name for each in operator.children(owner)] == ["x", "y"]

    client.patch(owner, {"data": {"y": None}})
    operator.wait_idle()
    assert abroad.names() == ["copy", "x"]

    before = len(stage.writes())
    operator.enqueue(owner)
    operator.wait_idle()
    assert len(stage.writes()) == before

    client.delete(owner)
    operator.wait_idle()
    assert (client.list("secrets", abroad.namespace), stage.names("configmaps")) == ([copy], [])
    assert problems(caplog) == []


@pytest.mark.parametrize("propagation", ["Background", "Foreground", "Orphan"])
def test_a_cluster_scoped_child_goes_with_its_namespaced_owner_however_that_is_deleted(stage, propagation):
    metadata = {"name": stage.namespace, "labels": {"of": stage.namespace}}
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": metadata}
    roles, owner = stage.factory.informer("clusterroles", label_selector=metadata["labels"]), stage.owner()
    operator = stage.start(lambda self, obj: self.do("ensure", role, obj), roles, finalizer=FINALIZER)
    assert [each.key for each in operator.children(owner)] == [stage.namespace]

    stage.client.delete(owner, propagation=propagation)

    eventually(lambda: stage.names("configmaps") == [])
    with pytest.raises(NotFound):
        stage.client.get("clusterroles", stage.namespace)


@pytest.mark.parametrize("if_exists", ["apply", "keep"])
def test_a_child_to_which_a_previous_operator_gave_a_useless_reference_goes_with_its_owner(simple, if_exists):
    stage, owner = simple.stage, simple.stage.owner()
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "x"}}
    references = adopt(role, owner)["metadata"]["ownerReferences"]
    stage.client.create({**role, "metadata": {"name": "x", "ownerReferences": references}})
    operator = simple.start(
        lambda self, obj: self.do("ensure", role, obj, if_exists=if_exists),
        stage.factory.informer("clusterroles"),
    )
    assert [each.key for each in operator.children(owner)] == ["x"]

    stage.client.delete(owner)
    operator.wait_idle()

    assert ("DELETE", "x") in stage.writes()


def test_a_tenants_object_and_another_owners_child_are_neither_changed_nor_deleted(abroad):
    stage, tenants = abroad.stage, abroad.client.create(abroad.secret("x", a="theirs"))
    first, second = stage.owner("first"), stage.owner("second")
    operator = abroad.start()
    child = operator.call("ensure", abroad.secret("y"), first)

    with pytest.raises(NotOwned, match="has no controller"):
        operator.call("ensure", abroad.secret("x", a="ours"), second)
    with pytest.raises(NotOwned, match=f"belongs to ConfigMap {first.key}"):
        operator.call("ensure", abroad.secret("y"), second, take_over=True)
    stage.client.delete(second)
    operator.wait_idle()

    assert abroad.client.list("secrets", abroad.namespace) == [tenants, child]


@pytest.mark.parametrize("if_exists", ["apply", "keep"])
def test_take_over_adopts_a_child_whose_owner_is_gone(abroad, if_exists):
    stage, earlier = abroad.stage, abroad.stage.owner()
    with stage.make(None, abroad.informer(), finalizer=FINALIZER).running() as operator:
        operator.wait_idle()
        child = operator.call("ensure", abroad.secret("x", a="1"), earlier)
    stage.client.delete(finalizers.remove(stage.client, earlier, FINALIZER))
    restored, operator = stage.owner(), abroad.start()

    with pytest.raises(NotOwned, match=r"its owner ConfigMap \S+ is gone.*take_over=True"):
        operator.call("ensure", abroad.secret("x", a="2"), restored, if_exists=if_exists)
    adopted = operator.call(
        "ensure", abroad.secret("x", a="2"), restored, take_over=True, if_exists=if_exists
    )

    assert (adopted.uid, adopted.labels[LABEL]) == (child.uid, restored.uid)
    assert (adopted["data"] == child["data"]) == (if_exists == "keep")
    stage.client.delete(restored)
    operator.wait_idle()
    assert abroad.names() == []


def test_the_deletion_finds_a_child_that_the_cache_lacks_and_spares_one_that_lost_its_label(abroad):
    stage, owner = abroad.stage, abroad.stage.owner()
    operator = abroad.start(None, abroad.informer(label_selector="app=site"))
    kept, hidden = (operator.call("ensure", abroad.secret(name), owner) for name in ("kept", "hidden"))
    stage.client.patch(hidden, {"metadata": {"labels": {"app": None}}})
    operator.wait_idle()
    stage.proxy.hold_watches(lambda request: "secrets" in request.path)
    stage.client.patch(kept, {"metadata": {"labels": {LABEL: None}}})
    operator.call("ensure", abroad.secret("unseen"), owner)

    stage.client.delete(owner)

    eventually(lambda: stage.names("configmaps") == [])
    assert abroad.names() == ["kept"]


def test_children_are_deleted_after_finalize_and_a_refused_delete_keeps_the_finalizer_on(simple):
    stage, seen, may_finish = simple.stage, [], []

    def reconcile(self, key, obj):
        if obj is not None:
            self.ensure(simple.secret("x"), obj)

    def finalize(self, obj):
        seen.append(simple.names())
        return None if may_finish else Requeue(after=3600)

    def start():
        options = {"finalize": finalize, "finalizer": FINALIZER, "name": "sites"}
        return Scripted(stage.informer("configmaps"), reconcile, **options).owns(simple.informer())

    owner = stage.owner()
    with start() as operator:
        operator.wait_idle()
        stage.client.delete(owner)
        operator.wait_idle()
    seen.clear()
    may_finish.append(True)
    stage.proxy.fail_next(403, match=lambda request: request.method == "DELETE")
    with start() as operator:
        operator.wait_idle()

    assert (seen, simple.names(), stage.names("configmaps")) == ([["x"], ["x"]], [], [])


def test_an_owner_that_is_released_while_it_lives_keeps_its_children(simple):
    stage, owner = simple.stage, simple.stage.owner(x="")
    owners = stage.informer("configmaps", label_selector="!released")
    with Plain(owners, simple.publish, finalizer=FINALIZER).owns(simple.informer()) as operator:
        operator.wait_idle()
        stage.client.patch(owner, {"metadata": {"labels": {"released": "yes"}}})
        operator.wait_idle()

        with pytest.raises(ValueError, match="finalizer"):
            operator.ensure(simple.secret("y"), operator.client.get("configmaps", "owner", stage.namespace))

    assert (stage.get("configmaps", "owner").finalizers, simple.names()) == ([], ["x"])


def test_the_error_says_whether_the_finalizer_or_the_informer_is_missing(simple):
    stage, owner = simple.stage, simple.stage.owner()
    for owned, finalizer, remedy in [
        (simple.informer(), None, 'give the controller a finalizer="your.domain/name"$'),
        ("services", FINALIZER, r'owner: add owns\(factory.informer\("secrets"\)\)$'),
        ("secrets", FINALIZER, "owner: make the child match the selectors and namespaces"),
        (simple.informer(label_selector="app=other"), FINALIZER, "owner: make the child match"),
    ]:
        with stage.make(None, owned, finalizer=finalizer) as operator:
            operator.wait_idle()
            with pytest.raises(ValueError, match=remedy):
                operator.ensure(simple.secret("x"), owner)
    assert simple.names() == []


def test_no_child_is_made_for_a_stale_copy_of_an_owner_that_has_been_finalized(simple):
    stage = simple.stage
    stage.owner()
    operator = simple.start()
    stale = stage.get("configmaps", "owner")
    stage.client.delete(stale)
    operator.wait_idle()

    with pytest.raises(ValueError, match="is gone, is being deleted"):
        operator.ensure(simple.secret("x"), stale)

    assert simple.names() == []


@pytest.mark.parametrize("text", ["", "{", "[]", '{"key": 7}', "[" * 5000], ids=range(5))
def test_an_object_with_a_broken_annotation_is_a_strangers(simple, text, caplog):
    owner, body = simple.stage.owner(), simple.secret("x")
    body["metadata"] |= {"labels": {LABEL: owner.uid}, "annotations": {ANNOTATION: text}}
    simple.client.create(body)

    assert (simple.start().children(owner), problems(caplog)) == ([], [])


def test_a_child_may_go_into_a_selected_namespace_that_the_same_reconcile_has_made(simple, caplog):
    stage = simple.stage
    tenant = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "t", "labels": {"tenant": "yes"}}}

    async def script(self, obj):
        self.ensure(tenant, obj)
        self.ensure({**secret("x"), "metadata": {"name": "x", "namespace": "t"}}, obj)

    secrets = stage.factory.informer("secrets", namespace_selector="tenant=yes")
    operator = stage.start(script, stage.factory.informer("namespaces"), secrets, finalizer=FINALIZER)
    owner = stage.owner()
    operator.wait_idle()
    eventually(lambda: [each.key for each in operator.children(owner)] == ["t", "t/x"])

    stage.client.delete(owner)
    eventually(lambda: stage.names("configmaps") == [])
    assert (stage.client.list("secrets", "t"), problems(caplog)) == ([], [])


def test_a_deletion_costs_no_list_for_a_controller_whose_children_all_have_owner_references(simple):
    class Local(Controller):
        def reconcile(self, key, obj):
            if obj is not None:
                self.ensure(secret("x"), obj)

        def finalize(self, obj):
            pass

    stage, owner = simple.stage, simple.stage.owner()
    local = Local(stage.informer("configmaps"), name="local", finalizer=FINALIZER)
    with local.owns(stage.factory.informer("secrets")):
        local.wait_idle()
        stage.client.delete(owner)
        local.wait_idle()

    assert stage.names("configmaps") == []
    assert [each for each in stage.proxy.requests if LABEL in each.query.get("labelSelector", "")] == []


def test_under_shards_a_child_reaches_the_replica_that_holds_its_owner(abroad):
    stage, operators = abroad.stage, []
    for identity in "ab":
        shards = Shards("sites", namespace=stage.namespace, client=stage.client, count=4, identity=identity)
        operators.append(abroad.start(abroad.publish, leader=stage.enter_context(shards)))
    names = [f"n{number}" for number in range(6)]
    owners = [stage.owner(name, **{name: ""}) for name in names]
    eventually(lambda: abroad.names() == names)

    for name in names:
        stage.client.delete(abroad.get(name))
    eventually(lambda: abroad.names() == names)

    for each in owners:
        stage.client.delete(each)
    eventually(lambda: stage.names("configmaps") == [])
    assert abroad.names() == []


def test_a_terminating_namespace_costs_one_line_at_info_and_a_long_backoff(clock, abroad, caplog):
    caplog.set_level("INFO", "informer")
    stage, hold = abroad.stage, abroad.secret("hold")
    hold["metadata"]["finalizers"] = ["example.com/hold"]
    stage.client.create(hold)
    stage.client.delete(stage.client.get("namespaces", abroad.namespace))
    operator = abroad.start(abroad.publish)
    owner = stage.owner(x="")

    def tries():
        operator.wait_idle()
        return stage.writes().count(("PATCH", "x"))

    def lines():
        return [each.levelname for each in caplog.records if f"key={owner.key}" in each.getMessage()]

    before = tries()
    clock.advance(200)
    assert tries() == before
    clock.advance(100)
    eventually(lambda: tries() == before + 1)

    stage.client.delete(owner)
    operator.wait_idle()
    assert (lines(), problems(caplog)) == (["INFO"], [])
    finalizers.remove(stage.client, abroad.get("hold"), "example.com/hold")
