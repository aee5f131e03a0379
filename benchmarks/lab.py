"""What every part of the suite works with: the server, the contenders and the sizes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import peers
from benchmarks.progress import say
from benchmarks.remote import Remote
from benchmarks.results import CLOUDCOIL, FLOOR, KOPF, OFFICIAL, OURS
from benchmarks.server import Server
from benchmarks.sizes import Sizes

_MODULES = {OURS: "ours", OFFICIAL: "official", KOPF: "kopf_index", CLOUDCOIL: "coil", FLOOR: "floor"}


class Lab:
    def __init__(self, sizes: Sizes, *, quick: bool) -> None:
        self.sizes = sizes
        self._server: Server | None = None
        own, common = Path(sys.executable), peers.common()
        self.pythons = {OURS: own, OFFICIAL: common, KOPF: common, FLOOR: own}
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
    def start(self, name: str, kind: str = "pods", kubeconfig: Path | None = None) -> Iterator[Remote]:
        """A fresh process that has done its imports and its first request, and is idle."""
        kubeconfig = kubeconfig or self.server.cluster.kubeconfig
        with Remote(self.pythons[name], _MODULES[name]) as remote:
            remote.call("connect", kubeconfig=str(kubeconfig), kind=kind)
            yield remote
