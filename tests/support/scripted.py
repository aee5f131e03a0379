"""A loopback server that says exactly what a test tells it to, and kubeconfigs that point at it."""

import base64
import contextlib
import json
import select
import socket
import ssl
import sys
import threading
from urllib.parse import parse_qsl, urlsplit

import yaml

from tests.support.waiting import eventually

TOKEN = "hush-hush-token"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Call:
    """One request, and the means to answer it."""

    def __init__(self, sock, reader, first_line):
        self.sock = sock
        self.is_answered = False  # whether the reply has begun
        self.method, self.target, _ = first_line.decode().split()
        self.path = urlsplit(self.target).path
        self.query = dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))
        self.is_watch = "watch" in self.query
        self.header_list = []
        while line := reader.readline().strip():
            name, _, value = line.decode().partition(":")
            self.header_list.append((name.lower(), value.strip()))
        self.headers = dict(self.header_list)
        self.body = reader.read(int(self.headers.get("content-length", 0)))
        self.token = self.headers.get("authorization", "").removeprefix("Bearer ")
        certificate = isinstance(sock, ssl.SSLSocket) and sock.getpeercert()
        self.certified_as = certificate["subjectAltName"][0][1] if certificate else None

    def send(self, data):
        self.sock.sendall(data)
        self.is_answered = True

    def reply(self, code=200, body=b"ok", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        self.send(f"HTTP/1.1 {code} X\r\nContent-Length: {len(body)}\r\n{lines}\r\n".encode() + body)

    def hang(self):
        self.sock.recv(1)
        self.hang_up()

    def hang_up(self):
        raise ConnectionAbortedError

    def tunnel(self):
        """Act as a proxy that was sent CONNECT."""
        relay(self.sock, int(self.target.rpartition(":")[2]), b"HTTP/1.1 200 OK\r\n\r\n")
        self.hang_up()


def relay(sock, port, greeting):
    with socket.create_connection(("127.0.0.1", port)) as upstream:
        sock.sendall(greeting)
        other = {sock: upstream, upstream: sock}
        while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
            other[ready].sendall(data)


class Server:
    """Calls `answer(call)` for each request. With a trustme `ca`, it speaks TLS."""

    def __init__(self, answer=Call.reply, *, ca=None, name="127.0.0.1", client_ca=None):
        self.answer, self.calls, self.open, self.accepted = answer, [], set(), 0
        self.tls = None
        if ca:
            self.certify(ca, name, client_ca)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if ca else 'http'}://127.0.0.1:{self.port}"
        self._closing = False
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self._threads[0].start()

    def certify(self, ca, name="127.0.0.1", client_ca=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ca.issue_cert(name).configure_cert(context)
        if client_ca:
            client_ca.configure_trust(context)
            context.verify_mode = ssl.CERT_OPTIONAL
        self.tls = context

    def drop_connections(self):
        for twin in self.open.copy():
            with contextlib.suppress(OSError):
                twin.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._closing = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._threads[0].join()
        self._listener.close()
        self.drop_connections()
        for thread in self._threads:
            thread.join()

    def _accept(self):
        while True:
            sock, _ = self._listener.accept()
            if self._closing:
                return sock.close()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.accepted += 1
            self.open.add(twin := sock.dup())
            self._threads.append(threading.Thread(target=self._serve, args=(sock, twin), daemon=True))
            self._threads[-1].start()

    def _handshake(self, sock, twin):
        try:
            return self.tls.wrap_socket(sock, server_side=True)
        except ssl.SSLError:
            # Closing with data unread would reset the connection, and the client could miss the alert.
            twin.shutdown(socket.SHUT_WR)
            while twin.recv(65536):
                pass
            raise

    def _serve(self, sock, twin):
        with contextlib.suppress(OSError, ValueError), twin, sock:
            wrapped = self._handshake(sock, twin) if self.tls else sock
            with wrapped, wrapped.makefile("rb") as reader:
                while line := reader.readline():
                    self._handle(Call(wrapped, reader, line))
        self.open.discard(twin)

    def _handle(self, call):
        self.calls.append(call)
        self.answer(call)


def stored(name="a", version=1, **data):
    """A ConfigMap as a server sends it."""
    metadata = {"name": name, "namespace": "shop", "uid": name, "resourceVersion": str(version)}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def listing(*items, token=""):
    return json.dumps({"metadata": {"resourceVersion": "1", "continue": token}, "items": items}).encode()


def added(name, version=2, **data):
    """One line of a watch."""
    return json.dumps({"type": "ADDED", "object": stored(name, version, **data)}).encode() + b"\n"


def succeed(call, headers=()):
    """Answer with an empty list, a watch that stays open, or the ConfigMap `a`, whichever was asked for."""
    if call.is_watch:
        call.send(CHUNKED)
    elif call.method == "GET" and call.path.endswith(("/configmaps", "/secrets")):
        call.reply(200, listing(), headers)
    else:
        call.reply(200, stored(), headers)


def answer_discovery(call):
    """If the call is for discovery, say that ConfigMaps and Secrets are served, and return True."""
    if not call.path.endswith(("/api", "/apis")):
        return False
    verbs = ["create", "delete", "get", "list", "patch", "update", "watch"]
    resources = [
        {
            "resource": f"{kind.lower()}s",
            "responseKind": {"kind": kind},
            "scope": "Namespaced",
            "verbs": verbs,
        }
        for kind in ("ConfigMap", "Secret")
    ]
    core = {"metadata": {}, "versions": [{"version": "v1", "resources": resources}]}
    call.reply(body={"kind": "APIGroupDiscoveryList", "items": [core] if call.path.endswith("/api") else []})
    return True


class ApiServer(Server):
    """A Server that a Client can use. It answers discovery itself, and keeps that out of `calls`."""

    def __init__(self, answer=succeed, **options):
        super().__init__(answer, **options)

    def watch(self):
        """The latest watch whose headers have been sent, once there is one. An event can follow them."""
        return eventually(lambda: [call for call in self.calls if call.is_watch and call.is_answered])[-1]

    def _handle(self, call):
        if not answer_discovery(call):
            super()._handle(call)


class SocksProxy(Server):
    """SOCKS 5 with a password. `calls` holds the login and the host of each; all lead to loopback."""

    def _serve(self, sock, twin):
        with contextlib.suppress(OSError), twin, sock, sock.makefile("rb") as reader:

            def field():
                return reader.read(reader.read(1)[0])

            reader.read(1), field()
            sock.sendall(b"\5\2")
            _, name, password = reader.read(1), field(), field()
            sock.sendall(b"\1\0")
            kind = reader.read(4)[3]
            host = field() if kind == 3 else reader.read(4 if kind == 1 else 16)
            self.calls.append((name, password, host))
            relay(sock, int.from_bytes(reader.read(2)), b"\5\0\0\1" + bytes(6))
        self.open.discard(twin)


def accepting(*tokens):
    return lambda call: call.reply(200 if call.token in tokens else 401)


def inline(pem):
    return base64.b64encode(pem.bytes()).decode()


def inline_certificate(leaf):
    return {
        "client-certificate-data": inline(leaf.cert_chain_pems[0]),
        "client-key-data": inline(leaf.private_key_pem),
    }


def document(url, user=None, *, ca=None, cluster=None, name="main", namespace="shop"):
    cluster = {"server": url, **(cluster or {})}
    if ca:
        cluster["certificate-authority-data"] = inline(ca.cert_pem)
    return {
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": {"token": TOKEN} if user is None else user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
    }


def replace(path, content):
    """Write a file in one step, as the kubelet does."""
    if isinstance(content, dict):
        content = yaml.safe_dump(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    draft.write_bytes(content if isinstance(content, bytes) else content.encode())
    draft.replace(path)
    return path


_PLUGIN = """
import json, os, pathlib, sys, time
folder = pathlib.Path(__file__).parent
with open(folder / "runs", "a") as runs:
    runs.write(f"{os.getpid()}\\n")
(folder / "given").write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
while (folder / "hold").exists():
    time.sleep(0.005)
print((folder / "output").read_text())
sys.exit(int((folder / "exit").read_text()))
"""


class FakePlugin:
    """An exec credential plugin that prints what it was last told to."""

    api_version = "client.authentication.k8s.io/v1"

    def __init__(self, folder):
        self.folder = folder
        self.script = replace(folder / "plugin.py", _PLUGIN)
        self.hold = folder / "hold"
        replace(folder / "runs", "")
        arguments = ["-IS", str(self.script)]
        self.user = {"exec": {"apiVersion": self.api_version, "command": sys.executable, "args": arguments}}
        self.issue(token=TOKEN)

    def prints(self, text, exit_status=0):
        replace(self.folder / "output", text)
        replace(self.folder / "exit", str(exit_status))

    def issue(self, leaf=None, **status):
        if leaf:
            status["clientCertificateData"] = leaf.cert_chain_pems[0].bytes().decode()
            status["clientKeyData"] = leaf.private_key_pem.bytes().decode()
        self.prints(json.dumps({"apiVersion": self.api_version, "kind": "ExecCredential", "status": status}))

    @property
    def runs(self):
        """The process id of each run."""
        return [int(pid) for pid in (self.folder / "runs").read_text().split()]
