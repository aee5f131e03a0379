"""Compressed blocks of bodies.

zstandard lets go of the GIL in every call, and beside a thread that computes it takes 5 ms to get it back.
So one call packs many blocks, and one block serves the reads of all the neighbours in it.
"""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import msgspec
import zstandard

# By the id() of each one's Object. An Object then needs no position beside its Block, and so moves to another
# Block in one assignment, which readers on other threads cannot see half done.
Bodies: TypeAlias = dict[int, bytes]

_DICTIONARY_BYTES = 16 * 1024
_LEVEL = 1
# Negative levels only look for repeats, which is most of the gain with a dictionary, for half the CPU.
_LEVEL_WITH_DICTIONARY = -5
_OPEN_BLOCKS = 8
# PyPI's wheels have the calls for many frames; a build on the system's zstd does not.
_IN_BULK = {"multi_compress_to_buffer", "multi_decompress_to_buffer"} <= zstandard.backend_features

_join = msgspec.msgpack.Encoder().encode
_split = msgspec.msgpack.Decoder(Bodies).decode


class Block(msgspec.Struct, eq=False, gc=False):
    """It never changes, and knows nothing of its Objects: it goes when the last of them does."""

    frame: bytes
    count: int
    codec: Codec

    def body(self, owner: int) -> bytes:
        # A body that is packed alone may be a Secret's, so it is never kept open.
        return self.codec.decompress(self.frame) if self.count == 1 else _open(self)[owner]

    def plain_bytes(self) -> int:
        return zstandard.frame_content_size(self.frame)


@functools.lru_cache(maxsize=_OPEN_BLOCKS)  # This cache has no lock that a fork could leave held.
def _open(block: Block) -> Bodies:
    return _split(block.codec.decompress(block.frame))


class Codec:
    """One thread calls `pack` and `unpack`, and any may call `decompress`.

    There is no lock: a reader takes a decompressor out of _idle, and list.pop is atomic.
    """

    __slots__ = ("_dictionary", "_for_blocks", "_for_one", "_idle")

    def __init__(self, sample: bytes | None) -> None:
        """`sample` is a typical body, and serves as the dictionary for those that are packed alone."""
        self._dictionary = None
        self._for_blocks = self._for_one = zstandard.ZstdCompressor(_LEVEL)
        if sample is not None:
            dictionary = zstandard.ZstdCompressionDict(
                sample[:_DICTIONARY_BYTES], zstandard.DICT_TYPE_RAWCONTENT
            )
            dictionary.precompute_compress(level=_LEVEL_WITH_DICTIONARY)
            self._for_one = zstandard.ZstdCompressor(_LEVEL_WITH_DICTIONARY, dictionary, write_dict_id=False)
            self._dictionary = dictionary
        self._idle: list[zstandard.ZstdDecompressor] = []

    def pack(self, groups: list[Bodies]) -> list[Block]:
        compressor = self._for_one if max(map(len, groups)) == 1 else self._for_blocks
        texts: Any = [_join(group) if len(group) > 1 else next(iter(group.values())) for group in groups]
        bulk = _IN_BULK and len(texts) > 1
        frames: Any = compressor.multi_compress_to_buffer(texts) if bulk else map(compressor.compress, texts)
        # A frame still sits in a buffer as large as the input; a copy is only as large as itself.
        return [
            Block(memoryview(frame).tobytes(), len(group), self)
            for frame, group in zip(frames, groups, strict=True)
        ]

    def unpack(self, blocks: dict[int, Block]) -> Bodies:
        """The body of each owner, from the block that it is in."""
        distinct = dict.fromkeys(blocks.values())
        frames: Any = [block.frame for block in distinct]
        texts: Any = map(self.decompress, frames)
        if _IN_BULK and len(frames) > 1:
            texts = zstandard.ZstdDecompressor(self._dictionary).multi_decompress_to_buffer(frames)
        opened = {
            block: memoryview(text).tobytes() if block.count == 1 else _split(text)
            for block, text in zip(distinct, texts, strict=True)
        }
        return {
            owner: held if isinstance(held := opened[block], bytes) else held[owner]
            for owner, block in blocks.items()
        }

    def decompress(self, frame: bytes) -> bytes:
        try:
            decompressor = self._idle.pop()
        except IndexError:
            decompressor = zstandard.ZstdDecompressor(self._dictionary)
        text = decompressor.decompress(frame)
        self._idle.append(decompressor)
        return text
