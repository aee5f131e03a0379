"""A controller that a test scripts."""

import itertools

from informer import Controller
from tests.support.waiting import eventually

FINALIZER = "example.com/cleanup"

_numbers = itertools.count()


class FinalizesIfAsked(Controller):
    """Has `finalize` only when it is given a finalizer, as the one without the other is a TypeError."""

    def __new__(cls, *args, finalizer=None, **options):
        lacking = {} if finalizer else {"finalize": Controller.finalize}
        return super().__new__(type(cls.__name__, (cls,), lacking))


class Scripted(FinalizesIfAsked):
    """Notes each call, and then runs the function of that name which it was given, with itself first."""

    def __init__(self, informer, reconcile=None, *, finalize=None, needs=None, **options):
        self.calls, self.finalized = [], []
        self._reconcile, self._finalize, self._needs = reconcile, finalize, needs
        self._sentinels = set()
        super().__init__(informer, **options)

    def reconcile(self, key, obj):
        if "sentinel-" in key:
            return self._sentinels.add(key)
        self.calls.append((key, obj))
        return self._reconcile and self._reconcile(self, key, obj)

    def finalize(self, obj):
        self.finalized.append(obj)
        return self._finalize and self._finalize(self, obj)

    def needs_finalizer(self, obj):
        return self._needs is None or self._needs(obj)

    @property
    def names(self):
        return [key.rpartition("/")[2] for key, _ in self.calls]

    def wait_for(self, count):
        eventually(lambda: len(self.calls) >= count)

    def drain(self):
        """With one worker: returns once the running key is done, and has run again if it was free to."""
        for _ in range(2):
            name = f"sentinel-{next(_numbers)}"
            try:
                self.enqueue(sentinel := f"nowhere/{name}")
            except ValueError:  # the informer has its own namespaces, or is of a cluster-scoped kind
                self.enqueue(sentinel := "/".join([*(self.informer.namespaces or [])[-1:], name]))
            eventually(lambda: sentinel in self._sentinels)


def problems(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "informer" and each.levelno >= 30]
