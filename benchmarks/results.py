"""The raw figures, kept as JSON so that one part can be measured again without the rest."""

from __future__ import annotations

import statistics
from pathlib import Path

import msgspec

OURS, CLIENT_GO, OFFICIAL = "kube-informer", "client-go", "official"
CLOUDCOIL, KOPF, FLOOR = "cloudcoil", "kopf", "floor"
CONTENDERS = (OURS, CLIENT_GO, OFFICIAL, CLOUDCOIL, KOPF, FLOOR)
KIB, MIB = 1 << 10, 1 << 20


class Row(msgspec.Struct):
    label: str
    samples: dict[str, list[float]] = {}  # For each contender.


class Table(msgspec.Struct):
    """What one part measured."""

    title: str
    note: str = ""
    rows: dict[str, Row] = {}
    setting: str = ""  # The machine and the versions.
    date: str = ""

    def add(self, key: str, label: str, value: float, contender: str = OURS) -> None:
        self.rows.setdefault(key, Row(label)).samples.setdefault(contender, []).append(round(value, 6))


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
