from tests.conformance.harness import CRDS, EITHER, JSON_PATCH, STRATEGIC, named, on_both, version_of

LABELS = {"tier": "web", "app": "shop"}
TEMPLATE = {"metadata": {"labels": LABELS}, "spec": {"containers": [{"name": "main", "image": "busybox"}]}}
EXPRESSIONS = [
    {"key": "tier", "operator": "In", "values": ["web", "db"]},
    {"key": "old", "operator": "DoesNotExist"},
]
SELECTOR = {"matchLabels": {"app": "shop"}, "matchExpressions": EXPRESSIONS}
PATHS = {
    "specReplicasPath": ".spec.pool.size",
    "statusReplicasPath": ".status.size",
    "labelSelectorPath": ".status.selector",
}


def scale(replicas, **metadata):
    spec = {} if replicas is None else {"replicas": replicas}
    return {"apiVersion": "autoscaling/v1", "kind": "Scale", **named("a", **metadata), "spec": spec}


def note_parent(api, path, *field):
    """Note the object's replicas, its generation, and the entries of managedFields that own the replicas."""
    value = obj = api.send("GET", path).body
    owners = [(entry, entry["fieldsV1"]) for entry in obj["metadata"].get("managedFields", ())]
    for name in field:
        value = value.get(name, {})
        owners = [(entry, tree[f"f:{name}"]) for entry, tree in owners if f"f:{name}" in tree]
    keys = ("manager", "operation", "apiVersion", "subresource")
    listed = sorted([entry.get(key, "") for key in keys] for entry, _ in owners)
    api.note(f"the parent {path}", [value, obj["metadata"]["generation"], listed])


def scale_in_every_way(api, path, body, *field):
    def step(call, *arguments, **options):
        reply = call(f"{path}/scale", *arguments, **options)
        note_parent(api, path, *field)
        return reply

    api.get(f"{path}/scale", expect=404)
    api.put(f"{path}/scale", scale(1), expect=404)
    api.apply(f"{path}/scale", scale(1), expect=404)
    api.apply(path, body, "operator", view=lambda _: None)
    first = step(api.get)
    step(api.apply, scale(2), "sharer")
    step(api.patch, {"spec": {"replicas": 3}}, fieldManager="kubectl")
    step(api.patch, {"spec": {"replicas": 4}, "status": {"replicas": 9}}, fieldManager="kubectl")
    step(api.put, scale(5, labels={"ignored": "yes"}), fieldManager="autoscaler")
    step(api.put, scale(6), dryRun="All")
    step(api.put, scale(6, resourceVersion=version_of(first)), expect=409)
    step(api.put, scale(6, uid="another"), expect=409)
    step(api.put, scale(-1), expect=422)
    step(api.put, scale("6"), expect=400)
    step(api.put, body, expect=400)
    step(
        api.patch, [{"op": "replace", "path": "/spec/replicas", "value": 0}], JSON_PATCH, fieldManager="zero"
    )
    step(api.patch, {"spec": {"replicas": 1}}, STRATEGIC, fieldManager="kubectl", expect=EITHER)
    step(api.apply, scale(9), "applier", force="true", expect=EITHER)
    api.patch(path, body, fieldManager="editor", view=lambda _: None)
    for replicas in (7, None, 8):  # For a custom object, an apply that changes the replicas gets a 500.
        step(api.apply, scale(replicas), "applier", force="true", expect=EITHER)
    api.apply(path, body, "operator", force="true", view=lambda _: None)
    step(api.get)
    api.delete(f"{path}/scale", expect=405)


@on_both
def test_built_in_workloads_are_scaled_through_their_subresource(api):
    for api_version, kind in (
        ("apps/v1", "Deployment"),
        ("apps/v1", "ReplicaSet"),
        ("apps/v1", "StatefulSet"),
        ("v1", "ReplicationController"),
    ):
        spec = {"replicas": 2, "selector": LABELS if api_version == "v1" else SELECTOR, "template": TEMPLATE}
        body = {"apiVersion": api_version, "kind": kind, **named("a"), "spec": spec}
        path = api.path(f"{kind.lower()}s", api_version)
        scale_in_every_way(api, f"{path}/a", body, "spec", "replicas")
        del spec["replicas"]
        api.send("POST", path, {**body, **named("default")})
        api.patch(f"{path}/default/status", {"status": {"replicas": 4}}, view=lambda _: None)
        assert api.get(f"{path}/default/scale")["spec"] == {"replicas": 1}
    api.get(f"{api.path('daemonsets', 'apps/v1')}/a/scale", expect=404)


@on_both
def test_a_custom_object_is_scaled_at_the_paths_that_its_crd_names(api):
    widgets = api.install(api.definition("widgets", {"subresources": {"status": {}, "scale": PATHS}}))
    path = f"{widgets}/a"
    scale_in_every_way(api, path, api.widget("a", spec={"pool": {"size": 2}}), "spec", "pool", "size")
    api.patch(f"{path}/status", {"status": {"size": 1, "selector": "app=shop"}})
    assert api.get(f"{path}/scale")["status"] == {"replicas": 1, "selector": "app=shop"}
    api.patch(path, {"spec": {"pool": {"size": "many"}}}, expect=422)
    api.patch(f"{path}/status", {"status": {"size": -1, "selector": 1}}, expect=422)

    api.patch(path, {"spec": None})
    api.get(f"{path}/scale", expect=500)
    api.patch(f"{path}/scale", {}, expect=400)
    api.patch(f"{path}/scale", {"spec": {"replicas": 0}})
    assert api.get(path)["spec"] == {"pool": {"size": 0}}


@on_both
def test_a_crd_with_wrong_scale_paths_is_refused(api):
    for paths in ({}, dict.fromkeys(PATHS, ".metadata.size"), {**PATHS, "specReplicasPath": "spec.size"}):
        api.post(CRDS, api.definition("widgets", {"subresources": {"scale": paths}}), expect=422)
