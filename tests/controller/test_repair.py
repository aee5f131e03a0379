"""ensure converges: on edits that collide with the body, and on fields that other managers share."""

import pytest

from informer import Client, Forbidden, InformerFactory, Invalid
from informer.testing import FakeCluster
from tests.support.objects import Widgets, grant, new_namespace
from tests.support.operators import Async, Plain, Stage, secret
from tests.support.waiting import eventually

HTTP, METRICS = {"name": "http", "port": 80}, {"name": "metrics", "port": 9090}
ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


both_ways = pytest.mark.parametrize("real", [Plain, Async], ids=["plain", "async"], indirect=True)


@pytest.fixture
def stage(cluster):
    with Stage(cluster, Async if isinstance(cluster, FakeCluster) else Plain) as stage:
        yield stage


@pytest.fixture
def real(request, real_cluster):
    """A stage on the real server, for collisions, which the fake's validation does not know."""
    with Stage(real_cluster, getattr(request, "param", Plain)) as stage:
        yield stage


def service(*ports):
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "web"},
        "spec": {"ports": list(ports)},
    }


def workload(kind="Deployment", container=(), **spec):
    labels = {"app": "web"}
    pod = {"containers": [{"name": "web", "image": "web:1", **dict(container)}]}
    spec |= {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "web"}, "spec": spec}


def in_namespace(stage, body):
    return {**body, "metadata": {**body["metadata"], "namespace": stage.namespace}}


def ports_of(obj):
    return {each["name"]: each["port"] for each in obj.at("spec.ports")}


def install(cluster, spec=ANYTHING, **subresources):
    widgets = Widgets()
    version = widgets.crd["spec"]["versions"][0]
    version["schema"] = {
        "openAPIV3Schema": {"type": "object", "properties": {"spec": spec, "status": ANYTHING}}
    }
    version["subresources"] |= subresources
    return widgets.install(cluster.client)


def ensure(operator, body, owner, **options):
    operator.wait_idle()
    return operator.call("ensure", body, owner, **options)


# Collisions


@pytest.mark.parametrize("owners", ["recorded", "cleared"])
def test_an_edited_port_is_restored_and_an_added_port_stays(real, owners):
    owner, operator = real.owner(), real.start(None, "services")
    child = ensure(operator, service(HTTP), owner)
    child = real.client.patch(child, {"spec": {"ports": [METRICS, HTTP | {"port": 81}]}})
    if owners == "cleared":
        real.client.patch(child, {"metadata": {"managedFields": [{}]}})

    child = ensure(operator, service(HTTP), owner)
    assert ports_of(child) == {"http": 80, "metrics": 9090}
    # The repair has left no claim of its own on the port.
    assert ports_of(ensure(operator, service(HTTP | {"port": 82}), owner)) == {"http": 82, "metrics": 9090}


@pytest.mark.parametrize("edit", [{"port": 81}, {"protocol": "UDP"}])
def test_an_edited_port_gives_its_node_port_back(real, edit):
    owner, operator = real.owner(), real.start(None, "services")
    body = service(HTTP)
    body["spec"]["type"] = "NodePort"
    child = ensure(operator, body, owner)
    body["spec"]["ports"] = [port] = child.at("spec.ports")
    real.client.patch(ensure(operator, body, owner), {"spec": {"ports": [port | edit]}})

    assert ensure(operator, body, owner).at("spec.ports") == [port]


def test_a_list_item_with_no_key_does_not_block_every_apply(real):
    owner, operator = real.owner(), real.start(None, "serviceaccounts")
    body = real.body("ServiceAccount", "web", secrets=[{"name": "ours"}])
    real.client.patch(ensure(operator, body, owner), {"secrets": [{"name": "theirs"}, {}]})

    assert sorted(ensure(operator, body, owner).at("secrets[*].name")) == ["ours", "theirs"]


def test_a_dry_run_that_fails_by_chance_costs_nobody_a_field(real):
    owner, operator = real.owner(), real.start(None, "services")
    child = ensure(operator, service(HTTP), owner)
    real.client.patch(child, {"spec": {"ports": [METRICS, HTTP | {"port": 81}]}})

    def spares_only_their_port(request):
        return "dryRun" in request.query and b"9090" in request.body and b":81" not in request.body

    real.proxy.fail_next(403, match=spares_only_their_port)

    assert ports_of(ensure(operator, service(HTTP), owner)) == {"http": 80, "metrics": 9090}


@both_ways
def test_a_repair_never_undoes_a_change_that_races_it(real):
    owner, operator = real.owner(), real.start(None, "services")
    child = ensure(operator, service(HTTP), owner)
    real.client.patch(child, {"spec": {"ports": [HTTP | {"port": 81}]}})

    pending = [[{"op": "add", "path": "/spec/ports/-", "value": METRICS}]]

    def add_port_before_the_repair(request):
        if request.body.startswith(b"[") and "dryRun" not in request.query and pending:
            real.client.patch(child, pending.pop())

    real.proxy.fail_next(500, match=add_port_before_the_repair)

    assert ports_of(ensure(operator, service(HTTP), owner)) == {"http": 80, "metrics": 9090}


@pytest.mark.parametrize(
    ("kind", "field", "wanted"),
    [("Deployment", "strategy", "Recreate"), ("StatefulSet", "updateStrategy", "OnDelete")],
)
def test_a_default_that_collides_with_the_new_body_goes(real, kind, field, wanted):
    owner, operator = real.owner(), real.start(None, f"{kind.lower()}s")
    assert ensure(operator, workload(kind), owner).at(f"spec.{field}.rollingUpdate")

    child = ensure(operator, workload(kind, **{field: {"type": wanted}}), owner)

    assert (child.at(f"spec.{field}"), child.generation) == ({"type": wanted}, 2)


@both_ways
def test_several_collisions_are_repaired_at_once_and_only_the_colliding_parts_go(real):
    owner, operator = real.owner(), real.start(None, "deployments")
    ours = {
        "env": [
            {"name": "POD", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}}
        ],
        "ports": [{"name": "http", "containerPort": 80, "protocol": "TCP"}],
        "resources": {"limits": {"cpu": "1"}},
        "readinessProbe": {"httpGet": {"path": "/", "port": 80, "scheme": "HTTP"}},
    }
    edited = ensure(operator, workload(container=ours), owner).to_dict()
    containers = edited["spec"]["template"]["spec"]["containers"]
    containers[0] |= {
        "env": [{"name": "POD", "value": "edited"}, {"name": "THEIRS", "value": "1"}],
        "ports": [{"name": "http", "containerPort": 81}],
        "resources": {"limits": {"cpu": "4"}, "requests": {"cpu": "2", "memory": "1Gi"}},
        "readinessProbe": {"tcpSocket": {"port": 80}, "timeoutSeconds": 7},
    }
    containers.insert(0, {"name": "proxy", "image": "proxy:1"})
    before = real.client.update(edited)

    child = ensure(operator, workload(container=ours), owner)

    proxy, web = child.at("spec.template.spec.containers")
    assert proxy == before.at("spec.template.spec.containers")[0]
    assert (web["env"], web["ports"]) == ([*ours["env"], {"name": "THEIRS", "value": "1"}], ours["ports"])
    assert web["resources"] == {"limits": {"cpu": "1"}, "requests": {"memory": "1Gi"}}
    assert (web["readinessProbe"].get("tcpSocket"), web["readinessProbe"]["timeoutSeconds"]) == (None, 7)
    assert child.generation == before.generation + 1


def test_the_rules_of_a_crd_are_obeyed_without_removing_what_is_required_or_immutable(real):
    rules = [
        "self.mode != 'plain' || !(has(self.cert) || has(self.key))",
        "has(self.host) == has(self.zone)",
        "has(self.id) == has(oldSelf.id)",
    ]
    names = ["cert", "host", "id", "mode", "note", "team", "zone", "key"]
    spec = {
        "type": "object",
        "required": ["team"],
        "properties": {name: {"type": "string"} for name in names},
        "x-kubernetes-validations": [{"rule": each} for each in rules],
    }
    widgets, theirs = install(real.cluster, spec), dict.fromkeys(names, "theirs")
    real.client.create(widgets.body("w", real.namespace, spec=theirs))
    owner, operator = real.owner(), real.start(None, widgets.name)

    child = ensure(operator, widgets.body("w", real.namespace, spec={"mode": "plain"}), owner, take_over=True)

    assert child["spec"] == {"mode": "plain"} | dict.fromkeys(
        ["host", "id", "note", "team", "zone"], "theirs"
    )


@pytest.mark.parametrize("fault", ["invalid", "immutable"])
def test_a_body_that_is_itself_at_fault_raises_invalid_and_changes_nothing(real, fault):
    owner, operator = real.owner(), real.start(None, "services")
    child = ensure(operator, service(HTTP), owner)
    child = real.client.patch(child, {"spec": {"ports": [HTTP | {"port": 81}, METRICS]}})
    body = service(HTTP)
    body["spec"] |= {"sessionAffinity": "Odd"} if fault == "invalid" else {"clusterIP": "None"}

    with pytest.raises(Invalid, match=r"spec\.(sessionAffinity|clusterIP)"):
        ensure(operator, body, owner)

    assert real.get("services", "web") == child


def test_a_refusal_by_an_admission_policy_is_not_evaded(real):
    owner, operator = real.owner(), real.start(None, "services")
    child = real.client.patch(ensure(operator, service(HTTP), owner), {"spec": {"ports": [HTTP, METRICS]}})
    details = {"causes": [{"message": "ValidatingAdmissionPolicy 'frozen' denied request"}]}
    refusal = {"kind": "Status", "reason": "Invalid", "details": details}
    real.proxy.fail_next(422, match=lambda request: request.method == "PATCH", body=refusal)

    with pytest.raises(Invalid):
        ensure(operator, service(HTTP | {"port": 81}), owner)

    assert real.get("services", "web") == child


def test_another_writers_data_is_not_removed_to_make_room(real):
    owner, operator = real.owner(), real.start(None, "secrets")
    child = ensure(operator, secret("x", ours="1"), owner)
    child = real.client.patch(child, {"stringData": {"theirs": "x" * 600_000}})

    with pytest.raises(Invalid):
        ensure(operator, secret("x", ours="x" * 600_000), owner)

    assert real.get("secrets", "x") == child


# Fields that the body drops


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("made_by", ["create", "apply"])
def test_a_dropped_field_goes_although_the_childs_creator_set_it_too(stage, made_by, restart):
    old = in_namespace(stage, secret("x", {"dropped": "1", "never": "1"}, kept="1", dropped="1", never="1"))
    stage.client.create(old) if made_by == "create" else stage.client.apply(old, field_manager="previous")
    owner, operator = stage.owner(), stage.start(None, "secrets")
    ensure(operator, secret("x", {"dropped": "1"}, kept="1", dropped="1"), owner, take_over=True)
    if restart:
        operator.stop()
        operator = stage.start(None, "secrets")

    child = ensure(operator, secret("x", kept="1"), owner)

    assert (sorted(child["data"]), child.labels) == (["kept", "never"], {"never": "1"})


def test_dropped_items_and_a_dropped_probe_go_with_the_defaults_that_their_creator_owns(real):
    env = [{"name": name, "value": "1"} for name in ("KEPT", "DROPPED", "NEVER")]
    more = {"ports": [{"containerPort": 80}], "readinessProbe": {"httpGet": {"port": 80}}}
    real.client.create(in_namespace(real, workload(container={"env": env, **more})))
    owner, operator = real.owner(), real.start(None, "deployments")
    ensure(operator, workload(container={"env": env[:2], **more}), owner, take_over=True)

    (web,) = ensure(operator, workload(container={"env": env[:1]}), owner).at("spec.template.spec.containers")

    assert (web["env"], web.keys() & more.keys()) == ([env[0], env[2]], set())


def test_a_dropped_field_stays_while_another_controller_ensures_it(stage):
    owner, first, second = (
        stage.owner(),
        stage.start(None, "secrets"),
        stage.start(None, "secrets", name="other"),
    )
    for operator in (first, second):
        ensure(operator, secret("x", shared="1"), owner)

    assert list(ensure(first, secret("x"), owner)["data"]) == ["shared"]
    assert ensure(second, secret("x"), owner).get("data") is None


def test_a_body_that_drops_nothing_costs_one_request(stage):
    owner, operator = stage.owner(), stage.start(None, "deployments")
    ensure(operator, workload(container={"ports": [{"containerPort": 80}]}), owner)
    ensure(operator, workload(container={"ports": [{"containerPort": 80}]}, replicas=2), owner)

    assert [each.method for each in stage.proxy.requests if each.path.endswith("/web")] == ["PATCH"] * 2


@pytest.mark.parametrize("how", ["left out", "left out after a restart", "None"])
def test_replicas_stay_when_the_body_stops_giving_them(stage, how):
    owner, operator = stage.owner(), stage.start(None, "deployments")
    ensure(operator, workload(replicas=3, minReadySeconds=3), owner)
    if "restart" in how:
        operator.stop()
        operator = stage.start(None, "deployments")
    dropped = {"replicas": None} if how == "None" else {}

    child = ensure(operator, workload(**dropped), owner)
    assert (child.at("spec.replicas"), child.at("spec.minReadySeconds")) == (3, None)

    stage.client.patch(child, {"spec": {"replicas": 5}}, subresource="scale")
    assert ensure(operator, workload(container={"image": "web:2"}, **dropped), owner).at("spec.replicas") == 5
    assert ensure(operator, workload(replicas=2), owner).at("spec.replicas") == 2


SCALE = {"specReplicasPath": ".spec.pool.size", "statusReplicasPath": ".status.size"}


@pytest.mark.parametrize("scales", [True, False])
def test_only_the_field_behind_a_crds_scale_stays(stage, scales):
    widgets = install(stage.cluster, **({"scale": SCALE} if scales else {}))
    owner, operator = stage.owner(), stage.start(None, widgets.name)
    spec = {"pool": {"size": 3, "spare": 3}, "replicas": 3, "color": "red"}
    ensure(operator, widgets.body("w", stage.namespace, spec=spec), owner)

    child = ensure(operator, widgets.body("w", stage.namespace, spec={"color": "red"}), owner)

    assert child["spec"] == {"color": "red"} | ({"pool": {"size": 3}} if scales else {})


def test_an_account_that_cannot_learn_the_field_behind_scale_is_told_and_scales_nothing(
    real_cluster, namespace
):
    admin, widgets = real_cluster.client, install(real_cluster, scale=SCALE)
    grant(admin, namespace, "op", widgets.group, "widgets", ["list", "watch", "get", "create", "patch"])
    owner = admin.create(widgets.body("owner", namespace))
    client = Client.from_kubeconfig(real_cluster.kubeconfig_for(namespace, "op"))
    with client, InformerFactory(client) as factory:
        informer = factory.informer(widgets.name, namespace=namespace)
        operator = Plain(informer, None)
        operator.owns(informer)
        with operator:
            ensure(operator, widgets.body("w", namespace, spec={"pool": {"size": 3}, "spare": 1}), owner)
            smaller = widgets.body("w", namespace, spec={"color": "red"})
            with pytest.raises(Forbidden, match=r'spec\.pool\.size.*grant this account "get" on the CRD'):
                ensure(operator, smaller, owner)

            role = admin.get("roles", "op-widgets", namespace)
            admin.patch(role, [{"op": "add", "path": "/rules/0/resources/-", "value": "widgets/scale"}])
            eventually(lambda: may_get_scale(client, widgets, namespace))
            assert ensure(operator, smaller, owner)["spec"] == {"pool": {"size": 3}, "color": "red"}


def may_get_scale(client, widgets, namespace):
    about = {"group": widgets.group, "resource": "widgets", "subresource": "scale", "verb": "get"}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
    spec = {"resourceAttributes": about | {"namespace": namespace}}
    return client.create({**review, "spec": spec}).at("status.allowed")


def test_the_rules_of_an_aggregated_cluster_role_are_never_wiped(real):
    owner, rules = (
        real.client.get("namespaces", real.namespace),
        [{"nonResourceURLs": ["/x"], "verbs": ["get"]}],
    )
    operator = real.start(None, real.factory.informer("clusterroles"))
    body = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": real.namespace},
        "aggregationRule": {"clusterRoleSelectors": [{"matchLabels": {"part-of": "shop"}}]},
        "rules": [],
    }
    real.client.patch(ensure(operator, body, owner), {"rules": rules})

    assert (ensure(operator, body, owner)["rules"], len(real.writes())) == (rules, 1)
    body["metadata"]["labels"] = {"changed": "yes"}
    assert ensure(operator, body, owner)["rules"] == rules


# Drift that is hard to see


def test_drift_is_undone_in_a_child_whose_status_is_applied_under_the_same_name(stage):
    widgets = install(stage.cluster)
    owner, operator = stage.owner(), stage.start(None, widgets.name)
    body = widgets.body("w", stage.namespace)
    ensure(operator, body, owner)
    status = {**body, "status": {"ready": True}}
    del status["spec"]
    # An entry with no time comes first, and an apply that changes no value makes such an entry.
    stage.client.patch(body, {"status": status["status"]}, subresource="status")
    stage.client.apply(status, field_manager="sites", subresource="status")
    body["spec"]["size"] = 2
    stage.client.patch(ensure(operator, body, owner), {"spec": {"size": 9}})

    assert ensure(operator, body, owner)["spec"] == {"size": 2}


def test_drift_is_undone_in_a_metadata_only_child_whose_generation_never_moves(real):
    owner = real.client.get("namespaces", real.namespace)
    operator = real.start(None, real.factory.informer("priorityclasses", metadata_only=True))
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    body = {**kind, "metadata": {"name": real.namespace}, "value": 1, "description": "ours"}
    child = real.client.patch(ensure(operator, body, owner), {"description": "edited"})

    ensure(operator, body, owner)

    assert real.client.get("priorityclasses", child.name)["description"] == "ours"


def test_a_secret_that_may_not_block_its_owners_deletion_is_refused_with_the_cause(own_cluster):
    cluster = own_cluster(apiserver_args=["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"])
    namespace = new_namespace(cluster.client)
    grant(
        cluster.client, namespace, "op", "", "secrets", ["list", "watch", "get", "create", "patch", "delete"]
    )
    owner = cluster.client.create({**secret("owner"), "metadata": {"name": "owner", "namespace": namespace}})
    client = Client.from_kubeconfig(cluster.kubeconfig_for(namespace, "op"))
    with client, InformerFactory(client) as factory:
        operator = Plain(factory.informer("secrets", namespace=namespace), None)
        with operator, pytest.raises(Forbidden, match=r"blockOwnerDeletion .* you can't set finalizers on"):
            ensure(operator, secret("x", password="hunter2"), owner)
