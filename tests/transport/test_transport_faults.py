"""Refusals, broken replies, deadlines and cancels."""

import contextlib
import email.utils
import gzip
import json
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from informer import (
    AlreadyExists,
    ApiError,
    Conflict,
    Forbidden,
    InformerFactory,
    LeaderElector,
    NotFound,
    Unreachable,
)
from tests.support.objects import config_map
from tests.support.scripted import CHUNKED, TOKEN, Call, added, answer_discovery, chunk, succeed
from tests.support.waiting import eventually
from tests.transport.calls import PATH, cancel_when, get

SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "db"}}
MAX_RETRY_AFTER = 300
GZIPPED = gzip.compress(b"text " * 100)


def status(code, reason="", message="no", **details):
    return {"kind": "Status", "code": code, "reason": reason, "message": message, "details": details}


def gzip_reply(data):
    return b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)


@pytest.fixture
def refusal(api, connect, either_client):
    """Gives the error of a patch that gets this reply."""

    def refusal(*reply, target=None):
        client = connect(api(lambda call: call.reply(*reply)).url)
        with pytest.raises(ApiError) as caught:
            client.patch(target or config_map("a", "shop"), {})
        return caught.value

    return refusal


@pytest.mark.parametrize(
    ("code", "reason", "kind"),
    [
        (403, "Forbidden", Forbidden),
        (404, "NotFound", NotFound),
        (409, "Conflict", Conflict),
        (409, "AlreadyExists", AlreadyExists),
        (500, "InternalError", ApiError),
    ],
)
def test_a_status_becomes_its_error(refusal, code, reason, kind):
    error = refusal(code, status(code, reason, "it went wrong", name="a"))

    assert (type(error), error.status, error.reason, error.details) == (kind, code, reason, {"name": "a"})
    assert str(error) == f"PATCH {PATH}: it went wrong ({code} {reason})"


def test_a_text_404_is_not_found(refusal):
    error = refusal(404, b"404 page not found\n")

    assert (type(error), str(error)) == (NotFound, f"PATCH {PATH}: 404 page not found (404 NotFound)")


def test_a_gateways_page_gives_a_short_printable_excerpt_without_the_token(refusal):
    text = str(refusal(502, f"<h1>Bad\x1b\r\ngateway</h1> Bearer {TOKEN} {'x' * 9999}".encode() + b"\xff"))

    assert "Bad gateway" in text
    assert text.isprintable() and len(text) < 330 and TOKEN not in text


@pytest.mark.parametrize(
    "body",
    [
        b"[1]",
        b"[" * 100_000,
        b'{"kind":"Status","message":"\xff"}',
        {"kind": "Status", "details": 1, "message": []},
    ],
    ids=["a list", "deep", "not UTF-8", "wrong types"],
)
@pytest.mark.usefixtures("no_collections")
def test_an_odd_body_still_gives_the_error_of_its_code(refusal, body):
    assert type(refusal(403, body)) is Forbidden


@pytest.mark.parametrize(
    ("header", "in_details", "seconds"),
    [
        ("2", 9, 2),
        ("soon", 9, 9),
        ("9" * 400, 0, MAX_RETRY_AFTER),
        ("", 10**30, MAX_RETRY_AFTER),
        ("-1", 0, None),
    ],
    ids=["header", "details", "huge header", "huge details", "negative"],
)
def test_retry_after_comes_from_the_header_or_the_details(refusal, header, in_details, seconds):
    error = refusal(503, status(503, retryAfterSeconds=in_details), [("Retry-After", header)])

    assert error.retry_after == seconds


def test_retry_after_may_be_a_date(refusal):
    date = email.utils.formatdate(time.time() + 100, usegmt=True)

    assert 60 < refusal(503, b"", [("Retry-After", date)]).retry_after <= 100


@pytest.mark.parametrize(
    "body",
    [
        status(422, "Invalid", "bad: hunter2", causes=[{"field": "data", "message": "hunter2"}]),
        status(500, "InternalError", "hunter2"),
        status(403, "Forbidden", "hunter2 is weak"),
        status(409, "Conflict", 'admission webhook "a.b" denied the request: hunter2'),
        b"blocked: hunter2",
    ],
)
def test_only_for_secrets_are_echoed_values_dropped(refusal, body):
    code = body["code"] if isinstance(body, dict) else 404
    error = refusal(code, body, target=SECRET)

    assert "hunter2" not in f"{error!r} {error.details}"
    assert "hunter2" in str(refusal(code, body, target=config_map("secrets", "secrets")))


def test_a_warning_about_a_secret_is_withheld(talk, either_client, caplog):
    _, client = talk(lambda call: succeed(call, [("Warning", '299 - "hunter2 is weak"')]))

    client.update(SECRET)

    assert "withheld" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("sent", "code", "ending"),
    [(status(503, "Busy", "not now"), 503, "not now (503 Busy)"), ({}, 500, "(500 InternalServerError)")],
)
def test_a_watch_error_event_becomes_its_error(api, connect, sent, code, ending):
    event = json.dumps({"type": "ERROR", "object": sent}).encode() + b"\n"
    server = api(lambda call: call.reply(200, event) if call.is_watch else succeed(call))

    with InformerFactory(connect(server.url)) as factory:
        informer = factory.informer("configmaps")
        error = eventually(lambda: informer.status.last_error)

    assert error.status == code and str(error).endswith(ending)


BROKEN = {
    "no reply": (b"", "closed with no reply"),
    "no final chunk": (CHUNKED + chunk(b"a"), "cut in the middle"),
    "half a chunk": (CHUNKED + b"5\r\na", "cut in the middle"),
    "a short body": (b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\na", "cut in the middle"),
    "not HTTP": (f"SSH-2.0 {TOKEN}\r\n".encode(), "not valid HTTP"),
    "a bad chunk size": (CHUNKED + b"zz\r\n", "not valid HTTP"),
    "endless headers": (b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 300_000, "headers have no end"),
    "corrupt gzip": (gzip_reply(b"this is not gzip at all"), "gzip data is corrupt"),
    "a wrong checksum": (gzip_reply(GZIPPED[:-8] + bytes(8)), "gzip data is corrupt"),
    "short gzip": (gzip_reply(GZIPPED[:-4]), "gzip data is cut short"),
    "another encoding": (b"HTTP/1.1 200 OK\r\nContent-Encoding: br\r\n\r\n", "Content-Encoding"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_reply_is_unreachable_with_its_cause(talk, either_client, fault):
    raw, cause = BROKEN[fault]
    server, client = talk(lambda call: (call.send(raw), call.hang_up()))

    with pytest.raises(Unreachable, match=cause) as whole:
        get(client)
    with pytest.raises(Unreachable, match=cause) as streamed:
        client.list("configmaps")

    for error in (whole.value, streamed.value):
        assert server.url in str(error) and TOKEN not in str(error)
        assert error.__context__ is None and error.__cause__ is None


@pytest.mark.parametrize("fault", ["junk", "cut"])
def test_the_events_that_came_before_a_fault_are_delivered(talk, fault):
    def answer(call):
        if not call.is_watch or call.query["resourceVersion"] != "1":
            return succeed(call)
        call.send(CHUNKED + chunk(added("a", 7)))
        if fault == "junk":  # The connection stays open, so only the junk can end the watch.
            informer.wait_until("shop/a", bool, 20)
            return call.send(b"junk\r\n")
        return call.hang_up()

    server, client = talk(answer)

    factory = InformerFactory(client)
    informer = factory.informer("configmaps")
    with factory:
        eventually(lambda: server.watch().query["resourceVersion"] == "7")
        assert [obj.name for obj in informer] == ["a"]


def test_a_forged_tls_record_ends_the_watch_after_the_good_ones(api, connect, ca):
    server = api(ca=ca)

    with InformerFactory(connect(server.url, ca=ca)) as factory:
        informer = factory.informer("configmaps")
        (watch := server.watch()).send(chunk(added("a", 7)))
        informer.wait_until("shop/a", bool, 20)
        socket.socket.send(watch.sock, b"\x17\x03\x03\x00\x20" + b"x" * 32)

        eventually(lambda: server.watch().query["resourceVersion"] == "7")


def test_a_refused_connection_names_the_host_but_not_its_password(connect, either_client):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        client = connect(f"https://ann:hunter2@{address}")

        with pytest.raises(Unreachable, match=f"https://{address}: Connection refused"):
            get(client)

    assert repr(client) == f"<Client https://{address}>"


@pytest.mark.parametrize("fault", ["another CA", "no CA", "another name"])
def test_an_untrusted_server_is_sent_nothing(serve, connect, either_client, ca, fault):
    server = serve(ca=ca, name="other.test" if fault == "another name" else "127.0.0.1")
    trusted = {"another CA": trustme.CA(), "no CA": None, "another name": ca}[fault]

    with pytest.raises(Unreachable, match=r"not trusted.*certificate-authority"):
        get(connect(server.url, ca=trusted))

    assert not server.calls


@pytest.mark.parametrize(
    "start",
    [b"HTTP/1.1 200 OK\r\nA: ", b"HTTP/1.1 200 OK\r\n\r\n", CHUNKED + b"1;"],
    ids=["headers", "body", "size"],
)
def test_a_dripping_server_cannot_stretch_the_deadline(talk, either_client, start):
    def drip(call):
        call.send(start)
        for _ in range(1000):
            call.send(b"a")
            time.sleep(0.01)

    _, client = talk(drip)
    began = time.monotonic()

    with pytest.raises(Unreachable, match="timed out"):
        get(client, timeout=0.3)

    assert 0.3 <= time.monotonic() - began < 5


def test_a_dripping_server_cannot_stretch_a_handshake(connect, either_client, ca):
    def drip(listener):
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            peer.send(b"\x16\x03\x03\x40\x00")  # This record is never finished.
            for _ in range(1000):
                peer.send(b"\0")
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(20)
        client = connect(f"https://127.0.0.1:{listener.getsockname()[1]}", ca=ca)
        pool.submit(drip, listener)
        began = time.monotonic()

        with pytest.raises(Unreachable, match="timed out"):
            get(client, timeout=0.3)

        assert time.monotonic() - began < 5


@pytest.mark.parametrize("secure", [False, True], ids=["http", "https"])
def test_a_server_that_reads_slowly_cannot_stretch_the_deadline(connect, either_client, ca, secure):
    def read_slowly(listener):
        with contextlib.suppress(OSError), accept_past_discovery(listener, ca if secure else None) as peer:
            while not done.wait(0.01):
                peer.recv(16384)

    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        client = connect(f"{'https' if secure else 'http'}://127.0.0.1:{listener.getsockname()[1]}", ca=ca)
        pool.submit(read_slowly, listener)
        began = time.monotonic()

        with contextlib.ExitStack() as stack, pytest.raises(Unreachable, match="timed out"):
            stack.callback(done.set)
            client.update(config_map("a", data={"k": "x" * 30_000_000}), timeout=1)

        assert time.monotonic() - began < 8


def accept_past_discovery(listener, ca=None):
    """Answer a client's discovery, and return its connection without reading any further."""
    listener.settimeout(20)
    peer = listener.accept()[0]
    peer.settimeout(20)
    if ca:
        ca.issue_cert("127.0.0.1").configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        peer = context.wrap_socket(peer, server_side=True)
    with peer.makefile("rb") as reader:
        for _ in range(2):
            assert answer_discovery(Call(peer, reader, reader.readline()))
    return peer


def test_a_timeout_ends_the_connections_that_were_kept_beside_it(talk, either_client):
    together = threading.Barrier(3, timeout=20)
    server, client = talk(
        lambda call: call.send(CHUNKED) if call.path.endswith("/slow") else (together.wait(), succeed(call))
    )
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(get, [client] * 3))
    assert len(server.open) == 3

    with pytest.raises(Unreachable, match="timed out"):
        get(client, "slow", timeout=0.2)

    eventually(lambda: not server.open)


def test_a_silence_ends_an_informers_list(api, connect):
    server = api(lambda call: call.send(CHUNKED))

    with InformerFactory(connect(server.url), watch_timeout=1) as factory:
        informer = factory.informer("configmaps")

        assert "s of silence" in str(eventually(lambda: informer.status.last_error))


@pytest.mark.parametrize("how", ["cancel", "stop"])
@pytest.mark.parametrize(
    "sent",
    [b"", CHUNKED + chunk(b"{"), b"HTTP/1.1 200 OK\r\n\r\n{", b"HTTP/1.1 500 No\r\n\r\n{"],
    ids=["headers", "chunks", "a body that ends by closing", "a refusal"],
)
def test_a_cancel_or_a_stop_ends_the_wait_and_closes_the_socket(talk, sent, how):
    waiting = []
    _, client = talk(lambda call: (call.send(sent), waiting.append(call), call.hang()))

    if how == "cancel":
        cancel_when(client.get_async("configmaps", "a"), lambda: eventually(lambda: waiting))
    else:
        with InformerFactory(client) as factory:
            factory.informer("configmaps")
            eventually(lambda: waiting)
            began = time.monotonic()
        assert time.monotonic() - began < 5

    eventually(lambda: waiting[0].sock.fileno() == -1)


@pytest.mark.parametrize("how", ["cancel", "stop"])
@pytest.mark.parametrize("stage", ["handshake", "http", "socks5"])
def test_a_cancel_or_a_stop_ends_the_wait_for_a_silent_server_or_proxy(connect, ca, stage, how):
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        listener.settimeout(20)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        cluster = {} if stage == "handshake" else {"proxy-url": f"{stage}://{address}"}
        client = connect(f"https://{address}", ca=ca, cluster=cluster)

        def greeted():
            peer = stack.enter_context(listener.accept()[0])
            peer.settimeout(5)
            peer.recv(1)
            return peer

        if how == "cancel":
            peer = cancel_when(client.get_async("configmaps", "a"), greeted)
        else:
            with LeaderElector("a", client=client):
                peer, began = greeted(), time.monotonic()
            assert time.monotonic() - began < 5

        read_to_the_end(peer)


def test_a_cancel_ends_an_upload_that_the_server_does_not_read(connect):
    def upload_has_begun():
        peer = accept_past_discovery(listener)
        peer.recv(1)
        return peer

    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = connect(f"http://127.0.0.1:{listener.getsockname()[1]}")
        upload = client.update_async(config_map("a", data={"k": "x" * 30_000_000}))

        with cancel_when(upload, upload_has_begun) as peer:
            assert read_to_the_end(peer) < 30_000_000


def read_to_the_end(peer):
    size = 0
    with contextlib.suppress(ConnectionResetError):
        while data := peer.recv(1 << 20):
            size += len(data)
    return size
