"""A contender's process, seen from the suite. contenders/protocol.py is the other end."""

from __future__ import annotations

import json
import select
import subprocess
from pathlib import Path
from typing import Any, Self

from benchmarks.meter import Meter, Usage

ROOT = Path(__file__).parents[1]
_PATIENCE = 300


class Remote:
    def __init__(self, python: Path, module: str, env: dict[str, str]) -> None:
        self._module = module
        self._process = subprocess.Popen(
            [python, "-P", "-m", f"benchmarks.contenders.{module}"],
            cwd=ROOT,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.meter = Meter(self._process.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._process:
            self._process.kill()

    def call(self, method: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], _PATIENCE)[0]:
            raise RuntimeError(f"{self._module}.{method} did not finish within {_PATIENCE} s")
        if not (reply := self._process.stdout.readline()):
            raise RuntimeError(f"{self._module}.{method} failed: its traceback is above")
        return json.loads(reply)

    def sync(self, count: int, **options: Any) -> Usage:
        """From the start of the informer until a handler has seen `count` objects."""
        with self.meter.measuring() as usage:
            self.call("sync", count=count, **options)
        return usage
