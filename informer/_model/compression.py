"""Compressing cached bodies, with an earlier object of the same informer as the dictionary."""

from __future__ import annotations

import zstandard

# A compressor costs about as much memory as this saves, so small informers go without.
_PLAIN_BYTES = 96 * 1024
_DICTIONARY_BYTES = 16 * 1024
_MIN_BODY_BYTES = 128
# Negative levels only look for repeats, which is most of the gain with a dictionary, for half the CPU.
_LEVEL_WITH_DICTIONARY = -5
_LEVEL_ALONE = 1


class Codec:
    """One thread compresses and any may decompress.

    There is no lock: a reader takes a decompressor out of _idle, and list.pop is atomic.
    """

    __slots__ = ("_compress", "_dictionary", "_idle")

    def __init__(self, sample: bytes | None) -> None:
        self._dictionary, level = None, _LEVEL_ALONE
        if sample is not None:
            level = _LEVEL_WITH_DICTIONARY
            self._dictionary = zstandard.ZstdCompressionDict(sample, zstandard.DICT_TYPE_RAWCONTENT)
            self._dictionary.precompute_compress(level=level)
        self._compress = zstandard.ZstdCompressor(level, self._dictionary, write_dict_id=False).compress
        self._idle: list[zstandard.ZstdDecompressor] = []

    def compress(self, body: bytes) -> bytes:
        # The result still sits in a buffer as large as the input; a copy is only as large as itself.
        return memoryview(self._compress(body)).tobytes()

    def decompress(self, packed: bytes) -> bytes:
        try:
            decompressor = self._idle.pop()
        except IndexError:
            decompressor = zstandard.ZstdDecompressor(self._dictionary)
        body = decompressor.decompress(packed)
        self._idle.append(decompressor)
        return body


class Packer:
    """Decides how one reflector's bodies are held. Not for several threads."""

    def __init__(self, *, confidential: bool) -> None:
        self._confidential = confidential
        self._codec: Codec | None = None
        self._plain_bytes = 0

    def pack(self, body: bytes) -> tuple[bytes, Codec | None]:
        codec = self._codec
        if codec is None:
            self._plain_bytes += len(body)
            if self._plain_bytes >= _PLAIN_BYTES:
                # A dictionary outlives the object that it was made from, so Secrets get none.
                self._codec = Codec(None if self._confidential else body[:_DICTIONARY_BYTES])
        elif len(body) >= _MIN_BODY_BYTES:
            return codec.compress(body), codec
        return memoryview(body).tobytes(), None
