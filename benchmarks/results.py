"""The raw figures, kept as JSON so that one part can be measured again without the rest."""

from __future__ import annotations

import statistics
from pathlib import Path

import msgspec

OURS, FREE_THREADED, OFFICIAL = "kube-informer", "kube-informer, free-threaded", "official"
CLIENT_GO = "client-go, as kube-controller-manager"
CLOUDCOIL, KOPF, FLOOR = "cloudcoil", "kopf", "floor"
LIGHTKUBE, KUBERNETES_ASYNCIO = "lightkube", "kubernetes_asyncio"
_PEERS = CLIENT_GO, OFFICIAL, CLOUDCOIL, KOPF, LIGHTKUBE, KUBERNETES_ASYNCIO, FLOOR
CONTENDERS = (OURS, FREE_THREADED, *_PEERS)
KIB, MIB = 1 << 10, 1 << 20


class Row(msgspec.Struct, omit_defaults=True):
    label: str
    samples: dict[str, list[float]] = {}  # For each contender.


class Table(msgspec.Struct):
    """What one part measured."""

    title: str
    note: str = ""
    rows: dict[str, Row] = {}
    machine: str = ""
    versions: dict[str, str] = {}  # For each program that was installed for the run.
    date: str = ""
    peers_measured: str = ""  # When and on what, if the peers' figures are from an earlier run.

    def add(self, key: str, label: str, value: float, contender: str = OURS) -> None:
        self.rows.setdefault(key, Row(label)).samples.setdefault(contender, []).append(round(value, 6))

    def has_setting_of(self, other: Table) -> bool:
        """Whether both were measured on one machine, with the same version of each program that both had."""
        return self.machine == other.machine and all(
            other.versions.get(name, version) == version for name, version in self.versions.items()
        )

    def keep_peers_of(self, earlier: Table) -> None:
        for key, row in earlier.rows.items():
            for name, samples in row.samples.items():
                if name != OURS and key in self.rows:
                    self.rows[key].samples[name] = samples
                    self.peers_measured = earlier.peers_measured or f"{earlier.date} on {earlier.machine}"


class Results(msgspec.Struct):
    tables: dict[str, Table] = {}

    def median(self, part: str, key: str, contender: str = OURS) -> float:
        """Raises KeyError if it was not measured."""
        return statistics.median(self.tables[part].rows[key].samples[contender])

    @classmethod
    def load(cls, path: Path) -> Results:
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")
