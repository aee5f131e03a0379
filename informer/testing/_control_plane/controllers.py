"""kube-controller-manager, cut down to the two controllers that delete things."""

from __future__ import annotations

import uuid
from pathlib import Path

from informer.testing._control_plane import programs
from informer.testing._control_plane.apiserver import ApiServer
from informer.testing._control_plane.processes import SupervisedProcess, Supervisor

_PROBES = "/api/v1/namespaces/kube-system/configmaps"


def start_controllers(program: Path, supervisor: Supervisor, apiserver: ApiServer) -> SupervisedProcess:
    """Return once the garbage collector has been seen to collect."""
    flags = [
        f"--kubeconfig={apiserver.kubeconfig}",
        "--secure-port=0",
        "--leader-elect=false",
        "--controllers=garbagecollector,namespace",  # The short names work in old and new versions.
        "--kube-api-qps=500",
        "--kube-api-burst=1000",
    ]
    if () < programs.version(program) < (1, 22):
        flags.append("--port=0")  # These also serve a fixed port, on every interface.
    process = supervisor.spawn(program, flags)
    absent_owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "absent", "uid": str(uuid.uuid4())}
    probe = {"metadata": {"generateName": "collector-probe-", "ownerReferences": [absent_owner]}}
    name = apiserver.endpoint.call("POST", _PROBES, probe)["metadata"]["name"]
    process.wait_until(lambda: apiserver.endpoint.status(f"{_PROBES}/{name}") == 404)
    return process
