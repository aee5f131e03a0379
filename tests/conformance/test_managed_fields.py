"""metadata.managedFields: what each write records, and how a client can rewrite the record."""

import random
import re

import pytest

from tests.conformance.harness import (
    EITHER,
    HOLD,
    JSON_PATCH,
    METADATA,
    POD_SPEC,
    named,
    nobody,
    on_both,
    owner,
)
from tests.conformance.test_apply import SPEC, STRINGS, TYPED, WITH_STATUS, core, with_metadata

LONG_AGO = "2020-01-02T03:04:05Z"


def entries(obj):
    return obj["metadata"].get("managedFields", [])


def record(obj):
    """The entries, sorted by name: the server sorts them by time, which differs between the two runs."""
    masked = [
        {key: re.sub(r"\d", "0", value) if key == "time" else value for key, value in sorted(entry.items())}
        for entry in entries(obj)
    ]
    return sorted(
        masked, key=lambda e: [e.get(k, "") for k in ("manager", "operation", "subresource", "apiVersion")]
    )


def managers(obj):
    return [entry["manager"] for entry in entries(obj)]


def entry(manager, *keys, operation="Update", **changes):
    return {
        "manager": manager,
        "operation": operation,
        "apiVersion": "v1",
        "time": LONG_AGO,
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:data": {f"f:{key}": {} for key in keys}},
        **changes,
    }


def rewrite(api, path, managed_fields, **options):
    return api.patch(path, {"metadata": {"managedFields": managed_fields}}, view=record, **options)


@on_both
def test_each_kind_of_write_is_recorded_under_its_manager(api):
    path = f"{api.config_maps}/a"
    # The garbage collector leaves an object alone if its owner's kind is not served.
    references = [nobody(kind="NotServed", uid="the-same-on-both-clusters")]
    body = core(data={"a": "1", "b": "1"}, metadata={"finalizers": [HOLD], "ownerReferences": references})
    created = api.post(api.config_maps, body, fieldManager="creator", view=record)
    api.put(path, {**created, "data": {"a": "2", "b": "1"}}, fieldManager="updater", view=record)
    api.patch(path, {"data": {"b": None, "c": "1"}}, fieldManager="patcher", view=record)
    api.patch(path, [{"op": "add", "path": "/data/d", "value": "1"}], JSON_PATCH, view=record)
    api.apply(path, core(data={"c": "2"}), "patcher", force="true", dryRun="All", view=record)
    api.apply(path, core(data={"a": "2", "e": "1"}), "patcher", view=record)
    api.get(path, accept=METADATA, view=record)
    assert sorted(managers(api.release(path, view=record))) == [
        "creator",
        "patcher",
        "patcher",
        "python-urllib3",
        "updater",
    ]


@on_both
def test_a_create_owns_what_the_body_and_its_defaults_set(api):
    lease = {**named("a"), "spec": {"holderIdentity": "me"}}
    event = {**named("a"), "involvedObject": {"namespace": api.namespace, "name": "a"}, "reason": "Seen"}
    api.post(api.path("leases", "coordination.k8s.io/v1"), lease, view=record)
    api.post(api.path("events"), {**event, "source": {"component": "me"}}, view=record)
    api.post(api.path("secrets"), {**named("a"), "stringData": {"k": "1"}}, view=record)
    api.apply(api.path("secrets/b"), core("Secret", "b", stringData={"k": "1"}), view=record)
    api.post(api.config_maps, {"metadata": {"generateName": "a-", "labels": {"a": "1"}}}, view=record)
    api.get(f"/api/v1/namespaces/{api.namespace}", view=record)
    assert not entries(api.post(api.config_maps, named("empty"), view=record))


@on_both
def test_an_apply_to_a_built_in_kind_owns_list_items_by_their_keys(api):
    env = [
        {"name": "A", "value": "1"},
        {"name": "B", "valueFrom": {"secretKeyRef": {"name": "a", "key": "k"}}},
    ]
    container = {**POD_SPEC["containers"][0], "args": ["a"], "env": env, "ports": [{"containerPort": 80}]}
    spec = {"containers": [container], "nodeSelector": {"a": "1"}, "imagePullSecrets": [{"name": "a"}]}
    template = {"metadata": {"labels": {"a": "1"}}, "spec": spec}
    body = {"apiVersion": "apps/v1", "kind": "Deployment", **named("a")}
    path = api.path("deployments/a", "apps/v1")
    wanted = {"selector": {"matchLabels": {"a": "1"}}, "template": template}
    api.apply(path, {**body, "spec": wanted, "status": {"replicas": 1}}, view=record)
    status = {"replicas": 1, "conditions": [{"type": "Ready", "status": "True"}]}
    api.apply(f"{path}/status", {**body, "status": status}, view=record)
    api.patch(f"{path}/status", {"status": {"replicas": 2}, "spec": {"paused": True}}, view=record)


@on_both
def test_subresources_and_versions_have_entries_of_their_own(api):
    version = {**TYPED, **WITH_STATUS}
    widgets = api.install(api.definition("widgets", version, {**version, "name": "v2"}))
    path, newer = f"{widgets}/a", f"{widgets}/a".replace("/v1/", "/v2/")
    api.post(widgets, api.widget("a", spec={"size": 1}, status={"a": "1"}), view=record)
    api.patch(newer, {"spec": {"tags": ["a"]}}, view=record)
    api.patch(f"{path}/status", {"status": {"a": "1"}, "metadata": {"labels": {"a": "1"}}}, view=record)
    api.apply(
        f"{path}/status",
        with_metadata(api.widget("a", status={"b": "1"}), labels={"b": "1"}),
        force="true",
        view=record,
    )
    api.apply(path, api.widget("a", spec={"set": ["a"]}), view=record)
    api.apply(newer, api.widget("a", "v2", spec={"set": ["b"]}), view=record)
    assert len(entries(rewrite(api, f"{path}/status", [{}]))) == 5


@on_both
def test_a_client_can_hand_fields_to_another_manager(api):
    path = f"{api.config_maps}/a"
    api.post(api.config_maps, core(data={"a": "1", "b": "1", "c": "1"}))
    written = [entry("test", "a", "b", operation="Apply"), entry("other", "c")]
    assert entries(rewrite(api, path, written[::-1])) == written
    assert api.apply(path, core(data={"a": "1"}), view=record)["data"] == {"a": "1", "c": "1"}
    change = {"metadata": {"managedFields": [entry("other", "a", "c")]}, "data": {"c": "2"}}
    api.patch(path, change, view=record)
    api.post(
        api.config_maps, core(name="b", data={"a": "1"}, metadata={"managedFields": written}), view=record
    )


@on_both
def test_entries_that_are_absent_or_invalid_leave_the_stored_ones(api):
    path = f"{api.config_maps}/a"
    created = api.post(api.config_maps, core(data={"a": "1"}))
    assert api.put(path, core(data={"a": "1"})) == created
    assert rewrite(api, path, None) == created
    for wrong in ({"operation": "Other"}, {"apiVersion": ""}, {"fieldsType": "V2"}, {"fieldsV1": {"a": {}}}):
        assert rewrite(api, path, [entry("valid", "a"), entry("invalid", "a", **wrong)]) == created
    rewrite(api, path, [entry("other", "a", time="soon")], expect=422)
    api.apply(path, core(metadata={"managedFields": entries(created)}), expect=400)


@on_both
def test_cleared_entries_stay_away_until_the_next_apply(api):
    widgets = api.install(api.definition())
    for path, body in ((f"{api.config_maps}/a", core()), (f"{widgets}/a", api.widget("a"))):
        api.apply(path, {**body, "data": {"a": "1"}})
        rewrite(api, path, [])
        assert not entries(rewrite(api, path, [{}]))
        assert not entries(api.patch(path, {"data": {"b": "1"}}))
        applied = api.apply(path, {**body, "data": {"c": "1"}}, view=record)
        assert managers(applied) == ["test", "before-first-apply"]


@on_both
def test_an_entry_gets_a_new_time_only_when_its_manager_changes_a_value(api):
    path = api.path("secrets/a")
    api.apply(path, core("Secret", stringData={"a": "1"}))
    old = [{**each, "time": LONG_AGO} for each in entries(api.get(path))]
    stored = rewrite(api, path, [*old, entry("other", "a")])
    assert api.apply(path, core("Secret", stringData={"a": "1"})) == stored
    assert (
        "time" not in entries(api.apply(path, core("Secret", data={"a": "MQ=="}), "agrees", view=record))[0]
    )
    changed = api.patch(path, {"data": {"b": "MQ=="}}, fieldManager="other", view=record)
    assert [each.get("time") == LONG_AGO for each in entries(changed)] == [False, True, False]


@on_both
def test_a_reference_that_the_garbage_collector_removes_is_no_longer_owned(api):
    parent = api.config_map("parent")
    api.config_map("child", owner(parent), labels={"a": "1"})
    api.wait_for_collector(api.config_maps)
    api.send("DELETE", f"{api.config_maps}/parent", propagationPolicy="Orphan", content_type="")
    api.wait_until_gone(f"{api.config_maps}/parent")
    assert "f:ownerReferences" not in str(api.get(f"{api.config_maps}/child", view=record))


@pytest.mark.parametrize("seed", range(2))
def test_random_writes_by_several_managers_leave_the_same_entries(seed, request, fake_cluster):
    def scenario(api):
        rng = random.Random(seed)

        def some(**choices):
            return {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.6}

        def spec():
            ports = [{"name": name, **some(value="12")} for name in rng.sample("abc", 2)]
            limits = [some(a="12", b="12"), some(a="12", b="12"), None]
            return some(
                size=[1, 2], limits=limits, set=[rng.sample("abc", 2), []], ports=[ports], whole=limits
            )

        item = {
            "type": "object",
            "required": ["name"],
            "properties": {"name": {"type": "string"}, "value": {"type": "string"}},
        }
        by_name = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}
        more = {
            "ports": {"type": "array", "items": item, **by_name},
            "whole": {**STRINGS, "x-kubernetes-map-type": "atomic"},
        }
        schema = {"type": "object", "properties": {"spec": {**SPEC, "properties": SPEC["properties"] | more}}}
        typed = api.install(api.definition("widgets", {"schema": {"openAPIV3Schema": schema}}))
        free = api.install(api.definition("gadgets"))
        for path, body, content in (
            (f"{typed}/a", api.widget("a"), lambda: some(spec=[spec()])),
            (f"{free}/a", {**api.widget("a"), "kind": "Gadget"}, lambda: some(spec=[spec()])),
            (f"{api.config_maps}/a", core(), lambda: some(data=[some(a="12", b="12"), None])),
        ):
            options = {"expect": EITHER, "view": record}
            api.apply(path, with_metadata(body, labels={"a": "b"}), "first", **options)
            for _ in range(40):
                manager = rng.choice(["one", "two"])
                if rng.random() < 0.6:
                    api.apply(path, body | content(), manager, force="true", **options)
                else:
                    api.patch(path, content(), fieldManager=manager, **options)

    on_both(scenario)(request, fake_cluster)
