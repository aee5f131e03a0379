"""Faults on the wire, put between the informer and a real API server."""

import logging

import pytest

from informer import Client, InformerFactory, SyncError
from informer._client import list_watch
from informer._runtime.retry import Backoff
from tests.support.control_plane import restore_etcd, snapshot_etcd
from tests.support.objects import Recorder, Widgets, config_map, grant
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def is_watch(request):
    return request.is_watch


def watches(proxy):
    return list(filter(is_watch, proxy.requests))


def lists(proxy):
    """Those that fill the cache, as against the check of one object after a break."""
    return [each for each in proxy.requests if each.query.get("limit") not in (None, "1")]


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


@pytest.fixture
def watching(proxy, client, namespace):
    """Starts an informer behind the proxy, whose watch has delivered the object `first`."""
    factories = []

    def start(**options):
        factories.append(InformerFactory(proxy.client, **options))
        informer = factories[-1].informer("configmaps", namespace=namespace)
        informer.add_handler(recorder := Recorder()).wait_for_sync()
        client.create(config_map("first", namespace))
        eventually(lambda: ("ADDED", "first", "watch") in recorder.story)
        recorder.deltas.clear()
        return informer, recorder

    yield start
    for factory in factories:
        factory.stop()


def test_a_page_may_outgrow_its_buffer_and_overwrites_no_object(client, namespace, monkeypatch):
    monkeypatch.setattr(list_watch, "WINDOW_BYTES", 1)
    created = [client.create(config_map(f"c{n}", namespace, data={"n": str(n) * 900_000})) for n in range(4)]

    with InformerFactory(client, page_size=3) as factory:
        assert factory.informer("configmaps", namespace=namespace).list() == created


def test_a_list_is_paged_and_consistent(proxy, client, namespace):
    created = [client.create(config_map(f"c{number}", namespace)) for number in range(5)]
    with InformerFactory(proxy.client, page_size=2) as factory:
        assert factory.informer("configmaps", namespace=namespace).list() == created

    assert [each.query["limit"] for each in lists(proxy)] == ["2"] * 3
    assert not any("resourceVersion" in each.query for each in lists(proxy))


@pytest.mark.parametrize("fault", ["cut", "cut_in_event", "junk", "html", "refused"])
def test_a_broken_watch_resumes_with_no_list_and_no_loss(watching, proxy, client, namespace, fault):
    informer, recorder = watching()
    if fault == "cut_in_event":
        proxy.cut_next(40, is_watch)
    elif fault == "junk":
        proxy.junk_next(is_watch)
    elif fault == "html":
        proxy.fail_next(502, match=is_watch, body="<html>Bad Gateway</html>")
    proxy.refuse() if fault == "refused" else proxy.cut()
    client.delete(client.create(config_map("a", namespace)))
    if fault == "refused":
        eventually(lambda: informer.status.state == "retrying")
        assert [obj.name for obj in informer] == ["first"]
        proxy.heal()

    assert recorder.wait_for(2) == [("ADDED", "a", "watch"), ("DELETED", "a", "watch")]
    assert len(lists(proxy)) == 1
    assert (informer.status.state, informer.status.last_error) == ("watching", None)


def test_a_silent_connection_is_replaced(watching, proxy, client, namespace):
    _, recorder = watching(watch_timeout=2)
    proxy.silence_watches()

    client.create(config_map("a", namespace))

    assert recorder.wait_for(1) == [("ADDED", "a", "watch")]
    assert len(lists(proxy)) == 1


def test_each_change_of_a_custom_object_arrives_once_across_watch_timeouts(proxy, client, namespace):
    widgets = Widgets().install(client)
    with InformerFactory(proxy.client, watch_timeout=1) as factory:
        factory.informer(widgets.name).add_handler(recorder := Recorder()).wait_for_sync()
        obj = client.create(widgets.body("a", namespace))
        for size in (2, 3):
            client.patch(obj, {"spec": {"size": size}})
        enough = len(watches(proxy)) + 3
        eventually(lambda: len(watches(proxy)) >= enough)
        client.delete(obj)

        assert [kind for kind, _, _ in recorder.wait_for(4)] == ["ADDED", "MODIFIED", "MODIFIED", "DELETED"]


def test_a_bookmark_moves_the_watch_on_and_reaches_no_handler(watching, proxy, client, namespace):
    informer, recorder = watching()
    version = client.create(config_map(f"elsewhere-{namespace}")).resource_version
    bookmark = {"type": "BOOKMARK", "object": {"kind": "ConfigMap", "metadata": {"resourceVersion": version}}}
    proxy.fail_next(200, match=is_watch, body=bookmark)

    proxy.cut()

    eventually(lambda: len(watches(proxy)) >= 3)
    assert watches(proxy)[2].query["resourceVersion"] == version
    assert recorder.deltas == [] and len(informer) == 1


@pytest.mark.parametrize("as_event", [True, False])
@pytest.mark.parametrize(
    "status",
    [
        {"kind": "Status", "code": 410, "reason": "Expired"},
        {"kind": "Status", "code": 504, "details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}},
    ],
    ids=["expired", "too large"],
)
def test_a_version_that_the_server_lacks_is_never_tried_again(
    watching, proxy, client, namespace, status, as_event
):
    _, recorder = watching()
    proxy.silence_watches()
    client.create(config_map("a", namespace))
    code, body = (200, {"type": "ERROR", "object": status}) if as_event else (status["code"], status)
    proxy.fail_next(code, match=is_watch, body=body)

    proxy.cut()

    assert recorder.wait_for(1) == [("ADDED", "a", "relist")]
    eventually(lambda: len(watches(proxy)) >= 3)
    assert int(watches(proxy)[2].query["resourceVersion"]) > int(watches(proxy)[1].query["resourceVersion"])


def test_retry_after_is_honoured_and_the_watch_resumes_where_it_was(watching, proxy, client, namespace):
    _, recorder = watching()
    proxy.fail_next(429, match=is_watch, headers={"Retry-After": "2"})
    proxy.cut()
    client.create(config_map("a", namespace))

    recorder.wait_for(1)

    _, refused, accepted = watches(proxy)[:3]
    assert accepted.time - refused.time >= 2
    assert accepted.query["resourceVersion"] == refused.query["resourceVersion"]
    assert len(lists(proxy)) == 1


def test_a_refusal_does_not_hide_a_long_break_from_the_check_for_a_restore(
    watching, proxy, client, namespace
):
    _, recorder = watching()
    proxy.fail_next(429, times=2, match=is_watch, headers={"Retry-After": "2"})
    proxy.cut()
    client.create(config_map("a", namespace))

    recorder.wait_for(1)

    assert any(each.query.get("fieldSelector") == "metadata.name=first" for each in proxy.requests)


def test_watches_that_end_at_once_are_backed_off_and_logged_once(watching, proxy, client, namespace, caplog):
    caplog.set_level(logging.INFO, "informer")
    _, recorder = watching()
    proxy.fail_next(200, times=4, match=is_watch, body="")
    proxy.cut()
    client.create(config_map("a", namespace))

    recorder.wait_for(1)

    times = [each.time for each in watches(proxy)[1:6]]
    assert all(times[n + 1] - times[n] >= 0.125 * 2**n for n in range(4))
    eventually(lambda: "works again" in caplog.text)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]


def test_delays_grow_to_a_cap_differ_between_informers_and_reset():
    backoffs = [Backoff() for _ in range(50)]

    rounds = [[backoff.next() for backoff in backoffs] for _ in range(2000)]

    assert max(rounds[0]) <= 0.25 < min(rounds[2])
    assert 15 <= min(rounds[-1]) < max(rounds[-1]) - 5 <= 25
    backoffs[0].reset()
    assert backoffs[0].next() <= 0.25


def test_an_event_that_can_never_be_read_is_stepped_over_by_a_list(watching, proxy, client, namespace):
    informer, recorder = watching()
    stuck_at = informer.status.resource_version
    proxy.fail_next(
        200, times=99, match=lambda r: r.is_watch and r.query["resourceVersion"] == stuck_at, body="?\n"
    )
    proxy.cut()

    client.create(config_map("a", namespace))

    assert recorder.wait_for(1) == [("ADDED", "a", "relist")]


@pytest.mark.parametrize("fault", ["cut", "expired", "junk"])
def test_a_list_that_fails_half_way_changes_nothing(watching, proxy, client, namespace, fault):
    for number in range(4):
        client.create(config_map(f"c{number}", namespace))
    informer, recorder = watching(page_size=2)
    before = informer.list()

    def is_later_page(request):
        return "continue" in request.query

    {
        "cut": lambda: proxy.cut_next(100, is_later_page),
        "expired": lambda: proxy.fail_next(410, match=is_later_page),
        "junk": lambda: proxy.junk_next(is_later_page),
    }[fault]()
    informer.relist()
    eventually(lambda: len(watches(proxy)) >= 2)
    client.create(config_map("last", namespace))

    assert recorder.wait_for(1) == [("ADDED", "last", "watch")]
    assert all(informer.get(obj.key) is obj for obj in before)


def test_one_namespace_needs_no_other_right_and_a_refusal_names_the_remedy(
    real_cluster, client, namespace, caplog
):
    grant(client, namespace, "reader", "", "pods", ["list", "watch"])

    with InformerFactory(Client.from_kubeconfig(real_cluster.kubeconfig_for(namespace, "reader"))) as factory:
        assert factory.informer("pods", namespace=namespace).list() == []
        everywhere = factory.informer("pods")
        eventually(lambda: everywhere.status.last_error)
        with pytest.raises(SyncError, match=r'403 Forbidden.*Grant this account "list" and "watch" on pods'):
            everywhere.wait_for_sync(0)
        assert everywhere.status.state == "retrying"


def test_after_a_real_410_and_after_a_restore_only_the_differences_arrive(own_cluster):
    cluster = own_cluster()
    client = cluster.client
    objects = {name: client.create(config_map(name)) for name in ("changed", "deleted", "reused", "same")}
    for number in range(100):
        client.create(config_map(f"same-{number}"))
    with FaultProxy(cluster) as proxy, InformerFactory(proxy.client) as factory:
        informer = factory.informer("configmaps", namespace="default")
        informer.add_index("uid", "metadata.uid")
        informer.add_handler(recorder := Recorder()).wait_for_sync()
        same = informer.get("same")

        def outage(during):
            """The informer's next watch waits at the proxy, so that no backoff builds up."""
            recorder.deltas.clear()
            proxy.partition()
            proxy.cut()
            during()
            proxy.heal()
            server = {obj.key: obj for obj in client.list("configmaps", "default")}
            eventually(lambda: recorder.objects == server, timeout=60)
            assert recorder.faults == []
            assert set(informer.index_values("uid")) == {obj.uid for obj in server.values()}
            return recorder.story

        def change_and_restart():
            client.patch(objects["changed"], {"data": {"n": "1"}})
            client.delete(objects["deleted"])
            client.delete(objects["reused"])
            client.create(config_map("reused"))
            cluster.restart(kill=True)  # the watch cache then knows no earlier version

        assert outage(change_and_restart) == [
            ("DELETED", "deleted", "relist"),
            ("MODIFIED", "changed", "relist"),
            ("DELETED", "reused", "relist"),
            ("ADDED", "reused", "relist"),
        ]
        assert informer.get("same") is same

        def lose_in_a_restore(writes_after):
            snapshot = snapshot_etcd(cluster)
            for number in range(60):
                client.patch(same, {"data": {"n": f"lost {number}"}})
            client.create(config_map("lost"))
            eventually(lambda: "default/lost" in recorder.objects)

            def restore():
                restore_etcd(cluster, snapshot)
                for number in range(writes_after):
                    client.apply(
                        config_map("counter", "kube-public", data={"n": str(number)}), field_manager="t"
                    )

            return outage(restore)

        lost = [("DELETED", "lost", "relist"), ("MODIFIED", "same", "relist")]
        assert lose_in_a_restore(writes_after=0) == lost
        # Now the server has counted past the informer's version again, so its watch looks healthy.
        assert lose_in_a_restore(writes_after=80) == lost
