"""The fault tests prove nothing unless the proxy really breaks what it says it does."""

import json
import time

import pytest
import urllib3
from urllib3.exceptions import ProtocolError, ReadTimeoutError

QUIET = 0.2  # How long nothing must arrive.


@pytest.fixture
def send(proxy, namespace):
    with urllib3.PoolManager(retries=False) as pool:

        def send(method="GET", query="", timeout=20, **options):
            url = f"{proxy.url}/api/v1/namespaces/{namespace}/configmaps{query}"
            return pool.request(method, url, timeout=urllib3.Timeout(20, read=timeout), **options)

        yield send


def create(send, name, **options):
    return send("POST", json={"metadata": {"name": name}}, **options)


def watch(send):
    return send(query="?watch=true", preload_content=False)


def next_name(stream, timeout=20):
    stream.connection.sock.settimeout(timeout)
    line = b""
    while not line.endswith(b"\n"):
        line += stream.read1()
    return json.loads(line)["object"]["metadata"]["name"]


def test_requests_pass_as_the_administrators_and_are_logged(proxy, send):
    stream = watch(send)
    assert create(send, "a").status == 201
    assert next_name(stream) == "a"
    assert [(r.method, r.query, r.is_watch) for r in proxy.requests] == [
        ("GET", {"watch": "true"}, True),
        ("POST", {}, False),
    ]
    assert send(headers={"Authorization": "Bearer wrong"}).status == 401


def test_a_refusal_cuts_open_connections_and_resets_new_ones(proxy, send):
    stream = watch(send)
    proxy.refuse()
    with pytest.raises(ProtocolError):
        stream.read()
    with pytest.raises(urllib3.exceptions.HTTPError):
        send()
    proxy.heal()
    assert send().status == 200


def test_a_write_given_up_during_a_partition_never_lands(proxy, send):
    proxy.partition()
    with pytest.raises(ReadTimeoutError):
        create(send, "lost", timeout=QUIET)
    proxy.heal()
    assert create(send, "lost").status == 201


def test_a_silenced_watch_stays_open_while_a_new_one_works(proxy, send):
    old = watch(send)
    proxy.silence_watches()
    new = watch(send)
    create(send, "a")
    assert next_name(new) == "a"
    with pytest.raises(ReadTimeoutError):
        next_name(old, QUIET)


def test_held_events_arrive_only_on_healing(proxy, send):
    proxy.hold_watches()
    probe, stream = watch(send), watch(send)
    create(send, "a")
    with pytest.raises(ReadTimeoutError):
        next_name(probe, QUIET)
    proxy.heal()
    assert next_name(stream) == "a"


def test_delayed_events_arrive_late(proxy, send):
    stream = watch(send)
    proxy.delay_watches(QUIET)
    began = time.monotonic()
    create(send, "a")
    assert next_name(stream) == "a"
    assert time.monotonic() - began >= QUIET


def test_planned_faults_hit_only_matching_requests_and_run_out(proxy, send):
    proxy.fail_next(429, times=2, match=lambda r: r.method == "GET", headers={"Retry-After": "3"})
    proxy.junk_next(lambda r: r.method == "GET")
    assert create(send, "a").status == 201
    first, second, junk, whole = send(), send(), send(), send()
    assert (first.json()["reason"], second.headers["Retry-After"]) == ("TooManyRequests", "3")
    assert junk.status == 200
    with pytest.raises(ValueError):
        junk.json()
    assert len(whole.json()["items"]) == 1


@pytest.mark.parametrize("query", ["", "?watch=true"])
def test_a_reply_can_be_cut_in_the_middle(proxy, send, query):
    create(send, "a")
    proxy.cut_next(30)
    reply = send(query=query, preload_content=False)
    assert len(reply.read(30)) == 30
    with pytest.raises(ProtocolError):
        reply.read()
