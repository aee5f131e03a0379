"""A controller that acts on two informers, and the check that it never acts on a cache known to be stale.

The check goes by cause and effect, and allows no margin of time.

1. A witness keeps raising the serial of one object of each kind, the mark, straight at the API server.
2. After each write it asks each informer for its status. If one is `retrying`, the witness keeps a Failure:
   the informer's error, and the serial that the server had stored before then.
3. The witness then enqueues a new key, a probe. The controller can only decide to reconcile that key after
   the Failure was seen. The same holds for any key whose last reconcile ended after the Failure was seen.
4. Such a reconcile must not find the informer still `retrying` with that very error. It must also find the
   mark at that serial or later, because every read of the server after the failure shows it.

A fault that begins after the controller's decision, or a watch that is behind with no error, gives no
Failure for that reconcile, and so no alarm.

_lock guards the witness's counts, `violations`, _failures, _seen_before and _is_suspended.
"""

import contextlib
import itertools
import threading
from collections import Counter
from typing import NamedTuple

from informer import ApiError, Controller, NotFound, Unreachable

SWEPT_NAMESPACE = "swept"
SWEPT_KINDS = {"configmaps": "ConfigMap", "secrets": "Secret"}
MARK = "mark"
_WITNESS_EVERY = 0.15  # seconds


def swept_object(kind, name, **annotations):
    metadata = {"name": name, "namespace": SWEPT_NAMESPACE, "annotations": annotations}
    return {"apiVersion": "v1", "kind": SWEPT_KINDS[kind], "metadata": metadata}


def is_for_the_sweeper(request):
    return f"/namespaces/{SWEPT_NAMESPACE}/" in request.path


class Failure(NamedTuple):
    error: Exception
    serial: int


class Witness:
    def __init__(self, informers, direct_client):
        self.counts, self.violations = Counter(), []
        self._informers, self._client = informers, direct_client
        self._lock = threading.Lock()
        self._failures = {}  # by kind, the latest; replaced whole
        self._seen_before = {}  # by key, the failures that were seen before its next reconcile was decided
        self._is_suspended = False
        self._round = threading.Lock()  # held from a write of the marks until the probe is queued
        self._stored = dict.fromkeys(informers, 0)
        self._serials = itertools.count(1)
        self._failing = set()

    @contextlib.contextmanager
    def watching(self, controller):
        stop = threading.Event()

        def run():
            while not stop.wait(_WITNESS_EVERY):
                with self._round:
                    if not self._is_suspended:
                        self._look(controller)

        thread = threading.Thread(target=run, name="witness")
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def suspend(self, suspended):
        """A restore of etcd takes writes back, so what was stored before it proves nothing afterwards."""
        with self._round, self._lock:
            self._is_suspended, self._failures = suspended, {}
            self._stored = dict.fromkeys(self._informers, 0)
            self._seen_before.clear()

    def _look(self, controller):
        serial = next(self._serials)
        for kind in self._informers:
            with contextlib.suppress(ApiError, Unreachable):  # the server is down at times
                self._client.patch(
                    swept_object(kind, MARK), {"metadata": {"annotations": {"n": str(serial)}}}
                )
                self._stored[kind] = serial
        statuses = {kind: informer.status for kind, informer in self._informers.items()}
        failing = {kind for kind, status in statuses.items() if status.state == "retrying"}
        with self._lock:
            self.counts["rounds"] += 1
            if len(failing) == 1 and not self._failing:
                self.counts["failures of one informer"] += 1
            self._failing = failing
            if not failing:
                return
            self._failures = self._failures | {
                kind: Failure(statuses[kind].last_error, self._stored[kind]) for kind in failing
            }
            probe = f"{SWEPT_NAMESPACE}/probe-{serial}"
            self._seen_before[probe] = self._failures
        controller.enqueue(probe)

    @contextlib.contextmanager
    def judging(self, key, obj):
        """Goes around a reconcile, from its first line."""
        with self._lock:
            failures = self._seen_before.pop(key, {})
            self.counts["reconciles"] += 1
            self.counts["reconciles asked for during a failure"] += bool(failures) and "/probe-" in key
            for kind, failure in failures.items():
                if (wrong := self._what_is_wrong(self._informers[kind], failure)) is not None:
                    self.counts[wrong] += 1
                    if self.counts[wrong] <= 5:
                        self.violations.append(f"{key} was reconciled while the informer of {kind} {wrong}")
        try:
            yield
        finally:
            if obj is not None:
                with self._lock:
                    self._seen_before[key] = self._failures

    def _what_is_wrong(self, informer, failure):
        status = informer.status
        if status.state == "retrying" and status.last_error is failure.error:
            return "was retrying"
        if int(informer.get(f"{SWEPT_NAMESPACE}/{MARK}").annotations["n"]) < failure.serial:
            return f"had not caught up since it failed, and was {status.state}"
        return None

    def report(self):
        with self._lock:
            waiting = sum("/probe-" in key for key in self._seen_before)
            return {
                "counts": dict(self.counts),
                "violations": list(self.violations),
                "probes waiting": waiting,
            }


class Sweeper(Controller):
    """Deletes the Secrets that no ConfigMap names."""

    def __init__(self, factory, direct_client, **options):
        self.informers = {kind: factory.informer(kind, namespace=SWEPT_NAMESPACE) for kind in SWEPT_KINDS}
        self.witness = Witness(self.informers, direct_client)
        super().__init__(self.informers["secrets"], name="sweeper", workers=2, **options)
        self.watches(self.informers["configmaps"], lambda obj: f"{obj.namespace}/{obj.annotations['uses']}")

    def is_unused(self, secret):
        used = {each.annotations["uses"] for each in self.informers["configmaps"]}
        return secret is not None and secret.name not in used

    def reconcile(self, key, secret):
        with self.witness.judging(key, secret), contextlib.suppress(NotFound):
            if self.is_unused(secret):
                self.client.delete(secret)


class SweeperOnALoop(Sweeper):
    async def reconcile(self, key, secret):
        with self.witness.judging(key, secret), contextlib.suppress(NotFound):
            if self.is_unused(secret):
                await self.client.delete_async(secret)
