"""`informer stuck`."""

import json
import os
from datetime import datetime, timedelta

import pytest

from informer._cli.terminal import age as _age
from tests.support.kinds import Account
from tests.support.objects import config_map, new_namespace
from tests.support.waiting import eventually

CLEANUP, OTHER = "example.com/cleanup", "example.com/other"
REMOVE = "--remove", CLEANUP, "--older-than", "0"


def hold(client, name, namespace="default", finalizers=(CLEANUP,), **options):
    client.delete(client.create(config_map(name, namespace, finalizers=list(finalizers), **options)))


def held(client, namespace="default"):
    return {obj.name: list(obj.finalizers) for obj in client.list("configmaps", namespace) if obj.deleting}


def rows(out):
    """Without the header and the column HELD."""
    return sorted((*cells[:3], " ".join(cells[4:])) for cells in map(str.split, out.splitlines()[1:]))


def test_it_lists_what_is_held_and_by_which_finalizers(cluster, informer):
    client, namespace = cluster.client, new_namespace(cluster.client)
    hold(client, "a", namespace, [CLEANUP, OTHER])
    client.create(config_map("not-being-deleted", namespace, finalizers=[CLEANUP]))

    status, out, _ = informer("stuck", "-n", namespace)

    assert status == 0
    assert out.split()[:5] == ["NAMESPACE", "KIND", "NAME", "HELD", "FINALIZERS"]
    assert rows(out) == [(namespace, "ConfigMap", "a", f"{CLEANUP},{OTHER}")]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ([], ["a", "b"]),
        (["-A"], ["a", "b", "far"]),
        (["-A", "-l", "app=web"], ["b"]),
        (["-A", "--field-selector", "metadata.namespace=default,metadata.name!=b"], ["a"]),
        (["--older-than", "1d"], []),
    ],
)
def test_flags_narrow_the_search(fake_cluster, informer, flags, names):
    hold(fake_cluster.client, "a")
    hold(fake_cluster.client, "b", labels={"app": "web"})
    hold(fake_cluster.client, "far", new_namespace(fake_cluster.client))

    found = json.loads(informer("stuck", "-o", "json", *flags).out)

    assert sorted(each["name"] for each in found) == names
    assert all(each["finalizers"] == [CLEANUP] and each["heldSeconds"] >= 0 for each in found)


@pytest.mark.parametrize(
    ("seconds", "age"), [(0, "0s"), (59, "59s"), (61, "1m1s"), (3601, "1h"), (3 * 86400 + 7260, "3d2h")]
)
def test_an_age_has_two_units_at_most(seconds, age):
    assert _age(seconds) == age


def test_finding_nothing_says_where_it_looked(fake_cluster, informer):
    assert informer("stuck") == (
        0,
        "",
        'Nothing is held by a finalizer in namespace "default" (-A looks everywhere).\n',
    )
    assert 'there is no namespace "shpo"' in informer("stuck", "-n", "shpo").err


def test_remove_without_a_terminal_shows_its_plan_and_changes_nothing(fake_cluster, informer):
    hold(fake_cluster.client, "a")
    hold(fake_cluster.client, "b", finalizers=[OTHER])

    status, out, err = informer("stuck", *REMOVE)

    assert (status, rows(out)) == (1, [("default", "ConfigMap", "a", CLEANUP)])
    assert "Nothing was changed" in err
    assert "--yes" in err
    assert held(fake_cluster.client) == {"a": [CLEANUP], "b": [OTHER]}


def test_remove_with_yes_takes_off_only_that_finalizer_and_only_in_deletion(cluster, informer):
    client, namespace = cluster.client, new_namespace(cluster.client)
    hold(client, "a", namespace)
    hold(client, "b", namespace, [OTHER, CLEANUP])
    client.create(config_map("live", namespace, finalizers=[CLEANUP]))

    status, _, err = informer("stuck", "-n", namespace, *REMOVE, "--yes")

    assert (status, held(client, namespace)) == (0, {"b": [OTHER]})
    assert client.get("configmaps", "live", namespace).finalizers == [CLEANUP]
    assert f"{namespace}/a: it is gone" in err
    assert f"{namespace}/b: still held by {OTHER}" in err


def test_remove_leaves_a_young_deletion_alone_and_says_how_to_include_it(cluster, informer):
    client, namespace = cluster.client, new_namespace(cluster.client)
    hold(client, "a", namespace)
    hold(client, "b", namespace, [OTHER])

    status, out, err = informer("stuck", "-n", namespace, "--remove", CLEANUP, "--yes")

    assert (status, out, held(client, namespace)) == (0, "", {"a": [CLEANUP], "b": [OTHER]})
    assert f"Left out 1 object that {CLEANUP} has held for less than 5m" in err
    assert "--older-than 0" in err
    assert "Nothing is held" not in err


@pytest.mark.parametrize(("seconds", "left"), [(280, ["brief", "long"]), (320, ["long"]), (3920, [])])
def test_remove_counts_five_minutes_from_the_end_of_the_grace_period(
    cluster, informer, monkeypatch, seconds, left
):
    class Later(datetime):
        @classmethod
        def now(cls, tz):
            return datetime.now(tz) + timedelta(seconds=seconds)

    client, namespace = cluster.client, new_namespace(cluster.client)
    for name, grace_period in (("brief", 1), ("long", 3600)):
        metadata = {"name": name, "namespace": namespace, "finalizers": [CLEANUP]}
        spec = {"nodeName": "node", "containers": [{"name": "a", "image": "a"}]}
        pod = client.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        client.delete(pod, grace_period=grace_period)
    monkeypatch.setattr("informer._cli.stuck.datetime", Later)

    _, _, err = informer("stuck", "-n", namespace, "--remove", CLEANUP, "--yes")

    assert [pod.name for pod in client.list("pods", namespace) if pod.finalizers] == left
    assert (f"Left out {len(left)} object" in err) == bool(left)


@pytest.mark.parametrize(("answer", "status", "left"), [(b"y\n", 0, {}), (b"\n", 1, {"a": [CLEANUP]})])
def test_remove_asks_on_a_terminal(fake_cluster, spawn, answer, status, left):
    hold(fake_cluster.client, "a")
    stuck = spawn("stuck", *REMOVE, terminal=True)
    assert "ConfigMap" in stuck.err.wait_for("[y/N]")
    assert held(fake_cluster.client) == {"a": [CLEANUP]}

    os.write(stuck.err.descriptor, answer)

    assert (stuck.wait(60), held(fake_cluster.client)) == (status, left)


def test_one_refused_removal_is_reported_and_the_rest_go_on(fake_cluster, informer):
    hold(fake_cluster.client, "a")
    hold(fake_cluster.client, "b")
    fake_cluster.fail_next(403, method="PATCH")

    status, _, err = informer("stuck", *REMOVE, "--yes")

    assert (status, len(held(fake_cluster.client))) == (1, 1)
    assert err.count("error: ") == err.count("Removed ") == 1


def test_a_stuck_namespace_is_shown_with_what_it_waits_for_and_is_never_forced(real_cluster, informer):
    client, namespace = real_cluster.client, new_namespace(real_cluster.client)
    client.create(config_map("a", namespace, finalizers=[CLEANUP]))
    client.delete(client.get("namespaces", namespace))
    eventually(
        lambda: CLEANUP in str(client.get("namespaces", namespace).at("status.conditions")), timeout=90
    )

    _, out, err = informer("stuck", "-n", namespace)

    assert rows(out) == [
        ("-", "Namespace", namespace, "(its contents)"),
        (namespace, "ConfigMap", "a", CLEANUP),
    ]
    assert CLEANUP in err
    assert "does not force it" in informer("stuck", "-n", namespace, "--remove", "kubernetes", "--yes").err
    assert client.get("namespaces", namespace).at("spec.finalizers") == ["kubernetes"]
    assert informer("stuck", "-n", namespace, *REMOVE, "--yes").status == 0


def test_kinds_that_cannot_be_searched_are_named_and_no_rights_at_all_is_an_error(
    real_cluster, namespace, informer
):
    account = Account(real_cluster)
    hold(real_cluster.client, "a", namespace)
    arguments = "stuck", "-n", namespace, "--kubeconfig", account.kubeconfig

    status, out, err = informer(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "403" in err

    account.grant("configmaps", namespace)
    status, out, err = informer(*arguments)
    assert (status, len(rows(out)), err.count("\n")) == (0, 1, 1)
    assert "could not be searched" in err


def test_control_characters_in_a_name_are_escaped(real_cluster, namespace, informer):
    metadata = {"name": "a\x1b[2J\u202e", "namespace": namespace, "finalizers": [CLEANUP]}
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": metadata}
    real_cluster.client.delete(real_cluster.client.create(role))

    _, out, err = informer("stuck", "-n", namespace, *REMOVE, "--yes")

    assert r"a\x1b[2J\u202e" in out
    assert r"a\x1b[2J\u202e: it is gone" in err
