from tests.conformance.harness import (
    APPLY,
    CRDS,
    HOLD,
    JSON_PATCH,
    METADATA_LIST,
    STRATEGIC,
    named,
    names,
    on_both,
    version_of,
)
from tests.support.waiting import eventually

WITH_STATUS = {"subresources": {"status": {}}}
SPEC = {
    "type": "object",
    "required": ["size"],
    "properties": {
        "size": {"type": "integer", "minimum": 1, "maximum": 9},
        "colour": {"type": "string", "enum": ["red", "blue"], "default": "red"},
        "code": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 4},
        "note": {"type": "string", "nullable": True},
        "port": {"x-kubernetes-int-or-string": True},
        "limits": {"type": "object", "additionalProperties": {"type": "integer"}},
        "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
        "parts": {
            "type": "array",
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["name"],
            "items": {"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}},
        },
    },
}
TYPED = {"schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": SPEC}}}}


def create(api, path, widget):
    """Create by apply, because the real server holds a POST for two seconds while its CRD is new."""
    return api.patch(f"{path}/{widget['metadata']['name']}", widget, APPLY, fieldManager="test", expect=201)


def established(api):
    crd = api.send("GET", f"{CRDS}/widgets.{api.group}").body
    return ("Established", "True") in [(c["type"], c["status"]) for c in crd["status"]["conditions"] or ()]


@on_both
def test_a_crd_is_accepted_and_established_and_its_objects_keep_spec_and_status_apart(api):
    name = f"widgets.{api.group}"
    crds = api.watch(CRDS, fieldSelector=f"metadata.name={name}")
    widgets = api.install(api.definition("widgets", WITH_STATUS))
    crds.expect(f"ADDED {name}", f"MODIFIED {name}", f"MODIFIED {name}")
    path, watch = f"{widgets}/a", api.watch(widgets)

    created = api.post(widgets, api.widget("a", spec={"size": 1}, status={"ready": True}))
    assert "status" not in created
    api.patch(path, {"spec": {"size": 2}, "status": {"ready": True}})
    api.patch(path, {"metadata": {"labels": {"a": "b"}, "finalizers": ["bare"]}})
    api.patch(
        f"{path}/status", {"metadata": {"uid": "other", "labels": None}, "spec": None, "status": {"n": 1}}
    )
    test = {"op": "test", "path": "/metadata/uid", "value": "other"}
    api.patch(f"{path}/status", [test], JSON_PATCH, expect=422)
    api.put(f"{path}/status", {**created, "status": {}}, expect=409)
    api.put(path, api.widget("a"), expect=422)
    api.patch(path, {}, STRATEGIC, expect=415)
    api.patch(f"{path}/status", api.widget("a", status={"m": 2}), APPLY, fieldManager="test")
    api.get(widgets, accept=METADATA_LIST)
    assert api.get(widgets)["metadata"]["continue"] == ""
    assert api.delete(path)["metadata"]["generation"] == 3
    api.release(path)
    watch.expect("ADDED a", *["MODIFIED a"] * 5, "DELETED a")
    api.get(path, expect=404)


@on_both
def test_without_the_subresource_status_is_an_ordinary_field(api):
    widgets = api.install(api.definition(scope="Cluster"))
    create(api, widgets, api.widget("a", status={"n": 1}))
    assert api.patch(f"{widgets}/a", {"status": {"n": True}})["metadata"]["generation"] == 2
    api.patch(f"{widgets}/a/status", {"status": {"n": 3}}, expect=404)
    api.get(api.path("widgets", f"{api.group}/v1"), expect=404)
    api.delete(f"{widgets}/a")


@on_both
def test_a_schema_prunes_defaults_and_validates(api):
    widgets = api.install(
        api.definition("widgets", {**TYPED, "selectableFields": [{"jsonPath": ".spec.colour"}]})
    )
    path = f"{widgets}/a"
    assert create(api, widgets, api.widget("a", spec={"size": 1}))["spec"] == {"size": 1, "colour": "red"}
    spec = {
        "size": 2,
        "odd": 1,
        "note": None,
        "code": None,
        "free": {"odd": [1.0, None]},
        "parts": [{"name": "a", "odd": 1}],
    }
    api.put(path, {**api.get(path), "spec": spec, "odd": 1})
    api.patch(path, {"spec": {"odd": 1}}, fieldValidation="Strict", expect=422)
    for wrong in (
        {"size": None},
        {"size": "1"},
        {"size": 0},
        {"size": 10},
        {"colour": "green"},
        {"code": "A"},
        {"code": "abcde"},
        {"port": True},
        {"limits": {"a": "b"}},
        {"tags": ["a", "b", "c"]},
        {"parts": [{}]},
        {"parts": [{"name": "a"}, {"name": "a"}]},
    ):
        api.patch(path, {"spec": wrong}, expect=422)

    create(api, widgets, api.widget("b", spec={"size": 1, "colour": "blue", "parts": [{"name": "a"}]}))
    other = api.widget("b", spec={"parts": [{"name": "b"}]})
    assert len(api.patch(f"{widgets}/b", other, APPLY, fieldManager="other")["spec"]["parts"]) == 2
    assert names(api.get(widgets, fieldSelector="spec.colour=blue")) == ["b"]
    api.get(widgets, fieldSelector="spec.size=1", expect=400)


@on_both
def test_a_change_of_versions_ends_watches_and_expires_their_versions(api):
    crd = f"{CRDS}/widgets.{api.group}"
    beta = api.install(api.definition("widgets", {"name": "v1beta1"}, {"name": "v1"}))
    stable = beta.replace("v1beta1", "v1")
    since = version_of(create(api, beta, api.widget("a", "v1beta1")))
    assert api.get(f"{stable}/a")["apiVersion"] == f"{api.group}/v1"
    watches = [api.watch(beta, since), api.watch(stable, since)]
    eventually(lambda: established(api))
    api.patch(crd, {"metadata": {"labels": {"cuts": "nothing"}}})
    api.patch(f"{stable}/a", {"spec": {"size": 1}})
    for watch in watches:
        watch.expect("MODIFIED a")

    api.patch(crd, {"spec": api.definition()["spec"]}, expect=422)
    api.patch(
        crd, {"spec": api.definition("widgets", {"name": "v1"}, {"name": "v1beta1", "served": False})["spec"]}
    )
    for watch in watches:
        watch.expect_end()
    assert api.get(beta, expect=404) == "404 page not found\n"
    assert names(api.get(stable)) == ["a"]
    expired = api.watch(stable, since)
    assert expired.expect("ERROR")["code"] == 410
    expired.expect_end()


@on_both
def test_a_deleted_crd_takes_its_objects_along_and_can_be_installed_again(api):
    crd = f"{CRDS}/widgets.{api.group}"
    widgets = api.install(api.definition())
    since = version_of(create(api, widgets, api.widget("a")))
    watch = api.watch(widgets, since)
    eventually(lambda: established(api))
    api.delete(crd)
    watch.expect("DELETED a")
    watch.expect_end()
    api.wait_until_gone(crd)
    assert api.get(widgets, expect=404) == "404 page not found\n"
    eventually(lambda: api.group not in [group["name"] for group in api.send("GET", "/apis")["groups"]])

    api.install(api.definition())
    assert names(api.get(widgets)) == []
    assert api.watch(widgets, since).expect("ERROR")["code"] == 410


@on_both
def test_a_held_object_keeps_its_crd_terminating(api):
    crd = f"{CRDS}/widgets.{api.group}"
    widgets = api.install(api.definition())
    create(api, widgets, api.widget("a", **named("a", finalizers=[HOLD])))
    watch = api.watch(widgets)
    eventually(lambda: established(api))
    api.delete(crd)
    watch.expect("MODIFIED a")
    api.get(crd)
    assert names(api.get(widgets)) == ["a"]
    api.post(widgets, api.widget("b"), expect=403)
    api.release(f"{widgets}/a")
    watch.expect("DELETED a")


@on_both
def test_a_malformed_crd_is_refused(api):
    api.post(CRDS, {**api.definition(), **named(f"other.{api.group}")}, expect=422)
    api.post(CRDS, api.definition(scope="Everywhere"), expect=422)
    api.post(CRDS, api.definition("widgets", {"schema": {}}), expect=422)
    api.post(CRDS, api.definition("widgets", {}, {"name": "V2"}), expect=422)
    untyped = {"type": "object", "properties": {"spec": {"description": "no type"}}}
    api.post(CRDS, api.definition("widgets", {"schema": {"openAPIV3Schema": untyped}}), expect=422)


@on_both
def test_a_crd_whose_default_does_not_fit_its_schema_is_refused(api):
    size = {"type": "integer", "default": 3}
    holder = {"type": "object", "properties": {"size": size}}
    for expect, field in (
        (422, {**size, "default": "3"}),
        (422, {**size, "default": 1.5}),
        (422, {**size, "maximum": 2}),
        (422, {"type": "string", "enum": ["a"], "default": "b"}),
        (422, {"type": "string", "pattern": "^a$", "default": ""}),
        (422, {"type": "boolean", "default": "false"}),
        (201, {"x-kubernetes-int-or-string": True, "default": True}),
        (422, {"type": "array", "items": {**size, "default": "3"}}),
        (422, {"type": "array", "items": size, "default": ["3"]}),
        (422, {**holder, "default": {"size": "3"}}),
        (422, {**holder, "default": {"kind": "unknown"}}),
        (422, {**holder, "required": ["size"], "default": {}}),
        (201, {**holder, "default": {}}),
        (201, {**size, "default": 3.0}),
        (201, {**size, "default": None}),
        (201, {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "default": {"any": 1}}),
        (201, {"type": "object", "additionalProperties": {**size, "default": "3"}}),
    ):
        schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": field}}}
        crd = api.definition("widgets", {"schema": schema})
        api.post(CRDS, crd, expect=expect, view=lambda _: None, dryRun="All")
