"""client-go, by way of a kube-controller-manager whose one controller does little but cache Pods."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.meter import Meter, Usage
from informer.testing import ControlPlane
from tests.support.control_plane import spawn_program

_SYNCED = re.compile(r"Caches are synced.*PVC protection")


@contextmanager
def running(cluster: ControlPlane) -> Iterator[tuple[Meter, Usage]]:
    """A synced process, and all that it has used since it was started."""
    flags = [
        f"--kubeconfig={cluster.kubeconfig}",
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=persistentvolumeclaim-protection-controller",
    ]
    began = time.monotonic()
    process = spawn_program(cluster, "kube-controller-manager", flags)
    try:
        process.wait_until(lambda: bool(_SYNCED.search(process.log.read_text())))
        wall, meter = time.monotonic() - began, Meter(process.pid)
        meter.wait_until_quiet()
        yield meter, Usage(meter.cpu(), wall, meter.resident(), meter.peak())
    finally:
        process.stop(kill=True)


def whole_run(cluster: ControlPlane) -> Usage:
    with running(cluster) as (_, usage):
        return usage
