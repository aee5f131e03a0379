from tests.conformance.harness import (
    CRDS,
    EITHER,
    HOLD,
    JSON_PATCH,
    NAMESPACES,
    POD_SPEC,
    STRATEGIC,
    named,
    on_both,
    outline,
    owner,
)

DRY = {"dryRun": "All"}


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", **named(name), "data": data}


@on_both
def test_no_kind_of_dry_write_leaves_a_trace_in_objects_events_or_managers(api):
    path = f"{api.config_maps}/a"
    created = api.apply(path, config_map("a", k="1"))
    api.config_map("child", owner(created))
    api.config_map("held", finalizers=[HOLD])
    api.delete(f"{api.config_maps}/held")
    before, watch = api.get(api.config_maps)["items"], api.watch(api.config_maps)

    api.apply(f"{api.config_maps}/b", config_map("b"), expect=201, **DRY)
    api.apply(path, config_map("a", k="2"), "another", force="true", **DRY)
    api.put(path, config_map("a", k="2"), **DRY)
    api.patch(path, [{"op": "remove", "path": "/data"}], JSON_PATCH, **DRY)
    api.patch(path, {"data": {"k": "2"}}, STRATEGIC, **DRY)
    api.release(f"{api.config_maps}/held", **DRY)
    for policy in ("Background", "Foreground", "Orphan"):
        api.delete(path, propagationPolicy=policy, **DRY)
    api.delete(api.config_maps, **DRY)
    api.delete(f"{NAMESPACES}/{api.namespace}", **DRY)
    api.post(api.config_maps, named("a"), expect=409, **DRY)
    api.put(path, named("a", resourceVersion="1"), expect=409, **DRY)
    api.post(api.config_maps, named("b", resourceVersion="1"), expect=EITHER, **DRY)

    assert api.get(api.config_maps)["items"] == before
    watch.expect_nothing_more()
    assert "data" not in api.apply(path, config_map("a"))


@on_both
def test_dry_writes_of_statuses_definitions_and_pods_store_nothing(api):
    api.post(CRDS, api.definition("gadgets"), **DRY)
    api.get(f"{CRDS}/gadgets.{api.group}", expect=404)
    path = f"{api.install(api.definition('widgets', {'subresources': {'status': {}}}))}/a"
    created = api.apply(path, api.widget("a"))
    api.patch(path, {"spec": 1}, **DRY)
    api.put(f"{path}/status", {**created, "status": {"n": 1}}, **DRY)
    api.patch(f"{path}/status", {"status": {"n": 1}}, **DRY)
    api.apply(f"{path}/status", api.widget("a", status={"n": 1}), **DRY)
    api.delete(f"{CRDS}/widgets.{api.group}", view=lambda crd: crd["metadata"]["finalizers"], **DRY)
    assert api.get(path) == created

    api.post(api.path("pods"), {**named("a"), "spec": {**POD_SPEC, "nodeName": "a"}}, view=outline)
    api.delete(api.path("pods/a"), view=outline, **DRY)
    api.put(api.path("leases/a", "coordination.k8s.io/v1"), named("a"), expect=201, **DRY)
    assert "deletionTimestamp" not in api.get(api.path("pods/a"), view=outline)["metadata"]
    api.get(api.path("leases/a", "coordination.k8s.io/v1"), expect=404)
