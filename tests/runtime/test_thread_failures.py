"""Threads that cannot start, and threads that are hit by the unforeseen."""

import asyncio
import itertools
import threading

import pytest

from informer import InformerFactory, LeaderElector, SyncError, monitoring, run
from informer._cache.listener import Listener
from informer._cache.reflector import Reflector
from informer._informers.informer_set import ManyKinds
from informer._informers.kinds import KindMonitor
from informer._leaderelection.elector import LeaderCampaign
from informer._runtime.retry import Backoff
from tests.support.controllers import Scripted, problems
from tests.support.kinds import Children, filled, names, own_label
from tests.support.objects import ManualLeadership, Recorder, Widgets, config_map
from tests.support.waiting import eventually


class Unforeseen(BaseException):
    pass


def our_threads():
    return {
        each for each in threading.enumerate() if each.name.startswith("informer") and "fake" not in each.name
    }


@pytest.mark.parametrize("error", [asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, Unforeseen])
@pytest.mark.parametrize("place", ["index", "where", "predicate", "handler", "to_keys"])
def test_whatever_user_code_raises_is_logged_with_the_key_and_ends_no_thread(
    client, config_maps, caplog, place, error
):
    def fail_for_bad(subject):
        obj = getattr(subject, "object", subject)
        if obj.name == "bad":
            raise error
        return obj.key

    recorder, controller = Recorder(), Scripted(config_maps)
    options = {place: fail_for_bad} if place in ("where", "predicate") else {}
    config_maps.add_handler(recorder, **options).wait_for_sync()
    if place == "index":
        config_maps.add_index("key", fail_for_bad)
    elif place == "handler":
        config_maps.add_handler(fail_for_bad).wait_for_sync()
    elif place == "to_keys":
        controller.watches(config_maps, fail_for_bad)
    with controller:
        controller.wait_idle()
        threads = our_threads()

        client.patch(client.create(config_map("bad")), {"data": {"n": "1"}})
        client.create(config_map("good"))

        eventually(lambda: "default/good" in recorder.objects and "good" in controller.names)
        eventually(lambda: problems(caplog))
        assert all(each.is_alive() for each in threads if "catch-up" not in each.name)
    assert all("key=default/bad" in each for each in problems(caplog))


@pytest.mark.parametrize("part", ["reflector", "handler", "set", "elector", "worker"])
def test_a_thread_that_ends_unasked_says_so_in_its_status_and_in_the_log(
    client, factory, config_maps, monkeypatch, caplog, part
):
    def unforeseen(*args, **options):
        raise Unforeseen

    if part == "reflector":
        monkeypatch.setattr(Reflector, "_apply", unforeseen)
        subject = config_maps
    elif part == "handler":
        monkeypatch.setattr(Listener, "take", unforeseen)
        subject = config_maps.add_handler(print)
    elif part == "set":
        monkeypatch.setattr(ManyKinds, "wanted", unforeseen)
        subject = factory.informer_set(["secrets"])
    elif part == "elector":
        monkeypatch.setattr(LeaderCampaign, "_attempt", unforeseen)
        (subject := LeaderElector("lock", client=client)).start()
    else:
        monkeypatch.setattr("informer._controller.triggers.Triggers.begin", unforeseen)
        (subject := Scripted(config_maps)).start()

    client.create(config_map("a"))

    eventually(lambda: any("Unforeseen" in each for each in monitoring.problems(subject)))
    eventually(lambda: any("has ended unasked" in each for each in problems(caplog)))
    if part == "reflector":
        assert config_maps.status.state == "stopped" and "Unforeseen" in str(config_maps.status.last_error)


def kill_the_discovery_thread_once(monkeypatch):
    reads, read = itertools.count(), KindMonitor._seconds_to_next_read

    def die_at_first(monitor):
        if next(reads) == 0:
            raise Unforeseen
        return read(monitor)

    monkeypatch.setattr(KindMonitor, "_seconds_to_next_read", die_at_first)


def test_a_set_ends_run_if_its_discovery_thread_dies(factory, monkeypatch):
    kill_the_discovery_thread_once(monkeypatch)
    factory.informer_set(["secrets"])

    with pytest.raises(SyncError, match="Unforeseen"):
        run(factory)


def test_an_informer_still_finds_its_kind_after_the_discovery_thread_has_died(
    client, factory, monkeypatch, caplog
):
    kill_the_discovery_thread_once(monkeypatch)
    widgets = Widgets()
    informer = factory.informer(widgets.name, optional=True)
    eventually(lambda: any("has ended unasked" in each for each in problems(caplog)))

    widgets.install(client)
    client.create(widgets.body("w"))

    eventually(lambda: names(informer) == ["w"])


class Refusal:
    """Makes the `nth` start of one of our threads fail, as at a limit of processes."""

    def __init__(self, monkeypatch, nth):
        self.happened, starts, start = False, itertools.count(1), threading.Thread.start

        def start_or_refuse(thread):
            if thread.name.startswith("informer") and "fake" not in thread.name and next(starts) == nth:
                self.happened = True
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", start_or_refuse)


def again_if_refused(call):
    """A call that raises must leave nothing behind, and work the next time."""
    before = our_threads()
    try:
        return call()
    except RuntimeError as error:
        assert "can't start" in str(error)
        eventually(lambda: our_threads() <= before)
        return call()


def with_informers(client, factory):
    informer = again_if_refused(lambda: factory.informer("configmaps", namespace=["default", "kube-public"]))
    recorder, leader = Recorder(), ManualLeadership()
    again_if_refused(lambda: informer.add_handler(recorder, leader=leader))
    informer.wait_for_sync()
    leader.win()
    eventually(lambda: "default/a" in recorder.objects)


def with_a_set(client, factory):
    label, children = own_label(), Children()
    kinds = again_if_refused(lambda: factory.informer_set(crd_selector=label))
    kinds.for_each(children)
    filled(client, "w", labels=label)
    children.wait_for(1)
    eventually(lambda: names(kinds) == ["w"])


def with_an_absent_kind(client, factory):
    widgets = Widgets()
    informer = again_if_refused(lambda: factory.informer(widgets.name, optional=True))
    client.create(widgets.install(client).body("w"))
    eventually(lambda: names(informer) == ["w"])


def with_selected_namespaces(client, factory):
    selector = "kubernetes.io/metadata.name in (default, kube-public)"
    informer = again_if_refused(lambda: factory.informer("configmaps", namespace_selector=selector))
    eventually(lambda: informer.namespaces == ["default", "kube-public"] and "default/a" in informer)


def with_a_controller(client, factory):
    controller = Scripted(again_if_refused(lambda: factory.informer("configmaps")), workers=2)
    again_if_refused(controller.start)
    with controller:
        again_if_refused(lambda: controller.record(client.get("configmaps", "a"), "Seen", "it"))
        controller.wait_idle()
    assert "a" in controller.names and len(client.list("events")) >= 1


def with_an_elector(client, factory):
    calls = []
    elector = LeaderElector(
        "lock",
        client=client,
        on_started_leading=lambda: calls.append(1),
        on_stopped_leading=lambda: calls.append(0),
    )
    again_if_refused(elector.start)
    with elector:
        eventually(lambda: calls)
    assert calls == [1, 0]


@pytest.mark.parametrize(
    "story",
    [
        with_informers,
        with_a_set,
        with_an_absent_kind,
        with_selected_namespaces,
        with_a_controller,
        with_an_elector,
    ],
    ids=lambda story: story.__name__,
)
def test_whichever_thread_cannot_start_the_call_raises_cleanly_or_the_start_is_tried_again(client, story):
    client.create(config_map("a"))
    for nth in itertools.count(1):
        before = our_threads()
        with pytest.MonkeyPatch.context() as patch, InformerFactory(client, sync_timeout=20) as factory:
            patch.setattr(Backoff, "next", lambda self: 0.01)
            refusal = Refusal(patch, nth)
            story(client, factory)
        eventually(lambda before=before: our_threads() <= before)
        if not refusal.happened:
            break
    assert nth > 3


def test_a_subscription_whose_thread_has_died_raises_the_cause(config_maps, monkeypatch):
    monkeypatch.setattr(Listener, "take", lambda self: 1 / 0)

    with pytest.raises(SyncError, match="ZeroDivisionError"):
        config_maps.add_handler(print).wait_for_sync()
