"""Compressing the JSON bodies of Objects, to keep a large cache small.

1. The cache (see _cache/packer.py) gives a Codec groups of bodies. The Codec compresses each group into one
   Block.
2. Each Object then refers to its Block in place of its own bytes.
3. Reading an Object decompresses its Block. The last few Blocks are kept decompressed, because a scan of the
   cache reads neighbouring Objects one after another.

zstandard releases the GIL in every call. If another thread is computing, getting the GIL back takes 5 ms. So
one call compresses many Blocks, and during a scan one call decompresses several.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec
import zstandard

# The JSON bodies in one Block, keyed by the id() of their Objects. So an Object need not store its position
# in the Block. An Object also moves into a Block with one assignment, which other threads cannot see
# half done.
Bodies: TypeAlias = dict[int, bytes]
# A weak reference to a Block.
Link: TypeAlias = "Callable[[], Block | None]"

_DICTIONARY_BYTES = 16 * 1024
# A negative level only removes repeated text. With a dictionary, that gives most of the saving, and the
# result decompresses twice as fast.
_LEVEL_WITH_DICTIONARY, _LEVEL_WITHOUT = -1, 1
_OPEN_BLOCKS, _READ_AHEAD = 16, 8
# Whether zstandard can work on many frames in one call. A build that uses the system's zstd cannot.
_IN_BULK = {"multi_compress_to_buffer", "multi_decompress_to_buffer"} <= zstandard.backend_features

_join = msgspec.msgpack.Encoder().encode
_split = msgspec.msgpack.Decoder(Bodies).decode


def _no_block() -> None:
    return None


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Block:
    """The compressed JSON bodies of `count` Objects. The contents never change.

    The Objects refer to the Block, and not the other way round. So a Block is freed with its last Object.
    """

    frame: bytes
    count: int
    codec: Codec
    following: Link = _no_block  # The Block that was packed next. It is likely to be read next.

    def body(self, owner: int) -> bytes:
        """Return the JSON of the Object whose id() is `owner`."""
        # A Block with only one body may hold a Secret, so such a Block is never cached decompressed.
        return self.codec.decompress(self.frame) if self.count == 1 else _open[self][owner]


class _OpenBlocks(dict[Block, Bodies]):
    """A cache of decompressed Blocks. Looking up a Block that is missing decompresses it.

    If the missing Block was packed right after the Blocks that were last decompressed, the program is
    probably reading Objects in order. The next few Blocks are then decompressed in the same call. There is no
    lock, because a race only decompresses a Block twice.
    """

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
    """Compresses and decompresses Blocks with one dictionary. Only one thread may call `pack`.

    Any thread may decompress. A decompressor is not thread-safe, so a reader takes one out of _idle while
    using it. That needs no lock, because list.pop is atomic.
    """

    __slots__ = ("_compressor", "_dictionary", "_idle", "_last")

    def __init__(self, sample: bytes | None) -> None:
        """`sample` is the JSON of a typical object. It is used as the compression dictionary."""
        self._dictionary, level = None, _LEVEL_WITHOUT
        if sample is not None:
            sample, level = sample[:_DICTIONARY_BYTES], _LEVEL_WITH_DICTIONARY
            self._dictionary = zstandard.ZstdCompressionDict(sample, zstandard.DICT_TYPE_RAWCONTENT)
            self._dictionary.precompute_compress(level=level)
        self._compressor = zstandard.ZstdCompressor(level, self._dictionary, write_dict_id=False)
        self._idle: list[zstandard.ZstdDecompressor] = []
        self._last: Link = _no_block

    def pack(self, groups: list[Bodies]) -> list[Block]:
        """Compress each group of bodies into one Block, and link each Block to the next for read-ahead."""
        compressor = self._compressor
        texts: Any = [_join(group) if len(group) > 1 else next(iter(group.values())) for group in groups]
        bulk = _IN_BULK and len(texts) > 1
        frames: Any = compressor.multi_compress_to_buffer(texts) if bulk else map(compressor.compress, texts)
        # Copy each frame, because zstandard returns it in a buffer as large as the uncompressed input.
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
        """Decompress the Blocks, in one call if possible. Return an iterable of buffers in the same order."""
        frames: Any = [block.frame for block in blocks]
        if _IN_BULK and len(frames) > 1:
            return zstandard.ZstdDecompressor(self._dictionary).multi_decompress_to_buffer(frames)
        return map(self.decompress, frames)
