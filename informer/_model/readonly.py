"""A dict and a list that refuse changes, yet compare and serialise as the plain ones do."""

from __future__ import annotations

from typing import Any, NoReturn


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("an Object's metadata is read-only: edit obj.to_dict() and write that")


class ReadOnlyDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class ReadOnlyList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
