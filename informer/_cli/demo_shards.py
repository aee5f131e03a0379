"""`informer demo --shards`: replicas join and leave. Each step checks that what it tells of has happened."""

from __future__ import annotations

from contextlib import ExitStack

from informer._cli import terminal
from informer._cli.demo_steps import NAMESPACE, TIMEOUT, check, create, step
from informer._client.client import Client
from informer._controller.controller import Controller
from informer._informers.factory import InformerFactory
from informer._leaderelection.shards import Shards
from informer._model.object import Object
from informer._runtime.waiting import Wait
from informer.testing import ControlPlane, FakeCluster

_SHARDS, _OBJECTS = 12, 60
_COLOURS = {"replica-a": "cyan", "replica-b": "magenta", "replica-c": "yellow"}


class _ShardedReplica(Controller):
    """What one process of an operator would hold."""

    def __init__(self, name: str, client: Client, stack: ExitStack) -> None:
        self.reconciled: list[str] = []
        self.held_before: frozenset[int] = frozenset()
        # A newcomer waits two periods for its share, which would make a slow demo of the default.
        self.shards = Shards(
            "demo", count=_SHARDS, namespace=NAMESPACE, identity=name, client=client, retry_period=0.3
        )
        factory = stack.enter_context(InformerFactory(client, sync_timeout=TIMEOUT))
        super().__init__(factory.informer("configmaps", namespace=NAMESPACE), leader=self.shards)
        stack.enter_context(self)
        stack.enter_context(self.shards)

    def reconcile(self, key: str, obj: Object | None) -> None:
        self.reconciled.append(key)


def share_the_work(cluster: ControlPlane | FakeCluster, stack: ExitStack) -> str:
    objects = [create(cluster.client, f"site-{number}") for number in range(_OBJECTS)]
    print(f"   It has {_OBJECTS} ConfigMaps, whose keys fall into {_SHARDS} shards.")
    replicas: list[_ShardedReplica] = []
    for name in _COLOURS:
        step(
            f"{name} joins." if replicas else f"Start {name}, with a controller that has leader=Shards(...)."
        )
        replicas.append(_ShardedReplica(name, Client(cluster.api_client), stack))
        _show_move(replicas, objects, _SHARDS // len(replicas))

    step("Change every ConfigMap.")
    for obj in objects:
        cluster.client.patch(obj, {"data": {"version": "2"}})
    for replica in replicas:
        _show(replica, replica.shards.held, objects)

    leaving = replicas.pop(0)
    step(f"{leaving.shards.identity} stops.")
    share = len(leaving.shards.held)
    leaving.shards.stop()
    _show_move(replicas, objects, share)
    return (
        "Every replica worked, each key had one holder at a time, and only the shards that had to move did."
    )


def _show_move(replicas: list[_ShardedReplica], objects: list[Object], to_move: int) -> None:
    def is_even() -> bool:
        return all(len(each.shards.held) == _SHARDS // len(replicas) for each in replicas)

    news = [each.shards._candidate.changes for each in replicas]
    check(Wait(news, is_even, TIMEOUT).block(), "the shares did not become even")
    check(
        len({shard for each in replicas for shard in each.shards.held}) == _SHARDS, "a shard has two holders"
    )
    gains = [each.shards.held - each.held_before for each in replicas]
    check(sum(map(len, gains)) == to_move, "more shards moved than had to")
    for replica, gained in zip(replicas, gains, strict=True):
        replica.held_before = replica.shards.held
        _show(replica, gained, objects)


def _show(replica: _ShardedReplica, due: frozenset[int], objects: list[Object]) -> None:
    """It must have reconciled the keys of the shards that were `due`, and no others."""
    shards, name = replica.shards, replica.shards.identity
    replica.wait_idle()
    keys, replica.reconciled = set(replica.reconciled), []
    expected = {obj.key for obj in objects if shards.shard_of(obj) in due}
    check(
        keys == expected,
        f"{name} reconciled {len(keys)} keys, and not the {len(expected)} that were its to do",
    )
    row = " ".join(f"{shard:2}" if shard in shards.held else " ." for shard in range(_SHARDS))
    print(f"   {terminal.paint(f'{name}  {row}', _COLOURS[name])}   reconciled {len(keys)} keys", flush=True)
