"""`informer shards`."""

import json
import re

import pytest

from informer import LeaderElector, Shards
from tests.support.objects import new_namespace
from tests.support.waiting import eventually


@pytest.fixture
def show(informer, fake_cluster):
    return lambda *arguments: informer("shards", *arguments, "--kubeconfig", fake_cluster.kubeconfig)


def rows(out):
    return [re.split(r"   +", re.sub(r"\b\d+s ago", "lately", line)) for line in out.splitlines() if line]


def test_it_shows_who_holds_what_and_when_that_was_renewed(informer, cluster):
    client, namespace = cluster.client, new_namespace(cluster.client)
    with Shards(
        "app", count=2, by="namespace", namespace=namespace, identity="a\x1b[2J", client=client
    ) as shards:
        eventually(lambda: len(shards.held) == 2)
        flags = "shards", "app", "-n", namespace, "--kubeconfig", cluster.kubeconfig
        (status, out, err), report = informer(*flags), json.loads(informer(*flags, "-o", "json").out)

    assert (status, err) == (0, "")
    assert rows(out) == [
        [f"{namespace}/app: 2 shards by namespace, renewed lately"],
        ["SHARD", "HOLDER", "RENEWED"],
        ["0", r"a\x1b[2J", "lately"],
        ["1", r"a\x1b[2J", "lately"],
        ["MEMBER", "SHARDS", "RENEWED"],
        [r"a\x1b[2J", "2", "lately"],
    ]
    assert (report["layout"]["count"], report["members"][0]["shards"]) == (2, 2)
    assert [(each["shard"], each["holder"]) for each in report["shards"]] == [
        (0, "a\x1b[2J"),
        (1, "a\x1b[2J"),
    ]


def test_it_tells_free_from_expired_and_a_leader_from_a_layout(show, fake_cluster):
    client = fake_cluster.client
    with Shards("app", count=2, client=client) as shards:
        eventually(lambda: len(shards.held) == 2)
    long_ago = {"holderIdentity": "crashed", "renewTime": "2020-01-01T00:00:00.000000Z"}
    client.patch(client.get("leases", "app-shard-1", "default"), {"spec": long_ago})

    heading, _, free, expired = rows(show("app").out)

    assert (heading, free) == (["default/app: no replica is at work"], ["0", "-", "-"])
    assert expired[1] == "crashed" and expired[2].endswith("ago (expired)")
    with LeaderElector("app", identity="boss", client=client) as elector:
        assert elector.wait_until_leader(10)
        assert "not sharded, but led by boss" in show("app").out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["app"], 1, 'no shards named "app" in namespace "default"'),
        (["a,b=c"], 1, "cannot name a Lease"),
        (["app", "-A"], 2, "-A"),
        ([], 2, "NAME"),
    ],
)
def test_a_mistake_gets_one_line(show, arguments, status, message):
    result = show(*arguments)

    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert message in result.err
