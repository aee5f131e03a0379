"""The base classes for handlers, and the checks that turn any handler into a set of Callbacks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from informer._cache.delta_queue import Marker
from informer._model import validation
from informer._model.delta import ADDED, MODIFIED, Cause, Delta
from informer._model.object import Object


class EventHandler:
    """A base class for handlers. Override the methods that you need.

    Each handler has its own thread, on which its methods are called one at a time.
    """

    def on_add(self, obj: Object, /) -> None:
        """An object was created, was already cached when delivery began, or began to match `where`."""

    def on_update(self, old: Object, new: Object, /) -> None:
        """An object changed. In a resync, `old` is `new`."""

    def on_delete(self, obj: Object, /) -> None:
        """An object was deleted, or no longer matches the informer's label or field selector.

        `obj` is the object's last known state.
        """

    def on_leave(self, obj: Object, /) -> None:
        """An object has stopped matching `where`, or its namespace, kind or cluster is no longer selected.

        By default this calls `on_delete`.
        """
        self.on_delete(obj)

    def on_replay(self) -> None:
        """A replay is about to start: every cached object will be delivered as an add.

        With `leader=`, this happens each time the process becomes leader, so forget any earlier state here.
        """

    def on_synced(self) -> None:
        """The replay is over: every object that was cached when it began has been delivered as an add."""

    def on_shard_gained(self, shard: int, /) -> None:
        """This replica has gained `shard`, and that shard's objects are about to be delivered as adds.

        With `leader=shards`, override this in place of `on_replay`.
        """

    def on_shard_lost(self, shard: int, /) -> None:
        """With `leader=shards`: this replica has lost `shard`, so forget that shard's objects."""

    def on_delta(self, delta: Delta, /) -> None:
        """Receives every change, with its cause.

        By default this calls `on_add`, `on_update`, `on_delete` or `on_leave`.
        """
        _dispatch(self, delta)


class AsyncEventHandler:
    """The same as `EventHandler`, but with `async def` methods.

    The methods run one at a time, on the event loop from which the handler was added.
    """

    async def on_add(self, obj: Object, /) -> None: ...

    async def on_update(self, old: Object, new: Object, /) -> None: ...

    async def on_delete(self, obj: Object, /) -> None: ...

    async def on_leave(self, obj: Object, /) -> None:
        await self.on_delete(obj)

    async def on_replay(self) -> None: ...

    async def on_synced(self) -> None: ...

    async def on_shard_gained(self, shard: int, /) -> None: ...

    async def on_shard_lost(self, shard: int, /) -> None: ...

    async def on_delta(self, delta: Delta, /) -> None:
        await _dispatch(self, delta)


Handler: TypeAlias = EventHandler | AsyncEventHandler | Callable[[Delta], object]

_METHODS = tuple(name for name in vars(EventHandler) if name.startswith("on_"))
# Likely names for a method, each with the right name, so that a misspelt override gets a clear error.
_SPELLINGS = {
    **{name: name for name in _METHODS},
    **dict.fromkeys(("on_create", "on_creation", "on_adding"), "on_add"),
    **dict.fromkeys(("on_modify", "on_modified", "on_change"), "on_update"),
    **dict.fromkeys(("on_remove", "on_deletion"), "on_delete"),
    "on_left": "on_leave",
}


def _dispatch(handler: EventHandler | AsyncEventHandler, delta: Delta) -> Any:
    if delta.type is ADDED:
        return handler.on_add(delta.object)
    if delta.type is MODIFIED:
        return handler.on_update(delta.old or delta.object, delta.object)
    return handler.on_leave(delta.object) if delta.cause is Cause.FILTER else handler.on_delete(delta.object)


class Callbacks(NamedTuple):
    on_delta: Callable[[Delta], Any]
    name: str  # for the log
    is_async: bool = False
    on_marker: Mapping[Marker, Callable[..., Any]] = MappingProxyType({})


def callbacks_of(handler: Handler, *, sharded: bool) -> Callbacks:
    if isinstance(handler, EventHandler | AsyncEventHandler):
        is_async = isinstance(handler, AsyncEventHandler)
        _check_overrides(handler, AsyncEventHandler if is_async else EventHandler, sharded)
        on_marker = {marker: getattr(handler, marker.value) for marker in Marker}
        return Callbacks(handler.on_delta, _name(handler), is_async, on_marker)
    if isinstance(handler, type):
        raise TypeError(f"pass an instance, not the class: {handler.__name__}()")
    if not callable(handler):
        raise TypeError(
            f"a handler is an EventHandler or a function of a Delta, not {type(handler).__name__}"
        )
    try:
        inspect.signature(handler).bind(None)
    except TypeError:
        raise TypeError("a handler function takes one argument, the Delta") from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return Callbacks(handler, _name(handler), validation.is_async(handler))


def _name(handler: object) -> str:
    """Return a name for the log. It is never the handler's repr, which could show Secret data."""
    return str(getattr(handler, "__qualname__", type(handler).__qualname__))


def _check_overrides(handler: object, base: type, sharded: bool) -> None:
    name = type(handler).__name__
    validation.callback_names(type(handler), base, _SPELLINGS)
    own = [
        method
        for method in _METHODS
        if getattr(getattr(handler, method), "__func__", None) is not getattr(base, method)
    ]
    if not own:
        raise TypeError(f"{name} overrides none of {', '.join(_METHODS)}: check the spelling of its methods")
    if sharded and "on_replay" in own:
        raise TypeError(
            f"{name}.on_replay would forget the shards that this replica still holds: with leader=Shards, "
            "override on_shard_gained(shard) and on_shard_lost(shard) instead"
        )
    for method in own:
        if validation.is_async(getattr(handler, method)) != (base is AsyncEventHandler):
            raise TypeError(
                f"{name}.{method} does not suit {base.__name__}: an AsyncEventHandler's methods are all "
                "`async def`, and an EventHandler's are all plain"
            )
