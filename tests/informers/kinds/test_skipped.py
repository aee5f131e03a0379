"""Kinds that cannot be read do not hold up a set; a server that cannot be read does."""

import pytest

from informer import EVERYTHING, Client, SyncError
from informer._informers import members
from tests.support.kinds import Account, filled, kinds_of, names
from tests.support.objects import Gate, config_map, new_namespace
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_a_kind_that_fails_is_skipped_with_its_reason_and_tried_again(
    fake_cluster, factory_for, monkeypatch, status
):
    monkeypatch.setattr(members, "_FAILING_SECONDS", 0.1)
    widgets = filled(fake_cluster.client, "a")
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        proxy.fail_next(status, times=1000, match=lambda request: request.path.endswith("/widgets"))
        kinds = factory.informer_set(["pods", widgets.name])
        factory.wait_for_sync()

        assert kinds_of(kinds) == ["pods"]
        assert str(status) in kinds.skipped[widgets.name]
        proxy.forget_faults()
        eventually(lambda: names(kinds) == ["a"] and not kinds.skipped)


@pytest.mark.parametrize("status", [429, 500])
@pytest.mark.parametrize("member", ["kind", "namespace"])
def test_a_failing_member_is_skipped_after_five_seconds(clock, fake_cluster, factory_for, member, status):
    name = "secrets" if member == "kind" else new_namespace(fake_cluster.client)
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        proxy.fail_next(status, times=1000, match=lambda request: name in request.path)
        began = clock.now()
        if member == "kind":
            view = factory.informer_set(["pods", "secrets"])
        else:
            view = factory.informer("secrets", namespace_selector="kubernetes.io/metadata.name")

        eventually(lambda: view.synced or clock.advance(0.1))

        assert clock.now() - began >= 5
        assert list(view.skipped) == [name] and str(status) in view.skipped[name]


def test_a_kind_whose_list_hangs_is_skipped_until_it_answers(fake_cluster, factory_for, monkeypatch):
    monkeypatch.setattr(members, "_SILENT_SECONDS", 0.1)
    widgets, gate = filled(fake_cluster.client, "a"), Gate()
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:
        proxy.before_next(lambda request: request.path.endswith("/widgets"), gate)
        kinds = factory.informer_set(["pods", widgets.name])
        try:
            kinds.wait_for_sync()
            assert "has not answered the list" in kinds.skipped[widgets.name]
        finally:
            gate.open()

        eventually(lambda: names(kinds) == ["a"] and not kinds.skipped)


def test_a_kind_that_cannot_be_watched_at_all_is_skipped(real_cluster, factory_for):
    kinds = factory_for(real_cluster).informer_set(["componentstatuses"])
    kinds.wait_for_sync()

    assert kinds.skipped == {"componentstatuses": "componentstatuses cannot be listed and watched"}


def test_an_outage_during_the_first_sync_never_passes_for_an_empty_set(fake_cluster, factory_for):
    widgets = filled(fake_cluster.client, "a")
    with FaultProxy(fake_cluster) as proxy, factory_for(proxy) as factory:

        def lists():
            return [request for request in proxy.requests if request.path.endswith("/widgets")]

        proxy.fail_next(503, times=1000, match=lambda request: bool(lists()))
        kinds = factory.informer_set([widgets.name])
        eventually(lambda: len(lists()) >= 4)

        with pytest.raises(SyncError, match="503"):
            kinds.wait_for_sync(0)
        proxy.forget_faults()
        assert names(kinds) == ["a"]


def test_everything_syncs_for_an_account_that_may_list_only_some_kinds(real_cluster, namespace, factory_for):
    account = Account(real_cluster)
    account.grant("configmaps")
    account.grant("namespaces")
    real_cluster.client.create(config_map("mine", namespace))

    kinds = factory_for(account.client).informer_set(EVERYTHING, metadata_only=True)

    assert names(kinds.list(namespace)) == ["mine"]
    assert kinds_of(kinds) == ["configmaps", "namespaces"]
    assert 'Grant this account "list" and "watch" on secrets' in kinds.skipped["secrets"]
    account.grant("serviceaccounts")
    eventually(
        lambda: "serviceaccounts" in kinds_of(kinds) and "serviceaccounts" not in kinds.skipped, timeout=60
    )


def test_one_malformed_group_in_discovery_hides_no_other(fake_cluster):
    odd = {"resource": "a/b", "responseKind": {"kind": "Odd"}, "scope": "Cluster"}
    group = {"metadata": {"name": "odd.example.com"}, "versions": [{"version": "v1", "resources": [odd]}]}
    with FaultProxy(fake_cluster) as proxy:
        body = {"kind": "APIGroupDiscoveryList", "items": [group]}
        proxy.fail_next(200, match=lambda request: request.path == "/apis", body=body)

        catalog = Client(proxy.api_client)._rest.discovery.refresh()

    assert "pods" in catalog.preferred()
    assert not catalog.knows("odd.example.com")
