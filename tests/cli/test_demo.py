"""`informer demo`."""

import re

import pytest

from informer._cache.view import CacheView
from informer._runtime.leadership import TermSource


def handled_by(replica, out):
    return re.findall(rf"{replica} +(ADDED|MODIFIED|DELETED) +(\w+)", out)


def check_handover(result):
    assert (result.status, result.err) == (0, "")
    first, *adds, last = handled_by("replica-b", result.out)
    assert (first, last) == (("DELETED", "search"), ("MODIFIED", "checkout"))
    assert sorted(adds) == [("ADDED", "cart"), ("ADDED", "checkout")]


def test_the_standby_receives_the_missed_delete_and_everything_as_adds(informer):
    check_handover(informer("demo"))


def test_it_runs_on_a_real_control_plane(informer, own_cluster, monkeypatch):
    # Through the fixture, which skips where the programs cannot be had.
    monkeypatch.setattr("informer._cli.demo.ControlPlane", own_cluster)

    result = informer("demo", "--real")

    check_handover(result)
    assert "real etcd" in result.out


@pytest.mark.parametrize("fault", [{"leader": None}, {"replay_deletes_within": 0}], ids=str)
def test_it_fails_if_what_it_tells_of_does_not_happen(informer, monkeypatch, fault):
    add_handler = CacheView.add_handler
    monkeypatch.setattr(
        CacheView, "add_handler", lambda *arguments, **options: add_handler(*arguments, **options | fault)
    )

    status, out, err = informer("demo")

    assert (status, err.count("\n")) == (1, 1)
    assert "the demo went wrong" in err
    assert "got every object" not in out


def test_with_shards_replicas_join_and_leave(informer):
    status, out, err = informer("demo", "--shards")

    assert (status, err) == (0, "")
    rows = re.findall(r"replica-. ([ .\d]+)  reconciled", out)
    assert [len(re.findall(r"\d+", row)) for row in rows] == [12, 6, 6, 4, 4, 4, 4, 4, 4, 6, 6]


def test_with_shards_it_fails_if_a_replica_does_anothers_work(informer, monkeypatch):
    monkeypatch.setattr("informer._controller.engine.term_source_of", lambda leader: TermSource())

    status, _, err = informer("demo", "--shards")

    assert status == 1
    assert "the demo went wrong" in err
