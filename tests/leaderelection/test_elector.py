import contextlib
import itertools
import threading
import time

import pytest

from informer import Client, InformerFactory, LeaderElector, NotFound, Term
from informer.predicates import generation_changed
from tests.support.control_plane import spawn_program
from tests.support.objects import Gate, Recorder, Widgets, config_map, grant
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

# Nothing expires within a test, so whatever happens is not a timeout's doing.
PATIENT = {"lease_duration": 600, "renew_deadline": 500, "retry_period": 0.1}
QUICK = {"lease_duration": 4, "renew_deadline": 3, "retry_period": 0.2}


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


@pytest.fixture
def stand(client, namespace):
    with contextlib.ExitStack() as stack:

        def stand(identity, timings=PATIENT, client=client, **options):
            elector = LeaderElector(
                "lease", namespace=namespace, identity=identity, client=client, **timings, **options
            )
            return stack.enter_context(elector)

        yield stand


@pytest.fixture
def lease(client, namespace):
    return lambda: client.get("leases", "lease", namespace)


def wait_for_renewals(lease, count):
    versions = set()
    eventually(lambda: versions.add(lease().resource_version) or len(versions) > count, timeout=60)


def leading(elector):
    assert elector.wait_until_leader(30)
    return elector


def test_a_standby_that_only_watches_takes_over_when_the_leader_stops(stand, lease):
    calls = []
    first = leading(
        stand(
            "a",
            on_started_leading=lambda: calls.append("up"),
            on_stopped_leading=lambda: calls.append("down"),
        )
    )
    second = stand("b", {**PATIENT, "retry_period": 300})
    eventually(lambda: second.leader == "a" and calls)
    assert not second.wait_until_leader(0)

    first.stop()

    assert calls == ["up", "down"] and not first.is_leader
    assert leading(second).leader == "b"
    assert (lease().at("spec.holderIdentity"), lease().at("spec.leaseTransitions")) == ("b", 1)


def test_a_filtered_handler_gets_every_object_as_an_add_in_each_term(stand, client, namespace):
    widgets = Widgets().install(client)
    objects = [client.create(widgets.body(name, namespace)) for name in "ab"]
    rival, elector = leading(stand("rival")), stand("us")
    with InformerFactory(client) as factory:
        informer = factory.informer(widgets.name)
        subscription = informer.add_handler(
            recorder := Recorder(), leader=elector, predicate=generation_changed
        )

        for term in (1, 2):
            informer.wait_for_write(client.patch(objects[0], {"spec": {"size": term + 1}}))
            assert (recorder.deltas, subscription.backlog) == ([], 0)
            rival.stop()
            subscription.wait_for_sync()
            client.patch(objects[0], {"status": {"term": term}}, subresource="status")
            client.patch(objects[1], {"spec": {"size": term + 1}})
            assert recorder.wait_for(3) == [
                ("ADDED", "a", "replay"),
                ("ADDED", "b", "replay"),
                ("MODIFIED", "b", "watch"),
            ]
            elector.stop()
            rival.start()
            leading(rival)
            elector.start()
            recorder.deltas.clear()


def test_a_leader_that_is_cut_off_steps_down_by_its_deadline_and_stands_again(stand, proxy, lease):
    stopped = threading.Event()
    first = leading(stand("a", QUICK, proxy.client, on_stopped_leading=stopped.set))
    second = stand("b", QUICK)
    term = first.current()

    proxy.partition()
    cut_at = time.monotonic()

    def has_stepped_down():
        now, leads = time.monotonic(), first.is_leader
        assert not (leads and now > cut_at + QUICK["renew_deadline"])
        return not leads

    eventually(has_stepped_down)
    assert stopped.wait(20) and first.leader is None
    leading(second)
    proxy.heal()
    second.stop()
    assert leading(first).current() is not term and not term.active


def test_regaining_ones_own_lease_is_a_new_term(stand, proxy, lease):
    elector = leading(stand("a", {**QUICK, "lease_duration": 600}, proxy.client))
    term, announced = elector.current(), []
    elector.subscribe(announced.append)

    proxy.refuse()
    eventually(lambda: None in announced)
    proxy.heal()

    new = eventually(lambda: announced[-1])
    assert new is not term and not term.enter()
    assert lease().at("spec.leaseTransitions") == 0


def test_deleting_the_lease_makes_no_second_leader(stand, real_cluster, proxy, client, namespace, lease):
    first = leading(stand("a", PATIENT, proxy.client))
    term = first.current()
    with FaultProxy(real_cluster) as seconds_proxy:
        second = stand("b", PATIENT, seconds_proxy.client)
        eventually(lambda: second.leader == "a")
        proxy.partition()  # so that the leader cannot put it back

        client.delete(lease())

        asked = len(seconds_proxy.requests)
        eventually(lambda: len(seconds_proxy.requests) > asked + 5)
        assert not second.is_leader and second.leader == "a"
        proxy.heal()
        eventually(lambda: client.list("leases", namespace))
        assert first.current() is term and lease().at("spec.holderIdentity") == "a"
        second.stop()


def test_a_deposed_leader_that_finds_the_lease_deleted_does_not_take_it(stand, proxy, client, lease):
    first = leading(stand("a", {**QUICK, "lease_duration": 600}, proxy.client))
    proxy.refuse()
    eventually(lambda: not first.is_leader)
    # As a rival that has won meanwhile would leave it, had somebody then deleted it.
    client.delete(client.patch(lease(), {"spec": {"holderIdentity": "b"}}))

    proxy.heal()

    asked = len(proxy.requests)
    eventually(lambda: len(proxy.requests) > asked + 6)
    assert not first.is_leader
    with pytest.raises(NotFound):
        lease()


def test_a_holder_is_timed_by_its_changes_not_by_its_clock(stand, client, namespace, lease):
    def renew(number):
        spec = {"holderIdentity": "slow-clock", "leaseDurationSeconds": 3}
        spec["renewTime"] = f"2001-01-01T00:00:00.{number:06}Z"
        metadata = {"name": "lease", "namespace": namespace, "labels": {"keep": "me"}}
        body = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}
        client.apply(body, field_manager="holder")  # a Conflict if it was stolen
        return time.monotonic()

    began, numbers = renew(0), itertools.count(1)
    elector = stand("b")
    eventually(lambda: renew(next(numbers)) > began + 4)
    assert not elector.is_leader
    before_last = time.monotonic()
    renew(next(numbers))

    leading(elector)

    assert time.monotonic() - before_last >= 3
    assert lease().labels == {"keep": "me"}


def test_two_processes_given_one_identity_do_not_both_lead(stand, lease):
    first, twin = leading(stand("same")), stand("same")
    eventually(lambda: twin.leader)

    wait_for_renewals(lease, 3)

    assert first.is_leader and not twin.is_leader


@pytest.mark.parametrize("finishes", [True, False])
def test_stop_renews_until_running_callbacks_end_or_else_leaves_the_lease(
    stand, client, namespace, lease, finishes
):
    for name in "ab":
        client.create(config_map(name, namespace))
    elector, gate, seen = stand("a"), Gate(), []
    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps", namespace=namespace)
        informer.add_handler(lambda delta: (seen.append(delta), gate()), leader=elector)
        gate.wait_until_reached()
        stopper = threading.Thread(target=elector.stop, args=(100 if finishes else 0.05,))

        stopper.start()
        if finishes:
            wait_for_renewals(lease, 3)
            assert lease().at("spec.holderIdentity") == "a"
            gate.open()
        stopper.join()
        gate.open()

    assert lease().at("spec.holderIdentity") == ("" if finishes else "a")
    assert len(seen) == 1 and not elector.is_leader


@pytest.mark.parametrize(
    ("change", "holder"),
    [({"metadata": {"labels": {"a": "b"}}}, ""), ({"spec": {"holderIdentity": "other"}}, "other")],
)
def test_a_release_that_conflicts_clears_only_our_own_claim(fake_cluster, change, holder):
    client = fake_cluster.client
    fake_cluster.fail_next(403, times=1000, watch=True)
    with LeaderElector("lease", client=client, **{**PATIENT, "retry_period": 300}) as elector:
        leading(elector)
        eventually(lambda: any(request.verb == "watch" for request in fake_cluster.requests))
        client.patch(client.get("leases", "lease"), change)

    assert client.get("leases", "lease").at("spec.holderIdentity") == holder


def test_a_leader_steps_down_when_it_sees_another_holder(stand, client, lease):
    elector = leading(stand("a", {**PATIENT, "retry_period": 300}))

    client.patch(lease(), {"spec": {"holderIdentity": "other"}})

    eventually(lambda: elector.leader == "other")
    assert not elector.is_leader


def test_on_started_leading_may_last_the_whole_term(stand, lease):
    stopped, order = threading.Event(), []

    def lead():
        order.append("started")
        stopped.wait(60)
        order.append(lease().at("spec.holderIdentity"))

    elector = stand("a", on_started_leading=lead, on_stopped_leading=stopped.set)
    eventually(lambda: order)
    wait_for_renewals(lease, 2)
    elector.stop()

    assert order == ["started", "a"] and lease().at("spec.holderIdentity") == ""


def test_without_the_right_to_watch_a_standby_polls(stand, real_cluster, client, namespace):
    grant(client, namespace, "poller", "coordination.k8s.io", "leases", ["get", "create", "update"])
    first = leading(stand("a"))
    second = stand("b", client=Client.from_kubeconfig(real_cluster.kubeconfig_for(namespace, "poller")))
    eventually(lambda: second.leader == "a")

    first.stop()

    assert second.wait_until_leader(30)


def test_a_missing_right_is_logged_once(fake_cluster, caplog):
    fake_cluster.fail_next(403, times=1000, resource="leases")
    with LeaderElector("lease", **PATIENT) as elector:
        eventually(lambda: sum(request.verb == "get" for request in fake_cluster.requests) > 4)

    assert not elector.wait_until_leader()
    assert [("403" in record.message, record.levelname) for record in caplog.records] == [(True, "WARNING")]


def test_a_lease_is_shared_with_client_go_in_both_directions(stand, real_cluster, namespace, lease):
    ours = leading(stand("ours", {"lease_duration": 5, "renew_deadline": 3.9, "retry_period": 0.25}))
    rival = spawn_program(
        real_cluster,
        "kube-controller-manager",
        [
            f"--kubeconfig={real_cluster.kubeconfig}",
            "--secure-port=0",
            "--controllers=ttl-controller",
            "--leader-elect-resource-name=lease",
            f"--leader-elect-resource-namespace={namespace}",
            "--leader-elect-lease-duration=5s",
            "--leader-elect-renew-deadline=4s",
            "--leader-elect-retry-period=250ms",
        ],
    )
    try:
        term = ours.current()
        eventually(lambda: "attempting to acquire" in rival.log.read_text().lower(), timeout=60)
        wait_for_renewals(lease, 24)  # longer than the lease
        assert ours.current() is term and lease().at("spec.leaseTransitions") == 0

        ours.stop()
        theirs = eventually(lambda: lease().at("spec.holderIdentity"))
        ours.start()
        wait_for_renewals(lease, 24)
        assert ours.leader == theirs != "ours" and lease().at("spec.leaseTransitions") == 1
    finally:
        rival.stop()

    leading(ours)
    assert lease().at("spec.leaseTransitions") == 2


@pytest.mark.parametrize(
    "options",
    [{"lease_duration": 10}, {"retry_period": 9}, {"retry_period": 0}, {"identity": ""}, {"namespace": "A"}],
)
def test_unsafe_settings_are_refused(fake_cluster, options):
    with pytest.raises(ValueError):
        LeaderElector("lease", **options)


def test_a_term_that_has_expired_is_never_revived():
    term = Term(deadline=time.monotonic())

    assert not term.extend(time.monotonic() + 60)
    assert not term.active and not term.enter()
