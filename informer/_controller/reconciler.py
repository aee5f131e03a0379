"""One turn for one key: the finalizer's steps, and the calls of the user's methods.

The turn is written once, as a coroutine. On an event loop it is a task. On a worker's thread nothing in it
ever suspends, so it runs straight through.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from informer._controller.finalizer_keeper import FinalizerKeeper
from informer._controller.work import Work
from informer._model import checks
from informer._model.errors import NotLeader
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.cancellation import Cancelled
from informer._store.indexer import Indexer

# Calls a function that may block, in a place where it may.
Blocking: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]


@dataclass(frozen=True)
class Requeue:
    """Return it to be called again in `after` seconds, or sooner if the object changes."""

    after: float = 0

    def __post_init__(self) -> None:
        checks.seconds("after", self.after, zero=True)


# The turn only saw to the finalizer, so the key comes again as urgently as it came this time.
NOT_RECONCILED_YET = Requeue()


class Methods(Protocol):
    def reconcile(self, key: str, obj: Object | None, /) -> Any: ...
    def finalize(self, obj: Object, /) -> Any: ...
    def needs_finalizer(self, obj: Object, /) -> bool: ...


class Reconciler:
    def __init__(
        self, name: str, methods: Methods, store: Indexer, finalizer: FinalizerKeeper | None
    ) -> None:
        self.name = name
        self.stopping = False
        self._methods = methods
        self._store = store
        self._finalizer = finalizer
        self._last_asked: tuple[object, bool] = None, False

    @property
    def is_async(self) -> bool:
        return checks.is_async(self._methods.reconcile) or checks.is_async(self._methods.finalize)

    async def turn(self, work: Work, blocking: Blocking) -> Requeue | None:
        if (keeper := self._finalizer) is None:
            return await self._call(
                work, blocking, self._methods.reconcile, work.key, self._store.get(work.key)
            )
        unfinished = await self._release_departed(work, blocking, keeper)
        obj = self._store.get(work.key)
        if obj is not None and obj.deleting:
            if keeper.is_on(obj):
                if (again := await self._call(work, blocking, self._methods.finalize, obj)) is not None:
                    return unfinished or again
                await keeper.remove(obj)
            return unfinished
        if obj is not None:
            needed = self._methods.needs_finalizer(obj)
            if not keeper.is_settled(obj, needed) and not await keeper.settle(obj, needed):
                return NOT_RECONCILED_YET
        return unfinished or await self._call(work, blocking, self._methods.reconcile, work.key, obj)

    async def _release_departed(
        self, work: Work, blocking: Blocking, keeper: FinalizerKeeper
    ) -> Requeue | None:
        """Take the finalizer off an object that has left the cache but not the cluster."""
        if (departed := keeper.departed(work.key)) is None:
            return None
        if (live := await keeper.stranded(departed)) is not None:
            # If its deletion began while it was ours, its clean-up is still ours.
            if departed.deleting and (
                again := await self._call(work, blocking, self._methods.finalize, live)
            ):
                return again
            await keeper.remove(live)
        keeper.forget(departed)
        return None

    def _suspends(self, method: Callable[..., Any]) -> bool:
        """Finding that out takes a tenth of an empty reconcile, and it is nearly always the same method."""
        asked, answer = self._last_asked
        if method != asked:
            self._last_asked = method, (answer := checks.is_async(method))
        return answer

    async def _call(
        self, work: Work, blocking: Blocking, method: Callable[..., Any], *args: Any
    ) -> Requeue | None:
        """The last of `args` is the object."""

        def begin() -> Any:
            if self.stopping:
                raise Cancelled
            if work.term is not None and not work.term.active:
                raise NotLeader(f"leadership was lost before {method.__name__} could begin")
            if clock.now() >= work.deadline:
                raise TimeoutError(f"the time was up before {method.__name__} could begin")
            return method(*args)

        work.in_callback, work.object = True, args[-1]
        try:
            result = await (begin() if self._suspends(method) else blocking(begin))
        finally:
            work.in_callback = False
        if result is not None and not isinstance(result, Requeue):
            raise TypeError(
                f"{method.__name__} returns None or Requeue(after=...), not {type(result).__name__}"
            )
        return result
