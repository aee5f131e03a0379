"""How many Events a controller sends."""

import pytest

from informer import InformerFactory
from informer._controller import recorder
from tests.support.controllers import Scripted, problems
from tests.support.objects import config_map
from tests.support.proxy import FaultProxy


@pytest.fixture
def recording(real_cluster, proxy, namespace):
    with (
        InformerFactory(proxy.client) as factory,
        Scripted(factory.informer("configmaps", namespace=namespace)) as controller,
    ):
        yield controller, real_cluster.client.create(config_map("a", namespace))


def writes(proxy):
    return [each for each in proxy.requests if "/events" in each.path]


def test_one_object_gets_25_events_for_a_reason_then_one_in_five_minutes_and_similar_ones_combined(
    clock, recording, real_cluster, proxy, namespace, caplog
):
    controller, obj = recording
    for number in range(200):
        controller.record(obj, "Pulled", f"layer {number}")
    controller.wait_idle()
    assert len(writes(proxy)) == 25

    controller.record(obj, "Started", "another reason has a limit of its own")
    controller.wait_idle()
    clock.advance(300)
    for number in (200, 201):
        controller.record(obj, "Pulled", f"layer {number}")
    controller.wait_idle()

    assert len(writes(proxy)) == 27
    stored = {each["message"]: each["count"] for each in real_cluster.client.list("events", namespace)}
    assert stored == {
        **{f"layer {number}": 1 for number in range(9)},
        "(combined from similar events): layer 200": 192,
        "another reason has a limit of its own": 1,
    }
    assert ["reason=Pulled" in each for each in problems(caplog)] == [True]


@pytest.mark.parametrize(
    "text", ["é" * 2000, "x" + "😀" * 2000, "half a pair: \ud83d"], ids=["2", "4", "half"]
)
def test_a_message_is_cut_to_what_the_server_allows_in_bytes(recording, real_cluster, namespace, text):
    controller, obj = recording

    controller.record(obj, "Long", text)
    controller.wait_idle()

    [event] = real_cluster.client.list("events", namespace)
    assert text[:10] in event["message"] and len(event["message"].encode()) <= 1024


def test_events_that_come_faster_than_they_can_be_sent_are_dropped_with_one_warning(
    fake_cluster, client, monkeypatch, caplog
):
    monkeypatch.setattr(recorder, "_MAX_PENDING", 5)
    obj = client.create(config_map("a"))
    with (
        FaultProxy(fake_cluster) as proxy,
        InformerFactory(proxy.client) as factory,
        Scripted(factory.informer("configmaps")) as controller,
    ):
        controller.wait_idle()
        proxy.partition()
        for number in range(20):
            controller.record(obj, f"Reason{number}", "it")
        proxy.heal()
        controller.wait_idle()

    assert ["dropping some" in each for each in problems(caplog)] == [True]
