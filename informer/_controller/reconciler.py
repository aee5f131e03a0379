"""Reconciler: processes one key. It takes the finalizer's steps, and calls `reconcile` or `finalize`.

If the controller keeps a condition, the result is then written to the object, while the key is still in its
worker. If that write fails, the key is queued again, and only the write is repeated.

This is written once, as a coroutine. On an event loop it runs as a task. On a worker's thread nothing in it
ever suspends, so it runs straight through.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

from informer._cache.indexer import Indexer
from informer._controller.condition import ConditionKeeper
from informer._controller.finalizer import FinalizerKeeper
from informer._controller.key_record import UnshownResult
from informer._controller.results import NOT_RECONCILED_YET, Requeue, Result, requeue_in
from informer._controller.work import Work
from informer._model import validation
from informer._model.errors import ApiError, NotFound, NotLeader
from informer._model.object import Object
from informer._runtime import clock
from informer._runtime.cancelling import Cancelled
from informer._runtime.log import log

# Calls a function that may block. On a worker's thread the call is direct. On an event loop the function is
# run on another thread.
Blocking: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]


class Methods(Protocol):
    def reconcile(self, key: str, obj: Object | None, /) -> Any: ...
    def finalize(self, obj: Object, /) -> Any: ...
    def needs_finalizer(self, obj: Object, /) -> bool: ...


class Reconciler:
    def __init__(
        self,
        name: str,
        methods: Methods,
        store: Indexer,
        finalizer: FinalizerKeeper | None,
        condition: ConditionKeeper | None,
        is_held: Callable[[str], bool],
    ) -> None:
        """`is_held` tells whether a key must wait for a stale cache."""
        self._is_held = is_held
        self.name = name
        self.stopping = False
        self._methods = methods
        self._store = store
        self._finalizer = finalizer
        self._condition = condition
        self._last_asked: tuple[object, bool] = None, False

    @property
    def is_async(self) -> bool:
        return validation.is_async(self._methods.reconcile) or validation.is_async(self._methods.finalize)

    async def process(self, work: Work, blocking: Blocking) -> Result:
        """Process the key, and return the result. An error of the reconcile may be returned or raised."""
        if (earlier := work.unshown) is not None:
            work.object, result = earlier.object, earlier.result
            if isinstance(result, Requeue):
                result = replace(result, after=max(earlier.due - clock.now(), 0))
            await self._show(work, earlier.object, result)
            return result
        # With a finalizer, the cache is read again before the call. `work.object` is then the newer state.
        cached = self._store.get(work.key)
        try:
            if self._finalizer is None:
                result = await self._reconcile(work, blocking, cached)
            else:
                result = await self._process_with_finalizer(work, blocking, self._finalizer)
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            if (result := requeue_in(error)) is None:
                # A cancelled task has failed only if reconcile_timeout cancelled it.
                if not isinstance(error, asyncio.CancelledError) or clock.now() >= work.deadline:
                    await self._show(work, work.object or cached, error)
                raise
        if self._condition is not None:
            await self._show(work, work.object or cached, result)
        return result

    async def _show(self, work: Work, obj: Object | None, result: Result) -> None:
        """Write `result` to the condition of `obj`. The time for that is not part of reconcile_timeout."""
        if self._condition is None or obj is None:
            return
        now = work.returned_at = clock.now()
        if now >= work.deadline and not isinstance(result, Cancelled | NotLeader):
            result = TimeoutError()
        if not await self._condition.show(work, obj, result):
            due = now + result.after if isinstance(result, Requeue) else math.inf
            work.record.unshown = UnshownResult(obj, result, due, work.term)

    async def _process_with_finalizer(
        self, work: Work, blocking: Blocking, keeper: FinalizerKeeper
    ) -> Requeue | None:
        unfinished = await self._release_departed(work, blocking, keeper)
        obj = self._store.get(work.key)
        if obj is not None and obj.deleting:
            if self._condition is not None:
                obj = await self._condition.before_finalize(work, obj)
            again = await self._finalize(work, blocking, keeper, obj) if keeper.is_on(obj) else None
            return unfinished or again
        needed = obj is not None and self._methods.needs_finalizer(obj)
        if obj is not None and needed and not await keeper.put_on(obj):
            return NOT_RECONCILED_YET
        result = unfinished or await self._reconcile(work, blocking, obj)
        # Remove a finalizer that is no longer needed only after `reconcile` has run, because `reconcile`
        # cleans up whatever the finalizer was protecting.
        if obj is not None and not needed and not unfinished and result is not NOT_RECONCILED_YET:
            await keeper.release(obj)
        return result

    async def _reconcile(self, work: Work, blocking: Blocking, obj: Object | None) -> Requeue | None:
        work.is_reconciling = True
        try:
            result = await self._call(work, blocking, self._methods.reconcile, work.key, obj)
        finally:
            work.is_reconciling = False
        if work.pending_prunes:
            await _run_pending_prunes(work)
        return result

    async def _finalize(
        self, work: Work, blocking: Blocking, keeper: FinalizerKeeper, obj: Object
    ) -> Requeue | None:
        try:
            again = await self._call(work, blocking, self._methods.finalize, obj)
        except Exception as error:
            if (again := requeue_in(error)) is None:
                raise
        if again is None:
            await keeper.remove_after_finalize(obj)
        return again

    async def _release_departed(
        self, work: Work, blocking: Blocking, keeper: FinalizerKeeper
    ) -> Requeue | None:
        """Deal with an object that has left the cache while it had the finalizer."""
        if (departure := keeper.departure(work.key)) is None:
            return None
        live, was_overtaken = await keeper.look_up(departure)
        if was_overtaken and (again := await self._finalize_gone(work, blocking, keeper, departure.object)):
            return again
        if live is not None and not live.deleting:
            live = await keeper.release(live)
        # If the object still has our finalizer here, it is being deleted, so `finalize` must run for it.
        if (
            live is not None
            and keeper.is_on(live)
            and (again := await self._finalize(work, blocking, keeper, live))
        ):
            return again
        keeper.forget(departure)
        return None

    async def _finalize_gone(
        self, work: Work, blocking: Blocking, keeper: FinalizerKeeper, obj: Object
    ) -> Requeue | None:
        """Clean up after an object that the server has deleted in spite of the finalizer."""
        # If a new object has the name, it may have been reconciled already. `finalize` could then destroy
        # what the new object uses. Deleting the children is safe, as they are found by the old UID.
        if self._store.get(work.key) is None:
            try:
                return await self._finalize(work, blocking, keeper, obj)
            except NotFound:  # `finalize` has probably written to the object. A retry could never succeed.
                log.warning("finalize raised NotFound for an object that is already gone", key=work.key)
        await keeper.delete_children_of(obj)
        return None

    def _suspends(self, method: Callable[..., Any]) -> bool:
        """Whether `method` is async. The last answer is cached, because finding it out is slow."""
        asked, answer = self._last_asked
        if method != asked:
            self._last_asked = method, (answer := validation.is_async(method))
        return answer

    async def _call(
        self, work: Work, blocking: Blocking, method: Callable[..., Any], *args: Any
    ) -> Requeue | None:
        """Call `method`, which is `reconcile` or `finalize`. The last of `args` is the object.

        The call is not made if the controller is stopping, leadership is lost, the time is up, or a cache
        that the key depends on is stale.
        """

        def begin() -> Any:
            if self.stopping:
                raise Cancelled
            if not work.term.active:
                raise NotLeader(f"leadership was lost before {method.__name__} could begin")
            if clock.now() >= work.deadline:
                raise TimeoutError(f"the time was up before {method.__name__} could begin")
            if self._is_held(work.key):  # An informer has failed since the key left the queue.
                return NOT_RECONCILED_YET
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


async def _run_pending_prunes(work: Work) -> None:
    """Make the deletes of the `prune` calls that were put off until the reconcile returned.

    If the server refuses a delete, the other prunes still run, and then the first refusal is raised.
    """
    prunes, work.pending_prunes, refusals = work.pending_prunes, [], []
    work.in_callback = True  # A stop waits for these deletes as it would for the reconcile itself.
    try:
        for prune in prunes:
            try:
                await prune.take_effect()
            except ApiError as error:
                refusals.append(error)
    finally:
        work.in_callback = False
    if refusals:
        raise refusals[0]
