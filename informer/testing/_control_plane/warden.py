"""The parent of a control plane's programs: `python warden.py FOLDER`.

The warden answers the requests of a `Supervisor`, one JSON object a line. When the test process ends in any
way, the warden kills its children and removes FOLDER.

The test process cannot clean up after its own SIGKILL. Linux's parent-death signal is not enough either,
because it fires as soon as the thread that started a program ends. The warden uses only the standard library,
so that it starts in milliseconds.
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
    """Have Linux kill this child process if the warden is killed.

    The signal fires when the parent's thread ends. That is safe here, because the warden has only one thread.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _answer(request: dict[str, Any], children: dict[int, subprocess.Popen[bytes]]) -> int | None:
    """Start a program and return its PID, or signal a program and return its exit status, if it has one."""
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
            os.waitpid(child.pid, os.WUNTRACED)  # Reply only when the program has really paused.
    return child.poll()


def _serve(children: dict[int, subprocess.Popen[bytes]]) -> None:
    pending = b""
    while data := os.read(0, 1 << 16):  # The input ends when the test process does.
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
