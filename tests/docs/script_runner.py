"""Runs a script from the manual. Once its run() has started every part and leads, it gets SIGTERM."""

import os
import runpy
import signal
import sys

from informer._control import health
from informer._control.run import _Process

is_serving, serve = _Process.is_serving, health.serve


def end_once_leading(process):
    if all(elector.is_leader for elector in process._electors) and not process.signalled:
        os.kill(os.getpid(), signal.SIGTERM)
    return is_serving(process)


if __name__ == "__main__":
    _Process.is_serving = end_once_leading
    health.serve = lambda host, port, routes: serve("127.0.0.1", 0, routes)  # the page's port may be taken
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
