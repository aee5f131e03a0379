"""`timeout`, `dry_run` and `close`, and what a controller is told of a write, on both transports."""

import dataclasses
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from informer import (
    AlreadyExists,
    ApiError,
    Client,
    NotFound,
    NotLeader,
    UnknownResource,
    Unreachable,
    finalizers,
)
from informer._client.client import client_over
from informer._runtime.cancelling import Cancelled, CancelScope
from tests.support.control_plane import admin_token, ca_path
from tests.support.objects import config_map, new_namespace
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("either_client")

FINALIZER = "example.com/f"
CALLS = {
    "get": lambda client, body, **options: client.get("cm", "a", body["metadata"]["namespace"], **options),
    "list": lambda client, body, **options: client.list("cm", body["metadata"]["namespace"], **options),
    "create": lambda client, body, **options: client.create(body, **options),
    "update": lambda client, body, **options: client.update(body, **options),
    "apply": lambda client, body, **options: client.apply(body, field_manager="m", force=True, **options),
    "patch": lambda client, body, **options: client.patch(body, {"data": body["data"]}, **options),
    "delete": lambda client, body, **options: client.delete(body, **options),
}


class Observer:
    def __init__(self):
        self.told, self.leading = [], True

    def time_left(self):
        return None

    def before_write(self, request):
        if not self.leading:
            raise NotLeader(request)
        self.told.append(request.split()[0])  # twice for each request

    before_send = before_write

    def wrote(self, host, write):
        self.told.append("wrote")

    def may_have_created(self, host, resource, namespace):
        self.told.append((str(resource), namespace))


def observed(client, cancel=None):
    observer = Observer()
    return client_over(dataclasses.replace(client._rest, fence=observer, cancel=cancel)), observer


def generated(namespace):
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"generateName": "a-", "namespace": namespace},
    }


def is_for_config_maps(request):
    return "configmaps" in request.path


def is_sleeping_until(clock, moment):
    return any(at > moment - 1 for at in clock.alarms.copy().values())


@pytest.mark.parametrize("stage", ["discovery", "request"])
def test_a_call_past_its_timeout_is_unreachable_and_a_timeout_error(proxy, namespace, stage):
    for call in CALLS.values():
        if stage == "request":
            proxy.heal()
            proxy.client.list("cm", namespace)
        proxy.partition()
        with pytest.raises(Unreachable, match=r"timed out after 0\.05 s") as caught:
            call(proxy.client, config_map("a", namespace), timeout=0.05)
        assert isinstance(caught.value, TimeoutError)


def test_a_failure_within_the_timeout_is_no_timeout_error(proxy, namespace):
    proxy.cut_next(5, match=is_for_config_maps)
    with pytest.raises(Unreachable, match="may have been applied") as caught:
        proxy.client.create(config_map("a", namespace), timeout=60)

    assert not isinstance(caught.value, TimeoutError)


def test_a_timeout_covers_a_slow_login(serve, kubeconfig, plugin):
    plugin.hold.touch()
    with (
        Client.from_kubeconfig(kubeconfig(serve().url, plugin.user)) as client,
        pytest.raises(Unreachable, match="No credentials came") as caught,
    ):
        client.get("cm", "a", timeout=0.1)

    assert isinstance(caught.value, TimeoutError)


def test_a_timeout_covers_looking_up_the_servers_name(serve, kubeconfig):
    client, answer = Client.from_kubeconfig(kubeconfig(f"http://localhost:{serve().port}")), threading.Event()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(socket, "getaddrinfo", lambda *args, **options: (answer.wait(), [])[1])
        try:
            assert isinstance(pool.submit(client.get, "cm", "a", timeout=0.5).exception(10), TimeoutError)
        finally:
            answer.set()


def test_a_timeout_in_the_older_discovery_marks_no_group_as_down(serve, kubeconfig):
    documents = {
        "/api": {"kind": "APIVersions", "versions": []},
        "/apis": {"kind": "APIGroupList", "groups": [{"name": "a.test", "versions": [{"version": "v1"}]}]},
    }
    server = serve(
        lambda call: call.reply(200, documents[call.target]) if call.target in documents else call.hang()
    )
    client = Client.from_kubeconfig(kubeconfig(server.url))

    with pytest.raises(TimeoutError):
        client.list("widgets", timeout=0.5)

    assert client._rest.discovery.cached() is None


def test_an_unknown_kind_is_still_that_under_a_short_timeout(frozen_clock, fake_cluster, monkeypatch):
    monkeypatch.setattr("informer._runtime.retry._jittered", lambda *delays: lambda state: 100)
    with pytest.raises(UnknownResource):
        fake_cluster.client.list("nothings", timeout=60)


@pytest.mark.parametrize("verb", ["list", "create"])
@pytest.mark.parametrize("refusals", [6, 7])
def test_a_long_retry_after_is_waited_out_as_often_as_fits_in_the_timeout(
    frozen_clock, proxy, namespace, verb, refusals
):
    began = frozen_clock.now()
    proxy.fail_next(429, times=refusals, match=is_for_config_maps, headers={"Retry-After": "30"})

    with ThreadPoolExecutor() as pool:
        pending = pool.submit(CALLS[verb], proxy.client, config_map("a", namespace), timeout=200)
        for count in range(1, 7):
            eventually(
                lambda count=count: pending.done() or is_sleeping_until(frozen_clock, began + 30 * count)
            )
            assert len(list(filter(is_for_config_maps, proxy.requests))) == count
            frozen_clock.advance(30)
        error = pending.exception(20)

    if refusals == 6:
        assert error is None
    else:
        assert isinstance(error, Unreachable) and isinstance(error, TimeoutError)
        assert error.__cause__.retry_after == 30


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5", True])
def test_a_timeout_is_a_positive_number(fake_cluster, timeout):
    with pytest.raises((ValueError, TypeError), match="timeout"):
        fake_cluster.client.get("cm", "a", timeout=timeout)


def test_a_dry_run_is_checked_but_neither_stored_nor_told_to_a_controller(cluster):
    namespace = new_namespace(cluster.client)
    stored = cluster.client.create(config_map("a", namespace))
    client, observer = observed(cluster.client)

    assert client.create(config_map("b", namespace), dry_run=True).name == "b"
    for verb in ("update", "apply", "patch"):
        assert CALLS[verb](client, config_map("a", namespace, data={"n": "1"}), dry_run=True)["data"] == {
            "n": "1"
        }
    assert client.delete(stored, dry_run=True) is None
    with pytest.raises(AlreadyExists):
        client.create(config_map("a", namespace), dry_run=True)
    with pytest.raises(ApiError, match="Invalid"):
        client.create(config_map("Not Valid", namespace), dry_run=True)

    assert client.list("cm", namespace) == [stored]
    assert observer.told == []


def test_a_dry_run_evicts_nothing_and_changes_no_status(real_cluster, namespace):
    client, metadata = real_cluster.client, {"name": "a", "namespace": namespace}
    spec = {"containers": [{"name": "c", "image": "i"}]}
    pod = client.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    client.create({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}, dry_run=True)
    client.patch(pod, {"status": {"message": "m"}}, subresource="status", dry_run=True)

    assert client.get("pods", "a", namespace) == pod


def test_a_controllers_writes_are_noted_and_fenced(real_cluster, namespace):
    client, observer = observed(real_cluster.client)
    body = config_map("a", namespace)
    writes = [CALLS[verb] for verb in ("create", "update", "apply", "patch")]
    writes += [
        lambda client, body, edit=edit: edit(client, body, FINALIZER)
        for edit in (finalizers.add, finalizers.remove)
    ]

    for write in [*writes, CALLS["delete"]]:
        observer.leading = False
        with pytest.raises(NotLeader):
            write(client, body)
        observer.leading = True
        write(client, body)

    assert observer.told[::3] == ["POST", "PUT", "PATCH", "PATCH", "PATCH", "PATCH", "DELETE"]
    assert observer.told[2::3] == ["wrote"] * 7


def test_a_write_is_fenced_if_leadership_is_lost_while_it_waits_for_a_login(
    real_cluster, namespace, kubeconfig, plugin
):
    cluster = {"certificate-authority": str(ca_path(real_cluster))}
    path = kubeconfig(real_cluster.url, {"token": admin_token(real_cluster)}, cluster=cluster)
    client, observer = observed(Client.from_kubeconfig(path))
    client.list("cm", namespace)
    plugin.issue(token=admin_token(real_cluster))
    plugin.hold.touch()
    kubeconfig(real_cluster.url, plugin.user, cluster=cluster)

    with ThreadPoolExecutor() as pool:
        pending = pool.submit(client.create, generated(namespace))
        eventually(lambda: plugin.runs)
        observer.leading = False
        plugin.hold.unlink()

        assert type(pending.exception(20)) is NotLeader
    assert (client.list("cm", namespace), observer.told) == ([], ["POST"])


def test_a_generated_name_may_exist_after_a_timeout_but_not_after_a_refusal(proxy, namespace):
    client, observer = observed(proxy.client)
    proxy.fail_next(429, match=is_for_config_maps, headers={"Retry-After": "100"})
    with pytest.raises(TimeoutError):
        client.create(generated(namespace), timeout=60)
    assert set(observer.told) == {"POST"}

    proxy.partition()
    with pytest.raises(TimeoutError):
        client.create(generated(namespace), timeout=0.05)
    assert observer.told[-2:] == ["POST", ("configmaps", namespace)]


def test_a_stop_ends_the_pause_before_a_retry(frozen_clock, proxy, namespace):
    client, _ = observed(proxy.client, cancel := CancelScope())
    proxy.fail_next(429, match=is_for_config_maps, headers={"Retry-After": "5"})

    with ThreadPoolExecutor() as pool:
        pending = pool.submit(finalizers.add, client, config_map("a", namespace), FINALIZER)
        eventually(lambda: is_sleeping_until(frozen_clock, frozen_clock.now() + 5))
        cancel.cancel()
        try:
            assert type(pending.exception(20)) is Cancelled
        finally:
            frozen_clock.advance(5)


def test_finalizers_are_edited_from_a_stale_copy_through_any_kind_of_client(real_cluster, namespace):
    client = real_cluster.client
    stale = client.create(config_map("a", namespace))

    finalizers.add(real_cluster.api_client, stale, "example.com/other")
    assert list(finalizers.add(client, stale, FINALIZER).finalizers) == ["example.com/other", FINALIZER]
    client.delete(stale)
    assert list(finalizers.remove(client, stale, "example.com/other").finalizers) == [FINALIZER]
    assert finalizers.remove(client, stale, FINALIZER) is None
    with pytest.raises(NotFound):
        finalizers.add(client, stale, FINALIZER)


def test_a_closed_client_holds_no_connection_and_can_be_used_again(proxy, namespace):
    for _ in range(2):
        with proxy.client as client:
            assert client.list("cm", namespace) == []
            assert proxy._connections
        eventually(lambda: not proxy._connections)


def test_a_call_in_flight_outlasts_a_close(proxy, namespace):
    proxy.client.list("cm", namespace)
    proxy.partition()
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(proxy.client.create, config_map("a", namespace))
        eventually(lambda: proxy.requests[-1].method == "POST")
        proxy.client.close()
        proxy.heal()

        assert pending.result().name == "a"
