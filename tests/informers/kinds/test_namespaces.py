"""`namespace=[...]`: one cache over several namespaces."""

import pytest

from informer import SyncError
from tests.support.kinds import Account, Children, filled, names, recorded, uninstall
from tests.support.objects import config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


def test_several_namespaces_need_only_roles_in_them(real_cluster, factory_for):
    client, account = real_cluster.client, Account(real_cluster)
    one, two, other = (new_namespace(client) for _ in range(3))
    for namespace in (one, two, other):
        client.create(config_map("same", namespace))
    for namespace in (one, two):
        account.grant("configmaps", namespace)
    factory = factory_for(account.client)

    informer = factory.informer("configmaps", namespace=[one, two])
    kinds = factory.informer_set(["configmaps"], namespace=[two, one])
    recorder = recorded(informer)

    assert (
        sorted(obj.key for obj in kinds) == sorted(recorder.objects) == sorted([f"{one}/same", f"{two}/same"])
    )
    assert kinds._cache.scope.informers() == [informer]
    client.create(config_map("later", two))
    assert recorder.wait_for(3)[2] == ("ADDED", "later", "watch")
    with pytest.raises(ValueError, match="several namespaces"):
        informer.get("same")

    too_wide = factory.informer("configmaps", namespace=[one, other])
    eventually(lambda: too_wide.status.last_error)
    with pytest.raises(SyncError, match=f'"list" and "watch" on configmaps in "{other}"'):
        too_wide.wait_for_sync(0)


def test_a_relist_of_one_namespace_leaves_the_others_alone(fake_cluster, factory_for):
    client = fake_cluster.client
    one, two = new_namespace(client), new_namespace(client)
    missed = client.create(config_map("missed", one))
    client.create(config_map("kept", two))
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        informer = factory.informer("configmaps", namespace=[one, two])
        recorder = recorded(informer)
        eventually(lambda: sum(request.is_watch for request in proxy.requests) == 2)
        proxy.silence_watches(lambda request: one in request.path)
        client.delete(missed)
        proxy.requests.clear()

        proxy.fail_next(410, match=lambda request: request.is_watch and one in request.path)
        informer._cache.members[one].reconnect()

        assert recorder.wait_for(3)[2:] == [("DELETED", "missed", "relist")]
        assert names(informer) == ["kept"]
        assert [request for request in proxy.requests if two in request.path] == []


def test_a_kind_in_several_namespaces_goes_and_returns_as_one(fake_cluster, factory, complaints):
    client, children = fake_cluster.client, Children()
    widgets, other = filled(client, "a"), new_namespace(client)
    client.create(widgets.body("b", other))
    kinds = factory.informer_set([widgets.name], namespace=["default", other])
    kinds.for_each(children)
    recorder = recorded(kinds)
    children.wait_for(1)

    uninstall(client, widgets)

    assert children.wait_for(2)[1] == ("exit", widgets.name, [])
    assert "filter" not in [cause for _, _, cause in recorder.wait_for(4)]
    assert len(complaints("no longer served")) == 1
    client.create(widgets.install(client).body("c", other))
    eventually(lambda: names(kinds) == ["c"])
