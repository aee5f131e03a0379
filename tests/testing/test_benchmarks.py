"""How the benchmarks count requests, judge targets and report their figures."""

import contextlib

import pytest

from benchmarks import report
from benchmarks.remote import ROOT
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


def settings_in(*tables):
    text = report.markdown(Results({f"part{n}": table for n, table in enumerate(tables)}), judge=True)
    return [line for line in text.splitlines() if line.startswith("Measured")]


def test_parts_from_several_invocations_on_one_machine_share_one_line_on_the_setting():
    without_peers = Table("A", machine="a laptop", versions={"etcd": "3"}, date="2026-05-02")
    with_peers = Table("B", machine="a laptop", versions={"etcd": "3", "kopf": "1"}, date="2026-05-01")

    assert settings_in(without_peers, with_peers) == [
        "Measured from 2026-05-01 to 2026-05-02, on a laptop. Versions: etcd 3, kopf 1."
    ]


@pytest.mark.parametrize(("machine", "etcd"), [("a server", "3"), ("a laptop", "4")])
def test_a_part_from_another_machine_or_version_gets_its_own_line(machine, etcd):
    first = Table("A", machine="a laptop", versions={"etcd": "3"}, date="Monday")
    second = Table("B", machine=machine, versions={"etcd": etcd}, date="Monday")

    assert settings_in(first, second) == [
        "Measured on Monday, on a laptop. Versions: etcd 3. Parts: part0.",
        f"Measured on Monday, on {machine}. Versions: etcd {etcd}. Parts: part1.",
    ]


def test_the_summary_rounds_each_median_and_names_what_was_not_measured():
    pods = Table("Pods", rows={"cpu": Row("CPU", {OURS: [70, 72.4, 99], OFFICIAL: [1234]})})

    text = report.summary(Results({"pods": pods}))

    assert "| CPU to sync a Pod | 72 µs | not measured | 1,200 µs |" in text


def test_the_published_figures_are_those_of_the_saved_results():
    results = Results.load(ROOT / "benchmarks" / "results.json")
    wanted = {page: report.with_summary(page, results) for page in report.SUMMARY_PAGES}
    wanted[ROOT / "benchmarks" / "results.md"] = report.markdown(results, judge=True)

    outdated = [page.name for page, text in wanted.items() if page.read_text(encoding="utf-8") != text]

    assert outdated == [], "run `python -m benchmarks --render`"
