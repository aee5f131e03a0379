"""What the server makes of a body before it stores it, and of a stored object before it serves it."""

from tests.conformance.harness import CRDS, EITHER, MERGE, POD_SPEC, named, names, on_both, version_of
from tests.support.waiting import eventually


def shaped(**properties):
    return {"type": "object", "properties": properties}


def version(name="v1", **properties):
    return {"name": name, "schema": {"openAPIV3Schema": shaped(**properties)}}


def text(default=None):
    return {"type": "string"} | ({"default": default} if default else {})


@on_both
def test_a_default_for_status_shows_from_the_start(api):
    status = {**shaped(phase=text("Pending"), note=text()), "default": {}}
    defined = {**version(spec=shaped(a=text()), status=status), "subresources": {"status": {}}}
    widgets = api.install(api.definition("widgets", defined))
    path, watch, body = (
        f"{widgets}/a",
        api.watch(widgets),
        api.widget("a", spec={"a": "a"}, status={"phase": "Mine"}),
    )
    api.apply(path, body, dryRun="All")
    assert api.apply(path, body)["status"] == {"phase": "Pending"}
    watch.expect("ADDED a")
    api.get(widgets)
    for _ in range(2):  # The first one stores the default.
        api.patch(path, {})
    api.apply(f"{path}/status", api.widget("a", status={"phase": "Ready"}))
    assert api.patch(f"{path}/status", {"status": None})["status"] == {"phase": "Pending"}


@on_both
def test_a_write_gets_the_defaults_of_its_version_and_a_read_those_of_the_stored_one(api):
    first = version("v1", spec=shaped(both=text("v1"), old=text("v1"), plain=text(), late=text()))
    second = version("v2", spec=shaped(both=text("v2"), new=text("v2"), plain=text(), late=text("v2")))
    v1 = api.install(api.definition("widgets", first, second))
    v2 = v1.replace("/v1/", "/v2/")
    watch = api.watch(v2)
    api.apply(f"{v1}/a", api.widget("a", spec={"plain": "a"}))
    api.apply(f"{v2}/b", api.widget("b", "v2", spec={"plain": "b"}))
    watch.expect("ADDED a", "ADDED b")
    assert api.get(f"{v2}/a")["spec"] == {"both": "v1", "plain": "a"}
    assert api.get(f"{v1}/b")["spec"] == {"both": "v2", "old": "v1", "late": "v2", "plain": "b"}
    api.patch(f"{v2}/a", {"metadata": {"labels": {"a": "b"}}})
    api.get(v1)
    api.get(v2)


@on_both
def test_a_changed_schema_shows_in_objects_that_are_already_stored(api):
    widgets = api.install(api.definition("widgets", version(spec=shaped(dropped=text()))))
    created = api.apply(f"{widgets}/a", api.widget("a", spec={"dropped": "a"}))
    changed = {**version(spec=shaped(added=text("a"))), "selectableFields": [{"jsonPath": ".spec.added"}]}
    api.send(
        "PATCH",
        f"{CRDS}/widgets.{api.group}",
        api.definition("widgets", changed),
        content_type=MERGE,
    )
    eventually(lambda: api.send("GET", f"{widgets}/a").body.get("spec") == {"added": "a"})
    assert version_of(api.get(f"{widgets}/a")) == version_of(created)
    assert names(api.get(widgets, fieldSelector="spec.added=a")) == ["a"]
    assert api.patch(f"{widgets}/a", {})["metadata"]["generation"] == 1


@on_both
def test_null_in_a_list_or_a_map_gets_the_default_of_its_items(api):
    items = {"type": "array", "items": text("a")}
    values = {"type": "object", "additionalProperties": text("a")}
    widgets = api.install(api.definition("widgets", version(list=items, map=values, one=text("a"))))
    api.apply(f"{widgets}/a", api.widget("a", list=[None], map={"k": None}, one=None))
    nulls = {"list": [None, "b"], "map": {"j": None}, "one": None}
    assert api.put(f"{widgets}/a", {**api.get(f"{widgets}/a"), **nulls})["map"] == {"j": "a"}


@on_both
def test_base64_is_stored_as_bytes_and_so_comes_back_in_one_spelling(api):
    for plural, field in (("secrets", "data"), ("configmaps", "binaryData")):
        created = api.post(api.path(plural), {**named("a"), field: {"k": "YWJj\r\nZA==\n"}})
        assert created[field] == {"k": "YWJjZA=="}
        assert api.patch(api.path(f"{plural}/a"), {field: {"k": "YW\nJjZA=="}}) == created
        for spelling in ("YR==", "", "YQ", "YQ= =", "YQ==YQ==", "YQ===", "YWJj=", "-_-_", "é"):
            api.patch(api.path(f"{plural}/a"), {field: {"k": spelling}}, expect=EITHER)
    api.patch(f"{api.config_maps}/a", {"data": {"k": "twice"}}, expect=422)


@on_both
def test_text_that_is_not_unicode_is_stored_with_replacement_characters(api):
    assert api.post(api.config_maps, {**named("a"), "data": {"k": "a\ud83db"}})["data"] == {"k": "a\ufffdb"}
    api.patch(f"{api.config_maps}/a", {"data": {"k": "\ude00\ud83d \\ud83d \U0001f600"}})
    api.post(api.config_maps, b'{"metadata": {"name": "b"}, "data": {"k": "a\xffb"}}')
    api.post(api.config_maps, b'{"metadata": {"name": "c"}, "data": NaN}', expect=400)


@on_both
def test_a_condition_of_a_built_in_kind_keeps_whole_seconds_in_utc(api):
    budgets = api.path("poddisruptionbudgets", "policy/v1")
    api.post(budgets, named("a"))
    for time in ("2024-01-02T03:04:05.678+01:00", "2024-01-02T03:04:05", "2024-01-02 03:04:05Z", "today"):
        condition = {"type": "A", "status": "True", "reason": "A", "message": "", "lastTransitionTime": time}
        api.patch(
            f"{budgets}/a/status",
            {"status": {"conditions": [condition]}},
            expect=EITHER,
            view=lambda obj: obj["status"]["conditions"][0]["lastTransitionTime"],
        )


@on_both
def test_kinds_with_unlucky_names_are_kinds_like_any_other(api):
    kinds = {"Setting": "settings", "Settings": "settingses", "Status": "statuses", "List": "lists"}
    kinds |= {"AllowList": "allowlists", "Namespace": "namespaces", "Event": "events", "Pod": "pods"}
    kinds |= {"Watch": "watches", "Table": "tables", "Secret": "secrets", "Scale": "scale"}
    kinds |= {"DeleteOptions": "deleteoptions", "PartialObjectMetadata": "partials", "Sheep": "sheep"}
    for kind, plural in kinds.items():
        singular = "onesettings" if kind == "Settings" else kind.lower()
        crd = api.definition(plural, {"subresources": {"status": {}}}, kind=kind, singular=singular)
        collection = api.install(crd)
        path, body = f"{collection}/a", {**api.widget("a", spec={"items": [1]}), "kind": kind}
        for method, target, content in (
            (api.apply, path, [body]),
            (api.get, path, []),
            (api.patch, f"{path}/status", [{"status": {"code": 404}}]),
            (api.get, collection, []),
            (api.delete, path, []),
        ):
            method(target, *content, expect=EITHER)


def test_only_the_real_server_drops_zero_values_as_the_manual_says(fake_cluster, real_cluster, namespace):
    template = {"spec": {**POD_SPEC, "hostNetwork": False, "volumes": []}}
    body = {"apiVersion": "v1", "kind": "PodTemplate", "template": template}

    fake = fake_cluster.client.create(body | named("a", namespace="default"))
    real = real_cluster.client.create(body | named("a", namespace=namespace))

    assert fake.to_dict()["template"] == template
    assert not real.to_dict()["template"]["spec"].keys() & {"hostNetwork", "volumes"}
