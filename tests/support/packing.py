"""A store and its Packer, driven as a reflector drives them."""

from informer._cache.indexer import Indexer, Partition
from informer._cache.packer import Packer
from informer._model.delta import Cause


class PackedStore:
    def __init__(self, objects, *, whole=True):
        self.indexer = Indexer(lambda obj: obj.key)
        self._partition = Partition(self.indexer, whole=whole)
        self._packer = Packer(self._partition, confidential=objects[0].kind == "Secret")
        self.relist(objects)

    def relist(self, objects):
        for obj in objects:
            self._packer.listed(obj)
        self._packer.list_ends()
        self._partition.replace({obj.key: obj for obj in objects}, Cause.RELIST, "1")

    def change(self, obj, *, gone=False):
        self._partition.apply([(obj, gone)], Cause.WATCH, obj.resource_version)
        self._packer.watched([(obj, gone)])


def listed(objects):
    PackedStore(objects)
    return objects
