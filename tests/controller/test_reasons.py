"""What queued a key: `current_reconcile()`, the DEBUG lines, and the memory that the reasons take."""

import asyncio
import contextlib
import gc
import logging
import types

import pytest
import structlog

from informer import (
    Controller,
    LeaderElector,
    NotFound,
    Requeue,
    TerminalError,
    current_reconcile,
    predicates,
)
from informer._controller import key_record
from informer._controller.controller import engine_of
from informer.typing import Reconcile
from tests.support.controllers import FINALIZER, Scripted
from tests.support.objects import Gate, config_map
from tests.support.operators import secret
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("one_replay")

KEY = "default/a"


@pytest.fixture
def seen():
    return []


@pytest.fixture
def note(seen):
    return lambda *_: seen.append(current_reconcile())


def test_each_kind_of_trigger_is_named(client, factory, maps, obj, seen, note):
    with Scripted(maps, note, name="sites").watches(factory.informer("secrets"), lambda _: KEY) as controller:
        for step in (
            lambda: None,
            lambda: client.create(secret("tls")),
            lambda: client.patch(obj, {"data": {"n": "1"}}),
            lambda: controller.enqueue(KEY),
            lambda: client.delete(obj),
        ):
            step()
            controller.wait_idle()

    assert current_reconcile() is None
    assert seen == [
        Reconcile("sites", KEY, 0, (reason,))
        for reason in (
            "replay",
            "Secret default/tls was added",
            "ConfigMap default/a was modified",
            "enqueue",
            "ConfigMap default/a was deleted",
        )
    ]
    with pytest.raises(AttributeError):
        seen[0].key = "other"


def test_a_resync_is_named(clock, maps, obj, seen, note):
    with Scripted(maps, note, resync=1000) as controller:
        controller.wait_idle()
        eventually(lambda: len(seen) > 1 or clock.advance(500))
    assert seen[1].reasons == ("resync",)


def test_failures_are_counted_until_a_reconcile_does_not_fail(maps, obj, seen, note):
    def reconcile(self, key, obj):
        note()
        if len(seen) < 3:
            raise ValueError
        return Requeue() if len(seen) == 3 else None

    with Scripted(maps, reconcile) as controller:
        controller.wait_idle()

    expected = [(0, "replay"), (1, "retry"), (2, "retry"), (0, "requeue")]
    assert [(each.failures, *each.reasons) for each in seen] == expected


def test_a_requeue_that_a_change_overtakes_is_no_reason(client, maps, obj, seen, note):
    with Scripted(maps, lambda *_: note() or Requeue(3600)) as controller:
        controller.wait_idle()
        client.patch(obj, {"data": {"n": "1"}})
        controller.wait_idle()
    assert seen[1].reasons == ("ConfigMap default/a was modified",)


def test_of_many_reasons_the_first_four_and_the_latest_are_kept(client, factory, maps, obj, seen, note):
    gate, secrets = Gate(), factory.informer("secrets")
    with Scripted(maps, lambda *_: note() or gate()).watches(secrets, lambda _: KEY) as controller:
        gate.wait_until_reached()
        for number in range(9):
            client.create(secret(f"s{number}"))
        eventually(
            lambda: len(secrets) == 9 and all(each.is_idle() for each in engine_of(controller)._listeners)
        )
        gate.open()
        controller.wait_idle()
    assert seen[1].reasons[:4] == tuple(f"Secret default/s{number} was added" for number in range(4))
    assert seen[-1].reasons[-1] == "Secret default/s8 was added" and len(seen[1].reasons) == 5


def test_reasons_outlast_the_adding_of_the_finalizer_and_reach_finalize(client, maps, obj, seen, note):
    with Scripted(maps, note, finalize=note, finalizer=FINALIZER) as controller:
        controller.wait_idle()
        assert seen[0].reasons[0] == "replay"
        seen.clear()
        client.delete(obj)
        controller.wait_idle()
    assert controller.finalized and seen[0] == Reconcile(
        "scripted", KEY, 0, ("ConfigMap default/a was modified",)
    )


def test_an_async_reconcile_shares_its_record_with_its_tasks_until_it_ends(client, maps, obj):
    client.create(config_map("b"))
    eventually(lambda: "default/b" in maps)  # If it arrived during the start, it could be reconciled twice.
    inside, late = {}, []

    async def main():
        both, ended = asyncio.Barrier(2), asyncio.Event()

        async def after(wait):
            await wait()
            return current_reconcile()

        class Sites(Controller):
            async def reconcile(self, key, obj):
                late.append(asyncio.create_task(after(ended.wait)))
                in_task = await asyncio.create_task(after(both.wait))
                inside[key] = {
                    current_reconcile().key,
                    in_task.key,
                    (await asyncio.to_thread(current_reconcile)).key,
                }

        async with Sites(maps, workers=2) as controller:
            await controller.wait_idle_async()
            ended.set()
            return await asyncio.gather(*late)

    assert asyncio.run(main()) == [None, None]
    assert inside == {KEY: {KEY}, "default/b": {"default/b"}}


def lines(caplog, start=""):
    return [each for each in caplog.messages if each.startswith(start)]


def test_the_debug_lines_tell_the_story_of_a_key(frozen_clock, client, factory, maps, obj, caplog):
    def story():
        about = f" controller=scripted key={KEY}"
        return [each.replace(about, "") for each in lines(caplog) if about in each]

    caplog.set_level("DEBUG", "informer")
    controller = Scripted(maps, lambda *_: Requeue(60), predicate=predicates.labels_changed, debounce=4)
    with controller:
        eventually(lambda: len(story()) == 4)
        client.patch(obj, {"data": {"n": "1"}})
        client.patch(obj, {"metadata": {"labels": {"a": "b"}}})
        eventually(lambda: len(story()) == 7)

    assert story() == [
        "a key is queued reason=replay",
        "a reconcile begins reasons=replay failures=0",
        'a reconcile has ended result="asked for a Requeue after 60 s" seconds=0.0',
        'a key is held why="its Requeue is due in 60 s"',
        'a predicate hid an update object="ConfigMap default/a"',
        'a key is queued reason="ConfigMap default/a was modified"',
        'a key is held why="the controller has a debounce, so it waits 4 s more"',
    ]


@contextlib.contextmanager
def on_each_line(caplog, act):
    """Switch DEBUG on, and call `act` with the text of each line, on the thread that logs the line."""

    def passes(record):
        act(record.getMessage())
        return True

    caplog.set_level("DEBUG", "informer")
    logging.getLogger("informer").addFilter(passes)
    try:
        yield
    finally:
        logging.getLogger("informer").removeFilter(passes)


def test_a_log_handler_may_call_the_controller(caplog, client, maps, obj):
    answers = []

    def act(line):
        if "key=default/a" in line:
            controller.enqueue("default/other")
            answers.append((controller.explain(KEY), current_reconcile()))

    controller = Scripted(maps)
    with on_each_line(caplog, act), controller:
        controller.wait_idle()
        client.patch(obj, {"data": {"n": "1"}})
        controller.wait_idle()
    assert answers and controller.names.count("a") == 2 and "other" in controller.names


def test_a_log_handler_that_blocks_on_one_key_holds_up_no_other(caplog, client, maps, obj):
    gate = Gate()
    with on_each_line(caplog, lambda line: line.endswith('modified"') and gate()), Scripted(maps) as sites:
        sites.wait_idle()
        client.patch(obj, {"data": {"n": "1"}})
        gate.wait_until_reached()
        sites.drain()
        assert "succeeded" in sites.explain(KEY)
        gate.open()


def test_neither_a_lease_nor_a_watch_waits_for_a_debug_line(monkeypatch, caplog, client, factory):
    monkeypatch.setattr("informer._runtime.threads._HAND_OFF_SECONDS", 1000)
    gate = Gate()

    def block(line):
        if "/leases" in line or "/secrets" in line:
            gate()

    with on_each_line(caplog, block), contextlib.ExitStack() as stack:
        elector = stack.enter_context(
            LeaderElector("lock", client=client, lease_duration=4000, renew_deadline=3000)
        )
        stack.callback(gate.open)
        secrets = factory.informer("secrets")
        gate.wait_until_reached()
        eventually(lambda: elector.is_leader and secrets.synced)


def test_no_line_about_one_key_gets_the_key_of_another_reconcile(caplog, maps, obj):
    bound = {}

    def reconcile(self, key, obj):
        if key == KEY:
            self.enqueue("default/b")

    def act(line):
        bound[line] = structlog.contextvars.get_contextvars()

    with on_each_line(caplog, act), Scripted(maps, reconcile) as controller:
        controller.wait_idle()

    assert "a key is queued controller=scripted key=default/b reason=enqueue" in bound
    assert bound["a reconcile begins controller=scripted key=default/b reasons=enqueue failures=0"] == {}


def test_a_hidden_update_of_a_watched_object_is_logged_and_never_reaches_to_keys(
    client, factory, maps, caplog
):
    caplog.set_level("DEBUG", "informer")
    watched, mapped = client.create(secret("s")), []
    with Scripted(maps).watches(
        factory.informer("secrets"), mapped.append, predicate=lambda _: False
    ) as controller:
        controller.wait_idle()
        mapped.clear()
        client.patch(watched, {"stringData": {"password": "hunter2"}})
        controller.wait_idle()
    assert lines(caplog, "a predicate") == [
        'a predicate hid an update controller=scripted object="Secret default/s"'
    ]
    assert not mapped and "hunter2" not in caplog.text


@pytest.mark.parametrize("separator", ["\n", "\r", "\x1b[1G", "\x85", "\u2028"])
def test_neither_a_key_nor_an_error_can_forge_a_line(maps, obj, caplog, separator):
    def reconcile(self, key, obj):
        raise TerminalError(f"no{separator}ERROR forged")

    caplog.set_level("DEBUG", "informer")
    with Scripted(maps, reconcile) as controller:
        controller.enqueue(key := f"default/x{separator}ERROR forged")
        controller.wait_idle()
        assert controller.explain(key).isprintable()
    assert any("forged" in each for each in lines(caplog)) and all(map(str.isprintable, lines(caplog)))


def test_each_request_is_logged_with_its_status_its_duration_and_its_reconcile(client, maps, caplog):
    def reconcile(self, key, obj):
        with pytest.raises(NotFound):
            self.client.get("secrets", "missing")

    caplog.set_level("DEBUG", "informer")
    with Scripted(maps, reconcile) as controller:
        client.create(config_map("a"))
        controller.wait_idle()

    requests = [each.fields for each in caplog.records if each.getMessage().startswith("a request has ended")]
    [create] = [each for each in requests if each["method"] == "POST"]
    assert (create["path"], create["status"]) == ("/api/v1/namespaces/default/configmaps", 201)
    assert create["seconds"] >= 0 and "key" not in create
    get = next(each for each in requests if each["path"].endswith("/missing"))
    assert (get["status"], get["error"], get["controller"], get["key"]) == (404, "NotFound", "scripted", KEY)


def test_a_watch_is_logged_when_the_server_has_answered(factory, caplog):
    caplog.set_level("DEBUG", "informer")
    factory.informer("secrets")
    assert "path=/api/v1/secrets status=200" in eventually(lambda: lines(caplog, "a watch was requested"))[0]


def keys_held_by(root, prefix):
    """The texts that begin with `prefix` and can be reached from `root`, other than through code."""
    found, visited, todo = set(), set(), [root]
    while todo:
        each = todo.pop()
        if id(each) in visited or isinstance(each, type | types.ModuleType | types.FunctionType):
            continue
        visited.add(id(each))
        if isinstance(each, str) and each.startswith(prefix):
            found.add(each)
        todo += gc.get_referents(each)
        if isinstance(each, dict):
            todo += list(each)  # The garbage collector skips the keys of a dict if they are all strings.
    return found


def test_only_a_fixed_number_of_the_keys_that_came_and_went_stays_in_memory(monkeypatch, caplog, maps):
    caplog.set_level("CRITICAL", "informer")
    monkeypatch.setattr(key_record, "_MOST_IDLE", 50)

    class Churn(Controller):
        def reconcile(self, key, obj):
            if "enqueue" not in current_reconcile().reasons:
                return None
            if key.endswith("0"):
                raise ValueError
            if key.endswith("1"):
                raise TerminalError("the object is gone")
            return Requeue() if key.endswith("2") else None

    with Churn(maps, workers=2) as controller:
        for number in range(1000):
            controller.enqueue(f"churn/{number}")
        controller.wait_idle()

        # The queue may also keep a few obsolete timers. A leak on any one path would add at least 50 keys.
        assert 50 <= len(keys_held_by(engine_of(controller), "churn/")) <= 70
