"""A Controller with `finalizer=`, on the real server."""

import contextlib

import pytest

from informer import InformerFactory, Requeue, TerminalError, finalizers, predicates
from informer._controller.finalizer import mark_for
from informer._model.validation import is_qualified_name
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import Gate, ManualLeadership, Widgets, config_map
from tests.support.waiting import eventually

OTHER = "example.com/other"
OURS = {"ours": "yes"}
MARK = "example.com/cleanup-added"


@pytest.fixture
def client(real_cluster):
    return real_cluster.client


@pytest.fixture
def running(client, namespace):
    """A controller with a factory of its own, as in a new process."""

    @contextlib.contextmanager
    def start(*args, client=client, informer=None, idle=True, **options):
        with InformerFactory(client) as factory:
            maps = factory.informer("configmaps", namespace=namespace, label_selector=OURS, **informer or {})
            with Scripted(maps, *args, finalizer=FINALIZER, **options) as controller:
                if idle:
                    controller.wait_idle()
                yield controller

    return start


@pytest.fixture
def create(client, namespace):
    return lambda **metadata: client.create(config_map("a", namespace, labels=OURS, **metadata))


@pytest.fixture
def stored(client, namespace):
    return lambda: next(iter(client.list("configmaps", namespace)), None)


def drop_annotations(body):
    body["metadata"].pop("annotations", None)
    return body


INFORMERS = {"whole": {}, "metadata": {"metadata_only": True}, "transformed": {"transform": drop_annotations}}


@pytest.mark.parametrize("informer", INFORMERS.values(), ids=INFORMERS)
def test_it_is_stored_before_the_first_reconcile_and_a_deletion_reaches_only_finalize(
    client, running, create, stored, informer
):
    obj = create(finalizers=[OTHER])
    with running(informer=informer) as controller:
        assert list(stored().finalizers) == [OTHER, FINALIZER]
        assert (stored()["data"], stored().annotations) == (obj["data"], {})
        client.delete(obj)
        controller.wait_idle()

    assert {(tuple(obj.finalizers), obj.deleting) for _, obj in controller.calls} == {
        ((OTHER, FINALIZER), False)
    }
    assert [each.uid for each in controller.finalized] == [obj.uid]
    assert list(stored().finalizers) == [OTHER]


def test_it_stays_until_finalize_has_succeeded(client, running, create, stored):
    on_server = []

    def finalize(self, obj):
        on_server.append(list(stored().finalizers))
        if len(self.finalized) == 1:
            raise ValueError
        return Requeue() if len(self.finalized) == 2 else None

    obj = create()
    with running(finalize=finalize) as controller:
        client.delete(obj)
        controller.wait_idle()

    assert on_server == [[FINALIZER]] * 3
    assert (stored(), controller.calls[-1]) == (None, (obj.key, None))


def test_nothing_is_reconciled_while_it_cannot_be_stored(proxy, running, create):
    create()
    proxy.fail_next(403, times=3, match=lambda request: request.method == "PATCH")
    with running(client=proxy.client) as controller:
        assert {tuple(obj.finalizers) for _, obj in controller.calls} == {(FINALIZER,)}


def test_an_object_already_being_deleted_gets_nothing(client, running, create, stored):
    deleting = client.delete(create(finalizers=[OTHER]))
    with running() as controller:
        assert (stored(), controller.calls, controller.finalized) == (deleting, [], [])


def test_needs_finalizer_puts_it_on_and_takes_it_off(client, running, create, stored):
    obj = create()
    with running(needs=lambda obj: obj.at("data.n") == "1", restore_finalizer=False) as controller:
        assert stored() == obj
        for n, expected in (("1", [FINALIZER]), ("0", []), ("1", [FINALIZER])):
            client.patch(obj, {"data": {"n": n}})
            controller.wait_idle()
            assert list(stored().finalizers) == expected

    assert controller.finalized == []


def test_a_deletion_that_the_cache_has_not_seen_yet_is_still_finalized(client, running, create, stored):
    gate = Gate()
    obj = create(finalizers=[FINALIZER])
    with running(needs=lambda obj: gate(), idle=False) as controller:
        gate.wait_until_reached()
        client.delete(obj)
        gate.open()
        controller.wait_idle()

    assert (len(controller.finalized), stored()) == (1, None)


def test_by_default_it_is_put_back_whatever_the_predicate_hides(client, running, create, stored):
    obj = create()
    with running(predicate=predicates.labels_changed) as controller:
        finalizers.remove(client, obj, FINALIZER)
        controller.wait_idle()

    assert list(stored().finalizers) == [FINALIZER]


@pytest.mark.parametrize("informer", INFORMERS.values(), ids=INFORMERS)
def test_without_restore_it_stays_off_across_a_restart(client, running, create, stored, informer):
    obj = create()
    with running(restore_finalizer=False, informer=informer) as controller:
        freed = finalizers.remove(client, obj, FINALIZER)
        controller.wait_idle()
    with running(restore_finalizer=False, informer=informer) as restarted:
        assert (stored(), restarted.names) == (freed, ["a"])


def test_the_mark_is_stored_in_this_format_for_good(client, proxy, running, create, stored):
    obj = create(annotations={"note": "kept"})
    with running(restore_finalizer=False, client=proxy.client):
        assert stored().annotations == {"note": "kept", "example.com/cleanup-added": obj.uid}
        assert list(stored().finalizers) == [FINALIZER]
        assert sum(request.method == "PATCH" for request in proxy.requests) == 1


@pytest.mark.parametrize(
    ("finalizer", "mark"),
    [
        ("example.com/cleanup", "example.com/cleanup-added"),
        ("cleanup", "cleanup-added"),
        (f"example.com/{'a' * 57}", f"example.com/{'a' * 57}-added"),
        (f"example.com/{'a' * 58}", f"example.com/{'a' * 48}-d5c039b7-added"),
    ],
)
def test_the_mark_is_named_like_this_for_good(finalizer, mark):
    assert mark_for(finalizer) == mark
    assert is_qualified_name(mark)


@pytest.mark.parametrize("informer", [{}, {"metadata_only": True}])
def test_one_that_was_on_before_restore_was_turned_off_gets_its_mark(running, create, stored, informer):
    obj = create(finalizers=[FINALIZER])
    with running(restore_finalizer=False, informer=informer):
        assert (list(stored().finalizers), stored().annotations) == ([FINALIZER], {MARK: obj.uid})


def test_a_successor_with_a_copied_mark_gets_the_finalizer(running, create, stored):
    successor = create(annotations={MARK: "the-uid-of-the-one-before"})
    with running(restore_finalizer=False):
        assert (list(stored().finalizers), stored().annotations) == ([FINALIZER], {MARK: successor.uid})


def test_a_finalize_that_is_overtaken_by_a_successor_leaves_its_finalizer_on(client, running, create, stored):
    gate = Gate()
    old = client.delete(create(finalizers=[FINALIZER]))
    with running(finalize=gate, idle=False) as controller:
        gate.wait_until_reached()
        finalizers.remove(client, old, FINALIZER)
        successor = create(finalizers=[FINALIZER])
        gate.open()
        controller.wait_idle()

    assert (stored(), controller.calls[-1]) == (successor, (old.key, successor))


@pytest.mark.parametrize("restore", [True, False])
def test_an_object_that_leaves_the_selection_loses_it_and_gets_it_again_on_return(
    client, running, create, stored, restore
):
    obj = create(finalizers=[OTHER])
    with running(restore_finalizer=restore) as controller:
        client.patch(obj, {"metadata": {"labels": None}})
        controller.wait_idle()
        assert (list(stored().finalizers), stored().annotations) == ([OTHER], {})
        assert (controller.finalized, controller.calls[-1]) == ([], (obj.key, None))

        client.patch(obj, {"metadata": {"labels": OURS}})
        controller.wait_idle()
        assert list(stored().finalizers) == [OTHER, FINALIZER]


def test_an_object_that_leaves_just_as_it_gets_the_finalizer_is_not_trapped(client, running, create, stored):
    gate = Gate()
    obj = create()
    with running(needs=lambda obj: gate() or True, idle=False) as controller:
        gate.wait_until_reached()
        client.patch(obj, {"metadata": {"labels": None}})
        gate.open()
        controller.wait_idle()

    assert not stored().finalizers


def test_an_object_that_left_between_two_terms_loses_it(client, running, create, stored):
    leader, obj = ManualLeadership(), create(finalizers=[FINALIZER])
    with running(leader=leader) as controller:
        client.patch(obj, {"metadata": {"labels": None}})
        leader.win()
        controller.wait_idle()

    assert not stored().finalizers


def test_an_object_that_leaves_during_its_deletion_is_still_finalized(client, running, create, stored):
    def finalize(self, obj):
        return Requeue(after=3600) if obj.labels else None

    obj = client.delete(create(finalizers=[FINALIZER]))
    with running(finalize=finalize) as controller:
        client.patch(obj, {"metadata": {"labels": None}})
        controller.wait_idle()

    assert (stored(), controller.finalized[-1].labels) == (None, {})


@pytest.mark.parametrize("when", ["while the worker is busy", "just before the finalizer comes off"])
def test_an_object_that_leaves_and_is_then_deleted_is_finalized(client, proxy, running, create, stored, when):
    gate, obj = Gate(), create(finalizers=[FINALIZER])
    with running(gate, client=proxy.client, idle=False) as controller:
        gate.wait_until_reached()
        client.patch(obj, {"metadata": {"labels": None}})
        controller.informer.wait_until(obj.key, lambda cached: cached is None)
        if when == "while the worker is busy":
            client.delete(obj)
        else:
            proxy.fail_next(
                500, match=lambda request: request.method == "PATCH" and client.delete(obj) and None
            )
        gate.open()
        controller.wait_idle()

    assert (stored(), [each.uid for each in controller.finalized]) == (None, [obj.uid])


@pytest.mark.parametrize("failure", [ValueError(), TerminalError("it cannot be cleaned up")], ids=repr)
def test_one_that_is_no_longer_needed_stays_on_while_the_clean_up_fails(
    client, running, create, stored, failure
):
    def reconcile(self, key, obj):
        if obj is not None and obj.at("data.n") == "1":
            raise failure

    obj = create()
    with running(reconcile, needs=lambda obj: obj.at("data.n") == "0") as controller:
        client.patch(obj, {"data": {"n": "1"}})
        eventually(lambda: controller.calls[-1][1].at("data.n") == "1")
        controller.drain()
        assert list(stored().finalizers) == [FINALIZER]

        client.delete(obj)
        controller.wait_idle()

    assert (stored(), len(controller.finalized)) == (None, 1)


@pytest.mark.parametrize("result", [None, Requeue(after=3600)])
def test_one_that_is_no_longer_needed_comes_off_after_the_reconcile(running, create, stored, result):
    on_server = []
    create(finalizers=[FINALIZER])

    with running(lambda *_: on_server.append(list(stored().finalizers)) or result, needs=lambda obj: False):
        assert (on_server[0], list(stored().finalizers)) == ([FINALIZER], [])


def test_deleting_a_crd_finalizes_its_objects(client, namespace, caplog):
    widgets = Widgets().install(client)
    obj = client.create(widgets.body("w", namespace))
    with InformerFactory(client) as factory:
        informer = factory.informer(widgets.name)
        with Scripted(informer, finalizer=FINALIZER, predicate=predicates.generation_changed) as controller:
            controller.wait_idle()
            client.delete(widgets.crd)
            eventually(lambda: controller.calls[-1] == (obj.key, None))

    assert [each.uid for each in controller.finalized] == [obj.uid]
    assert [each for each in problems(caplog) if "reconcile" in each] == []
