"""What all contenders share. It needs only the standard library, because each has its own environment."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path


class Tally:
    """The handler: it counts its calls, and notes the time of each once asked to.

    Only the handler's thread writes to it between expect() and the end of wait().
    """

    def __init__(self, count: int) -> None:
        self.times: list[float] | None = None
        self._left = count
        self._done = threading.Event()

    def __call__(self, *_: object) -> None:
        if self.times is not None:
            self.times.append(time.monotonic())
        self._left -= 1
        if not self._left:
            self._done.set()

    def expect(self, count: int) -> None:
        self.times, self._left = [], count
        self._done.clear()

    def wait(self) -> None:
        if not self._done.wait(240):
            raise TimeoutError(f"the handler still lacks {self._left} calls")


class Contender:
    """Each also has connect(kubeconfig, kind), and sync(count, namespace) which returns on the last add."""

    tallies: list[Tally]

    def tally(self, count: int) -> Tally:
        self.tallies = [Tally(count)]
        return self.tallies[0]

    def expect(self, count: int) -> None:
        for tally in self.tallies:
            tally.expect(count)

    def wait(self) -> None:
        for tally in self.tallies:
            tally.wait()

    def arrivals(self) -> list[float]:
        """When each event had reached every handler. All processes share the monotonic clock."""
        return [max(times) for times in zip(*(tally.times or [] for tally in self.tallies), strict=True)]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def best(measure: Callable[[], float]) -> float:
    """For what takes so little time that one hiccup of the machine would double it."""
    return min(measure() for _ in range(5))


def login(kubeconfig: str) -> tuple[str, str, str]:
    """The server, CA file and token in a ControlPlane's kubeconfig."""
    config = json.loads(Path(kubeconfig).read_text())
    cluster = config["clusters"][0]["cluster"]
    return cluster["server"], cluster["certificate-authority"], config["users"][0]["user"]["token"]


def serve(contender: Contender) -> None:
    """Call one method for each line of input. It exits without waiting for the contender's threads."""
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        for line in sys.stdin:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(contender, method)(**arguments)), file=replies, flush=True)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
