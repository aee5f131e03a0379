import sys

import pytest


@pytest.fixture(params=["usual-switching", "hasty-switching"])
def _either_switch_interval(request):
    """Runs the test again with threads that change places every few bytecodes."""
    usual = sys.getswitchinterval()
    if request.param == "hasty-switching":
        sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)
