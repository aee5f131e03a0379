"""Runs a script from the manual, and sends it SIGTERM once its run() leads and has replayed."""

import os
import runpy
import signal
import sys

from informer import Subscription
from informer._manager import health
from informer._manager.run import _Process

is_serving, serve = _Process.is_serving, health.serve


def end_once_replayed(process):
    consumers = [each for view in process._views() for each in view._all_consumers()]
    feeds = [each._feed for each in consumers if isinstance(each, Subscription)]
    leads = all(elector.is_leader for elector in process._electors)
    if leads and all(feed.closed or feed.replayed() for feed in feeds) and not process.signalled:
        os.kill(os.getpid(), signal.SIGTERM)
    return is_serving(process)


if __name__ == "__main__":
    _Process.is_serving = end_once_replayed
    health.serve = lambda host, port, routes: serve("127.0.0.1", 0, routes)  # the page's port may be taken
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
