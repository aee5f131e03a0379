"""Runs a script from the manual, and sends it SIGTERM once its run() leads and has replayed."""

import os
import runpy
import signal
import sys
import threading
import time

from informer._manager import health
from informer._manager.run import _Process

working, serve = _Process.working, health.serve


def has_replayed(parts):
    listeners = [each for cache in parts.caches() for each in cache.subscribers()]
    replayed = all(each.closed or each.replayed() for each in listeners if each.name != "a stream")
    holding = all(shards.held for shards in parts.shards)
    return holding and all(elector.is_leader for elector in parts.electors) and replayed


def end_once_replayed(process):
    def end():
        while not process.signalled and not has_replayed(process.parts):
            time.sleep(0.01)
        if not process.signalled:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end, daemon=True).start()
    return working(process)


if __name__ == "__main__":
    _Process.working = end_once_replayed
    health.serve = lambda host, port, routes: serve("127.0.0.1", 0, routes)  # the page's port may be taken
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
