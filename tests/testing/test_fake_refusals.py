"""What the fake cannot imitate it refuses, and no refusal shows a Secret's data."""

import pytest

from tests.conformance.harness import APPLY, CRDS, JSON_PATCH, MERGE, POD_SPEC, Api, named


@pytest.fixture
def api(fake_cluster):
    with Api(fake_cluster, "refusals") as api:
        yield api


def assert_refused(answer, what):
    assert answer.code == 501
    assert what in answer["message"]
    assert "real_cluster" in answer["message"]


@pytest.mark.parametrize(
    ("method", "path", "options", "what"),
    [
        ("POST", "/api/v1/namespaces", {"content_type": "application/vnd.kubernetes.protobuf"}, "protobuf"),
        ("GET", "/api/v1/pods", {"accept": "application/json;as=Table;v=v1;g=meta.k8s.io"}, "Table"),
        ("GET", "/api/v1/namespaces/default/pods/a/log", {}, "pods/log"),
        ("GET", "/api/v1/namespaces/default/pods/a/resize", {}, "pods/resize"),
        ("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", {}, "selfsubjectaccessreviews"),
        ("GET", "/apis/autoscaling/v1", {}, "autoscaling/v1"),
        ("GET", "/api/v1/watch/pods", {}, "/watch/"),
        ("DELETE", "/api/v1/namespaces/default/pods", {"limit": 1}, "page by page"),
        ("GET", "/metrics", {}, "/metrics"),
    ],
)
def test_a_request_beyond_the_fake_points_to_the_real_cluster(api, method, path, options, what):
    assert_refused(api.send(method, path, **options), what)


def test_an_apply_that_contests_a_field_is_refused_and_changes_nothing(api):
    path = f"{api.config_maps}/a"
    created = api.post(api.config_maps, {**named("a"), "data": {"k": "theirs"}})
    body = {"apiVersion": "v1", "kind": "ConfigMap", **named("a"), "data": {"k": "mine"}}
    assert_refused(api.send("PATCH", path, body, content_type=APPLY, fieldManager="me"), "data.k")
    assert api.get(path) == created


def test_crds_that_need_a_webhook_or_clash_are_refused(api):
    crd = api.definition()
    crd["spec"]["conversion"] = {"strategy": "Webhook"}
    assert_refused(api.send("POST", CRDS, crd), "conversion webhooks")
    api.post(CRDS, api.definition())
    assert_refused(api.send("POST", CRDS, api.definition("gadgets", kind="Widget")), "clash")


def test_a_crd_with_cel_rules_is_accepted_with_a_warning(api):
    schema = {"type": "object", "x-kubernetes-validations": [{"rule": "true"}]}
    crd = api.definition("widgets", {"schema": {"openAPIV3Schema": schema}})
    assert "real_cluster" in api.send("POST", CRDS, crd).headers["Warning"]
    with pytest.warns(UserWarning, match="x-kubernetes-validations"):
        api.cluster.install_crd(crd)


def test_a_body_that_the_fake_trips_over_is_refused_and_it_goes_on_serving(api):
    crd = api.definition("widgets", {"schema": {"openAPIV3Schema": {"type": "object", "properties": [1]}}})
    assert_refused(api.send("POST", CRDS, crd), "right type")
    api.post(api.path("pods"), {**named("a"), "spec": POD_SPEC})


def test_no_failure_quotes_a_secret(api):
    secrets, value = api.path("secrets"), "swordfish!"
    api.post(secrets, {**named("a"), "stringData": {"k": value}, "immutable": True})
    applied = {"apiVersion": "v1", "kind": "Secret", **named("a"), "data": {"k": value}}
    for method, path, body, options in (
        ("POST", "", {**named("b"), "data": {"k": value}}, {}),
        ("POST", "", {**named("b"), "stringData": [value]}, {}),
        ("POST", "", f'{{"data": {value}'.encode(), {}),
        ("POST", "", f"data: [{value}".encode(), {"content_type": "application/yaml"}),
        ("PATCH", "/a", {"stringData": {"k": value * 2}}, {"content_type": MERGE}),
        ("PATCH", "/a", [{"op": "test", "path": "/data/k", "value": value}], {"content_type": JSON_PATCH}),
        ("PATCH", "/a", applied, {"content_type": APPLY, "fieldManager": "me"}),
    ):
        answer = api.send(method, secrets + path, body, **options)
        assert answer.code >= 400
        assert "swordfish" not in str(answer.body)
        assert "c3dvcmRmaXNo" not in str(answer.body)
