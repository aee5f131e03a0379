"""Writers that keep creating, changing and deleting a few names, straight at the API server."""

import base64
import contextlib
import itertools
import random
import threading

from informer import ApiError, NotFound, Unreachable
from tests.chaos.subject import HAIL_KIND, KINDS, NAMESPACE
from tests.support.waiting import eventually

_NAMES = [f"object-{number}" for number in range(120)]
_PAUSE = 0.08


class Writer:
    def __init__(self, client, kind, seed, namespaces=(NAMESPACE,)):
        self._homes = dict(zip(_NAMES[: 40 * len(namespaces)], itertools.cycle(namespaces)))
        self.writes = 0
        self.turn = threading.RLock()  # held for each write, and by whoever needs the server to stand still
        self._client, self._kind = client, kind
        self._random = random.Random(f"{seed} {kind}")
        self._serials = itertools.count()
        self._stop = threading.Event()
        for name in self._homes:
            self._write(name)
        self._thread = threading.Thread(target=self._run, name="writer")
        self._thread.start()

    def close(self):
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(_PAUSE):
            with self.turn, contextlib.suppress(ApiError, Unreachable):
                self._write(self._random.choice(list(self._homes)))
                self.writes += 1

    def _write(self, name):
        try:
            old = self._client.get(self._kind, name, self._homes[name])
        except NotFound:
            self._client.create(self._body(name, ""))
            return
        chance = self._random.random()
        if chance > 0.2:
            self._client.update(self._body(name, old.resource_version))
            return
        self._client.delete(old)
        if chance > 0.1:
            self._client.create(self._body(name, ""))

    def _body(self, name, replaces):
        """The server takes it only in place of that very version, so a handler can tell if it missed one."""
        metadata = {
            "name": name,
            "namespace": self._homes[name],
            "resourceVersion": replaces,
            "labels": {"colour": self._random.choice(["red", "green", "blue"])},
            "annotations": {"serial": str(next(self._serials)), "replaces": replaces},
        }
        kind = {"configmaps": "ConfigMap", "secrets": "Secret"}[self._kind]
        filler = base64.b64encode(self._random.randbytes(self._random.randrange(300, 3000))).decode()
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": {"filler": filler}}


class Writers:
    def __init__(self, client, seed, hail_namespaces=()):
        self._writers = [Writer(client, kind, seed) for kind in KINDS]
        self.in_the_hail = [Writer(client, HAIL_KIND, seed, hail_namespaces)] if hail_namespaces else []

    @property
    def writes(self):
        return sum(writer.writes for writer in self._writers + self.in_the_hail)

    def wait_for(self, count):
        """Until each has written so many times more."""
        goals = [(writer, writer.writes + count) for writer in self._writers]
        eventually(lambda: all(writer.writes >= goal for writer, goal in goals), timeout=120)

    @contextlib.contextmanager
    def paused(self, which=None):
        with contextlib.ExitStack() as stack:
            for writer in self._writers + self.in_the_hail if which is None else which:
                stack.enter_context(writer.turn)
            yield

    def close(self):
        for writer in self._writers + self.in_the_hail:
            writer.close()
