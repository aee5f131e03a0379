"""Short waits that a user notices: imports, a fake cluster, and a change of leader."""

from __future__ import annotations

import compileall

from benchmarks.lab import Lab
from benchmarks.remote import ROOT
from benchmarks.results import CLOUDCOIL, KOPF, OFFICIAL, OURS, Table

_IMPORTS = {
    OURS: "from informer import InformerFactory",
    OFFICIAL: "from kubernetes.client import CoreV1Api; from kubernetes.informer import SharedInformer",
    KOPF: "import kopf",
    CLOUDCOIL: "import cloudcoil.caching, cloudcoil.client, cloudcoil.models.kubernetes.core.v1",
}


def handover(lab: Lab) -> Table:
    table = Table("Leader election")
    with lab.start(OURS) as own:
        for _ in range(lab.sizes.handovers):
            table.add("handover", "Clean handover, ms", own.call("hand_over") * 1e3)
    return table


def _milliseconds(lab: Lab, name: str, statements: str) -> float:
    script = f"import time; began = time.perf_counter(); {statements}; print(time.perf_counter() - began)"
    return float(lab.output(name, script)) * 1e3


def startup(lab: Lab) -> Table:
    table = Table("Start-up")
    # pip compiled the peers when it installed them, but it does not compile an editable install.
    compileall.compile_dir(ROOT / "informer", quiet=1)
    kubeconfig = str(lab.server.cluster.kubeconfig)
    first = f"{_IMPORTS[OURS]}, Client; Client.from_kubeconfig({kubeconfig!r}).list('pods', 'kube-public')"
    for _ in lab.rounds():
        for name, statements in _IMPORTS.items():
            if name in lab.pythons:
                table.add("import", "Import, ms", _milliseconds(lab, name, statements), name)
        table.add("first", "Import, login and first request, ms", _milliseconds(lab, OURS, first))
        for seconds in lab.output(
            OURS, "from benchmarks.fake_startup import measure; print(*measure(5))"
        ).split():
            table.add("fake", "A fresh FakeCluster, once imported, ms", float(seconds) * 1e3)
    return table
