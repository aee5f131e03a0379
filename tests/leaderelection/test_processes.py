"""Replicas as processes on a real server. `python -m tests.chaos` has the long form."""

import pytest

from tests.leaderelection.fleet import FAULTS, PATIENCE, Fleet
from tests.support import release

pytestmark = pytest.mark.timeout(600)


def test_five_processes_never_start_work_on_one_key_in_overlapping_terms(own_cluster):
    with Fleet(own_cluster(), "default", seed=1) as fleet:
        fleet.start(5)
        fleet.check()
        for fault in FAULTS:
            fleet.strike(fault)

        assert fleet.check() >= 20


def test_a_rolling_update_from_the_released_elector_and_back_never_has_both_at_work(real_cluster, namespace):
    # Nothing expires within the test's patience, so each step also shows that the Lease was released.
    timings = {"lease_duration": 2 * PATIENCE, "renew_deadline": PATIENCE, "retry_period": 0.5}
    with release.unpacked() as released, Fleet(real_cluster, namespace, 1, timings) as fleet:
        if released is None:
            pytest.skip("this clone lacks the released commit")
        fleet.start(2, "released", released)
        for count, library in [(4, None), (6, None), ("released", released)]:
            fleet.wait_for_work_on_every_key(fleet.running)
            for old in list(fleet.running):
                (new,) = fleet.start(1, count, library)
                old.wait_until_standing()
                new.wait_until_standing()
                fleet.stop(old)
            fleet.wait_for_work_on_every_key(fleet.running)
            fleet.check()
