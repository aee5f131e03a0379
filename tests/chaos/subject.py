"""The program under test. It has a process of its own, so its memory, threads and sockets are its alone.

It answers each line on stdin, a command, with a line of JSON.
"""

import asyncio
import gc
import json
import linecache
import os
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from pathlib import Path

import psutil

from informer import Client, Controller, InformerFactory, LeaderElector, Shards, adopt
from informer._transport.connections import IO_THREAD, REFLECTOR_THREAD, ConnectionPool
from tests.chaos.sweeper import Sweeper, SweeperOnALoop
from tests.support.objects import Recorder
from tests.support.waiting import eventually

KINDS = ("configmaps", "secrets")
PARENT_KIND, CHILD_KIND, ODD_KIND = "serviceaccounts", "configmaps", "controllerrevisions"
NAMESPACE = "chaos"
PAGE_SIZE = 10
HAIL_KIND, HAIL_LABEL = "secrets", {"hail": "yes"}
SHARDS = 4
TENANT_KIND, TENANT_LABEL = "podtemplates", {"tenant": "yes"}


def start_module(module, *args, **options):
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", module, *map(str, args)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=env, text=True, **options)


def idle_connections():
    """A pool keeps these for 50 s, so their number shows the latest burst of requests, and no leak."""

    async def count(thread):
        pools = [user for user in list(thread._running().users) if isinstance(user, ConnectionPool)]
        # A pool also lists the connections that the server has closed, until it opens another.
        return sum(not each.is_closing() for pool in pools for each in pool._idle)

    return sum(each.submit(count(each)).block() for each in (IO_THREAD, REFLECTOR_THREAD) if each._current)


def serial(obj):
    return int(obj.annotations["serial"])


def is_red(obj):
    return obj.labels["colour"] == "red"


def states(objects):
    return {obj.name: [obj.uid, obj.resource_version, serial(obj)] for obj in objects}


def versions(objects):
    return {obj.key: [obj.uid, obj.resource_version] for obj in objects}


def texts(odd_objects):
    readable = (obj for obj in odd_objects if not obj.name.startswith("deep"))
    return {obj.name: [obj.uid, obj.resource_version, obj.to_dict()["data"]["text"]] for obj in readable}


INDEXES = {"colour": lambda obj: obj.labels["colour"], "serial": serial}


def child_of(parent):
    """A ConfigMap with a generated name, and with what the checks look for in each. None gives an orphan."""
    metadata = {
        "generateName": "child-",
        "namespace": NAMESPACE,
        "labels": {"colour": "green"} | ({"parent": parent.name} if parent else {}),
        "annotations": {"serial": "0", "replaces": ""},
    }
    body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
    return adopt(body, parent) if parent else body


class OneChildEach(Controller):
    def __init__(self, factory, **options):
        self.brood = factory.informer(CHILD_KIND, namespace=NAMESPACE)
        super().__init__(
            factory.informer(PARENT_KIND, namespace=NAMESPACE), name="one-child-each", workers=4, **options
        )
        self.owns(self.brood)

    def lacks_a_child(self, parent):
        return parent is not None and not self.brood.list(label_selector=f"parent={parent.name}")

    def reconcile(self, key, parent):
        if self.lacks_a_child(parent):
            self.client.create(child_of(parent))


class OneChildEachOnALoop(OneChildEach):
    async def reconcile(self, key, parent):
        if self.lacks_a_child(parent):
            await self.client.create_async(child_of(parent))


class Checker(Recorder):
    """A Recorder that keeps no history, and also notes a step back, or with `every_step`, one left out."""

    restoring = False

    def __init__(self, *, every_step=False, pause=0):
        super().__init__()
        self.deltas = deque(maxlen=0)
        self.causes = Counter()
        self._every_step, self._pause = every_step, pause

    def on_delta(self, delta):
        if delta.type == "MODIFIED" and delta.cause != "resync":
            went_back = serial(delta.object) <= serial(delta.old) and not Checker.restoring
            skipped = delta.object.annotations["replaces"] != delta.old.resource_version
            if went_back or (skipped and self._every_step and delta.cause == "watch"):
                self.faults.append((delta.old, delta))
        super().on_delta(delta)
        self.causes[delta.cause] += 1
        # On the whole it keeps up, but it stalls long enough for its queue to merge.
        time.sleep(self._pause * (100 if self.causes.total() % 50 == 0 else 1))


class Watched:
    def __init__(self, informer, elector):
        self.informer = informer
        for name, by in INDEXES.items():
            informer.add_index(name, by)
        self.handlers = {}
        self._add("plain", Checker(every_step=True), max_backlog=None)
        self._add("slow", Checker(pause=0.01), max_backlog=3)
        self._add("red", Checker(), where=is_red, resync=2)
        self.handlers["leader"] = Checker(every_step=True)
        self._elector, self._gated = elector, None
        self.follow_leader(True)

    def follow_leader(self, wanted):
        if self._gated is None and wanted:
            handler = self.handlers["leader"]
            self._gated = self.informer.add_handler(handler, leader=self._elector, replay_deletes_within=5)
        elif self._gated is not None and not wanted:
            self._gated.cancel()
            self._gated = None

    def _add(self, name, handler, **options):
        self.handlers[name] = handler
        self.informer.add_handler(handler, **options)

    def views(self):
        informer = self.informer
        views = {name: states(handler.objects.copy().values()) for name, handler in self.handlers.items()}
        if self._gated is None:
            del views["leader"]
        for name in INDEXES:
            values = informer.index_values(name)
            views[f"index {name}"] = {str(value): states(informer.by_index(name, value)) for value in values}
        return {"cache": states(informer), **views}


class Commands:
    def __init__(self, factory, elector, controller, sweeper, shards):
        self._sweeper = sweeper
        self._elector, self._controller, self._shards = elector, controller, shards
        self._odd, self._odd_handler = factory.informer(ODD_KIND, namespace=NAMESPACE), Recorder()
        self._odd_handler.deltas = deque(maxlen=0)
        self._odd.add_handler(self._odd_handler)
        self._kinds = {kind: Watched(factory.informer(kind, namespace=NAMESPACE), elector) for kind in KINDS}
        if shards is not None:
            self._kinds["hail"] = Watched(factory.informer(HAIL_KIND, namespace_selector=HAIL_LABEL), elector)
        self._tenants = factory.informer(TENANT_KIND, namespace_selector=TENANT_LABEL)
        self._tenant_handlers = {"plain": Recorder(), "leader": Recorder()}
        for name, handler in self._tenant_handlers.items():
            handler.deltas = deque(maxlen=0)
            self._tenants.add_handler(
                handler, leader=elector if name == "leader" else None, replay_deletes_within=0
            )
        factory.wait_for_sync()

    def tenants(self):
        held = {name: handler.objects.copy().values() for name, handler in self._tenant_handlers.items()}
        views = {name: versions(objects) for name, objects in {"cache": self._tenants, **held}.items()}
        return {
            "views": views,
            "namespaces": self._tenants.namespaces,
            "skipped": list(self._tenants.skipped),
        }

    def views(self):
        odd = {"cache": texts(self._odd), "plain": texts(self._odd_handler.objects.copy().values())}
        return {ODD_KIND: odd} | {kind: watched.views() for kind, watched in self._kinds.items()}

    def has_handled(self, kind, key, version):
        obj = self._kinds[kind].handlers["plain"].objects.get(key)
        return obj is not None and obj.resource_version == version

    def sweeps(self):
        return self._sweeper.witness.report()

    def swept_status(self, kind):
        status = self._sweeper.informers[kind].status
        return {"state": status.state, "code": getattr(status.last_error, "status", None)}

    def sweeper_has_seen(self, key, uid):
        config_map = self._sweeper.informers["configmaps"].get(key)
        return config_map is not None and config_map.uid == uid

    def finish_reconciles(self, timeout):
        eventually(lambda: self._shards is None or len(self._shards.held) == SHARDS, timeout)
        self._controller.wait_idle(timeout)

    def all_watch(self):
        return all(
            each.status.state == "watching"
            for each in (self._tenants, *(w.informer for w in self._kinds.values()))
        )

    def status(self):
        informers = {kind: watched.informer for kind, watched in self._kinds.items()} | {ODD_KIND: self._odd}
        informers |= {f"swept {kind}": informer for kind, informer in self._sweeper.informers.items()}
        statuses = {kind: repr(informer.status) for kind, informer in informers.items()}
        return statuses | ({} if self._shards is None else {"shards": sorted(self._shards.held)})

    def figures(self):
        linecache.clearcache()  # The first traceback that is logged reads its source files into this.
        gc.collect()
        workers = sum(thread.name == "informer cache worker" for thread in threading.enumerate())
        process = psutil.Process()
        handlers = [(name, each) for kind in self._kinds.values() for name, each in kind.handlers.items()]
        return {
            "faults": [
                f"{name}: {fault}"
                for name, handler in [*handlers, *self._tenant_handlers.items()]
                for fault in handler.faults
            ],
            "sweeps": self.sweeps(),
            "deltas": sum((handler.causes.copy() for _, handler in handlers), Counter()),
            "terms": self._kinds[KINDS[0]].handlers["leader"].replays,
            "cpu": time.process_time(),
            "resident KiB": process.memory_info().rss // 1024,
            "heap blocks": sys.getallocatedblocks(),
            "threads": threading.active_count() - workers,
            "cache workers": workers,
            "sockets and files": process.num_fds() - (idle := idle_connections()),
            "idle connections": idle,
        }

    def relist(self, kind):
        (self._odd if kind == ODD_KIND else self._kinds[kind].informer).relist()

    def resign(self):
        self._elector.stop()
        self._elector.start()

    def restoring(self, restoring):
        """Meanwhile no handler is gated: a new term's catch-up would hide an unnoticed restore."""
        Checker.restoring = restoring
        self._sweeper.witness.suspend(restoring)
        for watched in self._kinds.values():
            watched.follow_leader(not restoring)


def compute_for_ever():
    while True:
        sum(number * number for number in range(1000))


def answer(factory, elector, controller, sweeper, shards):
    commands = Commands(factory, elector, controller, sweeper, shards)
    with sweeper.witness.watching(sweeper):
        for line in sys.stdin:
            name, *args = json.loads(line)
            print(json.dumps(getattr(commands, name)(*args)), flush=True)


async def answer_beside(factory, elector, shards, direct_client):
    await factory.client.get_async("namespaces", NAMESPACE)  # a late import of aiohttp would pass for a leak
    async with (
        shards,
        OneChildEachOnALoop(factory, leader=shards) as controller,
        SweeperOnALoop(factory, direct_client, leader=shards) as sweeper,
    ):
        await asyncio.to_thread(answer, factory, elector, controller, sweeper, shards)


def main(kubeconfig, direct_kubeconfig, *modes):
    """A dense run has the hail's informer too, and its controllers are async and sharded."""
    direct_client = Client.from_kubeconfig(direct_kubeconfig)  # the witness's, which no proxy breaks
    client = Client.from_kubeconfig(kubeconfig)
    options = {
        "namespace": NAMESPACE,
        "client": client,
        "lease_duration": 4,
        "renew_deadline": 3,
        "retry_period": 0.5,
    }
    if "busy" in modes:
        threading.Thread(target=compute_for_ever, daemon=True).start()
    with (
        InformerFactory(client, watch_timeout=2, page_size=PAGE_SIZE) as factory,
        LeaderElector("chaos", **options) as elector,
    ):
        if "dense" in modes:
            shards = Shards("children", count=SHARDS, **options)
            asyncio.run(answer_beside(factory, elector, shards, direct_client))
        else:
            with OneChildEach(factory) as controller, Sweeper(factory, direct_client) as sweeper:
                answer(factory, elector, controller, sweeper, None)


class Subject:
    """The other end: starts that process, and asks it."""

    def __init__(self, kubeconfig, direct_kubeconfig, modes):
        self._process = start_module(
            __name__, kubeconfig, direct_kubeconfig, *modes, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def ask(self, *command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, "the informer's process has died"
        return json.loads(reply)

    def finish(self):
        self._process.stdin.close()
        assert self._process.wait(60) == 0, "the informer's process did not stop cleanly"

    def close(self):
        with self._process:
            self._process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
