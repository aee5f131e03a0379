"""TLS in memory: what it takes from the kernel, and how it ends."""

import socket
import ssl
import threading
import types

import pytest

from informer._http.tls_stream import TlsStream, receive
from informer._runtime.deadline import Deadline


@pytest.fixture
def contexts(ca):
    ours, theirs = ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.configure_trust(ours)
    ca.issue_cert("localhost").configure_cert(theirs)
    return ours, theirs


@pytest.fixture
def pair(contexts):
    """A stream and the server's end. What the server has sent is there to read."""
    near, far = socket.socketpair()
    with near, contexts[1].wrap_socket(far, server_side=True, do_handshake_on_connect=False) as server:
        (shaking := threading.Thread(target=server.do_handshake)).start()
        stream = TlsStream(near, contexts[0], "localhost")
        stream.shake_hands(lambda: 30)
        shaking.join()
        yield stream, server


def test_one_read_brings_every_record_that_has_arrived(pair):
    stream, server = pair
    events = [b"%d" % number * 700 for number in range(30)]
    for event in events:
        server.sendall(event)

    assert list(receive(stream, 100_000)) == events


@pytest.mark.parametrize("size", [1, 1000, 16_400, 17_000, 40_000])
def test_no_whole_record_stays_behind_wherever_a_read_ends(pair, size):
    stream, server = pair
    server.sendall(text := bytes(range(256)) * 200)
    stream.settimeout(0)
    received = []

    with pytest.raises(BlockingIOError):
        while True:
            received += receive(stream, size)

    assert b"".join(received) == text


@pytest.mark.parametrize("how", ["close_notify", "cut"])
def test_the_end_comes_after_the_data_whether_or_not_it_is_announced(pair, how):
    stream, server = pair
    server.sendall(b"last")
    if how == "cut":
        socket.socket.shutdown(server, socket.SHUT_WR)
    else:
        server.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            server.unwrap()

    received = list(receive(stream, 100_000))
    if how == "cut":
        received += receive(stream, 100_000)

    assert received == [b"last", b""]


def test_a_forged_record_is_an_error_after_the_good_ones(pair):
    stream, server = pair
    server.sendall(b"good")
    socket.socket.send(server, b"\x17\x03\x03\x00\x20" + b"x" * 32)
    records = iter(receive(stream, 100_000))

    assert next(records) == b"good"
    with pytest.raises(ssl.SSLError):
        next(records)


def test_a_dripping_server_cannot_stretch_a_handshake(contexts):
    near, far = socket.socketpair()
    deadline = Deadline(0.1)

    def drip_and_ask():
        far.send(b"\x00" if drips else b"\x16\x03\x03\x40\x00")  # a record that is never finished
        drips.append(threading.Event().wait(0.01))
        return deadline.left()

    drips = []
    with near, far, pytest.raises(TimeoutError):
        TlsStream(near, contexts[0], "localhost").shake_hands(drip_and_ask)


def test_a_record_is_one_send_so_that_a_slow_reader_cannot_stretch_its_timeout(pair):
    stream, _ = pair
    sends = []
    stream._below = types.SimpleNamespace(sendall=sends.append)

    assert stream.send(memoryview(bytes(100_000))) == 16 * 1024
    assert len(sends) == 1
