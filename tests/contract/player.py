"""A loopback server of ConfigMaps that sends whatever list and watch bytes a test gives it, at full speed."""

import contextlib
import itertools
import queue
import select

from informer import Client, InformerFactory
from tests.support import scripted

_CONFIG_MAPS = {
    "resource": "configmaps",
    "singularResource": "configmap",
    "responseKind": {"group": "", "version": "", "kind": "ConfigMap"},
    "scope": "Namespaced",
    "verbs": ["get", "list", "watch"],
}
_GROUPS = {
    "/api": [{"metadata": {}, "versions": [{"version": "v1", "resources": [_CONFIG_MAPS]}]}],
    "/apis": [],
}


def body(name, version, *, uid=None, data=b"{}"):
    metadata = (
        f'{{"name":"{name}","namespace":"default","uid":"{uid or name}","resourceVersion":"{version}"}}'
    )
    return b'{"metadata":%b,"data":%b}' % (metadata.encode(), data)


def event(kind, body):
    return b'{"type":"%b","object":%b}\n' % (kind.encode(), body)


def page(version, bodies):
    return b'{"metadata":{"resourceVersion":"%d"},"items":[%b]}' % (version, b",".join(bodies))


def in_pieces(events, count):
    events = iter(events)
    while piece := b"".join(itertools.islice(events, count)):
        yield piece


class Player:
    def __init__(self, folder):
        self.list = lambda call: [page(1, [])]  # gives the pieces of the reply
        self._scripts = queue.Queue()
        self._server = scripted.Server(self._answer)
        self.calls = self._server.calls
        kubeconfig = scripted.replace(folder / "kubeconfig", scripted.document(self._server.url))
        self.client = Client.from_kubeconfig(kubeconfig)

    def play(self, pieces):
        """Send these on the open watch, or on the next."""
        self._scripts.put(pieces)

    def close(self):
        self._server.close()

    @contextlib.contextmanager
    def informer(self, **options):
        with contextlib.closing(self._server), InformerFactory(self.client, watch_timeout=3600) as factory:
            informer = factory.informer("configmaps", **options)
            informer.wait_for_sync()
            yield informer

    def _answer(self, call):
        path = call.target.partition("?")[0]
        if path in _GROUPS:
            kind = {"kind": "APIGroupDiscoveryList", "apiVersion": "apidiscovery.k8s.io/v2"}
            return call.reply(body={**kind, "items": _GROUPS[path]})
        call.send(scripted.CHUNKED)
        for piece in self._watch(call) if "watch=true" in call.target else self.list(call):
            call.send(scripted.chunk(piece))
        return call.send(scripted.chunk(b""))

    def _watch(self, call):
        hung_up = select.poll()
        hung_up.register(call.sock, select.POLLIN)
        while not hung_up.poll(0):
            with contextlib.suppress(queue.Empty):
                script = self._scripts.get(timeout=0.02)
                if hung_up.poll(0):
                    self.play(script)  # it was meant for the next watch
                else:
                    yield from script
