"""Compressed blocks of bodies.

zstandard lets go of the GIL in every call, and beside a thread that computes it takes 5 ms to get it back.
So one call packs many blocks, and in a scan one call opens several.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec
import zstandard

# By the id() of each one's Object. An Object then needs no position beside its Block, and so moves to another
# Block in one assignment, which readers on other threads cannot see half done.
Bodies: TypeAlias = dict[int, bytes]
Link: TypeAlias = "Callable[[], Block | None]"

_DICTIONARY_BYTES = 16 * 1024
# Negative levels only look for repeats, which is most of the gain with a dictionary, and open twice as fast.
_LEVEL_WITH_DICTIONARY, _LEVEL_WITHOUT = -1, 1
_OPEN_BLOCKS, _READ_AHEAD = 16, 8
# PyPI's wheels have the calls for many frames; a build on the system's zstd does not.
_IN_BULK = {"multi_compress_to_buffer", "multi_decompress_to_buffer"} <= zstandard.backend_features

_join = msgspec.msgpack.Encoder().encode
_split = msgspec.msgpack.Decoder(Bodies).decode


def _no_block() -> None:
    return None


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Block:
    """Its contents never change, and it knows nothing of its Objects: it goes when the last of them does."""

    frame: bytes
    count: int
    codec: Codec
    following: Link = _no_block  # what a scan is likely to need next

    def body(self, owner: int) -> bytes:
        # A body that is packed alone may be a Secret's, so it is never kept open.
        return self.codec.decompress(self.frame) if self.count == 1 else _open[self][owner]


class _OpenBlocks(dict[Block, Bodies]):
    """There is no lock: each use of the dict is one atomic step, and a race costs only a second opening."""

    _expected: Link = staticmethod(_no_block)

    def __missing__(self, block: Block) -> Bodies:
        blocks = [block]
        if self._expected() is block:
            while len(blocks) < _READ_AHEAD and (following := blocks[-1].following()) is not None:
                blocks.append(following)
        self._expected = blocks[-1].following
        if len(self) + len(blocks) > _OPEN_BLOCKS:
            self.clear()
        opened = dict(zip(blocks, map(_split, block.codec.decompress_all(blocks)), strict=True))
        self.update(opened)
        return opened[block]


_open = _OpenBlocks()


class Codec:
    """Only one thread calls `pack`. Any thread may decompress.

    There is no lock: a reader takes a decompressor out of _idle, and list.pop is atomic.
    """

    __slots__ = ("_compressor", "_dictionary", "_idle", "_last")

    def __init__(self, sample: bytes | None) -> None:
        """`sample` is a typical body, and serves as the dictionary."""
        self._dictionary, level = None, _LEVEL_WITHOUT
        if sample is not None:
            sample, level = sample[:_DICTIONARY_BYTES], _LEVEL_WITH_DICTIONARY
            self._dictionary = zstandard.ZstdCompressionDict(sample, zstandard.DICT_TYPE_RAWCONTENT)
            self._dictionary.precompute_compress(level=level)
        self._compressor = zstandard.ZstdCompressor(level, self._dictionary, write_dict_id=False)
        self._idle: list[zstandard.ZstdDecompressor] = []
        self._last: Link = _no_block

    def pack(self, groups: list[Bodies]) -> list[Block]:
        compressor = self._compressor
        texts: Any = [_join(group) if len(group) > 1 else next(iter(group.values())) for group in groups]
        bulk = _IN_BULK and len(texts) > 1
        frames: Any = compressor.multi_compress_to_buffer(texts) if bulk else map(compressor.compress, texts)
        # A frame still sits in a buffer as large as the input; a copy is only as large as itself.
        blocks = [
            Block(memoryview(frame).tobytes(), len(group), self)
            for frame, group in zip(frames, groups, strict=True)
        ]
        for block in blocks:
            if block.count > 1:
                before, self._last = self._last(), weakref.ref(block)
                if before is not None:
                    before.following = self._last
        return blocks

    def decompress(self, frame: bytes) -> bytes:
        try:
            decompressor = self._idle.pop()
        except IndexError:
            decompressor = zstandard.ZstdDecompressor(self._dictionary)
        text = decompressor.decompress(frame)
        self._idle.append(decompressor)
        return text

    def decompress_all(self, blocks: list[Block]) -> Any:
        """A buffer for each."""
        frames: Any = [block.frame for block in blocks]
        if _IN_BULK and len(frames) > 1:
            return zstandard.ZstdDecompressor(self._dictionary).multi_decompress_to_buffer(frames)
        return map(self.decompress, frames)
