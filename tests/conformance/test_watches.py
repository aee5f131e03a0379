from tests.conformance.harness import METADATA, named, on_both, version_of
from tests.support.waiting import eventually


@on_both
def test_a_watch_resumes_after_the_version_that_it_names(api):
    api.config_map("before")
    since = version_of(api.config_map("a"))
    api.patch(f"{api.config_maps}/a", {"data": {"k": "1"}})
    api.delete(f"{api.config_maps}/a")
    watch = api.watch(api.config_maps, since)
    api.config_map("b")
    watch.expect("MODIFIED a", "DELETED a", "ADDED b")
    versions = [int(version_of(obj)) for obj in watch.events]
    assert versions == sorted(set(versions))


@on_both
def test_a_watch_without_a_version_starts_with_what_exists(api):
    api.config_map("a")
    patched = api.patch(f"{api.config_maps}/a", {"data": {"k": "1"}})
    api.get(api.config_maps, resourceVersion=version_of(patched))  # waits for the watch cache
    watch = api.watch(api.config_maps, "")
    watch.expect("ADDED a")
    watch.expect_nothing_more()


@on_both
def test_entering_a_selector_is_an_add_and_leaving_it_a_delete_with_the_old_state(api):
    path, watch = f"{api.config_maps}/a", api.watch(api.config_maps, labelSelector="in=yes")
    api.config_map("a")
    api.patch(path, {"metadata": {"labels": {"in": "yes"}}})
    api.patch(path, {"data": {"k": "1"}})
    left = api.patch(path, {"metadata": {"labels": {"in": "no"}}, "data": {"k": "2"}})
    api.delete(path)
    api.config_map("b", labels={"in": "yes"})
    deleted = watch.expect("ADDED a", "MODIFIED a", "DELETED a")
    assert (deleted["data"], version_of(deleted)) == ({"k": "1"}, version_of(left))
    watch.expect("ADDED b")


@on_both
def test_a_watch_can_follow_one_name_and_carry_metadata_only(api):
    watch = api.watch(api.config_maps, fieldSelector="metadata.name=b", accept=METADATA)
    for name in "ab":
        api.post(api.config_maps, {**named(name), "data": {"k": "1"}})
    assert watch.expect("ADDED b")["kind"] == "PartialObjectMetadata"


@on_both
def test_a_watch_gets_a_bookmark_for_what_it_did_not_see_and_ends_at_its_timeout(api):
    unasked = api.watch(api.config_maps, labelSelector="never", timeoutSeconds=1)

    def bookmark_after_a_write():
        # One comes only if the write is in before the last two seconds, and none is ever promised.
        watch = api.watch(
            api.config_maps, labelSelector="never", timeoutSeconds=3, allowWatchBookmarks="true"
        )
        unseen = api.send("POST", api.config_maps, {"metadata": {"generateName": "unseen-"}})
        event = watch.read()
        return event and int(version_of(event["object"])) >= int(version_of(unseen)) and event

    bookmark = eventually(bookmark_after_a_write, timeout=60)
    api.note("bookmark", {**bookmark, "object": {**bookmark["object"], "metadata": None}})
    assert bookmark["type"] == "BOOKMARK"
    unasked.expect_end()
