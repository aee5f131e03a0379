"""What a Client sends, and how it reads replies and keeps connections."""

import gzip
import json
import os
import socket
import tracemalloc
import zlib
from importlib.metadata import version

import psutil
import pytest

from informer import ApiError, Client, ConfigError, InformerFactory, Unreachable
from tests.support.objects import config_map
from tests.support.scripted import CHUNKED, TOKEN, added, chunk, listing, stored, succeed
from tests.support.waiting import eventually
from tests.transport.calls import PATH, get, run_program

GZIP = [("Content-Encoding", "gzip")]
OBJECT = json.dumps(stored()).encode()
WRITES = {
    "create": ("POST", lambda client: client.create(config_map("a"))),
    "update": ("PUT", lambda client: client.update(config_map("a"))),
    "patch": ("PATCH", lambda client: client.patch(config_map("a"), {})),
    "apply": ("PATCH", lambda client: client.apply(config_map("a"), field_manager="me")),
    "delete": ("DELETE", lambda client: client.delete(config_map("a"))),
}


def test_a_request_carries_its_path_query_body_and_headers(talk, either_client):
    server, client = talk()
    patch = {"data": {"k": "é€" * 400_000}}

    assert client.patch(config_map("b é:?#", "shop"), patch).name == "a"
    client.list("configmaps", field_selector="a=b &é+%2F")

    write, read = server.calls
    assert (write.method, write.path.replace("%3A", ":")) == ("PATCH", f"{PATH[:-1]}b%20%C3%A9:%3F%23")
    assert (json.loads(write.body), write.token) == (patch, TOKEN)
    assert write.headers["content-type"] == "application/merge-patch+json"
    assert write.headers["user-agent"] == f"kube-informer/{version('kube-informer')}"
    assert read.query["fieldSelector"] == "a=b &é+%2F"


def test_an_api_clients_headers_are_sent_and_its_pool_is_left_alone(api, either_client):
    from kubernetes.client import ApiClient, Configuration

    server = api()
    api_client = ApiClient(Configuration(host=server.url), "Impersonate-User", "ann", cookie="a=b")
    api_client.user_agent = "mine/1"

    with Client(api_client) as client:
        get(client)

    assert server.calls[0].headers.items() >= {
        ("impersonate-user", "ann"),
        ("user-agent", "mine/1"),
        ("cookie", "a=b"),
    }
    assert not api_client.rest_client.pool_manager.pools
    assert getattr(api_client.configuration, "socket_options", None) is None


def test_a_cookie_that_the_server_sets_is_not_sent_back(api, connect, either_client):
    server = api(lambda call: succeed(call, [("Set-Cookie", "a=b")]))
    client = connect(server.url.replace("127.0.0.1", "localhost"))

    get(client), get(client)

    assert "cookie" not in server.calls[1].headers


def test_neither_a_name_nor_a_token_can_add_a_header(api, connect, either_client):
    server = api()
    get(connect(server.url), "x HTTP\r\nA: b")
    with pytest.raises(ConfigError, match="line break") as caught:
        get(connect(server.url, {"token": f"{TOKEN}\nA: b"}))

    assert TOKEN not in str(caught.value)
    [call] = server.calls
    assert "a" not in call.headers


@pytest.mark.parametrize("size", [1, 1000, 16_400, 17_000, 40_000, 600_000])
def test_each_event_is_delivered_before_the_next_is_sent(talk, size):
    server, client = talk()

    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps")
        watch = server.watch()
        for number in range(10):
            watch.send(chunk(added(f"n{number}", number + 2, k="x" * size)))
            informer.wait_until(f"shop/n{number}", bool, 20)

        assert len(informer) == 10 and server.watch() is watch


@pytest.mark.parametrize(
    "raw",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + OBJECT,
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b"
        % (len(OBJECT), OBJECT),
        CHUNKED + b"1;note=x\r\n{\r\n" + chunk(OBJECT[1:]) + b"0\r\nTrailer: x\r\n\r\n",
    ],
    ids=["ended by closing", "after an interim reply", "with extensions and trailers"],
)
def test_every_framing_of_a_body_is_read_even_byte_by_byte(talk, either_client, raw):
    def answer(call):
        for byte in raw:
            call.send(bytes([byte]))
        call.hang_up()

    assert get(talk(answer)[1]).name == "a"


def test_a_body_may_end_with_the_tls_close_notification(api, connect, either_client, ca):
    def answer(call):
        call.send(b"HTTP/1.0 200 OK\r\n\r\n" + OBJECT)
        call.sock.unwrap()

    assert get(connect(api(answer, ca=ca).url, ca=ca)).name == "a"


NUMBERS = ",".join(map(str, range(100_000)))


def answer_in_two_gzip_members(call):
    text = json.dumps(stored(k=NUMBERS)).encode() if call.path == PATH else listing(stored(k=NUMBERS))
    call.reply(200, gzip.compress(text[:-9], 1) + gzip.compress(text[-9:]), GZIP)


def test_gzip_of_several_members_is_inflated(talk, either_client):
    server, client = talk(answer_in_two_gzip_members)

    assert get(client)["data"] == client.list("configmaps")[0]["data"] == {"k": NUMBERS}
    assert [call.headers["accept-encoding"] for call in server.calls] == ["gzip", "gzip"]


WITHOUT_ISAL = """
import sys
sys.modules["isal"] = None
from informer import Client

with Client.from_kubeconfig(sys.argv[1]) as client:
    print(len(client.get("configmaps", "a")["data"]["k"]), len(client.list("configmaps")[0]["data"]["k"]))
"""


def test_gzip_is_inflated_where_isal_is_not_installed(api, kubeconfig):
    printed = run_program(WITHOUT_ISAL, kubeconfig(api(answer_in_two_gzip_members).url))

    assert printed.split() == [str(len(NUMBERS))] * 2


def test_a_flushed_gzip_event_is_delivered_without_waiting_for_more(talk):
    compressor = zlib.compressobj(wbits=31)
    data = compressor.compress(added("a", k="x" * 600_000)) + compressor.flush(zlib.Z_SYNC_FLUSH)
    reply = CHUNKED[:-2] + b"Content-Encoding: gzip\r\n\r\n" + chunk(data)
    _, client = talk(lambda call: call.send(reply) if call.is_watch else succeed(call))

    with InformerFactory(client) as factory:
        assert factory.informer("configmaps").wait_until("shop/a", bool, 20).name == "a"


def test_a_list_that_inflates_a_thousandfold_costs_little_memory(talk):
    bomb = gzip.compress(listing(*(stored(f"n{number}", k="x" * 100_000) for number in range(600))), 3)
    _, client = talk(lambda call: call.reply(200, bomb, GZIP) if "limit" in call.query else succeed(call))
    get(client)

    tracemalloc.start()
    try:
        with InformerFactory(client) as factory:
            informer = factory.informer("configmaps", transform=lambda body: {})
            informer.wait_for_sync()
            count, peak = len(informer), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert count == 600 and peak < 15_000_000


def test_a_gzip_bomb_is_refused_at_the_limit_for_a_reply(api, connect, either_client):
    bomb = gzip.compress(bytes(20_000_000), 3) * 15

    with pytest.raises(Unreachable, match="larger than the limit"):
        get(connect(api(lambda call: call.reply(200, bomb, GZIP)).url))


def test_calls_share_one_connection_with_keepalive_probes_until_the_client_is_closed(talk, either_client):
    server, client = talk()
    for _ in range(50):
        get(client)
        client.list("configmaps")
    assert server.accepted == 1
    [ours] = [each for each in psutil.Process().net_connections() if each.raddr[1:] == (server.port,)]
    with socket.socket(fileno=os.dup(ours.fd)) as sock:
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)

    client.close()

    eventually(lambda: not server.open)
    assert get(client).name == "a"


def test_a_removed_informer_closes_the_socket_of_its_watch(talk):
    server, client = talk()

    with InformerFactory(client) as factory:
        informer = factory.informer("configmaps")
        watch = server.watch()

        factory.remove(informer)

        eventually(lambda: watch.sock.fileno() == -1)


def test_two_hundred_watches_run_at_once_and_log_no_warning(api, connect, caplog):
    server = api()

    with InformerFactory(connect(server.url)) as factory:
        factory.informer("configmaps", namespace=[f"n{number}" for number in range(200)]).wait_for_sync()

        eventually(lambda: len({call.sock for call in server.calls if call.is_watch}) == 200)

    assert not caplog.records


def test_a_write_avoids_a_connection_that_the_server_has_closed(talk, either_client):
    server, client = talk()
    get(client)
    server.drop_connections()
    eventually(lambda: not server.open)

    assert client.create(config_map("a")).name == "a"


def test_a_get_is_resent_once_when_a_kept_connection_dies_under_it(talk, either_client):
    server, client = talk(lambda call: succeed(call) if len(server.calls) in (1, 3) else call.hang_up())
    get(client)

    assert get(client).name == "a"
    with pytest.raises(Unreachable):
        get(client)
    assert len(server.calls) == 5


@pytest.mark.parametrize("verb", WRITES)
def test_a_write_that_may_have_arrived_is_never_resent(talk, either_client, verb):
    method, write = WRITES[verb]
    server, client = talk(lambda call: succeed(call) if call.method == "GET" else call.hang_up())
    get(client)

    with pytest.raises(Unreachable, match="may have been applied"):
        write(client)

    assert [call.method for call in server.calls] == ["GET", method]
    assert server.accepted == 1


def test_a_redirect_is_not_followed(talk, either_client, api):
    elsewhere = api()
    _, client = talk(lambda call: call.reply(307, b"", [("Location", elsewhere.url)]))

    with pytest.raises(ApiError, match="redirects are not followed"):
        get(client)

    assert not elsewhere.accepted


def test_each_warning_is_logged_once(talk, either_client, caplog):
    headers = [("Warning", r'299 - "v1 \"Old\" is deprecated, use v2"'), ("Warning", '299 - "second"')]
    _, client = talk(lambda call: succeed(call, headers))

    get(client)
    client.list("configmaps")

    assert [r.fields["warning"] for r in caplog.records] == ['v1 "Old" is deprecated, use v2', "second"]


def test_importing_loads_no_kubernetes_package_and_starts_no_thread():
    check = "import sys; from informer import Client, InformerFactory\n"
    check += "print('kubernetes' in sys.modules, len(sys._current_frames()))"

    assert run_program(check) == "False 1"
