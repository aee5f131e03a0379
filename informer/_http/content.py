"""The body of a reply: its compression, and the limits on its size. Nothing here opens a socket."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from informer._http.failures import BadReply

try:
    from isal import isal_zlib as zlib  # Twice as fast, but not built for every processor.
except ImportError:
    import zlib  # type: ignore[no-redef]

# Large enough to spread the cost of a call, small enough to stay in the processor's cache.
PIECE_BYTES = 256 * 1024
MAX_REPLY_BYTES = 256 * 1024 * 1024
# A refusal can quote the whole request, which the server limits to 3 MiB, with escapes.
MAX_REFUSAL_BYTES = 16 * 1024 * 1024
# The most of one reply that is held, as it came, before any of it is worked on.
READ_AHEAD_BYTES = 64 * 1024 * 1024


class Inflater:
    """Undoes gzip as the data arrives, in pieces of at most `PIECE_BYTES`."""

    def __init__(self) -> None:
        self._member: Any = None  # A gzip body may have several members.

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = True
        while more:
            member = self._member = self._member or zlib.decompressobj(wbits=31)
            try:
                piece = member.decompress(data, PIECE_BYTES)
            except zlib.error:  # type: ignore[misc]  # The stubs of isal type it as an instance.
                raise BadReply("the reply's gzip data is corrupt") from None
            if member.eof:
                data, self._member = member.unused_data, None
                more = bool(data)
            else:
                data = member.unconsumed_tail
                more = bool(data) or len(piece) == PIECE_BYTES
            if piece:
                yield piece

    def finish(self) -> None:
        if self._member is not None:
            raise BadReply("the reply's gzip data is cut short")


def inflater_for(headers: Mapping[bytes, bytes]) -> Inflater | None:
    encoding = headers.get(b"content-encoding", b"identity").strip().lower()
    if encoding not in (b"gzip", b"identity"):
        raise BadReply("the reply has a Content-Encoding that was not asked for")
    return Inflater() if encoding == b"gzip" else None


class WholeBody:
    """Gathers the pieces of a body, up to a limit."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._pieces: list[bytes] = []
        self._size = 0

    def add(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size > self._max_bytes:
            raise BadReply(f"the reply is larger than the limit of {self._max_bytes:,} bytes")
        self._pieces.append(piece)

    def join(self) -> bytes:
        return b"".join(self._pieces)
