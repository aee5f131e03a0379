"""Controller: the class that users subclass. engine.py runs it.

The private attributes of Controller have mangled names, so that they cannot clash with those of a subclass.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Literal, Self

from informer._cache.index import IndexBy
from informer._cache.shared_cache import AnyCache
from informer._client.api_call import ApiCall
from informer._client.client import Client
from informer._controller.applied import FieldManager
from informer._controller.children import Children
from informer._controller.engine import ControllerOptions, Engine
from informer._controller.prune import Pruner
from informer._controller.results import Requeue
from informer._controller.sources import References, Source
from informer._controller.status import StatusWriter, check_controller_name
from informer._controller.work import current_work
from informer._informers.clusters import ManyClusters
from informer._informers.informer import Informer
from informer._informers.informer_set import InformerSet
from informer._model import validation
from informer._model.body import Body, as_object, check_cluster
from informer._model.delta import Delta
from informer._model.errors import SyncError
from informer._model.object import Object
from informer._model.owner_label import labelled_owner
from informer._model.resource import ResourceLike
from informer._model.validation import object_key, split_api_version
from informer._runtime import fork
from informer._runtime.leadership import Leadership, Sharded
from informer._runtime.log import log_user_error
from informer._runtime.runnable import STOP_TIMEOUT, Startable, interrupts_deferred, stop
from informer._runtime.waiting import Default, Timeout, Wait, resolve_timeout, running_loop
from informer._transport.channel import AsyncChannel, BlockingChannel, Channel, run_inline

_CALLBACKS = {name: name for name in ("reconcile", "finalize", "needs_finalizer")}


class Controller(Startable):
    """Calls `reconcile` for each key that may need work. Subclass it, and start it with `run()` or `with`.

    - `workers` is the number of keys that are reconciled at once. Two workers never have the same key.
    - `leader` is an elector or `Shards`. The controller then works only on the keys that this replica leads.
    - `predicate` and `resync` are the same as for `add_handler`.
    - `finalizer` is the name of a finalizer that the controller adds to its objects.
    - With `restore_finalizer=False`, if somebody else removes the finalizer from an object, the controller
      does not add it back. A new object of the same name does get the finalizer.
    - `name` is the field manager of the controller's writes, and has at most 121 bytes. Status writes use
      `<name>-status`. `ensure`, `prune` and `set_status` require a name. Without `name`, logs, Events and
      metrics use the class name in lower case.
    - `reconcile_timeout` is the time after which a reconcile counts as failed. An async reconcile is
      cancelled. A plain reconcile cannot be cancelled, but its requests through `self.client` and `fetch`
      raise TimeoutError. If it is still running a minute later, `/healthz` fails.
    - After a change or an `enqueue`, the key waits `debounce` seconds before it is reconciled. Further
      changes do not extend the wait. Replays, resyncs, retries and `Requeue` do not wait.
    - `max_per_second` limits how many reconciles this replica starts in a second. They are evenly spaced.
    - `condition` is a type such as "Ready". The controller keeps a condition of that type on each object,
      which shows how the object's last reconcile ended.

    **The condition** is written only when it changes, and that write causes no reconcile. A failed write is
    logged and retried, and does not fail the reconcile. If the server drops the condition because the CRD's
    schema lacks it, a warning is logged. An error in `reconcile` sets the condition to False at once. A
    `Conflict` from the server is different, because a retry usually cures it. It sets the condition to False
    only once the key has failed eight times in a row. A replica that has lost leadership leaves the condition
    to the new leader.

    **Order.** Keys whose objects have changed are reconciled before the keys of a replay or a resync. After
    every ten changed keys, one key of the replay or resync is reconciled, so that those keys never starve.

    **Stale caches.** When a watch of one of the controller's informers fails, normally every key waits until
    that informer has caught up. Fewer keys wait in the three cases below. In these cases, a key "depends on"
    an object if a change to that object would queue the key.

    - If the failing watch covers only one namespace, the keys in that namespace wait, and so do all
      cluster-scoped keys. A key also waits if it depends on a cached object in that namespace.
    - If the failing watch is for a single kind within an informer set that uses `EVERYTHING` or
      `crd_selector`, a key waits only if it depends on a cached object of that kind.
    - If the failing watch is for one cluster of a `Fleet`, a key waits only if it depends on a cached object
      in that cluster, or if its last reconcile wrote to that cluster.

    The other keys are still reconciled. In a reconcile, reading stale data raises `SyncError`, whether or not
    you passed that informer to the controller. The key is then retried. A cache from `Fleet.informer` never
    raises for this reason. It returns a stale cluster's last known objects.

    **Names.** Two controllers with the same name would undo each other's writes. If two such controllers in
    one process write the same status or child, the later write raises ValueError. The check is skipped if the
    two controllers have different electors, as when a test runs two replicas in one process.

    **Methods.** You get a TypeError if you define `finalize` without passing `finalizer=`, or if a method's
    name looks like a misspelling of one of this class's methods, such as `finalise`. Of the methods that you
    override, only `reconcile` and `finalize` may be async. `needs_finalizer`, predicates and `to_keys` are
    plain functions, and run on threads.
    """

    def __init__(
        self,
        informer: Informer,
        *,
        workers: int = 1,
        leader: Leadership | Sharded | None = None,
        predicate: Callable[[Delta], object] | None = None,
        resync: float | None = None,
        finalizer: str | None = None,
        restore_finalizer: bool = True,
        name: str | None = None,
        reconcile_timeout: float | None = None,
        debounce: float = 0,
        max_per_second: float | None = None,
        condition: str | None = None,
    ) -> None:
        if not isinstance(informer, Informer):
            raise TypeError(f"a Controller takes factory.informer(...), not {type(informer).__name__}")
        options = ControllerOptions(
            workers,
            leader,
            finalizer,
            restore_finalizer,
            reconcile_timeout,
            debounce,
            max_per_second,
            condition,
        )
        validation.plain_function("predicate", predicate)
        validation.plain_function("needs_finalizer", self.needs_finalizer)
        validation.optional_seconds("resync", resync)
        if not isinstance(name, str | None):
            raise TypeError(f"name is a string, not {type(name).__name__}")
        check_controller_name(name or "")
        own = type(self)
        validation.callback_names(own, Controller, _CALLBACKS)
        if own.reconcile is Controller.reconcile and (
            finalizer is None or own.finalize is Controller.finalize
        ):
            raise TypeError(f"{own.__name__} does not override reconcile(self, key, obj): check the spelling")
        if finalizer is None and own.finalize is not Controller.finalize:
            raise TypeError(
                f'{own.__name__}.finalize would never be called: pass finalizer="your.domain/name" too. '
                "If your own code calls that method, give it another name"
            )
        engine = Engine(self, informer, name or own.__name__.lower(), options)
        super().__init__(engine)
        self.__engine = engine
        manager = FieldManager(
            engine.name, bool(name), engine.cache, leader, lambda: engine.started and not engine.stopped
        )
        self.__children = Children(manager, engine.running_work, engine.finalizer)
        self.__pruner = Pruner(manager, self.__children, engine.client._rest)
        self.__status = StatusWriter(manager, engine.caches, condition)
        keeper = engine.finalizer
        if keeper is not None:
            lacks_finalize = own.finalize is Controller.finalize
            keeper.delete_children = functools.partial(
                self.__pruner.delete_labelled, is_sole_purpose=lacks_finalize
            )
            if lacks_finalize:
                engine.check_setup = self.__check_owns_something

        def own_key(delta: Delta) -> Iterable[str]:
            if keeper is not None:
                keeper.notice(delta)
            return (delta.object.key,)

        def passes(delta: Delta) -> object:
            return predicate is None or (keeper is not None and keeper.concerns(delta)) or predicate(delta)

        filters = None if predicate is None else passes
        engine.add_source(
            Source(engine.cache, own_key, filters, resync, replay_leaves=keeper is not None, is_own=True)
        )

    def __check_owns_something(self) -> None:
        if not self.__children.caches:
            raise TypeError(
                f"{type(self).__name__} has a finalizer but does not override finalize(self, obj). If the "
                "finalizer is only for children in other namespaces, call owns() before the start"
            )

    def reconcile(self, key: str, obj: Object | None, /) -> Requeue | Awaitable[Requeue | None] | None:
        """Make the world match `obj`, which is None if the object is not in the cache. May be `async def`.

        Return None when the work is done. To run again, return or raise a `Requeue`. A `Requeue` resets the
        key's backoff, as None does. Raise `TerminalError` if a retry cannot help. After any other exception,
        the key is retried with backoff, or sooner if somebody else changes the object. After ten failures in
        a row, a key waits at least one second, even if the object changes.

        If a key keeps failing in the same way, its traceback is logged once. After that, a line is logged at
        the 8th, 16th and 32nd failure, and so on. The recovery is logged at level INFO. During the call,
        `controller` and `key` are bound in structlog's context variables.
        """
        return None

    def finalize(self, obj: Object, /) -> Requeue | Awaitable[Requeue | None] | None:
        """Clean up after an object that is being deleted. It is called only if `finalizer=` was given.

        It may be `async def`. Return None to have the finalizer removed, or a `Requeue` if the clean-up is
        not done yet. It may be called again after it has succeeded.

        If the controller adds its finalizer at the moment when the server is processing a DELETE, the write
        can succeed and the object still disappear. The controller then calls `finalize` anyway, unless a new
        object has taken the name.

        If an object is deleted and never got the finalizer, `finalize` is not called. If such an object
        lingers because of another finalizer, `reconcile` is not called for it. Once it is gone, `reconcile`
        is called with None. If an object stops matching the informer's selector, the controller removes the
        finalizer without calling `finalize`. But if the object is already being deleted when it stops
        matching, `finalize` is called as usual.
        """
        return None

    def needs_finalizer(self, obj: Object, /) -> bool:
        """Override this to return False for the objects that should not have the finalizer.

        The controller removes the finalizer from such an object after `reconcile`, without calling
        `finalize`.
        """
        return True

    @property
    def informer(self) -> Informer:
        return self.__engine.informer

    @property
    def client(self) -> Client:
        """The client to write through.

        A write raises `NotLeader` if leadership has been lost since the reconcile began, even if it has been
        regained. Writes through `client.api_client` are not checked.

        A key is not reconciled again until the controller's informers show the writes of its last reconcile.
        The key takes no worker while it waits. If a write has not shown after 30 s, a warning is logged, and
        the informer does a catch-up. A create with `generateName` that got no answer or a 5xx may have
        succeeded, so the key then waits for a catch-up too.

        If `reconcile` starts a thread, give that thread the reconcile's context, as in
        `Thread(target=contextvars.copy_context().run, args=(work,))`. `asyncio.to_thread` does this for you.
        Otherwise the controller cannot tell which key the thread's writes belong to, which has two effects:

        - The write is attributed to all the keys that are being reconciled. None of them is reconciled again
          until the write is in the cache.
        - The check of leadership is weaker. A write goes through if the replica leads at that moment, even if
          it has lost and regained leadership since the reconcile began. With `Shards`, holding any shard is
          enough.
        """
        return self.__engine.client

    def owns(
        self, informer: Informer | InformerSet, *, predicate: Callable[[Delta], object] | None = None
    ) -> Self:
        """When a child in `informer` changes, reconcile the child's owner. See `ensure`."""
        kind = self.__engine.cache.scope.kind
        cache = _cache_of(informer)
        if cache.cluster != self.__engine.cache.cluster or isinstance(cache.scope, ManyClusters):
            raise ValueError(
                f"children are in the cluster of their owner, and {informer!r} is not known to be: take both "
                "informers from one factory, or use watches() to follow another cluster"
            )

        def owner_keys(child: Object) -> Iterator[str]:
            resource = kind.resource
            if resource and resource.namespaced and (labelled := labelled_owner(child)):
                group, _ = split_api_version(labelled.api_version)
                if (group, labelled.kind) == (resource.group, resource.kind):
                    yield labelled.key
            for owner in child.owner_references:
                group, _ = split_api_version(owner.get("apiVersion", ""))
                if (
                    resource
                    and owner.get("controller")
                    and (group, owner["kind"]) == (resource.group, resource.kind)
                    and (child.namespace or not resource.namespaced)
                ):
                    yield object_key(child.namespace if resource.namespaced else None, owner["name"])

        self.__watch(informer, owner_keys, predicate, runs_user_code=False)
        self.__children.add_cache(informer._cache)
        return self

    def watches(
        self,
        informer: Informer | InformerSet,
        to_keys: Callable[[Object], Iterable[str | Object] | str | None],
        *,
        predicate: Callable[[Delta], object] | None = None,
    ) -> Self:
        """When an object changes in `informer`, reconcile the keys or Objects that `to_keys` returns for it.

        For an update, `to_keys` is called with both the old state and the new. With `Shards`, every replica
        calls `to_keys` for every change.

        Return keys as `namespace/name`. A name alone works only if the reconciled kind is cluster-scoped, or
        is watched in only one namespace. Otherwise, a name with no namespace is logged and ignored. A key in
        a namespace that is not watched is ignored.
        """
        self.__watch(informer, to_keys, predicate, runs_user_code=True)
        return self

    def __watch(
        self,
        informer: Informer | InformerSet,
        to_keys: Callable[[Object], Iterable[str | Object] | str | None],
        predicate: Callable[[Delta], object] | None,
        *,
        runs_user_code: bool,
    ) -> None:
        cache = _cache_of(informer)
        if to_keys is None:
            raise TypeError("to_keys is a function from an Object to the keys to reconcile")
        validation.plain_function("to_keys", to_keys)
        validation.plain_function("predicate", predicate)

        scope = self.__engine.cache.scope
        one_call = fork.lock()  # serialises the user's to_keys, which need not be thread-safe

        def keys_of(delta: Delta) -> Iterable[str]:
            keys: dict[str, None] = {}
            for obj in (delta.object,) if delta.old is None else (delta.object, delta.old):
                with one_call:
                    found = to_keys(obj)
                    several = [found] if isinstance(found, str | Object) else list(found or ())
                for each in several:
                    try:
                        keys[self.__key_of(each)] = None
                    except (TypeError, ValueError):  # Skip only this key.
                        log_user_error("to_keys failed", controller=self.__engine.name, key=obj.key)
            # Drop keys outside the controller's namespaces, since `informer` may cover more of them.
            return [key for key in keys if scope.spec.covers(key.rpartition("/")[0])]

        self.__engine.add_source(Source(cache, keys_of, predicate, runs_user_code=runs_user_code))

    def references(
        self,
        informer: Informer | InformerSet,
        by: IndexBy,
        *,
        predicate: Callable[[Delta], object] | None = None,
    ) -> Self:
        """When an object changes in `informer`, reconcile the controller's objects that refer to it.

        `by` is a path or a function, as for `add_index`. It is applied to each of the controller's own
        objects, and gives the names or keys that the object refers to.

        A name with no namespace is looked up in your object's namespace. If your object is cluster-scoped,
        the name matches in every namespace. If the objects in `informer` are cluster-scoped, give only the
        name.
        """
        cache, engine = _cache_of(informer), self.__engine
        validation.plain_function("predicate", predicate)
        references = References(engine.name, engine.cache.store, by)
        engine.add_source(Source(cache, references.keys_of, predicate, close=references.close))
        return self

    def ensure(
        self,
        body: Body,
        owner: Body,
        *,
        take_over: bool = False,
        if_exists: Literal["apply", "keep", "recreate"] = "apply",
    ) -> Object:
        """Make `body` exist as a child of `owner`, by a forced server-side apply, and return the child.

        A body with no namespace goes into the owner's namespace.

        The first `ensure` of a child after a restart, or in a new term, sends the apply, unless you pass
        `if_exists="keep"`. After that, nothing is sent if an informer given to `owns` shows that nothing
        would change. The cached Object is then returned, which is partial if that informer keeps partial
        objects. If no informer given to `owns` holds the child, a warning is logged. The child gets the
        annotation `kube-informer/ensured-by-<hash>`, which holds the controller's name.

        An existing object that `owner` does not control is never changed, and `NotOwned` is raised. With
        `take_over`, an object that has no controlling owner is adopted instead, provided that `owner` still
        exists and is not being deleted.

        Others' changes to the fields in `body` are undone. If you drop a field from `body`, `ensure` removes
        it from the child. Unlike a plain apply, it does so even if another field manager also owns the field.
        Three kinds of field are not removed:

        - The replica count stays, so that an autoscaler can take over. This is the field that the `scale`
          subresource sets. If a custom kind keeps its count somewhere other than `spec.replicas`, the account
          needs `get` on the CRD or on the `scale` subresource, so that `ensure` can find the field.
        - The `rules` of a ClusterRole with an `aggregationRule` stay, because Kubernetes fills them in.
        - If two controllers ensure the same child of the same owner and both set a field, the field stays
          until both have dropped it.

        If a field that somebody else added cannot coexist with `body`, such as a second type of probe,
        `ensure` removes that field, unless it is a finalizer or an owner reference. If removing the
        conflicting fields would not make the child valid, `ensure` raises `Invalid` and removes nothing.

        With `if_exists="keep"`, the child is created if it is missing, and an existing child is not changed.
        If `take_over` adopts an object in this mode, only its metadata changes: it becomes a child, and gets
        the labels in `body`.

        With `if_exists="recreate"`, the child is deleted and created again if the server refuses to change an
        immutable field. These rules apply:

        - A dry run must first accept the new body, or its error is raised. The old child still exists during
          that dry run. Reusing its node ports or cluster IP is fine, but a quota must have room for one more
          object.
        - A PersistentVolumeClaim, a PersistentVolume, a Namespace or a CRD is never deleted. `Invalid` is
          raised.
        - A StatefulSet's Pods keep running if the new selector matches them. Otherwise the Pods are deleted.
          If deleting the Pods would also delete their claims, because of the StatefulSet's retention policy,
          `ensure` deletes nothing and raises `Invalid`.
        - While the old child is still being deleted, a `Requeue` with the reason `Recreating` is raised.
          Outside a reconcile, `Conflict` is raised.

        If the owner is namespaced, a child that is cluster-scoped or in another namespace needs two things.
        The owner must have the controller's finalizer, and an informer that you passed to `owns` must cover
        the child. Otherwise ValueError is raised. Such a child gets the label `kube-informer/owner-uid` and
        the annotation `kube-informer/owner`. An owner that is restored from a backup has a new UID, which no
        longer matches the label. `ensure` then raises `NotOwned`, unless you pass `take_over=True` and the
        old owner is gone. If somebody copies the child to another name, the copy is not a child.

        When `owner` is deleted, the controller runs `finalize`, and then deletes the children that have the
        label `kube-informer/owner-uid`. It does not wait for their own finalizers. If the controller's
        finalizer is removed from an owner that is not being deleted, these children are not deleted.

        If the child's namespace is being deleted, the server answers `Forbidden`. That failure is logged
        once, at level INFO, and the key is retried after 5 minutes or at its next change.
        """
        return run_inline(
            self.__children.ensure(self.__call(BlockingChannel), body, owner, take_over, if_exists)
        )

    async def ensure_async(
        self,
        body: Body,
        owner: Body,
        *,
        take_over: bool = False,
        if_exists: Literal["apply", "keep", "recreate"] = "apply",
    ) -> Object:
        """`ensure` for a coroutine."""
        return await self.__children.ensure(self.__call(AsyncChannel), body, owner, take_over, if_exists)

    def children(self, owner: Body, resource: ResourceLike | None = None) -> list[Object]:
        """Return the cached children of `owner`. Pass `resource` to get only the children of that kind.

        The children come from the informers given to `owns`. Raises ValueError if none of those informers
        covers the owner's namespace. This check is skipped if the controller has a finalizer, because such a
        controller may keep all its children in other namespaces.
        """
        return self.__children.of(owner, resource)

    def prune(
        self, owner: Body, *, keep: Iterable[Body], resource: ResourceLike | None = None, now: bool = False
    ) -> list[Object]:
        """Delete the `children` of `owner` that this controller's `ensure` made, except those in `keep`.

        `keep` holds Objects or bodies. With `resource`, only children of that kind are deleted.

        Inside a reconcile, the deletes wait until the reconcile returns. Any child that this reconcile has
        passed to `ensure` is kept, even if it is not in `keep`. If the reconcile raises, nothing is deleted.
        The deletes are made at once in three cases: with `now=True`, inside `finalize`, and outside a
        reconcile. In the first two cases, `prune` still spares the children that the current call has already
        passed to `ensure`. If the server refuses a delete, the other deletes are still made, and then the
        reconcile fails.

        Returns the children that were deleted, or are due to be. If you pass one of these children to
        `ensure` later in the same reconcile, it is not deleted after all.

        Raises ValueError, and deletes nothing, in two cases:

        - No informer given to `owns` covers the children.
        - One of the children to delete is a Namespace or a CRD, and deleting it would also delete a child
          that you keep.
        """
        return run_inline(self.__pruner.prune(self.__call(BlockingChannel), owner, keep, resource, now))

    async def prune_async(
        self, owner: Body, *, keep: Iterable[Body], resource: ResourceLike | None = None, now: bool = False
    ) -> list[Object]:
        """`prune` for a coroutine."""
        return await self.__pruner.prune(self.__call(AsyncChannel), owner, keep, resource, now)

    def set_status(self, obj: Body, status: Body) -> Object:
        """Make this controller's part of the status equal to `status`, and return the object.

        `status` is a dict or a model. It is written by a forced apply, with the field manager
        `<name>-status`. Nothing is sent if nothing would change. Fields that an earlier call set and this
        call leaves out are removed. Other writers' fields stay, and so do fields that you wrote with `patch`.

        Any list field in `status`, except `conditions`, replaces the whole stored list, including items that
        others added. To keep their items, give the field `x-kubernetes-list-type: map` in the CRD.

        What happens to a condition that you set earlier and now leave out depends on the schema of
        `status.conditions`. With `x-kubernetes-list-type: map`, the condition is removed. Otherwise it stays.
        To find out the list's type, the controller sends a dry run, at most once a minute.

        If the kind has no status subresource, this call needs the right to `patch` the kind itself. For such
        a kind, the write itself increments `metadata.generation`. To compensate, the call adds 1 to every
        `observedGeneration` that you pass, including those in conditions. It does not add 1 if the spec has
        changed since you read `obj`.

        Raises `NotFound` if `obj` is gone, and `Conflict` if a new object has taken its name. Raises
        ValueError if `status` would change the condition that the controller's `condition` option maintains.
        """
        return run_inline(self.__status.set(self.__call(BlockingChannel), obj, status))

    async def set_status_async(self, obj: Body, status: Body) -> Object:
        """`set_status` for a coroutine."""
        return await self.__status.set(self.__call(AsyncChannel), obj, status)

    def __call(self, way: type[Channel]) -> ApiCall:
        return self.__engine.client._rest.call(way)

    def enqueue(self, key: str | Object) -> None:
        """Ask for a reconcile of this key.

        If this process does not lead, or does not hold the key's shard, the key waits until it does. A name
        with no namespace is resolved as by `Informer.get`. Raises ValueError for a key that can never be in
        the informer's cache, such as one in a namespace that is not watched.
        """
        key, scope = self.__key_of(key), self.__engine.cache.scope
        scope.spec.check_covers(key.rpartition("/")[0], scope.name)
        self.__engine.enqueue(key)

    def explain(self, key: str | Object) -> str:
        """Say what is happening to this key now, and why. The text is for people, and its wording may change.

        The key may be running, queued, held or idle. A held key is waiting for something, such as a backoff
        or leadership, and the text says for what. The text gives an error's class and HTTP status, but not
        its message, which could contain a secret. Only the message of a `TerminalError` is shown.

        The call never waits for a reconcile or for the server, and any thread or event loop may make it. The
        controller remembers how the last reconcile ended for each key that is failing or queued, and for the
        4,096 latest idle keys.
        """
        return self.__engine.explain(self.__key_of(key))

    def record(
        self, obj: Body, reason: str, message: str, *, type: Literal["Normal", "Warning"] = "Normal"
    ) -> None:
        """Record an Event about `obj`, in the background.

        A repeat within an hour increments the count of the earlier Event. A message is cut at 1,024 bytes.
        Events about cluster-scoped objects go to the namespace `default`.

        Two limits apply to each combination of object and reason. The first 25 calls are sent, and after that
        at most one every five minutes. Separately, the first nine different messages each get their own Event
        object, and later messages all update one further Event. An Event is dropped if the server refuses it,
        or if 1,000 different Events are waiting to be sent.

        The controller's own Event for a key that keeps failing has the reason `ReconcileFailed`.
        """
        if type not in ("Normal", "Warning"):
            raise ValueError(f"an Event's type is 'Normal' or 'Warning', not {type!r}")
        if not isinstance(reason, str) or not isinstance(message, str):
            raise TypeError("an Event's reason and message are strings")
        check_cluster(obj, self.__engine.cache.cluster)
        about = as_object(obj)
        if not about.kind or not about.name:
            raise ValueError("an Event is about an object with a kind and a name: pass it as it was read")
        self.__engine.events.record(about, type, reason, message)

    def start(self) -> None:
        """Begin in the background. No reconcile starts before all its informers have synced."""
        with interrupts_deferred():
            self.__engine.start()

    def stop(self, timeout: float | None = STOP_TIMEOUT) -> None:
        """Start no more reconciles, and wait up to `timeout` for those that are running.

        A controller also stops when any of its informers stops, or when its event loop has closed. A stopped
        controller cannot be started again.
        """
        stop(self.__engine, timeout)

    def wait_idle(self, timeout: Timeout = Default.TIMEOUT) -> None:
        """Wait until every earlier change is reconciled, along with the changes that those reconciles make.

        A key that is waiting for a retry after a failure counts as work. A key that is waiting for the delay
        of a `Requeue` does not. On a standby, this call does not wait for the leader's reconciles. This call
        reads the metadata of every informer's objects from the server, so it is meant for tests. Raises
        `SyncError` on timeout.
        """
        runner = self.__engine.on_loop
        if runner is not None and runner.loop is running_loop():
            raise SyncError("waiting here would block the reconciles: use `await wait_idle_async()`")
        for wait in self.__idleness(timeout):
            wait.block()

    async def wait_idle_async(self, timeout: Timeout = Default.TIMEOUT) -> None:
        for wait in self.__idleness(timeout):
            await wait.suspend()

    def __idleness(self, timeout: Timeout) -> list[Wait]:
        engine = self.__engine
        if current_work() in engine.running_work():
            raise SyncError(
                "a reconcile cannot wait for its own controller to be idle: return Requeue instead"
            )
        return engine.idleness(resolve_timeout(timeout, engine.cache.sync_timeout))

    def __key_of(self, key: object) -> str:
        if not isinstance(key, str) and isinstance(key, Object):  # The first test is far cheaper.
            key = key.key
        if not isinstance(key, str) or not key:
            raise TypeError(
                f"a key is a string like 'namespace/name', or an Object, not {type(key).__name__}"
            )
        scope = self.__engine.cache.scope
        if "/" in key and (resource := scope.kind.resource) is not None and not resource.namespaced:
            raise ValueError(
                f"{resource} are cluster-scoped, so {key!r} is not the key of one: give the name"
            )
        return scope.key_of(key)


def _cache_of(informer: Informer | InformerSet) -> AnyCache:
    if not isinstance(informer, Informer | InformerSet):
        raise TypeError(f"expected factory.informer(...), not {type(informer).__name__}")
    return informer._cache


def engine_of(controller: Controller) -> Engine:
    engine: Engine | None = vars(controller).get("_Controller__engine")
    if engine is None:
        raise TypeError(f"{type(controller).__name__}.__init__ must call super().__init__(informer, ...)")
    return engine
