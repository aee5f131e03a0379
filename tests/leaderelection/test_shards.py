"""Shards by themselves: arguments, stored formats, rights, and living beside a LeaderElector."""

import asyncio
import os
import threading

import pytest
from prometheus_client import CollectorRegistry

from informer import Client, Forbidden, LeaderElector, Shards, monitoring
from informer._leaderelection.replica import Replica
from tests.leaderelection.conftest import TIMINGS, wait_for_shares
from tests.support.controllers import problems
from tests.support.objects import config_map, grant, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

VERBS = ["get", "list", "watch", "create", "update", "delete"]


def leases(client, namespace="default"):
    return {each.name: each for each in client.list("leases", namespace=namespace)}


@pytest.mark.parametrize(
    ("key", "by", "of_16", "of_256", "of_7"),
    [
        ("default/web", "key", 12, 220, 3),
        ("shop/cart", "key", 9, 249, 2),
        ("node-1", "key", 9, 41, 6),
        ("shop/cart", "namespace", 6, 6, 5),
        ("shop", "namespace", 6, 6, 5),
    ],
)
def test_the_hash_never_changes(new_shards, key, by, of_16, of_256, of_7):
    assert [new_shards(count=count, by=by).shard_of(key) for count in (16, 256, 7)] == [of_16, of_256, of_7]


def test_an_object_is_in_the_shard_of_its_key(client, new_shards):
    shards, body = new_shards(count=256), config_map("web")

    assert shards.shard_of(body) == shards.shard_of(client.create(body)) == shards.shard_of("default/web")
    assert shards.term_of(body) is None
    with pytest.raises(TypeError, match="not int"):
        shards.shard_of(3)
    with pytest.raises(ValueError, match="pass a key"):
        shards.term_of("")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"count": 0}, ValueError, "at least 1"),
        ({"count": 257}, ValueError, "at most 256"),
        ({"count": "16"}, TypeError, "whole number"),
        ({"by": "name"}, ValueError, "'key' or 'namespace'"),
        ({"name": "Sites"}, ValueError, "cannot name a Lease"),
        ({"name": "a" * 230}, ValueError, "at most 229"),
        ({"identity": ""}, ValueError, "leave it out"),
        ({"renew_deadline": 20}, ValueError, "step down"),
    ],
)
def test_a_bad_argument_is_named(new_shards, options, error, message):
    with pytest.raises(error, match=message):
        new_shards(**options)


def test_the_leases_have_their_stored_form_and_a_stop_releases_them(cluster):
    client, namespace = cluster.client, new_namespace(cluster.client)
    with Shards("app", count=2, namespace=namespace, identity="Pod 1/é", client=client) as shards:
        wait_for_shares([shards], 2)
        held = leases(client, namespace)
        assert (shards.members, shards.last_error) == (["Pod 1/é"], None)

    assert {name: (each.at("spec.holderIdentity"), dict(each.labels)) for name, each in held.items()} == {
        "app": ("shards:2:key", {}),
        "app-shard-0": ("Pod 1/é", {"kube-informer/shards": "app"}),
        "app-shard-1": ("Pod 1/é", {"kube-informer/shards": "app"}),
        "app-member-d327bc923954e57b": ("Pod 1/é", {"kube-informer/shards": "app"}),
    }
    annotations = held["app-member-d327bc923954e57b"].annotations
    assert dict(annotations) == {"kube-informer/layout": "shards:2:key", "kube-informer/asks": "1"}
    left = {name: each.at("spec.holderIdentity") for name, each in leases(client, namespace).items()}
    assert left == {"app": "", "app-shard-0": "", "app-shard-1": ""}
    assert (shards.held, shards.members) == (frozenset(), [])


def test_the_longest_name_works_on_a_real_server(real_cluster, namespace):
    with Shards("a" * 229, count=1, namespace=namespace, client=real_cluster.client) as shards:
        wait_for_shares([shards], 1)

        assert shards.last_error is None
        labels = leases(real_cluster.client, namespace)["a" * 229 + "-shard-0"].labels
        assert labels["kube-informer/shards"] == "a" * 46 + "-75be09cf4f20fb14"


def test_replicas_share_evenly_and_can_be_started_again(new_shards, caplog):
    replicas = a, b, c = [new_shards(name, count=7) for name in "abc"]
    for each in replicas:
        each.start()
    wait_for_shares(replicas, 2, 2, 3)
    assert a.held | b.held | c.held == set(range(7))
    eventually(lambda: all(each.members == ["a", "b", "c"] for each in replicas))

    b.stop()
    wait_for_shares(replicas, 0, 3, 4)
    b.start()

    wait_for_shares(replicas, 2, 2, 3)
    assert problems(caplog) == []


def test_threads_do_not_grow_with_count(new_shards):
    def threads_with(count):
        with new_shards(name=f"app{count}", count=count, retry_period=2) as shards:
            wait_for_shares([shards], count)
            names = [each.name for each in threading.enumerate()]
            # Up to two cache workers parse the first lists of the two watches, and then end by themselves.
            assert names.count("informer cache worker") <= 2
            return sum(name.startswith("informer") and name != "informer cache worker" for name in names)

    assert threads_with(64) == threads_with(1)


def test_each_layout_waits_for_the_one_before_and_is_ready_meanwhile(client, new_shards):
    before = LeaderElector("app", client=client, **TIMINGS)
    before.start()
    assert before.wait_until_leader(10)
    for count, by in [(4, "key"), (6, "key"), (6, "namespace")]:
        shards = new_shards(count=count, by=by)
        shards.start()
        eventually(lambda: monitoring.problems(shards) == [])  # noqa: B023
        assert (shards.held, shards.members) == (frozenset(), [])

        before.stop()

        wait_for_shares([before := shards], count)
    with LeaderElector("app", client=client, **TIMINGS) as elector:
        eventually(lambda: elector.leader == "shards:6:namespace")
        before.stop()
        assert elector.wait_until_leader(10)


def account_with(real_cluster, namespace, verbs):
    grant(real_cluster.client, namespace, "operator", "coordination.k8s.io", "leases", verbs)
    return Client.from_kubeconfig(real_cluster.kubeconfig_for(namespace, "operator"))


@pytest.mark.parametrize("missing", [verb for verb in VERBS if verb != "watch"])
def test_a_missing_right_is_named_and_nothing_is_taken(real_cluster, namespace, missing):
    limited = account_with(real_cluster, namespace, [verb for verb in VERBS if verb != missing])
    with Shards("app", namespace=namespace, client=limited, **TIMINGS) as shards:
        eventually(lambda: f"cannot {missing} " in str(shards.last_error))

        assert isinstance(shards.last_error, Forbidden)
        assert 'Grant this account "get", "list", "watch"' in monitoring.problems(shards)[0]
        assert leases(real_cluster.client, namespace) == {}


def test_without_the_right_to_watch_it_works_and_warns_once(real_cluster, namespace, caplog):
    limited = account_with(real_cluster, namespace, [verb for verb in VERBS if verb != "watch"])
    a, b = (Shards("app", count=4, namespace=namespace, client=limited, **TIMINGS) for _ in "ab")
    with a, b:
        wait_for_shares([a, b], 2, 2)
        eventually(lambda: sum("cannot be watched" in each for each in problems(caplog)) == 2)


def test_a_missing_namespace_is_named(new_shards):
    with new_shards(namespace="nowhere") as shards:
        eventually(lambda: 'Create the namespace "nowhere"' in monitoring.problems(shards)[0])


def test_shards_are_lost_on_time_while_requests_hang_and_come_back(clock, fake_cluster, new_shards):
    with FaultProxy(fake_cluster) as proxy, new_shards(client=proxy.client) as shards:
        wait_for_shares([shards], 4)
        term = shards.term_of("a/b")
        proxy.partition()

        eventually(lambda: clock.advance(10) or not shards.held)

        assert not term.active
        assert monitoring.problems(shards) == []
        proxy.heal()
        wait_for_shares([shards], 4)
        assert shards.term_of("a/b") is not term


def test_metrics_count_shards_and_members(new_shards):
    with new_shards() as a, new_shards() as b:
        wait_for_shares([a, b], 2, 2)
        eventually(lambda: len(a.members) == 2)  # It may have lost two claims before it saw the other member.
        registry = CollectorRegistry()
        registry.register(monitoring.collector(a))

        assert registry.get_sample_value("informer_shards_held", {"name": "app"}) == 2
        assert registry.get_sample_value("informer_shard_members", {"name": "app"}) == 2


def test_async_with_releases_them(client, new_shards):
    async def main():
        async with new_shards() as shards:
            await asyncio.to_thread(wait_for_shares, [shards], 4)

    asyncio.run(main())

    assert {each.at("spec.holderIdentity") for each in leases(client).values()} == {""}


def test_a_start_that_lacks_a_thread_leaves_nothing_and_can_be_repeated(new_shards, monkeypatch):
    shards, start = new_shards(), threading.Thread.start
    before = set(threading.enumerate())
    for allowed in range(20):
        left = iter(range(allowed))

        def scarce(thread, left=left):
            if threading.current_thread() is threading.main_thread() and next(left, None) is None:
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", scarce)
        try:
            shards.start()
        except RuntimeError:
            assert [each for each in set(threading.enumerate()) - before if "informer" in each.name] == []
        else:
            break
    monkeypatch.undo()

    assert allowed > 4
    wait_for_shares([shards], 4)


def test_a_thread_that_dies_ends_its_terms_and_says_so(new_shards, monkeypatch):
    with new_shards() as shards:
        wait_for_shares([shards], 4)

        monkeypatch.setattr(Replica, "sync", lambda self: 1 / 0)

        assert "ZeroDivisionError" in eventually(lambda: monitoring.problems(shards))[0]
        assert not shards.held


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_holds_nothing_and_leaves_the_parents_shards_alone(real_cluster, namespace):
    with Shards("app", count=2, namespace=namespace, client=real_cluster.client) as shards:
        wait_for_shares([shards], 2)
        term, identity = shards.term_of("a/b"), shards.identity

        if (child := os.fork()) == 0:
            try:
                shards.stop()
                apart = not shards.held and not term.active and shards.identity != identity
                os._exit(0 if apart and "forked" in str(shards.last_error) else 1)
            finally:
                os._exit(2)

        assert os.waitpid(child, 0)[1] == 0
        assert term.active
        assert leases(real_cluster.client, namespace)["app-shard-0"].at("spec.holderIdentity") == identity
