"""Each kind of fault once. `python -m tests.chaos` is the long form."""

import pytest

from tests.chaos.faults import WEIGHTS
from tests.chaos.run import APISERVER_ARGS, Run


@pytest.mark.timeout(600)
def test_the_cache_its_indexes_and_every_handler_equal_the_server_after_each_kind_of_fault(own_cluster):
    with Run(own_cluster(apiserver_args=APISERVER_ARGS), seed=1) as run:
        # The first failing reconciles fill bounded tables, such as that of recent Events. That must happen in
        # the warm-up, or it would count as growth. The fault strikes again later, where a leak would show.
        for fault in ("failing_creates", *WEIGHTS):
            run.strike(fault)
            run.check()

    assert run.growth() == {}
    assert all(run.sweeps().values())
    assert run.samples[-1]["deltas"].keys() >= {"watch", "relist", "replay", "filter", "resync"}
