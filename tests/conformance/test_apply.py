"""What a controller relies on when it applies. test_patches.py has the merging of fields."""

import json
import random

import pytest

from tests.conformance.harness import EITHER, POD_SPEC, named, on_both, outline, version_of

WITH_STATUS = {"subresources": {"status": {}}}
STRINGS = {"type": "object", "additionalProperties": {"type": "string"}}
SPEC = {
    "type": "object",
    "properties": {
        "size": {"type": "integer"},
        "limits": STRINGS,
        "maybe": {**STRINGS, "nullable": True},
        "tags": {"type": "array", "items": {"type": "string"}},
        "set": {"type": "array", "x-kubernetes-list-type": "set", "items": {"type": "string"}},
    },
}
TYPED = {"schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": SPEC, "status": STRINGS}}}}


def core(kind="ConfigMap", name="a", metadata=None, **content):
    return {"apiVersion": "v1", "kind": kind, **named(name, **metadata or {}), **content}


def with_metadata(body, **metadata):
    return {**body, "metadata": {**body["metadata"], **metadata}}


@on_both
def test_the_body_is_read_as_yaml_even_when_it_is_json(api):
    def apply(text, *, escaped, **options):
        body = json.dumps(core(data={"k": text}), ensure_ascii=escaped).encode()
        return api.apply(f"{api.config_maps}/a", body, **options)

    assert apply("a \u2028 b", escaped=False)["data"]["k"] == "a\u2028b"
    assert apply("a \u2028 b\x7f", escaped=True)["data"]["k"] == "a \u2028 b\x7f"
    assert apply("\U0001f600", escaped=False)["data"]["k"] == "\U0001f600"
    apply("\x7f", escaped=False, expect=400)
    apply("\U0001f600", escaped=True, expect=400)
    apply("\ud83d", escaped=True, expect=400)
    for odd in "\x00\t\x80\x85\x9f\xa0\u2029\ufeff\ufffd\ufffe\uffff\U0010ffff":
        for escaped in (False, True):
            apply(f"a {odd} b", escaped=escaped, expect=EITHER)


@on_both
def test_yaml_scalars_have_the_types_that_the_real_parser_gives_them(api):
    path = f"{api.install(api.definition())}/a"
    head = f"apiVersion: {api.group}/v1\nkind: Widget\nmetadata: {{name: a}}\nspec:\n  k: "
    numbers = "1e3 1E+3 1e-07 1.5e300 1.0 .5 -0 +1 010 0o10 0x1f 0b11 1_000 09 1:30 9223372036854775807 .inf"
    others = [
        "y",
        "N",
        "yes",
        "Off",
        "~",
        "=",
        "2024-01-02",
        "2024-01-02T03:04:05Z",
        r'"\/"',
        r'"\\/"',
        r'"\\\/"',
        r"'\/'",
        r"a\/b",
        r'a # "\/"',
        "{2: a, on: b}",
    ]
    for scalar in [*numbers.split(), *others, "{a: 1, a: 2}", "[&x {a: 1}, {<<: *x}]", "1\n---\nother: 1"]:
        api.apply(path, (head + scalar).encode(), expect=EITHER, view=lambda obj: obj["spec"])
    api.apply(path, json.dumps(api.widget("a", spec={"k": "tabs"}), indent="\t").encode(), expect=EITHER)
    api.apply(path, api.widget("a", spec={"k" * 1100: 1}), expect=EITHER)


@on_both
def test_a_resource_version_and_a_uid_guard_an_apply(api):
    widgets = api.install(api.definition("widgets", WITH_STATUS))
    for path, body in ((f"{api.config_maps}/a", core()), (f"{widgets}/a", api.widget("a"))):
        api.apply(path, with_metadata(body, uid="gone"), expect=409)
        api.get(path, expect=404)
        only_creates = with_metadata(body, resourceVersion="1")
        created = api.apply(path, only_creates, expect=201)
        api.apply(path, only_creates, expect=409)
        api.apply(path, with_metadata(body, uid="other"), expect=422)
        api.apply(path, with_metadata(body, uid="other", resourceVersion="1"), expect=409)
        guards = {"uid": created["metadata"]["uid"], "resourceVersion": version_of(created)}
        api.apply(path, with_metadata(body, labels={"a": "b"}, **guards))
        api.apply(path, with_metadata(body, **guards), expect=409)
        for version in ("", "0", "soon"):
            api.apply(path, with_metadata(body, resourceVersion=version), expect=EITHER)
        api.apply(path, with_metadata(body, uid=""), expect=EITHER)
        api.delete(path)
        api.apply(path, with_metadata(body, **guards), expect=409)


@on_both
def test_only_a_resource_version_guards_the_status_of_a_custom_object(api):
    path = f"{api.install(api.definition('widgets', WITH_STATUS))}/a"
    body = api.widget("a", status={"n": 1})
    api.apply(f"{path}/status", body, expect=404)
    created = api.apply(path, body)
    assert api.apply(f"{path}/status", with_metadata(body, uid="other"))["status"] == {"n": 1}
    api.apply(f"{path}/status", with_metadata(body, resourceVersion=version_of(created)), expect=409)

    pod, body = api.path("pods/a"), core("Pod", status={"message": "a"})
    api.apply(f"{pod}/status", body, expect=404)
    api.apply(pod, core("Pod", spec=POD_SPEC), view=outline)
    api.apply(f"{pod}/status", with_metadata(body, uid="other"), expect=422)


@on_both
def test_a_key_applied_as_string_data_stays_and_one_applied_as_data_goes(api):
    path = api.path("secrets/a")
    api.apply(path, core("Secret", stringData={"text": "1", "left": "1"}))
    assert api.apply(path, core("Secret", stringData={"text": "2"}))["data"].keys() == {"text", "left"}
    api.apply(path, core("Secret", stringData={"text": "2"}))
    api.apply(path, core("Secret", data={"text": "Mw==", "left": "MQ=="}))
    assert api.apply(path, core("Secret", data={"text": "Mw=="}))["data"].keys() == {"text"}
    api.apply(path, core("Secret", stringData={"text": "4", "more": "1"}), "another")
    api.apply(path, core("Secret"))


@on_both
def test_null_in_a_built_in_kind_gives_up_only_the_managers_own_fields(api):
    path = f"{api.config_maps}/a"
    api.apply(path, core(data=None, metadata={"labels": None, "creationTimestamp": None}))
    for manager in ("one", "two"):
        metadata = {"labels": {manager: "1"}, "finalizers": [f"a.io/{manager}"]}
        api.apply(path, core(data={manager: "1"}, metadata=metadata), manager, force="true")
    nulls = core(data=None, metadata={"labels": None, "finalizers": None})
    assert api.apply(path, nulls, "one")["data"] == {"two": "1"}
    api.apply(path, core(data={"k": None}, metadata={"labels": {"k": None}}), "one", expect=EITHER)
    api.apply(path, core(data={"two": None}), "one", force="true", expect=EITHER)
    api.apply(path, nulls, "one")
    api.apply(path, {**core(), "metadata": None}, "one", expect=EITHER)


@on_both
def test_null_in_a_custom_object_is_merged_before_the_schema_judges_it(api):
    widgets = api.install(api.definition("widgets", TYPED))
    full = {"size": 1, "limits": {"a": "1"}, "maybe": {"a": "1"}, "tags": ["a"], "set": ["a"]}
    nulls = [None, {}, *({key: None} for key in full), {"limits": {"a": None}}, {"limits": {}}, {"set": []}]
    for number, spec in enumerate(nulls):
        for earlier in (None, "test", "another"):
            name = f"{earlier}-{number}".lower()
            if earlier:
                api.apply(f"{widgets}/{name}", api.widget(name, spec=full), earlier)
            api.apply(f"{widgets}/{name}", api.widget(name, spec=spec), force="true", expect=EITHER)
            api.apply(f"{widgets}/{name}", api.widget(name), expect=EITHER)


@on_both
def test_null_in_a_custom_object_with_no_schema_is_a_value(api):
    widgets = api.install(api.definition())
    for number, spec in enumerate([None, {}, {"map": None}, {"map": {}}, {"map": {"a": None}}, {"map": 1}]):
        for earlier in (None, "test", "another"):
            name = f"{earlier}-{number}".lower()
            if earlier:
                api.apply(f"{widgets}/{name}", api.widget(name, spec={"map": {"a": 1}}), earlier)
            api.apply(f"{widgets}/{name}", api.widget(name, spec=spec), force="true", expect=EITHER)
            api.apply(f"{widgets}/{name}", api.widget(name), expect=EITHER)


@on_both
def test_one_name_is_two_managers_on_an_object_and_on_its_status(api):
    path = f"{api.install(api.definition('widgets', {**TYPED, **WITH_STATUS}))}/a"
    whole = api.widget("a", spec={"size": 1}, status={"a": "1", "b": "1"})
    labelled = with_metadata(whole, labels={"a": "1"})
    api.apply(path, labelled)
    api.apply(f"{path}/status", with_metadata(whole, labels={"a": "2"}), force="true")
    api.apply(f"{path}/status", whole)
    assert api.apply(path, api.widget("a", spec={"size": 2}))["status"] == {"a": "1", "b": "1"}
    api.apply(f"{path}/status", api.widget("a", status={"c": "1"}), "another")
    last = api.apply(f"{path}/status", api.widget("a", status={"a": "2"}))
    assert (last["spec"], last["status"]) == ({"size": 2}, {"a": "2", "c": "1"})
    api.apply(f"{path}/status", api.widget("a", spec={"odd": 1}), expect=EITHER)
    api.apply(path, api.widget("a", status={"a": 1}), expect=EITHER)
    api.apply(f"{path}/status", api.widget("a"), "another", expect=EITHER)


@on_both
def test_the_status_of_a_built_in_kind_takes_metadata_too(api):
    def view(pod):
        return pod["metadata"].get("annotations"), pod["status"].get("message")

    path = api.path("pods/a")
    api.apply(path, core("Pod", spec=POD_SPEC, metadata={"annotations": {"main": "1"}}), view=view)
    body = core("Pod", status={"message": "a"}, metadata={"annotations": {"status": "1"}})
    api.apply(f"{path}/status", body, view=view)
    api.apply(path, core("Pod", spec=POD_SPEC), view=view)
    api.apply(f"{path}/status", core("Pod"), view=view)


@on_both
def test_an_apply_that_does_not_fit_the_kinds_types_is_the_servers_fault(api):
    path = f"{api.install(api.definition('widgets', TYPED))}/a"
    for _ in ("absent", "present"):
        for spec in ({"size": "1"}, {"size": 1.5}, {"limits": []}, {"tags": [1]}, {"set": ["a", "a"]}, "a"):
            api.apply(path, api.widget("a", spec=spec), expect=EITHER)
        for wrong in ({"data": {"k": 1}}, {"metadata": {"labels": {"k": True}}}, {"metadata": {"odd": 1}}):
            api.apply(f"{api.config_maps}/a", core(**wrong), expect=EITHER)
        api.apply(api.path("secrets/a"), core("Secret", data={"k": "!"}), expect=EITHER)
        api.apply(f"{api.config_maps}/a", {**core(), "metadata": {}}, expect=EITHER)
        api.apply(path, api.widget("a"))
        api.apply(f"{api.config_maps}/a", core())
        api.apply(api.path("secrets/a"), core("Secret", type="Opaque"))


@on_both
def test_a_field_manager_is_at_most_128_printable_bytes(api):
    api.apply(f"{api.config_maps}/a", core(), "é" * 64)
    for manager in ("é" * 65, "a\nb", "a\xa0b"):
        api.apply(f"{api.config_maps}/a", core(), manager, expect=422)
        api.post(api.config_maps, named("b"), fieldManager=manager, expect=422)


@pytest.mark.parametrize("seed", range(2))
def test_random_applies_and_patches_by_several_managers_leave_the_same_objects(seed, request, fake_cluster):
    def scenario(api):
        rng = random.Random(seed)

        def some(**choices):
            return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}

        def strings():
            return [some(a="12", b="12"), some(a="12", b="12"), some(a="12", b="12"), None]

        def spec():
            return some(size=[1, 2], limits=strings(), maybe=strings(), set=[rng.sample("abc", 2), []])

        typed = api.install(api.definition("widgets", TYPED))
        free = api.install(api.definition("gadgets"))
        for path, body, content in (
            (f"{typed}/a", api.widget("a"), lambda: some(spec=[spec()])),
            (f"{free}/a", {**api.widget("a"), "kind": "Gadget"}, lambda: some(spec=[spec()])),
            (f"{api.config_maps}/a", core(), lambda: some(data=strings())),
        ):
            options = {"expect": EITHER, "view": lambda obj: (obj.get("spec"), obj.get("data"))}
            api.apply(path, with_metadata(body, labels={"a": "b"}), "first", **options)
            for _ in range(40):
                if manager := rng.choice(["one", "one", "two", "two", None]):
                    api.apply(path, body | content(), manager, force="true", **options)
                else:
                    api.patch(path, content(), **options)

    on_both(scenario)(request, fake_cluster)
