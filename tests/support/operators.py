"""A namespace on either cluster with an operator in it, which is plain or async, behind a proxy."""

import asyncio
import contextlib
import threading

from informer import Controller, InformerFactory
from tests.support.objects import new_namespace
from tests.support.proxy import FaultProxy


class Plain(Controller):
    """Runs `script(self, obj)`, which is written once, as a coroutine over `do`."""

    def __init__(self, informer, script, **options):
        super().__init__(informer, **{"name": "sites", **options})
        self.script, self.calls = script, 0

    async def do(self, method, *args, **options):
        return getattr(self, method)(*args, **options)

    async def turn(self, obj):
        self.calls += 1
        if self.script and obj is not None and not obj.deleting:
            await self.script(self, obj)

    def reconcile(self, key, obj):
        self.finish(self.turn(obj))

    def finish(self, coroutine):
        try:
            coroutine.send(None)
        except StopIteration as end:
            return end.value

    def call(self, method, *args, **options):
        """From outside any reconcile."""
        return self.finish(self.do(method, *args, **options))

    def running(self):
        return self


class Async(Plain):
    async def do(self, method, *args, **options):
        return await getattr(self, f"{method}_async")(*args, **options)

    async def reconcile(self, key, obj):
        await self.turn(obj)

    def finish(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    @contextlib.contextmanager
    def running(self):
        self.loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self.loop.run_forever)
        thread.start()
        try:
            self.finish(self.__aenter__())
            yield self
        finally:
            self.finish(self.__aexit__())
            self.loop.call_soon_threadsafe(self.loop.stop)
            thread.join()
            self.loop.close()


class Stage(contextlib.ExitStack):
    """`client` goes straight to the cluster, and the operator through `proxy`. Owners are ConfigMaps."""

    def __init__(self, cluster, way):
        super().__init__()
        self.cluster, self.client, self.way = cluster, cluster.client, way
        self.namespace = new_namespace(self.client)
        self.proxy = self.enter_context(FaultProxy(cluster))
        self.factory = self.enter_context(InformerFactory(self.proxy.client))

    def informer(self, resource, **options):
        return self.factory.informer(resource, namespace=self.namespace, **options)

    def make(self, script=None, *owned, of="configmaps", **options):
        operator = self.way(self.informer(of), script, **options)
        for each in owned:
            operator.owns(self.informer(each) if isinstance(each, str) else each)
        return operator

    def start(self, *args, **options):
        operator = self.enter_context(self.make(*args, **options).running())
        operator.wait_idle()
        return operator

    def body(self, kind, name, **fields):
        metadata = {"name": name, "namespace": self.namespace, **fields.pop("metadata", {})}
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}

    def owner(self, name="owner", **data):
        return self.client.create(self.body("ConfigMap", name, data=data))

    def get(self, resource, name):
        return self.client.get(resource, name, self.namespace)

    def names(self, resource="secrets"):
        return [each.name for each in self.client.list(resource, self.namespace)]

    def writes(self):
        return [
            (each.method, each.path.rpartition("/")[2])
            for each in self.proxy.requests
            if each.method != "GET" and "dryRun" not in each.query
        ]

    def before_next(self, method, act):
        """Does `act()` once, when such a request of the operator's is on its way to the cluster."""
        pending = [act]

        def match(request):
            if request.method == method and pending and "dryRun" not in request.query:
                pending.pop()()

        self.proxy.fail_next(500, match=match)


def secret(name, /, labels=None, **data):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": labels or {}},
        "stringData": data,
    }
