"""Serves more Pods than a small machine's etcd could hold, by varying the ones recorded from the real server.

Everything but the list and watch of all Pods is passed on to that server.
"""

from __future__ import annotations

import functools
import gzip
import io
import json
import queue
import random
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import msgspec

from benchmarks import data
from benchmarks.server import Server

_LISTED_AT = 1_000_000


def _vary(pod: data.Json, number: int, rng: random.Random) -> data.Json:
    """A sibling of the Pod: another replica, with its own ids and addresses."""
    metadata, status, ip = pod["metadata"], pod["status"], data.address(rng)
    name = f"{metadata['generateName']}{data.suffix(rng, 2)}{number:x}"
    containers = [c | {"containerID": data.container_id(rng)} for c in status["containerStatuses"]]
    return {
        "metadata": metadata | {"name": name, "uid": data.uid(rng), "resourceVersion": str(number + 1)},
        "spec": pod["spec"] | {"nodeName": _node(number // data.PODS_PER_NODE)},
        "status": status | {"podIP": ip, "podIPs": [{"ip": ip}], "containerStatuses": containers},
    }


_node = functools.cache(data.node)


class Playback(ThreadingHTTPServer):
    def __init__(self, real: Server, kubeconfig: Path, in_order: bool) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.real = real
        self.count = 0  # How many Pods a list gives.
        self.page = functools.cache(self._page)
        # Spread out, so that a short list has as many workloads as a long one.
        self._recorded = real.pods if in_order else random.Random(0).sample(real.pods, len(real.pods))
        self.watches: queue.SimpleQueue[io.BufferedIOBase] = queue.SimpleQueue()
        config = json.loads(real.cluster.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{self.server_port}"}
        config["users"][0]["user"] = {}
        kubeconfig.write_text(json.dumps(config))
        self.kubeconfig = kubeconfig

    def changes(self, times: int) -> list[bytes]:
        """Watch events in which each listed Pod gets a new address and containers so many times."""
        rng, events = random.Random(0), []
        pods = [self._pod(number) for number in range(self.count)]
        for version, pod in enumerate(rng.sample(pods * times, len(pods) * times), _LISTED_AT + 1):
            metadata = pod["metadata"] | {"resourceVersion": str(version)}
            changed = pod | {"metadata": metadata, "status": _vary(pod, 0, rng)["status"]}
            events.append(msgspec.json.encode({"type": "MODIFIED", "object": changed}) + b"\n")
        return events

    def send(self, events: list[bytes]) -> None:
        """To the next watch that has had none."""
        watch = self.watches.get(timeout=60)
        for event in events:
            watch.write(b"%x\r\n%b\r\n" % (len(event), event))

    def _pod(self, number: int) -> data.Json:
        return _vary(self._recorded[number % len(self._recorded)], number, random.Random(number))

    def _page(self, start: int, end: int, last: bool) -> bytes:
        items = [self._pod(number) for number in range(start, end)]
        metadata = {"resourceVersion": str(_LISTED_AT)} | ({} if last else {"continue": str(end)})
        page = {"kind": "PodList", "apiVersion": "v1", "metadata": metadata, "items": items}
        return gzip.compress(msgspec.json.encode(page), compresslevel=1)  # The real server's level.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Playback

    def log_message(self, format: str, *args: object) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):  # Contenders are killed, not stopped.
            super().handle()

    def do_GET(self) -> None:
        path, _, rest = self.path.partition("?")
        query, real, count = dict(parse_qsl(rest)), self.server.real, self.server.count
        if path != "/api/v1/pods":
            headers = real.authorization | {"Accept": self.headers.get("Accept", "application/json")}
            reply = real.pool.request("GET", real.cluster.url + self.path, headers=headers)
            self._send(reply.status, {"Content-Type": reply.headers["Content-Type"]}, reply.data)
        elif "watch" in query:
            self._send(200, {"Transfer-Encoding": "chunked"}, None)
            self.server.watches.put(self.wfile)
            self.connection.settimeout(float(query.get("timeoutSeconds", 3600)))
            with suppress(TimeoutError):
                self.connection.recv(1)
            self.wfile.write(b"0\r\n\r\n")
        else:
            start = int(query.get("continue", 0))
            end = min(count, start + int(query.get("limit", count)))
            self._send(200, {"Content-Encoding": "gzip"}, self.server.page(start, end, end == count))

    def _send(self, status: int, headers: dict[str, str], body: bytes | None) -> None:
        self.send_response_only(status)
        length = {} if body is None else {"Content-Length": str(len(body))}
        for name, value in ({"Content-Type": "application/json"} | headers | length).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body or b"")


@contextmanager
def playing(real: Server, *, in_order: bool = False) -> Iterator[Playback]:
    """`in_order` keeps a workload's Pods together, as the real server lists them."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Playback(real, Path(folder, "kubeconfig"), in_order) as playback,
    ):
        threading.Thread(target=playback.serve_forever, daemon=True).start()
        try:
            yield playback
        finally:
            playback.shutdown()
