"""Packer: decides how one reflector's Objects hold their bodies. Only that reflector uses it.

A list's objects go into blocks of neighbours, which are alike and are read one after another. An object from
a watch stays plain while handlers are likely to read it, and is then packed alone, since those that arrive
with it are strangers. Each change leaves a dead body in some block, so changes also drive a sweep, which goes
round the store and packs what lives into new blocks.

A Secret is always packed alone and with no dictionary, so that nothing of it outlives its Object.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Hashable, Iterator
from itertools import islice

from informer._cache.indexer import Change, Partition
from informer._model.compression import Block, Bodies, Codec
from informer._model.object import Object, held_body, move_into
from informer._runtime import clock

# A compressor costs about as much memory as this saves, so small informers go without.
_PLAIN_BYTES = 96 * 1024
# Reading one body unpacks its whole block.
_BLOCK_OBJECTS = 12
_BLOCK_BYTES = 64 * 1024
# An Object that a user keeps pins its block. One that is above both of these is made again, smaller.
_PINNED_BYTES, _PINNED_TIMES_THE_BODY = 8 * 1024, 4
# How much plain text gathers before it is packed. For a watch, that grows with the store.
_BATCH_BYTES, _MIN_BATCH_BYTES, _BATCH_BYTES_FOR_EACH_OBJECT = 256 * 1024, _PLAIN_BYTES // 2, 128
_SWEPT_AT_ONCE = 6 * _BLOCK_OBJECTS
# After a wait for the GIL it rests so many times as long, unless this much gathers.
_REST_FOR_EACH_WAIT, _MOST_BYTES_IN_A_REST = 10, 1024 * 1024


class Packer:
    def __init__(self, partition: Partition, *, confidential: bool) -> None:
        self._partition = partition
        self._confidential = confidential
        self._codec: Codec | None = None
        self._size = 0  # of the partition, when it was last counted
        self._listed: list[Object] = []
        self._listed_bytes = self._unchanged = self._kept = 0
        # Keys, so as to keep nothing that has left the store. The older are packed once the newer are many.
        self._older: dict[str, None] = {}
        self._newer: dict[str, None] = {}
        self._newer_bytes, self._batch_bytes = 0, _MIN_BATCH_BYTES
        self._unswept: Iterator[Hashable] = iter(())
        self._rest_until = 0.0
        self._dead = 0  # bodies that the sweep has yet to make up for

    def listed(self, obj: Object) -> None:
        """Take the next object of a list, which is not in the store yet unless it is unchanged."""
        body = held_body(obj)
        if isinstance(body, Block):
            self._unchanged += 1
            return
        self._listed.append(obj)
        self._listed_bytes += len(body)
        if self._listed_bytes >= _BATCH_BYTES:
            self._pack_listed()

    def list_ends(self) -> None:
        """Whether or not it succeeded."""
        if self._codec is not None or self._listed_bytes >= _PLAIN_BYTES:
            self._pack_listed()
        self._listed, self._listed_bytes = [], 0
        self._kept, self._unchanged = self._unchanged, 0

    def list_stored(self, size: int) -> None:
        """The partition now holds the list's `size` objects."""
        replaced = max(0, self._size - self._kept)
        self._count(size)
        self._sweep(min(replaced, size))

    def watched(self, changes: list[Change]) -> None:
        """These are in the store now."""
        for obj, _ in changes:
            self._newer[obj.key] = None
            if isinstance(body := held_body(obj), bytes):
                self._newer_bytes += len(body)
        if self._newer_bytes < self._batch_bytes:
            return
        began, cpu = clock.now(), time.thread_time()
        if began < self._rest_until and self._newer_bytes < _MOST_BYTES_IN_A_REST:
            return
        due = [key for key in self._older if key not in self._newer]
        self._older, self._newer, self._newer_bytes = self._newer, {}, 0
        if self._codec is None:
            self._pack_if_grown()
        else:
            self._pack_plain(self._partition.find(due), 1)
            self._sweep(len(due))
        waited = clock.now() - began - (time.thread_time() - cpu)
        self._rest_until = began + _REST_FOR_EACH_WAIT * waited

    def _count(self, size: int) -> None:
        self._size = size
        self._batch_bytes = min(max(size * _BATCH_BYTES_FOR_EACH_OBJECT, _MIN_BATCH_BYTES), _BATCH_BYTES)

    def _pack_if_grown(self) -> None:
        keys = self._partition.keys()
        rested = self._partition.find(key for key in keys if key not in self._older)
        if sum(map(sys.getsizeof, rested)) >= _PLAIN_BYTES:
            self._pack_plain(rested, _BLOCK_OBJECTS)

    def _pack_listed(self) -> None:
        listed, self._listed, self._listed_bytes = self._listed, [], 0
        self._pack_plain(listed, _BLOCK_OBJECTS)

    def _sweep(self, changes: int) -> None:
        if self._codec is None:
            return
        self._dead += changes
        while (due := min(self._dead, _SWEPT_AT_ONCE)) >= _BLOCK_OBJECTS:
            keys = list(islice(self._unswept, due - due % _BLOCK_OBJECTS))
            if not keys:
                everything = self._partition.keys()
                self._unswept = iter(everything)
                self._count(len(everything))
                self._dead = min(self._dead, self._size)
                continue
            objects = self._partition.find(keys)
            self._dead -= len(objects)
            if not self._confidential:
                self._repack(objects, self._codec)

    def _repack(self, objects: list[Object], codec: Codec) -> None:
        # What is plain is fresh, and what is large has a block to itself already.
        blocks = {
            id(obj): body
            for obj in objects
            if isinstance(body := held_body(obj), Block)
            and body.codec is codec
            and (body.count > 1 or body.plain_bytes() <= _BLOCK_BYTES // 2)
        }
        self._pack(objects, codec.unpack(blocks), _BLOCK_OBJECTS)

    def _pack_plain(self, objects: list[Object], most: int) -> None:
        bodies = {id(obj): body for obj in objects if isinstance(body := held_body(obj), bytes)}
        self._pack(objects, bodies, 1 if self._confidential else most)

    def _pack(self, objects: list[Object], bodies: Bodies, most: int) -> None:
        """Put those of `objects` that have one of these bodies into blocks of at most so many."""
        if not bodies:
            return
        if self._codec is None:
            self._codec = Codec(
                None if self._confidential else sorted(bodies.values(), key=len)[len(bodies) // 2]
            )
        owners = dict(zip(map(id, objects), objects, strict=True))
        groups = _group(bodies, most)
        too_large: Bodies = {}
        for group, block in zip(groups, self._codec.pack(groups), strict=True):
            if block.count > 1 and _pins_too_much(block, group):
                too_large |= group
            else:
                move_into(block, map(owners.__getitem__, group))
        self._pack(objects, too_large, max(most // 4, 1))


def _group(bodies: Bodies, most: int) -> list[Bodies]:
    if most == 1:
        return [{owner: body} for owner, body in bodies.items()]
    groups: list[Bodies] = []
    group: Bodies = {}
    room = 0
    for owner, body in bodies.items():
        room -= len(body)
        if room < 0 or len(group) == most:
            group, room = {}, _BLOCK_BYTES - len(body)
            groups.append(group)
        group[owner] = body
    return groups


def _pins_too_much(block: Block, group: Bodies) -> bool:
    size = len(block.frame)
    return size > _PINNED_BYTES and size > _PINNED_TIMES_THE_BODY * min(map(len, group.values()))
