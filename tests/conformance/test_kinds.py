"""Where a built-in kind departs from the common rules."""

from tests.conformance.harness import HOLD, POD_SPEC, named, names, on_both, outline, version_of

NOW = "2024-01-02T03:04:05.000006Z"
LABELS = {"app": "web"}
TEMPLATE = {"metadata": {"labels": LABELS}, "spec": {"containers": POD_SPEC["containers"]}}
WORKLOAD = {"spec": {"selector": {"matchLabels": LABELS}, "template": TEMPLATE}}
JOB = {"spec": {"template": {"spec": POD_SPEC}}}
ROLE = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"}
TARGET = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}
BACKEND = {"service": {"name": "web", "port": {"number": 80}}}
NAMESPACED = [
    ("v1", "configmaps", {}),
    ("v1", "endpoints", {}),
    ("v1", "limitranges", {}),
    ("v1", "pods", {"spec": POD_SPEC}),
    ("v1", "podtemplates", {"template": TEMPLATE}),
    ("v1", "replicationcontrollers", {"spec": {"selector": LABELS, "template": TEMPLATE}}),
    ("v1", "resourcequotas", {}),
    ("v1", "secrets", {}),
    ("v1", "serviceaccounts", {}),
    ("v1", "services", {"spec": {"ports": [{"port": 80}]}}),
    ("apps/v1", "controllerrevisions", {"data": {"a": 1}, "revision": 1}),
    ("apps/v1", "daemonsets", WORKLOAD),
    ("apps/v1", "deployments", WORKLOAD),
    ("apps/v1", "replicasets", WORKLOAD),
    ("apps/v1", "statefulsets", WORKLOAD),
    ("autoscaling/v2", "horizontalpodautoscalers", {"spec": {"scaleTargetRef": TARGET, "maxReplicas": 2}}),
    ("batch/v1", "cronjobs", {"spec": {"schedule": "* * * * *", "jobTemplate": JOB}}),
    ("batch/v1", "jobs", JOB),
    ("coordination.k8s.io/v1", "leases", {}),
    ("discovery.k8s.io/v1", "endpointslices", {"addressType": "IPv4"}),
    ("networking.k8s.io/v1", "ingresses", {"spec": {"defaultBackend": BACKEND}}),
    ("networking.k8s.io/v1", "networkpolicies", {}),
    ("policy/v1", "poddisruptionbudgets", {}),
    ("rbac.authorization.k8s.io/v1", "rolebindings", {"roleRef": ROLE}),
    ("rbac.authorization.k8s.io/v1", "roles", {}),
]
CLUSTER_SCOPED = [
    ("/api/v1/nodes", {}),
    ("/apis/networking.k8s.io/v1/ingressclasses", {"spec": {"controller": "example.com/none"}}),
    ("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", {"roleRef": ROLE}),
    ("/apis/rbac.authorization.k8s.io/v1/clusterroles", {}),
    ("/apis/storage.k8s.io/v1/storageclasses", {"provisioner": "example.com/none"}),
]


@on_both
def test_each_kind_keeps_its_own_rules_for_generation_put_and_delete(api):
    collections = [(api.path(plural, version), body) for version, plural, body in NAMESPACED]
    for collection, body in collections + CLUSTER_SCOPED:
        path, body = f"{collection}/{api.namespace}", {**body, **named(api.namespace)}
        put = api.send("PUT", path, body, dryRun="All")
        api.note(f"PUT of a missing {path}", put.code)
        bare = api.send(
            "POST", collection, {**body, **named(api.namespace, finalizers=["bare"])}, dryRun="All"
        )
        api.note(f"bare finalizer in {path}", bare.code)
        api.note(
            f"dotted name in {path}",
            api.send("POST", collection, {**body, **named("a.b")}, dryRun="All").code,
        )
        created = api.post(collection, body, view=outline)
        if not collection.endswith(("/pods", "/nodes")):  # theirs have defaults
            api.note(f"status of {path}", created.get("status"))
        unversioned = {**created, "metadata": {**created["metadata"], "resourceVersion": ""}}
        api.note(f"PUT without a version to {path}", api.send("PUT", path, unversioned).code)
        api.delete(path, view=outline)


@on_both
def test_a_secret_turns_string_data_into_data(api):
    secrets = api.path("secrets")
    created = api.post(secrets, {**named("a"), "data": {"k": "MQ==", "j": "MQ=="}, "stringData": {"k": "2"}})
    assert (created["data"], created["type"]) == ({"j": "MQ==", "k": "Mg=="}, "Opaque")
    api.patch(f"{secrets}/a", {"stringData": {"l": "3"}, "immutable": True})
    api.patch(f"{secrets}/a", {"stringData": {"l": "4"}}, expect=422)
    api.patch(f"{secrets}/a", {"type": "example.com/other"}, expect=422)
    api.post(secrets, {**named("b"), "data": {"k": "not base64"}}, expect=400)
    api.post(secrets, {**named("b"), "stringData": {"k": "x" * (1024 * 1024 + 1)}}, expect=422)
    assert names(api.get(secrets, fieldSelector="type=Opaque")) == ["a"]


@on_both
def test_a_lease_takes_only_microsecond_times_and_is_created_by_put(api):
    path = api.path("leases/a", "coordination.k8s.io/v1")

    def lease(renewed=NOW, **metadata):
        return {**named("a", **metadata), "spec": {"holderIdentity": "", "renewTime": renewed}}

    for fraction in ("Z", ".123Z", ".123456789Z", ".123456"):
        api.put(path, lease(f"2024-01-02T03:04:05{fraction}"), expect=400)
    api.put(path, lease(uid="gone"), expect=409)
    created = api.put(path, lease("2024-01-02T05:04:05.000006+02:00", resourceVersion="1"), expect=201)
    assert created["spec"]["renewTime"] == NOW
    api.put(path, lease(), expect=422)
    api.patch(path, {"spec": {"leaseDurationSeconds": 0}}, expect=422)
    api.patch(path, {"spec": {"leaseDurationSeconds": 1.5}}, expect=422)
    api.patch(path, {"spec": {"leaseDurationSeconds": 15, "leaseTransitions": 0}})
    api.put(path, lease(resourceVersion=version_of(created)), expect=409)


@on_both
def test_an_unscheduled_pod_goes_at_once_and_a_scheduled_one_has_a_grace_period(api):
    pods = api.path("pods")
    watch = api.watch(pods, view=outline)
    assert api.post(pods, {**named("loose"), "spec": POD_SPEC}, view=outline)["status"]["phase"] == "Pending"
    api.patch(f"{pods}/loose", {"spec": {"nodeName": "n"}}, expect=422)
    api.delete(f"{pods}/loose", view=outline)
    watch.expect("ADDED loose", "MODIFIED loose", "DELETED loose")

    api.post(pods, {**named("bound", finalizers=[HOLD]), "spec": {**POD_SPEC, "nodeName": "n"}}, view=outline)
    for options, grace in (({}, 30), ({"gracePeriodSeconds": 60}, 30), ({"gracePeriodSeconds": 5}, 5)):
        marked = api.delete(f"{pods}/bound", options, view=outline)
        assert marked["metadata"]["deletionGracePeriodSeconds"] == grace
    api.release(f"{pods}/bound", view=outline)
    api.delete(f"{pods}/bound", gracePeriodSeconds=0, view=outline)
    watch.expect("ADDED bound", *["MODIFIED bound"] * 4, "DELETED bound")
    api.post(pods, {**named("empty"), "spec": {}}, expect=422)


@on_both
def test_events_are_the_same_objects_in_both_groups(api):
    core, new = api.path("events"), api.path("events", "events.k8s.io/v1")
    about = {"kind": "ConfigMap", "name": "a", "namespace": api.namespace}
    common = {"reason": "Synced", "type": "Normal"}
    watch = api.watch(new)
    old_style = {"involvedObject": about, "message": "done", "count": 1, "source": {"component": "shop"}}
    api.post(core, {**named("old"), **common, **old_style, "firstTimestamp": "2024-01-02T03:04:05Z"})
    reporter = {"reportingController": "example.com/shop", "reportingInstance": "shop-1", "action": "Sync"}
    new_style = {**common, **reporter, "regarding": about, "note": "done", "eventTime": NOW}
    api.post(new, {**named("new"), **new_style})
    watch.expect("ADDED old", "ADDED new")
    assert names(api.get(core, fieldSelector="involvedObject.name=a,reason=Synced")) == ["new", "old"]
    assert names(api.get(core, fieldSelector="source=shop")) == ["old"]
    assert names(api.get(new, fieldSelector="reportingController=example.com/shop")) == ["new"]

    api.patch(f"{core}/old", {"count": 2})
    api.patch(f"{new}/new", {"series": {"count": 2, "lastObservedTime": NOW}})
    api.patch(f"{new}/new", {"note": "changed"}, expect=422)
    api.post(new, {**named("bad"), **new_style, "action": ""}, expect=422)
    api.post(new, {**named("bad"), **new_style, "eventTime": None}, expect=422)
    api.post(core, {**named("bad"), "involvedObject": {**about, "namespace": "elsewhere"}}, expect=422)
    api.delete(f"{new}/old")
    api.get(f"{core}/old", expect=404)
