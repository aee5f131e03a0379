"""Certificates and keys, which are either in a file or given inline.

Inline data stays in memory, so that a process that is killed leaves no key behind. It goes to disk in two
cases: for the moment in which `ssl` loads a key, and for the kubernetes package, which takes only paths.

_lock guards _known and each InlineFile's _path.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from informer._model.errors import ConfigError
from informer._runtime import fork

_lock = fork.lock()
_known: dict[bytes, InlineFile] = {}


class InlineFile:
    """The content of a PEM file, from a kubeconfig's `-data` field or from a plugin."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._path = ""

    def __repr__(self) -> str:
        return f"<InlineFile {hashlib.sha256(self.data).hexdigest()[:16]}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InlineFile) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def lasting_path(self) -> str:
        """A private file with this content. It is removed with this object, or at exit."""
        with _lock:
            if not os.path.exists(self._path):  # A cleaner of /tmp may have removed it.
                self._path = _write(self.data)
                weakref.finalize(self, _remove, self._path, os.getpid())
            return self._path


PemFile: TypeAlias = str | InlineFile  # a str is a path


class TlsFiles(NamedTuple):
    """The fields have the names that they have in a Configuration."""

    ssl_ca_cert: PemFile | None = None
    cert_file: PemFile | None = None
    key_file: PemFile | None = None


def inline_file(data: bytes) -> InlineFile:
    """An InlineFile that lasts until exit, as a program may copy its path from a Configuration."""
    with _lock:
        return _known.setdefault(data, InlineFile(data))


def content(file: PemFile) -> bytes:
    return file.data if isinstance(file, InlineFile) else Path(file).read_bytes()


@contextmanager
def on_disk(file: PemFile) -> Iterator[str]:
    """A path that is valid within the block."""
    if not isinstance(file, InlineFile):
        yield file
        return
    path = _write(file.data)
    try:
        yield path
    finally:
        _remove(path, os.getpid())


def _write(data: bytes) -> str:
    path = ""
    try:
        descriptor, path = tempfile.mkstemp(prefix="informer-", suffix=".pem")
        with open(descriptor, "wb") as file:
            file.write(data)
        return path
    except OSError as error:
        _remove(path, os.getpid())
        raise ConfigError(
            f"A certificate cannot be prepared ({error.strerror}). Inline data needs a writable "
            "temporary directory: set TMPDIR."
        ) from None


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's files alone.
        with suppress(OSError):
            os.remove(path)
