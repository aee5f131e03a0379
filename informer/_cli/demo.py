"""`informer demo`: two replicas and a handover. Each step checks that what it tells of has happened."""

from __future__ import annotations

import logging
import queue
import time
from contextlib import ExitStack

from informer._cli import terminal
from informer._cli.arguments import Options
from informer._cli.delta_format import type_column
from informer._cli.demo_shards import share_the_work
from informer._cli.demo_steps import NAMESPACE, TIMEOUT, check, create, failure, step
from informer._client.client import Client
from informer._informers.factory import InformerFactory
from informer._leaderelection.elector import LeaderElector
from informer._model.delta import Delta
from informer.testing import ControlPlane, FakeCluster


class _DemoReplica:
    """What one process of an operator would hold."""

    def __init__(self, name: str, colour: str, client: Client, stack: ExitStack) -> None:
        self.name = name
        self._label = terminal.paint(name, colour)
        self._received: queue.SimpleQueue[Delta] = queue.SimpleQueue()
        self.factory = stack.enter_context(InformerFactory(client, sync_timeout=TIMEOUT))
        self.elector = LeaderElector("demo", namespace=NAMESPACE, identity=name, client=client)
        self.config_maps = self.factory.informer("configmaps", namespace=NAMESPACE)
        self.config_maps.add_handler(self._received.put, leader=self.elector)
        self.config_maps.wait_for_sync()
        stack.enter_context(self.elector)

    def say(self, text: str) -> None:
        print(f"   {self._label}  {text}", flush=True)

    def wait_to_lead(self) -> None:
        check(self.elector.wait_until_leader(TIMEOUT), f"{self.name} did not become the leader")

    def receive(self, type: str, *names: str) -> None:
        """Show the handler's next deltas, which must be these, in any order."""
        awaited = {(type, name) for name in names}
        while awaited:
            try:
                delta = self._received.get(timeout=TIMEOUT)
            except queue.Empty:
                raise failure(f"{self.name} did not receive {type} for {', '.join(names)}") from None
            name = delta.object.name
            details = (
                f"version={delta.object.at('data.version')}  {terminal.paint(f'({delta.cause})', 'dim')}"
            )
            self.say(f"{type_column(delta)} {name:8}  {details}")
            check((delta.type, name) in awaited, f"{self.name} received {delta.type} for {name}")
            awaited.remove((delta.type, name))

    def check_not_called(self) -> None:
        check(self._received.empty(), f"the handler of {self.name} was called out of turn")


def run(options: Options) -> int:
    with terminal.library_log(logging.WARNING), ExitStack() as stack:
        cluster = ControlPlane(controller_manager=False) if options.real else FakeCluster()
        step(
            "Start a real etcd and kube-apiserver."
            if options.real
            else "Start a fake cluster in this process."
        )
        stack.enter_context(cluster)
        cluster.client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
        moral = (share_the_work if options.shards else _hand_over)(cluster, stack)
    print(f"\n{moral}")
    return 0


def _hand_over(cluster: ControlPlane | FakeCluster, stack: ExitStack) -> str:
    client = cluster.client
    cart, checkout, search = (create(client, name) for name in ("cart", "checkout", "search"))
    print(f"   It has three ConfigMaps: {cart.name}, {checkout.name} and {search.name}.")

    step("Start two replicas. Each has a handler that runs only while it leads.")
    first = _DemoReplica("replica-a", "cyan", Client(cluster.api_client), stack)
    first.wait_to_lead()
    first.say("is the leader")
    first.receive("ADDED", cart.name, checkout.name, search.name)
    second = _DemoReplica("replica-b", "magenta", Client(cluster.api_client), stack)
    second.check_not_called()
    second.say(f"stands by: {len(second.config_maps)} objects in its cache, and no call to its handler")

    step(f"Change {cart.name}.")
    second.config_maps.wait_for_write(client.patch(cart, {"data": {"version": "2"}}))
    first.receive("MODIFIED", cart.name)
    second.check_not_called()
    second.say("has the change in its cache, and still no call")

    step(f"Stop the leader. While it shuts down, somebody deletes {search.name}.")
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

    step(f"Change {checkout.name}.")
    client.patch(checkout, {"data": {"version": "2"}})
    second.receive("MODIFIED", checkout.name)
    first.check_not_called()
    return "The new leader got every object as an add, and the delete that nobody had handled."
