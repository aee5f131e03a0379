"""ensure with if_exists="keep" and "recreate": on both clusters, from plain and from async reconciles."""

import base64
import itertools

import pytest

from informer import Conflict, Invalid, NotOwned, Shards, adopt, finalizers
from tests.support.controllers import problems
from tests.support.operators import Plain, Stage, secret
from tests.support.waiting import eventually


def text_of(obj):
    return {key: base64.b64decode(value).decode() for key, value in obj.get("data", {}).items()}


def frozen(value, **metadata):
    body = secret("x", a=value) | {"immutable": True}
    body["metadata"] |= metadata
    return body


def workload(kind, selector, labels=None, **spec):
    pod = {"metadata": {"labels": labels or selector}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    spec = {"selector": {"matchLabels": selector}, "template": pod, **spec}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "x"}, "spec": spec}


def deletes(stage):
    return [name for method, name in stage.writes() if method == "DELETE"]


@pytest.fixture
def real(real_cluster):
    with Stage(real_cluster, Plain) as stage:
        yield stage


def test_a_kept_child_is_made_once_survives_a_restart_and_an_edit_and_can_be_pruned(stage, caplog):
    numbers, given = itertools.count(), []

    async def script(self, obj):
        if obj.get("data"):
            body = secret("x", password=str(next(numbers)))
            given.append(text_of(await self.do("ensure", body, obj, if_exists="keep"))["password"])
        await self.do("prune", obj, keep=[])

    owner = stage.owner(wanted="yes")
    with stage.make(script, "secrets").running() as first:
        first.wait_idle()
    operator = stage.start(script, "secrets")
    assert set(given) == {"0"}

    stage.client.patch(stage.get("secrets", "x"), {"stringData": {"password": "rotated"}})
    operator.wait_idle()
    assert (given[-1], stage.writes()) == ("rotated", [("PATCH", "x")])

    stage.client.patch(owner, {"data": None})
    operator.wait_idle()
    assert (stage.names(), problems(caplog)) == ([], [])


def test_keep_does_not_change_a_child_that_the_cache_has_yet_to_show(stage):
    owner, operator = stage.owner(), stage.start(None, "secrets")
    stage.proxy.hold_watches()
    earlier = stage.client.create(adopt(secret("x", a="1"), owner))

    assert operator.call("ensure", secret("x", a="2"), owner, if_exists="keep") == earlier
    assert stage.get("secrets", "x") == earlier


def test_keep_with_take_over_adopts_an_object_and_leaves_its_content(stage):
    owner, operator = stage.owner(), stage.start(None, "secrets")
    stage.client.create(stage.body("Secret", "x", stringData={"a": "theirs"}))

    child = operator.call("ensure", secret("x", {"app": "a"}, a="2"), owner, if_exists="keep", take_over=True)

    assert (text_of(child), child.labels) == ({"a": "theirs"}, {"app": "a"})
    operator.wait_idle()
    assert operator.call("prune", owner, keep=[]) == [child]


@pytest.mark.parametrize("if_exists", ["keep", "recreate"])
def test_a_strangers_object_is_neither_returned_nor_deleted(stage, if_exists):
    owner, operator = stage.owner(), stage.start(None, "secrets")
    theirs = stage.client.create(frozen("theirs", namespace=stage.namespace))

    with pytest.raises(NotOwned):
        operator.call("ensure", frozen("ours"), owner, if_exists=if_exists)

    assert stage.get("secrets", "x") == theirs


@pytest.mark.parametrize("metadata_only", [False, True])
@pytest.mark.parametrize(
    ("resource", "before", "after"),
    [
        ("secrets", frozen("1"), frozen("2")),
        ("deployments", workload("Deployment", {"v": "1"}), workload("Deployment", {"v": "2"})),
    ],
    ids=["secret", "deployment"],
)
def test_recreate_replaces_a_child_only_for_an_immutable_field(stage, resource, before, after, metadata_only):
    owner, operator = stage.owner(), stage.start(None, stage.informer(resource, metadata_only=metadata_only))
    old = operator.call("ensure", before, owner, if_exists="recreate")
    relabelled = {**before, "metadata": {"name": "x", "labels": {"new": "yes"}}}
    assert operator.call("ensure", relabelled, owner, if_exists="recreate").uid == old.uid
    operator.wait_idle()
    with pytest.raises(Invalid):
        operator.call("ensure", after, owner)

    new = operator.call("ensure", after, owner, if_exists="recreate")

    operator.wait_idle()
    assert old.uid != new.uid == stage.get(resource, "x").uid
    before = len(stage.proxy.requests)
    operator.call("ensure", after, owner, if_exists="recreate")
    assert (deletes(stage), stage.proxy.requests[before:]) == (["x"], [])


def test_a_child_is_not_deleted_for_a_body_that_could_not_be_created(stage):
    owner, operator = stage.owner(), stage.start(None, "secrets")
    old = operator.call("ensure", frozen("1"), owner)

    with pytest.raises(Invalid, match=r"metadata\.labels"):
        operator.call("ensure", frozen("2", labels={"not a label": "a"}), owner, if_exists="recreate")

    assert stage.get("secrets", "x") == old


def test_a_child_that_is_orphaned_just_before_the_delete_is_not_recreated(stage):
    owner, operator = stage.owner(), stage.start(None, "secrets")
    old = operator.call("ensure", frozen("1"), owner)
    stage.before_next("DELETE", lambda: stage.client.patch(old, {"metadata": {"ownerReferences": None}}))

    with pytest.raises(NotOwned):
        operator.call("ensure", frozen("2"), owner, if_exists="recreate")

    assert stage.get("secrets", "x").uid == old.uid


def test_a_child_that_a_finalizer_holds_is_created_again_once_it_has_gone(stage, caplog):
    owner = stage.owner(a="1")
    operator = stage.start(
        lambda self, obj: self.do("ensure", frozen(obj.at("data.a")), obj, if_exists="recreate"), "secrets"
    )
    held = finalizers.add(stage.client, stage.get("secrets", "x"), "example.com/hold")
    stage.client.patch(owner, {"data": {"a": "2"}})
    operator.wait_idle()
    with pytest.raises(Conflict, match=r"still being deleted.*example\.com/hold"):
        operator.call("ensure", frozen("2"), owner, if_exists="recreate")

    finalizers.remove(stage.client, held, "example.com/hold")
    operator.wait_idle()

    assert (text_of(stage.get("secrets", "x")), deletes(stage), problems(caplog)) == ({"a": "2"}, ["x"], [])


def test_a_claim_is_never_recreated(stage):
    def claim(mode):
        spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
        return stage.body("PersistentVolumeClaim", "x", spec=spec)

    owner, operator = stage.owner(), stage.start(None, "pvc")
    operator.call("ensure", claim("ReadWriteOnce"), owner)

    with pytest.raises(Invalid, match="destroys the data in it"):
        operator.call("ensure", claim("ReadWriteMany"), owner, if_exists="recreate")

    assert deletes(stage) == []


@pytest.mark.parametrize(("selector", "pods"), [({"app": "a"}, ["x-0"]), ({"app": "b"}, [])])
def test_the_pods_of_a_stateful_set_stay_if_the_new_selector_matches_them(stage, selector, pods):
    owner, operator = stage.owner(), stage.start(None, "statefulsets")
    old = operator.call("ensure", workload("StatefulSet", {"app": "a"}, serviceName="old"), owner)
    template = old.at("spec.template")
    stage.client.create(
        adopt(stage.body("Pod", "x-0", metadata={"labels": {"app": "a"}}, spec=template["spec"]), old)
    )

    new = operator.call(
        "ensure", workload("StatefulSet", selector, serviceName="new"), owner, if_exists="recreate"
    )

    assert (new.at("spec.serviceName"), new.deleting) == ("new", False)
    eventually(lambda: stage.names("pods") == pods)
    assert [each.owner_references for each in stage.client.list("pods", stage.namespace)] == [[]] * len(pods)


def test_a_stateful_set_is_not_recreated_if_its_claims_would_go_with_it(stage):
    policy = {"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"}}
    owner, operator = stage.owner(), stage.start(None, "statefulsets")
    operator.call("ensure", workload("StatefulSet", {"app": "a"}, **policy), owner)

    with pytest.raises(Invalid, match="would delete its claims"):
        operator.call("ensure", workload("StatefulSet", {"app": "b"}, **policy), owner, if_exists="recreate")

    assert deletes(stage) == []


def test_the_dry_run_may_collide_with_the_ports_of_the_old_child_but_with_nothing_else(real):
    def service(name, load_balancer_class, *ports, **spec):
        ports = [{"name": f"p{n}", "port": 80 + n, **each} for n, each in enumerate(ports)]
        spec |= {"type": "LoadBalancer", "loadBalancerClass": load_balancer_class, "ports": ports}
        return real.body("Service", name, spec={"externalTrafficPolicy": "Local", **spec})

    owner, operator = real.owner(), real.start(None, "services")
    theirs = {"nodePort": real.client.create(service("other", "a.io/a", {})).at("spec.ports[0].nodePort")}
    old = operator.ensure(service("x", "a.io/old", {}), owner)
    ours = {"nodePort": old.at("spec.ports[0].nodePort")}
    held = {name: old["spec"][name] for name in ("clusterIP", "healthCheckNodePort")}

    for refused in (
        service("x", "a.io/new", ours, theirs, **held),
        service("x", "not a class", ours, **held),
    ):
        with pytest.raises(Invalid):
            operator.ensure(refused, owner, if_exists="recreate")
    assert deletes(real) == []

    new = operator.ensure(service("x", "a.io/new", ours, **held), owner, if_exists="recreate")
    assert new.uid != old.uid
    assert (new.at("spec.ports[0].nodePort"), new.at("spec.clusterIP")) == (
        ours["nodePort"],
        held["clusterIP"],
    )


def test_recreate_works_however_the_server_words_its_refusal(real):
    def bodies(version):
        pod = {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a", "args": [version]}]}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": version}
        return [
            real.body("Job", "x", apiVersion="batch/v1", spec={"template": {"spec": pod}}),
            real.body("Pod", "x", spec=pod),
            real.body("RoleBinding", "x", apiVersion="rbac.authorization.k8s.io/v1", roleRef=role),
            real.body("Secret", "x", type=f"example.com/{version}"),
        ]

    owner, operator = real.owner(), real.start(None, "jobs", "pods", "rolebindings", "secrets")
    old, new = ([operator.ensure(each, owner, if_exists="recreate") for each in bodies(v)] for v in "12")

    assert [after.kind for before, after in zip(old, new, strict=True) if after.uid == before.uid] == []
    assert deletes(real) == ["x"] * 4


def test_an_unknown_if_exists_is_refused(fake_cluster):
    with (
        Stage(fake_cluster, Plain) as stage,
        pytest.raises(ValueError, match="'apply', 'keep' or 'recreate'"),
    ):
        stage.start(None, "secrets").ensure(secret("x"), stage.owner(), if_exists="replace")


def test_when_shards_move_a_kept_child_stays_and_a_recreated_child_follows_a_fetched_secret(stage):
    numbers, seen = itertools.count(), {}
    settings = stage.informer("secrets", metadata_only=True)
    stage.client.create(stage.body("Secret", "settings", stringData={"a": "1"}))
    names = [f"n{number}" for number in range(4)]
    for name in names:
        stage.owner(name)

    async def script(self, obj):
        key = f"{stage.namespace}/settings"
        fetched = settings.fetch(key) if stage.way is Plain else await settings.fetch_async(key)
        value = text_of(fetched)["a"]
        password = secret(f"{obj.name}-password", a=str(next(numbers)))
        kept = await self.do("ensure", password, obj, if_exists="keep")
        copy = await self.do("ensure", frozen(value, name=f"{obj.name}-copy"), obj, if_exists="recreate")
        seen[obj.name] = (text_of(kept)["a"], text_of(copy)["a"])

    def replica(identity):
        shards = Shards("sites", namespace=stage.namespace, client=stage.client, count=4, identity=identity)
        operator = stage.make(script, "secrets", leader=shards)
        operator.watches(settings, lambda obj: [f"{stage.namespace}/{name}" for name in names])
        stage.enter_context(operator.running())
        return stage.enter_context(shards)

    first = replica("a")
    eventually(lambda: len(seen) == len(names))
    passwords = {name: seen[name][0] for name in names}

    replica("b")
    first.stop()
    stage.client.patch(stage.get("secrets", "settings"), {"stringData": {"a": "2"}})

    eventually(lambda: seen == {name: (passwords[name], "2") for name in names})
