"""How the benchmarks get the released library, and judge today's beside it."""

import pytest

from benchmarks import release, report
from benchmarks.lab import Lab
from benchmarks.remote import ROOT
from benchmarks.results import OFFICIAL, OURS, RELEASED, Results, Row, Table
from benchmarks.sizes import QUICK


@pytest.mark.parametrize(
    ("ours", "released", "more_is_better", "met"),
    [
        ([109], [100], False, True),
        ([111], [100], False, False),
        ([114], [98, 100, 103], False, True),
        ([116], [98, 100, 103], False, False),
        ([50, 116, 500], [98, 100, 103], False, False),
        ([200], [100], True, True),
        ([89], [100], True, False),
    ],
)
def test_a_row_may_be_a_tenth_worse_than_the_release_beyond_its_noise(ours, released, more_is_better, met):
    row = Row("a row", {OURS: ours, RELEASED: released}, more_is_better)
    results = Results({"part": Table("A part", rows={"row": row})})

    assert [each.met for each in release.comparisons(results)] == [met]
    assert ("**missed**" in report.markdown(results, judge=True)) != met


def test_without_the_history_the_release_is_left_out_with_a_message(tmp_path, capsys):
    with release.unpacked(tmp_path) as folder:
        assert folder is None
    assert "git fetch --unshallow" in capsys.readouterr().err


def test_each_contender_imports_its_own_copy_of_the_library(tmp_path):
    (tmp_path / "informer").mkdir()
    (tmp_path / "informer" / "__init__.py").touch()
    lab = Lab(QUICK, tmp_path, quick=True, with_peers=False)

    found = [lab.output(name, "import informer; print(*informer.__path__)") for name in (OURS, RELEASED)]

    assert found == [str(ROOT / "informer"), str(tmp_path / "informer")]


def test_figures_that_the_peers_keep_from_an_earlier_run_are_marked_as_such():
    earlier = Table("A part", rows={"row": Row("a row", {OURS: [1], OFFICIAL: [9]})}, date="Monday")
    table = Table("A part", rows={"row": Row("a row", {OURS: [2]})}, date="Friday")

    table.keep_peers_of(earlier)

    assert table.rows["row"].samples == {OURS: [2], OFFICIAL: [9]}
    assert "rougher: Monday" in report.markdown(Results({"part": table}), judge=True)
