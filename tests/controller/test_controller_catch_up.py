"""Writes whose outcome a cache has yet to show: creates that got no answer, and children in a set."""

import itertools

import pytest

from informer import EVERYTHING, Client, InformerFactory, Requeue, adopt
from tests.support.controllers import Scripted, problems
from tests.support.kinds import own_label
from tests.support.objects import Recorder, Widgets, config_map
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def secret(**metadata):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}


def is_about_secrets(request, *, watch):
    return request.method == "GET" and request.path.endswith("/secrets") and request.is_watch == watch


def test_failing_creates_never_touch_the_watch_and_bring_about_one_list_a_second(
    real_cluster, proxy, namespace
):
    client = real_cluster.client
    for number in range(30):
        client.create(config_map(f"owner-{number}", namespace))
    proxy.fail_next(500, times=10**6, match=lambda request: request.method == "POST")

    def reconcile(self, key, obj):
        self.client.create(adopt(secret(generateName="child-"), obj))

    def lists():
        return [each.time for each in proxy.requests if is_about_secrets(each, watch=False)][1:]

    with InformerFactory(proxy.client) as factory:
        secrets = factory.informer("secrets", namespace=namespace)
        secrets.add_handler(recorder := Recorder()).wait_for_sync()
        with Scripted(factory.informer("configmaps", namespace=namespace), reconcile, workers=4).owns(
            secrets
        ):
            for number in itertools.count():
                client.create(secret(name=f"other-{number}", namespace=namespace))
                assert recorder.wait_for(number + 1)[-1] == ("ADDED", f"other-{number}", "watch")
                if len(lists()) >= 4:
                    break

    assert sum(is_about_secrets(each, watch=True) for each in proxy.requests) == 1
    assert lists()[3] - lists()[0] > 2


def test_a_slow_list_for_a_failed_create_is_followed_by_a_longer_rest(frozen_clock, fake_cluster, client):
    client.create(config_map("owner"))
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client, watch_timeout=3600) as factory:
        maps, secrets, began_at = factory.informer("configmaps"), factory.informer("secrets"), []
        factory.wait_for_sync()

        def take_four_seconds(request):
            if is_about_secrets(request, watch=False):
                began_at.append(frozen_clock.now())
                frozen_clock.advance(4)

        proxy.fail_next(
            500, times=10**6, match=lambda request: take_four_seconds(request) or request.method == "POST"
        )
        with Scripted(maps, lambda self, key, obj: self.client.create(secret(generateName="c-"))).owns(
            secrets
        ) as it:
            eventually(lambda: len(began_at) == 1)
            eventually(lambda: len(it.calls) == 2 or frozen_clock.advance(0.005))
            eventually(lambda: len(began_at) == 2 or frozen_clock.advance(0.5))

    assert began_at[1] - began_at[0] >= 12


def test_a_create_that_got_no_answer_makes_no_second_child_however_the_watch_lags(fake_cluster, client):
    client.create(config_map("owner"))
    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        maps, secrets = factory.informer("configmaps"), factory.informer("secrets")
        factory.wait_for_sync()

        def reconcile(self, key, obj):
            if not secrets.list():
                self.client.create(adopt(secret(generateName="child-"), obj))

        proxy.delay_watches(1.5)
        proxy.cut_next(0, lambda request: request.method == "POST")
        with Scripted(maps, reconcile).owns(secrets) as controller:
            controller.wait_for(2)

    assert len(client.list("secrets")) == 1


def test_a_child_that_is_made_and_deleted_in_a_set_holds_its_key_up_no_longer_than_in_an_informer(
    fake_cluster, client, caplog
):
    client.create(config_map("owner"))

    def reconcile(self, key, obj):
        if len(self.calls) <= 5:
            self.client.delete(self.client.create(adopt(secret(name="child"), obj)))
            return Requeue()
        return None

    with FaultProxy(fake_cluster) as proxy, InformerFactory(proxy.client) as factory:
        proxy.delay_watches(0.05)
        with Scripted(factory.informer("configmaps"), reconcile).owns(
            factory.informer_set(["secrets"])
        ) as it:
            it.wait_for(6)

    assert problems(caplog) == []


HOLDERS = {
    "a listed set": lambda factory, name, label: factory.informer_set([name]),
    "a set by label": lambda factory, name, label: factory.informer_set(crd_selector=label),
    "a set of everything": lambda factory, name, label: factory.informer_set(EVERYTHING),
    "an optional informer": lambda factory, name, label: factory.informer(name, optional=True),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_child_of_a_kind_whose_first_list_is_slow_is_made_once(clock, fake_cluster, client, holder):
    label = own_label()
    widgets, held = Widgets(labels=label), []

    def reconcile(self, key, obj):
        if obj is not None and not any(each.kind == "Widget" for each in children):
            self.client.create(adopt({**widgets.body(""), "metadata": {"generateName": "child-"}}, obj))
        return Requeue(0.001) if obj else None

    def is_the_first_list(request):
        if request.path.endswith("/widgets") and request.method == "GET" and not request.is_watch:
            held.append(request)
            eventually(lambda: "free" in held)

    with FaultProxy(fake_cluster) as proxy, InformerFactory(Client(proxy.api_client)) as factory:
        children = HOLDERS[holder](factory, widgets.name, label)
        with Scripted(factory.informer("configmaps"), reconcile).owns(children) as controller:
            controller.wait_idle()
            take_fault = proxy._take_fault
            proxy._take_fault = lambda request: is_the_first_list(request) or take_fault(request)
            widgets.install(client)
            client.create(config_map("owner"))
            try:
                eventually(lambda: held and client.list(widgets.name))
                controller.drain()
                clock.advance(31)  # longer than a key waits for a cache that is merely behind
                controller.drain()
                controller.drain()
            finally:
                held.append("free")
            controller.wait_for(5)

    assert len(client.list(widgets.name)) == 1
