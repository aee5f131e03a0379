"""The types of the library's arguments and results, for annotating your own functions."""

from informer._cache.handlers import Handler
from informer._cache.index import IndexBy
from informer._client.decoder import Transform
from informer._controller.key_record import Reconcile
from informer._model.body import Body
from informer._model.rawjson import FieldPath
from informer._model.resource import ResourceLike
from informer._model.selectors import Selector
from informer._runtime.waiting import Timeout

__all__ = [
    "Body",
    "FieldPath",
    "Handler",
    "IndexBy",
    "Reconcile",
    "ResourceLike",
    "Selector",
    "Timeout",
    "Transform",
]
