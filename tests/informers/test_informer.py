import asyncio
import threading

import kubernetes.client as official
import pytest

from informer import InformerFactory, SyncError, UnknownResource, Unreachable
from tests.support.objects import Gate, Recorder, config_map, new_namespace
from tests.support.waiting import eventually


def test_equal_arguments_however_spelled_share_one_watch(fake_cluster, factory):
    spellings = [
        ("configmaps", "default", "a=1,b in (2)"),
        ("CM", ["default", "default"], {"b": "2", "a": "1"}),
        (official.V1ConfigMap, ("default",), "b==2, a = 1"),
        ("ConfigMap.v1.", "default", {"matchLabels": {"a": "1", "b": "2"}}),
    ]

    informers = [
        factory.informer(kind, namespace=ns, label_selector=labels) for kind, ns, labels in spellings
    ]

    assert all(informer is informers[0] for informer in informers)
    eventually(lambda: any(request.verb == "watch" for request in fake_cluster.requests))
    assert [request.verb for request in fake_cluster.requests if request.resource] == ["list", "watch"]
    assert factory.informer("configmaps", namespace="default") is not informers[0]


def test_an_informer_stops_with_its_last_hold_and_then_refuses_reads(factory):
    informer = factory.informer("configmaps")
    factory.informer("cm")
    stream = informer.deltas()

    factory.remove(informer)
    assert informer.list() == []
    factory.remove(informer)

    assert informer.status.state == "stopped"
    assert list(stream) == []
    for use in (informer.list, informer.wait_for_sync, lambda: informer.add_handler(print)):
        with pytest.raises(SyncError, match="stopped"):
            use()
    assert factory.informer("configmaps") is not informer


def test_reads_find_objects_by_key_name_namespace_and_label(client, factory):
    other = new_namespace(client)
    a, b = client.create(config_map("a", labels={"app": "x"})), client.create(config_map("a", other))
    everywhere = factory.informer("configmaps")

    assert everywhere.get("default/a") == everywhere.get("a", "default") == a
    assert everywhere.get("default/nope") is None
    assert len(everywhere) == 2 and set(everywhere) == {a, b}
    assert "default/a" in everywhere and b in everywhere
    assert everywhere.list(other) == [b]
    assert everywhere.list(label_selector="app") == [a]
    with pytest.raises(ValueError, match="several namespaces"):
        everywhere.get("a")
    assert factory.informer("configmaps", namespace=other).get("a") == b
    assert factory.informer("namespaces").get(other).namespace is None


def test_selectors_metadata_only_and_transform_decide_what_is_cached(cluster):
    client = cluster.client
    ns = new_namespace(client)
    a = client.create(config_map("a", ns, labels={"app": "x"}))
    client.create(config_map("b", ns))
    with InformerFactory(client) as factory:
        by_label = factory.informer("cm", namespace=ns, label_selector="app=x", metadata_only=True)
        by_field = factory.informer(
            "cm",
            namespace=ns,
            field_selector={"metadata.name": "a"},
            transform=lambda d: {"n": d["data"]["n"]},
        )
        by_label.add_handler(recorder := Recorder())
        factory.wait_for_sync()
        assert [(obj.name, obj.kind, obj.api_version) for obj in by_label] == [("a", "ConfigMap", "v1")]

        changed = client.patch(a, {"data": {"n": "1"}})
        by_label.wait_for_write(changed)
        assert (by_label.get("a").kind, by_label.get("a").partial) == ("ConfigMap", True)
        left = client.patch(a, {"metadata": {"labels": None}})
        by_label.wait_for_write(left)
        by_field.wait_for_write(left)

        assert by_label.list() == []
        assert [obj["n"] for obj in by_field] == ["1"]
        assert [kind for kind, _, _ in recorder.wait_for(3)] == ["ADDED", "MODIFIED", "DELETED"]


def test_an_unsynced_cache_never_passes_for_an_empty_one(fake_cluster):
    fake_cluster.fail_next(503, times=1000, resource="configmaps")
    with InformerFactory(fake_cluster.client, sync_timeout=0.05) as factory:
        informer = factory.informer("configmaps")
        eventually(lambda: informer.status.last_error)

        async def on_a_loop():
            return informer.list()

        for read in (
            informer.list,
            lambda: len(informer),
            lambda: informer.get("a/b"),
            factory.wait_for_sync,
        ):
            with pytest.raises(SyncError, match=r"configmaps did not sync within 0\.05 s: .*503"):
                read()
        with pytest.raises(SyncError, match="would block the event loop"):
            asyncio.run(on_a_loop())


def test_a_transform_that_reads_its_own_unsynced_informer_gets_an_error_not_a_deadlock(
    client, factory, caplog
):
    client.create(config_map("a"))
    gate = Gate()

    def transform(body):
        gate()
        return {"others": len(informer)}

    informer = factory.informer("configmaps", transform=transform)
    gate.open()

    assert informer.get("default/a").partial
    assert "holds up an informer's own thread" in caplog.text


@pytest.mark.parametrize(
    ("value", "values"),
    [
        (None, set()),
        ("ab", {"ab"}),
        (0, {0}),
        (("a", "b"), {("a", "b")}),
        (["a", "b", "a", None], {"a", "b"}),
        ({"a", "b"}, {"a", "b"}),
        ({"a": 1}, {"a"}),
        ({"a": 1}.values(), {1}),
        (iter("ab"), {"a", "b"}),
    ],
)
def test_an_index_function_gives_no_value_one_or_several(client, config_maps, value, values):
    config_maps.wait_for_write(obj := client.create(config_map("a")))

    config_maps.add_index("i", lambda obj: value)

    assert set(config_maps.index_values("i")) == values
    assert all(config_maps.by_index("i", each) == [obj] for each in values)


def test_an_index_name_has_one_definition(config_maps):
    config_maps.add_index("n", "data.n")
    config_maps.add_index("n", ("data", "n"))

    with pytest.raises(ValueError, match="another definition"):
        config_maps.add_index("n", "data.m")
    with pytest.raises(ValueError, match=r"no index 'm', only \['n'\]"):
        config_maps.by_index("m", "0")


def test_a_deleted_object_leaves_every_index_with_no_call_and_no_empty_bucket(client, config_maps):
    calls = []
    config_maps.add_index("name", lambda obj: calls.append(obj.name) or [obj.name, "all"])

    for number in range(200):
        obj = client.create(config_map(f"c{number}"))
        config_maps.wait_for_write(obj)
        client.delete(obj)
    config_maps.wait_for_delete(obj)

    assert len(calls) == 200
    assert config_maps.index_values("name") == []
    index = config_maps._cache.store._indexes["name"]
    eventually(lambda: not index.buckets and not index._buckets_of)


def test_a_failing_index_function_is_logged_and_leaves_the_objects_entry_as_it_was(
    client, config_maps, caplog
):
    config_maps.add_index("n", lambda obj: 1 / int(obj["data"]["n"]))
    config_maps.add_index("unhashable", lambda obj: [[]])
    good = client.create(config_map("good", data={"n": "1"}))
    bad = client.create(config_map("bad", data={"n": "1"}))

    config_maps.wait_for_write(bad := client.patch(bad, {"data": {"n": "0"}}))

    assert sorted(config_maps.by_index("n", 1.0)) == [bad, good]
    assert "bad" in config_maps
    assert "index=n kind=ConfigMap key=default/bad" in caplog.text


def test_a_stuck_index_function_holds_up_no_reader(client, config_maps):
    config_maps.wait_for_write(first := client.create(config_map("first")))
    gate = Gate()
    config_maps.add_index("i", lambda obj: obj.name == "first" or gate())
    client.create(config_map("second"))
    gate.wait_until_reached()

    assert config_maps.list() == config_maps.by_index("i", True) == [first]
    config_maps.add_handler(Recorder()).wait_for_sync()
    gate.open()


def test_by_index_has_an_object_once_while_it_is_updated(client, config_maps):
    config_maps.add_index("name", "metadata.name")
    config_maps.wait_for_write(obj := client.create(config_map("a")))
    writer = threading.Thread(target=lambda: [client.patch(obj, {"data": {"n": str(n)}}) for n in range(30)])

    writer.start()
    sizes = {len(config_maps.by_index("name", "a"))}
    while writer.is_alive():
        sizes.add(len(config_maps.by_index("name", "a")))

    assert sizes == {1}


def test_waits_do_not_end_before_the_cache_shows_the_write(real_cluster, proxy, namespace):
    client = real_cluster.client
    held = client.delete(client.create(config_map("held", namespace, finalizers=["example.com/f"])))
    with InformerFactory(proxy.client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.wait_for_sync()
        informer.wait_for_write(client.patch(held, {}), timeout=0)
        informer.wait_for_write(client.create(config_map("elsewhere", new_namespace(client))), timeout=0)
        proxy.hold_watches()
        released = client.patch(held, {"metadata": {"finalizers": None}})
        brief = client.create(config_map("brief", namespace))
        client.delete(brief)
        created = client.create(config_map("new", namespace))
        waits = [
            lambda timeout: informer.wait_for_write(released, timeout),
            lambda timeout: informer.wait_for_delete(brief, timeout),
            lambda timeout: informer.wait_for_write(created.to_dict(), timeout),
            lambda timeout: informer.wait_for_write(created.to_model(), timeout),
            lambda timeout: informer.wait_until("new", lambda obj: obj is not None, timeout),
        ]

        for wait in waits:
            with pytest.raises(SyncError):
                wait(0)
        proxy.heal()

        assert [wait(20) for wait in waits][-1] == created
        assert informer.list() == [created]


def test_wait_for_delete_is_not_held_up_by_a_successor(client, config_maps):
    first = client.create(config_map("a"))
    client.delete(first)
    config_maps.wait_for_write(successor := client.create(config_map("a")))

    config_maps.wait_for_delete(first, timeout=0)
    with pytest.raises(SyncError):
        config_maps.wait_for_delete(successor, timeout=0)


def test_a_stop_ends_a_wait_that_has_no_timeout(factory, config_maps):
    def stop_once_asked(obj):
        threading.Thread(target=factory.stop).start()

    with pytest.raises(SyncError, match="stopped"):
        config_maps.wait_until("a", stop_once_asked, timeout=None)


@pytest.mark.parametrize(
    ("resource", "options", "error"),
    [
        ("cm", {"namespace": []}, ValueError),
        ("cm", {"namespace": ""}, ValueError),
        ("cm", {"label_selector": {}}, ValueError),
        ("cm", {"field_selector": "nonsense"}, ValueError),
        ("cm", {"transform": "spec"}, TypeError),
        ("nodes", {"namespace": "default"}, ValueError),
        ("nonesuch", {}, UnknownResource),
        (None, {}, TypeError),
    ],
)
def test_a_bad_argument_raises_at_the_call(factory, resource, options, error):
    with pytest.raises(error):
        factory.informer(resource, **options)


def test_discovery_is_tried_a_few_times_and_then_raises(proxy):
    with InformerFactory(proxy.client) as factory:
        proxy.refuse()
        with pytest.raises(Unreachable):
            factory.informer("configmaps")
        proxy.heal()
        proxy.fail_next(503, times=2)
        factory.informer("namespaces").wait_for_sync()
