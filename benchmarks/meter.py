"""Reads a process's CPU time and memory from outside, in the same way for Python and for Go. Linux only."""

from __future__ import annotations

import os
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path


@dataclass
class Usage:
    """Seconds and bytes. `memory` and `peak` are above `baseline`."""

    cpu: float = 0
    wall: float = 0
    memory: float = 0
    peak: float = 0
    baseline: float = 0

    def above(self, empty_runs: list[Usage]) -> Usage:
        """What the objects added, for a program whose start-up cannot be kept out of the measurement."""
        empty = Usage(*map(statistics.median, zip(*map(astuple, empty_runs), strict=True)))
        memory, peak = self.memory - empty.memory, self.peak - empty.memory
        return Usage(self.cpu - empty.cpu, self.wall - empty.wall, memory, peak, self.baseline + empty.memory)


class Meter:
    def __init__(self, pid: int) -> None:
        self._pid = pid

    def cpu(self) -> float:
        # The clock that clock_getcpuclockid() names. /proc counts only in steps of 10 ms.
        return time.clock_gettime(~self._pid << 3 | 2)

    def _status(self, field: str) -> int:
        lines = Path(f"/proc/{self._pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))

    def resident(self) -> int:
        return self._status("VmRSS") * 1024

    def peak(self) -> int:
        return self._status("VmHWM") * 1024

    def threads(self) -> int:
        return self._status("Threads")

    def wait_until_quiet(self) -> None:
        """Return once the process has used under 2% of a core for a moment, or after 10 s."""
        for _ in range(100):
            before = self.cpu()
            time.sleep(0.1)
            if self.cpu() - before < 0.002:
                return

    @contextmanager
    def measuring(self) -> Iterator[Usage]:
        """What the block costs the process, including any work that trails behind it."""
        Path(f"/proc/{self._pid}/clear_refs").write_text("5")  # Resets the peak.
        usage = Usage(baseline=self.resident())
        cpu, began = self.cpu(), time.monotonic()
        yield usage
        usage.wall = time.monotonic() - began
        self.wait_until_quiet()
        usage.cpu = self.cpu() - cpu
        usage.memory = self.resident() - usage.baseline
        usage.peak = max(self.peak() - usage.baseline, usage.memory)

    @contextmanager
    def paused(self) -> Iterator[None]:
        os.kill(self._pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._pid, signal.SIGCONT)
