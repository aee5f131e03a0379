"""What must not slip through as leadership changes hands."""

import time

from informer import InformerFactory, LeaderElector
from tests.support.objects import Gate, ManualLeadership, Recorder, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def test_a_delete_left_undelivered_by_a_long_term_comes_in_the_next(clock, fake_cluster):
    client, leadership, recorder = fake_cluster.client, ManualLeadership(), Recorder()
    recorder.on_synced = gate = Gate()
    doomed = client.create(config_map("doomed"))
    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps", namespace="default")
        subscription = informer.add_handler(recorder, leader=leadership)
        leadership.win()
        gate.wait_until_reached()
        clock.advance(4000)
        client.delete(doomed)
        informer.wait_for_delete(doomed)

        leadership.lose()
        gate.open()
        leadership.win()
        subscription.wait_for_sync()

    assert recorder.story == [("ADDED", "doomed", "replay"), ("DELETED", "doomed", "replay")]


def test_a_former_leader_that_finds_the_lease_deleted_waits_for_whoever_may_have_held_it(fake_cluster):
    client, wins = fake_cluster.client, []
    timings = {"lease_duration": 1, "renew_deadline": 0.7, "retry_period": 0.1}
    with FaultProxy(fake_cluster) as proxy, LeaderElector("lock", client=proxy.client, **timings) as former:
        assert former.wait_until_leader(20)
        proxy.refuse()
        eventually(lambda: not former.is_leader)
        former.subscribe(lambda term: term and wins.append(time.monotonic()))
        lease = client.get("leases", "lock")
        taken_at = time.monotonic()
        client.delete(client.patch(lease, {"spec": {"holderIdentity": "successor"}}))

        proxy.heal()

        assert eventually(lambda: wins)[0] >= taken_at + timings["lease_duration"]
