"""A handler or a stream that loses something, or gets nowhere, says so."""

import asyncio

import prometheus_client
import pytest

from informer import StreamClosed, SyncError, monitoring
from informer._cache import delta_queue
from tests.support.controllers import problems
from tests.support.objects import Gate, ManualLeadership, Recorder, config_map
from tests.support.waiting import eventually


def merged_total(*parts):
    registry = prometheus_client.CollectorRegistry()
    registry.register(monitoring.collector(*parts))
    return registry.get_sample_value("informer_handler_merged_total", {"resource": "configmaps"})


def test_merging_counts_what_it_drops_and_warns_once_for_each_spell(client, config_maps, caplog):
    obj = client.create(config_map("a"))
    config_maps.wait_for_write(obj)
    with config_maps.deltas(max_backlog=2, replay=False) as stream:
        for spell in (1, 2):
            for number in range(10):
                client.patch(obj, {"data": {"n": f"{spell}.{number}"}})
            client.delete(passing := client.create(config_map("passing")))
            config_maps.wait_for_delete(passing)

            assert stream.get().object["data"] == {"n": f"{spell}.9"}
            assert [stream.get().type, stream.get().type] == ["ADDED", "DELETED"]
            with pytest.raises(SyncError):
                stream.get(0)
            assert stream.merged == 9 * spell
            eventually(lambda spell=spell: len(problems(caplog)) == spell)

    assert all("max_backlog=2" in each and "resource=configmaps" in each for each in problems(caplog))
    assert merged_total(config_maps) == 18


def test_what_a_handler_gets_and_what_it_misses_add_up(client, config_maps, caplog):
    recorder = Recorder()
    recorder.on_synced = gate = Gate()
    subscription = config_maps.add_handler(recorder, max_backlog=0)
    gate.wait_until_reached()
    for name in "ab":
        client.delete(client.patch(client.create(config_map(name)), {"data": {"n": "1"}}))
        client.patch(client.create(config_map(name)), {"data": {"n": "1"}})
    config_maps.wait_for_write(client.create(config_map("last")))

    gate.open()

    assert len(recorder.wait_for(7)) + subscription.merged == 11
    assert ["handler=Recorder" in each for each in problems(caplog)] == [True]


def test_a_closed_stream_can_be_told_from_a_timeout_and_warns_a_reader_that_spins(config_maps, caplog):
    stream = config_maps.deltas()
    with pytest.raises(SyncError) as timeout:
        stream.get(0)
    assert not isinstance(timeout.value, StreamClosed)

    stream.close()

    with pytest.raises(StreamClosed):
        asyncio.run(stream.get_async(1))
    assert problems(caplog) == []
    for _ in range(100):
        with pytest.raises(StreamClosed):
            stream.get(1)
    assert ["StreamClosed" in each for each in problems(caplog)] == [True]


@pytest.mark.parametrize("place", ["handler", "where", "index", "transform"])
def test_user_code_that_hangs_is_named_with_its_stack_after_a_minute(clock, client, factory, caplog, place):
    def wait_for_a_database(subject):
        gate()
        return subject if place == "transform" else True

    gate = Gate()
    informer = factory.informer("configmaps", transform=wait_for_a_database if place == "transform" else None)
    informer.wait_for_sync()
    if place == "index":
        informer.add_index("slow", wait_for_a_database)
    elif place == "handler":
        informer.add_handler(wait_for_a_database)
    elif place == "where":
        informer.add_handler(print, where=wait_for_a_database)
    client.create(config_map("a"))
    gate.wait_until_reached()
    try:
        clock.advance(61)

        [warning] = eventually(lambda: [each for each in problems(caplog) if "has not returned" in each])
        assert "in wait_for_a_database" in warning and ("key=default/a" in warning or place != "handler")
        assert (informer.status.state == "watching") == (place in ("handler", "where"))
    finally:
        gate.open()
    eventually(lambda: informer.status.state == "watching")


def test_a_standby_that_forgets_deletes_for_lack_of_room_says_so_once(
    client, config_maps, monkeypatch, caplog
):
    monkeypatch.setattr(delta_queue, "_MOST_RECENT_DELETES", 2)
    config_maps.add_handler(print, leader=ManualLeadership())

    for name in "abcde":
        client.delete(client.create(config_map(name)))
    config_maps.wait_for_write(client.create(config_map("last")))

    assert ["forgetting the oldest" in each for each in problems(caplog)] == [True]


def test_an_async_handler_whose_loop_has_ended_is_a_problem(client, config_maps):
    async def handler(delta): ...

    async def add():
        return config_maps.add_handler(handler)

    subscription = asyncio.run(add())
    client.create(config_map("a"))

    assert [
        "event loop has ended" in each for each in eventually(lambda: monitoring.problems(subscription))
    ] == [True]


def test_an_unsynced_read_on_a_loop_names_the_call_that_a_notebook_needs(fake_cluster, factory):
    async def cell():
        fake_cluster.fail_next(429, resource="secrets", retry_after=1)
        secrets = factory.informer("secrets")
        with pytest.raises(SyncError, match=r"`wait_for_sync\(\)`"):
            secrets.list()
        secrets.wait_for_sync()
        return secrets.list()

    assert asyncio.run(cell()) == []
