"""A broken APIService and a restart, on a private control plane: they would harm other tests."""

import pytest

from informer import EVERYTHING, ApiError
from informer.testing import ControlPlane
from informer.testing._plugin import start_or_skip
from tests.support.kinds import Account, Children, filled, kinds_of, names, own_label, recorded
from tests.support.waiting import eventually

BROKEN = "broken.example.com"


@pytest.fixture(scope="module")
def ailing():
    with start_or_skip(ControlPlane(controller_manager=False)) as cluster:
        service = {
            "namespace": "default",
            "name": "nobody",
        }  # there is no such Service, so nothing is dialled
        spec = {"group": BROKEN, "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100}
        cluster.client.create(
            {
                "apiVersion": "apiregistration.k8s.io/v1",
                "kind": "APIService",
                "metadata": {"name": f"v1.{BROKEN}"},
                "spec": {**spec, "service": service, "insecureSkipTLSVerify": True},
            }
        )
        yield cluster


@pytest.fixture
def broken(ailing):
    eventually(lambda: not ailing.client._rest.discovery.refresh().knows(BROKEN), timeout=60)
    return ailing


def test_a_broken_api_service_holds_up_nothing_and_is_reported(broken, factory_for, either_discovery):
    factory = factory_for(broken)

    assert factory.informer("pods").list() == []
    with pytest.raises(ApiError, match="503"):
        factory.informer(f"things.{BROKEN}")

    everything = factory.informer_set(EVERYTHING, metadata_only=True)
    listed = factory.informer_set(["pods", f"things.{BROKEN}"])
    factory.wait_for_sync()
    assert {"pods", "deployments.apps", "apiservices.apiregistration.k8s.io"} <= set(kinds_of(everything))
    assert f"v1.{BROKEN}" in names(everything)
    assert "503" in everything.skipped[f"{BROKEN}/v1"]
    assert "503" in listed.skipped[f"things.{BROKEN}"]


def test_a_restart_of_the_server_is_not_read_as_an_uninstall(ailing, factory_for, quick_polls, complaints):
    label, account, children = own_label(), Account(ailing), Children()
    widgets = filled(ailing.client, "before", labels=label)
    account.grant(widgets.name)
    account.grant("customresourcedefinitions.apiextensions.k8s.io")
    factory = factory_for(account.client)
    kinds = factory.informer_set(crd_selector=label)
    kinds.for_each(children)
    recorders = recorded(kinds), recorded(factory.informer(widgets.name, metadata_only=True))
    children.wait_for(1)

    ailing.restart(kill=True)
    ailing.client.close()
    ailing.client.create(widgets.body("after"))

    for recorder in recorders:
        eventually(lambda recorder=recorder: "default/after" in recorder.objects, timeout=90)
        assert [entry[:2] for entry in recorder.story] == [("ADDED", "before"), ("ADDED", "after")]
    assert children.diary == [("enter", widgets.name)]
    assert complaints("no longer served") == []
