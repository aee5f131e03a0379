"""The controls that only the fake has. tests/conformance holds the rest of it to the real server."""

import dataclasses

import pytest
from urllib3.exceptions import ProtocolError

from informer._model.errors import ApiError
from informer._model.object import Object
from informer.testing._fake import reads, storage
from tests.conformance.harness import CRDS, HOLD, Api, named, names, owner, version_of


@pytest.fixture
def api(fake_cluster):
    with Api(fake_cluster, "controls") as api:
        yield api


def test_a_whole_cascade_is_over_when_settle_returns(api):
    last = api.config_map("link-0")
    for index in range(1, 1200):  # deeper than Python's recursion limit
        last = api.config_map(f"link-{index}", owner(last, blockOwnerDeletion=True))
    api.delete(f"{api.config_maps}/link-0", {"propagationPolicy": "Foreground"})
    api.cluster.settle()
    assert names(api.get(api.config_maps)) == []


def test_drop_watches_cuts_the_stream_after_the_writes_that_came_before(api):
    stream = api.watch(api.config_maps)
    api.config_map("before")
    api.cluster.drop_watches()
    api.config_map("after")
    since = version_of(stream.expect("ADDED before"))
    with pytest.raises(ProtocolError):
        stream.read()
    api.watch(api.config_maps, since).expect("ADDED after")


def test_expire_history_expires_even_the_newest_version_but_spares_open_watches(api):
    open_watch = api.watch(api.config_maps)
    newest = version_of(api.config_map("a"))
    api.cluster.expire_history()

    expired = api.watch(api.config_maps, newest)
    status = expired.expect("ERROR")
    assert (status["code"], status["reason"]) == (410, "Expired")
    expired.expect_end()
    after_a_list = api.watch(api.config_maps)
    api.config_map("b")
    after_a_list.expect("ADDED b")
    open_watch.expect("ADDED a", "ADDED b")


def test_an_expired_continue_token_gets_410_with_a_token_that_goes_on(api):
    for name in "abc":
        api.config_map(name)
    first = api.get(api.config_maps, limit=1)
    api.cluster.expire_history()
    expired = api.get(api.config_maps, expect=410, **{"continue": first["metadata"]["continue"]})
    assert names(api.get(api.config_maps, **{"continue": expired["metadata"]["continue"]})) == ["b", "c"]
    api.get(api.config_maps, resourceVersion=version_of(first), resourceVersionMatch="Exact", expect=410)
    api.get(api.config_maps, resourceVersion=version_of(first), resourceVersionMatch="NotOlderThan")


def test_history_is_bounded(api, monkeypatch):
    monkeypatch.setattr(storage, "HISTORY", 2)
    versions = [version_of(api.config_map(name)) for name in "abcd"]
    assert api.watch(api.config_maps, versions[0]).expect("ERROR")["code"] == 410
    api.watch(api.config_maps, versions[1]).expect("ADDED c", "ADDED d")


def test_a_watch_that_falls_far_behind_ends_cleanly_and_can_resume(api, monkeypatch):
    monkeypatch.setattr(reads, "_MAX_BACKLOG", 2)
    for name in "abc":
        api.config_map(name)
    stream = api.watch(api.config_maps)
    api.delete(api.config_maps)
    since = version_of(stream.expect("DELETED a", "DELETED b"))
    stream.expect_end()
    api.watch(api.config_maps, since).expect("DELETED c")


def test_a_watch_from_a_version_still_to_come_is_silent_until_then(api):
    stream = api.watch(api.config_maps, int(version_of(api.get(api.config_maps))) + 1)
    api.config_map("missed")
    api.config_map("seen")
    stream.expect("ADDED seen")


def test_a_streaming_list_ends_its_initial_events_with_a_bookmark(api):
    api.config_map("a")
    options = {
        "sendInitialEvents": "true",
        "resourceVersionMatch": "NotOlderThan",
        "allowWatchBookmarks": "true",
    }
    stream = api.watch(api.config_maps, "", **options)
    assert stream.expect("ADDED a", "BOOKMARK")["metadata"]["annotations"] == {
        "k8s.io/initial-events-end": "true"
    }
    stream.expect_nothing_more()


def test_fail_next_fails_only_matching_requests_and_does_not_carry_them_out(api):
    api.cluster.fail_next(429, times=2, method="post", resource="configmaps", retry_after=3)
    api.get(api.config_maps)
    api.post(api.path("secrets"), named("a"))
    for _ in range(2):
        answer = api.send("POST", api.config_maps, named("a"))
        assert (answer.code, answer["reason"], answer.headers["Retry-After"]) == (429, "TooManyRequests", "3")
    api.post(api.config_maps, named("a"), expect=201)


def test_fail_next_tells_watches_from_lists_and_uses_the_oldest_order_first(api):
    api.cluster.fail_next(410, watch=True, reason="Gone")
    api.cluster.fail_next(500, watch=False)
    api.cluster.fail_next(503)
    assert [api.send("GET", path).code for path in (api.config_maps, "/apis", "/apis")] == [500, 503, 200]
    assert api.get(api.config_maps, watch="1", expect=410)["reason"] == "Gone"


@pytest.mark.parametrize(
    "wrong",
    [{"status": 200}, {"times": 0}, {"method": "list"}, {"resource": "jobs.batch"}, {"retry_after": 0.5}],
)
def test_fail_next_refuses_an_order_that_could_never_be_met(fake_cluster, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        fake_cluster.fail_next(**{"status": 500, **wrong})


def test_the_log_has_each_request_and_no_body(api):
    secrets, log = api.path("secrets"), api.cluster.requests
    log.clear()
    api.post(secrets, {**named("a"), "stringData": {"password": "swordfish"}})
    api.get(f"{secrets}/b", expect=404)
    api.watch(secrets, "1")
    api.delete(secrets)
    api.get("/version")
    assert [(record.method, record.verb, record.resource, record.status) for record in log] == [
        ("POST", "create", "secrets", 201),
        ("GET", "get", "secrets", 404),
        ("GET", "watch", "secrets", 200),
        ("DELETE", "deletecollection", "secrets", 200),
        ("GET", "get", None, 200),
    ]
    assert (log[2].path, log[2].query) == (secrets, {"watch": "true", "resourceVersion": "1"})
    assert "swordfish" not in repr(log)
    with pytest.raises(dataclasses.FrozenInstanceError):
        log[0].status = 0


@pytest.mark.parametrize("form", ["dict", "Object", "model"])
def test_install_crd_serves_the_kind_at_once_with_no_request(api, form):
    crd = api.definition()
    crd = {
        "dict": lambda: crd,
        "Object": lambda: Object.from_dict(crd),
        "model": lambda: Object.from_dict(crd).to_model(),
    }[form]()
    api.cluster.requests.clear()
    api.cluster.install_crd(crd)
    assert api.cluster.requests == []
    api.post(api.path("widgets", f"{api.group}/v1"), api.widget("a", spec={"size": 1}))
    assert api.get(api.path("widgets/a", f"{api.group}/v1"))["spec"] == {"size": 1}


def test_install_crd_replaces_a_definition_and_keeps_its_objects(api):
    api.cluster.install_crd(api.definition())
    api.post(api.path("widgets", f"{api.group}/v1"), api.widget("a", **named("a", finalizers=[HOLD])))
    api.cluster.install_crd(api.definition("widgets", {"name": "v2"}, {"name": "v1"}))
    assert names(api.get(api.path("widgets", f"{api.group}/v2"))) == ["a"]
    api.delete(f"{CRDS}/widgets.{api.group}")
    with pytest.raises(ApiError, match="still being deleted"):
        api.cluster.install_crd(api.definition())


def test_install_crd_says_what_is_wrong_with_a_manifest(api):
    with pytest.raises(ApiError, match=r"spec\.scope") as raised:
        api.cluster.install_crd(api.definition(scope="Everywhere"))
    assert raised.value.status == 422
    with pytest.raises(TypeError, match="not list"):
        api.cluster.install_crd([api.definition()])


def test_objects_of_a_new_crd_are_owners_at_once_and_take_their_dependents_when_it_goes(api):
    api.cluster.install_crd(api.definition())
    api.config_map("a", owner(api.post(api.path("widgets", f"{api.group}/v1"), api.widget("w"))))
    assert names(api.get(api.config_maps)) == ["a"]
    api.delete(f"{CRDS}/widgets.{api.group}")
    assert names(api.get(api.config_maps)) == []


def test_a_dependent_of_an_unknown_kind_is_collected_once_that_kind_is_served(api):
    api.config_map("a", {"apiVersion": f"{api.group}/v1", "kind": "Widget", "name": "w", "uid": "gone"})
    assert names(api.get(api.config_maps)) == ["a"]
    api.cluster.install_crd(api.definition())
    assert names(api.get(api.config_maps)) == []
