from tests.conformance.harness import (
    APPLY,
    JSON_PATCH,
    POD_SPEC,
    STRATEGIC,
    named,
    on_both,
    outline,
    version_of,
)


@on_both
def test_a_merge_patch_merges_maps_replaces_lists_and_removes_nulls(api):
    path = f"{api.config_maps}/a"
    api.post(api.config_maps, {**named("a", finalizers=["a.io/a", "a.io/b"]), "data": {"k": "1", "j": "1"}})
    patched = api.patch(path, {"metadata": {"finalizers": ["a.io/c"]}, "data": {"k": None, "l": "2"}})
    assert (patched["data"], patched["metadata"]["finalizers"]) == ({"j": "1", "l": "2"}, ["a.io/c"])
    api.patch(path, {"data": {"k": 1}}, expect=422)
    api.patch(path, {"metadata": {"name": "b"}}, expect=400)
    api.patch(path, b"{not json", expect=400)
    api.patch(path, [], expect=400)
    api.patch(path, {}, "application/json", expect=415)
    api.patch(path, {}, force="true", expect=422)


@on_both
def test_a_json_patch_is_applied_whole_or_not_at_all(api):
    path = f"{api.config_maps}/a"
    created = api.post(api.config_maps, {**named("a", finalizers=["a.io/a"]), "data": {"k": "1"}})
    steps = [
        {"op": "test", "path": "/metadata/uid", "value": created["metadata"]["uid"]},
        {"op": "test", "path": "/metadata/labels", "value": None},
        {"op": "add", "path": "/metadata/labels", "value": {}},
        {"op": "add", "path": "/metadata/labels/a.io~1b", "value": "c"},
        {"op": "add", "path": "/metadata/finalizers/-", "value": "a.io/b"},
        {"op": "remove", "path": "/metadata/finalizers/0"},
        {"op": "copy", "from": "/data/k", "path": "/data/j"},
        {"op": "move", "from": "/data/k", "path": "/data/l"},
        {"op": "replace", "path": "/data/j", "value": "2"},
        {"op": "replace", "path": "/data/absent", "value": "3"},
    ]
    patched = api.patch(path, steps, JSON_PATCH)
    for step in (
        {"op": "test", "path": "/data/j", "value": "other"},
        {"op": "test", "path": "/data/j", "value": None},
        {"op": "test", "path": "/data/none", "value": "1"},
        {"op": "test", "path": "/none/deeper", "value": None},
        {"op": "test", "path": "/metadata/finalizers/5", "value": "a.io/b"},
        {"op": "remove", "path": "/data/none"},
        {"op": "add", "path": "/none/deeper", "value": "1"},
        {"op": "shuffle", "path": "/data"},
    ):
        api.patch(path, [{"op": "remove", "path": "/data/l"}, step], JSON_PATCH, expect=422)
    stale = {"op": "replace", "path": "/metadata/resourceVersion", "value": version_of(created)}
    api.patch(path, [stale], JSON_PATCH, expect=409)
    api.patch(path, {"op": "test"}, JSON_PATCH, expect=400)
    assert api.get(path) == patched


def containers(obj):
    """The parts of a pod template that the real server does not fill with defaults."""
    spec = obj["template"]["spec"]
    shown = [{key: item.get(key) for key in ("name", "image", "env", "args")} for item in spec["containers"]]
    return [shown, spec.get("tolerations"), spec.get("nodeSelector"), obj["metadata"]["generation"]]


def pod_template(*items, **spec):
    return {"template": {"spec": {"containers": list(items), **spec}}}


def container(name, image="v1", **env):
    variables = [{"name": key, "value": value} for key, value in env.items()]
    return {"name": name, "image": image, **({"env": variables} if env else {})}


@on_both
def test_a_strategic_patch_merges_lists_by_key_and_obeys_its_directives(api):
    path = api.path("podtemplates/a")
    first = pod_template(
        container("a", X="1", Y="1"), container("b"), container("c"), tolerations=[{"key": "a"}]
    )
    api.post(api.path("podtemplates"), {**named("a"), **first}, view=containers)
    order = {"$setElementOrder/containers": [{"name": name} for name in "bad"]}
    for patch in (
        pod_template(container("b", "v2"), tolerations=[{"key": "b"}], nodeSelector={"a": "1", "b": "1"}),
        pod_template(container("d"), container("a", Y="2", Z="2")),
        pod_template({"name": "c", "$patch": "delete"}, nodeSelector={"$patch": "replace", "c": "1"}),
        {"template": {"spec": order}},
        pod_template({"name": "a", "env": None}, nodeSelector={"$retainKeys": ["d"], "d": "1"}),
        pod_template(container("e"), {"$patch": "replace"}),
    ):
        last = api.patch(path, patch, STRATEGIC, view=containers)
    assert [item["name"] for item in last["template"]["spec"]["containers"]] == ["e"]
    api.patch(path, pod_template({"image": "nameless"}), STRATEGIC, expect=500)


@on_both
def test_a_strategic_patch_treats_finalizers_as_a_set(api):
    path = f"{api.config_maps}/a"
    api.config_map("a", finalizers=["a.io/a", "a.io/b"])
    api.patch(path, {"metadata": {"finalizers": ["a.io/c", "a.io/a"]}}, STRATEGIC)
    patched = api.patch(path, {"metadata": {"$deleteFromPrimitiveList/finalizers": ["a.io/a"]}}, STRATEGIC)
    assert sorted(patched["metadata"]["finalizers"]) == ["a.io/b", "a.io/c"]


def applying(api, path, kind, **defaults):
    def apply(manager, content, **options):
        body = {"apiVersion": "v1", "kind": kind, **named("a"), **content}
        return api.patch(path, body, APPLY, fieldManager=manager, **defaults, **options)

    return apply


@on_both
def test_apply_creates_and_removes_a_field_when_its_last_manager_leaves_it_out(api):
    path = f"{api.config_maps}/a"
    apply = applying(api, path, "ConfigMap")
    mine = {**named("a", labels={"by": "one"}, finalizers=["a.io/one"]), "data": {"one": "1", "shared": "1"}}
    created = apply("one", mine, expect=201)
    assert version_of(apply("one", mine)) == version_of(created)
    apply("two", {**named("a", finalizers=["a.io/two"]), "data": {"two": "2", "shared": "1"}})
    api.patch(path, {"data": {"patched": "3"}})
    assert apply("one", {"data": {"one": "changed"}})["data"].keys() == {"one", "two", "shared", "patched"}
    assert apply("two", {})["data"] == {"one": "changed", "patched": "3"}


@on_both
def test_apply_with_force_takes_a_field_over_and_so_does_an_update(api):
    path = f"{api.config_maps}/a"
    apply = applying(api, path, "ConfigMap")
    api.post(api.config_maps, {**named("a"), "data": {"taken": "0", "agreed": "0"}})
    apply("one", {"data": {"taken": "1", "agreed": "0", "lost": "1"}}, force="true")
    api.patch(path, {"data": {"lost": "2"}})
    assert apply("one", {})["data"] == {"agreed": "0", "lost": "2"}


@on_both
def test_apply_merges_the_items_of_keyed_lists(api):
    apply = applying(api, api.path("podtemplates/a"), "PodTemplate", view=containers)
    apply("one", pod_template(container("a", X="1"), container("b")))
    apply("two", pod_template({"name": "a", "env": [{"name": "Y", "value": "2"}]}, container("c")))
    last = apply("one", pod_template(container("a", "v2")))
    assert [item["name"] for item in last["template"]["spec"]["containers"]] == ["a", "c"]


@on_both
def test_a_first_status_can_be_applied_over_without_force(api):
    api.post(api.path("pods"), {**named("a"), "spec": POD_SPEC}, view=outline)
    apply = applying(api, api.path("pods/a/status"), "Pod", view=outline)
    assert apply("one", {"status": {"phase": "Running"}})["status"]["phase"] == "Running"


@on_both
def test_a_malformed_apply_is_refused(api):
    path, body = f"{api.config_maps}/a", {"apiVersion": "v1", "kind": "ConfigMap", **named("a")}
    api.patch(path, body, APPLY, expect=422)
    api.patch(path, named("a"), APPLY, fieldManager="one", expect=400)
    api.patch(path, {**body, **named("b")}, APPLY, fieldManager="one", expect=400)
    api.patch(path, {**body, **named("a", uid="gone")}, APPLY, fieldManager="one", expect=409)
    api.patch(path, {**body, "odd": 1}, APPLY, fieldManager="one", expect=500)
    stale = api.patch(
        path, b"apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n", APPLY, fieldManager="one"
    )
    api.patch(path, {"data": {"k": "1"}})
    api.patch(
        path, {**body, **named("a", resourceVersion=version_of(stale))}, APPLY, fieldManager="one", expect=409
    )
    api.patch(path, {**body, **named("a", uid="other")}, APPLY, fieldManager="one", expect=422)
