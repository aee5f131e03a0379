"""Replicas as processes on a real server. `make chaos` has the long form of each test."""

import pytest

from tests.leaderelection.fleet import Fleet, roll_from_the_released_elector_and_back
from tests.support import release

pytestmark = pytest.mark.timeout(600)


def test_three_processes_never_start_work_on_one_key_in_overlapping_terms(real_cluster, namespace):
    with Fleet(real_cluster, namespace, seed=1) as fleet:
        fleet.start(3)
        terms_before = fleet.check()
        for fault in ("kill", "wake_into_a_partition"):
            fleet.strike(fault)

        assert fleet.check() > terms_before


def test_a_rolling_update_from_the_released_elector_and_back_never_has_both_at_work(real_cluster, namespace):
    with release.unpacked() as released:
        if released is None:
            pytest.skip("this clone lacks the released commit")
        roll_from_the_released_elector_and_back(real_cluster, namespace, released, replicas=1, counts=[4])
