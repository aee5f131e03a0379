"""Fields that a built-in kind does not have: dropped with a warning, or refused, at any depth."""

import re

from tests.conformance.harness import (
    CRDS,
    MERGE,
    POD_SPEC,
    STRATEGIC,
    named,
    nobody,
    on_both,
    outline,
)

STRICT = {"fieldValidation": "Strict"}


def fields_named(answer):
    text = answer.body["message"] if answer.code >= 400 else " ".join(answer.headers.getlist("Warning"))
    return sorted(re.findall(r'unknown field \\?"([^"\\]+)', text))


@on_both
def test_unknown_fields_are_named_at_any_depth(api):
    container = {"name": "a", "image": "a", "Ports": [], "env": [{"name": "a", "value_from": {}}]}
    template = {"metadata": {"labels": {"a": "b"}, "lables": {}}, "spec": {"containers": [container]}}
    deployment = {"selector": {"matchLabels": {"a": "b"}}, "template": template, "replica": None}
    crd = api.definition()
    crd["spec"]["versions"][0]["schema"] = {
        "openAPIV3Schema": {"type": "object", "properties": {"a": {"type": "string", "tipe": "string"}}}
    }
    widgets = api.install(api.definition("gadgets"))
    odd_owner = named("a", ownerReferences=[nobody(odd=1)], odd=1)

    for path, body in (
        (api.path("deployments", "apps/v1"), {**named("a"), "spec": deployment, "status": {"odd": 1}}),
        (api.path("networkpolicies", "networking.k8s.io/v1"), {"spec": {"ingress": [{}, {"_from": []}]}}),
        (api.path("roles", "rbac.authorization.k8s.io/v1"), {"rules": [{"resource_names": ["a"]}]}),
        (api.path("leases", "coordination.k8s.io/v1"), {"spec": {"holder": "a"}}),
        (api.path("events", "events.k8s.io/v1"), {"message": "a", "regarding": {"odd": 1}}),
        (api.config_maps, odd_owner),
        (widgets, {"apiVersion": f"{api.group}/v1", "kind": "Gadget", **odd_owner}),
        (CRDS, crd),
    ):
        answer = api.send("POST", path, body, **STRICT)
        assert answer.code == 400 and fields_named(answer)
        api.note(path, fields_named(answer))


@on_both
def test_an_unknown_field_is_refused_by_each_strict_write_and_otherwise_dropped(api):
    policies = api.path("networkpolicies", "networking.k8s.io/v1")
    change = {"spec": {"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [{"_from": [{}]}]}}
    body = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", **named("a"), **change}

    answer = api.send("POST", policies, body)
    api.note("created", [answer["spec"], fields_named(answer)])
    assert answer["spec"]["ingress"] == [{}]
    api.put(f"{policies}/a", body, expect=400, **STRICT)
    for content_type in (MERGE, STRATEGIC):
        api.patch(f"{policies}/a", change, content_type, expect=422, **STRICT)
    api.apply(f"{policies}/a", body, expect=500)


@on_both
def test_the_keys_of_maps_and_of_free_json_are_not_fields(api):
    container = {**POD_SPEC["containers"][0], "resources": {"limits": {"example.com/odd": "1"}}}
    spec = {"containers": [container], "nodeSelector": {"odd": "1"}}
    api.post(api.path("pods"), {**named("a", labels={"odd": "1"}), "spec": spec}, view=outline, **STRICT)
    revision = {**named("a"), "revision": 1, "data": {"odd": {"odd": 1}}}
    api.post(api.path("controllerrevisions", "apps/v1"), revision, **STRICT)
