import re

from tests.conformance.harness import (
    HOLD,
    METADATA,
    POD_SPEC,
    named,
    names,
    nobody,
    on_both,
    outline,
    version_of,
)


@on_both
def test_an_object_is_created_read_updated_and_deleted(api):
    path, watch = f"{api.config_maps}/a", api.watch(api.config_maps)
    created = api.post(api.config_maps, {**named("a", labels={"app": "shop"}), "data": {"k": "1"}})
    assert api.get(path) == created
    api.get(path, accept=METADATA)
    api.post(api.config_maps, named("a"), expect=409)
    api.put(path, {**created, "data": {"k": "2"}})
    assert api.delete(path)["details"]["uid"] == created["metadata"]["uid"]
    api.get(path, expect=404)
    api.delete(path, expect=404)
    api.put(path, named("a"), expect=404)
    api.patch(path, {}, expect=404)
    assert api.config_map("a")["metadata"]["uid"] != created["metadata"]["uid"]
    watch.expect("ADDED a", "MODIFIED a", "DELETED a", "ADDED a")


@on_both
def test_generate_name_adds_five_characters_within_the_limit_of_63(api):
    for prefix in ("web-", "x" * 70):
        metadata = api.send("POST", api.config_maps, {"metadata": {"generateName": prefix}})["metadata"]
        assert re.fullmatch(prefix[:58] + "[a-z0-9]{5}", metadata["name"])
        api.note("prefix", metadata["generateName"])


@on_both
def test_the_server_sets_its_own_fields_and_drops_empty_and_unknown_ones(api):
    past = "2001-01-01T00:00:00Z"
    body = named(
        "a", uid="mine", creationTimestamp=past, deletionTimestamp=past, labels={}, finalizers=[], odd=1
    )
    created = api.post(api.config_maps, {**body, "data": {}, "spec": {"a": 1}, "binaryData": None})
    assert created["metadata"]["uid"] != "mine"
    assert created["metadata"]["creationTimestamp"] != past
    updated = api.put(
        f"{api.config_maps}/a", {**named("a", creationTimestamp=past, generation=7), "data": {"k": ""}}
    )
    assert updated["metadata"]["creationTimestamp"] == created["metadata"]["creationTimestamp"]
    nulls = api.post(
        api.config_maps, {**named("n", resourceVersion="0", labels={"k": None}), "data": {"k": None}}
    )
    assert nulls["data"] == {"k": ""}
    api.note("warning", api.send("POST", api.config_maps, {**named("b"), "odd": 1}).headers["Warning"])
    api.post(api.config_maps, {**named("c"), "odd": 1}, fieldValidation="Strict", expect=400)


@on_both
def test_a_write_from_a_stale_copy_or_for_another_uid_is_refused(api):
    path, stale = f"{api.config_maps}/a", api.config_map("a")
    api.patch(path, {"data": {"k": "1"}})
    api.put(path, stale, expect=409)
    api.put(path, named("a", uid="other"), expect=409)
    api.patch(path, {"metadata": {"resourceVersion": version_of(stale)}}, expect=409)
    api.patch(path, {"metadata": {"uid": "other"}}, expect=422)
    api.patch(path, {"metadata": {"uid": "other", "resourceVersion": version_of(stale)}}, expect=409)
    api.delete(path, {"preconditions": {"uid": "other"}}, expect=409)
    api.delete(path, {"preconditions": {"resourceVersion": version_of(stale)}}, expect=409)
    fresh = api.put(path, named("a"))
    api.delete(
        path, {"preconditions": {"uid": fresh["metadata"]["uid"], "resourceVersion": version_of(fresh)}}
    )


@on_both
def test_a_write_that_changes_nothing_keeps_the_version_and_sends_no_event(api):
    path, created = f"{api.config_maps}/a", api.post(api.config_maps, {**named("a"), "data": {"k": "1"}})
    watch = api.watch(api.config_maps)
    assert api.put(path, created) == created
    assert api.patch(path, {"data": {"k": "1", "absent": None}, "metadata": {"labels": {}}}) == created
    watch.expect_nothing_more()


@on_both
def test_a_dry_run_answers_but_stores_nothing(api):
    path, created = f"{api.config_maps}/a", api.config_map("a", finalizers=[HOLD])
    watch = api.watch(api.config_maps)
    api.post(api.config_maps, named("b"), dryRun="All")
    api.patch(path, {"data": {"k": "1"}}, dryRun="All")
    api.delete(path, dryRun="All")
    api.delete(path, {"dryRun": ["All"]})
    assert api.get(path) == created
    watch.expect_nothing_more()


@on_both
def test_delete_collection_takes_what_its_selector_matches(api):
    for name in "abc":
        api.config_map(name, labels={"doomed": str(name != "b")}, finalizers=[HOLD] if name == "c" else [])
    watch = api.watch(api.config_maps)
    assert names(api.delete(api.config_maps, labelSelector="doomed=True")) == ["a", "c"]
    watch.expect("DELETED a", "MODIFIED c")
    assert names(api.get(api.config_maps)) == ["b", "c"]


@on_both
def test_status_and_spec_are_written_apart_and_only_spec_moves_the_generation(api):
    deployments = api.path("deployments", "apps/v1")
    path, labels = f"{deployments}/web", {"app": "web"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": POD_SPEC["containers"]}}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}

    def view(obj):
        return {**outline(obj), "replicas": obj["spec"]["replicas"], "status": obj["status"]}

    api.post(deployments, {**named("web"), "spec": spec, "status": {"replicas": 9}}, view=view)
    api.patch(path, {"spec": {"replicas": 2}, "status": {"replicas": 9}}, view=view)
    api.patch(f"{path}/status", {"spec": {"replicas": 9}, "status": {"replicas": 2}}, view=view)
    api.patch(path, {"metadata": {"labels": labels}}, view=view)
    api.patch(path, {"spec": {"template": {"metadata": {"annotations": {}}}}}, view=view)
    api.patch(path, {"metadata": {"annotations": labels}}, view=view)
    api.patch(f"{path}/status", {"metadata": {"uid": "other"}, "status": {"replicas": 3}}, expect=422)
    api.patch(
        path,
        {
            "spec": {
                "selector": {
                    "matchLabels": {"app": None},
                    "matchExpressions": [{"key": "app", "operator": "Exists"}],
                }
            }
        },
        expect=422,
    )
    last = api.get(f"{path}/status", view=view)
    assert (last["metadata"]["generation"], last["spec"]["replicas"], last["status"]) == (
        3,
        2,
        {"replicas": 2},
    )


@on_both
def test_a_malformed_request_gets_the_status_that_the_real_server_gives(api):
    collection, path = api.config_maps, f"{api.config_maps}/a"
    api.config_map("a")
    for body in (
        b"{not json",
        b"[]",
        {"metadata": "text"},
        {"kind": "Secret", "apiVersion": "v1", **named("b")},
        {"kind": "ConfigMap", "apiVersion": "apps/v1", **named("b")},
        named("b", namespace="elsewhere"),
        named("b", labels={"count": 1}),
        {**named("b"), "data": {"count": 1}},
    ):
        api.post(collection, body, expect=400)
    api.post(collection, named("b", resourceVersion="1"), expect=500)
    api.post(collection, named("b"), content_type="text/plain", expect=415)
    api.post(collection, named("b"), dryRun="Some", expect=422)
    api.post("/api/v1/namespaces/nowhere/configmaps", named("b"), expect=404)
    api.post("/api/v1/configmaps", named("b"), expect=405)
    api.post(path, named("a"), expect=405)
    api.put(collection, named("a"), expect=405)
    api.put(path, named("b"), expect=400)
    api.get(path, accept="text/html", expect=406)
    api.delete(path, {"propagationPolicy": "Sideways"}, expect=422)
    api.delete(path, {"propagationPolicy": "Orphan", "orphanDependents": True}, expect=422)
    api.delete(path, b"{not json", expect=500)
    api.post(collection, b"metadata:\n  name: from-yaml\n", content_type="application/yaml")


@on_both
def test_invalid_metadata_is_refused_with_its_field(api):
    controller = nobody(controller=True)
    for body in (
        {},
        named("Upper"),
        named("x" * 254),
        named("a", generateName="Upper-"),
        named("a", labels={"bad key": "v"}),
        named("a", labels={"key": "x" * 64}),
        named("a", annotations={"a/b/c": "v"}),
        named("a", annotations={"big": "x" * 300_000}),
        named("a", finalizers=["bare"]),
        named("a", finalizers=["orphan", "foregroundDeletion"]),
        named("a", ownerReferences=[nobody(uid="")]),
        named("a", ownerReferences=[controller, {**controller, "uid": "another"}]),
        {**named("a"), "data": {"bad key": "v"}},
        {**named("a"), "data": {"big": "x" * 1_100_000}},
    ):
        api.post(api.config_maps, body, expect=422)
    api.config_map("a")
    api.patch(f"{api.config_maps}/a", {"metadata": {"deletionTimestamp": "2001-01-01T00:00:00Z"}}, expect=422)
