"""TerminalError, and what the log is told of a key that keeps failing."""

import asyncio
import itertools
import pickle
import uuid

import pytest
import structlog

from informer import Controller, TerminalError
from informer._controller.controller import engine_of
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import config_map
from tests.support.waiting import eventually

counts = itertools.count(1)


def events(client):
    return [(each["type"], each["reason"], each["message"], each["count"]) for each in client.list("events")]


def give_up(self, *args):
    if args[-1] is not None:
        self.client.patch(args[-1], {"data": {"tries": str(next(counts))}})
        raise TerminalError("no pages", reason="NoPages")


@pytest.mark.parametrize("finalizer", [None, FINALIZER])
def test_a_terminal_error_is_told_once_and_waits_for_somebody_elses_change(client, maps, caplog, finalizer):
    obj = client.create(config_map("a"))
    with Scripted(maps, give_up, finalizer=finalizer) as controller:
        controller.wait_idle()
        assert controller.names == ["a"]
        assert events(client) == [("Warning", "NoPages", "no pages", 1)]
        assert problems(caplog) == [
            "reconcile cannot succeed; waiting for a change controller=scripted key=default/a "
            'reason=NoPages error="no pages"'
        ]
        assert "Traceback" not in caplog.text

        client.patch(obj, {"data": {"n": "1"}})
        controller.wait_idle()

        assert controller.names == ["a", "a"]
        assert events(client) == [("Warning", "NoPages", "no pages", 2)]


def test_a_resync_tries_a_terminal_key_again_and_does_not_repeat_the_news(client, maps, caplog):
    client.create(config_map("a"))
    with Scripted(maps, give_up, resync=0.02) as controller:
        controller.wait_for(4)
        eventually(lambda: events(client))
    assert len(problems(caplog)) == 1
    assert events(client) == [("Warning", "NoPages", "no pages", 1)]


def test_a_terminal_error_from_finalize_keeps_the_finalizer(client, maps):
    obj = client.create(config_map("a"))
    with Scripted(maps, finalize=give_up, finalizer=FINALIZER) as controller:
        controller.wait_idle()
        client.delete(obj)
        controller.wait_idle()
    assert len(controller.finalized) == 1
    assert list(client.get("cm", "a").finalizers) == [FINALIZER]
    assert events(client) == [("Warning", "NoPages", "no pages", 1)]


def test_a_terminal_error_for_an_object_that_is_gone_leaves_nothing_behind(client, maps, caplog):
    def reconcile(self, key, obj):
        raise TerminalError("gone")

    with Scripted(maps, reconcile) as controller:
        controller.enqueue("default/a")
        controller.wait_idle()
    engine = engine_of(controller)
    assert (len(problems(caplog)), events(client)) == (1, [])
    assert not engine._triggers._records.active


@pytest.mark.parametrize(("other", "calls"), [(TerminalError("too"), 1), (ValueError(), 2)])
def test_a_group_of_errors_is_terminal_only_if_each_is(client, maps, other, calls):
    def reconcile(self, key, obj):
        if len(self.calls) == 1:
            raise ExceptionGroup("tasks", [TerminalError("no"), other])

    client.create(config_map("a"))
    with Scripted(maps, reconcile) as controller:
        controller.wait_idle()
    assert len(controller.calls) == calls


def test_a_terminal_error_survives_a_pickle_and_needs_a_reason():
    error = pickle.loads(pickle.dumps(TerminalError("no", reason="Never")))
    assert (str(error), error.reason, TerminalError("no").reason) == ("no", "Never", "Failed")
    with pytest.raises(TypeError, match="reason"):
        TerminalError("no", reason="")


def story_of(client, maps, caplog, reconcile):
    caplog.set_level("INFO", "informer")
    client.create(config_map("a"))
    controller = Scripted(maps, reconcile)
    engine_of(controller).queue._max_delay = 0.001
    with controller:
        controller.wait_idle()
    told = [each for each in caplog.records if each.getMessage().startswith("reconcile")]
    return [
        (each.getMessage().partition(" controller=")[0], each.fields.get("failures"), bool(each.exc_info))
        for each in told
    ]


def test_a_key_that_keeps_failing_logs_one_traceback_then_counts_and_its_recovery(client, maps, caplog):
    def reconcile(self, key, obj):
        if len(self.calls) <= 40:
            raise ValueError(f"request a1{uuid.uuid4().hex} failed on try {len(self.calls)}")

    assert story_of(client, maps, caplog, reconcile) == [
        ("reconcile failed", None, True),
        *[("reconcile keeps failing", count, False) for count in (8, 16, 32)],
        ("reconcile works again", 40, False),
    ]
    assert "failed on try 32" in caplog.text


def test_each_new_way_of_failing_gets_its_traceback_even_if_they_alternate(client, maps, caplog):
    def reconcile(self, key, obj):
        if len(self.calls) <= 6:
            raise KeyError("spec" if len(self.calls) % 2 else "data")

    assert [traced for *_, traced in story_of(client, maps, caplog, reconcile)] == [True, True, False]


def test_a_reconcile_has_its_controller_and_key_in_structlogs_context(client, maps):
    client.create(config_map("a"))
    seen = []

    class Async(Controller):
        async def reconcile(self, key, obj):
            seen.append(structlog.contextvars.get_contextvars())

    async def main():
        async with Async(maps) as controller:
            await controller.wait_idle_async()
        return structlog.contextvars.get_contextvars()

    with Scripted(maps, lambda *_: seen.append(structlog.contextvars.get_contextvars())) as controller:
        controller.wait_idle()
    assert asyncio.run(main()) == {}
    assert seen == [{"controller": name, "key": "default/a"} for name in ("scripted", "async")]
