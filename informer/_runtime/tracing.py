"""Spans for OpenTelemetry. Needs the `tracing` extra, and a tracer provider that the program has set.

A program cannot set a provider without importing opentelemetry. So this module leaves that package alone
until the program has imported it.

Starting or ending a span runs the program's span processors, which are user code. So no span is made on a
thread that must not block, and a processor's error is logged and fails nothing. A span never holds the text
of an exception, because that text can quote a token or a Secret.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

from informer._runtime.log import log, may_run_user_code
from informer._runtime.retry import WarningLimiter

if TYPE_CHECKING:
    from opentelemetry import trace

Attributes: TypeAlias = Mapping[str, str | int | tuple[str, ...]]

_warnings = WarningLimiter()


def is_tracing() -> bool:
    """Whether the program has set a tracer provider, and this thread may run its span processors."""
    if "opentelemetry.trace" not in sys.modules:
        return False
    api = _api()
    is_unset = type(api.get_tracer_provider()) in (api.ProxyTracerProvider, api.NoOpTracerProvider)
    return not is_unset and may_run_user_code()


@functools.cache
def _api() -> ModuleType:
    from opentelemetry import trace

    return trace


@functools.lru_cache(maxsize=1)
def _tracer_of(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("informer")


class Span:
    """A span that has begun. Make one only if `is_tracing()`."""

    def __init__(self, name: str, attributes: Attributes, *, is_request: bool) -> None:
        """The span of a request is a child of the current span. Any other span begins a new trace."""
        from opentelemetry import context, trace

        kind, parent = (
            (trace.SpanKind.CLIENT, None) if is_request else (trace.SpanKind.INTERNAL, context.Context())
        )
        self._span: trace.Span = trace.INVALID_SPAN
        try:
            self._span = _tracer_of(trace.get_tracer_provider()).start_span(name, parent, kind, attributes)
        except Exception:
            _log_failure()

    def make_current(self) -> Callable[[], None]:
        """Make this span the parent of the spans that follow. Returns the function that undoes that."""
        from opentelemetry import context, trace

        return functools.partial(context.detach, context.attach(trace.set_span_in_context(self._span)))

    def headers(self) -> dict[str, str]:
        """The headers `traceparent` and `tracestate`, with which a server can continue this span's trace."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        headers: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(self._span))
        return headers

    def end(self, attributes: Attributes, error: BaseException | None) -> None:
        from opentelemetry import trace

        if isinstance(error, GeneratorExit):
            return  # The garbage collector is closing a coroutine, on a thread that may hold any lock.
        try:
            self._span.set_attributes(attributes)
            if error is not None:
                self._span.set_attribute("error.type", type(error).__name__)
                self._span.set_status(trace.StatusCode.ERROR)
            self._span.end()
        except Exception:
            _log_failure()


def _log_failure() -> None:
    if _warnings.allows():
        log.exception("a span processor or sampler failed, so a span is lost")
