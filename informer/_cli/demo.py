"""`informer demo`: runs replicas of an operator on a throwaway cluster, with only the library's public API.

By default, a standby takes over from a leader. With --shards, replicas join and leave while all of them work.
Each step checks that what it prints has really happened.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from contextlib import ExitStack

from informer._cache.handlers import EventHandler
from informer._cli import terminal
from informer._cli.arguments import Options
from informer._cli.watch import type_column
from informer._client.client import Client
from informer._controller.controller import Controller
from informer._informers.factory import InformerFactory
from informer._leaderelection.elector import LeaderElector
from informer._leaderelection.shards import Shards
from informer._model.delta import Delta
from informer._model.errors import InformerError
from informer._model.object import Object
from informer.testing import ControlPlane, FakeCluster

_NAMESPACE = "demo"
_TIMEOUT = 30


def run(options: Options) -> int:
    with terminal.library_log(logging.WARNING), ExitStack() as stack:
        cluster = ControlPlane(controller_manager=False) if options.real else FakeCluster()
        _step(
            "Start a real etcd and kube-apiserver."
            if options.real
            else "Start a fake cluster in this process."
        )
        stack.enter_context(cluster)
        cluster.client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": _NAMESPACE}})
        conclusion = (_share_the_work if options.shards else _hand_over)(cluster, stack)
    print(f"\n{conclusion}")
    return 0


def _create(client: Client, name: str) -> Object:
    metadata = {"name": name, "namespace": _NAMESPACE}
    return client.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"version": "1"}}
    )


def _step(text: str) -> None:
    print(f"\n{terminal.paint(text, 'bold')}", flush=True)


def _check(happened: bool, otherwise: str) -> None:
    """End the demo with the message `otherwise`, unless `happened` is true."""
    if not happened:
        raise _failure(otherwise)


def _failure(what: str) -> InformerError:
    return InformerError(f"the demo went wrong: {what}")


# A standby takes over from a leader


class _ElectedReplica:
    """Stands for one process of an operator. It has an informer, whose handler runs only while it leads."""

    def __init__(self, name: str, colour: str, client: Client, stack: ExitStack) -> None:
        self.name = name
        self._label = terminal.paint(name, colour)
        self._received: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        self.factory = stack.enter_context(InformerFactory(client, sync_timeout=_TIMEOUT))
        self.elector = LeaderElector("demo", namespace=_NAMESPACE, identity=name, client=client)
        self.config_maps = self.factory.informer("configmaps", namespace=_NAMESPACE)
        self.config_maps.add_handler(self._received.put, leader=self.elector)
        self.config_maps.wait_for_sync()
        stack.enter_context(self.elector)

    def say(self, text: str) -> None:
        print(f"   {self._label}  {text}", flush=True)

    def wait_to_lead(self) -> None:
        _check(self.elector.wait_until_leader(_TIMEOUT), f"{self.name} did not become the leader")

    def receive(self, type: str, *names: str) -> None:
        """Print the handler's next deltas. Fail unless they have this type and these names, in any order."""
        awaited = {(type, name) for name in names}
        while awaited:
            try:
                delta = self._received.get(timeout=_TIMEOUT)
            except queue.Empty:
                raise _failure(f"{self.name} did not receive {type} for {', '.join(names)}") from None
            name = delta.object.name
            details = (
                f"version={delta.object.at('data.version')}  {terminal.paint(f'({delta.cause})', 'dim')}"
            )
            self.say(f"{type_column(delta)} {name:8}  {details}")
            _check((delta.type, name) in awaited, f"{self.name} received {delta.type} for {name}")
            awaited.remove((delta.type, name))

    def check_not_called(self) -> None:
        _check(self._received.empty(), f"the handler of {self.name} was called while it should be idle")


def _hand_over(cluster: ControlPlane | FakeCluster, stack: ExitStack) -> str:
    """Run the demo of leader election, and return its closing sentence."""
    client = cluster.client
    cart, checkout, search = (_create(client, name) for name in ("cart", "checkout", "search"))
    print(f"   It has three ConfigMaps: {cart.name}, {checkout.name} and {search.name}.")

    _step("Start two replicas. Each has a handler that runs only while it leads.")
    first = _ElectedReplica("replica-a", "cyan", Client(cluster.api_client), stack)
    first.wait_to_lead()
    first.say("is the leader")
    first.receive("ADDED", cart.name, checkout.name, search.name)
    second = _ElectedReplica("replica-b", "magenta", Client(cluster.api_client), stack)
    second.check_not_called()
    second.say(f"stands by: {len(second.config_maps)} objects in its cache, and no call to its handler")

    _step(f"Change {cart.name}.")
    second.config_maps.wait_for_write(client.patch(cart, {"data": {"version": "2"}}))
    first.receive("MODIFIED", cart.name)
    second.check_not_called()
    second.say("has the change in its cache, and still no call")

    _step(f"Stop the leader. While it shuts down, somebody deletes {search.name}.")
    first.factory.stop()
    first.say("handles nothing more")
    client.delete(search)
    second.config_maps.wait_for_delete(search)
    first.check_not_called()
    second.check_not_called()
    first.say("releases the Lease")
    began = time.monotonic()
    first.elector.stop()
    second.wait_to_lead()
    second.say(f"is the leader, {(time.monotonic() - began) * 1000:.0f} ms later")
    second.receive("DELETED", search.name)
    second.receive("ADDED", cart.name, checkout.name)

    _step(f"Change {checkout.name}.")
    client.patch(checkout, {"data": {"version": "2"}})
    second.receive("MODIFIED", checkout.name)
    first.check_not_called()
    return "The new leader got every object as an add, and the delete that nobody had handled."


# Replicas share the work

_SHARDS, _OBJECTS = 12, 60
_COLOURS = {"replica-a": "cyan", "replica-b": "magenta", "replica-c": "yellow"}


class _GainNotifier(EventHandler):
    """Notifies a condition each time its replica gains a shard."""

    def __init__(self, gained: threading.Condition) -> None:
        self._gained = gained

    def on_shard_gained(self, shard: int) -> None:
        with self._gained:
            self._gained.notify_all()


class _ShardedReplica(Controller):
    """Stands for one process of a sharded operator: a controller that records the keys it reconciles."""

    def __init__(self, name: str, client: Client, stack: ExitStack, gained: threading.Condition) -> None:
        self.reconciled: list[str] = []
        self.held_before: frozenset[int] = frozenset()
        # A new replica waits two retry periods for its share, so a short period keeps the demo quick.
        self.shards = Shards(
            "demo", count=_SHARDS, namespace=_NAMESPACE, identity=name, client=client, retry_period=0.3
        )
        factory = stack.enter_context(InformerFactory(client, sync_timeout=_TIMEOUT))
        config_maps = factory.informer("configmaps", namespace=_NAMESPACE)
        config_maps.add_handler(_GainNotifier(gained), leader=self.shards)
        super().__init__(config_maps, leader=self.shards)
        stack.enter_context(self)
        stack.enter_context(self.shards)

    def reconcile(self, key: str, obj: Object | None) -> None:
        self.reconciled.append(key)


def _share_the_work(cluster: ControlPlane | FakeCluster, stack: ExitStack) -> str:
    """Run the demo of shards, and return its closing sentence."""
    objects = [_create(cluster.client, f"site-{number}") for number in range(_OBJECTS)]
    print(f"   It has {_OBJECTS} ConfigMaps, whose keys fall into {_SHARDS} shards.")
    replicas: list[_ShardedReplica] = []
    gained = threading.Condition()
    for name in _COLOURS:
        _step(
            f"{name} joins." if replicas else f"Start {name}, with a controller that has leader=Shards(...)."
        )
        replicas.append(_ShardedReplica(name, Client(cluster.api_client), stack, gained))
        _show_move(replicas, objects, _SHARDS // len(replicas), gained)

    _step("Change every ConfigMap.")
    for obj in objects:
        cluster.client.patch(obj, {"data": {"version": "2"}})
    for replica in replicas:
        _show(replica, replica.shards.held, objects)

    leaving = replicas.pop(0)
    _step(f"{leaving.shards.identity} stops.")
    share = len(leaving.shards.held)
    leaving.shards.stop()
    _show_move(replicas, objects, share, gained)
    return (
        "Every replica worked, each key had one holder at a time, and only the shards that had to move did."
    )


def _show_move(
    replicas: list[_ShardedReplica], objects: list[Object], to_move: int, gained: threading.Condition
) -> None:
    """Wait until all replicas have equally many shards, and print each replica's shards.

    Fail unless exactly `to_move` shards have gone to a new replica since the last call.
    """

    def is_even() -> bool:
        return all(len(each.shards.held) == _SHARDS // len(replicas) for each in replicas)

    with gained:  # `gained` is notified each time that a replica gains a shard.
        _check(gained.wait_for(is_even, _TIMEOUT), "the shares did not become even")
    _check(
        len({shard for each in replicas for shard in each.shards.held}) == _SHARDS, "a shard has two holders"
    )
    gains = [each.shards.held - each.held_before for each in replicas]
    _check(sum(map(len, gains)) == to_move, "more shards moved than had to")
    for replica, new_shards in zip(replicas, gains, strict=True):
        replica.held_before = replica.shards.held
        _show(replica, new_shards, objects)


def _show(replica: _ShardedReplica, expected_shards: frozenset[int], objects: list[Object]) -> None:
    """Print a replica's shards.

    Fail unless the keys that it has reconciled since the last call are exactly those in `expected_shards`.
    """
    shards, name = replica.shards, replica.shards.identity
    replica.wait_idle()
    keys, replica.reconciled = set(replica.reconciled), []
    expected = {obj.key for obj in objects if shards.shard_of(obj) in expected_shards}
    _check(
        keys == expected,
        f"{name} reconciled {len(keys)} keys, and not the {len(expected)} that were its to do",
    )
    row = " ".join(f"{shard:2}" if shard in shards.held else " ." for shard in range(_SHARDS))
    print(f"   {terminal.paint(f'{name}  {row}', _COLOURS[name])}   reconciled {len(keys)} keys", flush=True)
