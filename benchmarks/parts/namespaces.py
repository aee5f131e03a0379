"""One informer on many namespaces. What it does for each should not grow with their number."""

from __future__ import annotations

import json
import resource
from contextlib import closing
from http.client import HTTPConnection

from benchmarks.lab import Lab
from benchmarks.progress import say
from benchmarks.results import KIB, OURS, Table
from informer.testing import FakeCluster

_TENANTS = "kubernetes.io/metadata.name notin (default, kube-node-lease, kube-public, kube-system)"
_PAGES = {"page": "a page of 100", "first": "the first page ever asked for", "sort": "sorting them all"}


def fill(cluster: FakeCluster, namespaces: list[str], each: int) -> None:
    with closing(HTTPConnection(cluster.url.removeprefix("http://"))) as http:

        def create(path: str, name: str, **content: object) -> None:
            http.request("POST", path, json.dumps({"metadata": {"name": name}, **content}).encode())
            reply = http.getresponse()
            body = reply.read()
            if reply.status != 201:
                raise RuntimeError(f"POST {path} gave {reply.status}: {body[:500]!r}")

        for namespace in namespaces:
            create("/api/v1/namespaces", namespace)
            for number in range(each):
                path = f"/api/v1/namespaces/{namespace}/configmaps"
                create(path, f"settings-{number}", data={"owner": namespace, "number": str(number)})
            cluster.requests.clear()


def allow_many_files() -> None:
    """Each watch takes a few descriptors in the fake, and the usual soft limit is 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def many(lab: Lab) -> Table:
    lab.close()  # The real server is not needed, and even idle it takes CPU.
    allow_many_files()

    each = lab.sizes.in_each_namespace
    names = [f"tenant-{number}" for number in range(lab.sizes.namespaces[1])]
    note = "From a FakeCluster, over plain HTTP."
    table = Table(f"Many namespaces, of {each} ConfigMaps each", note)
    with FakeCluster() as cluster:
        fill(cluster, names, each)
        say(f"  loaded {len(names) * each:,} ConfigMaps")
        for _ in lab.rounds():
            for key, count in zip(("few", "many"), lab.sizes.namespaces, strict=True):
                with lab.start(OURS, "configmaps", cluster.kubeconfig) as own:
                    sync = own.sync(count * each, namespace=names[:count])
                    rows = [
                        ("cpu", "CPU of the sync for each, ms", sync.cpu * 1e3),
                        ("memory", "memory for each, KiB", sync.memory / KIB),
                    ]
                    threads = own.meter.threads()
                    with own.meter.measuring() as lead:
                        own.call("lead")
                    label = "CPU of a new leader's catch-up and replay for each, ms"
                    rows.append(("catch-up", label, lead.cpu * 1e3))
                table.add(f"threads {key}", f"{count} namespaces: threads", threads)
                for row, label, figure in rows:
                    table.add(f"{row} {key}", f"{count} namespaces: {label}", figure / count)
            with lab.start(OURS, "configmaps", cluster.kubeconfig, module="service") as service:
                with service.meter.measuring() as by_label:
                    service.call("sync_by_label", count=len(names) * each, selector=_TENANTS)
                label = f"{len(names)} namespaces by label: CPU of the sync for each, ms"
                table.add("by label", label, by_label.cpu * 1e3 / len(names))
                found = service.call("page")
            for row, what in _PAGES.items():
                table.add(row, f"Of {len(names) * each:,} objects, {what}, ms", found[row] * 1e3)
    return table
