"""for_each: a context for each kind, from its install to its last deletes."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from informer import Controller
from tests.support.kinds import Children, filled, kinds_of, own_label, relabel, uninstall
from tests.support.objects import Gate, Widgets
from tests.support.waiting import eventually


def test_an_uninstall_ends_the_child_quietly_and_a_reinstall_starts_it_again(
    real_cluster, proxy, factory_for, complaints, caplog
):
    client, label, children = real_cluster.client, own_label(), Children()
    widgets = filled(client, "a", labels=label)
    kinds = factory_for(proxy).informer_set(crd_selector=label)
    kinds.for_each(children)
    children.wait_for(1)
    client.create(widgets.body("b"))
    children.recorders[widgets.name].wait_for(2)
    caplog.clear()  # a busy server turns away the first watches of a new kind

    uninstall(client, widgets)

    assert children.wait_for(2) == [("enter", widgets.name), ("exit", widgets.name, [])]
    assert len(children.recorders[widgets.name].wait_for(4)) == 4
    eventually(lambda: not any(widgets.name in thread.name for thread in threading.enumerate()))
    proxy.requests.clear()
    sentinel = Widgets(labels=label).install(client)
    assert children.wait_for(3)[2] == ("enter", sentinel.name)
    assert [request for request in proxy.requests if widgets.group in request.path] == []
    assert ["no longer served" in line for line in complaints(widgets.group)] == [True]
    widgets.install(client)
    assert children.wait_for(4)[3] == ("enter", widgets.name)


def test_a_controller_reconciles_the_last_deletes_before_its_exit(fake_cluster, factory):
    label, diary, gate = own_label(), [], Gate()
    widgets = filled(fake_cluster.client, "a", "b", "c", labels=label)

    class Child(Controller):
        def reconcile(self, key, obj):
            if obj is None:
                gate()
            diary.append((key, obj is not None))

        def __exit__(self, *exc_info):
            super().__exit__(*exc_info)
            diary.append("exit")

    kinds = factory.informer_set(crd_selector=label)
    kinds.for_each(Child)
    eventually(lambda: len(diary) == 3)

    uninstall(fake_cluster.client, widgets)
    gate.wait_until_reached()
    eventually(lambda: kinds._cache.scope.members == {})
    gate.open()

    eventually(lambda: "exit" in diary)
    assert sorted(diary[3:-1]) == [("default/a", False), ("default/b", False), ("default/c", False)]


def test_a_quick_reinstall_loses_no_delete_and_waits_for_the_old_exit(fake_cluster, factory):
    label, diary, gate = own_label(), [], Gate()
    widgets = filled(fake_cluster.client, "a", "b", labels=label)

    def handle(delta):
        if delta.type == "DELETED":
            gate()
        diary.append(delta.type)

    @contextlib.contextmanager
    def setup(informer):
        diary.append("enter")
        with informer.add_handler(handle):
            yield
        diary.append("exit")

    kinds = factory.informer_set(crd_selector=label)
    kinds.for_each(setup)
    eventually(lambda: len(diary) == 3)

    uninstall(fake_cluster.client, widgets)
    eventually(lambda: kinds.resources == [])
    widgets.install(fake_cluster.client)
    eventually(lambda: kinds.resources)
    gate.open()

    eventually(lambda: diary.count("enter") == 2)
    assert diary[3:] == ["DELETED", "DELETED", "exit", "enter"]


def test_a_stream_is_read_to_its_last_delete_before_the_exit(fake_cluster, factory):
    widgets, streams = filled(fake_cluster.client, "a"), []
    kinds = factory.informer_set([widgets.name])
    kinds.for_each(lambda informer: streams.append(informer.deltas()) or streams[0])
    assert eventually(lambda: streams)[0].get().type == "ADDED"

    uninstall(fake_cluster.client, widgets)
    eventually(lambda: kinds._cache.scope.members == {})

    assert [delta.type for delta in streams[0]] == ["DELETED"]


def test_somebody_elses_stuck_handler_does_not_delay_the_exit(fake_cluster, factory, monkeypatch):
    monkeypatch.setattr("informer._informers.for_each.STOP_TIMEOUT", 3600)
    widgets, children, gate = filled(fake_cluster.client, "a"), Children(), Gate()
    factory.informer(widgets.name).add_handler(lambda delta: gate())
    factory.informer_set([widgets.name]).for_each(children)
    children.wait_for(1)

    uninstall(fake_cluster.client, widgets)

    try:
        assert children.wait_for(2)[1] == ("exit", widgets.name, [])
    finally:
        gate.open()


def test_a_child_that_never_deals_with_the_deletes_is_exited_with_a_warning(
    fake_cluster, factory, monkeypatch, complaints
):
    monkeypatch.setattr("informer._informers.for_each.STOP_TIMEOUT", 0.05)
    widgets, informers = filled(fake_cluster.client, "a"), []
    kinds = factory.informer_set([widgets.name])
    kinds.for_each(lambda informer: informers.append(informer) or informer.deltas())
    eventually(lambda: informers)

    uninstall(fake_cluster.client, widgets)

    eventually(lambda: informers[0].status.state == "stopped")
    assert len(complaints("last deletes have not been dealt with")) == 1


def test_a_kind_that_only_stops_matching_is_exited_with_no_deletes(fake_cluster, factory):
    label, children = own_label(), Children()
    widgets = filled(fake_cluster.client, "a", labels=label)
    factory.informer_set(crd_selector=label).for_each(children)
    children.wait_for(1)

    relabel(fake_cluster.client, widgets, dict.fromkeys(label))

    assert children.wait_for(2)[1] == ("exit", widgets.name, ["default/a"])


def test_a_setup_that_raises_is_logged_once_and_retried_while_others_go_on(factory, complaints):
    children, tries, mended = Children(), [], threading.Event()

    def setup(informer):
        if informer.resource.plural == "pods" and not mended.is_set():
            tries.append(informer)
            raise RuntimeError("not yet")
        return children(informer)

    factory.informer_set(["pods", "secrets"]).for_each(setup)

    assert children.wait_for(1) == [("enter", "secrets")]
    eventually(lambda: len(tries) >= 2)
    mended.set()
    assert children.wait_for(2)[1] == ("enter", "pods")
    assert complaints() == ["setup of for_each failed; retrying resource=pods"]


def test_an_exit_that_raises_is_logged_and_the_informer_still_stops(factory, complaints):
    informers = []

    @contextlib.contextmanager
    def setup(informer):
        informers.append(informer)
        yield
        raise RuntimeError("untidy")

    with factory.informer_set(["pods"]) as kinds:
        kinds.for_each(setup)
        eventually(lambda: informers)

    assert informers[0].status.state == "stopped"
    assert complaints() == ["exiting the context of for_each failed resource=pods"]


@pytest.mark.parametrize("stopped", ["set", "factory"])
def test_a_stop_returns_after_every_context_has_been_exited(factory, stopped):
    first, second = Children(), Children()
    kinds = factory.informer_set(["pods", "secrets"])
    kinds.for_each(first)
    first.wait_for(2)
    kinds.for_each(second)
    second.wait_for(2)

    (kinds if stopped == "set" else factory).stop()

    for children in (first, second):
        assert sorted(children.diary[2:]) == [("exit", "pods", []), ("exit", "secrets", [])]


def test_an_exit_can_stop_its_own_set(factory, complaints):
    kinds, diary = factory.informer_set(["pods"]), []

    @contextlib.contextmanager
    def setup(informer):
        diary.append("enter")
        yield
        kinds.stop(timeout=5)
        diary.append("exit")

    kinds.for_each(setup)
    eventually(lambda: diary)
    kinds.stop()

    assert (diary, complaints()) == (["enter", "exit"], [])


@pytest.mark.parametrize("setup", [None, "pods", asyncio.sleep])
def test_a_setup_must_be_a_plain_function(factory, setup):
    with pytest.raises(TypeError, match="setup"):
        factory.informer_set(["pods"]).for_each(setup)


def test_twenty_rounds_of_install_fill_and_uninstall_leave_nothing_behind(
    real_cluster, factory_for, complaints
):
    client, label, children = real_cluster.client, own_label(), Children()
    port = urlsplit(real_cluster.url).port

    def sockets():
        client.close()
        return {each.laddr for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)}

    strangers = sockets()
    factory = factory_for(real_cluster)
    kinds = factory.informer_set(crd_selector=label)
    kinds.add_index("uid", "metadata.uid")
    kinds.for_each(children)
    kinds.wait_for_sync()
    threads, index = set(threading.enumerate()), kinds._cache.store._indexes["uid"]

    def two_rounds(widgets):
        for number in (1, 2):
            widgets.install(client)
            uids = [client.create(widgets.body(f"w{n}")).uid for n in range(3)]
            eventually(lambda uids=uids: all(kinds.by_index("uid", uid) for uid in uids), timeout=60)
            eventually(lambda number=number: children.diary.count(("enter", widgets.name)) == number)
            uninstall(client, widgets)
            eventually(lambda number=number: children.diary.count(("exit", widgets.name, [])) == number, 60)

    with ThreadPoolExecutor(10) as lanes:  # side by side, as most of a round is waiting for the server
        list(lanes.map(two_rounds, [Widgets(labels=label) for _ in range(10)]))

    eventually(lambda: set(threading.enumerate()) <= threads)
    assert (len(kinds), kinds_of(kinds), index.buckets, index._buckets_of) == (0, [], {}, {})
    assert factory._pool.informers() == []
    assert len(complaints("no longer served")) == 20
    eventually(
        lambda: factory._pool.settings.client.transport.begin_stop() or len(sockets() - strangers) == 1
    )  # the CRDs'
    factory.stop()
    assert sockets() <= strangers


def async_setups(diary):
    def note(what):
        diary.append((what, asyncio.get_running_loop()))

    @contextlib.asynccontextmanager
    async def context(informer):
        async with asyncio.TaskGroup():  # which must be exited by the task that entered it
            note("enter")
            yield
        note("exit")

    async def setup(informer):
        await asyncio.sleep(0)
        return context(informer)

    class Child(Controller):
        async def reconcile(self, key, obj):
            note("enter" if obj else "exit")

    return {"an async context": context, "an async def": setup, "an async controller": Child}


@pytest.mark.parametrize("kind", async_setups([]))
def test_what_is_async_runs_on_the_loop_that_called_for_each(fake_cluster, factory, complaints, kind):
    widgets, diary = filled(fake_cluster.client, "a"), []

    async def main():
        async with factory.informer_set([widgets.name]) as kinds:
            kinds.for_each(async_setups(diary)[kind])
            await asyncio.to_thread(eventually, lambda: diary)
            await asyncio.to_thread(uninstall, fake_cluster.client, widgets)
            await asyncio.to_thread(eventually, lambda: diary[-1][0] == "exit")
        return asyncio.get_running_loop(), len(asyncio.all_tasks())

    loop, tasks = asyncio.run(main())

    assert (list(dict.fromkeys(diary)), tasks) == ([("enter", loop), ("exit", loop)], 1)
    assert complaints("for_each") == []


def test_an_async_context_that_fails_while_it_is_held_is_logged_and_entered_again(factory, complaints):
    entries = []

    async def crash_once():
        if len(entries) == 1:
            raise ValueError

    @contextlib.asynccontextmanager
    async def context(informer):
        async with asyncio.TaskGroup() as group:
            entries.append(group.create_task(crash_once()))
            yield

    async def main():
        async with factory.informer_set(["secrets"]) as kinds:
            kinds.for_each(context)
            await asyncio.to_thread(eventually, lambda: len(entries) == 2)

    asyncio.run(main())

    assert len(complaints("for_each")) == 1


def test_a_stop_cancels_an_async_setup_that_hangs(factory, complaints):
    async def main():
        began = asyncio.Event()

        async def setup(informer):
            began.set()
            await asyncio.Event().wait()

        async with factory.informer_set(["secrets"]) as kinds:
            kinds.for_each(setup)
            await began.wait()
        return len(asyncio.all_tasks())

    assert (asyncio.run(main()), complaints()) == (1, [])


def test_an_async_context_with_no_loop_to_run_on_is_logged_with_the_remedy(factory, caplog):
    factory.informer_set(["secrets"]).for_each(async_setups([])["an async context"])

    eventually(lambda: "call for_each from a coroutine" in caplog.text)
