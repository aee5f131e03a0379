"""A loopback HTTP proxy that breaks the way to a cluster on request.

One thread serves each connection, and a second reads each watch from the cluster, so that a watch can be
held back. `_changed` guards every setting of the proxy and all of a _Connection but its sockets.
"""

import contextlib
import functools
import http.client
import json
import select
import socket
import socketserver
import ssl
import struct
import tempfile
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tests.support.control_plane import admin_token, ca_path

_HOP_BY_HOP = {"connection", "content-length", "host", "keep-alive", "transfer-encoding"}
_REASONS = {410: "Expired", 422: "Invalid", 500: "InternalError", 504: "Timeout"}
_JUNK = b'\x00\xff{"this is": not JSON]\n'
_END, _BROKEN = object(), object()  # How the cluster finished a watch.


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict
    is_watch: bool
    time: float  # On the monotonic clock.
    headers: http.client.HTTPMessage = field(repr=False)
    body: bytes = field(repr=False)


@dataclass
class _Fault:
    match: object
    times: int = 1
    reply: tuple | None = None  # Status, headers and body, sent in place of the cluster's.
    cut_after: int | None = None
    act: object = None


def _matches(match, request):
    return match is None or match(request)


class FaultProxy:
    """Stands in front of a ControlPlane or a FakeCluster. Each `match` is a function of a Request.

    A request with no Authorization goes on as the administrator's.
    """

    def __init__(self, cluster):
        self.requests = []
        self.statuses = []  # The status of each reply.
        self._upstream = urlsplit(cluster.url)
        secure = self._upstream.scheme == "https"
        self._tls = ssl.create_default_context(cafile=ca_path(cluster)) if secure else None
        self._token = admin_token(cluster) if secure else None
        self._changed = threading.Condition()
        self._connections = set()
        self._faults = []
        self._holds = []
        self._partitioned = self._refusing = False
        self._delay = 0

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._server = _Server(("127.0.0.1", 0), _Connection)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        self.kubeconfig = Path(self._folder.name, "kubeconfig")
        context = {"cluster": "proxy", "user": "proxy", "namespace": "default"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "proxy", "cluster": {"server": self.url}}],
            "users": [{"name": "proxy", "user": {}}],
            "contexts": [{"name": "proxy", "context": context}],
            "current-context": "proxy",
        }
        self.kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self._server.serve_forever, args=(0.02,), name="proxy", daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.refuse()
        self._server.shutdown()
        self._server.server_close()
        with self._changed:
            self._changed.wait_for(lambda: not self._connections, timeout=5)
        if "api_client" in vars(self):
            self.api_client.rest_client.pool_manager.clear()
        self._folder.cleanup()

    @functools.cached_property
    def api_client(self):
        from kubernetes.client import ApiClient, Configuration

        configuration = Configuration(host=self.url)
        configuration.proxy = None
        return ApiClient(configuration)

    @functools.cached_property
    def client(self):
        from informer._client.client import Client

        return Client(self.api_client)

    @contextlib.contextmanager
    def _changing(self):
        with self._changed:
            yield
            self._changed.notify_all()

    def cut(self):
        """Drop every open connection."""
        with self._changing():
            for connection in self._connections:
                connection.drop()

    def cut_watches(self, match=None):
        """Drop the connections of the watches that are open now."""
        with self._changing():
            for connection in self._connections:
                if connection.watch and _matches(match, connection.watch):
                    connection.drop()

    def before_next(self, match, act):
        """Call `act()` when the next such request is on its way. It may block, which holds up only that."""
        self._plan(_Fault(match, act=act))

    def partition(self):
        """Open and new connections hang until heal(). A request whose sender gave up is never passed on."""
        with self._changing():
            self._partitioned, self._refusing = True, False

    def refuse(self):
        """Drop open connections, and reset new ones until heal()."""
        with self._changing():
            self._refusing = True
            self.cut()

    def silence_watches(self, match=None):
        """The watches open now stay open and deliver nothing more, even after heal(). New ones work."""
        with self._changing():
            for connection in self._connections:
                if connection.watch and _matches(match, connection.watch):
                    connection.silent = True

    def hold_watches(self, match=None):
        """Open and new watches keep their events back until heal()."""
        with self._changing():
            self._holds.append(match)

    def delay_watches(self, seconds):
        """Every watch event arrives this much later, until heal()."""
        with self._changing():
            self._delay = seconds

    def heal(self):
        """End a partition, refusal, hold or delay. Faults that await their request still do."""
        with self._changing():
            self._partitioned = self._refusing = False
            self._holds.clear()
            self._delay = 0

    def fail_next(self, status, *, times=1, match=None, headers=None, body=None):
        """Answer in the cluster's place, with a Status unless `body` (bytes, text or a dict) is given."""
        if body is None:
            phrase = http.client.responses.get(status, "Unknown")
            body = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure", "code": status}
            body |= {"reason": _REASONS.get(status, phrase.replace(" ", "")), "message": f"proxy: {phrase}"}
        kind = "application/json" if isinstance(body, dict) else "text/html"
        body = json.dumps(body) if isinstance(body, dict) else body
        body = body.encode() if isinstance(body, str) else body
        self._plan(_Fault(match, times, reply=(status, {"Content-Type": kind, **(headers or {})}, body)))

    def cut_next(self, after_bytes, match=None, *, times=1):
        """Cut the reply to the next request after so many bytes of body, or a shorter page before its end."""
        self._plan(_Fault(match, times, cut_after=after_bytes))

    def junk_next(self, match=None):
        """Answer the next request with 200 and something that is not JSON."""
        self.fail_next(200, match=match, headers={"Content-Type": "application/json"}, body=_JUNK)

    def forget_faults(self, which=lambda match: True):
        """Withdraw what fail_next(), cut_next() and junk_next() have not yet delivered."""
        with self._changed:
            self._faults[:] = [each for each in self._faults if each.times and not which(each.match)]

    def _plan(self, fault):
        with self._changed:
            self._faults.append(fault)

    def _take_fault(self, request):
        with self._changed:
            for fault in self._faults:
                if fault.times > 0 and _matches(fault.match, request):
                    fault.times -= 1
                    return fault
        return _Fault(None)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def process_request(self, request, client_address):
        if self.proxy._refusing:
            request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            request.close()
        else:
            super().process_request(request, client_address)


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    watch = None  # The Request, while this connection carries a watch.
    upstream = None
    silent = dropped = False

    def log_message(self, *args):
        pass

    def handle(self):
        self.proxy = proxy = self.server.proxy
        with proxy._changed:
            if proxy._refusing:
                return
            proxy._connections.add(self)
        try:
            with contextlib.suppress(OSError, http.client.HTTPException):
                super().handle()
            # In a partition, not even the news of a broken connection gets through.
            with contextlib.suppress(OSError):
                self._wait(lambda: not proxy._partitioned and not self.silent)
        finally:
            with proxy._changing():
                proxy._connections.discard(self)

    def drop(self):
        self.dropped = True
        _shut(self.connection)
        _shut(self.upstream)

    def _wait(self, ready, pause=lambda: 0.1):
        """Wait until `ready()`. Raises if the connection is dropped or its client leaves."""
        with self.proxy._changed:
            while not self.dropped and not self._client_left():
                if ready():
                    return
                self.proxy._changed.wait(pause())
        raise ConnectionAbortedError

    def _client_left(self):
        readable = select.poll()
        readable.register(self.connection, select.POLLIN)
        return readable.poll(0) and not self.connection.recv(1, socket.MSG_PEEK)

    def _serve(self):
        proxy = self.proxy
        path, _, query = self.path.partition("?")
        query = dict(parse_qsl(query, keep_blank_values=True))
        is_watch = query.get("watch", "").lower() in ("1", "true")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, path, query, is_watch, time.monotonic(), self.headers, body)
        with proxy._changed:
            self.watch = request if is_watch else None
            proxy.requests.append(request)
        self._wait(lambda: not proxy._partitioned)
        fault = proxy._take_fault(request)
        if fault.act:
            fault.act()
        if fault.reply:
            status, headers, body = fault.reply
            self._send_whole(status, headers.items(), body)
        else:
            self._forward(request, fault.cut_after)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _forward(self, request, cut_after):
        proxy, address = self.proxy, self.proxy._upstream.netloc
        headers = {k: v for k, v in request.headers.items() if k.lower() not in _HOP_BY_HOP}
        if proxy._token and "Authorization" not in request.headers:
            headers["Authorization"] = f"Bearer {proxy._token}"
        if proxy._tls:
            upstream = http.client.HTTPSConnection(address, context=proxy._tls)
        else:
            upstream = http.client.HTTPConnection(address)
        with contextlib.closing(upstream):
            upstream.connect()
            self.upstream = upstream.sock
            self._wait(lambda: not proxy._partitioned)
            upstream.request(request.method, self.path, request.body or None, headers)
            with upstream.getresponse() as response:
                if request.is_watch and response.status == 200:
                    self._stream(response, cut_after)
                else:
                    self._send_whole(response.status, response.getheaders(), response.read(), cut_after)

    def _send_head(self, status, headers, *framing):
        self._wait(lambda: not self.proxy._partitioned)
        self.proxy.statuses.append(status)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _HOP_BY_HOP:
                self.send_header(name, value)
        self.send_header(*framing)
        self.end_headers()

    def _send_whole(self, status, headers, body, cut_after=None):
        with self.proxy._changed:
            self.watch, self.silent = None, False
        self._send_head(status, headers, "Content-Length", len(body))
        if cut_after is not None:
            body = body[: min(cut_after, len(body) - 1)]
            self.close_connection = True
        self.wfile.write(body)

    def _stream(self, response, cut_after):
        self._send_head(200, response.getheaders(), "Transfer-Encoding", "chunked")
        pieces = deque()
        reader = threading.Thread(target=self._read, args=(response, pieces), name="proxy-watch", daemon=True)
        reader.start()
        try:
            while cut_after != 0 and (piece := self._next(pieces)) is not _BROKEN:
                if piece is _END:
                    self.wfile.write(b"0\r\n\r\n")
                    return
                if cut_after is not None:
                    piece = piece[:cut_after]
                    cut_after -= len(piece)
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            self.close_connection = True
        finally:
            _shut(self.upstream)
            reader.join()

    def _read(self, response, pieces):
        piece = None
        while piece not in (_END, _BROKEN):
            try:
                piece = response.read1(1 << 16) or _END
            except (OSError, ValueError, http.client.HTTPException):
                piece = _BROKEN
            with self.proxy._changing():
                if not self.silent:
                    pieces.append((time.monotonic(), piece))

    def _next(self, pieces):
        proxy = self.proxy

        def due_in():
            held = any(_matches(match, self.watch) for match in proxy._holds)
            if not pieces or held or self.silent or proxy._partitioned:
                return 0.1
            return min(0.1, pieces[0][0] + proxy._delay - time.monotonic())

        with proxy._changed:
            self._wait(lambda: due_in() <= 0, due_in)
            piece = pieces.popleft()[1]
            if piece is _END:
                self.watch = None
            return piece


def _shut(sock):
    """Wake whoever is blocked on it. The plain socket's method leaves a TLS reader's state alone."""
    if sock is not None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(sock, socket.SHUT_RDWR)


class Link:
    """A TCP relay to a ControlPlane, which can be slow or go silent. TLS passes through it unopened.

    Unlike a FaultProxy it holds back very little, so the API server feels a slow reader.
    """

    def __init__(self, cluster, bytes_per_second=None):
        self._port, self._rate = urlsplit(cluster.url).port, bytes_per_second
        self.open, self._silent = set(), set()
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._relay, bind_and_activate=False)
        self._server.request_queue_size = 512
        self._server.server_bind()
        self._server.server_activate()
        self.url = f"https://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), name="link", daemon=True).start()

    def silence(self):
        """The connections that are open now carry nothing more. New ones work."""
        self._silent = self.open.copy()

    def close(self):
        self._server.shutdown()
        for sock in self.open.copy():
            _shut(sock)
        self._server.server_close()

    def _relay(self, near, *_):
        self.open.add(near)
        with contextlib.suppress(OSError), socket.socket() as far:
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
            far.connect(("127.0.0.1", self._port))
            other, free_at = {near: far, far: near}, 0
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 17):
                if near not in self._silent:
                    other[ready].sendall(data)
                if self._rate:
                    free_at = max(free_at, time.monotonic() - 0.05) + len(data) / self._rate
                    time.sleep(max(free_at - time.monotonic(), 0))
        self.open.discard(near)
