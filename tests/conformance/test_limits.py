"""The server's limits on what a controller generates, and the fields that it lets nobody change."""

from tests.conformance.harness import EITHER, MERGE, POD_SPEC, named, on_both, outline

NOW = "2024-01-02T03:04:05.000000Z"
CONDITION = {
    "type": "Ready",
    "status": "True",
    "reason": "Done",
    "message": "",
    "lastTransitionTime": "2024-01-02T03:04:05Z",
}
ODD_CONDITIONS = [
    *({"message": letter * size} for letter in "aé" for size in (16384, 16385, 32768, 32769)),
    *({"reason": reason} for reason in ("", "two words", "A:b,c_", "Done\n", "É", "A" * 1024, "A" * 1025)),
    *({"type": name} for name in ("", "a.io/Ready", "two words", "A" * 64)),
    {"status": "true"},
    {"observedGeneration": -1},
    {"lastTransitionTime": None},
]
# As controller-gen writes it for metav1.Condition.
CONDITION_SCHEMA = {
    "type": "object",
    "required": list(CONDITION),
    "properties": {
        "type": {"type": "string", "maxLength": 316},
        "status": {"type": "string", "enum": ["True", "False", "Unknown"]},
        "reason": {
            "type": "string",
            "minLength": 1,
            "maxLength": 1024,
            "pattern": "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$",
        },
        "message": {"type": "string", "maxLength": 32768},
        "observedGeneration": {"type": "integer", "format": "int64", "minimum": 0},
        "lastTransitionTime": {"type": "string", "format": "date-time"},
    },
}
TEMPLATE = {"metadata": {"labels": {"a": "b"}}, "spec": {**POD_SPEC, "restartPolicy": "Always"}}
WORKLOAD = {"selector": {"matchLabels": {"a": "b"}}, "template": TEMPLATE}
JOB = {"template": {"spec": POD_SPEC}}


def accepted(_):
    return "accepted"


@on_both
def test_conditions_of_a_built_in_kind_are_counted_in_bytes(api):
    for collection, spec in (
        (api.path("poddisruptionbudgets", "policy/v1"), {}),
        (api.path("services"), {"clusterIP": "None"}),
    ):
        api.post(collection, {**named("a"), "spec": spec}, view=accepted)
        for conditions in ([CONDITION] * 2, *([CONDITION | odd] for odd in ODD_CONDITIONS)):
            status = {"status": {"conditions": conditions}}
            api.patch(f"{collection}/a/status", status, expect=EITHER, view=accepted)


@on_both
def test_conditions_of_a_custom_object_are_counted_in_characters(api):
    schema = {"type": "object", "properties": {"conditions": {"type": "array", "items": CONDITION_SCHEMA}}}
    path = f"{api.install(api.definition('widgets', {'schema': {'openAPIV3Schema': schema}}))}/a"
    api.apply(path, api.widget("a"))
    times = (
        "today",
        "2024-01-02",
        "2024-01-02T03:04:05",
        "2024-13-02T03:04:05Z",
        NOW,
        "2024-01-02t03:04:05+01:00",
    )
    for odd in (*ODD_CONDITIONS, *({"lastTransitionTime": time} for time in times)):
        api.patch(path, {"conditions": [CONDITION | odd]}, expect=EITHER, view=accepted)


@on_both
def test_an_event_with_an_event_time_has_limits_in_bytes(api):
    about = {"kind": "Pod", "name": "a", "namespace": api.namespace}
    common = {**named("a"), "type": "Normal", "reason": "A", "action": "A", "reportingInstance": "a"}
    new = {**common, "regarding": about, "reportingController": "a.io/a", "eventTime": NOW}
    old = {**common, "involvedObject": about, "reportingComponent": "a.io/a"}
    for version, event, reporter, message in (
        ("events.k8s.io/v1", new, "reportingController", "note"),
        ("v1", {**old, "eventTime": NOW}, "reportingComponent", "message"),
        ("v1", old, "reportingComponent", "message"),
    ):
        for odd in (
            *({key: "é" * size} for key in ("reason", "action", "reportingInstance") for size in (64, 65)),
            *({message: "é" * size} for size in (512, 513)),
            *({reporter: name} for name in ("", "two words", "a" * 64)),
            *(named(name) for name in ("system:a.17", "a" * 253, "a" * 254)),
            *({"series": {"count": count, "lastObservedTime": NOW}} for count in (1, 2)),
            {"series": {"count": 2}},
            {"type": "Odd"},
        ):
            api.post(api.path("events", version), event | odd, dryRun="All", expect=EITHER, view=accepted)


@on_both
def test_each_kind_has_its_longest_name(api):
    for collection, body in (
        (api.config_maps, {}),
        (api.path("services"), {"spec": {"clusterIP": "None"}}),
        (api.path("jobs", "batch/v1"), {"spec": JOB}),
        (api.path("cronjobs", "batch/v1"), {"spec": {"schedule": "@daily", "jobTemplate": {"spec": JOB}}}),
        (api.path("statefulsets", "apps/v1"), {"spec": WORKLOAD}),
        (api.path("leases", "coordination.k8s.io/v1"), {}),
        (api.path("roles", "rbac.authorization.k8s.io/v1"), {}),
    ):
        for size in (47, 48, 52, 53, 63, 64, 253, 254):
            for metadata in ({"name": "a" * size}, {"generateName": "a" * (size - 1) + "-"}):
                answer = api.send("POST", collection, {**body, "metadata": metadata}, dryRun="All")
                api.note(f"{collection} {list(metadata)} {size}", answer.code)


@on_both
def test_annotations_and_whole_objects_are_counted_in_bytes(api):
    for size in (131071, 131072):
        body = named("a", annotations={"kk": "é" * size})
        api.post(api.config_maps, body, dryRun="All", expect=201 if size == 131071 else 422, view=outline)
    for key in ("A.io/B", "a" * 63, "a" * 64, f"{'a' * 253}/a", f"{'a' * 254}/a", "é", "\u212a"):
        for field in ("annotations", "labels"):
            api.post(api.config_maps, named("a", **{field: {key: ""}}), dryRun="All", expect=EITHER)
    path = f"{api.install(api.definition())}/a"
    api.apply(path, api.widget("a"))
    for size in (1_500_000, 1_600_000, 2_200_000, 3_200_000):
        api.patch(path, {"spec": "a" * size}, expect=EITHER, view=accepted)


def claim(size="1Gi", **spec):
    return {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}, **spec}


@on_both
def test_fields_that_are_fixed_at_creation_cannot_be_changed(api):
    def specs(*changes):
        return [{"spec": change} for change in changes]

    def claims(*args, **spec):
        return {"volumeClaimTemplates": [{**named("data"), "spec": claim(*args, **spec)}]}

    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "a"}
    other_labels = {"selector": {"matchLabels": {"c": "d"}}, "template": {"metadata": {"labels": {"c": "d"}}}}
    for collection, body, changes in (
        (
            api.path("statefulsets", "apps/v1"),
            {"spec": WORKLOAD | claims()},
            specs(
                claims("2Gi"),
                claims(volumeMode="Filesystem"),
                {"volumeClaimTemplates": None},
                {"serviceName": "b"},
                {"serviceName": ""},
                {"podManagementPolicy": "Parallel"},
                {"podManagementPolicy": "OrderedReady"},
                {"replicas": 2, "revisionHistoryLimit": 1, "minReadySeconds": 1},
                other_labels,
            ),
        ),
        (
            api.path("jobs", "batch/v1"),
            {"spec": JOB | {"completions": 1}},
            specs(
                {"completions": 2},
                {"completionMode": "Indexed"},
                {"completionMode": "NonIndexed"},
                {"parallelism": 2},
            ),
        ),
        (
            api.path("persistentvolumeclaims"),
            {"spec": claim()},
            specs(
                claim("2Gi"),
                {"accessModes": ["ReadWriteMany"]},
                {"volumeName": "a"},
                {"storageClassName": "a"},
            ),
        ),
        (api.path("resourcequotas"), {}, specs({"scopes": ["BestEffort"]})),
        (
            api.path("rolebindings", "rbac.authorization.k8s.io/v1"),
            {"roleRef": role},
            [{"roleRef": {"name": "b"}}],
        ),
        (
            "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
            {"roleRef": role},
            [{"roleRef": {"name": "b"}}],
        ),
        (
            api.path("controllerrevisions", "apps/v1"),
            {"data": {"a": 1}, "revision": 1},
            [{"data": {"a": 2}}],
        ),
        (
            api.path("endpointslices", "discovery.k8s.io/v1"),
            {"addressType": "IPv4"},
            [{"addressType": "IPv6"}],
        ),
        (
            "/apis/networking.k8s.io/v1/ingressclasses",
            {"spec": {"controller": "a.io/a"}},
            specs({"controller": "a.io/b"}),
        ),
        (
            "/apis/storage.k8s.io/v1/storageclasses",
            {"provisioner": "a.io/a"},
            [
                {"provisioner": "a.io/b"},
                {"parameters": {"a": "b"}},
                {"reclaimPolicy": "Retain"},
                {"reclaimPolicy": "Delete", "allowVolumeExpansion": True},
                {"volumeBindingMode": "WaitForFirstConsumer"},
            ],
        ),
    ):
        path = f"{collection}/{api.namespace}"
        api.post(collection, {**named(api.namespace), **body}, view=accepted)
        api.afterwards("DELETE", path)
        for change in changes:
            api.patch(path, change, dryRun="All", expect=EITHER, view=accepted)

    api.post(api.path("services"), {**named("a"), "spec": {"clusterIP": "None"}}, view=accepted)
    change = {"spec": {"clusterIP": "10.0.9.9", "ports": [{"port": 1}]}}
    assert api.send("PATCH", api.path("services/a"), change, content_type=MERGE).code == 422
