"""ensure, children and prune: on both clusters, from plain and from async reconciles."""

import base64

import pytest

from informer import Conflict, NotOwned, Unreachable, adopt
from tests.support.controllers import problems
from tests.support.objects import ManualLeadership, config_map
from tests.support.operators import Plain, Stage, secret
from tests.support.waiting import eventually

ORPHAN = {"metadata": {"ownerReferences": None}}


def text_of(obj):
    return {key: base64.b64decode(value).decode() for key, value in obj.get("data", {}).items()}


async def mirror(self, obj):
    await self.do("ensure", secret(obj.name, **obj.get("data", {})), obj)


async def one_for_each_key(self, obj):
    kept = [
        await self.do("ensure", secret(name, a=value), obj) for name, value in obj.get("data", {}).items()
    ]
    await self.do("prune", obj, keep=kept)


def test_a_child_is_made_loses_removed_keys_has_drift_undone_and_goes_with_its_owner(stage, caplog):
    owner = stage.owner(a="1", b="2")
    operator = stage.start(mirror, "secrets")
    child = stage.get("secrets", "owner")
    assert (text_of(child), child.owner_references[0]["uid"]) == ({"a": "1", "b": "2"}, owner.uid)
    assert child.annotations == {"kube-informer/ensured-by-db905278": "sites"}
    assert stage.writes() == [("PATCH", "owner")]

    stage.client.patch(owner, {"data": {"b": None}})
    operator.wait_idle()
    stage.client.patch(child, {"stringData": {"a": "drift", "theirs": "stays"}})
    operator.wait_idle()
    assert text_of(stage.get("secrets", "owner")) == {"a": "1", "theirs": "stays"}

    stage.client.delete(child)
    operator.wait_idle()
    assert text_of(stage.get("secrets", "owner")) == {"a": "1"}

    stage.client.delete(owner)
    eventually(lambda: stage.names() == [])
    assert problems(caplog) == []


@pytest.mark.parametrize("how", ["in the cache", "hidden by a selector", "in a race", "immutable"])
def test_a_strangers_object_of_the_same_name_is_never_changed(stage, how):
    owner, made = stage.owner(), []
    extra = {"immutable": True, "type": "example.com/odd"} if how == "immutable" else {}

    def make():
        made.append(stage.client.create(stage.body("Secret", "x", stringData={"a": "theirs"}, **extra)))

    stage.before_next("PATCH", make) if how == "in a race" else make()
    selector = None if how in ("in the cache", "in a race") else "ours"
    operator = stage.start(None, stage.informer("secrets", label_selector=selector))

    with pytest.raises(NotOwned, match=r"Secret \S+/x .* has no controller.*take_over=True") as raised:
        operator.call("ensure", secret("x", {"ours": "yes"}, a="ours") | {"type": "Opaque"}, owner)

    assert isinstance(raised.value, Conflict)
    assert [stage.get("secrets", "x")] == made


def test_the_second_owner_that_wants_a_child_is_told_who_has_it(stage):
    first, second = stage.owner("first"), stage.owner("second")
    operator = stage.start(None, "secrets")
    child = operator.call("ensure", secret("x", a="1"), first)

    with pytest.raises(NotOwned, match="belongs to ConfigMap first"):
        operator.call("ensure", secret("x", a="2"), second, take_over=True)

    assert stage.get("secrets", "x") == child


@pytest.mark.parametrize("method", ["PATCH", "DELETE"])
@pytest.mark.parametrize("change", ["orphaned", "replaced"])
def test_a_child_that_stops_being_ours_at_the_last_moment_is_not_touched(stage, method, change):
    owner, after = stage.owner(), []
    operator = stage.start(None, "secrets")
    child = operator.call("ensure", secret("x", a="1"), owner)
    operator.wait_idle()

    def interfere():
        if change == "orphaned":
            return after.append(stage.client.patch(child, ORPHAN))
        stage.client.delete(child)
        return after.append(
            stage.client.create(stage.body("Secret", "x", metadata={"annotations": child.annotations}))
        )

    stage.before_next(method, interfere)
    if method == "DELETE":
        assert operator.call("prune", owner, keep=[]) == []
    else:
        with pytest.raises(NotOwned):
            operator.call("ensure", secret("x", a="2"), owner)

    assert [stage.get("secrets", "x")] == after


@pytest.mark.parametrize("method", ["PATCH", "DELETE"])
def test_a_child_that_only_changes_at_the_last_moment_is_still_written(stage, method):
    owner = stage.owner()
    operator = stage.start(None, "secrets")
    child = operator.call("ensure", secret("x", a="1"), owner)
    operator.wait_idle()
    stage.before_next(method, lambda: stage.client.patch(child, {"metadata": {"labels": {"busy": "yes"}}}))

    if method == "DELETE":
        assert (operator.call("prune", owner, keep=[]), stage.names()) == ([child], [])
    else:
        assert text_of(operator.call("ensure", secret("x", a="2"), owner)) == {"a": "2"}


def test_take_over_adopts_only_for_an_owner_that_is_there_and_staying(stage):
    held = stage.client.create(stage.body("ConfigMap", "held", metadata={"finalizers": ["example.com/hold"]}))
    gone, earlier = stage.owner("gone"), stage.owner()
    for each in (held, gone, earlier):
        stage.client.delete(each)
    owner, stray = stage.owner(), stage.client.create(stage.body("Secret", "x", stringData={"old": "stays"}))
    operator = stage.start(None, "secrets")

    for each in (held, gone, earlier):
        with pytest.raises(NotOwned, match="gone or being deleted"):
            operator.call("ensure", secret("x", a="1"), each, take_over=True)
    assert stage.get("secrets", "x") == stray

    child = operator.call("ensure", secret("x", a="1"), owner, take_over=True)
    assert (child.uid, text_of(child)) == (stray.uid, {"a": "1", "old": "stays"})

    operator.wait_idle()
    with pytest.raises(NotOwned, match="belongs to another ConfigMap owner"):
        operator.call("ensure", secret("x", a="2"), earlier)
    assert (operator.children(earlier), operator.call("prune", earlier, keep=[])) == ([], [])
    assert operator.children(owner) == [child]


def test_prune_deletes_only_what_this_controller_made_and_no_longer_wants(stage):
    owner = stage.owner(keep="1", drop="1", orphan="1")
    stage.client.create(adopt(secret("by-hand"), owner))
    stage.start(None, "secrets", name="other").call("ensure", secret("others"), owner)
    operator = stage.start(one_for_each_key, "secrets")
    assert [each.name for each in operator.children(owner)] == ["by-hand", "drop", "keep", "orphan", "others"]

    stage.proxy.hold_watches(lambda request: "secrets" in request.path)
    stage.client.patch(stage.get("secrets", "orphan"), ORPHAN)
    stage.client.patch(owner, {"data": {"drop": None, "orphan": None}})
    eventually(lambda: ("DELETE", "orphan") in stage.writes())
    stage.proxy.heal()
    operator.wait_idle()

    assert stage.names() == ["by-hand", "keep", "orphan", "others"]


def test_keep_takes_bodies_and_resource_narrows_to_one_kind_also_in_a_set(stage):
    owner, account = stage.owner(), {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "a"}}
    both = stage.factory.informer_set(["secrets", "serviceaccounts"], namespace=stage.namespace)
    operator = stage.start(None, both, stage.informer("secrets", metadata_only=True))
    a, b, third = (operator.call("ensure", each, owner) for each in (secret("a"), secret("b"), account))
    operator.wait_idle()

    assert (operator.children(owner), operator.children(owner, "sa")) == ([a, b, third], [third])
    assert operator.call("prune", owner, keep=[secret("a")], resource="secrets") == [b]
    assert operator.call("prune", owner, keep=iter([secret("a")])) == [third]
    assert (stage.names(), stage.names("serviceaccounts")) == (["a"], [])


def test_prune_finds_its_mark_though_a_transform_drops_annotations(stage):
    def bare(obj):
        return {**obj, "metadata": {**obj["metadata"], "annotations": None}}

    owner = stage.owner(a="1", b="1")
    stage.client.create(adopt(secret("by-hand"), owner))
    operator = stage.start(one_for_each_key, stage.informer("secrets", transform=bare))
    stage.client.patch(owner, {"data": {"b": None}})
    operator.wait_idle()

    assert stage.names() == ["a", "by-hand"]
    assert sum(each.path.endswith("/by-hand") for each in stage.proxy.requests) == 1


def workload(size="1000m"):
    labels = {"app": "web"}
    container = {
        "name": "web",
        "image": "web",
        "ports": [{"containerPort": 80}],
        "resources": {"limits": {"cpu": size}},
    }
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"selector": {"matchLabels": labels}, "template": pod}
    service = {"selector": labels, "ports": [{"port": 80}], "clusterIP": "None"}
    return [
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web"},
            "spec": spec,
            "status": {},
        },
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": service},
    ]


async def publish(self, obj):
    await self.do("prune", obj, keep=[await self.do("ensure", each, obj) for each in workload()])


def test_it_stays_quiet_beside_defaults_a_busy_status_and_others_fields(stage, caplog):
    stage.owner()
    operator = stage.start(publish, "deployments", "services", resync=0.02)
    web, client = stage.get("deployments", "web"), stage.client
    sidecar = {
        "op": "add",
        "path": "/spec/template/spec/containers/-",
        "value": {"name": "mesh", "image": "mesh"},
    }
    before = len(stage.proxy.requests)

    for replicas in range(2, 6):
        client.patch(
            web, {"spec": {"replicas": replicas}, "metadata": {"annotations": {"by": str(replicas)}}}
        )
        client.patch(web, {"status": {"replicas": replicas}}, subresource="status")
    last = client.patch(web, [sidecar])
    eventually(lambda: stage.informer("deployments").get(web.key) == last)
    calls = operator.calls
    eventually(lambda: operator.calls > calls + 3)

    assert stage.proxy.requests[before:] == []
    assert (len(stage.writes()), problems(caplog)) == (2, [])


def test_drift_inside_a_list_or_a_map_that_is_owned_whole_is_undone(stage):
    stage.owner()
    operator = stage.start(publish, "deployments", "services")
    image = {"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "drift"}

    stage.client.patch(stage.get("deployments", "web"), [image])
    stage.client.patch(stage.get("services", "web"), {"spec": {"selector": {"and": "more"}}})
    operator.wait_idle()

    assert stage.get("deployments", "web").at("spec.template.spec.containers[*].image") == ["web"]
    assert stage.get("services", "web").at("spec.selector") == {"app": "web"}


def test_an_informer_of_metadata_alone_is_enough_to_stay_quiet_and_to_undo_drift(stage):
    stage.owner()
    operator = stage.start(
        publish, *(stage.informer(each, metadata_only=True) for each in ("deployments", "svc"))
    )
    web = stage.get("deployments", "web")

    stage.client.patch(web, {"status": {"replicas": 1}}, subresource="status")
    operator.wait_idle()
    assert len(stage.writes()) == 2

    stage.client.patch(
        web, [{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "x"}]
    )
    operator.wait_idle()
    assert stage.get("deployments", "web").at("spec.template.spec.containers[0].image") == "web"


def test_a_restart_costs_one_apply_for_each_child_and_changes_nothing(stage):
    stage.owner()
    with stage.make(publish, "deployments", "services").running() as first:
        first.wait_idle()
    web = stage.get("deployments", "web")

    second = stage.start(publish, "deployments", "services")
    second.enqueue(f"{stage.namespace}/owner")
    second.wait_idle()

    assert (len(stage.writes()), stage.get("deployments", "web")) == (4, web)


def test_what_another_leader_added_meanwhile_is_removed(stage):
    owner, leaders = stage.owner(a="1"), [ManualLeadership(), ManualLeadership()]
    replicas = [stage.start(mirror, "secrets", leader=each) for each in leaders]

    for turn, data in [(0, {}), (1, {"b": "2"}), (0, {"b": None})]:
        stage.client.patch(owner, {"data": data})
        leaders[turn].win()
        replicas[turn].wait_idle()
        leaders[turn].lose()

    assert text_of(stage.get("secrets", "owner")) == {"a": "1"}


def test_within_one_reconcile_it_goes_by_what_that_has_written(stage):
    seen = []

    async def script(self, obj):
        if obj.at("data.go") and not seen:
            stage.proxy.hold_watches()
            for value in "21":
                seen.append(await self.do("ensure", secret("x", a=value), obj))
            self.client.delete(seen[-1])
            seen.append(await self.do("ensure", secret("x", a="1"), obj))
            stage.proxy.heal()
        await self.do("ensure", secret("x", a="1"), obj)

    owner = stage.owner()
    operator = stage.start(script, "secrets")
    stage.client.patch(owner, {"data": {"go": "yes"}})
    operator.wait_idle()

    assert [text_of(each)["a"] for each in seen] == ["2", "1", "1"]
    assert seen[1].uid != seen[2].uid == stage.get("secrets", "x").uid
    assert len(stage.writes()) == 5


@pytest.mark.parametrize("lost", ["PATCH", "DELETE"])
def test_after_a_write_whose_reply_was_lost_ensure_is_sent_though_the_cache_is_behind(stage, lost):
    owner, operator = stage.owner(), stage.start(None, "secrets")
    operator.call("ensure", secret("x", a="1"), owner)
    operator.wait_idle()
    stage.proxy.hold_watches()
    stage.proxy.cut_next(10, match=lambda request: request.method == lost)
    with pytest.raises(Unreachable):
        operator.call("prune", owner, keep=[]) if lost == "DELETE" else operator.call(
            "ensure", secret("x", a="2"), owner
        )

    operator.call("ensure", secret("x", a="1"), owner)

    assert text_of(stage.get("secrets", "x")) == {"a": "1"}


def test_two_controllers_can_each_set_their_own_fields_of_one_child(stage, caplog):
    stage.owner()
    operators = [
        stage.start(
            lambda self, obj, name=name: self.do("ensure", secret("x", **{name: "1"}), obj),
            "secrets",
            name=name,
        )
        for name in "ab"
    ]
    for each in operators:
        each.wait_idle()
    assert (text_of(stage.get("secrets", "x")), len(stage.writes())) == ({"a": "1", "b": "1"}, 2)


def test_two_controllers_that_want_different_values_in_one_child_are_told(stage, caplog):
    def wants(value):
        return lambda self, obj: self.do("ensure", secret("x", a=value), obj)

    for name in ("red", "blue"):
        stage.start(wants(f"{name}-password"), "secrets", name=name)
    stage.owner()

    warning = eventually(lambda: [each for each in problems(caplog) if "keeps undoing" in each])[0]
    other = "blue" if "controller=red" in warning else "red"
    assert f'/x" fields=data.a other_writer="the controller {other} ' in warning
    assert "password" not in caplog.text


@pytest.fixture
def simple(fake_cluster):
    with Stage(fake_cluster, Plain) as stage:
        yield stage


@pytest.mark.parametrize(("selector", "remedy"), [(None, "add owns("), ("app=x", "match the selectors")])
def test_a_child_that_no_informer_would_hold_gets_one_warning(simple, caplog, selector, remedy):
    owner = simple.owner()
    operator = simple.start(
        None, *([simple.informer("secrets", label_selector=selector)] if selector else [])
    )

    for name, value in ["a1", "a1", "a2", "b1"]:
        assert text_of(operator.ensure(secret(name, a=value), owner)) == {"a": value}

    [warning] = problems(caplog)
    assert remedy in warning
    assert len(simple.writes()) == 3


def test_official_models_serve_as_body_and_owner_and_no_discovery_is_read_later(clock, simple):
    from kubernetes.client import V1ObjectMeta, V1Secret

    owner, operator = simple.owner().to_model(), simple.start(None, "secrets")
    body = V1Secret(metadata=V1ObjectMeta(name="a"), string_data={"a": "1"})
    child = operator.ensure(body, owner)
    operator.wait_idle()
    clock.advance(700)

    assert (operator.ensure(body, owner), operator.prune(owner, keep=[body])) == (child, [])
    assert [each.method for each in simple.proxy.requests if each.path in ("/apis", "/api")] == ["GET"] * 2
    assert (text_of(child), len(simple.writes())) == ({"a": "1"}, 1)


def test_a_cluster_scoped_owner_can_have_children_anywhere(simple):
    owner = simple.client.get("namespaces", simple.namespace)
    operator = simple.start(None, *map(simple.factory.informer, ("secrets", "namespaces")))
    bodies = [secret("a"), simple.body("Secret", "b"), simple.body("Namespace", "c")]

    keys = [operator.ensure(each, owner).key for each in bodies]
    operator.wait_idle()

    assert keys == ["default/a", f"{simple.namespace}/b", "c"]
    assert (len(operator.children(owner)), operator.prune(owner, keep=bodies)) == (3, [])


def test_bad_arguments_are_refused_before_any_write(simple):
    owner, operator = simple.owner(), simple.start(None, "secrets")
    for error, match, call in [
        (
            ValueError,
            "metadata.name",
            lambda: operator.ensure({**secret(""), "metadata": {"generateName": "a"}}, owner),
        ),
        (ValueError, "another namespace", lambda: operator.ensure(config_map("a", "elsewhere"), owner)),
        (ValueError, "cluster-scoped", lambda: operator.ensure({**secret("a"), "kind": "Namespace"}, owner)),
        (ValueError, "no UID", lambda: operator.ensure(secret("a"), config_map("a"))),
        (ValueError, "no UID", lambda: operator.children(config_map("a"))),
        (ValueError, r"add owns\(", lambda: operator.children(owner, "pods")),
        (TypeError, "keep is a list", lambda: operator.prune(owner, keep=owner)),
        (TypeError, "not str", lambda: operator.prune(owner, keep=["a"])),
        (TypeError, "not NoneType", lambda: operator.prune(owner, keep=[None])),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert simple.writes() == []
