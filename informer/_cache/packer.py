"""Packer: compresses the JSON bodies of one reflector's Objects, to save memory.

1. A list's objects are packed in blocks of up to 12. Neighbours in a list are alike, so they compress well
   together, and a scan of the cache reads them one after another.
2. An object from a watch stays uncompressed for a while, because handlers are about to read it.
3. That object is then packed alone. In a shared block, its body would stay in memory after its next change,
   until every other object of the block had changed too.

A block is freed with the last Object that uses it. A Secret is packed alone and with no dictionary, so that
nothing of it outlives its Object. A very small Secret is not packed at all.

There is no lock, because only one reflector uses a Packer.
"""

from __future__ import annotations

import sys

from informer._cache.indexer import Change, Partition
from informer._model.compression import Block, Bodies, Codec
from informer._model.object import Object, held_body, move_into

# If a reflector's objects take fewer bytes than this, none is compressed. The compressor would take more
# memory than it saves.
_MIN_BYTES_TO_COMPRESS = 96 * 1024
# With no neighbours and no dictionary, compressing a body smaller than this saves less memory than its block
# takes. The metadata of a Secret is usually that small.
_MIN_BYTES_ALONE = 512
# Blocks are kept small, because reading one body decompresses its whole block.
_BLOCK_OBJECTS = 12
_BLOCK_BYTES = 64 * 1024
# Several Objects share one compressed block, and an Object that a user keeps holds its whole block in memory.
# So a block is split if it is larger than both this many bytes and this many times its smallest body.
_PINNED_BYTES, _PINNED_TIMES_THE_BODY = 8 * 1024, 4
# Bodies are compressed in batches of about this many bytes, because each call to zstandard releases the GIL.
_BATCH_BYTES = 256 * 1024
# A small store packs its watch events in smaller batches, so that most of the store is compressed.
_MIN_BATCH_BYTES, _BATCH_BYTES_FOR_EACH_OBJECT = 48 * 1024, 128


class Packer:
    def __init__(self, partition: Partition, *, confidential: bool) -> None:
        """Pass `confidential=True` for Secrets, which must share no compressed block or dictionary."""
        self._partition = partition
        self._confidential = confidential
        self._codec: Codec | None = None  # This is made when the first bodies are compressed.
        self._listed: list[Object] = []
        self._listed_bytes = 0
        # The keys that the watch has changed, in the previous batch and in the batch that is filling now.
        # Objects are not kept here, because that would keep deleted ones in memory.
        self._previous_batch: dict[str, None] = {}
        self._batch: dict[str, None] = {}
        self._batch_bytes = 0

    def listed(self, obj: Object) -> None:
        """Add the next object of a list to those that are to be compressed, unless it is compressed.

        A relist reuses the unchanged Objects, which may be compressed already.
        """
        if isinstance(body := held_body(obj), bytes):
            self._listed.append(obj)
            self._listed_bytes += len(body)
            if self._listed_bytes >= _BATCH_BYTES:
                self._pack(self._listed, _BLOCK_OBJECTS)
                self._listed, self._listed_bytes = [], 0

    def list_ends(self) -> None:
        """Compress the last objects of a list, and drop the references. Call this after a failed list too."""
        if self._codec is not None or self._listed_bytes >= _MIN_BYTES_TO_COMPRESS:
            self._pack(self._listed, _BLOCK_OBJECTS)
        self._listed, self._listed_bytes = [], 0

    def watched(self, changes: list[Change]) -> None:
        """Record stored watch events. When they fill a batch, compress the previous batch's objects."""
        for obj, _ in changes:
            self._batch[obj.key] = None
            if isinstance(body := held_body(obj), bytes):
                self._batch_bytes += len(body)
        if not self._is_batch_full():
            return
        recent, older = self._batch, self._previous_batch
        self._previous_batch, self._batch, self._batch_bytes = recent, {}, 0
        if self._codec is not None:
            cached = (self._partition.get(key) for key in older if key not in recent)
            self._pack([obj for obj in cached if obj is not None], 1)
            return
        # Nothing has been compressed so far. Begin now if the store has grown large enough.
        objects = [obj for obj in self._partition.snapshot() if obj.key not in recent]
        if sum(map(sys.getsizeof, objects)) >= _MIN_BYTES_TO_COMPRESS:
            self._pack(objects, _BLOCK_OBJECTS)

    def _is_batch_full(self) -> bool:
        return self._batch_bytes >= _MIN_BATCH_BYTES and self._batch_bytes >= min(
            self._partition.estimated_size() * _BATCH_BYTES_FOR_EACH_OBJECT, _BATCH_BYTES
        )

    def _pack(self, objects: list[Object], per_block: int) -> None:
        """Compress those of `objects` that are still uncompressed, with at most `per_block` in each block."""
        bodies = {id(obj): body for obj in objects if isinstance(body := held_body(obj), bytes)}
        if not bodies:
            return
        if self._codec is None:
            median = sorted(bodies.values(), key=len)[len(bodies) // 2]
            self._codec = Codec(None if self._confidential else median)
        if self._confidential:
            bodies = {owner: body for owner, body in bodies.items() if len(body) >= _MIN_BYTES_ALONE}
        owners = {id(obj): obj for obj in objects}
        groups = _group(bodies, 1 if self._confidential else per_block)
        in_oversized_blocks: list[Object] = []
        for group, block in zip(groups, self._codec.pack(groups), strict=True):
            if block.count > 1 and _pins_too_much(block, group):
                in_oversized_blocks += map(owners.__getitem__, group)
            else:
                move_into(block, map(owners.__getitem__, group))
        self._pack(in_oversized_blocks, max(per_block // 4, 1))


def _group(bodies: Bodies, per_block: int) -> list[Bodies]:
    """Split `bodies`, in their order, into groups that each fit in one block."""
    groups: list[Bodies] = []
    room = 0
    for owner, body in bodies.items():
        if len(body) > room or len(groups[-1]) == per_block:
            groups.append({})
            room = _BLOCK_BYTES
        groups[-1][owner] = body
        room -= len(body)
    return groups


def _pins_too_much(block: Block, group: Bodies) -> bool:
    size = len(block.frame)
    return size > _PINNED_BYTES and size > _PINNED_TIMES_THE_BODY * min(map(len, group.values()))
