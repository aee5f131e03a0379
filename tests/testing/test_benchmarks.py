"""How the benchmarks count requests, judge targets and report their figures."""

import contextlib

import pytest

from benchmarks import report
from benchmarks.results import OFFICIAL, OURS, Results, Row, Table
from benchmarks.server import Server
from benchmarks.sizes import QUICK
from tests.support.objects import config_map
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("part", "rows", "met"),
    [
        ("busy", {"events busy": 3000}, True),
        ("busy", {"events busy": 2900}, False),
        ("busy", {"sync busy": 300, "sync idle": 100}, True),
        ("busy", {"sync busy": 310, "sync idle": 100}, False),
        ("namespaces", {"threads many": 10}, True),
        ("namespaces", {"threads many": 11}, False),
        ("crds", {"threads": 10}, True),
        ("crds", {"threads": 11}, False),
    ],
)
def test_a_target_is_met_up_to_its_limit(part, rows, met):
    table = Table("A part", rows={key: Row(key, {OURS: [figure]}) for key, figure in rows.items()})

    text = report.markdown(Results({part: table}), judge=True)

    assert ("| met |" in text, "**missed**" in text) == (met, not met)


@pytest.mark.usefixtures("real_cluster")  # It skips the test where there is no control plane.
def test_the_server_counts_the_requests_about_a_kind_except_lists():
    with contextlib.closing(Server(QUICK)) as server:
        client, before = server.cluster.client, server.requests_about(["secrets"])

        client.list("secrets")
        client.create(config_map("a"))
        client.apply({**config_map("a", data={"k": "AA=="}), "kind": "Secret"}, field_manager="me")
        client.get("secrets", "a")

        eventually(lambda: server.requests_about(["secrets"]) == before + 2)


def test_figures_that_the_peers_keep_from_an_earlier_run_are_marked_as_such():
    earlier = Table("A part", rows={"row": Row("a row", {OURS: [1], OFFICIAL: [9]})}, date="Monday")
    table = Table("A part", rows={"row": Row("a row", {OURS: [2]})}, date="Friday")

    table.keep_peers_of(earlier)

    assert table.rows["row"].samples == {OURS: [2], OFFICIAL: [9]}
    assert "rougher: Monday" in report.markdown(Results({"part": table}), judge=True)
