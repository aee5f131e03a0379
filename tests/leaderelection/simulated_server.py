"""Leases in memory, and a way to them for each simulated replica. There is no thread and no socket."""

import json
from collections import deque

from informer._model.errors import AlreadyExists, Conflict, NotFound, Unreachable
from informer._runtime import clock


class LeaseServer:
    def __init__(self):
        self.leases = {}
        self.version = 1
        self.watchers = []
        self.requests = 0

    def handle(self, method, name, query, body):
        self.requests += 1
        stored = self.leases.get(name)
        if method == "GET" and name is None:
            labelled = [each for each in self.leases.values() if each["metadata"].get("labels")]
            return {"kind": "LeaseList", "metadata": {}, "items": labelled}
        if method == "POST":
            if (name := body["metadata"]["name"]) in self.leases:
                raise AlreadyExists(name, 409)
        elif stored is None:
            raise NotFound(name, 404)
        if method == "GET":
            return stored
        asked = body["preconditions" if method == "DELETE" else "metadata"].get("resourceVersion")
        if method != "POST" and asked != stored["metadata"]["resourceVersion"]:
            raise Conflict(name, 409)
        if "dryRun" in query:
            return body
        return self.delete(name) if method == "DELETE" else self._change(body, gone=False)

    def delete(self, name):
        return self._change(self.leases[name], gone=True)

    def _change(self, lease, gone):
        self.version += 1
        lease = {**lease, "metadata": {**lease["metadata"], "resourceVersion": str(self.version)}}
        if gone:
            del self.leases[lease["metadata"]["name"]]
        else:
            self.leases[lease["metadata"]["name"]] = lease
        for watcher in self.watchers:
            watcher(lease, gone)
        return lease


class Link:
    """Stands in for a replica's Transport, and for its watch."""

    def __init__(self, server, linger):
        """`linger` is called on each side of a request. The rest of the world may go on in it."""
        self.server, self.linger = server, linger
        self.cut_until = self.silent_until = self.replies_lost_until = 0.0
        self.refuses = lambda method, name: False
        self.deliver = lambda lease, gone: None
        self._held_back = deque()

    def fetch(self, request, deadline, cancel):
        if deadline <= clock.now():
            raise Unreachable("no time is left")
        method, query, body = request.method, request.query, request.body
        name = request.path.partition("/leases")[2].removeprefix("/") or None
        body = body and json.loads(body)
        self.linger()
        if clock.now() < self.cut_until or self.refuses(method, name or (body and body["metadata"]["name"])):
            raise Unreachable("no way through")
        try:
            reply = json.dumps(self.server.handle(method, name, query or {}, body)).encode()
        finally:
            self.linger()
        if method != "GET" and clock.now() < self.replies_lost_until:
            raise Unreachable("the reply was lost")
        return reply

    def on_event(self, lease, gone):
        self._held_back.append((lease, gone))
        if clock.now() >= self.cut_until and clock.now() >= self.silent_until:
            while self._held_back:
                self.deliver(*self._held_back.popleft())
