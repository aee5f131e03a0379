"""What every part of the suite works with: the server, the contenders and the sizes."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import peers
from benchmarks.progress import say
from benchmarks.remote import ROOT, Remote
from benchmarks.results import CLOUDCOIL, FLOOR, FREE_THREADED, KOPF, OFFICIAL, OURS
from benchmarks.server import Server
from benchmarks.sizes import Sizes

_MODULES = {
    OURS: "ours",
    FREE_THREADED: "ours",
    OFFICIAL: "official",
    KOPF: "kopf_index",
    CLOUDCOIL: "coil",
    FLOOR: "floor",
}


class Lab:
    def __init__(self, sizes: Sizes, *, quick: bool, with_peers: bool) -> None:
        self.sizes = sizes
        self.with_peers = with_peers
        self._server: Server | None = None
        self.pythons = {OURS: Path(sys.executable)}
        self.free_threaded = peers.free_threaded(install=not quick) if with_peers else None
        if with_peers:
            common = peers.common()
            self.pythons |= {OFFICIAL: common, KOPF: common, FLOOR: Path(sys.executable)}
            if python := peers.cloudcoil(install=not quick):
                self.pythons[CLOUDCOIL] = python

    @property
    def server(self) -> Server:
        if self._server is None:
            say("  starting the control plane")
            self._server = Server(self.sizes)
        return self._server

    def close(self) -> None:
        """Stop the server. The next use starts an empty one."""
        server, self._server = self._server, None
        if server:
            server.close()

    def rounds(self) -> Iterator[int]:
        for number in range(self.sizes.rounds):
            say(f"  round {number + 1} of {self.sizes.rounds}")
            yield number

    @contextmanager
    def start(
        self, name: str, kind: str = "pods", kubeconfig: Path | None = None, *, module: str = ""
    ) -> Iterator[Remote]:
        """A fresh process that has done its imports and its first request, and is idle."""
        kubeconfig = kubeconfig or self.server.cluster.kubeconfig
        with Remote(self._python(name), module or _MODULES[name], self._environment(name)) as remote:
            remote.call("connect", kubeconfig=str(kubeconfig), kind=kind)
            yield remote

    def output(self, name: str, script: str) -> str:
        """What a script prints in a fresh interpreter of that contender's."""
        command = [self._python(name), "-P", "-c", script]
        return subprocess.check_output(command, env=self._environment(name), text=True).strip()

    def _python(self, name: str) -> Path:
        if name == FREE_THREADED and self.free_threaded:
            return self.free_threaded
        return self.pythons[name] if name in _MODULES else peers.common()

    def _environment(self, name: str) -> dict[str, str]:
        kept = {key: value for key, value in os.environ.items() if not key.upper().endswith("_PROXY")}
        if name == FREE_THREADED:
            kept["PYTHON_GIL"] = "0"  # or a compiled module that does not vouch for itself turns the GIL on
        return kept | {"PYTHONPATH": str(ROOT)}
