import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from informer._cli import main
from tests.support.waiting import eventually


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def informer(capsys):
    """Runs a command that ends by itself, in this process, which is far cheaper than another."""

    def run(*arguments):
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


class Output:
    """What a process has written to a pipe or a terminal so far."""

    def __init__(self, descriptor):
        self.descriptor = descriptor
        self._read = b""

    @property
    def text(self):
        with contextlib.suppress(OSError):  # a terminal's way of saying that its other end has closed
            while select.select([self.descriptor], [], [], 0)[0] and (
                piece := os.read(self.descriptor, 1 << 16)
            ):
                self._read += piece
        return self._read.decode(errors="replace")

    def wait_for(self, text):
        try:
            eventually(lambda: text in self.text, timeout=60)
        except AssertionError:
            pytest.fail(f"{text!r} is not in {self.text!r}")
        return self.text

    def close(self):
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None


@pytest.fixture
def spawn():
    """Starts `python -m informer`. The process has `out` and `err`, which on a terminal are one."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, terminal=False, **variables):
            ends = [pty.openpty()] if terminal else [os.pipe(), os.pipe()]
            inherited = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "PYTHONUNBUFFERED")}
            process = subprocess.Popen(
                [sys.executable, "-m", "informer", *map(str, arguments)],
                stdin=ends[0][1] if terminal else subprocess.DEVNULL,
                stdout=ends[0][1],
                stderr=ends[-1][1],
                env={**inherited, "TERM": "xterm", **variables},
            )
            outputs = [Output(ours) for ours, _ in ends]
            for output, (_, theirs) in zip(outputs, ends, strict=True):
                os.close(theirs)
                stack.callback(output.close)
            stack.callback(process.wait)
            stack.callback(process.kill)
            process.out, process.err = outputs[0], outputs[-1]
            return process

        # A shell starts background jobs with SIGINT ignored, and children inherit that, but not a handler.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        yield start
