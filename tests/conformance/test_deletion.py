"""Finalizers, garbage collection and namespaces.

Owners and dependents are all ConfigMaps, so that one watch shows the order of a whole cascade.
"""

from tests.conformance.harness import HOLD, NAMESPACES, named, names, nobody, on_both, owner, version_of
from tests.support.waiting import eventually


def blocking(obj):
    return owner(obj, blockOwnerDeletion=True)


def delete(api, name, policy):
    watch = api.watch(api.config_maps)
    api.delete(f"{api.config_maps}/{name}", {"propagationPolicy": policy})
    return watch


def settled(api, watch):
    """The collector has done all that it will, and the watch has shown all of it."""
    api.config_map("bait", nobody())
    watch.expect("ADDED bait", "DELETED bait")


@on_both
def test_finalizers_hold_an_object_and_the_last_removal_is_seen_only_as_a_delete(api):
    path = f"{api.config_maps}/a"
    api.config_map("a", finalizers=[HOLD, "example.com/other"])
    watch = api.watch(api.config_maps)
    marked = api.delete(path)
    assert api.delete(path) == marked
    api.post(api.config_maps, named("a"), expect=409)
    api.patch(path, {"metadata": {"finalizers": [HOLD, "example.com/new"]}}, expect=422)
    assert api.patch(path, {"metadata": {"deletionTimestamp": None}}) == marked
    held = api.patch(path, {"metadata": {"finalizers": [HOLD]}})
    released = api.patch(path, {"metadata": {"finalizers": None}, "data": {"k": "1"}})
    assert version_of(released) == version_of(held)
    deleted = watch.expect("MODIFIED a", "MODIFIED a", "DELETED a")
    assert (deleted["metadata"]["finalizers"], "data" in deleted) == ([HOLD], False)


@on_both
def test_background_deletes_a_chain_from_the_top(api):
    api.config_map("c", owner(api.config_map("b", owner(api.config_map("a")))))
    delete(api, "a", "Background").expect("DELETED a", "DELETED b", "DELETED c")


@on_both
def test_foreground_deletes_a_chain_from_the_bottom(api):
    api.config_map("c", blocking(api.config_map("b", blocking(api.config_map("a")))))
    delete(api, "a", "Foreground").expect("MODIFIED a", "MODIFIED b", "DELETED c", "DELETED b", "DELETED a")


@on_both
def test_foreground_waits_for_a_held_dependent_that_blocks(api):
    api.config_map("b", blocking(api.config_map("a")), finalizers=[HOLD])
    watch = delete(api, "a", "Foreground")
    watch.expect("MODIFIED a", "MODIFIED b")
    settled(api, watch)
    api.release(f"{api.config_maps}/b")
    watch.expect("DELETED b", "DELETED a")


@on_both
def test_foreground_goes_on_once_the_dependent_stops_blocking(api):
    parent = api.config_map("a")
    api.config_map("b", blocking(parent), finalizers=[HOLD])
    watch = delete(api, "a", "Foreground")
    watch.expect("MODIFIED a", "MODIFIED b")
    api.patch(f"{api.config_maps}/b", {"metadata": {"ownerReferences": [owner(parent)]}})
    watch.expect("MODIFIED b", "DELETED a")


@on_both
def test_foreground_does_not_wait_for_a_dependent_that_does_not_block(api):
    api.config_map("b", owner(api.config_map("a")), finalizers=[HOLD])
    watch = delete(api, "a", "Foreground")
    watch.expect("MODIFIED a")
    # Two workers of the real collector write these at the same time.
    events = sorted(
        (event["type"], event["object"]["metadata"]["name"]) for event in (watch.read(), watch.read())
    )
    assert events == [("DELETED", "a"), ("MODIFIED", "b")]
    api.get(api.config_maps)


@on_both
def test_orphan_takes_the_reference_off_before_the_owner_goes(api):
    api.config_map("b", blocking(api.config_map("a")))
    watch = delete(api, "a", "Orphan")
    watch.expect("MODIFIED a", "MODIFIED b", "DELETED a")
    settled(api, watch)
    assert "ownerReferences" not in api.get(f"{api.config_maps}/b")["metadata"]


@on_both
def test_a_policy_can_come_from_the_query_the_old_flag_or_the_objects_own_finalizer(api):
    for name, finalizers, body, query in (
        ("query", [], None, {"propagationPolicy": "Orphan"}),
        ("flag", [], {"orphanDependents": True}, {}),
        ("own", ["orphan"], None, {}),
    ):
        api.config_map(f"{name}-child", owner(api.config_map(name, finalizers=finalizers)))
        watch = api.watch(api.config_maps)
        api.delete(f"{api.config_maps}/{name}", body, **query)
        watch.expect(f"MODIFIED {name}", f"MODIFIED {name}-child", f"DELETED {name}")
    api.config_map("b", owner(api.config_map("a", finalizers=["orphan"])))
    delete(api, "a", "Background").expect("DELETED a", "DELETED b")


@on_both
def test_a_dependent_of_two_owners_goes_with_the_last(api):
    api.config_map("c", owner(api.config_map("a")), blocking(api.config_map("b")), owner(api.config_map("z")))
    delete(api, "a", "Background").expect("DELETED a", "MODIFIED c")
    delete(api, "b", "Foreground").expect("MODIFIED b", "MODIFIED c", "DELETED b")
    delete(api, "z", "Background").expect("DELETED z", "DELETED c")


@on_both
def test_dependents_stay_while_a_finalizer_holds_their_owner(api):
    api.config_map("b", owner(api.config_map("a", finalizers=[HOLD])))
    watch = delete(api, "a", "Background")
    watch.expect("MODIFIED a")
    settled(api, watch)
    api.release(f"{api.config_maps}/a")
    watch.expect("DELETED a", "DELETED b")


def make_cycle(api):
    second = api.config_map("b", blocking(api.config_map("a")))
    api.patch(f"{api.config_maps}/a", {"metadata": {"ownerReferences": [blocking(second)]}})


@on_both
def test_a_cycle_lives_until_one_member_is_deleted(api):
    make_cycle(api)
    settled(api, api.watch(api.config_maps))
    delete(api, "a", "Background").expect("DELETED a", "DELETED b")


@on_both
def test_foreground_breaks_a_cycle_by_unblocking_it(api):
    make_cycle(api)
    unblocked = delete(api, "a", "Foreground").expect("MODIFIED a", "MODIFIED b")
    assert unblocked["metadata"]["ownerReferences"][0]["blockOwnerDeletion"] is False
    eventually(lambda: not names(api.send("GET", api.config_maps)), timeout=60)


@on_both
def test_an_owner_that_never_existed_or_has_a_successor_counts_as_gone(api):
    living = api.config_map("living")
    watch = api.watch(api.config_maps)
    api.config_map("a", nobody())
    watch.expect("ADDED a", "DELETED a")
    api.config_map("b", {**owner(living), "uid": f"{api.namespace}-b"})
    watch.expect("ADDED b", "DELETED b")
    api.config_map("c", owner(living), nobody())
    assert watch.expect("ADDED c", "MODIFIED c")["metadata"]["ownerReferences"] == [owner(living)]


@on_both
def test_an_owner_of_an_unknown_kind_keeps_its_dependent(api):
    api.config_map("a", nobody(apiVersion=f"{api.group}/v1", kind="Unknown"))
    api.afterwards("DELETE", f"{api.config_maps}/a")
    settled(api, api.watch(api.config_maps))
    api.get(f"{api.config_maps}/a")


@on_both
def test_a_cluster_scoped_owner_takes_its_namespaced_dependents_along(api):
    roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}
    api.config_map("a", owner(api.post(roles, {**named(api.namespace), "rules": [rule]})))
    watch = api.watch(api.config_maps)
    settled(api, watch)
    api.delete(f"{roles}/{api.namespace}")
    watch.expect("DELETED a")


def reports_a_failure(event):
    """The real controller notes it, and tries again, when another test's CRD goes away under it."""
    conditions = event["object"]["status"].get("conditions", ())
    return any(c["type"].endswith("Failure") and c["status"] == "True" for c in conditions)


@on_both
def test_a_namespace_stays_terminating_while_something_inside_is_held(api):
    path, name = f"{NAMESPACES}/{api.namespace}", api.namespace
    api.config_map("free")
    api.config_map("held", finalizers=[HOLD])
    inside = api.watch(api.config_maps)
    namespaces = api.watch(NAMESPACES, fieldSelector=f"metadata.name={name}", ignore=reports_a_failure)
    assert api.get(path)["status"] == {"phase": "Active"}
    assert api.delete(path)["status"] == {"phase": "Terminating"}
    inside.expect("DELETED free", "MODIFIED held")
    reported = namespaces.expect(f"MODIFIED {name}", f"MODIFIED {name}")
    assert HOLD in reported["status"]["conditions"][-1]["message"]
    refusal = api.post(api.config_maps, named("late"), expect=403)
    assert refusal["details"]["causes"][0]["reason"] == "NamespaceTerminating"
    api.delete(path)

    api.release(f"{api.config_maps}/held")
    inside.expect("DELETED held")
    namespaces.expect(f"MODIFIED {name}", f"DELETED {name}")
    api.delete(f"{NAMESPACES}/default", expect=403)
