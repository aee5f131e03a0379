"""The types of the library's arguments, for annotating your own functions."""

from informer._client.reader import Transform
from informer._delivery.handlers import Handler
from informer._model.body import Body
from informer._model.paths import FieldPath
from informer._model.resource import ResourceLike
from informer._model.selectors import Selector
from informer._runtime.waiting import Timeout
from informer._store.index import IndexBy

__all__ = ["Body", "FieldPath", "Handler", "IndexBy", "ResourceLike", "Selector", "Timeout", "Transform"]
