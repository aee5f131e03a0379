"""The parent of a control plane's processes: `python warden.py FOLDER`.

It answers one JSON request a line. When its owner goes, by whatever means, it kills its children and removes
FOLDER. The owner cannot do that after a SIGKILL, and Linux's parent-death signal alone would fire as soon as
the starting thread ended. It uses only the standard library, so that it starts in milliseconds.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    """Covers the warden's own SIGKILL. It has one thread, so here the signal means what it says."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _answer(request: dict[str, Any], children: dict[int, subprocess.Popen[bytes]]) -> int | None:
    if "command" in request:
        with open(request["log"], "wb") as log:
            child = subprocess.Popen(
                request["command"],
                env=request["env"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=_die_with_parent,
            )
        children[child.pid] = child
        return child.pid
    child = children[request["pid"]]
    if request["signal"] and child.poll() is None:
        child.send_signal(request["signal"])
        if request["signal"] == signal.SIGSTOP:
            os.waitpid(child.pid, os.WUNTRACED)
    return child.poll()


def _serve(children: dict[int, subprocess.Popen[bytes]]) -> None:
    pending = b""
    while data := os.read(0, 1 << 16):  # The input ends when the owner does.
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            request = json.loads(line)
            try:
                reply = {"id": request["id"], "value": _answer(request, children)}
            except OSError as error:
                reply = {"id": request["id"], "error": str(error)}
            os.write(1, json.dumps(reply).encode() + b"\n")


def main(folder: str) -> None:
    children: dict[int, subprocess.Popen[bytes]] = {}
    endings = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    try:
        for number in endings:
            signal.signal(number, lambda *_: sys.exit())
        _serve(children)
    except BrokenPipeError:
        pass
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_IGN)
        for child in children.values():
            child.kill()
        for child in children.values():
            child.wait()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
