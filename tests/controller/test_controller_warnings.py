"""A controller that cannot do its work says so."""

import asyncio
import threading

import pytest

from informer import Controller, LeaderElector, monitoring
from tests.support.controllers import Scripted, problems
from tests.support.objects import Gate, config_map
from tests.support.waiting import eventually


def test_a_reconcile_that_hangs_is_named_with_its_stack_after_a_minute_and_ever_more_rarely(
    clock, client, maps, caplog
):
    def wait_for_a_database(self, key, obj):
        gate()

    gate = Gate()
    client.create(config_map("a"))
    with Scripted(maps, wait_for_a_database):
        gate.wait_until_reached()
        try:
            for seconds, warnings in ((61, 1), (61, 2), (61, 2), (70, 3)):
                clock.advance(seconds)
                eventually(lambda warnings=warnings: len(hangs(caplog)) >= warnings)
        finally:
            gate.open()

    assert ["key=default/a" in each and "in wait_for_a_database" in each for each in hangs(caplog)] == [
        True
    ] * 3
    ages = [record.fields["seconds"] for record in caplog.records if "has not returned" in record.message]
    assert ages[0] >= 60 and ages[1] >= 2 * ages[0] - 1 and ages[2] >= 2 * ages[1] - 1


def hangs(caplog):
    return [each for each in problems(caplog) if "a reconcile has not returned" in each]


def test_an_async_reconcile_that_hangs_is_named_with_what_it_awaits(clock, client, maps, caplog):
    began, free = asyncio.Event(), asyncio.Event()

    async def wait_for_a_database():
        began.set()
        await free.wait()

    class Hanging(Controller):
        async def reconcile(self, key, obj):
            await wait_for_a_database()

    async def main():
        async with Hanging(maps):
            await began.wait()
            clock.advance(61)
            try:
                await asyncio.to_thread(eventually, lambda: hangs(caplog))
            finally:
                free.set()

    client.create(config_map("a"))
    asyncio.run(main())

    assert ["key=default/a" in each and "in wait_for_a_database" in each for each in hangs(caplog)] == [True]


def test_parts_that_wait_for_an_elector_that_nobody_starts_get_one_warning(clock, client, maps, caplog):
    maps.wait_for_sync()
    forgotten, started = LeaderElector("forgotten", client=client), LeaderElector("started", client=client)
    with Scripted(maps, leader=started), started, Scripted(maps, leader=forgotten):
        maps.add_handler(print, leader=forgotten)

        clock.advance(6)

        eventually(lambda: problems(caplog))
    assert ["lease=default/forgotten" in each and "start()" in each for each in problems(caplog)] == [True]


def test_waiting_to_lead_with_an_elector_that_nobody_starts_gets_a_warning(clock, client, caplog):
    elector = LeaderElector("forgotten", client=client)
    waiter = threading.Thread(target=elector.wait_until_leader, args=(600,))
    waiter.start()

    eventually(lambda: clock.advance(6) or problems(caplog))

    clock.advance(600)
    waiter.join()
    assert ["has not been started" in each for each in problems(caplog)] == [True]


def test_a_controller_whose_informer_is_removed_says_that_it_has_stopped(factory, maps, caplog):
    secrets = factory.informer("secrets")
    with Scripted(maps).owns(secrets) as controller:
        controller.wait_idle()
        assert monitoring.problems(controller) == []

        factory.remove(secrets)

        eventually(lambda: problems(caplog))
        assert ["scripted" in each and "secrets" in each for each in monitoring.problems(controller)] == [
            True
        ]
    assert ["stopped unasked" in each for each in problems(caplog)] == [True]


@pytest.mark.parametrize("stops", ["the controller", "its factory"])
def test_the_lease_is_held_until_a_controller_that_its_callback_stops_has_ended(client, factory, maps, stops):
    gate, stopped = Gate(), threading.Event()
    client.create(config_map("a"))
    controller = Scripted(maps, gate)
    elector = LeaderElector(
        "lock",
        client=client,
        retry_period=0.05,
        on_started_leading=controller.start,
        on_stopped_leading=lambda: (
            (controller if stops == "the controller" else factory).stop(),
            stopped.set(),
        ),
    )
    elector.start()
    gate.wait_until_reached()
    stopping = threading.Thread(target=elector.stop)
    stopping.start()
    try:
        assert stopped.wait(20)
        records = []
        eventually(
            lambda: (
                records.append(client.get("leases", "lock")["spec"])
                or not records[-1]["holderIdentity"]
                or len({each["renewTime"] for each in records}) > 3
            )
        )
        assert records[-1]["holderIdentity"] == elector.identity
    finally:
        gate.open()
        stopping.join()

    assert client.get("leases", "lock")["spec"]["holderIdentity"] == ""
