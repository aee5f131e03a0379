from tests.conformance.harness import METADATA, METADATA_LIST, POD_SPEC, named, names, on_both, version_of


@on_both
def test_all_pages_of_a_list_show_the_moment_of_the_first(api):
    for name in "ebdac":
        api.config_map(name)
    first = api.get(api.config_maps, limit=2)
    api.delete(f"{api.config_maps}/c")
    api.patch(f"{api.config_maps}/d", {"data": {"k": "1"}})
    api.config_map("cc")
    second = api.get(api.config_maps, limit=2, **{"continue": first["metadata"]["continue"]})
    third = api.get(api.config_maps, limit=2, **{"continue": second["metadata"]["continue"]})
    assert [names(page) for page in (first, second, third)] == [["a", "b"], ["c", "d"], ["e"]]
    assert version_of(first) == version_of(second) == version_of(third)
    exact = api.get(api.config_maps, resourceVersion=version_of(first), resourceVersionMatch="Exact")
    assert names(exact) == list("abcde")
    assert "continue" not in api.get(api.config_maps, limit=5)["metadata"]
    assert "continue" not in api.get(api.config_maps, limit=1, fieldSelector="metadata.name=a")["metadata"]


@on_both
def test_a_list_that_is_not_older_than_a_write_shows_it(api):
    api.config_map("a")
    since = version_of(api.config_map("b"))
    assert names(api.get(api.config_maps, resourceVersion=since, resourceVersionMatch="NotOlderThan")) == [
        "a",
        "b",
    ]
    api.get(api.config_maps, resourceVersion=since, resourceVersionMatch="NotOlderThan", limit=1)
    api.get(api.config_maps, resourceVersion=since)
    assert names(api.get(api.config_maps, resourceVersion="0", limit=1)) == ["a", "b"]


@on_both
def test_a_list_from_a_version_still_to_come_times_out(api):
    # Events have no watch cache, which would wait three seconds for that version.
    answer = api.send("GET", api.path("events"), resourceVersion=10**12, resourceVersionMatch="NotOlderThan")
    assert (answer.code, answer["details"]["causes"][0]["reason"]) == (504, "ResourceVersionTooLarge")
    api.note("status", [answer["reason"], answer["details"]["causes"]])


@on_both
def test_label_selectors_pick_objects_on_every_page(api):
    for name, labels in {
        "a": {"tier": "web"},
        "b": {"tier": "db", "size": "3"},
        "c": {},
        "d": {"tier": ""},
    }.items():
        api.config_map(name, labels=labels)
    for selector, expected in {
        "tier=web": "a",
        "tier!=web": "bcd",
        "tier in (web,db),size": "b",
        "tier notin (db)": "acd",
        "!tier": "c",
        "tier=": "d",
        "size>2": "b",
        "tier=none": "",
    }.items():
        assert names(api.get(api.config_maps, labelSelector=selector)) == list(expected)
    page = api.get(api.config_maps, labelSelector="tier=web", limit=1)
    last = api.get(
        api.config_maps, labelSelector="tier=web", limit=1, **{"continue": page["metadata"]["continue"]}
    )
    assert (names(page), names(last)) == (["a"], [])


@on_both
def test_field_selectors_pick_objects_by_the_fields_that_their_kind_offers(api):
    pods = api.path("pods")
    for name, node in (("a", "one"), ("b", "two"), ("c", "")):
        assert api.send("POST", pods, {**named(name), "spec": {**POD_SPEC, "nodeName": node}}).code == 201
    assert (
        api.send(
            "PUT", f"{pods}/b/status", {**named("b"), "spec": POD_SPEC, "status": {"phase": "Running"}}
        ).code
        == 200
    )
    for selector, expected in {
        "metadata.name=a": "a",
        "spec.nodeName=": "c",
        "spec.nodeName!=one,status.phase==Pending": "c",
        "status.phase=Running": "b",
        "spec.hostNetwork=false": "abc",
    }.items():
        assert names(api.get(pods, fieldSelector=selector, view=names)) == list(expected)
    everywhere = api.get("/api/v1/pods", fieldSelector=f"metadata.namespace={api.namespace}", view=names)
    assert names(everywhere) == list("abc")
    api.get(api.config_maps, fieldSelector="spec.nodeName=one", expect=400)


@on_both
def test_a_list_can_hold_metadata_only(api):
    api.get(api.config_maps, accept=METADATA_LIST)
    for name in "ab":
        api.post(api.config_maps, {**named(name), "data": {"k": "1"}})
    (item,) = api.get(api.config_maps, accept=METADATA_LIST, limit=1)["items"]
    assert (item["kind"], "data" in item) == ("PartialObjectMetadata", False)
    api.get(api.config_maps, accept=METADATA, expect=406)


@on_both
def test_bad_list_options_are_refused(api):
    for code, query in (
        (400, {"labelSelector": "a in b"}),
        (400, {"labelSelector": "a in b", "watch": "1"}),
        (400, {"fieldSelector": "metadata.name"}),
        (400, {"limit": "many"}),
        (400, {"continue": "made-up"}),
        (422, {"resourceVersionMatch": "NotOlderThan"}),
        (422, {"resourceVersionMatch": "Newest", "resourceVersion": "1"}),
        (422, {"resourceVersionMatch": "Exact", "resourceVersion": "0"}),
        (422, {"resourceVersionMatch": "NotOlderThan", "resourceVersion": "1", "watch": "1"}),
    ):
        api.get(api.config_maps, expect=code, **query)
    for query in ({}, {"watch": "1"}):
        api.note("no number", api.send("GET", api.config_maps, resourceVersion="latest", **query).body)
