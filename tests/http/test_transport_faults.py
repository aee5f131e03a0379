"""Refusals, broken replies, deadlines and cancels."""

import email.utils
import gzip
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from informer._http.status import MAX_RETRY_AFTER, status_error
from informer._model.errors import AlreadyExists, ApiError, Conflict, Forbidden, NotFound, Unreachable
from informer._runtime.cancellation import Cancellation, Cancelled
from tests.support.scripted import CHUNKED, TOKEN, chunk, transport_for
from tests.support.twins import blocking_only
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("either_transport")

SECRET = "/api/v1/namespaces/shop/secrets/db"
GZIPPED = gzip.compress(b"text " * 100)


def status(code, reason="", message="no", **details):
    return {"kind": "Status", "code": code, "reason": reason, "message": message, "details": details}


def gzip_reply(data):
    return b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)


@pytest.fixture
def refusal(serve, kubeconfig):
    def refusal(*reply, path="/api/v1/x"):
        transport = transport_for(kubeconfig(serve(lambda call: call.reply(*reply)).url))
        with pytest.raises(ApiError) as caught:
            transport.request("PATCH", path)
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
    assert str(error) == f"PATCH /api/v1/x: it went wrong ({code} {reason})"


def test_a_text_404_is_not_found(refusal):
    error = refusal(404, b"404 page not found\n")

    assert (type(error), str(error)) == (NotFound, "PATCH /api/v1/x: 404 page not found (404 NotFound)")


def test_a_gateways_page_gives_a_short_printable_excerpt_without_the_token(refusal):
    text = str(refusal(502, f"<h1>Bad\x1b\r\ngateway</h1> Bearer {TOKEN} {'x' * 9999}".encode() + b"\xff"))

    assert "Bad gateway" in text
    assert text.isprintable() and len(text) < 300 and TOKEN not in text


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
    error = refusal(429, status(429, retryAfterSeconds=in_details), [("Retry-After", header)])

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
    error = refusal(code, body, path=SECRET)

    assert "hunter2" not in f"{error!r} {error.details}"
    assert "hunter2" in str(refusal(code, body, path="/api/v1/namespaces/secrets/configmaps/secrets"))


def test_a_warning_about_a_secret_is_withheld(talk, caplog):
    talk(lambda call: call.reply(headers=[("Warning", '299 - "hunter2 is weak"')]))[1].request("PUT", SECRET)

    assert "withheld" in caplog.text and "hunter2" not in caplog.text


def test_a_watch_error_event_becomes_its_error():
    error = status_error(status(410, "Expired", "too old"), "watch of secrets")

    assert (error.status, str(error)) == (410, "watch of secrets: too old (410 Expired)")
    assert status_error({}, "watch of pods").status == 500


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
def test_a_broken_reply_is_unreachable_with_its_cause(talk, fault):
    raw, cause = BROKEN[fault]
    server, transport = talk(lambda call: (call.send(raw), call.hang_up()))

    with pytest.raises(Unreachable, match=cause) as whole:
        transport.request("GET", "/x")
    with pytest.raises(Unreachable, match=cause) as streamed, transport.stream("/x", timeout=20) as pieces:
        list(pieces)

    for error in (whole.value, streamed.value):
        assert server.url in str(error) and TOKEN not in str(error)
        assert error.__context__ is None and error.__cause__ is None


@blocking_only
def test_what_came_before_a_fault_is_delivered(talk):
    _, transport = talk(lambda call: call.send(CHUNKED + chunk(b"event") + b"junk"))

    with transport.stream("/x", timeout=20) as pieces:
        assert next(pieces) == b"event"
        with pytest.raises(Unreachable):
            next(pieces)


def test_a_refused_connection_names_the_host_but_not_its_password(kubeconfig):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        transport = transport_for(kubeconfig(f"https://ann:hunter2@{address}"))

        with pytest.raises(Unreachable, match=f"https://{address}: Connection refused"):
            transport.request("GET", "/x")

    assert transport.host == f"https://{address}"


@pytest.mark.parametrize("fault", ["another CA", "no CA", "another name"])
def test_an_untrusted_server_is_sent_nothing(serve, kubeconfig, ca, fault):
    server = serve(ca=ca, name="other.test" if fault == "another name" else "127.0.0.1")
    trusted = {"another CA": trustme.CA(), "no CA": None, "another name": ca}[fault]

    with pytest.raises(Unreachable, match=r"not trusted.*certificate-authority"):
        transport_for(kubeconfig(server.url, ca=trusted)).request("GET", "/x")

    assert not server.calls


@pytest.mark.parametrize(
    "start",
    [b"HTTP/1.1 200 OK\r\nA: ", b"HTTP/1.1 200 OK\r\n\r\n", CHUNKED + b"1;"],
    ids=["headers", "body", "size"],
)
def test_a_dripping_server_cannot_stretch_the_deadline(talk, start):
    def drip(call):
        call.send(start)
        for _ in range(1000):
            call.send(b"a")
            time.sleep(0.01)

    _, transport = talk(drip)
    began = time.monotonic()

    with pytest.raises(Unreachable, match="timed out"):
        transport.request("GET", "/x", timeout=0.15)

    assert 0.15 <= time.monotonic() - began < 5


@blocking_only
def test_a_silence_ends_a_stream_and_the_connections_kept_beside_it(talk):
    server, transport = talk(lambda call: call.send(CHUNKED) if call.target == "/watch" else call.reply())

    with transport.stream("/x", timeout=60):
        transport.request("GET", "/x")
    assert len(server.open) == 2

    with (
        pytest.raises(Unreachable, match=r"0\.1 s of silence"),
        transport.stream("/watch", timeout=60, idle_timeout=0.1) as pieces,
    ):
        next(pieces)

    eventually(lambda: not server.open)


@pytest.mark.parametrize(
    "sent",
    [b"", CHUNKED + chunk(b"a"), b"HTTP/1.1 200 OK\r\n\r\na", b"HTTP/1.1 500 No\r\n\r\na"],
    ids=["headers", "chunks", "a body that ends by closing", "a refusal"],
)
def test_a_cancel_ends_the_wait_and_closes_the_socket(talk, sent):
    waiting, cancel = [], Cancellation()
    server, transport = talk(lambda call: (call.send(sent), waiting.append(call), call.hang()))

    with ThreadPoolExecutor() as pool:
        pending = pool.submit(transport.request, "GET", "/x", cancel=cancel, timeout=20)
        eventually(lambda: waiting)
        cancel.cancel()
        assert type(pending.exception(5)) is Cancelled

    eventually(lambda: not server.open)


@pytest.mark.parametrize("stage", ["handshake", "tunnel", "upload"])
def test_a_cancel_ends_the_wait_for_a_peer_that_never_reads(kubeconfig, ca, stage):
    cancel = Cancellation()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(20)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        url = f"{'http' if stage == 'upload' else 'https'}://{address}"
        cluster = {"proxy-url": f"http://{address}"} if stage == "tunnel" else {}
        transport = transport_for(kubeconfig(url, ca=ca, cluster=cluster))
        pending = pool.submit(
            transport.request, "PUT", "/x", body=bytes(30_000_000), cancel=cancel, timeout=20
        )
        with listener.accept()[0] as peer:
            peer.settimeout(20)
            peer.recv(1)

            cancel.cancel()

            assert type(pending.exception(5)) is Cancelled
            while peer.recv(1 << 20):
                pass


def test_a_request_that_is_already_cancelled_is_not_sent(talk):
    server, transport = talk()
    transport.request("GET", "/x")
    cancel = Cancellation()
    cancel.cancel()

    with pytest.raises(Cancelled):
        transport.request("POST", "/x", cancel=cancel)

    transport.twin.close_idle()  # It did not so much as take a connection.
    eventually(lambda: not server.open)
    assert len(server.calls) == 1
