"""What the transport sends, and how it reads replies and keeps connections."""

import contextlib
import gzip
import itertools
import socket
import subprocess
import sys
import threading
import tracemalloc
import zlib
from importlib.metadata import version

import pytest

from informer._auth.login import api_client_login
from informer._http import content, wire
from informer._http.transport import Transport
from informer._model.errors import ApiError, ConfigError, Unreachable
from tests.support.scripted import CHUNKED, TOKEN, chunk, transport_for
from tests.support.twins import blocking_only
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("either_transport")

GZIP = [("Content-Encoding", "gzip")]


@pytest.fixture(params=["default", "zlib"])
def either_inflater(request, monkeypatch):
    if request.param == "zlib":
        monkeypatch.setattr(content, "zlib", zlib)


def read_stream(transport, **options):
    with transport.stream("/x", timeout=20, **options) as pieces:
        return b"".join(pieces)


def test_a_request_carries_its_path_query_body_and_headers(talk):
    server, transport = talk()
    body = bytes(range(256)) * 8192

    reply = transport.request(
        "PATCH", "/a/b%2Fc", query={"s": "a=b,c in (&é)"}, body=body, content_type="t/p"
    )

    [call] = server.calls
    assert reply == b"ok"
    assert (call.method, call.target) == ("PATCH", "/a/b%2Fc?s=a%3Db%2Cc+in+%28%26%C3%A9%29")
    assert (call.body, call.token, call.headers["content-type"]) == (body, TOKEN, "t/p")
    assert call.headers["user-agent"] == f"kube-informer/{version('kube-informer')}"


def test_an_api_clients_headers_are_sent_and_its_pool_is_left_alone(serve):
    from kubernetes.client import ApiClient, Configuration

    server = serve()
    api_client = ApiClient(Configuration(host=server.url), "Impersonate-User", "ann", cookie="a=b")
    api_client.user_agent = "mine/1"

    Transport(api_client_login(api_client)).request("GET", "/x")

    assert server.calls[0].headers.items() >= {
        ("impersonate-user", "ann"),
        ("user-agent", "mine/1"),
        ("cookie", "a=b"),
    }
    assert not api_client.rest_client.pool_manager.pools
    assert getattr(api_client.configuration, "socket_options", None) is None


def test_neither_a_path_nor_a_token_can_add_a_header(serve, kubeconfig):
    server = serve()
    with pytest.raises(ValueError, match="quoted path"):
        transport_for(kubeconfig(server.url)).request("GET", "/x HTTP/1.1\r\nA: b")
    with pytest.raises(ConfigError, match="line break") as caught:
        transport_for(kubeconfig(server.url, {"token": f"{TOKEN}\nA: b"})).request("GET", "/x")

    assert TOKEN not in str(caught.value)
    assert not server.calls


def test_a_stream_yields_each_chunk_before_the_next_is_sent(talk):
    received = threading.Semaphore(0)

    def answer(call):
        call.send(CHUNKED)
        for number in range(30):
            call.send(chunk(b"%d\n" % number))
            received.acquire(timeout=20)
        call.send(chunk(b""))

    _, transport = talk(answer)
    seen = []
    with transport.stream("/x", timeout=10) as pieces:
        for piece in pieces:
            seen.append(piece)
            received.release()

    assert seen == [b"%d\n" % number for number in range(30)]


def test_waiting_chunks_come_in_one_piece(talk):
    _, transport = talk(lambda call: call.send(CHUNKED + chunk(b"a") * 100 + chunk(b"")))

    with transport.stream("/x", timeout=20) as pieces:
        assert list(pieces) == [b"a" * 100]


@pytest.mark.parametrize(
    "raw",
    [
        b"HTTP/1.0 200 OK\r\n\r\nabc",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc",
        CHUNKED + b"1;note=x\r\na\r\n2\r\nbc\r\n0\r\nTrailer: x\r\n\r\n",
    ],
    ids=["ended by closing", "after an interim reply", "with extensions and trailers"],
)
def test_every_framing_of_a_body_is_read_even_byte_by_byte(talk, raw):
    def answer(call):
        for byte in raw:
            call.send(bytes([byte]))
        call.hang_up()

    assert read_stream(talk(answer)[1]) == b"abc"


def test_gzip_of_several_members_is_inflated(talk, either_inflater):
    text = b"".join(b"%d," % number for number in range(100_000))
    server, transport = talk(
        lambda call: call.reply(200, gzip.compress(text, 1) + gzip.compress(b"end"), GZIP)
    )

    assert read_stream(transport, gzip=True) == transport.request("GET", "/x") == text + b"end"
    assert [call.headers["accept-encoding"] for call in server.calls] == ["gzip", "gzip"]


def test_flushed_gzip_is_yielded_without_waiting_for_more(talk, either_inflater):
    compressor, text = zlib.compressobj(wbits=31), b"a" * (2 * content.PIECE_BYTES + 1)
    data = compressor.compress(text) + compressor.flush(zlib.Z_SYNC_FLUSH)
    _, transport = talk(
        lambda call: call.send(CHUNKED[:-2] + b"Content-Encoding: gzip\r\n\r\n" + chunk(data))
    )

    with transport.stream("/x", timeout=20, gzip=True) as pieces:
        assert len(text) in itertools.accumulate(map(len, pieces))


@blocking_only
def test_a_gzip_bomb_costs_little_memory(talk, either_inflater):
    bomb = gzip.compress(bytes(20_000_000), 3)
    _, transport = talk(lambda call: call.reply(200, bomb, GZIP))
    transport.request("GET", "/x")
    tracemalloc.start()
    try:
        with transport.stream("/x", timeout=20, gzip=True) as pieces:
            sizes = [len(piece) for piece in pieces]
        with pytest.raises(Unreachable, match="limit of 1,000,000 bytes"):
            transport.request("GET", "/x", max_bytes=1_000_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert (sum(sizes), max(sizes)) == (20_000_000, content.PIECE_BYTES)
    assert peak < 5_000_000


@blocking_only
def test_requests_and_finished_streams_share_one_connection_until_close_idle(talk):
    server, transport = talk()
    for _ in range(100):
        transport.request("GET", "/x")
        read_stream(transport)
    assert server.accepted == 1
    assert getattr(sock := transport._pool._idle[0][0], "socket", sock).getsockopt(
        socket.SOL_SOCKET, socket.SO_KEEPALIVE
    )

    transport.close_idle()

    eventually(lambda: not server.open)
    assert transport.request("GET", "/x") == b"ok"


def test_a_stream_that_is_left_early_closes_its_socket(talk):
    server, transport = talk(lambda call: call.send(CHUNKED + chunk(b"a")))

    with transport.stream("/x", timeout=20) as pieces:
        next(pieces)

    eventually(lambda: not server.open)


@blocking_only
def test_two_hundred_streams_run_at_once_and_log_nothing(serve, kubeconfig, caplog):
    server = serve()
    transport = transport_for(kubeconfig(server.url))

    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(transport.stream("/x", timeout=60)) for _ in range(200)]
        assert [list(stream) for stream in streams] == [[b"ok"]] * 200

    eventually(lambda: len(server.open) == 25)
    assert not caplog.records


@blocking_only
def test_a_write_avoids_a_connection_that_the_server_has_closed(talk):
    server, transport = talk()
    transport.request("GET", "/x")
    server.drop_connections()
    eventually(lambda: wire.wait_for_read(transport._pool._idle[0][0], 0))

    assert transport.request("POST", "/x", body=b"{}") == b"ok"


def test_a_get_is_resent_once_when_a_kept_connection_dies_under_it(talk):
    server, transport = talk(lambda call: call.reply() if len(server.calls) in (1, 3) else call.hang_up())
    transport.request("GET", "/x")

    assert transport.request("GET", "/x") == b"ok"
    with pytest.raises(Unreachable):
        transport.request("GET", "/x")
    assert len(server.calls) == 5


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_a_write_that_may_have_arrived_is_never_resent(talk, method):
    server, transport = talk(lambda call: call.reply() if call.method == "GET" else call.hang_up())
    transport.request("GET", "/x")

    with pytest.raises(Unreachable, match="may have been applied"):
        transport.request(method, "/x", body=b"{}")

    assert [call.method for call in server.calls] == ["GET", method]


def test_a_redirect_is_not_followed(talk, serve):
    elsewhere = serve()
    _, transport = talk(lambda call: call.reply(307, b"", [("Location", elsewhere.url)]))

    with pytest.raises(ApiError, match="redirects are not followed"):
        transport.request("GET", "/x")

    assert not elsewhere.accepted


def test_each_warning_is_logged_once(talk, caplog):
    headers = [("Warning", r'299 - "v1 \"Old\" is deprecated, use v2"'), ("Warning", '299 - "second"')]
    _, transport = talk(lambda call: call.reply(headers=headers))

    transport.request("GET", "/x")
    read_stream(transport)

    assert [r.fields["warning"] for r in caplog.records] == ['v1 "Old" is deprecated, use v2', "second"]


def test_importing_loads_no_kubernetes_package_and_starts_no_thread():
    check = "import sys, threading, informer._http.transport\n"
    check += "print('kubernetes' in sys.modules, threading.active_count())"

    assert subprocess.check_output([sys.executable, "-c", check], text=True).split() == ["False", "1"]
