"""Traces, with the real OpenTelemetry SDK and an exporter that keeps spans in memory."""

import asyncio
import os
import subprocess
import sys
import threading
import types

import pytest
import yaml
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from informer import Controller, InformerFactory, LeaderElector, Shards, TerminalError, Unreachable
from tests.support.controllers import FINALIZER, Scripted, problems
from tests.support.objects import config_map
from tests.support.operators import secret
from tests.support.proxy import FaultProxy
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("one_replay")


@pytest.fixture
def provider(monkeypatch):
    """The global provider. OpenTelemetry's own setter works only once in a process."""
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider := TracerProvider(shutdown_on_exit=False))
    return provider


@pytest.fixture
def spans(provider):
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    return exporter.get_finished_spans


@pytest.fixture
def fake_proxy(fake_cluster):
    with FaultProxy(fake_cluster) as proxy:
        yield proxy


def reconciles(spans):
    return [each for each in spans() if each.name.startswith("reconcile")]


def children(spans, parent):
    """The children of a span, without the reads of discovery, which depend on the age of its cache."""
    found = [each for each in spans() if each.parent and each.parent.span_id == parent.context.span_id]
    return [each for each in found if "/namespaces/" in each.attributes.get("url.full", "/namespaces/")]


def sent_parent(request):
    """The trace and the span that a request's `traceparent` names."""
    _, trace_id, span_id, _ = request.headers["traceparent"].split("-")
    return int(trace_id, 16), int(span_id, 16)


class Plain(Controller):
    def reconcile(self, key, obj):
        self.client.create(config_map("child", obj.namespace))
        with trace.get_tracer("test").start_as_current_span("mine"):
            self.client.list("secrets", namespace=obj.namespace)


class Async(Controller):
    async def reconcile(self, key, obj):
        await self.client.create_async(config_map("child", obj.namespace))
        with trace.get_tracer("test").start_as_current_span("mine"):
            await self.client.list_async("secrets", namespace=obj.namespace)


class PlainBesideAsync(Plain):
    async def finalize(self, obj): ...

    def needs_finalizer(self, obj):
        return False


@pytest.mark.parametrize("kind", [Plain, Async, PlainBesideAsync])
def test_a_reconcile_and_its_requests_are_one_trace_that_reaches_the_server(spans, proxy, namespace, kind):
    async def main():
        async with InformerFactory(proxy.client) as factory:
            maps = factory.informer("configmaps", namespace=namespace, label_selector="site")
            await maps.wait_for_sync_async()
            with trace.get_tracer("test").start_as_current_span("the start of the program"):
                options = {"finalizer": FINALIZER} if kind is PlainBesideAsync else {}
                async with kind(maps, name="sites", **options) as controller:
                    await controller.wait_idle_async()

    proxy.client.create(config_map("a", namespace, labels={"site": "a"}))
    asyncio.run(main())

    [root] = reconciles(spans)
    assert (root.name, root.parent, root.status.is_ok) == ("reconcile sites", None, True)
    assert dict(root.attributes) == {
        "informer.controller": "sites",
        "informer.key": f"{namespace}/a",
        "informer.reasons": ("replay",),
        "informer.failures": 0,
        "informer.result": "success",
    }
    create, mine = children(spans, root)
    [listing] = children(spans, mine)
    assert (create.name, create.kind, mine.name, listing.name) == (
        "POST",
        trace.SpanKind.CLIENT,
        "mine",
        "GET",
    )
    assert dict(create.attributes) == {
        "http.request.method": "POST",
        "url.full": f"{proxy.url}/api/v1/namespaces/{namespace}/configmaps",
        "server.address": "127.0.0.1",
        "server.port": int(proxy.url.rpartition(":")[2]),
        "http.response.status_code": 201,
    }
    received = [
        sent_parent(each)
        for each in proxy.requests
        if "traceparent" in each.headers and namespace in each.path
    ]
    in_trace = [span for trace_id, span in received if trace_id == root.context.trace_id]
    assert in_trace == [create.context.span_id, listing.context.span_id]


@pytest.mark.parametrize("error", [ValueError("hunter2"), TerminalError("hunter2")])
def test_no_span_quotes_an_exception_or_the_server(frozen_clock, spans, fake_proxy, error):
    def reconcile(self, key, obj):
        status = {"kind": "Status", "code": 403, "reason": "Forbidden", "message": "hunter2"}
        fake_proxy.fail_next(403, match=lambda request: request.method == "POST", body=status)
        try:
            self.client.create(secret("s", password="hunter2"))
        finally:
            raise error

    fake_proxy.client.create(config_map("a"))
    with InformerFactory(fake_proxy.client) as factory, Scripted(factory.informer("configmaps"), reconcile):
        root = eventually(lambda: reconciles(spans))[0]

    [request] = children(spans, root)
    assert (root.attributes["informer.result"], root.attributes["error.type"]) == (
        "error",
        type(error).__name__,
    )
    assert (request.attributes["http.response.status_code"], request.attributes["error.type"]) == (
        403,
        "Forbidden",
    )
    assert not root.status.is_ok and not request.status.is_ok
    assert not any("hunter2" in each.to_json() for each in spans())


def test_no_span_or_debug_line_holds_a_token_a_query_or_a_secret(spans, caplog, real_cluster, namespace):
    def reconcile(self, key, obj):
        self.client.create(
            {**secret("s", password="hunter2"), "metadata": {"name": "s", "namespace": namespace}}
        )
        self.client.list("secrets", namespace=namespace, label_selector="password=hunter2")
        self.client.get("secrets", "s", namespace=namespace)

    caplog.set_level("DEBUG", "informer")
    real_cluster.client.create(config_map("a", namespace, labels={"site": "a"}))
    with InformerFactory(real_cluster.client, name="europe") as factory:
        maps = factory.informer("configmaps", namespace=namespace, label_selector="site")
        with Scripted(maps, reconcile) as controller:
            root = eventually(lambda: reconciles(spans))[0]
            explanation = controller.explain(f"{namespace}/a")

    assert (root.attributes["informer.cluster"], len(children(spans, root))) == ("europe", 3)
    tokens = [each["user"]["token"] for each in yaml.safe_load(real_cluster.kubeconfig.read_text())["users"]]
    shown = " ".join([explanation, caplog.text, *(each.to_json() for each in spans())])
    assert tokens and [each for each in (*tokens, "hunter2", "aHVudGVyMg") if each in shown] == []


def test_a_call_outside_a_reconcile_is_a_child_of_the_current_span_even_with_no_reply(spans, fake_proxy):
    fake_proxy.client.create(config_map("a"))
    fake_proxy.refuse()
    with trace.get_tracer("test").start_as_current_span("page"), pytest.raises(Unreachable):
        fake_proxy.client.create(config_map("b"))

    [page] = [each for each in spans() if each.name == "page"]
    tries = [each.attributes for each in children(spans, page)]
    assert {(each["error.type"], each.get("http.response.status_code")) for each in tries} == {
        ("Unreachable", None)
    }


def test_the_span_of_a_page_that_was_requested_but_never_read_is_ended(
    monkeypatch, provider, spans, fake_proxy
):
    started = []

    class NotesStarts(SpanProcessor):
        def on_start(self, span, parent_context=None):
            started.append(span)

    def interrupt(*args):
        raise KeyboardInterrupt

    for name in "ab":
        fake_proxy.client.create(secret(name))
    provider.add_span_processor(NotesStarts())
    # The second page is requested before the items of the first page are decoded.
    monkeypatch.setattr("informer._client.api_call._PAGE_SIZE", 1)
    monkeypatch.setattr("informer._client.decoder.ObjectReader.read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fake_proxy.client.list("secrets")

    assert len(started) == 2
    assert [each.attributes.get("error.type") for each in spans()[-2:]] == ["KeyboardInterrupt"] * 2


def test_informers_and_leases_make_no_span_and_no_processor_runs_on_their_threads(
    provider, spans, fake_proxy
):
    threads = set()

    class NotesThreads(SpanProcessor):
        def on_start(self, span, parent_context=None):
            threads.add(threading.current_thread().name)

        on_end = on_start

    client = fake_proxy.client
    for name in "abc":
        client.create(secret(name))
    before, requests_before = len(spans()), len(fake_proxy.requests)
    provider.add_span_processor(NotesThreads())
    with (
        InformerFactory(client, page_size=1) as factory,
        LeaderElector(
            "lock", client=client, lease_duration=4000, renew_deadline=3000, retry_period=0.1
        ) as elector,
        Shards("app", count=2, client=client) as shards,
    ):
        secrets = factory.informer("secrets", metadata_only=True)
        secrets.wait_for_sync()
        eventually(lambda: elector.is_leader and len(shards.held) == 2)
        eventually(lambda: any(each.is_watch and "secrets" in each.path for each in fake_proxy.requests))
        eventually(lambda: any(each.method == "PUT" and "/lock" in each.path for each in fake_proxy.requests))
        secrets.fetch("default/a")

    [fetch] = spans()[before:]
    [traced] = [each for each in fake_proxy.requests[requests_before:] if "traceparent" in each.headers]
    assert (fetch.name, traced.path) == ("fetch secrets", "/api/v1/namespaces/default/secrets/a")
    assert sent_parent(traced) == (fetch.context.trace_id, fetch.context.span_id)
    assert threads == {threading.current_thread().name}


def test_a_sampler_that_raises_fails_nothing(monkeypatch, client, maps, caplog):
    monkeypatch.setattr("informer._runtime.tracing._warnings._given_at", ())
    sampler = types.SimpleNamespace(should_sample=lambda *args, **kwargs: 1 / 0)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", TracerProvider(sampler, shutdown_on_exit=False))
    client.create(config_map("a"))
    eventually(lambda: maps.synced and "default/a" in maps)  # Otherwise it could be reconciled twice.
    with Scripted(maps, lambda self, key, obj: self.client.create(secret("s")) and None) as controller:
        controller.wait_idle()
        assert "succeeded" in controller.explain("default/a")
    assert {each.partition(" controller=")[0] for each in problems(caplog)} == {
        "a span processor or sampler failed, so a span is lost"
    }


def test_without_a_provider_no_header_is_sent(fake_proxy):
    fake_proxy.client.create(config_map("a"))
    assert {each.headers["traceparent"] for each in fake_proxy.requests} == {None}


PROGRAM = """
import sys
from informer import Controller, InformerFactory

class Sites(Controller):
    def reconcile(self, key, obj):
        print(len(self.client.list("secrets")))

with InformerFactory() as factory, Sites(factory.informer("configmaps")) as sites:
    sites.wait_idle()
print([name for name in sys.modules if name.startswith("opentelemetry")])
"""


def test_a_program_that_does_not_use_opentelemetry_never_imports_it(fake_cluster, client):
    client.create(config_map("a"))
    environment = {**os.environ, "KUBECONFIG": str(fake_cluster.kubeconfig)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True
    )
    *counts, imported = done.stdout.splitlines()  # A slow start may reconcile the key twice.
    assert (set(counts), imported) == ({"0"}, "[]")
